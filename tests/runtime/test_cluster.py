"""Real worker processes, on loopback."""

import datetime
import operator
import os
import signal
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV
from krr_dask._operators import triangle
from krr_dask._operators.direct import Direct
from krr_dask._operators.rows import RowStore
from krr_dask._runtime import passes
from krr_dask._runtime.journal import Journal
from krr_dask._runtime.opening import open_context
from krr_dask._runtime.runner import Runner
from krr_dask._solvers.preconditioners.factor import LowRankFactor
from krr_dask.errors import ClusterError
from krr_dask.kernels import RBF as GaussianKernel
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.conftest import free_port, listening, wait_until
from tests.reference import rbf, smooth_data

X, Y = smooth_data(3000, 6)
RBF = {"kernel": "rbf", "gamma": 0.15, "fit_intercept": True, "random_state": 0}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def models():
    return [
        KernelRidge(0.01, solver="dense", **RBF),
        KernelRidge(0.01, solver="cg", **RBF),
        KernelRidge(0.01, solver="cg", tiles="zarr", **RBF),
        KernelRidge(0.01, solver="cg", memory_limit="70MB", **RBF),
        KernelRidge(0.01, solver="nystrom", n_components=200, centers="rpcholesky", **RBF),
        KernelRidge(0.01, solver="random_features", n_components=200, route="cg", tol=1e-9, **RBF),
        KernelRidge(0.01, standardize=True),
        KernelRidge(
            0.1, kernel=GaussianKernel(0.3, columns=[0, 1]), trend=[2], solver="cg", summation="tree", tol=1e-9
        ),
        KernelRidgeCV([0.01, 1], cv=3, solver="nystrom", n_components=100, **RBF),
    ]


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.slow
def test_worker_processes_give_the_threads_answers():
    expected = [model.fit(X, Y).predict(X) for model in models()]
    classifier = KernelClassifier(solver="nystrom", n_components=50, random_state=0)
    hinge = KernelClassifier(loss="hinge", solver="cg", tol=1e-3)
    margins = hinge.fit(X[:600], Y[:600] > 0).decision_function(X)
    chances = classifier.fit(X, Y > 0).predict_proba(X)
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        lazy = da.from_array(X, chunks=700).persist()
        for model, answer in zip(models(), expected, strict=True):
            assert np.abs(model.fit(X, Y).predict(X) - answer).max() < 2e-5, model
        for model, answer in list(zip(models(), expected, strict=True))[1::3]:
            assert np.abs(model.fit(lazy, Y).predict(lazy).compute() - answer).max() < 2e-5, model
        np.testing.assert_allclose(classifier.fit(lazy, Y > 0).predict_proba(X), chances, atol=1e-8)
        np.testing.assert_allclose(hinge.fit(X[:600], Y[:600] > 0).decision_function(X), margins, atol=2e-5)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count > 50).values())


@pytest.mark.parametrize("pooled", [True, False])
def test_a_product_moves_a_few_vectors_through_the_driver_however_it_is_cut(monkeypatch, pooled):
    monkeypatch.setattr(passes, "TASK_SECONDS", 2e-4)
    monkeypatch.setattr(triangle, "_RUN_BYTES", 20_000)
    points, moved = np.random.default_rng(0).normal(size=(8000, 6)), {"sent": 0, "received": 0}

    def entries(value):
        if isinstance(value, dict):
            return sum(map(len, value.values()))
        return sum(map(entries, value)) if isinstance(value, list | tuple) else 0

    with (
        LocalCluster(n_workers=2, threads_per_worker=6, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster),
        open_context() as context,
    ):
        runner = context.runner
        submit, result = runner._submit, runner._result

        def sending(function, tasks, spread=False):
            moved["sent"] += entries(tasks)
            return submit(function, tasks, spread)

        def receiving(future):
            moved["received"] += entries(value := result(future))
            return value

        monkeypatch.setattr(runner, "_submit", sending)
        monkeypatch.setattr(runner, "_result", receiving)
        if not pooled:
            monkeypatch.setattr("krr_dask._runtime.cluster._BACKLOG_SHARE", 1e-9)
        found = Direct(bind(GaussianKernel(1.0), Space(6)), RowStore.in_memory(runner, points, 125)).product(
            points[:, :1]
        )
    np.testing.assert_allclose(found[::40], rbf(points[::40], points, 0.5) @ points[:, :1], atol=1e-11)
    if pooled:
        assert moved["sent"] == 8000 and moved["received"] <= 3.5 * 8000
    else:  # the workers have no room for whole vectors
        assert 6 * 8000 < moved["sent"] == moved["received"] < 16 * 8000


