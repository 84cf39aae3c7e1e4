"""Running tasks on a Dask cluster, where every way of getting stuck ends in a message."""

import functools
import importlib.metadata
import itertools
import math
import operator
import os
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import dask
import distributed
from dask.sizeof import sizeof

from krr_dask._data.arrays import GraphBlock
from krr_dask._data.location import Location
from krr_dask._data.rows import Block
from krr_dask._linalg.threads import serial_blas
from krr_dask._runtime.restrictions import caller_places_tasks, release_stranded
from krr_dask._runtime.runner import Runner
from krr_dask._runtime.watch import Watch
from krr_dask._tiles.base import spans
from krr_dask._version import __version__
from krr_dask.errors import ClusterError

_PACKAGES = ("dask", "distributed", "numba", "numpy", "scipy", "zarr")
_POLL_SECONDS = 1.0
#: An adaptive cluster grows only while each thread has over five seconds of tasks, and ours last about two.
_BACKLOG_PER_THREAD = 4
#: The part of a worker's memory that the backlog's results may take; the plan leaves it free.
_BACKLOG_SHARE = 0.05
_ATTEMPTS = 4
_MESSAGE_BYTES = 8e6
#: Results that one task merges.
_FAN_IN = 8
_LOST = (distributed.KilledWorker, CancelledError)


@sizeof.register(Block)
def _block_size(block: Block) -> int:
    return sum(sizeof(value) for value in vars(block).values())


@functools.cache
def _versions() -> tuple[tuple[str, str], ...]:
    libraries = ((name, ".".join(importlib.metadata.version(name).split(".")[:2])) for name in _PACKAGES)
    return ("krr_dask", __version__), ("python", "{}.{}".format(*sys.version_info)), *libraries


@functools.lru_cache(maxsize=64)
def _check_worker(versions: tuple[tuple[str, str], ...], probes: tuple[Location, ...]) -> None:
    """Raise if this worker has other versions than the driver, or cannot see its storage.

    It runs with every task, so that a worker that joins late is checked too.
    """
    for (name, wanted), (_, found) in zip(versions, _versions(), strict=False):
        if found != wanted:
            raise ClusterError(f"A worker has {name} {found} but the driver has {wanted}. Install the same on both.")
    for probe in probes:
        if not probe.exists():
            raise ClusterError(_unseen(probe.parent))


def _unseen(location: Location) -> str:
    return (
        f"A worker cannot see {location}. Put the job's output, work_dir and tile_dir on a file system "
        "or an object store that the driver and every worker share."
    )


@dataclass(frozen=True)
class _Slot:
    """Stands for one of a task's dependencies."""

    number: int


def _rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Return nested lists and tuples with ``leaf`` applied to everything else in them."""
    return type(value)(_rebuilt(item, leaf) for item in value) if type(value) in (list, tuple) else leaf(value)


@dataclass(frozen=True)
class _Task:
    """A function with its arguments, which Dask would otherwise search item by item."""

    function: Callable[..., Any]
    arguments: tuple
    versions: tuple[tuple[str, str], ...]
    probes: tuple[Location, ...]

    def __call__(self, inputs: list[Any]) -> Any:
        """Check the worker and run. A task from another release may hold other fields, and must reach the check."""
        _check_worker(self.versions, self.probes)
        with serial_blas():
            return self.function(*_rebuilt(self.arguments, lambda v: inputs[v.number] if type(v) is _Slot else v))


@dataclass
class _Submitted:
    """A task's future, and the way to submit the task again if it is lost."""

    future: Any
    again: Callable[[], Any]

    def cancel(self) -> None:
        self.future.release()


def _identity(value: Any) -> Any:
    return value


def _merged(merge: Callable[[Any, Any], Any], parts: list[Any]) -> Any:
    return functools.reduce(merge, parts)


