"""Interrupted work goes on from its checkpoints, and never from another fit's."""

import json
import random
import signal
import subprocess
import time
from contextlib import suppress

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV
from krr_dask._data.location import Location
from krr_dask._jobs import lease
from krr_dask._jobs.predict import spool
from krr_dask._runtime import passes
from krr_dask._runtime.journal import Journal
from krr_dask._solvers.features import iterative, pivots
from krr_dask._solvers.preconditioners import low_rank, panels
from krr_dask._training import fit_plan
from krr_dask.errors import InputError, StorageError
from tests.conftest import free_port, houses, listening, wait_until
from tests.reference import smooth_data

X, Y = smooth_data(3100, 6)
RBF = {"kernel": "rbf", "gamma": 0.15, "random_state": 0}


class Recorder:
    """Notes each checkpoint's name, and raises after a chosen one."""

    def __init__(self, monkeypatch):
        self.names, self.stop, self.error = [], lambda: False, KeyboardInterrupt()
        record = Journal.record

        def recording(journal, name, state):
            record(journal, name, state)
            if journal.lasting:
                journal.flush()
                self.names.append(name)
                if self.stop():
                    self.stop = lambda: False
                    raise self.error

        monkeypatch.setattr(Journal, "record", recording)
        monkeypatch.setattr(passes, "task_count", lambda seconds, threads, most: 1000 * most)

    def stop_at(self, ending, count):
        self.names.clear()
        self.stop = lambda: sum(name.endswith(ending) for name in self.names) == count


@pytest.fixture
def recorder(monkeypatch):
    return Recorder(monkeypatch)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize(
    ("model", "stage", "count"),
    [
        (KernelRidge(0.01, solver="cg", **RBF), "panel1", 1),
        (KernelRidge(0.01, solver="cg", fit_intercept=True, **RBF), "cg", 4),
        (KernelRidge(0.01, solver="nystrom", route="gram", tol=1e-9, **RBF), "summary", 2),
        (KernelRidge(1, solver="nystrom", route="gram", **RBF), "summary-late.summary", 2),
        (KernelRidge(0.01, solver="nystrom", route="cg", **RBF), "sketch0of1", 1),
        (KernelRidge(0.01, solver="random_features", route="cg", **RBF), "cg", 4),
        (KernelRidge(9, solver="nystrom", n_components=5, route="sampled", **RBF), "start-sums", 1),
        (KernelRidgeCV([0.1, 1], cv=3, **RBF), "scores1", 1),
        (KernelRidgeCV([0.1, 1], cv=3, solver="nystrom", **RBF), "scores1", 1),
        (KernelClassifier(solver="cg", **RBF), "newton", 2),
        (KernelRidgeCV(kernel="matern", cv="likelihood", trend="linear", random_state=0), "start0", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_stage_resumes_to_the_same_answer_and_repeats_nothing(tmp_path, recorder, model, stage, count):
    y = Y > 0 if isinstance(model, KernelClassifier) else Y
    expected = model.set_params(work_dir=tmp_path).fit(X, y)._model.coefficients
    whole = recorder.names.copy()
    recorder.stop_at(stage, count)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    np.testing.assert_allclose(model.fit(X, y)._model.coefficients, expected, atol=1e-7 * np.abs(expected).max())
    assert recorder.names == whole  # before and after the interruption: no step is taken twice
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", ["cg", "final"])
def test_a_tree_resumes_and_still_checks_its_sums(tmp_path, recorder, stage):
    model = KernelRidge(0.1, kernel="matern", summation="tree", preconditioner="neighbors", tol=1e-9, work_dir=tmp_path)
    expected, whole = model.fit(X[:, :2], Y).predict(X[:, 2:4]), len(recorder.names)
    recorder.stop_at(stage, 5 if stage == "cg" else 1)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :2], Y)
    np.testing.assert_allclose(model.fit(X[:, :2], Y).predict(X[:, 2:4]), expected, atol=1e-6)
    assert len(recorder.names) <= whole + 2 and model.residual_check_["error"] <= 1


def test_a_long_pass_of_cg_on_features_resumes_midway(tmp_path, recorder, monkeypatch):
    monkeypatch.setattr(iterative, "_LONG_PASS_SECONDS", 0)
    model = KernelRidge(0.1, solver="nystrom", n_components=20, route="cg", work_dir=tmp_path, **RBF)
    lazy = da.from_array(X, chunks=(800, -1))
    expected, whole = model.fit(lazy, Y).dual_coef_, recorder.names.copy()
    passes = [name for name in dict.fromkeys(whole) if ".pass-" in name]
    assert whole.count(passes[2]) > 2
    recorder.stop_at(passes[2], 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(lazy, Y)
    assert {file.name.partition("@")[0] for file in tmp_path.glob("*/checkpoints/*pass-*")} == {passes[2]}
    np.testing.assert_array_equal(model.fit(lazy, Y).dual_coef_, expected)
    assert recorder.names == whole


NYSTROM = RBF | {"solver": "nystrom", "n_components": 40}
WIDTHS = {"alphas": [0.01, 1], "gammas": [1e-4, 0.2, 5], "cv": 2, "solver": "nystrom", "random_state": 0}


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (KernelRidge(0.1, solver="cg", tol=1e-9, fit_intercept=True, **RBF), 900),
        (KernelRidge(0.1, route="cg", tol=1e-9, **NYSTROM), 2100),
        (KernelRidge(9, route="sampled", tol=1e-9, fit_intercept=True, **NYSTROM | {"n_components": 5}), 3100),
        (KernelRidge(0.1, **NYSTROM | {"solver": "random_features"}), 2100),
        (KernelRidgeCV(centers="rpcholesky", n_components=60, **WIDTHS), 500),
        (KernelRidgeCV(n_components=30, route="cg", tol=1e-9, **WIDTHS), 300),
        (KernelRidgeCV(length_scale="per_feature", random_state=0), 80),
        (KernelRegressor(loss="huber", tol=1e-12, **NYSTROM), 1100),
        (KernelClassifier(loss="hinge", tol=1e-9, **RBF), 100),
    ],
    ids=["cg", "sketched", "sampled", "fourier", "pivoted-widths", "widths", "scales", "huber", "hinge"],
)
@pytest.mark.heavy
@pytest.mark.slow
def test_no_work_dir_and_no_interruption_changes_the_answer(tmp_path, recorder, model, rows):
    def answer():
        model.fit(X[:rows], Y[:rows] > 0 if isinstance(model, KernelClassifier) else Y[:rows])
        return getattr(model, "decision_function", model.predict)(X[-50:])

    expected = answer()
    model.set_params(work_dir=tmp_path)
    np.testing.assert_allclose(answer(), expected, atol=1e-7)
    # One run is stopped after every checkpoint in turn, and others once each, at random.
    for stops in (range(1, len(recorder.names) + 1), *zip(random.Random(0).sample(range(1, len(recorder.names)), 2))):
        recorder.names.clear()
        for stop in stops:
            recorder.stop = lambda stop=stop: len(recorder.names) >= stop
            with suppress(KeyboardInterrupt):
                answer()
        recorder.stop = lambda: False
        np.testing.assert_allclose(answer(), expected, atol=1e-7)


