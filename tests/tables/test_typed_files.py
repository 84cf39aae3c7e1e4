"""Zarr and Parquet give the values that their writers meant, in bounded memory."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

from krr_dask import load_model
from krr_dask._data.location import Location
from krr_dask._tables.table import Dialect, Table
from krr_dask.errors import BudgetError, DataWarning

LINEAR = {"kernel": "linear", "gamma": None, "alpha": 1e-6}
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -32768}


def table(path, spare=None):
    return Table(Location.of(path), [], Dialect(), spare)


def predicted(space, name, **options):
    space.command("predict", space.out / "model.zarr", space.folder / name, "-o", space.folder / "p.csv", **options)
    return pd.read_csv(space.folder / "p.csv")["prediction"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", [PACKED, {"_FillValue": -9999.0}, {"missing_value": -9999.0, "_FillValue": None}])
def test_stores_are_decoded_as_xarray_does(space, version, encoding):
    options = {"zarr_format": version, "consolidated": False}
    y = np.where(np.arange(60) % 20 == 3, np.nan, 280 + np.arange(60) / 10)
    days = pd.date_range("2020-01-01", periods=60)
    xr.Dataset({"y": ("time", y)}, {"time": days}).to_zarr(space.folder / "a.zarr", encoding={"y": encoding}, **options)
    later = xr.Dataset(coords={"time": pd.date_range("2020-04-10", periods=2, freq="12h")})
    later.to_zarr(space.folder / "b.zarr", **options)
    assert "Dropped 3 rows" in space.run(data={"train": "a.zarr", "target": "y", "missing": "drop"}, model=LINEAR)
    np.testing.assert_allclose(predicted(space, "b.zarr"), [290, 290.05], atol=1e-3)


def test_only_encoded_columns_need_xarray_or_change_the_fingerprint(space, monkeypatch):
    x = np.random.default_rng(0).random(50)
    data = xr.Dataset({"x": ("row", x), "y": ("row", 2 * x), "packed": ("row", 280 + x)})
    data.to_zarr(space.folder / "a.zarr", encoding={"packed": PACKED}, consolidated=False)
    stored = table(space.folder / "a.zarr")
    assert stored.fingerprint([]) == stored.fingerprint(["x", "y"]) != stored.fingerprint(["packed"])
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert "pip install xarray" in space.run(data={"train": "a.zarr", "target": "y"}, status=2)
    space.run(data={"train": "a.zarr", "target": "y", "exclude": "packed"})


def test_a_coordinate_named_x_is_one_column_among_others(space):
    for name, values in zip("xyz", np.random.default_rng(0).random((3, 50)), strict=True):
        zarr.open_group(space.folder / "a.zarr").create_array(name, data=values)
    space.run(data={"train": "a.zarr", "target": "z"})
    assert space.metrics["n_features"] == 2


def test_arrays_along_different_dimensions_are_not_taken_for_rows(space):
    xr.Dataset({"a": ("i", np.arange(30.0)), "b": ("j", np.arange(30.0))}).to_zarr(
        space.folder / "a.zarr", consolidated=False
    )
    assert "a along i, b along j" in space.run(data={"train": "a.zarr", "target": "b"}, status=2)


@pytest.mark.parametrize("layout", [{"zarr_format": 2, "chunks": (10,)}, {"chunks": (5,), "shards": (10,)}])
def test_absent_chunks_are_counted(tmp_path, layout):
    zarr.create_array(tmp_path / "a.zarr", shape=(45,), dtype="f8", **layout)[:30] = 1
    with pytest.warns(DataWarning, match="2 of the 5 chunks of X"):
        table(tmp_path / "a.zarr").require(["X"])


@pytest.mark.parametrize("skip", [0, 333])
@pytest.mark.parametrize("form", ["zarr", "parquet"])
def test_little_memory_changes_no_value(tmp_path, form, skip):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 12))).add_prefix("c")
    if form == "parquet":
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=700)
    for name in frame if form == "zarr" else []:
        zarr.open_group(tmp_path / "a.zarr").create_array(name, data=frame[name].to_numpy(), chunks=(700,))
    batches = table(tmp_path / f"a.{form}", 100e3).batches(list(frame), (0, skip), rows=64)
    found = pa.concat_tables(pa.table(batch.columns) for batch, _ in batches).to_pandas()
    pd.testing.assert_frame_equal(found, frame[skip:].reset_index(drop=True))


def test_a_chunk_too_large_to_decode_is_refused_at_once(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**8,), chunks=(10**8,), dtype="f8")
    with pytest.raises(BudgetError, match="chunks of fewer rows"):
        table(tmp_path / "a.zarr", 200e6).require(["X"])


MEASURE = """
import re, sys, zarr
from krr_dask._data.location import Location
from krr_dask._tables.table import Dialect, Table

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

table, before = Table(Location.of(sys.argv[1]), [], Dialect(), 100e6), kilobytes("VmRSS")
print(sum(batch.count for batch, _ in table.batches(table.header.names)), 1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("form", ["zarr", "parquet"])
@pytest.mark.slow
def test_columns_stored_whole_are_read_within_the_spare_memory(tmp_path, form):
    X = np.random.default_rng(0).random((50, 300_000) if form == "zarr" else (2500, 4000)).T
    if form == "zarr":
        zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(len(X), 1), compressors=None)
    else:
        pd.DataFrame(X).add_prefix("c").to_parquet(tmp_path / "a.parquet")
    rows, peak = map(int, subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / f"a.{form}"]).split())
    assert rows == len(X)
    assert peak < 100e6


def test_far_int96_dates_and_view_types(tmp_path):
    columns = {
        "until": pa.array([datetime.datetime(9999, 12, 31)]),
        "raw": pa.array([b"\xff\x01"], pa.binary_view()),
        "text": pa.array(["a"], pa.string_view()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    ((batch, _),) = table(tmp_path / "a.parquet").batches(list(columns))
    assert pa.table(batch.columns).to_pylist() == [{"until": columns["until"][0].as_py(), "raw": "ff01", "text": "a"}]


@pytest.mark.parametrize("first_word", [0, 2500])
def test_typed_text_with_words_among_its_digits_is_text(space, first_word):
    random = np.random.default_rng(0)
    size = random.choice(["10", "12", "14"], 3000).astype(object)
    size[first_word::20], size[first_word + 1 :: 20] = "XL", "small"
    frame = pd.DataFrame({"size": size, "digits": random.integers(0, 9, 3000).astype(str)})
    frame["price"] = 5 * (frame["size"] == "XL") + frame["digits"].astype(int)
    frame.to_parquet(space.folder / "a.parquet", row_group_size=500)
    space.run(data={"train": "a.parquet"}, model=LINEAR)
    assert space.metrics["n_features"] == 5 + 1
    np.testing.assert_allclose(load_model(space.out / "model.zarr").predict(frame), frame["price"], atol=1e-4)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_short_first_file_does_not_make_a_category_an_identifier(space, form):
    frame = pd.DataFrame({"shop": [f"s{i % 30}" for i in range(600)], "x": np.random.default_rng(0).random(600)})
    frame["price"] = np.arange(600) % 30
    (space.folder / "parts").mkdir()
    for name, part in (("a", frame[:30]), ("b", frame[30:])):
        getattr(part, f"to_{form}")(space.folder / f"parts/{name}.{form}", index=False)
    space.run(data={"train": "parts"}, model=LINEAR)
    assert space.metrics["test"]["r2"] == pytest.approx(1)
