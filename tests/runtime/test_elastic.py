"""Clusters that start empty, grow, shrink or have a paused worker. All are on loopback."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.core import Status

from krr_dask import KernelRidge
from krr_dask._runtime import watch
from krr_dask._runtime.cluster import ClusterRunner
from krr_dask._runtime.journal import Journal
from krr_dask._runtime.opening import open_context
from krr_dask.errors import ClusterError
from tests.conftest import wait_until
from tests.reference import smooth_data
from tests.runtime.test_cluster import LOOPBACK

pytestmark = pytest.mark.slow

X, Y = smooth_data(1500, 4)
RBF = {"kernel": "rbf", "gamma": 0.15}
QUICK = {"minimum": 0, "maximum": 2, "interval": "50ms", "wait_count": 2}


@contextmanager
def cluster_of(workers, wait="20s", **client_options):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://", "processes": False}
    # These workers share the test's process, whose size says nothing of theirs.
    memory = {f"distributed.worker.memory.{name}": False for name in ("pause", "spill", "target")}
    with (
        dask.config.set({"krr-dask.wait": wait, **memory}),
        LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit="2GB", **options) as cluster,
        Client(cluster, **client_options) as client,
    ):
        yield cluster, client


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def pause(client, address):
    client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused), workers=[address])
    wait_until(lambda: client.scheduler_info()["workers"][address]["status"] == "paused")


def nap(seconds):
    time.sleep(seconds)
    return get_worker().address


def test_an_adaptive_cluster_that_starts_empty_serves_a_fit_and_a_job(space):
    model = KernelRidge(0.01, solver="nystrom", n_components=100, random_state=0, **RBF)
    lazy = da.from_array(X, chunks=400)
    expected = model.fit(lazy, Y).predict(X)
    space.run()
    alone = space.predictions["prediction"]
    with cluster_of(0) as (cluster, _):
        cluster.adapt(**QUICK)
        np.testing.assert_allclose(model.fit(lazy, Y).predict(lazy).compute(), expected, atol=1e-7)
        wait_until(lambda: not cluster.scheduler.workers and not cluster.workers)  # nothing of ours keeps them
        space.run("--force", cluster={"address": cluster.scheduler_address, "wait": "20s"})
    np.testing.assert_allclose(space.predictions["prediction"], alone, rtol=1e-8)
    assert space.metrics["plan"]["worker_memory"] > 0


def test_an_adaptive_cluster_keeps_a_worker_while_the_driver_works_and_grows_for_a_long_pass():
    with cluster_of(0) as (cluster, _):
        # As with the defaults, a task lasts two fifths of the time that the cluster aims for.
        cluster.adapt(**QUICK, target_duration="250ms")
        with open_context() as context:
            first = set(cluster.scheduler.workers)
            time.sleep(0.6)
            assert set(cluster.scheduler.workers) == first
            assert context.budget.workers == 1
            used = set()
            for address in context.runner.stream(nap, [(0.1,)] * 200, window=1):
                if len(used := used | {address}) == 2:
                    break
            assert len(used) == 2


def test_a_plan_made_for_one_worker_uses_those_that_join_but_large_results_do_not_pile_up():
    def most_under_way(runner, size):
        sent = []
        tasks = (sent.append(number) or (size, "u1") for number in range(10))
        return max(len(sent) - done for done, _ in enumerate(runner.stream(np.zeros, tasks, window=1)))

    with cluster_of(1) as (cluster, client), open_context() as context:
        assert most_under_way(context.runner, 60_000_000) == 1
        cluster.scale(3)
        client.wait_for_workers(3)
        wait_until(lambda: context.runner.map(int, [()]) and context.runner.threads == 3)
        assert most_under_way(context.runner, 90_000_000) == 3


def test_scaling_down_in_mid_fit_even_to_nothing_keeps_the_answer(monkeypatch):
    model = KernelRidge(1e-4, solver="nystrom", n_components=300, route="cg", tol=1e-9, random_state=0, **RBF)
    expected, record, sizes = model.fit(X, Y).predict(X), Journal.record, [1, 0]
    with cluster_of(2) as (cluster, _):

        def shrink(self, name, state):
            if name.endswith("cg") and sizes:
                cluster.scale(size := sizes.pop(0))
                wait_until(lambda: len(cluster.scheduler.workers) == len(cluster.workers) == size)
                if not size:
                    cluster.adapt(**QUICK)
            record(self, name, state)

        monkeypatch.setattr(Journal, "record", shrink)
        np.testing.assert_allclose(model.fit(da.from_array(X, chunks=400), Y).predict(X), expected, atol=1e-6)
    assert not sizes


def test_a_task_longer_than_the_wait_outlasts_a_paused_worker_even_its_own():
    with cluster_of(2, wait="2s") as (cluster, client), open_context() as context:
        idle, busy = cluster.scheduler.workers
        pause(client, idle)
        later = threading.Timer(3.2, pause, (client, busy))
        later.start()
        assert context.runner.map(nap, [(6.5,)]) == [busy]
        later.join()


def test_a_task_that_a_stuck_worker_holds_ends_in_a_message_though_others_are_busy(monkeypatch, tmp_path):
    monkeypatch.setattr(watch, "_SILENT_SECONDS", 1.5)
    with cluster_of(2, wait="1s") as (cluster, client), open_context() as context:
        stuck, busy = cluster.workers.values()
        other = client.submit(wait_until, (tmp_path / "end").exists, 30, workers=[busy.address])
        wait_until(lambda: busy.state.executing)
        # It takes tasks, but starts none and sends no heartbeat.
        client.run(lambda dask_worker: dask_worker.periodic_callbacks["heartbeat"].stop(), workers=[stuck.address])
        stuck.state.running = False
        with pytest.raises(ClusterError, match=f"A task has waited.*{stuck.address} is not answering"):
            context.runner.map(nap, [(0,)])
        assert not other.done()
        (tmp_path / "end").touch()


def test_a_task_whose_input_is_with_a_paused_worker_ends_in_a_message():
    with cluster_of(2, wait="1s") as (cluster, client), open_context() as context:
        pause(client, paused := next(iter(cluster.scheduler.workers)))
        never = client.submit(nap, 0, workers=[paused])
        with pytest.raises(ClusterError, match=f"A task has waited.*{paused} is paused"):
            context.runner.map(str, [(never,)])


def test_every_way_of_naming_a_client_runs_on_it():
    model = KernelRidge(0.01, solver="cg", tol=1e-10, **RBF)
    expected = model.fit(X[:300], Y[:300]).predict(X[:9])
    with cluster_of(1, set_as_default=False) as (_, named):

        def runs_on(client, choice):
            with choice:
                lazy = da.from_array(X[:300], chunks=100).persist()
                lazy.sum().compute()
                before = tasks_run(client)
                np.testing.assert_allclose(model.fit(lazy, Y[:300]).predict(X[:9]), expected, atol=1e-7)
            return tasks_run(client) > before + 10

        assert runs_on(named, dask.config.set(scheduler=named))
        with cluster_of(1) as (_, default):
            assert runs_on(named, dask.config.set(scheduler=named.get))
            assert runs_on(named, named.as_current())
            assert runs_on(default, dask.config.set(scheduler="Distributed"))
            assert not runs_on(default, dask.config.set(scheduler="threads"))


def _halved(value):
    return value / 2


@pytest.mark.slow
def test_work_that_was_dealt_out_is_redone_after_every_worker_is_replaced():
    with LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        runner = ClusterRunner(client, 20, 1)
        held = runner.hold(_halved, [(8,)], spread=True)
        os.kill(client.submit(os.getpid).result(), signal.SIGKILL)
        wait_until(lambda: not cluster.scheduler.workers)
        assert runner.map(_halved, zip(held)) == [2]
