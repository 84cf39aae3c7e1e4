"""Masks, names and encodings are part of an input's meaning."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
import zarr
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV, kernel_matrix, load_model
from krr_dask.errors import DataWarning, InputError
from tests.reference import smooth_data

X, Y = smooth_data(120)
NAMES, OTHER_ORDER = list("abcd"), list("cadb")
FRAME = pd.DataFrame(X, columns=NAMES)
GRID = xr.DataArray(X, dims=("row", "feature"), coords={"row": 10 * np.arange(120), "feature": NAMES})
SCALES = pd.Series([1.0, 2.0, 3.0, 4.0], NAMES)


def rbf(**settings):
    return KernelRidge(**{"alpha": 0.1, "kernel": "rbf"} | settings)


def masked(values):
    mask = np.zeros(values.shape, bool)
    mask[7] = True
    return np.ma.array(values, mask=mask)


@pytest.mark.parametrize("form", [lambda values: values, lambda values: da.from_array(values, chunks=50)])
@pytest.mark.parametrize(
    "use",
    [
        lambda form: rbf().fit(form(masked(X)), Y),
        lambda form: rbf().fit(X, form(masked(Y))),
        lambda form: rbf().fit(X, Y, form(masked(np.ones(120, int)))),
        lambda form: KernelClassifier().fit(X, form(masked(np.where(Y > 0, "up", "down")))),
        lambda form: np.asarray(rbf().fit(X, Y).predict(form(masked(X)))),
        lambda form: rbf().fit(X, Y).score(X, form(masked(Y))),
        lambda form: rbf(solver="nystrom", centers=form(masked(X[:9]))).fit(X, Y),
        lambda form: kernel_matrix(X, form(masked(X))).compute(),
    ],
    ids=["X", "y", "weights", "labels", "predict", "score", "centers", "kernel_matrix"],
)
def test_a_masked_value_is_a_missing_one(form, use):
    with pytest.raises(ValueError, match="NaN"):
        use(form)


def test_a_mask_that_hides_nothing_changes_nothing():
    model = rbf().fit(np.ma.array(X), np.ma.array(Y, mask=False))
    np.testing.assert_array_equal(model.predict(np.ma.array(X)), rbf().fit(X, Y).predict(X))


def test_polars():
    pipeline = make_pipeline(StandardScaler(), rbf())
    expected = pipeline.fit(X, Y).predict(X)
    table = pl.from_pandas(FRAME)
    np.testing.assert_allclose(
        pipeline.set_output(transform="polars").fit(table, pl.Series(Y)).predict(table), expected
    )
    assert pipeline[-1].feature_names_in_.tolist() == pipeline[0].get_feature_names_out().tolist()
    assert rbf().fit(table, Y).feature_names_in_.tolist() == NAMES
    labels = pl.Series(np.where(Y > 0, "up", "down"), dtype=pl.Categorical)
    assert KernelClassifier().fit(table, labels).classes_.tolist() == ["down", "up"]
    with pytest.raises(ValueError, match="same order"):
        rbf().fit(table, Y).predict(table[OTHER_ORDER])
    with pytest.raises(InputError, match="NaN at row 0"):
        rbf().fit(table, pl.Series([None, *range(119)]))
    with pytest.raises(InputError, match=r"collect\(\)"):
        rbf().fit(table.lazy(), Y)


def test_polars_and_xarray_are_not_imported():
    fit = "import sys, krr_dask; krr_dask.KernelRidge().fit([[1], [2]], [1, 2]).predict([[3]])"
    subprocess.run([sys.executable, "-c", f"{fit}; assert not {{'polars', 'xarray'}} & set(sys.modules)"], check=True)


@pytest.mark.parametrize("chunked", [False, True])
def test_xarray_goes_by_dimension_and_coordinate(tmp_path, chunked):
    grid = GRID.chunk(row=50) if chunked else GRID
    targets = xr.DataArray(Y, {"row": GRID.row})
    expected = rbf().fit(X, Y).predict(X)
    model = rbf().fit(grid.T, targets[::-1])
    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(load_model(tmp_path / "model").predict(grid[:, ::-1]), expected)
    np.testing.assert_allclose(model.predict(grid[:4].T), expected[:4])
    np.testing.assert_allclose(model.predict(grid.sel(feature=OTHER_ORDER)), expected)
    np.testing.assert_allclose(
        model.predict(FRAME[OTHER_ORDER].rename(columns=str).to_xarray().to_dataarray("feature")), expected
    )
    assert model.score(grid, targets[::-1]) == pytest.approx(model.score(X, Y))
    with pytest.raises(InputError, match="has the names"):
        model.predict(grid.assign_coords(feature=list("abcz")))
    with pytest.raises(InputError, match="to_dataarray"):
        model.predict(grid.to_dataset("feature"))


@pytest.mark.parametrize(
    "centers",
    [FRAME[OTHER_ORDER][:9], pl.from_pandas(FRAME[OTHER_ORDER][:9]), dd.from_pandas(FRAME[OTHER_ORDER][:9], 2)],
    ids=["pandas", "polars", "dask"],
)
def test_centres_and_length_scales_go_by_name(centers):
    expected = rbf(solver="nystrom", centers=X[:9], length_scale=SCALES.tolist()).fit(X, Y).predict(X)
    model = rbf(solver="nystrom", centers=centers, length_scale=SCALES[OTHER_ORDER])
    np.testing.assert_allclose(model.fit(FRAME, Y).predict(FRAME), expected)
    with pytest.raises(InputError, match=r"length_scale has the names \['c', 'a', 'd', 'b'\]"):
        model.set_params(centers="uniform").fit(FRAME.rename(columns={"a": "z"}), Y)


def test_a_grid_of_length_scales_goes_by_name(tmp_path):
    expected = KernelRidgeCV([0.1], length_scales=[SCALES.tolist()]).fit(X, Y).predict(X)
    for grid in ({"length_scales": [SCALES[OTHER_ORDER]]}, {"length_scale": SCALES[OTHER_ORDER]}):
        KernelRidgeCV([0.1], **grid).fit(FRAME, Y).save(tmp_path / "model")
        np.testing.assert_allclose(load_model(tmp_path / "model").predict(FRAME), expected)


def test_penalties_and_scored_targets_go_by_name():
    targets = pd.DataFrame({"u": Y, "v": 5 * X[:, 0]})
    model = rbf(alpha=pd.Series({"v": 9.0, "u": 0.1})).fit(X, targets)
    np.testing.assert_allclose(model.predict(X), rbf(alpha=[0.1, 9.0]).fit(X, targets.to_numpy()).predict(X))
    assert model.score(X, targets[["v", "u"]]) == model.score(X, targets.to_numpy())
    labels = np.array(["p", "q", "r"])[np.arange(120) % 3]
    named, listed = (
        KernelClassifier(alpha, loss="squared").fit(X, labels).decision_function(X)
        for alpha in (pd.Series({"r": 3.0, "p": 1.0, "q": 2.0}), [1, 2, 3])
    )
    np.testing.assert_allclose(named, listed)


def test_pandas_rows_in_memory_pair_by_position():
    model = rbf().fit(FRAME, pd.Series(Y, np.arange(120)[::-1]))
    np.testing.assert_allclose(model.predict(FRAME), rbf().fit(X, Y).predict(X))


@pytest.mark.parametrize(
    "Z",
    [FRAME[OTHER_ORDER], pl.from_pandas(FRAME[OTHER_ORDER]), dd.from_pandas(FRAME[OTHER_ORDER], 3), GRID[:, ::-1].T],
    ids=["pandas", "polars", "dask", "xarray"],
)
def test_the_kernel_matrix_goes_by_name(Z):
    K = kernel_matrix(GRID.chunk(row=50), Z, length_scale=SCALES[OTHER_ORDER])
    np.testing.assert_allclose(K.compute(), rbf_kernel(X / SCALES.to_numpy(), gamma=0.5))


def test_absent_zarr_chunks_are_counted(tmp_path):
    array = zarr.create_array(tmp_path / "X", data=X, chunks=(30, 4))
    (tmp_path / "X" / "c" / "2" / "0").unlink()
    with pytest.warns(DataWarning, match="1 of the 4 chunks of X are absent") as caught:
        model = rbf().fit(array, Y)
    assert len(caught) == 1
    with pytest.warns(DataWarning, match="1 of the 4 chunks"):
        model.predict(array)


def test_zarr_that_xarray_packed_is_decoded(tmp_path):
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}
    dataset = xr.Dataset({"X": (("row", "feature"), X + 280), "y": ("row", Y + 280), "gaps": ("row", masked(Y + 280))})
    dataset.to_zarr(tmp_path, encoding=dict.fromkeys(dataset, packing), consolidated=False, mode="w")
    group, decoded = zarr.open_group(tmp_path), xr.open_zarr(tmp_path, consolidated=False).load()
    expected = rbf().fit(decoded["X"].values, decoded["y"].values).predict(decoded["X"].values)
    np.testing.assert_allclose(rbf().fit(group["X"], group["y"]).predict(group["X"]), expected)
    with pytest.raises(InputError, match="y contains NaN at row 7"):
        rbf().fit(group["X"], group["gaps"])
