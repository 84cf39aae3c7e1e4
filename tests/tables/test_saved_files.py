"""A file as people save it gives the clean file's result, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

from krr_dask import KernelRidge, load_model
from krr_dask._tables import delimited
from tests.conftest import Workspace, houses
from tests.reference import smooth_data


def csv(frame=None, **options):
    return (houses() if frame is None else frame).to_csv(**{"index": False} | options)


def formatted(name, form):
    return csv(houses().assign(**{name: houses()[name].map(form)}))


VARIANTS = {
    "semicolons-and-decimal-commas": lambda: csv(sep=";", decimal=","),
    "quoted-decimal-commas": lambda: csv(decimal=","),
    "tabs": lambda: csv(sep="\t"),
    "bom-and-crlf": lambda: "\ufeff" + csv(lineterminator="\r\n"),
    "old-mac": lambda: csv(lineterminator="\r"),
    "title": lambda: "price,,,,,\nExported on 3 May, by region\n\n" + csv(),
    "sep-line": lambda: "sep=;\n" + csv(sep=";"),
    "empty-rows": lambda: csv().replace("\n", "\n\n,,,,,\n", 5) + ",,,,,\n  \n",
    "empty-columns": lambda: csv().replace("\n", ",,\n"),
    "trailing-separator": lambda: csv().replace("\n", ",\n").replace("price,", "price"),
    "named-empty-column": lambda: csv(houses().assign(notes=None)),
    "index": lambda: csv(index=True),
    "names": lambda: csv(houses().rename(columns=lambda name: f" {name.title()} ")),
    "spaces": lambda: csv(quoting=1).replace('","', '", "'),
    "r-row-names": lambda: csv(index=True, index_label=False),
    "yes-no": lambda: formatted("garden", {True: "Yes", False: "no"}),
    "day-first": lambda: csv(date_format="%d/%m/%Y"),
    "month-first": lambda: csv(date_format="%m/%d/%y %I:%M %p"),
    "month-names": lambda: csv(date_format="%d-%b-%Y"),
    "currency": lambda: formatted("price", "${:,.2f}".format),
    "identifier": lambda: csv(houses().assign(listing=[f'say "{i}",\nthen' for i in range(300)])),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("clean"))
    space.run()
    return space.predictions


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_files_predictions(space, clean, variant, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4000)
    (space.folder / "houses.csv").write_bytes(VARIANTS[variant]().encode())
    space.run()
    pd.testing.assert_frame_equal(space.predictions, clean, rtol=1e-9)


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        (lambda: csv(houses().replace({"north": "Nørre"})).encode("cp1252"), "not utf-8 text", {"encoding": "cp1252"}),
        (lambda: csv().encode("utf-16"), "data.encoding", {"encoding": "utf-16"}),
        (
            lambda: formatted("sold", lambda day: f"{day.day % 12 + 1}/{day.month}/2020").encode(),
            "day first or month",
            {"date_format": "%d/%m/%Y"},
        ),
        (lambda: b'x,price\n1,"1,200"\n2,"1,300"\n3,"2,400"\n', "decimal one or group thousands", {"decimal": "."}),
        (lambda: (csv() + "1,2\n").encode(), "line 302 has 2 cells", None),
        (lambda: csv().replace("rooms", "area").encode(), "2 columns named 'area'", None),
        (lambda: b"", "is empty", None),
        (lambda: (",".join(f"c{i}" for i in range(20_001)) + ",price\n").encode(), "past the limit of 20,000", None),
        (
            lambda: csv(houses(4000).assign(street=[f"s{i % 1500}" for i in range(4000)])).encode(),
            "more than 1,000 levels",
            None,
        ),
    ],
)
def test_what_cannot_be_told_is_asked(space, content, message, fix, monkeypatch):
    monkeypatch.setattr("krr_dask._ingest.parsing.MOST_DISTINCT", 1000)
    (space.folder / "houses.csv").write_bytes(content())
    assert message in space.run(status=2)
    if fix:
        space.run(data=fix)


def test_spellings_of_missing_values_are_dropped_or_filled_and_counted(space):
    frame = houses().astype({"area": object})
    frame.loc[:5, "area"] = ["NA", "n/a", "-", "#N/A", "-999.0", "unknown"]
    frame.loc[6, "price"] = None
    (space.folder / "houses.csv").write_text(csv(frame))
    data = {"na_values": [-999, "Unknown"], "test_fraction": None}
    assert "Dropped 7 rows" in space.run(data=data | {"missing": "drop"})
    assert "Filled in 6 rows" in space.run("--force", data=data | {"missing": "mean"})
    assert (space.metrics["n_train"], space.metrics["dropped_rows"]) == (299, 1)
    assert load_model(space.out / "model.zarr").X_fit_[:6, 0] == pytest.approx([houses()["area"][7:].mean()] * 6)


def test_a_decimal_or_a_first_value_deep_in_a_column(space, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 200)
    lines = [f"{i % 7};{'' if i < 250 else i};{i % 5}" for i in range(300)] + ["2,7;300;1"]
    (space.folder / "houses.csv").write_text("a;late;price\n" + "\n".join(lines))
    space.run(data={"missing": "drop", "test_fraction": None})
    X = load_model(space.out / "model.zarr").X_fit_
    assert (X.shape, X[-1].tolist()) == ((51, 2), [2.7, 300])


def test_many_levels_go_sparse_and_numbers_can_be_categorical(space):
    frame = houses(1500).assign(postcode=np.arange(1500) % 300)
    frame.assign(price=frame["price"] + 1000 * (frame["postcode"] % 2)).to_csv(
        space.folder / "houses.csv.gz", index=False
    )
    space.run(data={"train": "houses.csv.gz", "categorical": "post*", "exclude": ["sold"]})
    assert space.metrics["test"]["r2"] > 0.95
    model, found = load_model(space.out / "model.zarr"), space.predictions
    np.testing.assert_allclose(model.predict(frame.astype({"postcode": float}).iloc[found["row"]]), found["prediction"])


def write_zarr(folder, X, y):
    group = zarr.open_group(folder / "d.zarr", mode="w")
    group.create_array("X", data=X, chunks=(700, 3))
    group.create_array("y", data=y, chunks=(450,))
    return {"train": "d.zarr", "target": "y"}


def write_lists(folder, X, y):
    pd.DataFrame({"first": X[:, 0], "rest": list(X[:, 1:]), "y": y}).to_parquet(
        folder / "d.parquet", row_group_size=900
    )
    return {"train": "d.parquet", "target": "y"}


def with_npy_target(name, save):
    def write(folder, X, y):
        save(folder / name, X)
        np.save(folder / "y.npy", y)
        return {"train": name, "target": {"path": "y.npy"}}

    return write


WRITERS = {
    "zarr": write_zarr,
    "lists": write_lists,
    "npy": with_npy_target("X.npy", np.save),
    "npy-by-column": with_npy_target("X.npy", lambda path, X: np.save(path, np.asfortranarray(X))),
    "csr": with_npy_target("X.npz", lambda path, X: sparse.save_npz(path, sparse.csr_matrix(X))),
    "csc": with_npy_target("X.npz", lambda path, X: sparse.save_npz(path, sparse.csc_array(X))),
}


@pytest.mark.parametrize("form", WRITERS)
def test_array_formats_stream_to_the_estimators_answer(space, form):
    X, y = smooth_data(70_000)
    data = WRITERS[form](space.folder, X, y) | {"test_fraction": None}
    space.run(data=data, model={"kernel": "linear", "gamma": None})
    space.command("predict", space.out / "model.zarr", space.folder / data["train"], "-o", space.folder / "p.parquet")
    expected = KernelRidge(0.01, fit_intercept=True).fit(X, y).predict(X)
    np.testing.assert_allclose(pd.read_parquet(space.folder / "p.parquet")["prediction"], expected, atol=1e-10)


def test_a_few_damaged_lines_count_as_missing_when_missing_values_are_allowed(space):
    lines = csv().splitlines()
    lines[10], lines[20] = lines[10].partition(",")[2], "5.NaN," + lines[20].partition(",")[2]
    (space.folder / "houses.csv").write_text("\n".join(lines))
    output = space.run(data={"missing": "drop"})
    assert all(text in output for text in ("line 11 has 5 cells", "line 21 has '5.NaN'", "Dropped 2 rows"))
    space.command("predict", space.out / "model.zarr", space.folder / "houses.csv", "-o", space.folder / "p.parquet")
    assert np.flatnonzero(pd.read_parquet(space.folder / "p.parquet")["prediction"].isna()).tolist() == [9, 19]
    (space.folder / "houses.csv").write_text("\n".join(lines + lines[10:11] * 5))
    assert "6 such rows" in space.run("--force", data={"missing": "drop"}, status=2)


def test_an_unclosed_quote_does_not_swallow_rows(space):
    (space.folder / "houses.csv").write_text(
        "price,area,note\n" + "1,2,small\n" * 30 + '1,2,"big\n' + "1,2,small\n" * 30
    )
    assert "line 32 opens a quote" in space.run(status=2)


def test_each_file_of_a_folder_has_its_own_conventions(space, clean):
    (space.folder / "many").mkdir()
    (space.folder / "many/a.csv").write_text(csv(houses()[:150]))
    (space.folder / "many/b.csv").write_text(csv(houses()[150:], sep=";", decimal=",", date_format="%d.%m.%Y"))
    space.run(data={"train": "many"})
    pd.testing.assert_frame_equal(space.predictions, clean, rtol=1e-9)


def test_partition_folders_are_columns_and_typed_text_is_literal(space):
    frame = (
        houses()
        .replace({"north": "Zürich", "south": "NA"})
        .assign(uuid=[bytes([255, i % 256, i // 256]) for i in range(300)])
    )
    frame.to_parquet(space.folder / "parts", partition_cols=["district"])
    space.run(data={"train": "parts/*"})
    model = load_model(space.out / "model.zarr")
    assert "district (3 levels)" in space.command("inspect", space.out / "model.zarr")
    assert model.score(frame, frame["price"]) > 0.99
    with pytest.raises(ValueError, match="which held a date"):
        model.predict(frame.assign(sold=43831))


def test_a_gap_in_a_file_of_one_column_keeps_its_row(space):
    space.run(data={"features": "area", "missing": "mean"})
    (space.folder / "new.csv").write_text('area\n100.5\n""\n200.5\n\n')
    assert "Wrote 3" in space.command(
        "predict", space.out / "model.zarr", space.folder / "new.csv", "-o", space.folder / "p.csv"
    )


def test_a_named_pandas_index_in_parquet_is_pointed_out(space):
    houses().rename_axis("listing").sample(frac=1, random_state=0).to_parquet(space.folder / "indexed.parquet")
    space.run(data={"train": "indexed.parquet"})
    assert any("'listing' is a saved index" in note for note in space.metrics["notes"])
    space.run("--force", data={"train": "indexed.parquet", "id": "listing"})
    assert not any("saved index" in note for note in space.metrics["notes"])
