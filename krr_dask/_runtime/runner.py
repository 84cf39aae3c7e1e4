"""Running tasks on threads in this process. ``cluster`` has the same interface over a client."""

import contextvars
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dask import config, system

from krr_dask._data.location import Location


def local_threads() -> int:
    """Return the threads that Dask's own configuration allows in this process."""
    if config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return int(config.get("num_workers", None) or system.CPU_COUNT)


class Runner:
    """Runs tasks on a pool of threads.

    Tasks are pure functions, and results come back in the order asked, so sums do not depend on timing.
    """

    remote = False

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="krr-dask")

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def local(self) -> "Runner":
        """The runner for work too small to be worth a round trip."""
        return self

    def _submit(self, function: Callable[..., Any], tasks: list[tuple]) -> list[Any]:
        # The caller's context holds NumPy's error state and the current Dask client.
        return [self._pool.submit(contextvars.copy_context().run, function, *task) for task in tasks]

    def _result(self, future: Any) -> Any:
        return future.result()

    def _window(self, planned: int | None) -> int:
        return planned or 2 * self.threads

    def stream(self, function: Callable[..., Any], tasks: Iterable[tuple], window: int | None = None) -> Iterator[Any]:
        """Yield each task's result in turn, with at most ``window`` tasks started but not yet handed over."""
        tasks = iter(tasks)
        pending: deque[Any] = deque()
        try:
            while True:
                room = self._window(window) - len(pending)
                pending.extend(self._submit(function, list(itertools.islice(tasks, max(room, 0)))))
                if not pending:
                    return
                yield self._result(pending.popleft())
        finally:
            for future in pending:
                future.cancel()

    def map(self, function: Callable[..., Any], tasks: Iterable[tuple]) -> list[Any]:
        return list(self.stream(function, tasks, window=1 << 30))

    def reduce(self, function: Callable[..., Any], tasks: Iterable[tuple], merge: Callable[[Any, Any], Any]) -> Any:
        """Merge the results in order, so that only their total reaches the driver. ``merge`` changes neither part."""
        return functools.reduce(merge, self.stream(function, tasks))

    def pools(self, size: float) -> bool:
        """Tell whether each worker has room, beyond any plan, for this many bytes that tasks share or add up."""
        return False

    def subtotals(
        self, function: Callable[..., Any], tasks: Iterable[tuple], merge: Callable[[Any, Any], Any]
    ) -> Iterator[Any]:
        """Yield results as ``stream`` does, but on a cluster first merge those of tasks that run at the same time."""
        return self.stream(function, tasks)

    def hold(self, function: Callable[..., Any], tasks: Iterable[tuple], spread: bool = False) -> list[Any]:
        """Run tasks and leave their results where they were made. Pass what this returns to later tasks.

        With ``spread`` the threads take the tasks in turn, wherever their arguments lie.
        """
        return self.map(function, tasks)

    def share(self, value: Any) -> Any:
        """Make a value available to later tasks without sending it with each."""
        return value

    def sees(self, location: Location) -> bool:
        """Tell whether tasks read and write the same storage as the driver at this location."""
        return True

    def require(self, location: Location) -> None:
        """Raise ``ClusterError`` unless tasks see this location."""

    def close(self) -> None:
        self._pool.shutdown(wait=True, cancel_futures=True)


class SerialRunner(Runner):
    """Runs each task at once in the calling thread, for work that is itself a task."""

    def __init__(self) -> None:
        self._threads = 1

    def _submit(self, function: Callable[..., Any], tasks: list[tuple]) -> list[Any]:
        futures = [Future[Any]() for _ in tasks]
        for future, task in zip(futures, tasks, strict=True):
            future.set_result(function(*task))
        return futures

    def close(self) -> None:
        pass
