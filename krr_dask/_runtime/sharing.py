"""A call's part of the machine, when it is given a thread limit or runs beside others under joblib."""

import multiprocessing
import multiprocessing.dummy
import sys
import threading
from contextlib import suppress

import psutil
from dask import config

from krr_dask._linalg.threads import thread_limit
from krr_dask._runtime.runner import local_threads


def _pool_threads() -> int:
    """Count the threads of the pool that this one is in, if it is in one."""
    kind = multiprocessing.dummy.DummyProcess
    if not isinstance(threading.current_thread(), kind):
        return 1
    return sum(isinstance(thread, kind) for thread in threading.enumerate())


def _pool_processes() -> int:
    """Count the processes of this one's pool: the children of its parent that were started alike."""
    if multiprocessing.parent_process() is None:
        return 1
    process = psutil.Process()
    count = 0
    command = process.cmdline()[:3]
    parent = process.parent()
    for sibling in parent.children() if parent else ():
        with suppress(psutil.Error):  # it has ended, or is not ours to see
            if _program(sibling.cmdline()) == _program(command):
                count += 1
    return max(count, 1)


def _program(command: list[str]) -> list[str]:
    # Python's own "spawn" puts each child's pipe numbers in brackets.
    return [word.partition("(")[0] for word in command[:3]]


def parallel_calls() -> int:
    """Return how many calls joblib may run at once, this one included. It does not say, so its pools are counted."""
    joblib = sys.modules.get("joblib.parallel")
    if joblib is None or not joblib.get_active_backend()[0].nesting_level:
        return 1
    return _pool_threads() * _pool_processes()


def allowed_threads(calls: int) -> int:
    """Return Dask's ``num_workers`` if it is set, or else an equal part of the cores, within the process's limit."""
    if config.get("num_workers", None):
        return local_threads()
    return max(1, min(local_threads() // calls, thread_limit()))
