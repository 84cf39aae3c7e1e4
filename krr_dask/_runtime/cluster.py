"""Running tasks on a Dask cluster, where every way of getting stuck ends in a message."""

import functools
import importlib.metadata
import os
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import distributed
from dask.sizeof import sizeof

from krr_dask._data.arrays import GraphBlock
from krr_dask._data.location import Location
from krr_dask._data.rows import Block
from krr_dask._linalg.threads import serial_blas
from krr_dask._runtime.runner import Runner
from krr_dask._version import __version__
from krr_dask.errors import ClusterError

_PACKAGES = ("dask", "distributed", "numba", "numpy", "scipy", "zarr")
_POLL_SECONDS = 1.0
#: A worker that has sent no heartbeat for this long does not count as working.
_SILENT_SECONDS = 15.0
_ATTEMPTS = 4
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
    """Runs with every task, so that a worker that joins late is checked too."""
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
class _Task:
    """Wraps the function so that Dask does not look inside it."""

    function: Callable[..., Any]
    versions: tuple[tuple[str, str], ...]
    probes: tuple[Location, ...]

    def __call__(self, *arguments: Any) -> Any:
        _check_worker(self.versions, self.probes)
        with serial_blas():
            return self.function(*arguments)


@dataclass
class _Submitted:
    future: Any
    again: Callable[[], Any]

    def cancel(self) -> None:
        self.future.release()


def _identity(value: Any) -> Any:
    return value


def _nothing(*_: Any) -> None:
    return None


class ClusterRunner(Runner):
    """Nothing is scattered: all data comes from tasks, which the scheduler reruns when a worker dies."""

    remote = True

    def __init__(self, client: Any, wait: float, local_threads: int) -> None:
        self._client, self._wait, self._local = client, wait, Runner(local_threads)
        self._probes: dict[Location, Location] = {}
        self._surveyed_at = 0.0
        started = time.monotonic()
        while not self._survey()[0]:
            self._give_up_after(started, "The cluster has had no working worker")
            time.sleep(0.2)
        self._check_packages()

    @property
    def local(self) -> Runner:
        return self._local

    def _survey(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The workers that can take tasks, and a word on each that cannot."""
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            ask = self._client.scheduler.identity
            workers = self._client.sync(ask, n_workers=-1, callback_timeout=max(self._wait, 5))["workers"]
        except OSError as error:
            raise ClusterError(
                f"Lost the scheduler ({error or 'no answer'}). Start it again and rerun: the work resumes "
                "from its last checkpoint."
            ) from error
        # Heartbeats carry the scheduler's clock, so compare them with each other unless they stand still.
        beat, now = max((worker["last_seen"] for worker in workers.values()), default=0.0), time.monotonic()
        if not self._surveyed_at or beat != self._beat[0]:
            self._beat: tuple[float, float] = (beat, now)
        clock = beat + now - self._beat[1]
        states = {
            address: "not answering" if clock - worker["last_seen"] > _SILENT_SECONDS else worker["status"]
            for address, worker in workers.items()
        }
        working = [workers[address] for address, state in states.items() if state == "running"]
        self._surveyed_at = now
        if working:
            self.workers, self.threads = len(working), sum(worker["nthreads"] for worker in working)
            self.worker_memory = min(worker["memory_limit"] or float("inf") for worker in working)
        return working, [f"{address} is {state}" for address, state in states.items() if state != "running"]

    def _give_up_after(self, since: float, problem: str) -> None:
        if time.monotonic() - since > self._wait:
            stuck = "; ".join(self._survey()[1])
            raise ClusterError(
                f"{problem} for {self._wait:g} s{f' ({stuck})' if stuck else ''}. Start workers, give paused ones "
                "more memory, or wait longer (cluster.wait in a job, the Dask setting krr-dask.wait in Python)."
            )

    def _check_packages(self) -> None:
        # A lambda travels by value, so it also runs on a worker that lacks this package.
        found = self._client.submit(
            lambda: importlib.import_module("importlib.util").find_spec("krr_dask") is not None, pure=False
        )
        if not self._result(_Submitted(found, lambda: self._client.submit(_identity, True, pure=False))):
            raise ClusterError(
                "A worker does not have krr_dask. Install the same version as the driver on every worker."
            )
        self.map(_nothing, [()] * self.threads)

    def _resolved(self, value: Any) -> Any:
        """Blocks of a Dask array are computed by the cluster, near their inputs."""
        if isinstance(value, GraphBlock):
            return self._client.get(value.graph, value.key, sync=False)
        return type(value)(map(self._resolved, value)) if type(value) in (list, tuple) else value

    def _submit(self, function: Callable[..., Any], arguments: tuple) -> _Submitted:
        task = _Task(function, _versions(), tuple(self._probes.values()))

        def send() -> Any:
            key = f"krr{function.__name__}-{uuid.uuid4().hex}"
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                return self._client.submit(task, *self._resolved(arguments), key=key, retries=0)

        return _Submitted(send(), send)

    async def _fetch(self, future: Any) -> Any:
        """A coroutine, so that the transfer too can be given a time limit."""
        return await self._client.gather(future, asynchronous=True)

    def _finish(self, submitted: _Submitted, fetch: bool) -> Any:
        healthy_at, attempt = time.monotonic(), 1
        while True:
            try:
                if submitted.future.exception(timeout=_POLL_SECONDS) is None and not fetch:
                    return submitted.future
                return self._client.sync(self._fetch, submitted.future, callback_timeout=max(self._wait, 60))
            except _LOST as error:
                self._survey()
                if (attempt := attempt + 1) > _ATTEMPTS:
                    raise ClusterError(
                        f"A task was lost with its worker {_ATTEMPTS} times ({type(error).__name__}). The workers "
                        "probably run out of memory: give them more, or fewer threads each."
                    ) from error
                submitted.future = submitted.again()
            except TimeoutError:
                if submitted.future.status == "error":
                    raise
                working, stuck = self._survey()
                if working and not stuck:
                    healthy_at = time.monotonic()
                self._give_up_after(healthy_at, "A task has waited for a working worker")

    def _result(self, future: Any) -> Any:
        if time.monotonic() - self._surveyed_at > 5 * _POLL_SECONDS:
            self._survey()  # later passes are cut for the workers that have joined or left
        return self._finish(future, fetch=True)

    def hold(self, function: Callable[..., Any], tasks: Iterable[tuple]) -> list[Any]:
        return [self._finish(submitted, fetch=False) for submitted in [self._submit(function, task) for task in tasks]]

    def share(self, value: Any) -> Any:
        return self._submit(_identity, (value,)).future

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
        self._local.close()
        for probe in self._probes.values():
            probe.remove()
