"""A job that is stopped after its fit repeats nothing that it finished, and adds up the time of its runs."""

import errno
import json

import pandas as pd
import pytest

from krr_dask._jobs import run
from krr_dask._jobs.predict.spool import Spool
from krr_dask._runtime.journal import Journal

TUNED = {"model": {"solver": "nystrom", "n_components": 30, "alpha": None}, "tune": {"alphas": [10, 100], "cv": 2}}


def stop_after(patch, checkpoint):
    record = Journal.record

    def recording(journal, name, state):
        record(journal, name, state)
        if name == checkpoint:
            raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(Journal, "record", recording)


def stopped(space, checkpoint, **job):
    with pytest.MonkeyPatch.context() as patch:
        stop_after(patch, checkpoint)
        space.run(status=1, **job)


def test_a_stop_after_the_predictions_repeats_no_part_of_the_fit_and_keeps_its_warnings(space, monkeypatch):
    space.run(output="whole", **TUNED)
    expected = json.loads((space.folder / "whole/metrics.json").read_text())
    stopped(space, "predictions", **TUNED)
    monkeypatch.delattr(run, "train_model")
    assert "Resuming after the fit" in space.run(**TUNED)
    assert any("in its grid" in note for note in expected["notes"])
    for key in expected.keys() - {"runs", "resumed_from", "fit_seconds", "total_seconds", "stage_seconds"}:
        assert space.metrics[key] == expected[key], key
    pd.testing.assert_frame_equal(space.predictions, pd.read_parquet(space.folder / "whole/predictions.parquet"))


def test_a_stop_before_the_writing_repeats_no_pass_over_the_rows(space, monkeypatch):
    stopped(space, "explanation")
    for name in ("train_model", "fit_baselines", "make_maps", "make_variogram", "explained"):
        monkeypatch.delattr(run, name)
    monkeypatch.delattr(Spool, "extend")
    space.run()
    assert space.metrics["importances"] and space.metrics["scaled_interval"]


def test_the_times_are_those_of_all_the_runs(space):
    stopped(space, "predictions")
    (file,) = space.out.glob("work/data-*/times-*.json")
    first = json.loads(file.read_text())
    file.write_text(json.dumps(first | {"fit_seconds": 7200, "total_seconds": 36_000}))
    output = space.run()
    assert "rows in 2.0 h" in output and "took 10.0 h" in output and "its 2 runs" in output
    assert space.metrics["stage_seconds"]["factorisation"] == first["stage_seconds"]["factorisation"]
    space.run("--force")
    assert space.metrics["runs"] == 1


def test_a_damaged_copy_of_the_fit_is_made_again(space):
    stopped(space, "predictions")
    next(space.out.glob("work/fit-*/fitted.zarr/arrays-*/coefficients/c/0/0")).write_bytes(b"lost")
    assert "is damaged" in space.run()
    assert space.metrics["test"]["r2"] > 0.99
