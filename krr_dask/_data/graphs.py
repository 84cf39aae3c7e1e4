"""What a Dask graph does to the order of rows, and how to run one just once."""

import os
import pickle
import re
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from krr_dask._data.rows import Deferred, loaded

Graph = dict[Any, Any]

#: Dask's functions whose output is ordered by timing, and those where it follows how the rows were partitioned.
_STEPS = {
    "timed": re.compile(r"^distributed\.shuffle\.(?!_rechunk)|^dask\.dataframe\.shuffle\.collect$"),
    "global": re.compile(r"^dask\.dataframe\..*(shuffle|groupby)", re.IGNORECASE),
    "local": re.compile(r"^dask\.dataframe\..*(merge|sample)", re.IGNORECASE),
}


def _functions(task: Any) -> Iterator[str]:
    """Yield the full names of the functions in a task, which may hold a fused graph."""
    kind = type(task)
    if kind in (dict, list, tuple):
        parts = task.values() if kind is dict else task
    elif kind is partial or (kind.__module__.startswith("dask.") and hasattr(task, "func") and hasattr(task, "args")):
        parts = (task.func, task.args, getattr(task, "kwargs", None))
    else:
        parts = ()
        if callable(task):
            owner = getattr(task, "__self__", task)  # an inherited method goes by its object's class
            yield f"{getattr(owner, '__module__', '')}.{getattr(owner, '__qualname__', '')}"
    for part in parts:
        yield from _functions(part)


def reorderings(graph: Mapping[Any, Any]) -> dict[str, str]:
    """Return the data-frame steps that choose an order of rows, by task name, each with its kind in ``_STEPS``."""
    if "dask.dataframe" not in sys.modules:
        return {}
    steps = {(key[0], len(key)) if isinstance(key, tuple) else (key, 0): task for key, task in graph.items()}
    found = {}
    for (name, _), task in steps.items():
        functions = set(_functions(task))
        if kind := next((kind for kind, words in _STEPS.items() if any(map(words.search, functions))), None):
            found[name] = kind
    return found


def culled(graph: Mapping[Any, Any], keys: Sequence[Any]) -> Graph:
    from dask.optimization import cull

    return cull(graph, list(keys))[0]


def task_counts(graph: Mapping[Any, Any], keys: Sequence[Any]) -> tuple[int, int]:
    """Count the tasks behind some keys: those that need no other task, and those that do."""
    from dask.optimization import cull

    needs = cull(graph, list(keys))[1].values()
    inner = sum(map(bool, needs))
    return len(needs) - inner, inner


def entangled(graph: Graph, keys: Sequence[Any]) -> bool:
    """Return whether each block needs the others and would redo their work, as after a shuffle or X - X.mean()."""
    needed = culled(graph, keys)
    if {"timed", "global"} & set(reorderings(needed).values()):
        return True
    return len(keys) > 4 and task_counts(needed, keys[:1])[1] > max(len(keys), 3 * len(needed) / len(keys))


def unique_name(what: str) -> str:
    """Return a task name that has never been used.

    Dask would give changed data the old task names, and a cluster then the old results.
    """
    return f"krr-{what}-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class Opaque:
    """A function that Dask names without hashing all that it holds."""

    function: Callable[..., Any]
    name: str = field(default_factory=partial(unique_name, "function"))

    def __dask_tokenize__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class _ShuffleSetting:
    """Dask's settings are the whole process's. The first thread to come sets this one, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        from dask import config

        with self._lock:
            if self._users == 0:
                method = config.get("dataframe.shuffle.method", None) or "tasks"
                self._restore.enter_context(config.set({"dataframe.shuffle.method": method}))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._restore.close()


_SHUFFLE_SETTING = _ShuffleSetting()


def repeatable_shuffles() -> AbstractContextManager[None]:
    """Return a context for making frames' graphs.

    Dask's default shuffles order rows by timing, which a seed cannot fix.
    """
    return _SHUFFLE_SETTING


def partition_count(frame: Any) -> int:
    """Return a frame's number of partitions, after removing the lock that Python 3.11 gives all frames' divisions.

    After a sort, Dask computes while it holds that lock, and a scheduler in this process would wait for ever.
    """
    for kind in type(frame.expr).__mro__:
        cached = vars(kind).get("divisions")
        if hasattr(cached, "lock"):
            vars(cached)["lock"] = nullcontext()
    return int(frame.npartitions)


def _cluster() -> Any:
    from dask.base import get_scheduler

    scheduler = get_scheduler()
    return scheduler.__self__ if "distributed" in getattr(scheduler, "__module__", "") else None


def run(graph: Graph, keys: Sequence[Any], threads: int | None) -> Sequence[Any]:
    """Compute the keys on the active cluster if there is one, and otherwise on local threads."""
    from dask import threaded

    graph = culled(graph, keys)
    client = _cluster()
    return client.get(graph, list(keys)) if client else threaded.get(graph, list(keys), num_workers=threads)


@dataclass(frozen=True)
class _SavedBlock(Deferred):
    """A computed block in a temporary file. Pickling it sends the block, since other machines lack the file."""

    path: str
    #: The temporary folder, which only this user can open, and which lasts as long as something refers to it.
    folder: Any

    def save(self, block: Any) -> None:
        with open(self.path, "wb") as file:
            pickle.dump(block, file, protocol=5)

    def load(self) -> Any:
        with open(self.path, "rb") as file:
            return pickle.load(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return loaded, (self.load(),)


def computed_once(graph: Graph, keys: Sequence[Any], threads: int | None) -> Graph:
    """Compute the keys, and return tasks that give those values again.

    The values are held by the cluster if there is one, and otherwise in files.
    """
    from dask import config

    if client := _cluster():
        return dict(zip(keys, client.get(culled(graph, keys), list(keys), sync=False), strict=True))
    folder = tempfile.TemporaryDirectory(prefix="krr-dask-", dir=config.get("temporary-directory", None))
    files = {key: _SavedBlock(os.path.join(folder.name, str(number)), folder) for number, key in enumerate(keys)}
    name = unique_name("save")
    saves = {(name, number): (file.save, key) for number, (key, file) in enumerate(files.items())}
    run(graph | saves, list(saves), threads)
    return {key: (partial(loaded, file),) for key, file in files.items()}
