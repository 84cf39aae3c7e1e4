"""The workers to which a caller's ``dask.annotate`` confines tasks.

The scheduler enforces the annotations. They are read here so that a plan counts only the workers that it will get.
"""

from dataclasses import dataclass
from typing import Any

import dask
from distributed.comm import resolve_address


def _spellings(worker: Any) -> set[Any]:
    """Return a worker's name, host or address as it was given, and as the scheduler writes it if it is an address."""
    if isinstance(worker, tuple):
        worker = "{}:{}".format(*worker)
    try:
        return {worker, resolve_address(str(worker))}
    except (ValueError, OSError):
        return {worker}


@dataclass(frozen=True)
class Restrictions:
    """With no workers and no resources, every worker is admitted."""

    workers: frozenset[Any]
    resources: dict[str, float]

    @classmethod
    def current(cls) -> "Restrictions":
        """Read the annotations. Those that are mere wishes, or functions of a task's key, rule out no worker."""
        annotations = dask.get_annotations()
        if annotations.get("allow_other_workers"):
            return cls(frozenset(), {})
        workers, resources = annotations.get("workers"), annotations.get("resources")
        if workers is None or callable(workers):
            workers = []
        elif not isinstance(workers, list | tuple | set):
            workers = [workers]
        if resources is None or callable(resources):
            resources = {}
        return cls(frozenset(spelling for worker in workers for spelling in _spellings(worker)), resources)

    def admits(self, address: str, worker: dict[str, Any]) -> bool:
        """Tell whether tasks may run on a worker, given the scheduler's description of it."""
        if self.workers and self.workers.isdisjoint({address, worker["name"], worker["host"]}):
            return False
        return all(worker["resources"].get(name, 0) >= amount for name, amount in self.resources.items())


def release_stranded(dask_scheduler: Any) -> None:
    """Start the tasks that wait for a worker that they merely wished for. It runs on the scheduler.

    If no worker was left when they became ready, Dask looks at them again only when that very worker comes back.
    """
    stranded = [task.key for task in dask_scheduler.unrunnable if task.loose_restrictions and "krr_" in str(task.key)]
    dask_scheduler.transitions(dict.fromkeys(stranded, "processing"), stimulus_id="krr-dask-stranded")


def caller_places_tasks() -> bool:
    """Tell whether the annotations say where tasks run. An annotation of ours would then replace or loosen theirs."""
    annotations = dask.get_annotations()
    return annotations.get("workers") is not None or bool(annotations.get("resources"))
