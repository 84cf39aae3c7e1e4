"""A cell that a format marks as missing is missing. The reference is the netCDF4 library."""

import sys

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pytest
import xarray as xr
import zarr

from krr_dask import KernelRidge
from krr_dask._data import named
from krr_dask._data.location import Location
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.table import Table
from krr_dask.errors import DataWarning, InputError

PACKED = {"scale_factor": 0.01, "add_offset": 280.0}
#: The stored type, the attributes, and four stored numbers. None is a cell that is masked when it is written.
MARKED = {
    "default float": ("f4", {}, [285, None, 1, 2]),
    "default double": ("f8", {}, [285, None, 1, 2]),
    "default integer": ("i8", {}, [2**60 + 1, None, 1, 2]),
    "default packed": ("i2", PACKED, [500, None, 1, 2]),
    "default beside a missing value": ("f4", {"missing_value": np.float32(-999.9)}, [285, None, -999.9, 2]),
    "default that is a number": ("i2", {"_FillValue": -1}, [-32767, None, 1, 2]),
    "several missing values": ("i2", {"missing_value": np.int16([-1, -2]), "_FillValue": -3}, [5, -1, -2, -3]),
    "range": ("f4", {"valid_range": np.float32([200.1, 330.1])}, [200.1, -680, 330.1, 331]),
    "minimum": ("i4", {"valid_min": np.int32(0)}, [0, -1, 7, 2]),
    "maximum": ("u1", {"valid_max": np.uint8(100)}, [100, 101, 255, 2]),
    "packed range": ("i2", PACKED | {"valid_range": np.int16([-5000, 5000])}, [-5000, -5001, 5001, 500]),
    "packed range of floats": ("i2", PACKED | {"valid_range": [-5000.0, 5000.0]}, [-5000, -5001, 5001, 500]),
    "unsigned": ("i1", {"_Unsigned": "true", "valid_range": np.int8([1, -6]), "_FillValue": -9}, [-6, -5, -9, 0]),
}


def write_netcdf(path, dtype, attributes, stored):
    """Returns the values as netCDF4 reads them."""
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", len(stored))
        variable = file.createVariable("value", dtype, ["row"], fill_value=attributes.pop("_FillValue", None))
        variable[:] = np.ma.array([value or 0 for value in stored], dtype, mask=[value is None for value in stored])
        variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        return file["value"][:]


def column(path, name="value"):
    batches = Table(Location.of(path), [name], Dialect()).batches([name])
    values = pa.concat_arrays([batch.columns[name] for batch, _ in batches]).to_pylist()
    return [None if value != value else value for value in values]


@pytest.mark.parametrize("suffix", ["nc", "h5"])
@pytest.mark.parametrize("case", MARKED)
def test_netcdf_is_masked_as_its_library_masks_it(tmp_path, case, suffix):
    expected = write_netcdf(tmp_path / f"a.{suffix}", *MARKED[case])
    assert np.ma.is_masked(expected)
    assert column(tmp_path / f"a.{suffix}") == expected.tolist()


@pytest.mark.parametrize("case", [case for case in MARKED if not case.startswith("default")])
def test_the_same_attributes_hold_in_zarr_and_plain_hdf5(tmp_path, case):
    dtype, attributes, stored = MARKED[case]
    expected = write_netcdf(tmp_path / "a.nc", dtype, attributes, stored).tolist()
    plain = {key: np.asarray(value).tolist() for key, value in attributes.items()}
    zarr.open_group(tmp_path / "a.zarr").create_array("value", data=np.array(stored, dtype), attributes=plain)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("value", data=np.array(stored, dtype)).attrs.update(attributes)
    assert column(tmp_path / "a.zarr") == column(tmp_path / "a.h5") == expected


@pytest.mark.parametrize("copy", ["b.nc", "b.zarr"])
def test_the_default_fill_is_still_missing_after_xarray_has_copied_it(tmp_path, copy):
    expected = write_netcdf(tmp_path / "a.nc", *MARKED["default float"])
    dataset = xr.load_dataset(tmp_path / "a.nc").drop_encoding()
    dataset.to_netcdf(tmp_path / "b.nc")
    dataset.to_zarr(tmp_path / "b.zarr", consolidated=False)
    assert column(tmp_path / copy) == expected.tolist()


def test_limits_in_unpacked_units_do_not_mask_every_cell(tmp_path):
    write_netcdf(tmp_path / "a.nc", "i2", PACKED | {"valid_range": [200.0, 330.0]}, [-8000, -8001, 5000, 5001])
    assert column(tmp_path / "a.nc") == [200, None, 330, None]


def test_masked_times_and_text(tmp_path):
    write_netcdf(tmp_path / "a.nc", "f8", {"units": "hours since 0001-01-01"}, [17_698_224, None])
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("cover", str, ["row"], fill_value="unknown")[0] = "forest"
        expected = netCDF4.num2date(17_698_224, "hours since 0001-01-01").isoformat()
    first, second = column(tmp_path / "a.nc")
    assert (first.isoformat(), second) == (expected, None)
    assert column(tmp_path / "a.nc", "cover") == ["forest", ""]


def test_a_valid_range_needs_no_xarray_and_keeps_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    write_netcdf(tmp_path / "a.h5", *MARKED["minimum"])
    assert column(tmp_path / "a.h5") == [0, None, 7, 2]
    table = Table(Location.of(tmp_path / "a.h5"), [], Dialect())
    assert table.fingerprint(["value"]) == table.fingerprint([])


