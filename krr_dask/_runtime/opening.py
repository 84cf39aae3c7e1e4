"""Choose where a call runs, and within what memory."""

import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from dask import config
from dask.utils import parse_timedelta

from krr_dask._data.location import Location
from krr_dask._linalg.threads import serial_blas
from krr_dask._runtime.budget import Budget, default_memory, parse_memory
from krr_dask._runtime.context import Context, full_disk_explained
from krr_dask._runtime.runner import Runner
from krr_dask._runtime.sharing import allowed_threads, parallel_calls

#: Memory that each of the driver's threads is assumed to need, so that many cores fit a small limit.
_THREAD_BYTES = 120e6


def active_client() -> Any:
    """Return the client that Dask would compute on, or None inside a task. It does not import ``distributed``."""
    distributed = sys.modules.get("distributed")
    if distributed is None or hasattr(distributed.worker.thread_state, "execution_state"):
        return None
    scheduler = config.get("scheduler", None) or "distributed"
    owner = getattr(scheduler, "__self__", scheduler)  # the setting may be a client, or its ``get``
    if isinstance(owner, distributed.Client):
        return owner
    if isinstance(scheduler, str) and scheduler.lower() in ("dask.distributed", "distributed"):
        with suppress(ValueError):
            return distributed.Client.current()
    return None


def _driver_budget(memory_limit: Any, reserved: float) -> Budget:
    calls = parallel_calls()
    limit = default_memory() / calls + reserved if memory_limit is None else parse_memory(memory_limit)
    threads = int(max(1, min(allowed_threads(calls), (limit - reserved) // _THREAD_BYTES)))
    return Budget(limit, reserved, threads, calls=calls)


def _on_cluster(client: Any, budget: Budget) -> tuple[Runner, Budget]:
    from krr_dask._runtime.cluster import ClusterRunner

    runner = ClusterRunner(client, parse_timedelta(config.get("krr-dask.wait", "5m")), budget.threads)
    each = -(-runner.threads // runner.workers)
    return runner, replace(budget, workers=runner.workers, worker_threads=each, worker_limit=runner.worker_memory)


@contextmanager
def open_context(memory_limit: Any = None, reserved: float = 0) -> Iterator[Context]:
    """Use the active Dask client if there is one, and threads otherwise."""
    budget = _driver_budget(memory_limit, reserved)
    client = active_client()
    runner, budget = (Runner(budget.threads), budget) if client is None else _on_cluster(client, budget)
    temporary = config.get("temporary-directory", None) or tempfile.gettempdir()
    scratch = Location.of(temporary) / f"krr-dask-{uuid.uuid4().hex}"
    with ExitStack() as stack, full_disk_explained():
        stack.callback(scratch.remove)
        stack.enter_context(serial_blas())
        stack.callback(runner.close)
        yield Context(runner, budget, scratch)
