"""Where the tasks that read an input run: on the workers if they can, and otherwise on the driver's threads."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from krr_dask._data.sizes import size_text
from krr_dask._runtime.context import Context
from krr_dask._tables.table import Table
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")
_UNSEEN = "Not every worker can read it"


def _seen(witnesses: list[Table]) -> bool:
    try:
        for witness in witnesses:
            witness.require_unchanged()
    except (InputError, OSError):
        return False
    return True


class Readers:
    """A runner of tasks that read an input, which falls back to the driver if the workers cannot."""

    def __init__(self, context: Context, tables: list[Table], task_bytes: float, verb: str) -> None:
        """Decide where the tasks run.

        ``verb`` is what the log says that the driver does with the input, if it has to.
        """
        budget = context.budget
        self._all = context.runner
        self._runner = context.runner
        self._doing = f"{verb} {tables[0].location}"
        self._at_once = max(1, int(budget.driver // task_bytes))
        if not self._all.remote:
            return
        witnesses = [table.witness({0, len(table.files) - 1}) for table in tables]
        if budget.worker < budget.worker_threads * task_bytes:
            self._to_driver(f"The workers' threads lack the {size_text(task_bytes)} that each would need")
        elif not all(self._all.map(_seen, [(witnesses,)] * self._all.threads)):
            self._to_driver(_UNSEEN)

    @property
    def everywhere(self) -> bool:
        """Whether any task of the job may read the input."""
        return self._runner is self._all

    def _to_driver(self, why: str) -> None:
        self._runner = self._all.local
        _log.info("The driver %s. %s.", self._doing, why)

    def _local(self, function: Callable[..., Any], tasks: Sequence[tuple]) -> Iterator[Any]:
        local = self._all.local
        return local.stream(function, tasks, self._at_once if self._at_once < local.threads else None)

    def stream(self, function: Callable[..., Any], tasks: Iterable[tuple]) -> Iterator[Any]:
        """Yield each result in turn.

        The driver repeats what fails on a worker, to tell bad input from a lack of access.
        """
        tasks = list(tasks)
        done = 0
        if self._runner.remote:
            try:
                for result in self._runner.stream(function, tasks):
                    yield result
                    done += 1
                return
            except (InputError, OSError):
                pass
        for result in self._local(function, tasks[done:]):
            if self._runner.remote:
                self._to_driver(_UNSEEN)
            yield result
