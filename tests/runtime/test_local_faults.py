"""The local solver gives one model, whatever is interrupted or killed, and on whichever workers."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, KernelRidge, load_model
from krr_dask._data.location import Location
from krr_dask._data.row_files import RowFile
from krr_dask._runtime.runner import Runner
from krr_dask._solvers.local import basis, solving, table
from krr_dask._storage import model_reading, tables
from krr_dask._tuning.learned import pool
from krr_dask.errors import StorageError
from tests.runtime.kills import Kills
from tests.runtime.test_cluster import LOOPBACK
from tests.runtime.test_resume import Recorder, bucket  # noqa: F401

random = np.random.default_rng(0)
X = random.random((12_000, 4))
Y = np.sin(25 * X[:, 0]) * np.sin(25 * X[:, 1]) + np.sin(20 * X[:, 2]) * np.sin(20 * X[:, 3]) / 2
Y += 0.1 * random.normal(size=len(X))
NEW = random.random((200, 4))
GIVEN = {"alpha": 0.1, "kernel": "matern", "length_scale": 0.3, "solver": "local", "cell_size": 100, "random_state": 0}
#: A function that runs in each step of a staged fit, and the call of it at which a process is killed.
STEPS = {
    "neighbourhoods": ("_tuning.staged.neighborhoods", "_search", 1),
    "global part": ("_solvers.features.one_pass", "add_gram", 1),
    "regrouping": ("_runtime.regrouping", "_sorted_by_region", 2),
    "cells": ("_solvers.local.solving", "clustered", 3),
    "validation": ("_tuning.staged.held_out", "_predicted", 1),
    "additive part": ("_solvers.local.additive", "_moments", 1),
    "later cells": ("_solvers.local.solving", "clustered", 14),
}


def staged(**settings):
    return AutoKernelRegressor(solver="local", cell_size=200, **settings)


@pytest.fixture(scope="module")
def expected():
    model = staged().fit(X, Y)
    assert model.stages_ > 1
    return model.predict(NEW)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_driver_is_killed_in_each_step(tmp_path, expected):
    model = Kills(STEPS, tmp_path).fit_through_them(staged(work_dir=tmp_path / "work"), X, Y)
    np.testing.assert_allclose(model.predict(NEW), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_worker_is_killed_in_each_step(tmp_path, expected):
    given = KernelRidge(**GIVEN).fit(X, Y).predict(NEW)
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        client.register_plugin(kills := Kills(STEPS, tmp_path))
        model = staged(work_dir=tmp_path / "work").fit(da.from_array(X, chunks=(2500, -1)), Y)
        assert kills.have_all_happened
        np.testing.assert_allclose(model.predict(NEW), expected, atol=1e-4)
        np.testing.assert_allclose(KernelRidge(**GIVEN).fit(X, Y).predict(NEW), given, atol=1e-9)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("kind", [AutoKernelRegressor, AutoKernelClassifier])
def test_a_staged_fit_resumes_from_every_checkpoint(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(pool, "_MOST_ROWS", 5000)  # so that it learns at the full density too
    y = Y if kind is AutoKernelRegressor else Y > 0
    model = kind(solver="local", cell_size=200, work_dir=tmp_path)
    recorder = Recorder(monkeypatch)
    whole = model.fit(X, y)._values(NEW)
    names = recorder.names.copy()
    assert any("dense" in name for name in names) and model.stages_ > 1
    recorder.names.clear()
    for _ in names:
        recorder.stop = lambda: True
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y)
    np.testing.assert_allclose(model.fit(X, y)._values(NEW), whole, atol=1e-9)
    assert recorder.names == names and not list(tmp_path.iterdir())


def test_only_regions_that_are_missing_or_damaged_are_solved_again(tmp_path, monkeypatch):
    whole = KernelRidge(**GIVEN).fit(X, Y)
    solve, solved = solving._solve_region, []

    def counted(work, file, *rest):
        solved.append(file)
        return solve(work, file, *rest)

    monkeypatch.setattr(solving, "_solve_region", counted)
    Recorder(monkeypatch).stop_at("regions", 1)
    with pytest.raises(KeyboardInterrupt):
        KernelRidge(**GIVEN, work_dir=tmp_path).fit(X, Y)
    chunks = sorted(tmp_path.glob("*/cells/*/region*/c.0.0"))
    assert len(chunks) == len(solved) > 10
    chunks[0].unlink()
    chunks[1].write_bytes(chunks[1].read_bytes()[:-8] + b"12345678")
    for piece in tmp_path.glob("*/cells/*/pieces/*/c.0.0"):
        piece.write_bytes(piece.read_bytes()[:100])
    solved.clear()
    np.testing.assert_array_equal(KernelRidge(**GIVEN, work_dir=tmp_path).fit(X, Y).predict(NEW), whole.predict(NEW))
    assert len(solved) == 2


def test_its_scratch_files_are_zarr(tmp_path):
    import zarr

    from krr_dask._data.location import Location

    RowFile(Location.of(tmp_path), 4).write(X, np.array([0, len(X)]))
    np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[:], X)


def test_a_model_left_in_storage_reads_only_the_cells_that_it_needs(tmp_path, monkeypatch):
    rows = np.random.default_rng(1).random((160_000, 2))
    model = KernelRidge(**GIVEN).fit(rows, rows[:, 0])
    model.save(tmp_path / "model")
    monkeypatch.setattr(model_reading, "HELD_BYTES", 1e5)
    stored, read, loaded = load_model(tmp_path / "model"), [], table.loaded
    monkeypatch.setattr(table, "loaded", lambda part: read.append(loaded(part)) or read[-1])
    np.testing.assert_array_equal(stored.predict([[0.01, 0.01]]), model.predict([[0.01, 0.01]]))
    assert not stored._model.basis.stages[0].table.in_memory
    assert 0 < sum(len(block) for block in read if len(block) < len(rows)) < len(rows) / 2


def test_a_model_that_the_driver_holds_is_written_without_the_workers(tmp_path):
    model = KernelRidge(**GIVEN).fit(X[:3000], Y[:3000])
    rows = model._model.basis.stages[0].table.as_rows()
    workers = SimpleNamespace(local=Runner(1))  # it cannot run a task itself
    tables.write_table_by_tasks(workers, Location.of(tmp_path), "cells", rows)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "cells")[:], rows.features_in_memory())


def test_tasks_write_the_rows_of_a_model_and_a_lost_chunk_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SMALL_CHUNK_BYTES", 9000)
    monkeypatch.setattr(table, "BLOCK_BYTES", 50_000)
    model = KernelRidge(**GIVEN).fit(X, Y)
    model.save(tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path).dual_coef_, model.dual_coef_)
    next(tmp_path.glob("*/stage0_rows/c/60/0")).unlink()
    with pytest.raises(StorageError, match="part of stage0_rows is missing"):
        load_model(tmp_path)


@pytest.mark.slow
def test_a_job_on_workers_gives_the_same_model_when_that_outgrows_memory(space, monkeypatch):
    model = {"solver": "local", "cell_size": 40}
    space.run(model=model)
    expected = space.predictions
    monkeypatch.setattr(basis, "HELD_SHARE", 0)
    space.run("--force", model=model, cluster={"workers": 2})
    np.testing.assert_allclose(space.predictions["prediction"], expected["prediction"], rtol=1e-10)
    assert len(load_model(space.out / "model.zarr").dual_coef_) == 240 and not (space.out / "work").exists()


@pytest.mark.slow
def test_its_scratch_may_be_on_object_storage(space, bucket):  # noqa: F811
    model = {"solver": "local", "cell_size": 60}
    space.run(model=model)
    space.run(model=model, output="s3://bucket/out", storage_options=bucket.options)
    stored = load_model("s3://bucket/out/model.zarr", storage_options=bucket.options)
    np.testing.assert_allclose(stored.dual_coef_, load_model(space.out / "model.zarr").dual_coef_)
