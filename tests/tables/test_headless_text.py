"""Text with no header, with its names in a comment, or with columns aligned by spaces."""

import io
import itertools
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from krr_dask import KernelRidge, load_model
from krr_dask._data.location import Location
from krr_dask._jobs.config.job import load_jobs
from krr_dask._tables import delimited, dividing
from krr_dask._tables.cells import CellReader
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.table import Table
from krr_dask.errors import DataWarning, InputError
from tests.conftest import Workspace, houses

VALUES = (np.random.default_rng(0).normal(size=(150, 3)) * [1, 100, 10]).round(3)
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "y"])
LINEAR = {"kernel": "linear", "gamma": None}
HOUSES = houses(80)[["price", "sold", "area", "district", "rooms"]]


def savetxt(**options):
    np.savetxt(text := io.StringIO(), VALUES, **options)
    return text.getvalue()


def opened(folder, text, wanted=(), **dialect):
    (folder / "a.txt").write_bytes(text.encode())
    return Table(Location.of(folder / "a.txt"), wanted, Dialect(**dialect))


def numbers(table, names):
    reader, kinds = CellReader(table.dialect), dict.fromkeys(names, "number")
    batches = (batch for batch, _ in table.batches(names))
    return np.vstack([np.hstack(reader.numbers(batch, kinds))[~reader.blank_rows(batch)] for batch in batches])


BARE = {
    "commas": FRAME.to_csv(header=False, index=False),
    "decimal-commas": FRAME.to_csv(header=False, index=False, sep=";", decimal=","),
    "bom-and-crlf": "\ufeff" + FRAME.to_csv(header=False, index=False, lineterminator="\r\n"),
    "savetxt": savetxt(),
    "comments": savetxt(header="Made on Monday\nby one of our models", footer="the end, at last"),
    "aligned": savetxt(fmt="%12.3f"),
    "tabs-and-spaces": savetxt(fmt="%9.3f %9.3f\t%.3f \t"),
}
NAMED = {
    "savetxt": savetxt(header="a b y", footer="all is well"),
    "commas": savetxt(header="a,b,y", delimiter=","),
    "tabs": savetxt(header="a\tb\ty", delimiter="\t"),
    "commas-above-spaces": savetxt(header="Made on Monday\na, b, y"),
    "spaces-above-commas": savetxt(header="a b y", delimiter=","),
    "no-hash": savetxt(header="a b y", comments=""),
    "gnuplot": "#a b y\n" + savetxt(),
    "to-string": "A title\n\n" + FRAME.to_string(index=False),
    "r": FRAME.to_csv(sep=" ", index_label=False, quoting=2),
}


@pytest.mark.parametrize("form", BARE)
def test_no_row_is_lost_with_the_key_or_without(tmp_path, form):
    table = opened(tmp_path, BARE[form], header=False)
    assert table.header.names == ["column_1", "column_2", "column_3"]
    np.testing.assert_array_equal(numbers(table, table.header.names), VALUES)
    for wanted in ([], ["y"], ["column_3"]):
        with pytest.raises(InputError, match="has no header.*data.header: false"):
            opened(tmp_path, BARE[form], wanted)


@pytest.mark.filterwarnings("error::krr_dask.errors.DataWarning")
@pytest.mark.parametrize("wanted", [["a"], ["y"]])
@pytest.mark.parametrize("form", NAMED)
def test_names_above_aligned_columns_or_in_a_comment(tmp_path, form, wanted):
    with pytest.warns(DataWarning, match="as R writes it") if form == "r" else nullcontext():
        table = opened(tmp_path, NAMED[form], wanted)
    np.testing.assert_array_equal(numbers(table, list(FRAME)), VALUES)


def test_a_given_space_aligns_or_else_encloses_an_empty_cell(tmp_path):
    for form in ("savetxt", "to-string"):
        table = opened(tmp_path, NAMED[form].removeprefix("A title"), ["y"], delimiter=" ")
        np.testing.assert_array_equal(numbers(table, list(FRAME)), VALUES)
    gappy = FRAME.mask(FRAME.abs() < 0.1)
    table = opened(tmp_path, gappy.to_csv(sep=" ", index=False), ["y"], delimiter=" ")
    np.testing.assert_array_equal(numbers(table, list(FRAME)), gappy)


def test_spaces_in_quotes_or_in_a_single_column_separate_nothing(tmp_path):
    ((batch, _),) = opened(tmp_path, '1.5  7\t"old town"\n2.5  8\tnorth\n', header=False).batches(["column_3"])
    assert batch.columns["column_3"].to_pylist() == ["old town", "north"]
    for text in ("sale price\n1\n2\n", "sale price\nband 1\nband 2\n"):
        assert opened(tmp_path, text).header.names == ["sale price"]
    assert opened(tmp_path, "sale price\n1 200\n2 300\n", ["sale price"]).header.names == ["sale price"]


@pytest.mark.parametrize("text", ["900,1\n1,2\n2,1\n", "0,1\n1,0\n1,1\n", "0.5,2.5\n", "p,x\ne,x\np,b\n"])
def test_a_first_line_that_could_be_a_row_is_pointed_out(tmp_path, text):
    with pytest.warns(DataWarning, match="could be a row"):
        opened(tmp_path, text)


