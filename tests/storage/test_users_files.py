"""Only what krr_dask wrote is deleted, and damage to it is reported."""

import ntpath
import os
import shutil
from pathlib import PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import zarr

from krr_dask import KernelRidge, load_model
from krr_dask._data import location
from krr_dask._data.location import Location
from krr_dask.errors import InputError
from tests.conftest import free_port, houses, listening, wait_until
from tests.reference import smooth_data

X, Y = smooth_data(60)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


LOOKALIKES = ("arrays-2024/a.npy", "arrays-raw.csv", "arrays-202401011200/a.npy")


@pytest.mark.parametrize("name", [*LOOKALIKES, "zarr.json"])
def test_a_save_refuses_a_folder_of_lookalikes(tmp_path, name):
    put(tmp_path, name)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds something else"):
        KernelRidge().fit(X, Y).save(tmp_path)
    assert contents(tmp_path) == before


def test_a_save_spares_what_was_put_beside_a_model_and_keeps_a_link_to_it(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    KernelRidge().fit(X, Y).save(tmp_path / "link")
    put(tmp_path / "real", *LOOKALIKES, ".lease-notes")
    KernelRidge(7).fit(X, Y).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and load_model(tmp_path / "real").alpha == 7
    assert all((tmp_path / "real" / name).exists() for name in (*LOOKALIKES, ".lease-notes"))
    assert len(list(tmp_path.glob("real/arrays-*"))) == len(LOOKALIKES) + 1


def test_removal_never_follows_a_link(tmp_path):
    put(tmp_path, "data/a.csv", "ours/b")
    for link in ("link", "ours/link"):
        (tmp_path / link).symlink_to(tmp_path / "data")
    for name in ("link", "ours"):
        Location.of(tmp_path / name).remove()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.csv", "data"]


def test_a_job_spares_folders_links_and_inputs_even_with_force(space):
    space.out.mkdir()
    space.run(data={"target": "district"}, status=2)
    (space.folder / "scratch").mkdir()
    (space.out / "work").symlink_to(space.folder / "scratch")
    space.run()
    assert (space.out / "work").is_symlink()
    before = contents(space.out)
    again = {"train": "out/predictions.parquet", "target": "actual"}
    assert "both an input and an output" in space.run("--force", data=again, status=2)
    assert contents(space.out) == before
    put(space.folder, "other/predictions.parquet/part.0.parquet")
    assert "is a folder" in space.run("--force", output="other", status=2)
    assert (space.folder / "other/predictions.parquet/part.0.parquet").exists()


def test_predict_replaces_nothing_but_its_own_predictions(space):
    space.run()

    def predict(out, source="houses.csv", status=0):
        arguments = space.out / "model.zarr", space.folder / source, "-o", f"{space.folder}/{out}"
        return space.command("predict", *arguments, status=status)

    predict("p.zarr")
    zarr.open_group(space.folder / "p.zarr").create_array("mine", data=np.arange(3))
    put(space.folder, "years/predictions-2024.parquet", "months/predictions-202401.parquet")
    (space.folder / "link.csv").symlink_to(space.folder / "houses.csv")
    before = contents(space.folder)
    for out in ("p.zarr", "years/", "months/"):
        assert "something other than predictions" in predict(out, status=2)
    assert "is the input" in predict("houses.csv", "link.csv", status=2)
    assert contents(space.folder) == before
    (space.folder / "disk").mkdir()
    (space.folder / "parts").symlink_to(space.folder / "disk")
    predict("parts/")
    assert (space.folder / "parts").is_symlink() and len(pd.read_parquet(space.folder / "disk")) == 300


@pytest.mark.parametrize(
    ("pattern", "harm", "status"),
    [
        ("model.zarr/*/coefficients/c/0/0", os.remove, 2),
        ("model.zarr/*/centers/zarr.json", lambda path: path.write_text(""), 2),
        ("model.zarr/arrays-*", shutil.rmtree, 2),
        ("model.zarr/zarr.json", lambda path: path.write_text(""), 2),
        ("model.zarr/zarr.json", lambda path: path.write_text(path.read_text().replace("0.02", "0.03")), 2),
        ("model.zarr/zarr.json", os.remove, 2),
        ("predictions.parquet", os.remove, 2),
        ("predictions.parquet", lambda path: path.write_bytes(path.read_bytes()[:-9]), 2),
        ("report.html", os.remove, 0),
    ],
    ids=range(9),
)
def test_a_damaged_job_says_so_and_force_replaces_it(space, pattern, harm, status):
    space.run()
    expected = space.predictions
    harm(next(space.out.glob(pattern)))
    output = space.run(status=status)
    assert "is damaged" in output and "--force" in output
    space.run("--force")
    assert "is damaged" not in space.run()
    assert len(list(space.out.glob("model.zarr/arrays-*"))) == 1
    found = load_model(space.out / "model.zarr").predict(houses().iloc[expected["row"]])
    np.testing.assert_allclose(found, expected["prediction"])


@pytest.mark.slow
def test_keys_on_object_storage_are_literal_and_a_folders_marker_is_nothing(space, spawn, monkeypatch):
    import fsspec.config
    import s3fs

    port = free_port()
    spawn("moto.server", "-H", "127.0.0.1", "-p", port)
    wait_until(lambda: listening(port))
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    options["client_kwargs"] = {"region_name": "eu-west-1"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fs = s3fs.S3FileSystem(use_listings_cache=False)
    fs.mkdir("bucket")
    theirs = [f"bucket/r1/{name}" for name in ("metrics.json", "predictions.parquet", "p.zarr/a", "parts/a")]
    for key in theirs:
        fs.pipe_file(key, b"mine")
    for folder in ("", "model.zarr/", "parts/", "p.zarr/"):
        fs.call_s3("put_object", Bucket="bucket", Key=f"r[1]/{folder}")
    for flags in ([], ["--force"]):
        space.run(*flags, output="s3://bucket/r[1]")
        for out in ("parts/", "p.zarr"):
            arguments = "s3://bucket/r[1]/model.zarr", space.folder / "houses.csv", "-o", f"s3://bucket/r[1]/{out}"
            space.command("predict", *arguments)
    assert "Already finished" in space.run(output="s3://bucket/r[1]")
    assert fs.find("bucket/r1") == sorted(theirs)
    ours = Location.of("s3://bucket/r[1]")
    assert ours.names() == [
        "job.yaml",
        "metrics.json",
        "model.zarr",
        "p.zarr",
        "parts",
        "predictions.parquet",
        "report.html",
    ]
    assert len((ours / "model.zarr").names()) == 2


@pytest.mark.parametrize(
    "path",
    [
        r"C:\Users\me\m.zarr",
        PureWindowsPath("C:/Users/me/m.zarr"),
        "file:///C:/Users/me/m.zarr",
        "C://Users/me/m.zarr/",
    ],
)
def test_windows_paths(monkeypatch, path):
    monkeypatch.setattr(location, "os", SimpleNamespace(path=ntpath, fspath=os.fspath))
    model = Location.of(path)
    assert model.local and model.name == "m.zarr"
    assert PureWindowsPath((model.parent / ".m.zarr.draft").url) == PureWindowsPath(r"C:\Users\me\.m.zarr.draft")
    for folder, root in ((model.parent.parent, "C:/"), (Location.of(r"\\server\share\a"), "//server/share/")):
        assert (folder.parent / "b").local
        assert PureWindowsPath((folder.parent.parent / "b").url) == PureWindowsPath(root, "b")
