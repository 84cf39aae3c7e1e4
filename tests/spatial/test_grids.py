"""Grids in and out, and the job that init writes for a map."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from krr_dask import load_model
from krr_dask._data.location import Location
from krr_dask._tables import grid
from krr_dask._tables.grid_writer import OutputGrid, write_dataset
from krr_dask._tables.opening import Opener
from krr_dask._tables.table import Dialect, Table
from krr_dask.errors import DataWarning, InputError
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


def opened(path, *wanted):
    return Table(Location.of(path), wanted, Dialect())


def frame_of(files, names):
    batches = (batch for file in files for batch in file.batches(names, 0, 1000))
    return pa.concat_tables(pa.table(batch.columns) for batch in batches).to_pandas()


@pytest.mark.parametrize("seed", range(4))
def test_rows_do_not_depend_on_chunks_slabs_or_memory(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    sizes = {"time": 5, "y": 7, "x": 9}
    layouts = {"full": list(sizes), "turned": ["x", "time", "y"], "still": ["y", "x"], "zonal": ["time", "y"]}
    dataset, chunks = xr.Dataset(coords={axis: range(size) for axis, size in sizes.items()}), {}
    for name, axes in layouts.items():
        dataset[name] = axes, random.normal(size=[sizes[axis] for axis in axes])
        chunks[name] = {"chunksizes": [random.integers(1, sizes[axis] + 1) for axis in axes]}
    save(dataset, tmp_path / "a.nc", encoding=chunks)
    expected = dataset.to_dataframe(list(sizes)).reset_index(drop=True)
    for cells, spare in ((20, 1e6), (20, 1e4), (130, 1e6), (200, 1e6)):
        monkeypatch.setattr(grid, "BLOCK_BYTES", 8 * len(layouts) * cells)
        file = grid.GridFile(Location.of(tmp_path / "a.nc"), spare, ["full"])
        pd.testing.assert_frame_equal(frame_of([file], list(layouts)), expected)


def save_months(folder, suffix=".nc"):
    """Each file counts its time from its own month, so all store a zero."""
    folder.mkdir()
    for month in (1, 2, 3):
        time = xr.Variable((), 0, {"units": f"days since 2020-{month:02d}-01"})
        dataset = xr.Dataset({"temp": TRUTH[::4, ::4] + 3 * month}, {"time": time, "height": 2.0})
        save(dataset, folder / f"{month}{suffix}")


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_scalar_is_a_column_if_it_differs_between_files_or_is_asked_for(tmp_path, suffix):
    save_months(tmp_path / "months", suffix)
    paths = sorted((tmp_path / "months").iterdir())
    files = Opener(["temp"], Dialect(), 1e8, True, ()).open_all(map(Location.of, paths))
    assert [file.header.names for file in files] == [["lon", "lat", "time", "temp"]] * 3
    means = frame_of(files, ["time", "temp"]).groupby("time")["temp"].mean()
    assert means.index.tolist() == pd.date_range("2020-01-01", periods=3, freq="MS").tolist()
    np.testing.assert_allclose(np.diff(means), 3)
    alone = opened(paths[1], "temp")
    assert alone.header.names == ["lon", "lat", "temp"]
    assert set(frame_of(alone.files, ["time"])["time"]) == {pd.Timestamp("2020-02-01")}
    assert opened(paths[1], "lon", "lat", "Time").header.has("time")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_an_axis_that_cannot_be_decoded_matters_only_if_it_is_used(tmp_path, name):
    months = xr.DataArray([0.5, 1.5], dims="time", name="time", attrs={"units": "months since 1960-01-01"})
    save(xr.Dataset({"temp": xr.concat([TRUTH, TRUTH + 1], months)}), tmp_path / name)
    files = opened(tmp_path / name, "temp").files
    np.testing.assert_array_equal(frame_of(files, ["lon", "temp"])["temp"], np.ravel([TRUTH, TRUTH + 1]))
    with pytest.raises(InputError, match="time in .* 'months since 1960-01-01'.* leave it out"):
        frame_of(files, ["time"])


@pytest.mark.parametrize("target", ["temp", "science/day/temp"])
def test_variables_in_groups_lie_on_the_coordinates_above_and_beside_them(tmp_path, target):
    bare = TRUTH.drop_vars(["lat", "lon"])
    groups = {"science/day": xr.Dataset({"temp": bare}), "land": xr.Dataset({"height": 2 * bare})}
    xr.DataTree.from_dict({"/": xr.Dataset(coords=AXES)} | groups).to_netcdf(tmp_path / "a.nc")
    table = opened(tmp_path / "a.nc", target)
    assert table.header.names == ["lon", "lat", target, "height"]
    expected = xr.Dataset({target: TRUTH, "height": 2 * TRUTH}).to_dataframe(["lat", "lon"]).reset_index()
    pd.testing.assert_frame_equal(frame_of(table.files, table.header.names), expected[table.header.names])


def test_groups_on_different_grids_are_kept_apart(tmp_path):
    shifted = TRUTH.assign_coords(lon=LON + 50)
    groups = {"east": xr.Dataset({"temp": shifted}), "west": xr.Dataset({"temp": TRUTH})}
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "a.nc")
    table = opened(tmp_path / "a.nc", "west/temp")
    assert table.header.names == ["lon", "lat", "west/temp"]
    assert frame_of(table.files, ["lon"])["lon"].max() == LON.max()
    with pytest.warns(DataWarning, match="/east and /west .* different grids"):
        opened(tmp_path / "a.nc", "lon", "lat")


def test_groups_are_left_alone_if_the_root_has_what_is_wanted(tmp_path):
    groups = {"/": xr.Dataset({"temp": TRUTH}), "extra": xr.Dataset({"flag": TRUTH})}
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "a.nc")
    assert opened(tmp_path / "a.nc", "temp").header.names == ["lon", "lat", "temp"]


@pytest.mark.parametrize(("source", "output"), [("a.nc", "b.nc"), ("a.nc", "b.zarr"), ("a.zarr", "b.nc")])
def test_a_map_keeps_its_grid_mapping_and_bounds(tmp_path, source, output):
    x, y, random = np.arange(4.0), np.arange(3.0), np.random.default_rng(0)
    days = {"units": "days since 2000-01-01", "calendar": "noleap", "bounds": "time_bnds"}
    given = xr.Dataset(
        {
            "temp": (("y", "x"), random.random((3, 4)), {"grid_mapping": "crs"}),
            "crs": ((), 0, {"grid_mapping_name": "transverse_mercator", "false_easting": 5e5}),
            "x_bnds": (("x", "side"), np.column_stack([x - 0.5, x + 0.5])),
            "lat_bnds": (("y", "x", "corner"), random.random((3, 4, 4))),
            "time_bnds": ("side", [0, 31]),
        },
        {
            "x": ("x", x, {"bounds": "x_bnds"}),
            "y": y,
            "lat": (("y", "x"), random.random((3, 4)), {"bounds": "lat_bnds"}),
            "time": ((), 15, days),
        },
    )
    save(given, tmp_path / source)
    (file,), location = opened(tmp_path / source, "x", "y").files, Location.of(tmp_path / output)
    predictions = [pa.table({"prediction": given.temp.to_numpy().ravel()})]
    netcdf = output.endswith(".nc")
    write_dataset(OutputGrid(file.sizes, file.coordinates()).dataset(location, netcdf, predictions), location, netcdf)
    found = xr.load_dataset(tmp_path / output, decode_times=False)
    assert {"lat", "time"} <= set(found.prediction.coords)
    xr.testing.assert_identical(found.reset_coords(), given.rename(temp="prediction").reset_coords())
    assert opened(tmp_path / output, "prediction").header.names == ["x", "y", "lat", "prediction"]


def test_a_folder_of_monthly_files_is_a_table_with_a_time(tmp_path):
    save_months(tmp_path / "months")
    table = opened(tmp_path / "months", "temp")
    assert table.header.names == ["lon", "lat", "time", "temp"]
    assert frame_of(table.files, ["time"])["time"].dt.month.unique().tolist() == [1, 2, 3]
