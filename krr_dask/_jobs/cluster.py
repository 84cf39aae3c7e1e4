"""Starting or joining the cluster that a job names."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from dask.utils import parse_timedelta

from krr_dask._jobs.config.schema import ClusterKeys
from krr_dask._runtime.budget import parse_memory
from krr_dask._runtime.runner import local_threads
from krr_dask._specs import import_object
from krr_dask.errors import ClusterError, InputError

_log = logging.getLogger("krr_dask")
#: Queues are slow, but a scheduler that is up answers at once.
_CONNECT_SECONDS = 60
#: Dask's watching of itself takes a twentieth of a core in the driver, for a dashboard that a job does not open.
_UNWATCHED = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "400ms",
    "distributed.worker.profile.enabled": False,
}


def local_size(keys: ClusterKeys) -> tuple[int, int]:
    """Return the number of local workers, and the number of threads in each."""
    threads = keys.threads_per_worker or 1
    return keys.workers or max(1, local_threads() // threads), threads


def _unwatched(keys: ClusterKeys) -> dict[str, Any]:
    """Return dask settings for a plain local cluster. Those that the user has changed are left alone."""
    if keys.manager or keys.options:
        return {}
    defaults = dask.config.merge(*dask.config.defaults)
    return {
        key: value
        for key, value in _UNWATCHED.items()
        if dask.config.get(key, None) == dask.config.get(key, None, config=defaults)
    }


def _start(keys: ClusterKeys) -> Any:
    """Start the cluster of the job's class, or a local one that listens on this machine alone."""
    from distributed import LocalCluster, SpecCluster

    kind = LocalCluster
    if keys.manager:
        kind = import_object(keys.manager if ":" in keys.manager else ":".join(keys.manager.rsplit(".", 1)))
    options = dict(keys.options)
    if isinstance(kind, type) and issubclass(kind, LocalCluster):
        workers, threads = local_size(keys)
        memory = parse_memory(keys.memory_limit) if keys.memory_limit else "auto"
        quiet: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
        quiet["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        options = {"n_workers": workers, "threads_per_worker": threads, "memory_limit": memory, **quiet} | options
    elif kind.__module__.startswith("dask_jobqueue") and issubclass(kind, SpecCluster):
        # Workers on other nodes must reach the scheduler, but nobody needs its dashboard.
        options["scheduler_options"] = {"dashboard_address": "127.0.0.1:0"} | options.get("scheduler_options", {})
    try:
        return kind(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot start {kind.__name__} with cluster.options: {error}") from error
    except (OSError, RuntimeError) as error:
        raise ClusterError(f"Cannot start {kind.__name__}: {error}") from error


def _await_workers(client: Any, wanted: int, wait: float) -> None:
    """Wait for the first worker, then briefly for the rest: the plan is made for those that have come."""
    started = time.monotonic()
    first = None
    while True:
        count = len(client.nthreads())
        if count >= wanted:
            return
        if count and not first:
            first = time.monotonic()
        if first and time.monotonic() - first > min(wait, 30):
            _log.info("Starting with %d of %d workers; others may join.", count, wanted)
            return
        if not first and time.monotonic() - started > wait:
            raise ClusterError(
                f"No worker joined the cluster within {wait:g} s. Start workers, check the queue, or "
                "raise cluster.wait."
            )
        time.sleep(0.2)


@contextmanager
def connected(keys: ClusterKeys | None) -> Iterator[None]:
    """Make the job's cluster the active one. Dask's own configuration supplies TLS."""
    if keys is None:
        yield
        return
    from distributed import Client

    wait = parse_timedelta(keys.wait)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"krr-dask.wait": wait}))
        cluster = None
        if keys.address is None:
            stack.enter_context(dask.config.set(_unwatched(keys)))
            cluster = _start(keys)
            stack.callback(_close, cluster)
            if keys.manager and keys.workers:
                cluster.scale(keys.workers)
        patience = min(wait, _CONNECT_SECONDS)
        try:
            client = Client(keys.address or cluster, timeout=patience)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(
                f"Cannot reach the scheduler at {keys.address or cluster} within {patience:g} s ({error}). "
                "Check the address, that the scheduler runs, and Dask's TLS settings."
            ) from error
        stack.callback(_close, client)
        # An adaptive cluster starts a worker only for a task, and keeps its last one while that holds a result.
        stack.callback(client.submit(int, pure=False).release)
        _await_workers(client, keys.workers or 1, wait)
        yield


def _close(thing: Any) -> None:
    with suppress(OSError, RuntimeError):  # the work is saved by now, whatever state the cluster is in
        thing.close(timeout=5)
