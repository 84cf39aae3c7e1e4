"""Grids in and out, and the job that init writes for a map."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from krr_dask import load_model
from krr_dask._data.location import Location
from krr_dask._tables import grid
from krr_dask._tables.table import Dialect, Table
from tests.reference import field

LON, LAT = np.linspace(10, 13, 31), np.linspace(47, 45, 21)
AXES = {"lat": ("lat", LAT, {"units": "degrees_north"}), "lon": LON}
TRUTH = xr.DataArray(280 + 5 * np.sin(2 * LON) * np.cos(3 * LAT[:, None]), AXES, ("lat", "lon"))
CLOUD = (abs(TRUTH.lon - 11) < 0.35) & (abs(TRUTH.lat - 46) < 0.35)


def save(dataset, path, **options):
    if path.suffix == ".nc":
        dataset.to_netcdf(path, **options)
    else:
        dataset.to_zarr(path, consolidated=False, **options)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.DataWarning")
@pytest.mark.parametrize(("source", "output"), [("a.nc", "map.zarr"), ("a.zarr", "map.nc")])
def test_from_a_cloudy_grid_to_a_whole_map(space, source, output):
    packed = {"temp": {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280, "_FillValue": -32000}}
    save(xr.Dataset({"temp": TRUTH.where(~CLOUD), "crs": 0}), space.folder / source, encoding=packed)
    space.command("init", space.folder / source, "--target", "temp", "-o", job := space.folder / "job.yaml")
    assert all(line in job.read_text() for line in ("coordinates: lonlat", "trend: linear", "cv: likelihood"))
    space.command("run", job)
    report, model = (space.folder / "runs/a/report.html").read_text(), space.folder / "runs/a/model.zarr"
    assert len(re.findall(r'<g transform="translate[^>]*><path', report)) == 3
    for _ in range(2):
        space.command("predict", model, space.folder / source, "-o", space.folder / output, "--noise", "--keep", "temp")
    with xr.open_dataset(space.folder / output) as found:
        assert abs(found.prediction - TRUTH).where(~CLOUD).mean() < 0.03 < abs(found.prediction - TRUTH).max() < 3
        xr.testing.assert_allclose(found.temp, TRUTH.where(~CLOUD), atol=1e-3)
        assert found.lat.units == "degrees_north"
        assert found["std"].sel(lon=11, lat=46) > 1.5 * found["std"].where(~CLOUD).median()
        cells = found.to_dataframe().reset_index()
    np.testing.assert_allclose(cells["std"], load_model(model).predict_std(cells, noise=True))


def test_predicting_bare_coordinates_and_refusing_what_is_no_grid(space):
    TRUTH.to_dataframe("temp").reset_index().to_csv(space.folder / "a.csv", index=False)
    space.run(data={"train": "a.csv", "target": "temp"}, model={"gamma": 2, "alpha": 1e-6})
    save(xr.Dataset(coords={"lat": LAT[::2], "lon": LON[::3]}), space.folder / "grid.zarr")
    space.command("predict", model := space.out / "model.zarr", space.folder / "grid.zarr", "-o", space.folder / "p.nc")
    with xr.open_dataset(space.folder / "p.nc") as found:
        xr.testing.assert_allclose(found.prediction, TRUTH[::2, ::3], atol=0.1)
    assert "Write Parquet" in space.command(
        "predict", model, space.folder / "a.csv", "-o", space.folder / "q.nc", status=2
    )
    (space.folder / "cut.nc").write_bytes((space.folder / "p.nc").read_bytes()[:3000])
    assert "as NetCDF" in space.command(
        "predict", model, space.folder / "cut.nc", "-o", space.folder / "q.csv", status=2
    )


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize(("cells", "skip"), [(1 << 20, 0), (100, 777), (20, 31)])
def test_rows_are_those_of_xarray(tmp_path, monkeypatch, name, cells, skip):
    times = xr.DataArray(pd.date_range("2020-01-01", periods=3), dims="time")
    dataset = xr.Dataset({"temp": xr.concat([TRUTH, TRUTH + 1, TRUTH + 2], times), "height": TRUTH.T * 2})
    save(dataset, tmp_path / name)
    monkeypatch.setattr(grid, "BLOCK_BYTES", 8 * 5 * cells)
    table = Table(Location.of(tmp_path / name), ["temp"], Dialect())
    assert table.header.names[:3] == ["lon", "lat", "time"]
    batches = table.batches(table.header.names, (0, skip), rows=64)
    found = pd.concat(
        pd.DataFrame({key: own.to_pandas() for key, own in batch.columns.items()}) for batch, _ in batches
    )
    expected = dataset.to_dataframe(["time", "lat", "lon"]).reset_index()[skip:][found.columns]
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False)


def test_a_curvilinear_grid(space):
    lon, lat = np.meshgrid(LON, LAT)
    places = {"lat": (("y", "x"), lat + 0.1 * lon), "lon": (("y", "x"), lon)}
    save(xr.Dataset({"temp": (("y", "x"), TRUTH.values)}, places), space.folder / "a.zarr")
    space.run(data={"train": "a.zarr", "target": "temp"}, model={"gamma": 2, "alpha": 1e-6})
    space.command("predict", space.out / "model.zarr", space.folder / "a.zarr", "-o", space.folder / "p.nc")
    with xr.open_dataset(space.folder / "p.nc") as found:
        np.testing.assert_allclose(found.prediction, TRUTH, atol=0.1)
        np.testing.assert_array_equal(found.lon, lon)


def test_a_matrix_with_numbered_axes_stays_a_matrix(space):
    X, y = field(60, 4)
    save(
        xr.Dataset({"e": (("row", "k"), X), "y": ("row", y)}, {"row": range(60), "k": range(4)}),
        space.folder / "a.zarr",
    )
    space.run(data={"train": "a.zarr", "target": "y", "features": ["e"]})
    save(xr.Dataset({"e": (("row", "k"), X)}, {"row": range(60), "k": range(4)}), space.folder / "b.zarr")
    assert "60 predictions" in space.command(
        "predict", space.out / "model.zarr", space.folder / "b.zarr", "-o", space.folder / "p.csv"
    )


@pytest.mark.parametrize("target", ["clean", "y"])
def test_spectra_with_numbered_axes_stay_rows(space, target):
    (X, y), axes = field(60, 4), ("row", "k")
    places = {"row": range(60), "k": range(4), "y": ("row", y)}
    save(xr.Dataset({"noisy": (axes, X), "clean": (axes, X**2)}, places), space.folder / "a.zarr")
    space.run(data={"train": "a.zarr", "target": target, "features": ["noisy"]})
    assert (space.metrics["n_train"], space.metrics["n_features"]) == (48, 4)


@pytest.mark.parametrize(("rows", "features", "exact"), [(450_000, 2, True), (1000, 2, False), (450_000, 4, False)])
def test_init_asks_for_the_exact_solver_where_it_is_quick(space, rows, features, exact):
    X, y = field(rows, features)
    pd.DataFrame(X).add_prefix("c").assign(y=y).to_parquet(space.folder / "a.parquet")
    space.command("init", space.folder / "a.parquet", "--target", "y", "-o", job := space.folder / "job.yaml")
    assert ("solver: exact" in job.read_text()) == exact