@pytest.mark.parametrize("gap", ["n/a", "#DIV/0!", "-"])
@pytest.mark.parametrize("rest", ["", ",1"])
def test_a_gap_in_the_first_row_is_no_name_and_no_comment(tmp_path, gap, rest):
    table = opened(tmp_path, f"{gap},1{rest}\n" + f"2,3{rest}\n" * 3, header=False)
    np.testing.assert_array_equal(numbers(table, ["column_1"])[:, 0], [np.nan, 2, 2, 2])


def test_a_header_is_not_read_as_a_row(tmp_path):
    with pytest.raises(InputError, match="line 1 has words above numbers"):
        opened(tmp_path, FRAME.to_csv(index=False), header=False)


def test_aligned_text_is_divided_and_keeps_its_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(dividing, "_TEXT_BYTES", 1000)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 300)
    table = opened(tmp_path, "# note\n" + BARE["aligned"] + "1 2\n", header=False)
    groups = dividing.divided(itertools.starmap, table, ["column_2"], 8)
    parts = [table.narrowed([piece[:2] for piece in group]) for group in groups]
    batches = [batch for part in parts for batch, _ in part.batches(["column_2"])]
    assert len(parts) > 3
    cells = pa.concat_arrays([batch.columns["column_2"] for batch in batches])
    np.testing.assert_array_equal(cells[:-1].cast(pa.float64()), VALUES[:, 1])
    assert list(batches[-1].faults) == [152]


def save(space, frame, name="new.csv", header=False):
    frame.to_csv(space.folder / name, header=header, index=False, date_format="%d/%m/%Y")
    return space.folder / name


def predict(space, file, *flags, model=None, status=0):
    out = space.folder / "p.parquet"
    output = space.command("predict", model or space.out / "model.zarr", file, "-o", out, *flags, status=status)
    return output, None if status else pd.read_parquet(out)["prediction"]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("named"))
    save(space, HOUSES, "houses.csv", header=True)
    space.run(data={"exclude": "rooms"}, model=LINEAR)
    return space


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("bare"))
    save(space, HOUSES, "houses.csv")
    space.run(data={"header": False, "target": "column_1", "exclude": "column_5"}, model=LINEAR)
    return space


@pytest.fixture(scope="module")
def expected(named):
    return load_model(named.out / "model.zarr").predict(HOUSES)


@pytest.mark.parametrize(
    ("frame", "header", "flags"),
    [
        (HOUSES, False, ["--keep", "column_1"]),
        (HOUSES.iloc[:, 1:], False, []),
        (HOUSES.iloc[:, 1:4], False, ["--no-header"]),
        (HOUSES[:1].assign(extra=1), False, ["--keep", "column_6"]),
        (HOUSES, True, []),
        (HOUSES.set_axis([f"column_{at}" for at in range(1, 6)], axis=1).iloc[:, ::-1], True, []),
    ],
    ids=["same", "no-target", "features", "one-row-and-a-kept-column", "other-names", "by-name"],
)
def test_a_model_of_numbered_columns_finds_them_again(bare, expected, frame, header, flags):
    found = predict(bare, save(bare, frame, header=header), *flags)[1]
    np.testing.assert_allclose(found, expected[: len(frame)])


def test_columns_that_cannot_be_told_apart_are_refused(bare):
    assert "has 2 columns, but the model" in predict(bare, save(bare, HOUSES.iloc[:, 1:3]), status=2)[0]
    assert "Cannot tell whether" in predict(bare, save(bare, HOUSES), "--keep", "column_3", status=2)[0]
    assert "--header or" in predict(bare, save(bare, HOUSES, header=list(range(5))), status=2)[0]
    data = {"header": False, "target": "column_1", "test": save(bare, HOUSES.iloc[:, 1:]).name, "test_fraction": None}
    assert "has 4 columns, but" in bare.run(data=data, output="other", status=2)


def test_a_model_with_names_takes_numbered_columns_only_when_told(named, expected):
    file = save(named, HOUSES.iloc[:, 1:4])
    assert "--no-header" in predict(named, file, status=2)[0]
    output, found = predict(named, file, "--no-header")
    assert "in the model's order: 'sold', 'area', 'district'" in output
    np.testing.assert_allclose(found, expected)
    assert "the model has 3 features" in predict(named, save(named, HOUSES), "--no-header", status=2)[0]


def test_a_model_of_an_array_predicts_savetxt_output(space):
    model = KernelRidge().fit(VALUES, VALUES[:, 0])
    model.save(space.folder / "m.zarr")
    (space.folder / "a.txt").write_text(BARE["savetxt"])
    found = predict(space, space.folder / "a.txt", "--no-header", model=space.folder / "m.zarr")[1]
    np.testing.assert_allclose(found, model.predict(VALUES))


def test_init_writes_the_key_and_classes_are_plain_numbers(space):
    np.savetxt(space.folder / "a.csv.gz", np.column_stack([VALUES[:, 0] > 0, VALUES]), delimiter=",")
    job = space.folder / "new.yaml"
    arguments = "init", space.folder / "a.csv.gz", "--target", "column_1", "-o", job
    assert "with --no-header." in space.command(*arguments, status=2)
    space.command(*arguments, "--no-header")
    assert load_jobs(job)[0].keys.data.header is False
    data = {"train": "a.csv.gz", "target": "column_1", "header": False}
    space.run(data=data, model=LINEAR | {"task": "classification"})
    assert load_model(space.out / "model.zarr").classes_.tolist() == [0, 1]
