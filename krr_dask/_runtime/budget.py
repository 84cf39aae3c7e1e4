"""The memory and threads that a call may use."""

from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._runtime.machine import free_memory, memory_backed
from krr_dask.errors import BudgetError, InputError

#: A process that has loaded this package's libraries and compiled its loops.
PROCESS_BYTES = 400e6
_WORKER_BASE_BYTES = 260e6
#: Dask spills at 60% of a worker's limit and pauses it at 80%.
_WORKER_SHARE = 0.6
_SHARE_OF_FREE = 0.7


def parse_memory(limit: Any) -> int:
    """Return a ``memory_limit`` in bytes, or raise ``InputError`` if it is not a size."""
    try:
        size = int(parse_bytes(limit) if isinstance(limit, str) else limit)
    except (ValueError, TypeError, OverflowError):
        size = 0
    if size <= 0:
        raise InputError(f"memory_limit must be a size such as '2GB' or '500MiB'; got {limit!r}.")
    return size


def default_memory() -> float:
    """Return 70% of what the machine or its container has free."""
    return _SHARE_OF_FREE * free_memory()


@dataclass(frozen=True)
class Budget:
    """The bytes and threads that one call may use, on the driver and on a cluster's workers."""

    #: The driver's limit, and the part of it that is gone before any work starts.
    limit: float
    reserved: float = 0
    threads: int = 1
    #: A cluster's size and each worker's own limit; no workers means threads in the driver.
    workers: int = 0
    worker_threads: int = 0
    worker_limit: float = 0
    #: Calls like this one that share the machine at once.
    calls: int = 1

    @property
    def driver(self) -> float:
        """The bytes that a plan may use on the driver."""
        return self.limit - self.reserved

    @property
    def worker(self) -> float:
        """The bytes that a plan may use on each worker."""
        return _WORKER_SHARE * self.worker_limit - _WORKER_BASE_BYTES

    def require(self, needed: float, what: str, fix: str) -> None:
        """Refuse ``what`` unless the driver has room for so many bytes."""
        if needed > self.driver:
            raise BudgetError(
                f"{what} needs {size_text(needed + self.reserved)} of memory, but the limit is "
                f"{size_text(self.limit)}. {fix}."
            )

    def worker_limit_for(self, size: float) -> float:
        """Return the memory limit that a worker needs for a plan to use ``size`` bytes of it."""
        return (size + _WORKER_BASE_BYTES) / _WORKER_SHARE

    def disk(self, location: Location) -> float:
        """Return the room for files. A folder that is really memory has only what is free beyond this budget."""
        if not memory_backed(location):
            return location.free_bytes()
        return min(location.free_bytes(), _SHARE_OF_FREE * max(free_memory() / self.calls - self.driver, 0))
