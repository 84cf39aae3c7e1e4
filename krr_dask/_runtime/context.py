"""Everything that surrounds one fit or prediction, in one value that is passed down."""

import dataclasses
import errno
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from krr_dask._data.location import Location
from krr_dask._runtime.budget import Budget
from krr_dask._runtime.claim import Claim
from krr_dask._runtime.journal import Journal
from krr_dask._runtime.progress import Progress
from krr_dask._runtime.runner import Runner, SerialRunner
from krr_dask._types import State
from krr_dask.errors import StorageError

_LIMITS: dict[int | None, tuple[str, str]] = {
    errno.ENOSPC: ("The disk is full", "Free some space"),
    errno.EDQUOT: ("The disk is full, or its quota spent,", "Free some space"),
    errno.EFBIG: ("The limit on a file's size is reached", "Raise it (ulimit -f), or use another file system,"),
    errno.EROFS: ("The file system is read-only", "Use another folder"),
    errno.EMFILE: ("This process has too many files open", "Raise the limit (ulimit -n)"),
    errno.ENFILE: ("The system has too many files open", "Close other programs"),
    errno.EIO: ("The storage failed", "Check the disk or its connection"),
}


class _LimitError(StorageError, OSError):
    """A limit of the storage or the system. Callers may catch it as the ``OSError`` that it stands for."""

    def __str__(self) -> str:
        return str(self.args[-1])


def digest(*values: Any) -> str:
    """Return a short hash of JSON data, for use in names."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Context:
    """The runner, the budget, the checkpoints and the progress of one call."""

    runner: Runner
    budget: Budget
    #: A folder for this call alone; it may not exist yet.
    scratch: Location
    journal: Journal = field(default_factory=lambda: Journal(None))
    progress: Progress = field(default_factory=Progress)
    scope: str = ""
    #: Where the jobs of a batch keep stored tiles for each other.
    shared_tiles: Location | None = None
    #: Whether the scratch folder stays for as long as a model that is fitted here is used.
    keeps_scratch: bool = False

    def within(self, name: str) -> "Context":
        """Return the same context, with its checkpoints and scratch files named apart."""
        return dataclasses.replace(self, scope=f"{self.scope}{name}.")

    def load(self, name: str) -> State | None:
        return self.journal.load(self.scope + name)

    def record(self, name: str, state: State) -> None:
        self.journal.record(self.scope + name, state)

    def once(self, name: str, work: Callable[["Context"], State]) -> State:
        """Return the result of a stage, from its checkpoint if it finished before."""
        if (state := self.load(name)) is None:
            state = work(self.within(name))
            self.record(name, state)
            self.journal.discard(f"{self.scope}{name}.")
        return state

    @contextmanager
    def checkpointed(self, folder: Location, keep: bool = False) -> Iterator["Context"]:
        """Work with checkpoints in a folder, which goes when the work has finished. A rival waits its turn.

        With ``keep`` the folder stays, and it is for the caller to keep rivals out.
        """
        if keep:
            with self._journaled(folder) as context:
                yield dataclasses.replace(context, keeps_scratch=True)
                context.journal.flush()
            return
        try:
            with Claim(folder, wait=True) as claim:
                with self._journaled(folder) as context:
                    yield context
                claim.clear()
        finally:
            folder.remove_if_empty()

    @contextmanager
    def _journaled(self, folder: Location) -> Iterator["Context"]:
        journal = Journal(folder / "checkpoints", self.progress.on_checkpoint)
        try:
            yield dataclasses.replace(self, scratch=folder, journal=journal, scope="", keeps_scratch=False)
        except BaseException:
            with suppress(OSError):  # the first error says more than a failed save
                journal.flush()
            raise
        finally:
            self.progress.seconds["checkpoints"] += journal.seconds


def serial_context() -> Context:
    """Return a context for a small fit inside a task, whose memory the task's plan has counted."""
    return Context(SerialRunner(), Budget(math.inf), Location.of("memory://unused"))


def explained(error: OSError) -> str | None:
    """Return the cause and the fix if the error is a limit of the storage or the system, and otherwise None."""
    if error.errno not in _LIMITS:
        return None
    cause, fix = _LIMITS[error.errno]
    return (
        f"{cause}{f' at {error.filename}' if error.filename else ''}. {fix} and run again: "
        "a job, or a fit with work_dir, goes on from its last checkpoint."
    )


@contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = explained(error)
        if message is None or isinstance(error, StorageError):
            raise
        raise _LimitError(error.errno, message) from error