def _batches(tasks: list[tuple]) -> Iterable[list[tuple]]:
    """Cut tasks into batches. A message is copied whole on its way, so tasks with much data go a few at a time."""
    step = max(1, int(_MESSAGE_BYTES // max(map(sizeof, tasks), default=1)))
    return (tasks[part] for part in spans(len(tasks), step))


def _nothing(*_: Any) -> None:
    return None


class ClusterRunner(Runner):
    """Runs tasks on a Dask client.

    Nothing is scattered: all data comes from tasks, which the scheduler reruns when a worker dies.
    """

    remote = True

    def __init__(self, client: Any, wait: float, local_threads: int) -> None:
        if client.asynchronous:
            raise ClusterError(
                "The active Dask client is asynchronous, and this call would block its event loop. Use a Client "
                "without asynchronous=True, or call from a thread: await asyncio.to_thread(model.fit, X, y)."
            )
        self._client = client
        self._wait = wait
        self._local = Runner(local_threads)
        self._probes: dict[Location, Location] = {}
        self._watch = Watch(client, wait)
        self._result_bytes = math.inf
        #: The workers that any task has wished for.
        self._wished: set[str] = set()
        self._watch.survey()
        # An adaptive cluster starts a worker only for a task, and keeps its last one while that holds a result.
        self._anchor = _Submitted(self._ask_for_package(), self._ask_for_package)
        try:
            self._watch.await_worker()
            self._planned_threads = self.threads
            self._check_packages()
        except BaseException:
            self._anchor.cancel()
            raise

    @property
    def local(self) -> Runner:
        return self._local

    @property
    def threads(self) -> int:
        return self._watch.threads

    @property
    def workers(self) -> int:
        return self._watch.workers

    @property
    def worker_memory(self) -> float:
        return self._watch.worker_memory

    def _ask_for_package(self) -> Any:
        # A lambda travels by value, so it also runs on a worker that lacks this package.
        return self._client.submit(
            lambda: importlib.import_module("importlib.util").find_spec("krr_dask") is not None, pure=False
        )

    def _check_packages(self) -> None:
        if not self._result(self._anchor):
            raise ClusterError(
                "A worker does not have krr_dask. Install the same version as the driver on every worker."
            )
        self.map(_nothing, [()] * self.threads)

    def _window(self, planned: int | None) -> int:
        """Return how many tasks may be under way: those planned for each thread, and more if results are small."""
        if planned and planned < self._planned_threads:  # the workers' memory allows fewer tasks than threads
            return planned
        scaled = planned * self.threads // self._planned_threads if planned else 2 * self.threads
        room = _BACKLOG_SHARE * self.workers * self.worker_memory / self._result_bytes
        return max(scaled, int(min(_BACKLOG_PER_THREAD * self.threads, room)))

    def stream(self, function: Callable[..., Any], tasks: Iterable[tuple], window: int | None = None) -> Iterator[Any]:
        self._result_bytes = math.inf
        return super().stream(function, tasks, window)

    def _call(self, function: Callable[..., Any], arguments: tuple) -> tuple[_Task, list[Any]]:
        """Return a task and its dependencies. The cluster computes blocks of a Dask array, near their inputs."""
        inputs: list[Any] = []

        def slotted(value: Any) -> Any:
            if isinstance(value, GraphBlock):
                value = self._client.get(value.graph, value.key, sync=False)
            if not isinstance(value, distributed.Future):
                return value
            inputs.append(value)
            return _Slot(len(inputs) - 1)

        return _Task(function, _rebuilt(arguments, slotted), _versions(), tuple(self._probes.values())), inputs

    def _send(self, function: Callable[..., Any], tasks: list[tuple], seats: Iterable[str] = ()) -> list[Any]:
        """Submit tasks in one message, which is far cheaper than one by one. ``seats`` are preferred workers."""
        calls, inputs = zip(*(self._call(function, arguments) for arguments in tasks), strict=True)
        keys = [f"krr{function.__name__}-{uuid.uuid4().hex}" for _ in tasks]
        wishes = {key: [seat] for key, seat in zip(keys, seats, strict=False)}
        self._wished.update(seat for (seat,) in wishes.values())
        placed = dask.annotate(workers=wishes.get, allow_other_workers=True) if wishes else nullcontext()
        with warnings.catch_warnings(), placed:
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.map(operator.call, calls, inputs, key=keys, pure=False)

    def _submit(self, function: Callable[..., Any], tasks: list[tuple], spread: bool = False) -> list[_Submitted]:
        """Submit tasks. With ``spread`` they are dealt out to the workers in turn.

        Otherwise Dask gives a task to a worker that holds some of its data, though others idle.
        """

        def again(arguments: tuple) -> Any:
            return self._send(function, [arguments])[0]

        seats = itertools.cycle(self._watch.seats if spread and not caller_places_tasks() else ())
        futures = [future for batch in _batches(tasks) for future in self._send(function, batch, seats)]
        pairs = zip(futures, tasks, strict=True)
        return [_Submitted(future, functools.partial(again, arguments)) for future, arguments in pairs]

    async def _fetch(self, future: Any) -> Any:
        """Gather a result. This is a coroutine, so that the transfer too can be given a time limit."""
        return await self._client.gather(future, asynchronous=True)

    def _finish(self, submitted: _Submitted, fetch: bool) -> Any:
        """Wait for a task, and return its result if ``fetch``, or else its future. A lost task is submitted again."""
        if time.monotonic() - self._watch.surveyed_at > 5 * _POLL_SECONDS:
            self._watch.survey()  # later passes are cut for the workers that have joined or left
        healthy_at = time.monotonic()
        attempt = 1
        while True:
            try:
                done = submitted.future.status == "finished" or submitted.future.exception(_POLL_SECONDS) is None
                if done and not fetch:
                    return submitted.future
                return self._client.sync(self._fetch, submitted.future, callback_timeout=max(self._wait, 60))
            except _LOST as error:
                self._watch.survey()
                attempt += 1
                if attempt > _ATTEMPTS:
                    raise ClusterError(
                        f"A task was lost with its worker {_ATTEMPTS} times ({type(error).__name__}). The workers "
                        "probably run out of memory: give them more, or fewer threads each."
                    ) from error
                submitted.future = submitted.again()
            except TimeoutError:
                if submitted.future.status == "error":
                    raise
                if not self._watch.holds_up(submitted.future.key):
                    healthy_at = time.monotonic()
                    if not self._wished.issubset(self._watch.seats):
                        self._client.run_on_scheduler(release_stranded)
                self._watch.give_up_after(healthy_at, "A task has waited for a working worker")

    def _result(self, future: Any) -> Any:
        result = self._finish(future, fetch=True)
        self._result_bytes = max(sizeof(result), 1)
        return result

    def map(self, function: Callable[..., Any], tasks: Iterable[tuple]) -> list[Any]:
        submitted = self._submit(function, list(tasks))
        futures = [self._finish(task, fetch=False) for task in submitted]
        with suppress(TimeoutError, *_LOST):  # one by one, each is tried again or explained
            return self._client.sync(self._fetch, futures, callback_timeout=max(self._wait, 60))
        return [self._result(task) for task in submitted]

    def _tree(self, level: list[_Submitted], merge: Callable[[Any, Any], Any]) -> _Submitted:
        """Merge results on the workers, by a tree reduction in a fixed order."""
        while len(level) > 1:
            futures = [submitted.future for submitted in level]
            level = self._submit(_merged, [(merge, futures[part]) for part in spans(len(futures), _FAN_IN)])
        return level[0]

    def reduce(self, function: Callable[..., Any], tasks: Iterable[tuple], merge: Callable[[Any, Any], Any]) -> Any:
        return self._result(self._tree(self._submit(function, list(tasks)), merge))

    def pools(self, size: float) -> bool:
        return size <= _BACKLOG_SHARE * self.worker_memory

    def subtotals(
        self, function: Callable[..., Any], tasks: Iterable[tuple], merge: Callable[[Any, Any], Any]
    ) -> Iterator[Any]:
        """Merge the results in waves of one task a thread, so that a sum lost with its worker costs only one wave."""
        tasks = iter(tasks)
        pending = deque[_Submitted]()
        wave = self.threads
        while True:
            while len(pending) < _BACKLOG_PER_THREAD:
                batch = list(itertools.islice(tasks, wave))
                if not batch:
                    break
                pending.append(self._tree(self._submit(function, batch, spread=True), merge))
            if not pending:
                return
            yield self._result(pending.popleft())

    def hold(self, function: Callable[..., Any], tasks: Iterable[tuple], spread: bool = False) -> list[Any]:
        return [self._finish(submitted, fetch=False) for submitted in self._submit(function, list(tasks), spread)]

    def share(self, value: Any) -> Any:
        return self._submit(_identity, [(value,)])[0].future

    def sees(self, location: Location) -> bool:
        if location not in self._probes:
            probe = location / f".probe-{os.getpid()}-{uuid.uuid4().hex}"
            probe.write(b"")
            self._probes[location] = probe
            try:
                self.map(_nothing, [()] * (4 * self.threads))
            except ClusterError as error:
                self._probes.pop(location).remove()
                if str(error) == _unseen(location):
                    return False
                raise
        return True

    def require(self, location: Location) -> None:
        if not self.sees(location):
            raise ClusterError(_unseen(location))

    def close(self) -> None:
        self._anchor.cancel()
        self._local.close()
        for probe in self._probes.values():
            probe.remove()