def worker_address(_):
    return [get_worker().address]


def test_tasks_that_share_their_data_are_dealt_out_to_every_worker():
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        LocalCluster(n_workers=4, threads_per_worker=1, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster),
        open_context() as context,
    ):
        first, second = context.runner.subtotals(worker_address, [(context.runner.share(X),)] * 8, operator.add)
    assert first == second and len(set(first)) == 4


def test_a_factor_on_workers_is_the_threads_factor_and_sends_the_driver_one_sum_a_panel(monkeypatch):
    def grown(runner):
        store = RowStore.in_memory(runner, X, 100).restricted(kept)
        factor = LowRankFactor(bind(GaussianKernel(2.0), Space(6)), store, scale, np.float64)
        for seed in range(2):
            factor.extend(factor.propose(40, np.random.default_rng(seed)), None, True)
        return factor

    kept, fetched = np.arange(3000) // 150 % 4 > 0, []
    scale = 1 + np.arange(kept.sum()) % 3
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster),
        open_context() as context,
    ):
        fetch = context.runner._fetch
        monkeypatch.setattr(context.runner, "_fetch", lambda own: fetched.append(np.size(own)) or fetch(own))
        factor = grown(context.runner)
        assert fetched == [3, 1, 3, 1]  # the diagonal, a sum, the pivots' rows, a sum
        F = factor.sharded.product(np.eye(80))
        np.testing.assert_allclose(F, grown(context.runner.local).sharded.product(np.eye(80)), atol=1e-9)
        np.testing.assert_allclose(factor.sharded.transposed_product(F), F.T @ F, atol=1e-8)
    np.testing.assert_allclose(factor.take_gram(), F.T @ F, atol=1e-8)
    np.testing.assert_allclose(factor.remaining, scale**2 - (F**2).sum(axis=1), atol=1e-8)


@pytest.mark.parametrize(("seconds", "tasks"), [(100, 8), (3000, 200)])
def test_a_clusters_tasks_stay_short_however_long_the_pass(seconds, tasks):
    runner = Runner(2)
    runner.remote = True
    operator = Direct(bind(GaussianKernel(1.0), Space(6)), RowStore.in_memory(runner, X, 50))
    assert len(list(operator._groups(seconds))) == tasks


@pytest.mark.parametrize(
    "arguments",
    [{"solver": "cg", "memory_limit": "70MB"}, {"solver": "nystrom", "route": "cg", "tol": 1e-9}],
    ids=["cg", "nystrom"],
)
@pytest.mark.slow
def test_workers_may_die_and_join_in_mid_fit(arguments, monkeypatch):
    model = KernelRidge(0.01, **arguments, **RBF)
    expected, record, killed = model.fit(X, Y).predict(X), Journal.record, []
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        pids = list(client.run(os.getpid).values())

        def kill_all_at_the_third_step(self, name, state):
            if name.endswith("cg") and state["steps"] == 3 and not killed:
                killed.extend(os.kill(pid, signal.SIGKILL) for pid in pids)
            record(self, name, state)

        monkeypatch.setattr(Journal, "record", kill_all_at_the_third_step)
        assert np.abs(model.fit(X, Y).predict(X) - expected).max() < 2e-5
    assert killed


def test_no_workers_and_a_paused_worker_end_in_a_message():
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster) as client,
        dask.config.set({"krr-dask.wait": "1s"}),
    ):
        with pytest.raises(ClusterError, match="no working worker for 1 s"):
            KernelRidge().fit(X, Y)
        with dask.config.set({"distributed.worker.memory.pause": 1e-9, "distributed.worker.memory.spill": False}):
            cluster.scale(1)
            wait_until(
                lambda: [worker["status"] for worker in client.scheduler_info()["workers"].values()] == ["paused"]
            )
        with pytest.raises(ClusterError, match="is paused"):
            KernelRidge().fit(X, Y)


def start_cluster(spawn, worker_environment=None, scheme="tcp"):
    port = free_port()
    address = f"{scheme}://127.0.0.1:{port}"
    scheduler = spawn("dask", "scheduler", "--host", address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    options = (
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--no-nanny",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    spawn("dask", "worker", address, *options, env=os.environ | (worker_environment or {}))
    wait_until(lambda: listening(port))
    return address, scheduler


def certificate(folder):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key, name = rsa.generate_private_key(65537, 2048), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, hashes.SHA256())
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "tls.pem").write_bytes(signed.public_bytes(serialization.Encoding.PEM) + private)
    return str(folder / "tls.pem")