def test_a_long_preconditioner_is_read_back_and_only_a_damaged_part_is_made_again(tmp_path, recorder, monkeypatch):
    monkeypatch.setattr(low_rank, "_LONG_SECONDS", 0)
    model = KernelRidge(0.01, solver="cg", work_dir=tmp_path, **RBF)
    expected, steps = model.fit(X, Y).dual_coef_, model.n_iter_
    recorder.stop_at("cg", 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    next(tmp_path.glob("*/final.factor/*/block-0.npz")).write_bytes(b"")
    made, computed = [], panels.Extension._computed
    monkeypatch.setattr(panels.Extension, "_computed", lambda *arguments: made.append(1) or computed(*arguments))
    monkeypatch.setattr(panels, "last_sums", None)
    np.testing.assert_allclose(model.fit(X, Y).dual_coef_, expected, atol=1e-7)
    assert (len(made), model.n_iter_) == (1, steps)


def test_a_fit_goes_on_by_the_route_that_it_began_on(tmp_path, recorder, monkeypatch):
    model = KernelRidge(0.1, work_dir=tmp_path, **NYSTROM)
    recorder.stop_at("summary", 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    monkeypatch.setattr(fit_plan, "choose", lambda request, choose=fit_plan.choose: choose(request)[::-1])
    facts = model.fit(X, Y)._model.facts
    assert (facts.route, facts.resumed_from) == ("gram", 2)
    assert model.fit(X, Y)._model.facts.route == "cg"


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize(
    ("model", "stage"),
    [
        (KernelRidge(0.01, route="gram", tol=1e-12, **NYSTROM), "summary"),
        (KernelRidge(1, route="gram", **NYSTROM), "summary"),
        (KernelRidge(0.1, route="cg", tol=1e-10, **NYSTROM), "cg"),
        (KernelRidgeCV([0.1, 1], cv=2, **NYSTROM), "summary"),
    ],
    ids=["whitened", "late", "sketched", "tuned"],
)
@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_a_fit_resumes_where_rounding_orders_the_centres_otherwise(tmp_path, recorder, monkeypatch, model, stage, lost):
    def answer():
        return np.append(model.fit(X, Y).predict(X), getattr(model, "cv_results_", {}).get("mse", []))

    def nudged(matrix, *arguments, whiten=pivots.pivoted_whitener):
        matrix[-1, -1] *= 1 + 1e-13
        return whiten(matrix, *arguments)

    expected = answer()
    model.set_params(work_dir=tmp_path)
    recorder.stop_at(stage, 2)
    with pytest.raises(KeyboardInterrupt):
        answer()
    if lost:
        next(tmp_path.glob("*/checkpoints/order-*")).unlink()
    monkeypatch.setattr(pivots, "pivoted_whitener", nudged)
    np.testing.assert_allclose(answer(), expected, atol=1e-7)
    assert model._model.facts.resumed_from > 0 or (lost and isinstance(model, KernelRidgeCV))
    model.set_params(work_dir=None)


def test_work_that_followed_from_a_lost_seed_is_not_used(tmp_path, recorder):
    model = KernelRidge(0.1, kernel="rbf", solver="random_features", n_components=100, work_dir=tmp_path)
    recorder.stop_at("summary", 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    next(tmp_path.glob("*/checkpoints/seed@*")).write_bytes(b"")
    features = np.sqrt(2 / 100) * model.fit(X, Y)._model.basis.tile(X).matrix()
    np.testing.assert_allclose(model.predict(X), Ridge(0.1, fit_intercept=False).fit(features, Y).predict(features))


@pytest.mark.parametrize(("stage", "steps", "max_iter"), [("newton", 12, 300), ("hinge", 3, None)])
@pytest.mark.heavy
def test_a_loss_with_kinks_resumes_halfway(tmp_path, recorder, stage, steps, max_iter):
    model = KernelClassifier(loss="hinge", solver="cg", max_iter=max_iter, work_dir=tmp_path, **RBF)
    expected = model.fit(X[:1000], Y[:1000] > 0).decision_function(X)
    recorder.stop_at(stage, steps)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:1000], Y[:1000] > 0)
    np.testing.assert_allclose(model.fit(X[:1000], Y[:1000] > 0).decision_function(X), expected, atol=2e-5)
    assert model._model.facts.resumed_from == steps


def test_a_damaged_checkpoint_falls_back_and_other_data_starts_afresh(tmp_path, recorder):
    model = KernelRidge(0.01, solver="cg", work_dir=tmp_path, **RBF)
    recorder.stop_at("cg", 4)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.fit(X, np.append(Y[:-1], 0))._model.facts.resumed_from == 0
    newest = max(tmp_path.glob("*/checkpoints/final.cg@*"))
    content = bytearray(newest.read_bytes())
    content[1000] ^= 1
    newest.write_bytes(content)
    assert model.fit(X, Y)._model.facts.resumed_from == 3
    assert model.converged_


@pytest.mark.parametrize("stage", ["train", "predictions"])
@pytest.mark.heavy
def test_a_full_disk_in_ingest_or_prediction_leaves_a_resumable_job(space, recorder, monkeypatch, stage):
    monkeypatch.setattr(spool, "_FILE_ROWS", 1000)
    houses(150_000).to_csv(space.folder / "houses.csv", index=False)
    model = {"solver": "nystrom", "n_components": 30}
    space.run(model=model)
    expected = space.predictions
    recorder.stop_at(stage, 2)
    recorder.error = OSError(28, "No space left on device")
    assert "disk is full" in space.run("--force", model=model, status=1)
    assert "Resuming" in space.run("--force", model=model)
    assert space.metrics["resumed_from"] > 0
    pd.testing.assert_frame_equal(space.predictions, expected, rtol=1e-9)


def test_the_predict_command_resumes(space, recorder, monkeypatch):
    monkeypatch.setattr(spool, "_FILE_ROWS", 1000)
    space.run()
    houses(150_000).to_csv(space.folder / "new.csv", index=False)
    command = ("predict", space.out / "model.zarr", space.folder / "new.csv", "-o")
    space.command(*command, space.folder / "whole.csv")
    recorder.stop_at("predictions", 2)
    recorder.error = OSError(28, "No space left on device")
    space.command(*command, space.folder / "p.csv", status=1)
    assert not (space.folder / "p.csv").exists()
    assert "Resuming" in space.command(*command, space.folder / "p.csv")
    np.testing.assert_allclose(pd.read_csv(space.folder / "p.csv"), pd.read_csv(space.folder / "whole.csv"), rtol=1e-10)


@pytest.mark.heavy
@pytest.mark.slow
def test_real_kills_signals_and_a_rival_run(space, spawn):
    features, y = smooth_data(13_000, 8)
    pd.DataFrame(features).rename(columns=str).assign(price=y).to_parquet(space.folder / "big.parquet")
    job = {"data": {"train": "big.parquet"}, "model": {"gamma": 0.3, "memory_limit": "520MB"}}
    space.run("--set", "model.memory_limit=4GB", output="whole", **job)
    file, moments = space.job(**job), random.Random(0)

    def checkpoints():
        return set(space.out.glob("work/fit-*/checkpoints/final.cg@*"))

    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        before = checkpoints()
        process = spawn("krr_dask", "run", file, stderr=subprocess.PIPE, text=True)
        wait_until(lambda before=before: checkpoints() - before)
        if number == signal.SIGKILL:
            assert f"Another run (process {process.pid}" in space.command("run", file, status=2)
        time.sleep(0.2 * moments.random())
        process.send_signal(number)
        errors = process.communicate(timeout=30)[1]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in errors
        assert not (space.out / "model.zarr").exists()
    space.command("run", file, "--set", "model.memory_limit=4GB")
    assert space.metrics["resumed_from"] >= 3
    assert (
        np.abs(
            space.predictions["prediction"] - pd.read_parquet(space.folder / "whole/predictions.parquet")["prediction"]
        ).max()
        < 2e-5
    )


@pytest.fixture
def bucket(spawn):
    import s3fs

    port = free_port()
    spawn("moto.server", "-H", "127.0.0.1", "-p", port)
    wait_until(lambda: listening(port))
    options = {"key": "test", "secret": "hunter2", "endpoint_url": f"http://127.0.0.1:{port}"}
    options["client_kwargs"] = {"region_name": "eu-west-1"}
    s3fs.S3FileSystem(**options).mkdir("bucket")
    return Location.of("s3://bucket", options)


@pytest.mark.slow
def test_input_work_and_output_on_object_storage(space, bucket, recorder, monkeypatch):
    model = {"solver": "cg", "tiles": "zarr", "block_size": 100, "tol": 1e-10}
    space.run(model=model)
    (bucket / "houses.csv").write((space.folder / "houses.csv").read_bytes())
    job = {
        "data": {"train": "s3://bucket/hou*.csv"},
        "model": model,
        "output": "s3://bucket/out",
        "storage_options": bucket.options,
    }
    recorder.stop_at("cg", 1)
    recorder.error = OSError("the network went away")
    space.run(status=1, **job)
    space.run(**job)
    assert "Already finished" in space.run(**job)
    assert (bucket / "out").names() == ["job.yaml", "metrics.json", "model.zarr", "predictions.parquet", "report.html"]
    assert json.loads((bucket / "out/metrics.json").read())["resumed_from"] == 1
    found = pd.read_parquet("s3://bucket/out/predictions.parquet", storage_options=bucket.options)
    pd.testing.assert_frame_equal(found, space.predictions, rtol=1e-8)

    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
    for out in ("p.csv", "p.zarr", "parts/"):
        assert "Wrote 300" in space.command(
            "predict", "s3://bucket/out/model.zarr", "s3://bucket/houses.csv", "-o", f"s3://bucket/{out}"
        )
    assert bucket.names() == ["houses.csv", "out", "p.csv", "p.zarr", "parts"]
    assert (bucket / "parts").names() == ["predictions-000000.parquet"]


@pytest.mark.slow
def test_a_lease_from_another_host_holds_while_it_is_renewed(bucket):
    def held_on(host):
        return lease.Lease(bucket / "out", host=host, renew_seconds=0.2, expiry_seconds=3)

    with held_on("elsewhere") as first:
        with pytest.raises(InputError, match="on elsewhere"), held_on("here"):
            pass
        first._stop.set()  # as if its host had died
        time.sleep(0.3)
        with held_on("here"), pytest.raises(StorageError, match="taken over"):
            first.confirm()
