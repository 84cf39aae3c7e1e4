"""Lines that are not rows, rows that are not headers, and files that are not tables."""

import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io

from krr_dask._data.location import Location
from krr_dask._jobs.config.job import load_jobs
from krr_dask._tables import delimited
from krr_dask._tables.table import Dialect, Table
from krr_dask.errors import DataWarning, InputError
from tests.conftest import houses


def init(space, name, *flags, target="price", status=0):
    job = space.folder / "new.yaml"
    return space.command("init", space.folder / name, "--target", target, "-o", job, *flags, status=status)


@pytest.mark.parametrize("row", [0, 1, 30])
@pytest.mark.parametrize("text", [False, True])
def test_a_value_is_not_taken_for_the_header(space, row, text):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)).round(3)).astype(object)
    frame.iloc[row, 3] = 3
    frame[0] = ["a", "b"] * 30 if text else frame[0]
    frame.to_csv(space.folder / "bare.csv", header=False, index=False)
    assert "has no header: line 1" in init(space, "bare.csv", target="3", status=2)


@pytest.mark.parametrize(
    "header", ["0,1,2", "2019,2020,2021", "a,2,b", "7157,1956,672", "rate,100,\ngain,3,\nx,2,y", "Table,1,\nx,y,2"]
)
def test_numbers_may_be_names(tmp_path, header):
    names = header.split("\n")[-1].split(",")
    (tmp_path / "a.csv").write_text(header + "\n" + "1,5,2\n4,2,9\n2,0,7\n")
    assert Table(Location.of(tmp_path / "a.csv"), names[-1:], Dialect()).header.names == names


def with_foot(*lines):
    frame = houses(30)[["district", "sold", "area", "rooms", "price"]]
    sums = ",".join(f"{frame[name].sum():.2f}" for name in ("area", "rooms", "price"))
    return frame.to_csv(index=False) + "".join(line.format(sums) + "\n" for line in lines)


@pytest.mark.parametrize("block", [300, 1 << 20])
@pytest.mark.parametrize(
    "lines", [["Total,,{}"], [",,{}"], ["Yhteensä,,{}", ",,,,"], ["Grand total:,,{}", "Average,,110.5,3.5,2500"]]
)
def test_totals_are_left_out_with_a_warning(space, lines, block, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block)
    (space.folder / "houses.csv").write_text(with_foot(*lines))
    space.run(data={"missing": "mean", "test_fraction": None, "exclude": "district"})
    assert space.metrics["n_train"] == 30
    assert any("line 32, which sums up" in note for note in space.metrics["notes"])


def test_an_unlabelled_sum_under_the_target_alone_is_left_out(space):
    table = houses(30)
    (space.folder / "houses.csv").write_text(table.to_csv(index=False) + f",,,,,{table.price.sum():.1f}\n")
    space.run(data={"missing": "mean", "test_fraction": None})
    assert space.metrics["n_train"] == 30


@pytest.mark.parametrize("lines", [["Total,2020-01-01,50,2,900"], ["north,,900,40,90000"]])
def test_a_last_row_that_only_resembles_a_total_is_kept(space, lines):
    (space.folder / "houses.csv").write_text(with_foot(*lines))
    space.run(data={"missing": "mean", "test_fraction": None})
    assert space.metrics["n_train"] == 31


def test_no_row_of_sparse_counts_passes_for_a_total(tmp_path):
    for seed in range(20):
        counts = np.random.default_rng(seed).poisson(0.1, (20, 1000))
        pd.DataFrame(counts).add_prefix("word").to_csv(tmp_path / "a.csv", index=False)
        ((batch, _),) = Table(Location.of(tmp_path / "a.csv"), [], Dialect()).batches(["word0"])
        assert batch.columns["word0"].to_pylist() == list(map(str, counts[:, 0]))


def test_a_row_that_is_empty_only_in_the_columns_in_use_is_counted(space):
    frame = houses()
    frame.loc[5, ["area", "price"]] = None
    (space.folder / "parts").mkdir()
    for name, part in (("a", frame[:100]), ("b", frame[100:])):
        part.to_csv(space.folder / f"parts/{name}.csv", index=False)
    assert "Dropped 1 rows" in space.run(data={"train": "parts", "features": "area", "missing": "drop"})
    space.command("predict", space.out / "model.zarr", space.folder / "parts", "-o", space.folder / "p.parquet")
    assert pd.read_parquet(space.folder / "p.parquet")["prediction"].isna().tolist() == frame["area"].isna().tolist()


@pytest.mark.parametrize("spelling", ["North", "north.", "ｎｏｒｔｈ"])
def test_levels_that_are_nearly_alike_are_pointed_out(space, spelling):
    (space.folder / "houses.csv").write_bytes(houses().to_csv(index=False).replace("north", spelling, 1).encode())
    assert "differ only in letter case or the like" in space.run()


def archive(path):
    with tarfile.open(path, "w:gz") as file:
        file.add(path.parent / "houses.csv")