@pytest.mark.parametrize("dtype", ["f8", "i4"])
@pytest.mark.parametrize("form", ["zarr", "masked", "dask"])
def test_estimators_refuse_missing_cells(tmp_path, form, dtype):
    X = np.arange(40, dtype=dtype).reshape(20, 2)
    model = KernelRidge().fit(X, X[:, 0])
    marked = {
        "zarr": zarr.create_array(tmp_path / "a.zarr", data=X, attributes={"valid_max": 38}),
        "masked": np.ma.masked_greater(X, 38),
        "dask": da.ma.masked_greater(da.from_array(X, 10), 38),
    }[form]
    with pytest.raises(ValueError, match="NaN"):
        np.asarray(model.predict(marked))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(marked, X[:, 0])


def test_an_estimator_takes_zarr_whose_cells_are_all_valid(tmp_path):
    X = np.arange(1, 41).reshape(20, 2)
    stored = zarr.create_array(tmp_path / "a.zarr", data=X, attributes={"valid_min": 1})
    found = KernelRidge().fit(stored, X[:, 0]).predict(stored)
    np.testing.assert_allclose(np.asarray(found), KernelRidge().fit(X, X[:, 0]).predict(X))


@pytest.mark.parametrize("chunks", [None, (50,)])
def test_a_partly_written_dataset_gets_a_warning(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("value", (50,), "f8", chunks=chunks, fillvalue=-999)[:30] = 1
    with pytest.warns(DataWarning, match="20 cells of value .* fill value -999"):
        column(tmp_path / "a.h5")


def test_the_end_of_a_large_array_is_searched_for_unwritten_cells(tmp_path, monkeypatch):
    monkeypatch.setattr("krr_dask._tables.array_group.BLOCK_BYTES", 80)
    zarr.create_array(tmp_path / "a.zarr", shape=(1000,), chunks=(500,), dtype="f8", fill_value=-999)[:997] = 1
    with pytest.warns(DataWarning, match="3 cells of X .* fill value -999"):
        Table(Location.of(tmp_path / "a.zarr"), [], Dialect()).require(["X"])


@pytest.mark.filterwarnings("error")
def test_a_fill_value_that_is_unused_or_masked_gets_no_warning(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("value", data=[0.0, 1.0], fillvalue=-999)
        file.create_dataset("zeros", data=[0.0, 0.0])
        file.create_dataset("masked", data=[0.0, -999], fillvalue=-999).attrs["_FillValue"] = -999
    Table(Location.of(tmp_path / "a.h5"), [], Dialect()).require(["value", "zeros", "masked"])


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_absent_chunks_inside_shards_are_counted(tmp_path, index_location, recwarn):
    shards = {"shape": (20, 4), "index_location": index_location}
    array = zarr.create_array(tmp_path / "a.zarr", shape=(45, 3), dtype="f8", chunks=(5, 2), shards=shards)
    array[:] = 1
    Table(Location.of(tmp_path / "a.zarr"), [], Dialect()).require(["X"])
    assert not recwarn
    array[25:35, 2:] = 0
    with pytest.warns(DataWarning, match="2 of the 18 chunks of X"):
        Table(Location.of(tmp_path / "a.zarr"), [], Dialect()).require(["X"])
    (tmp_path / "a.zarr/c/0/0").write_bytes(b"cut")
    with pytest.raises(InputError, match="cut short"):
        Table(Location.of(tmp_path / "a.zarr"), [], Dialect()).require(["X"])


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize(("rows", "names"), [(6, ["flag", "value"]), (None, ["flag", "value"]), (None, ["value"])])
def test_netcdf_that_is_cut_short_is_refused(tmp_path, form, rows, names):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=form) as file:
        file.setncatts({"title": "odd", "levels": np.int16([1, 2, 3])})
        file.createDimension("row", rows)
        file.createDimension("x", 3)
        for name in names:
            file.createVariable(name, "i2", ["row", "x"]).units = "K"
            file[name][:] = np.arange(18).reshape(6, 3)
    assert column(tmp_path / "a.nc") == list(range(18))
    whole = (tmp_path / "a.nc").read_bytes()
    last_value = whole.rindex(b"\x00\x10\x00\x11") + 3 if "3" in form else len(whole) - 1
    for length in (last_value, int(0.8 * len(whole)), 30):
        (tmp_path / "cut.nc").write_bytes(whole[:length])
        with pytest.raises(InputError, match="Save or copy it again"):
            column(tmp_path / "cut.nc")


@pytest.mark.filterwarnings("ignore:variable 'value' has multiple fill values", "ignore:Some cells of")
@pytest.mark.parametrize("options", [{}, {"chunks": 2}, {"mask_and_scale": False}], ids=["loaded", "dask", "stored"])
@pytest.mark.parametrize("case", MARKED)
def test_a_data_array_is_masked_as_netcdf4_masks_it(tmp_path, case, options):
    expected = write_netcdf(tmp_path / "a.nc", *MARKED[case])
    with xr.open_dataset(tmp_path / "a.nc", **options) as dataset:
        values = named.bare(dataset["value"])
        values = named.bare(values.compute()) if "chunks" in options else values
    np.testing.assert_array_equal(np.isnan(values), expected.mask)


def test_a_valid_range_does_not_outlive_arithmetic(tmp_path):
    write_netcdf(tmp_path / "a.nc", "f4", {"valid_range": np.float32([200, 330])}, [280, 290, -680])
    kelvin, X = xr.load_dataset(tmp_path / "a.nc")["value"], np.eye(3)
    with pytest.warns(DataWarning, match="valid range"), pytest.raises(ValueError, match="NaN"):
        KernelRidge().fit(X, kelvin)
    KernelRidge().fit(X, (kelvin - 273).assign_attrs(kelvin.attrs))
