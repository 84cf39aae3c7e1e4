"""Many jobs in turn, sharing a cluster, parsed data and stored tiles. One failure does not stop the rest."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from krr_dask._data.location import Location
from krr_dask._jobs.cluster import connected
from krr_dask._jobs.config.job import Job, load_jobs
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.outcome import Outcome, failure, noted
from krr_dask._jobs.run import earlier_result, open_inputs, reading_key, run_job
from krr_dask._runtime.context import full_disk_explained
from krr_dask.errors import ClusterError, InputError

_log = logging.getLogger("krr_dask")


def clear_work(work: Location, kinds: str) -> None:
    """Remove a work folder's entries of these ``kinds``, such as ``fit|data``.

    The user's files there are left alone.
    """
    for name in work.names():
        if re.fullmatch(rf"({kinds})-[0-9a-f]{{20}}|\.probe-\d+-[0-9a-f]{{32}}", name):
            (work / name).remove()
    work.remove_if_empty()


def _has_checkpoints(work: Location) -> bool:
    return any(name.startswith("fit-") and (work / name / "checkpoints").names() for name in work.names())


class _JobBatch:
    """What the jobs of one command share: a cluster, digests of their inputs, and parsed data."""

    def __init__(self, jobs: list[Job], force: bool, stack: ExitStack) -> None:
        self._force = force
        self._stack = stack
        self._cluster = stack.enter_context(ExitStack())
        self._cluster_keys: list[Any] = []
        self._digests: dict[str, str] = {}
        self._users = Counter(map(reading_key, jobs))
        self._sharing = {key for key, count in self._users.items() if count > 1}
        #: The first job that reads some data keeps it for the others, in its work folder.
        self._keepers: dict[str, Job] = {}
        self._unfinished: set[str] = set()
        self._outputs: dict[Location, str] = {}

    def _connect(self, job: Job) -> None:
        if self._cluster_keys != [job.keys.cluster]:
            self._disconnect()
            self._cluster.enter_context(connected(job.keys.cluster))
            self._cluster_keys = [job.keys.cluster]

    def _disconnect(self) -> None:
        self._cluster_keys = []
        self._cluster.close()

    def _attempt(self, job: Job, notes: list[str]) -> Outcome:
        """Run one job under its lease, unless it has finished already."""
        if self._outputs.setdefault(job.output, job.name) != job.name:
            raise InputError(f"{self._outputs[job.output]} has the same output, {job.output}. Give each job its own.")
        if job.keys.cluster is None:
            self._disconnect()
        inputs = open_inputs(job, self._digests)
        key = reading_key(job)
        with ExitStack() as job_stack:
            lease = job_stack.enter_context(Lease(job.output))
            metrics = earlier_result(job, inputs, self._force)
            keeper = self._keepers.setdefault(key, job)
            if keeper is job:  # its lease guards the shared data until the batch ends
                self._stack.enter_context(job_stack.pop_all())
            summary = "already finished"
            if metrics is None:
                self._connect(job)
                metrics = run_job(job, inputs, lease, keeper.work, key in self._sharing, notes)
                summary = "done"
            clear_work(job.work, "fit" if keeper is job else "fit|data|tiles")
        if metrics.converged:
            return Outcome(job.name, 0, summary, job.output, metrics)
        return Outcome(job.name, 3, f"{summary}, but not converged", job.output, metrics)

    def run(self, job: Job) -> Outcome:
        """Run one job and return its outcome, also if it fails. Shared data is removed after its last user."""
        key = reading_key(job)
        try:
            with noted() as notes, full_disk_explained():
                outcome = self._attempt(job, notes)
        except Exception as error:
            outcome = Outcome(job.name, *failure(error))
            _log.error("%s", outcome.summary)
            keeper = self._keepers.get(key)
            if outcome.status != 2 or (keeper and _has_checkpoints(keeper.work)):
                self._unfinished.add(key)
            if isinstance(error, ClusterError):
                self._disconnect()
        self._users[key] -= 1
        if self._users[key] == 0 and key in self._keepers and key not in self._unfinished:
            clear_work(self._keepers[key].work, "fit|data|tiles")
        return outcome


def run_batch(files: Sequence[Path], overrides: Sequence[str], force: bool) -> list[Outcome]:
    """Run the jobs in these files, and return an outcome for each.

    Every file is checked before the first job starts.
    """
    entries: list[Job | Outcome] = []
    for file in dict.fromkeys(files):
        try:
            entries += load_jobs(file, overrides)
        except Exception as error:
            refused = Outcome(str(file), *failure(error))
            entries.append(refused)
            _log.error("%s", refused.summary)
    outcomes = []
    with ExitStack() as stack:
        batch = _JobBatch([entry for entry in entries if isinstance(entry, Job)], force, stack)
        for number, entry in enumerate(entries, 1):
            if isinstance(entry, Job) and len(entries) > 1:
                _log.info("Job %d of %d: %s", number, len(entries), entry.name)
            outcomes.append(batch.run(entry) if isinstance(entry, Job) else entry)
    return outcomes
