"""Dates, numbers and the columns of frames are read as the values that they stand for, or the doubt is told."""

import datetime
import subprocess
import sys
import uuid
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from krr_dask._data.location import Location
from krr_dask._tables import dates, frames
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Coding, Column
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch
from krr_dask._tables.packing import copied_columns
from krr_dask._tables.table import Table
from krr_dask.errors import DataWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::krr_dask.errors.DataWarning")


def days(*date):
    return (datetime.datetime(*date) - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1)


def text(*cells, file="a.csv"):
    return Batch({"a": pa.array(cells)}, len(cells), 2, f"{file}, line", ",")


def read(batch, reader=None):
    reader = reader or CellReader(Dialect())
    return reader.numbers(batch, {"a": reader.kind(batch, "a")})[0][:, 0].tolist()


@pytest.mark.parametrize(
    "values",
    [
        {"12%": 0.12, "0.5 %": 0.005, "-200%": -2, "7": 7},
        {"$1,234.50": 1234.5, "(5)": -5, "\u22123": -3},
        {"1850-01": days(1850, 1, 1), "1899-12": days(1899, 12, 1), "2100-02": days(2100, 2, 1)},
        {"2018/Jan/6": days(2018, 1, 6), "2018/Dec/16": days(2018, 12, 16)},
        {"2018-January-06": days(2018, 1, 6)},
        {"6/Jan/2018": days(2018, 1, 6)},
        {"23:30": 23.5, "24:00": 24},
        {"2020-12-31 24:00": days(2021, 1, 1), "2020-12-31 23:24:00": days(2020, 12, 31, 23, 24)},
        {"2020-12-31T24:00:00+01:00": days(2020, 12, 31, 23)},
        {"31/12/2020 24:00": days(2021, 1, 1)},
        {"9.30.00": 9.5, "13.45.00": 13.75},
    ],
    ids=lambda values: next(iter(values)),
)
def test_the_value_of_a_text(values):
    assert read(text(*values)) == pytest.approx(list(values.values()), rel=1e-14)


@pytest.mark.parametrize("cell", ["today", "now", "2020-01-01 24:30"])
def test_what_is_not_a_date_is_an_error(cell):
    with pytest.raises(InputError, match=f"line 4 has '{cell}'"):
        read(text("2020-01-01", "2020-01-02", cell))


@pytest.mark.parametrize("versions", [["1.0.0", "1.2.4"], ["1.0.10", "1.20.11", "1.21.12"]])
def test_versions_are_text(versions):
    assert CellReader(Dialect()).kind(text(*versions), "a") == "text"


def test_years_of_two_digits_are_warned_of_once():
    reader = CellReader(Dialect())
    with pytest.warns(DataWarning, match="'25/03/55', have years of two digits, which are read as 1969 to 2068"):
        assert read(text("25/03/55", "25/03/69"), reader) == [days(2055, 3, 25), days(1969, 3, 25)]
    read(text("26/03/55", file="b.csv"), reader)


def test_later_files_keep_a_format_without_guessing(monkeypatch):
    reader = CellReader(Dialect())
    read(text("01/13/2020"), reader)
    monkeypatch.setattr(dates, "best_formats", None)
    for file, cell, value in (("b", "01/01/2020", days(2020, 1, 1)), ("c", "01/02/2020", days(2020, 1, 2))):
        assert reader.numbers(text(cell, file=file), {"a": "date"})[0].item() == value


NAIVE = pd.Series(pd.date_range("2020-01-01 12:00", periods=3))
ZONED = NAIVE.dt.tz_localize("Europe/Paris")


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("fitted", "later"), [(ZONED, NAIVE), (NAIVE, ZONED)])
def test_times_with_and_without_a_zone_are_warned_of(fitted, later, as_text):
    fitted, later = (pd.DataFrame({"t": times.astype(str) if as_text else times}) for times in (fitted, later))
    stored = frames.frame_coding(fitted, []).to_json()
    frames.coded_input(stored, fitted)
    with pytest.warns(DataWarning, match="'t' has times with a time zone and times without"):
        frames.coded_input(stored, later)


