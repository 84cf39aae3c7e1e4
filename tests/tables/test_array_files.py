"""Dense .npz, HDF5 and Arrow give the values that were saved, from any row and in bounded memory."""

import itertools
import pickle
import tracemalloc

import fsspec
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
import xarray as xr
import zarr

from krr_dask._data.location import Location
from krr_dask._tables import array_group, arrow_file, dividing
from krr_dask._tables.cells import CellReader
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.table import Table
from krr_dask.errors import BudgetError, DataWarning, InputError
from tests.conftest import houses

X = np.random.default_rng(0).normal(size=(500, 4))
Y, SHOP = X @ [1.0, 2, 3, 4], np.array(["north", "sør"] * 250)
ARROW = pa.table({"X": pa.FixedSizeListArray.from_arrays(X.ravel(), 4), "shop": SHOP, "y": Y})


def hdf5(path, arrays=None, **options):
    with h5py.File(path, "w") as file:
        for name, values in (arrays or {"X": X, "y": Y, "shop": np.char.encode(SHOP), "seed": 3}).items():
            file.create_dataset(name, data=values, **options if np.ndim(values) else {})


def stream(path):
    with pa.ipc.new_stream(path, ARROW.schema) as writer:
        writer.write_table(ARROW, 120)


SAVERS = {
    "a.npz": lambda path: np.savez(path, X=X, y=Y, shop=SHOP, seed=3),
    "columns.npz": lambda path: np.savez(path, y=Y.astype(">f8"), X=np.asfortranarray(X), shop=SHOP),
    "packed.npz": lambda path: np.savez_compressed(path, X=X, y=Y, shop=SHOP),
    "packed-columns.npz": lambda path: np.savez_compressed(path, X=np.asfortranarray(X), y=Y, shop=SHOP),
    "a.h5": hdf5,
    "packed.hdf5": lambda path: hdf5(path, {"X": X, "y": Y, "shop": SHOP.astype(object)}, compression="gzip"),
    "a.feather": lambda path: pyarrow.feather.write_feather(ARROW, path, chunksize=120),
    "plain.arrow": lambda path: pyarrow.feather.write_feather(ARROW, path, "uncompressed", chunksize=400),
    "polars.ipc": lambda path: pl.from_arrow(ARROW).cast({"shop": pl.Categorical}).write_ipc(path),
    "stream.arrow": stream,
}


def table(path, spare=None):
    return Table(Location.of(path), [], Dialect(), spare)


def assert_holds_the_rows(tables, skip=0):
    reader, kinds = CellReader(Dialect()), {"X": "vector", "y": "number"}
    batches = [batch for own in tables for batch, _ in own.batches(["y", "X", "shop"], (0, skip), rows=64)]
    found = np.vstack([np.hstack(reader.numbers(batch, kinds)) for batch in batches])
    np.testing.assert_array_equal(found, np.column_stack([X, Y])[skip:])
    assert sum((reader.labels(batch, "shop").to_pylist() for batch in batches), []) == SHOP[skip:].tolist()


