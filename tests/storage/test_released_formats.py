"""What an earlier release stored still opens. The archives come from scripts/make_fixtures.py and never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from krr_dask import KernelRidge, load_model
from krr_dask._jobs import ingest
from krr_dask._solvers.dense import DenseSolver

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures").glob("formats-*.zip"))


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


def test_the_tile_store_is_reused(stored, space):
    def tiles():
        return {path: path.stat().st_mtime_ns for path in space.folder.glob("tiles/*/c/*/*")}

    before = tiles()
    KernelRidge(kernel="rbf", gamma=0.1, tile_dir=space.folder / "tiles", block_size=10).fit(stored["X"], stored["y"])
    assert len(before) == 3
    assert tiles() == before


def test_a_finished_job_is_skipped_and_an_interrupted_one_resumes(stored, space, monkeypatch):
    monkeypatch.delattr(ingest, "parse")
    monkeypatch.setattr(DenseSolver, "_solve", None)
    assert "Already finished" in space.command("run", space.folder / "finished.yaml")
    space.command("run", space.folder / "interrupted.yaml")
    found = load_model(space.folder / "interrupted/model.zarr").predict(pd.read_csv(space.folder / "table.csv"))
    np.testing.assert_allclose(found, stored["answers"]["job"])
