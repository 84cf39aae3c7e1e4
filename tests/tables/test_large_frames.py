"""A frame whose features would be large is coded a block at a time, to the same values."""

import pickle
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from krr_dask import AutoKernelRegressor, KernelRidge
from krr_dask._data import converted
from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.rows import dense
from krr_dask._estimators import inputs
from krr_dask._tables import frames
from krr_dask.errors import BudgetError, DataWarning, InputError


def levels(rows, columns, count):
    codes = np.random.default_rng(0).integers(0, count, (columns, rows))
    names = [f"level {number:02}" for number in range(count)]
    return pd.DataFrame({f"c{at}": pd.Categorical.from_codes(column, names) for at, column in enumerate(codes)})


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def auto():
    frame = levels(120, 20, 12)
    return AutoKernelRegressor("fast", memory_limit="300MB").fit(frame, frame["c0"].cat.codes)


@pytest.mark.parametrize("count", [12, 90], ids=["dense", "sparse"])
def test_blocks_hold_the_indicators_of_pandas(count, monkeypatch):
    monkeypatch.setattr(converted, "BLOCK_BYTES", 20_000)
    frame = levels(3000, 3, count)
    coding = frames.frame_coding(frame, [])
    whole, blocked = (rows_from_arrays(frames.coded_frame(frame, coding, most)) for most in (np.inf, 0))
    assert blocked.sparse_width == whole.sparse_width == (3 if count == 90 else None)
    np.testing.assert_array_equal(blocked.offsets, whole.offsets)
    found = np.vstack([dense(blocked.block(number).X) for number in range(len(blocked.parts))])
    np.testing.assert_array_equal(found, pd.get_dummies(frame))


def test_the_features_for_a_fit_are_not_made_at_once():
    frame, model = levels(40_000, 20, 12), AutoKernelRegressor(memory_limit="300MB")
    assert peak_bytes(lambda: model._features(frame)) < 30e6  # all of them take 77 MB


def test_the_features_of_an_array_with_gaps_are_not_made_at_once():
    X = np.ones((100_000, 100), np.float32)
    X[0] = np.nan
    assert peak_bytes(lambda: AutoKernelRegressor(memory_limit="300MB")._features(X)) < 40e6  # all take 160 MB


@pytest.mark.parametrize("lazy", [False, True])
def test_prediction_holds_a_few_blocks(auto, lazy, monkeypatch):
    monkeypatch.setattr(converted, "BLOCK_BYTES", 1e6)
    frame, found = levels(15_000, 20, 12), []
    X = dd.from_pandas(frame, 1) if lazy else frame
    assert peak_bytes(lambda: found.append(np.asarray(auto.predict(X)))) < 25e6  # all the features take 29 MB
    np.testing.assert_allclose(found[0][-50:], auto.predict(frame[-50:]), rtol=0, atol=1e-12)


def test_a_partition_too_large_to_fit_is_refused_before_it_is_coded():
    frame = dd.from_pandas(levels(16_000, 10, 90).assign(y=1.0), 1)

    def fit():
        with pytest.raises(BudgetError, match="One partition of X takes 115 MB"):
            AutoKernelRegressor(memory_limit="100MB").fit(frame.drop(columns="y"), frame["y"])

    assert peak_bytes(fit) < 50e6


def test_faults_and_oddities_are_told_once_for_the_whole_frame(monkeypatch):
    monkeypatch.setattr(converted, "BLOCK_BYTES", 2000)
    frame = levels(200, 1, 3).astype(str).assign(x="1.5")
    coding = frames.frame_coding(frame, [])
    frame.loc[[5, 190], "c0"] = "new"
    with pytest.warns(DataWarning, match="2 rows have a level not seen") as told:
        np.asarray(frames.coded_frame(frame, coding, 0))
    assert len(told) == 1
    frame.loc[150, "x"] = "word"
    with pytest.raises(InputError, match="row 150 has 'word'"):
        frames.coded_frame(frame, coding, 0)


def test_a_late_row_settles_the_dates_of_every_block(monkeypatch):
    monkeypatch.setattr(converted, "BLOCK_BYTES", 2000)
    coding = frames.frame_coding(pd.DataFrame({"day": ["2020-01-01", "2020-01-02"]}), [])
    X = frames.coded_frame(pd.DataFrame({"day": ["02/01/1970"] * 199 + ["13/01/1970"]}), coding, 0)
    np.testing.assert_array_equal(np.asarray(X)[:, 0], [1] * 199 + [12])


def test_means_round_as_those_of_the_whole_frame(monkeypatch):
    monkeypatch.setattr(converted, "BLOCK_BYTES", 2000)
    X = np.random.default_rng(0).normal(size=(1000, 3))
    assert frames.frame_coding(pd.DataFrame(X), []).means == (X.sum(axis=0) / 1000).tolist()


def test_a_numeric_frame_of_mixed_types_is_not_copied():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.random((100_000, 100)) < 0.5).add_prefix("c").assign(x=random.random(100_000))
    model = KernelRidge(1e-9, solver="primal", memory_limit="100MB")
    assert peak_bytes(lambda: model.fit(frame, 2 * frame["x"]).predict(frame)) < 70e6  # its floats take 81 MB
    np.testing.assert_allclose(model.predict(frame), 2 * frame["x"], atol=1e-9)


def test_an_exact_model_of_converted_rows_grows_and_is_stored(monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 0)
    monkeypatch.setattr(inputs, "_SHARE_MADE_AT_ONCE", 0)
    frame = pd.DataFrame({"a": np.arange(40) % 7, "b": np.arange(40) / 9})
    X, y = frame.to_numpy(), np.sin(frame["b"])
    model = KernelRidge(kernel="rbf").fit(frame[:30], y[:30])
    np.testing.assert_array_equal(model.X_fit_, X[:30])
    model = pickle.loads(pickle.dumps(model)).partial_fit(frame[30:], y[30:])
    model.save(tmp_path / "model.zarr")
    K = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / 2)
    np.testing.assert_allclose(model.predict(frame), K @ np.linalg.solve(K + np.eye(40), y), atol=1e-9)
    assert model.predict_cov(frame[:3]).shape == (3, 3)