@pytest.mark.parametrize("name", SAVERS)
def test_the_rows_are_read_from_any_one_on_and_in_sections(tmp_path, name, monkeypatch):
    monkeypatch.setattr(arrow_file, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(dividing, "_TYPED_BYTES", 5000)
    SAVERS[name](tmp_path / name)
    whole = table(tmp_path, 40e3)
    assert_holds_the_rows([whole])
    assert_holds_the_rows([whole], 333)
    groups = dividing.divided(itertools.starmap, whole, ["X", "y"], 40)
    assert (len(groups) > 1) == (not name.startswith(("packed", "stream")))
    if groups:  # as a task would get them
        assert_holds_the_rows(pickle.loads(pickle.dumps(whole.narrowed([p[:2] for p in own]))) for own in groups)


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.feather"])
def test_remote_and_truncated_files(tmp_path, name):
    SAVERS[name](file := tmp_path / name)
    fsspec.filesystem("memory").pipe_file(url := f"memory://array-files/{name}", file.read_bytes())
    assert_holds_the_rows([table(url)])
    Location.of(url).remove()
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="Save or copy it again"):
        table(file)


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.feather"])
def test_init_run_and_predict(space, name):
    SAVERS[name](file := space.folder / name)
    space.command("init", file, "--target", "y", "--exclude", "shop", "-o", space.folder / "new.yaml")
    data = {"train": name, "target": "y"} | ({"id": "shop"} if name == "a.feather" else {})
    space.run(data=data, model={"kernel": "linear", "gamma": None, "alpha": 1e-8})
    assert space.metrics["n_features"] == 4
    space.command("predict", space.out / "model.zarr", file, "-o", space.folder / "p.zarr", "--keep", "shop")
    found = xr.open_zarr(space.folder / "p.zarr", consolidated=False)
    assert (dict(found.sizes), found["shop"].to_numpy().tolist()) == ({"row": 500}, SHOP.tolist())
    np.testing.assert_allclose(found["prediction"], Y, atol=1e-6)
    np.testing.assert_array_equal(zarr.open_group(space.folder / "p.zarr", mode="r")["prediction"], found["prediction"])


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_a_large_matrix_is_never_held_whole(tmp_path, name, monkeypatch):
    monkeypatch.setattr(array_group, "BLOCK_BYTES", 100_000)
    values = np.arange(500_000.0).reshape(10, -1).T % 7
    np.savez_compressed(tmp_path / name, X=values) if name == "a.npz" else hdf5(tmp_path / name, {"X": values})
    batches = table(tmp_path / name, 3e6).batches(["X"])
    tracemalloc.start()
    total, peak = sum(batch.columns["X"].sum() for batch, _ in batches), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == values.sum()
    assert peak < 3e6 < values.nbytes


def test_a_long_record_batch_is_mapped_in_pieces_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_file, "BLOCK_BYTES", 2000)
    for compression in ("uncompressed", "zstd"):
        pyarrow.feather.write_feather(ARROW, tmp_path / f"{compression}.arrow", compression)
    assert_holds_the_rows([table(tmp_path / "uncompressed.arrow", 10e3)])
    with pytest.raises(BudgetError, match="batches of fewer rows"):
        table(tmp_path / "zstd.arrow", 10e3).require(["X"])


def test_feather_has_the_columns_that_parquet_has(tmp_path):
    frame = houses(20).astype({"district": "category"}).set_index("sold")
    pyarrow.feather.write_feather(frame, tmp_path / "a.feather")
    frame.to_parquet(tmp_path / "a.parquet")
    tables = table(tmp_path / "a.feather"), table(tmp_path / "a.parquet")
    found, expected = (pa.table(next(own.batches(own.header.names))[0].columns).to_pylist() for own in tables)
    assert (found, tables[0].files[0].index) == (expected, ["sold"])


def test_hdf5_groups_records_and_packed_numbers(tmp_path):
    records = pd.DataFrame({"a": Y, "b": 2 * Y}).to_records(index=False)
    hdf5(tmp_path / "a.h5", {"train/rows": records, "train/t": np.arange(500, dtype="i2"), "other": Y[:7]})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["train/t"].attrs.update({"scale_factor": [0.5], "_FillValue": np.int16([1])})
    ((batch, _),) = table(tmp_path / "a.h5").batches(["train/rows/b", "train/t"])
    np.testing.assert_array_equal(batch.columns["train/rows/b"], 2 * Y)
    np.testing.assert_array_equal(batch.columns["train/t"][:3], [0, np.nan, 1])
    with pytest.raises(InputError, match="train/t has 500, other has 7"):
        table(tmp_path / "a.h5").require(["train/t", "other"])


def test_values_that_are_not_in_the_file_are_not_passed_over(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (50, 2), "f8", chunks=(10, 2))[:30] = 1
        file.create_virtual_dataset("y", h5py.VirtualLayout((50,), "f8"))
    with pytest.warns(DataWarning, match="2 of the 5 chunks of X"), pytest.raises(InputError, match="in other files"):
        table(tmp_path / "a.h5").require(["X", "y"])