@pytest.mark.slow
def test_a_job_and_a_prediction_on_a_running_scheduler_over_tls(space, spawn, monkeypatch):
    space.run(model={"solver": "cg", "tol": 1e-10})
    expected, file = space.predictions["prediction"], certificate(space.folder)
    settings = {
        f"distributed.comm.tls.{key}": file for key in ("ca-file", "scheduler.cert", "worker.cert", "client.cert")
    }
    for key, value in settings.items():
        monkeypatch.setenv("DASK_" + key.upper().replace(".", "__").replace("-", "_"), value)
    address, _ = start_cluster(spawn, scheme="tls")
    with dask.config.set(settings):
        space.run("--force", model={"solver": "cg", "tol": 1e-10}, cluster={"address": address, "wait": "60s"})
        output = space.command(
            "predict",
            space.out / "model.zarr",
            space.folder / "houses.csv",
            "-o",
            space.folder / "p.csv",
            "--address",
            address,
        )
    np.testing.assert_allclose(space.predictions["prediction"], expected, rtol=1e-8)
    assert "Wrote 300" in output


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import krr_dask._version as v; v.__version__ = '0.0.1'", "has krr_dask 0.0.1 but the driver has"),
        ("import sys; sys.modules['krr_dask'] = None", "does not have krr_dask"),
        ("from krr_dask._data.location import Location; Location.exists = lambda self: False", "A worker cannot see"),
    ],
    ids=["version", "absent", "storage"],
)
@pytest.mark.slow
def test_a_worker_that_differs_from_the_driver_is_named(space, spawn, fault, message):
    (space.folder / "sitecustomize.py").write_text(fault)
    address, _ = start_cluster(spawn, {"PYTHONPATH": str(space.folder)})
    assert message in space.run(cluster={"address": address, "wait": "60s"}, status=1)


@pytest.mark.slow
def test_an_unreachable_or_dying_scheduler_ends_in_a_message(space, spawn, monkeypatch):
    address, scheduler = start_cluster(spawn)
    record = Journal.record

    def kill_the_scheduler(self, name, state):
        if name.endswith("survey"):
            scheduler.kill()
            time.sleep(0.5)
        record(self, name, state)

    monkeypatch.setattr(Journal, "record", kill_the_scheduler)
    assert "Lost the scheduler" in space.run(cluster={"address": address, "wait": "15s"}, status=1)
    assert "Cannot reach the scheduler" in space.run(cluster={"address": address, "wait": "1s"}, status=1)
    space.run()
    assert space.metrics["converged"]


def test_a_cluster_manager_named_by_class(space, monkeypatch):
    record, threads = Journal.record, set()

    def count_threads(self, name, state):
        threads.add(tuple(Client.current().nthreads().values()))
        record(self, name, state)

    monkeypatch.setattr(Journal, "record", count_threads)
    space.run(cluster={"class": "distributed.LocalCluster", "workers": 1, "options": {"threads_per_worker": 2}})
    assert threads == {(2,)}
    assert space.metrics["plan"]["worker_memory"] > 0


def test_the_slurm_config_with_stand_ins_for_the_queue(space, monkeypatch):
    """dask-jobqueue is real; sbatch runs its script here, and scancel ends it."""
    programs = {
        "sbatch": 'script=$(cat "$1")\nsetsid bash -c "$script" >/dev/null 2>&1 &\necho "Submitted batch job $!"',
        "scancel": 'kill -- "-$1"',
    }
    for name, body in programs.items():
        (space.folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (space.folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{space.folder}{os.pathsep}{os.environ['PATH']}")
    changes = {
        "data.train": space.folder / "houses.csv",
        "output": space.out,
        "cluster.workers": 1,
        "cluster.wait": "60s",
    }
    changes |= {"cluster.options.cores": 1, "cluster.options.scheduler_options": "{host: 127.0.0.1}"}
    changes |= {"cluster.options.worker_extra_args": "[--host, 127.0.0.1, --dashboard-address, '127.0.0.1:0']"}
    space.command(
        "run",
        Path(__file__).parents[2] / "configs/slurm.yaml",
        *(f"--set={key}={value}" for key, value in changes.items()),
    )
    assert space.metrics["plan"]["worker_memory"] > 0
    assert space.metrics["test"]["r2"] > 0.9