FOREIGN = {
    "a.mat": ("MATLAB", lambda path: scipy.io.savemat(path, {"X": np.eye(3)})),
    "a.orc": ("ORC", lambda path: houses().to_orc(path)),
    "a.tar.gz": ("an archive", archive),
    "a.arff": ("ARFF", lambda path: path.write_text("@relation a\n@data\n1,2\n")),
    "a.ndjson.gz": ("JSON lines", lambda path: houses()[["area"]].to_json(path, orient="records", lines=True)),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_format_that_is_not_read_is_named(space, name):
    kind, save = FOREIGN[name]
    save(space.folder / name)
    message = init(space, name, status=2)
    assert kind in message
    assert "CSV or Parquet" in message


def test_text_under_another_suffix_and_zip_archives(space):
    (space.folder / "a.mat").write_text(houses().to_csv(index=False))
    init(space, "a.mat")
    for names in (["a.csv", "README"], ["a.csv", "b.csv"]):
        with zipfile.ZipFile(space.folder / f"{names[1]}.zip", "w") as file:
            for name in names:
                file.write(space.folder / "houses.csv", name)
    assert Table(Location.of(space.folder / "README.zip"), [], Dialect()).header.has("price")
    with pytest.raises(InputError, match="several files"):
        Table(Location.of(space.folder / "b.csv.zip"), [], Dialect())


def test_init_excludes_crowded_texts_and_ids_and_says_so(space, monkeypatch):
    monkeypatch.setattr("krr_dask._ingest.parsing.MOST_DISTINCT", 1000)
    shuffled = np.random.default_rng(0).permutation(4000)
    frame = houses(4000).assign(street=[f"s{i % 1500}" for i in range(4000)], house_id=shuffled, ref=shuffled + 9)
    frame.to_csv(space.folder / "a.csv", index=False)
    output = init(space, "a.csv")
    assert all(text in output for text in ('Excluded "street": text with over', 'Excluded "house_id"', 'Kept "ref"'))
    assert load_jobs(space.folder / "new.yaml")[0].keys.data.exclude == ["street", "house_id"]
    output = space.run(data={"train": "a.csv", "exclude": "street"}, model={"kernel": "linear", "gamma": None})
    assert "'ref' has another whole number in each row" in output


@pytest.mark.parametrize(
    ("content", "flags", "advice"),
    [
        ("x,price\nø,1\n".encode("cp1252"), [], "--encoding"),
        ("x,price\n1,1\n".encode("utf-16-le"), [], "--encoding"),
        (b"x,price\n1,1\n", ["--encoding", "nonesuch"], "--encoding"),
        (b'x,price\n1,"1,200"\n2,"1,300"\n', [], "--decimal"),
        (b"x,price\n1/2/2020,1\n3/4/2020,2\n", [], "--date-format"),
        (b"x,price\n" + b"1,1\n" * 9 + b"few,1\n" * 4, [], "--na-value"),
        (b"x,price\n1,1\n", ["--exclude", "x"], "--exclude"),
    ],
)
def test_init_names_its_flags_and_no_job_keys(space, content, flags, advice):
    (space.folder / "a.csv").write_bytes(content)
    message = init(space, "a.csv", *flags, status=2)
    assert advice in message
    assert "data." not in message


@pytest.mark.parametrize("count", ["3", "3 10 10 1"])
@pytest.mark.parametrize("names", ["X in m\nY in m\nPor in percent", "X\nY\nPor"])
def test_geo_eas_is_refused_by_name(tmp_path, count, names):
    (tmp_path / "a.dat").write_text(f"Wells\n{count}\n{names}\n" + "1.5 2 0.3\n4 2.5 0.1\n" * 5)
    with pytest.raises(InputError, match="Geo-EAS.*first 5 lines with one line of 3 names"):
        Table(Location.of(tmp_path / "a.dat"), ["Por"], Dialect())


def test_a_header_that_is_one_name_short(tmp_path):
    file, counts = tmp_path / "a.csv", "has 2 names, but its rows have 3 cells"
    file.write_text("x,y\n1,5,2\n2,2,9\n3,0,7\n")
    with pytest.warns(DataWarning, match=f"{counts}. The first is taken for a row's name"):
        assert Table(Location.of(file), ["y"], Dialect()).header.names == ["", "x", "y"]
    file.write_text("x,y\n1,5,2\n1,2,9\n3,0,7\n")
    with pytest.raises(InputError, match=counts):
        Table(Location.of(file), ["y"], Dialect())


@pytest.mark.parametrize(("codec", "suffix"), [("zstd", "zst"), ("lz4", "lz4")])
def test_text_in_the_codecs_of_arrow(tmp_path, codec, suffix):
    packed, file = pa.compress(houses().to_csv(index=False).encode(), codec, asbytes=True), tmp_path / f"a.csv.{suffix}"
    file.write_bytes(packed)
    table = Table(Location.of(tmp_path), ["price"], Dialect())
    ((batch, _),) = table.batches(["price"])
    assert table.row_count() == 300
    assert batch.columns["price"].cast("float64").to_pylist() == houses()["price"].tolist()
    file.write_bytes(packed[:-100])
    with pytest.raises(InputError, match="cut short"):
        Table(Location.of(file), ["price"], Dialect())
