"""A folder or a glob gives every row once, in the order in which Dask reads it."""

import json
import os

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr

from krr_dask import load_model
from krr_dask._data.location import Location
from krr_dask._ingest import staging
from krr_dask._tables.table import Dialect, Table
from krr_dask.errors import DataWarning, InputError

FRAME = pd.DataFrame({"x": np.random.default_rng(0).normal(size=240)})
LINEAR = {"kernel": "linear", "gamma": None, "alpha": 1e-6}


def read(path, name="x"):
    table = Table(Location.of(path), [name], Dialect())
    return [value for batch, _ in table.batches([name]) for value in batch.columns[name].to_pylist()]


def write(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"x": values}).to_parquet(path)


@pytest.mark.parametrize("train", ["parts", "parts/*.parquet"])
def test_parts_meet_their_targets_and_predictions_keep_their_order(space, train):
    dd.from_pandas(FRAME, npartitions=24).to_parquet(space.folder / "parts", write_index=False)
    np.save(space.folder / "y.npy", 3 * FRAME["x"])
    space.run(data={"train": train, "target": {"path": "y.npy"}}, model=LINEAR)
    space.command("predict", space.out / "model.zarr", space.folder / train, "-o", space.folder / "p.csv")
    np.testing.assert_allclose(pd.read_csv(space.folder / "p.csv")["prediction"], 3 * FRAME["x"], atol=1e-5)


def test_remote_parts_are_in_natural_order(tmp_path):
    for number in range(12):
        FRAME[number : number + 1].to_parquet(f"memory://{tmp_path.name}/part.{number}.parquet")
    for path in ("", "/*.parquet"):
        assert read(f"memory://{tmp_path.name}{path}") == FRAME["x"][:12].tolist()
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_work_begun_in_alphabetical_order_is_finished_in_it(space, monkeypatch):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=2400)}).eval("price = 3 * x")
    dd.from_pandas(frame, npartitions=12).to_parquet(space.folder / "parts", write_index=False)
    job = {"data": {"train": "parts", "test_fraction": None}, "model": {"alpha": 1, "solver": "dense"}}
    calls, parse = [], staging.parse

    def stopping(*arguments):
        calls.append(1)
        return parse(*arguments) if len(calls) < 8 else 1 / 0

    with monkeypatch.context() as format_1:
        format_1.setattr("krr_dask._tables.listing.natural_sort_key", str)
        format_1.setattr(staging, "parse", stopping)
        space.run(**job, status=1)
    space.run(**job)
    assert space.metrics["resumed_from"]
    np.testing.assert_allclose(np.sort(load_model(space.out / "model.zarr").X_fit_[:, 0]), np.sort(frame["x"]))


@pytest.mark.parametrize("path", ["parts", "parts/*", "parts/*/*.parquet", "parts/**/*.parquet"])
def test_linked_folders_are_read_and_broken_links_are_refused(tmp_path, path):
    write(tmp_path / "parts/k=1/a.parquet", 1)
    write(tmp_path / "elsewhere/a.parquet", 2)
    (tmp_path / "parts/k=2").symlink_to(tmp_path / "elsewhere")
    for name in ("loop", "another"):
        (tmp_path / "parts/k=1" / name).symlink_to(tmp_path / "parts")
    assert (read(tmp_path / path), read(tmp_path / path, "k")) == ([1, 2], ["1", "2"])
    (tmp_path / "parts/k=1/b.parquet").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match="b.parquet is a link that leads nowhere"):
        read(tmp_path / path)


def test_no_file_is_read_twice_or_passed_over_in_silence(tmp_path):
    write(tmp_path / "b/a.parquet", 1)
    write(tmp_path / "c/a.parquet", 2)
    assert read(tmp_path / "**") == [1, 2]
    for name in ("_SUCCESS", ".a.crc", "README.txt", "c/000001_0", "_old.parquet"):
        (tmp_path / name).touch()
    (tmp_path / "a-latest").symlink_to(tmp_path / "c")
    with pytest.warns(DataWarning) as caught:
        assert read(tmp_path) == [1, 2]
    assert [str(warning.message)[:16] for warning in caught] == ["Did not read 3 f", "Left out 1 links"]


@pytest.mark.parametrize("path", ["", "*.parquet"])
def test_a_delta_table_is_read_only_while_all_its_files_are_current(tmp_path, path):
    def commit(number, **actions):
        lines = [json.dumps({action: {"path": name}}) for action, name in actions.items()]
        (tmp_path / f"_delta_log/{number:020d}.json").write_text("\n".join(lines))

    (tmp_path / "_delta_log").mkdir()
    write(tmp_path / "a b.parquet", 1)
    commit(0, add="a%20b.parquet")
    assert read(tmp_path / path) == [1]
    write(tmp_path / "c.parquet", 2)
    commit(1, add="c.parquet", remove="a%20b.parquet")
    with pytest.raises(InputError, match="is a Delta table"):
        read(tmp_path / path)
    assert read(tmp_path / "c.parquet") == [2]


@pytest.mark.parametrize(("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/1.commit", "Hudi")])
def test_other_table_formats_are_named(tmp_path, marker, name):
    write(tmp_path / "data/a.parquet", 1)
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).touch()
    with pytest.raises(InputError, match=name):
        read(tmp_path)
    with pytest.warns(DataWarning, match=name):
        assert read(tmp_path / "data/*.parquet") == [1]


@pytest.mark.parametrize("form", ["csv", "zarr"])
def test_input_overwritten_during_parsing_is_an_error_and_leaves_no_mixed_rows(space, monkeypatch, form):
    def save(x):
        if form == "csv":
            pd.DataFrame({"x": x, "price": x}).to_csv(path, index=False)
        for name in ("x", "price") if form == "zarr" else ():
            zarr.open_group(path).create_array(name, data=x, chunks=(500,), overwrite=True)

    path, x = space.folder / f"d.{form}", np.random.default_rng(0).random(4000)
    job = {"data": {"train": path.name, "test_fraction": None}, "model": LINEAR}
    calls, parse = [], staging.parse

    def overwriting(*arguments):
        calls.append(1)
        if len(calls) == 2:
            save(x + 1)
        return parse(*arguments)

    save(x)
    monkeypatch.setattr(staging, "block_rows", lambda *_: 500)
    monkeypatch.setattr(staging, "parse", overwriting)
    monkeypatch.setattr("krr_dask._jobs.batch.clear_work", lambda *_: None)
    assert f"{path} changed while it was being read" in space.run(**job, status=2)
    save(x)
    space.run(**job)
    assert len(calls) >= 10
    assert space.metrics["n_train"] == 4000


def test_a_table_tells_afterwards_that_a_file_changed(tmp_path):
    write(tmp_path / "a.parquet", 1)
    table = Table(Location.of(tmp_path), [], Dialect())
    table.require_unchanged()
    os.utime(tmp_path / "a.parquet", ns=(1, 1))
    with pytest.raises(InputError, match="changed"):
        table.require_unchanged()
