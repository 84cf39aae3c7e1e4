"""What an earlier release stored still opens. The archives come from scripts/make_*fixtures.py and never change."""

import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import is_classifier

import krr_dask
from krr_dask import KernelRidge, load_model
from krr_dask._formats.identity import settings_identity
from krr_dask._ingest import staging
from krr_dask._runtime.context import digest
from krr_dask._runtime.journal import Journal
from krr_dask._settings import Settings
from krr_dask._solvers.exact.dense import DenseSolver

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHIVES = sorted(FIXTURES.glob("formats-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def stored(request, space):
    shutil.unpack_archive(request.param, space.folder)
    return json.loads((space.folder / "expected.json").read_text())


def test_models(stored, space):
    job = stored["answers"].pop("job")
    np.testing.assert_allclose(
        load_model(space.folder / "finished/model.zarr").predict(pd.read_csv(space.folder / "table.csv")), job
    )
    for name, expected in stored["answers"].items():
        model = load_model(space.folder / f"{name}.zarr")
        found = (
            model.predict_proba(stored["X"]) if name == "classifier" else model.predict(stored["X"], return_std=True)
        )
        np.testing.assert_allclose(found, expected, atol=1e-9, err_msg=name)
    for name, (method, raw, expected) in stored.get("calls", {}).items():
        rows = pd.read_csv(space.folder / "raw.csv") if raw else stored["X"]
        np.testing.assert_allclose(
            getattr(load_model(space.folder / f"{name}.zarr"), method)(rows), expected, atol=1e-9
        )


@pytest.mark.filterwarnings("ignore::krr_dask.errors.DataWarning")
def test_a_jobs_model_goes_into_service(stored, space):
    path, table = space.folder / "finished/model.zarr", pd.read_csv(space.folder / "table.csv")
    model, row = load_model(path), table.iloc[0].to_dict()
    assert model.predict(row) == pytest.approx(stored["answers"]["job"][0])
    assert model.predict_novelty(row | {"a": 1e7}) == 1
    rmse = np.sqrt(np.mean((table.y - stored["answers"]["job"]) ** 2))
    assert f"rmse {rmse:.4g}" in space.command("evaluate", path, space.folder / "table.csv")
    assert "differ from the model's" in space.command("export", path, "-o", space.folder / "m.onnx")


def test_the_tile_store_is_reused(stored, space):
    def tiles():
        return {path: path.stat().st_mtime_ns for path in space.folder.glob("tiles/*/c/*/*")}

    before = tiles()
    KernelRidge(kernel="rbf", gamma=0.1, tile_dir=space.folder / "tiles", block_size=10).fit(stored["X"], stored["y"])
    assert len(before) == 3
    assert tiles() == before


def test_a_finished_job_is_skipped_and_an_interrupted_one_resumes(stored, space, monkeypatch):
    monkeypatch.delattr(staging, "parse")
    monkeypatch.setattr(DenseSolver, "_solve", None)
    assert "Already finished" in space.command("run", space.folder / "finished.yaml")
    space.command("run", space.folder / "interrupted.yaml")
    found = load_model(space.folder / "interrupted/model.zarr").predict(pd.read_csv(space.folder / "table.csv"))
    np.testing.assert_allclose(found, stored["answers"]["job"])


def interrupted(kind):
    return [
        pytest.param(archive, label, expected, id=f"{archive.stem}-{label}")
        for archive in sorted(FIXTURES.glob("interrupted-*.zip"))
        for label, expected in json.loads(zipfile.Path(archive, "expected.json").read_text())[kind].items()
    ]


def resumed_tolerance(label):
    """The steps that learn a kernel take sums in float32, whose rounding differs between processors."""
    return 1e-3 if "learn" in label else 1e-7


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize(("archive", "label", "expected"), interrupted("fits"))
def test_an_interrupted_fit_resumes(tmp_path, monkeypatch, archive, label, expected):
    shutil.unpack_archive(archive, tmp_path)
    with np.load(tmp_path / "data.npz") as data:
        X, y, rows = data["X"], data["y"], expected["rows"]
    stored = {file.name.partition("@")[0] for file in tmp_path.glob(f"{label}/*/checkpoints/*")}
    found, load = set(), Journal.load
    monkeypatch.setattr(Journal, "load", lambda self, name: (state := load(self, name)) and (found.add(name) or state))
    model = getattr(krr_dask, expected["estimator"])(**expected["parameters"], work_dir=tmp_path / label)
    if is_classifier(model):
        answer = model.fit(X[:rows], np.digitize(y[:rows], [-0.4, 0.4])).predict_proba(X[-20:])
    else:
        answer = model.fit(X[:rows], y[:rows]).predict(X[-20:])
    np.testing.assert_allclose(answer, expected["answer"], atol=resumed_tolerance(label))
    # A stage's parts are not needed once its own result is there.
    assert found == {name for name in stored if not re.search(r"\.(fold|step)\d$", name)}
    assert not list((tmp_path / label).iterdir())


@pytest.mark.parametrize(("archive", "label", "expected"), interrupted("jobs"))
def test_an_interrupted_job_resumes(space, monkeypatch, archive, label, expected):
    shutil.unpack_archive(archive, space.folder)
    monkeypatch.delattr(staging, "parse")
    assert "Resuming" in space.command("run", space.folder / f"{label}.yaml")
    assert json.loads((space.folder / label / "metrics.json").read_text())["resumed_from"] > 0
    with np.load(space.folder / "data.npz") as data:
        found = load_model(space.folder / label / "model.zarr").predict(data["X"][-20:])
    np.testing.assert_allclose(found, expected, atol=resumed_tolerance(label))


def kept(pattern):
    """Each archive's cases, by their labels."""
    return [
        pytest.param(archive, label, expected, id=f"{archive.stem}-{label}")
        for archive in sorted(FIXTURES.glob(pattern))
        for label, expected in json.loads(zipfile.Path(archive, "expected.json").read_text()).items()
    ]


@pytest.mark.parametrize(("archive", "label", "flags"), kept("jobs-*.zip"))
def test_a_finished_job_is_kept_and_predicts_as_it_did(space, monkeypatch, archive, label, flags):
    shutil.unpack_archive(archive, folder := space.folder)
    monkeypatch.delattr(staging, "parse")
    assert "Already finished" in space.command("run", folder / f"{label}.yaml")
    space.command("inspect", folder / label / "model.zarr")
    space.command("predict", folder / label / "model.zarr", folder / "shops.csv", "-o", folder / "now.csv", *flags)
    expected = pd.read_csv(folder / f"{label}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(folder / "now.csv")[list(expected)], expected, rtol=1e-6)


def test_a_finished_curve_is_kept(space):
    shutil.unpack_archive(FIXTURES / "jobs-2.zip", space.folder)
    stored = (record := space.folder / "given/curve/curve.json").read_bytes()
    assert "each doubling lowers the rmse by 3%" in space.command("curve", space.folder / "given.yaml")
    assert record.read_bytes() == stored


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("archive", "label", "expected"), kept("pickles-*.zip"))
def test_a_pickled_estimator_answers_grows_and_is_saved(tmp_path, archive, label, expected):
    shutil.unpack_archive(archive, tmp_path)
    with np.load(tmp_path / "data.npz") as data:
        X, y = data["X"], data[expected["target"]]
    inputs = {"array": X, "sparse": sparse.csr_matrix(np.abs(X)), "gram": X @ X.T}
    rows = pd.read_csv(tmp_path / "table.csv") if expected["input"] == "table" else inputs[expected["input"]]
    model, unfitted = (pickle.loads((tmp_path / f"{label}{end}.pickle").read_bytes()) for end in ("", "-unfitted"))
    assert unfitted.get_params() == model.get_params()
    model.save(tmp_path / "model.zarr")
    for copy in (model, pickle.loads(pickle.dumps(model)), load_model(tmp_path / "model.zarr")):
        for method, answer in expected["answers"].items():
            np.testing.assert_allclose(getattr(copy, method)(rows[:8]), answer, atol=1e-6, err_msg=method)
    if "grown" in expected:
        np.testing.assert_allclose(model.partial_fit(rows[:10], y[:10]).predict(rows[:8]), expected["grown"], atol=1e-6)


def test_a_later_setting_counts_only_where_it_is_set():
    class Later(Settings):
        novelty: str = "auto"

    assert digest(settings_identity(Later(alpha=2))) == "86cb50290fcd4b74c1de"
    assert settings_identity(Later(alpha=2, novelty="on")) == settings_identity(Settings(alpha=2)) | {"novelty": "on"}