def test_pickles_are_refused_but_do_not_spoil_other_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", X=X, shop=SHOP.astype(object))
    table(tmp_path / "a.npz").require(["X"])
    with pytest.raises(InputError, match="Python objects"):
        table(tmp_path / "a.npz").require(["shop"])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group("frame").attrs["pandas_type"] = "frame"
    with pytest.raises(InputError, match="to_hdf"):
        table(tmp_path / "a.h5")


def test_a_by_product_beside_csv_files_is_still_passed_over(tmp_path):
    houses(5).to_csv(tmp_path / "a.csv")
    hdf5(tmp_path / "weights.h5")
    with pytest.warns(DataWarning, match="weights.h5"):
        assert table(tmp_path).header.has("price")


def test_links_within_an_hdf5_file_are_columns(tmp_path):
    hdf5(tmp_path / "a.h5", {"raw/a": X[:, 0], "raw/b": X[:, 1]})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["soft"], file["z_hard"], file["view"] = h5py.SoftLink("/raw/a"), file["raw/b"], h5py.SoftLink("raw")
        file["raw/up"] = file["/"]
    assert table(tmp_path / "a.h5").header.names == ["raw/a", "raw/b", "soft", "view/a", "view/b", "z_hard"]
    ((batch, _),) = table(tmp_path / "a.h5").batches(["soft", "z_hard"])
    np.testing.assert_array_equal(np.column_stack(list(batch.columns.values())), X[:, :2])
    with pytest.warns(DataWarning, match="raw/b and z_hard .* are one dataset"):
        table(tmp_path / "a.h5").require(["raw/b", "z_hard"])


def test_other_hdf5_links_are_refused_if_they_are_used(tmp_path):
    hdf5(tmp_path / "other.h5")
    hdf5(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["outside"], file["indirect"] = h5py.ExternalLink("other.h5", "/"), h5py.SoftLink("/outside/y")
        file["broken"], file["loop"] = h5py.SoftLink("/nothing"), h5py.SoftLink("/loop")
    assert_holds_the_rows([table(tmp_path / "a.h5")])
    for name, cause in {"outside": "other.h5", "indirect": "other.h5", "broken": "nowhere", "loop": "nowhere"}.items():
        with pytest.raises(InputError, match=f"{name} in .* is a link .*{cause}"):
            table(tmp_path / "a.h5").require(["y", name])


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("writer", ["xarray", "grid", "zarr", "numpy"])
def test_durations_are_read_as_days(tmp_path, writer):
    hours, path = np.array([36, "NaT", 6, 48], "m8[h]"), tmp_path / ("a.npz" if writer == "numpy" else "a.zarr")
    if writer == "numpy":
        np.savez(path, wait=hours)
    elif writer == "zarr":
        zarr.open_group(path).create_array("wait", data=hours)
    elif writer == "xarray":
        xr.Dataset({"wait": ("row", hours)}).to_zarr(path, consolidated=False)
    else:
        dataset = xr.Dataset({"wait": (("y", "x"), hours.reshape(2, 2))}, {"y": [1, 2], "x": [1, 2]})
        dataset.to_zarr(path, consolidated=False)
    ((batch, _),) = table(path).batches(["wait"])
    (days,) = CellReader(Dialect()).numbers(batch, {"wait": "date"})
    np.testing.assert_array_equal(days.ravel(), [1.5, np.nan, 0.25, 2])


@pytest.mark.parametrize("spare", [12e3, 30e3, 90e3])
def test_zarr_is_read_in_little_memory_without_touching_its_settings(tmp_path, spare):
    """The settings are the whole process's, so even a passing change outlasts threads that overlap."""
    values = np.tile(X, 3)[:130, :11]
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(14, 3))
    file, seen = table(tmp_path / "a.zarr", spare).files[0], set()

    class Watched(zarr.storage.WrapperStore):
        async def get(self, *arguments, **options):
            seen.add(zarr.config.get("async.concurrency"))
            return await super().get(*arguments, **options)

    file._arrays["X"] = zarr.open_array(Watched(file._arrays["X"].store), mode="r")
    found = np.vstack([batch.columns["X"] for batch in file.batches(["X"], 17, 50)])
    np.testing.assert_array_equal(found, values[17:])
    assert seen == {zarr.config.get("async.concurrency")}
