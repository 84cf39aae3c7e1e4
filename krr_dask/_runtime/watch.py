"""Watching a cluster's workers: how many can take tasks, and whether a wait can still end."""

import time
from typing import Any

from krr_dask._runtime.restrictions import Restrictions
from krr_dask.errors import ClusterError

#: A worker that has sent no heartbeat for this long does not count as working.
_SILENT_SECONDS = 15.0
_SILENT = "not answering"
_EXCLUDED = "ruled out by dask.annotate"
#: Stands for the memory of a worker that has no limit.
_AMPLE_BYTES = 1e12


class Watch:
    """Surveys the workers that tasks may run on.

    Its sizes are those of the last survey that found a working worker.
    """

    def __init__(self, client: Any, wait: float) -> None:
        self._client, self._wait = client, wait
        self.workers = 0
        self.threads = 0
        self.worker_memory = _AMPLE_BYTES
        self.surveyed_at = 0.0
        #: The address of each working thread's worker, in an order that lasts.
        self.seats: list[str] = []
        self._beat = (-1.0, 0.0)
        self._states: dict[str, str] = {}
        self._busy: set[str] = set()
        self._restrictions = Restrictions.current()
        self._excluded: list[str] = []

    def _ask(self, question: str, **arguments: Any) -> Any:
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            ask = getattr(self._client.scheduler, question)
            return self._client.sync(ask, **arguments, callback_timeout=max(self._wait, 5))
        except OSError as error:
            raise ClusterError(
                f"Lost the scheduler ({str(error) or 'no answer'}). Start it again and rerun: the work resumes "
                "from its last checkpoint."
            ) from error

    def survey(self) -> bool:
        """Ask the scheduler about its workers, and tell whether any can take tasks."""
        workers = self._ask("identity", n_workers=-1)["workers"]
        self._excluded = [address for address in workers if not self._restrictions.admits(address, workers[address])]
        for address in self._excluded:
            del workers[address]
        # Heartbeats carry the scheduler's clock, so compare them with each other unless they stand still.
        beat = max((worker["last_seen"] for worker in workers.values()), default=0.0)
        now = time.monotonic()
        if beat != self._beat[0]:
            self._beat = (beat, now)
        clock = beat + now - self._beat[1]
        self.surveyed_at = now
        self._states = {
            address: _SILENT if clock - worker["last_seen"] > _SILENT_SECONDS else worker["status"]
            for address, worker in workers.items()
        }
        self._busy = {
            address
            for address, worker in workers.items()
            if self._states[address] != _SILENT and worker["metrics"].get("task_counts", {}).get("executing")
        }
        working = {address: workers[address] for address, state in self._states.items() if state == "running"}
        if working:
            self.seats = [address for address in sorted(working) for _ in range(working[address]["nthreads"])]
            self.workers, self.threads = len(working), len(self.seats)
            self.worker_memory = min(worker["memory_limit"] or _AMPLE_BYTES for worker in working.values())
        return bool(working)

    def await_worker(self) -> None:
        started = time.monotonic()
        while not self.survey():
            self.give_up_after(started, "The cluster has had no working worker")
            time.sleep(0.2)

    def holds_up(self, key: str) -> bool:
        """Tell whether this task is kept from running by the lack of a worker, or by a paused or silent one."""
        any_working = self.survey()
        # A paused worker still finishes the tasks that it has begun.
        stuck = [address for address, state in self._states.items() if state != "running" and address not in self._busy]
        if not self._busy:  # nothing runs, so what the task needs must be with a stuck worker, if there is one
            return bool(stuck) or not any_working
        assigned = self._ask("processing", workers=None) if stuck else {}
        return any(key in assigned.get(address, ()) for address in stuck)

    def give_up_after(self, since: float, problem: str) -> None:
        """Raise ``ClusterError``, naming the workers that are stuck, if the wait that began at ``since`` is over."""
        if time.monotonic() - since > self._wait:
            states = self._states | dict.fromkeys(self._excluded, _EXCLUDED)
            stuck = "; ".join(f"{address} is {state}" for address, state in states.items() if state != "running")
            raise ClusterError(
                f"{problem} for {self._wait:g} s{f' ({stuck})' if stuck else ''}. Start workers, give paused ones "
                "more memory, or wait longer (cluster.wait in a job, the Dask setting krr-dask.wait in Python)."
            )