def test_one_column_of_times_with_and_without_a_zone():
    with pytest.warns(DataWarning, match="taken as UTC"):
        assert read(text("2020-01-01 01:00+01:00", "2020-01-02")) == [days(2020, 1, 1), days(2020, 1, 2)]


MONTHS = pd.DataFrame({"a": pd.PeriodIndex(["2020-01", "2020-02", None], freq="M")})


def test_periods_are_the_dates_on_which_they_start(tmp_path):
    starts = [days(2020, 1, 1), days(2020, 2, 1)]
    assert frames.coded_frame(MONTHS, frames.frame_coding(MONTHS, []), np.inf, True)[:2, 0].tolist() == starts
    MONTHS.to_parquet(tmp_path / "a.parquet")
    ((batch, _),) = Table(Location.of(tmp_path / "a.parquet"), [], Dialect()).batches(["a"])
    np.testing.assert_array_equal(read(batch), [*starts, np.nan])
    assert copied_columns(batch, ["a"])["a"].to_pylist() == ["2020-01", "2020-02", None]


def test_a_process_that_has_written_no_period_reads_one(tmp_path):
    MONTHS.to_parquet(tmp_path / "a.parquet")
    check = (
        "import sys, pyarrow.parquet as q, krr_dask._tables.arrow_values as v; t = q.ParquetFile(sys.argv[1]).read()"
    )
    subprocess.run(
        [sys.executable, "-c", f"{check}; assert v.is_period(t[0].chunk(0))", tmp_path / "a.parquet"], check=True
    )


def test_a_model_that_took_periods_for_numbers_still_gets_their_ordinals():
    assert frames.coded_frame(MONTHS[:2], Coding([Column("a", "number")]), np.inf).tolist() == [[600], [601]]


@pytest.mark.parametrize(
    ("cells", "features"),
    [
        (pd.cut([1, 7], [0, 5, 10]), {"a=(0, 5]": [1, 0], "a=(5, 10]": [0, 1]}),
        (pd.interval_range(0, 2), {"a=(0, 1]": [1, 0], "a=(1, 2]": [0, 1]}),
        ([uuid.UUID(int=2**127 + 10), uuid.UUID(int=2**127 + 11)], {"80a": [1, 0], "80b": [0, 1]}),
        ([b"ab", b"\xff"], {"a=ab": [1, 0], "a=ff": [0, 1]}),
        (np.array([1.5, 2], ">f8"), {"a": [1.5, 2]}),
        (np.array([1, 2], ">i4"), {"a": [1, 2]}),
        ([2**70, 1], {"a": [2.0**70, 1]}),
    ],
    ids=["cut", "intervals", "uuid", "bytes", "big-endian-floats", "big-endian-integers", "long-integers"],
)
def test_the_features_of_a_frames_column(cells, features):
    frame = pd.DataFrame({"a": cells})
    coding = frames.frame_coding(frame, [])
    assert frames.coded_frame(frame, coding, np.inf).T.tolist() == list(features.values())
    if not isinstance(cells[0], uuid.UUID):  # which has dashes if Arrow is too old to know the type
        assert coding.feature_names() == list(features)


@pytest.mark.parametrize("later", ["word", 3.5, pd.Timestamp("2020-01-01")])
@pytest.mark.parametrize("gap", [np.nan, pd.NaT])
def test_a_column_that_was_empty_may_hold_anything(gap, later):
    fitted = pd.DataFrame({"x": [1.0, 2.0], "note": gap})
    stored = frames.frame_coding(fitted, []).to_json()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        expected = frames.coded_input(stored, fitted)[0]
        np.testing.assert_array_equal(frames.coded_input(stored, fitted.assign(note=later))[0], expected)
    assert sum("'note' was empty in training" in str(warning.message) for warning in told) == 1
