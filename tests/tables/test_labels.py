"""A value is one level, class or group, whatever type each file or frame stores it in."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from krr_dask._data.location import Location
from krr_dask._ingest import staging
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.parsing import Counts, parse
from krr_dask._ingest.source import Source
from krr_dask._runtime.opening import open_context
from krr_dask._tables import frames
from krr_dask._tables.arrow_values import legible
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import OTHER_LEVEL, Coding, Column
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch
from krr_dask.errors import DataWarning

CODE, DAY, NOON = 36061000100, datetime.datetime(2020, 1, 2), datetime.datetime(2020, 1, 2, 12, 0, 0, 500000)
UNITS = ("ms", "us", "ns")


def first_label(values):
    batch = Batch({"a": legible(values)}, len(values), 1, "row")
    return CellReader(Dialect()).labels(batch, "a", literal=True)[0].as_py()


def typed(value, *kinds):
    return [pa.array([value]).cast(kind) for kind in kinds]


SPELLINGS = {
    "36061000100": typed(CODE, "int64", "float64", pa.decimal128(24, 2)) + [pa.array([f"{CODE}.0"])],
    "0": typed(-0.0, "float32", "float64", "int8", pa.decimal128(20, 10)),
    "7.5": typed(Decimal("7.5"), pa.decimal128(5, 2), pa.decimal128(9, 4), "float64"),
    "2020-01-02": typed(DAY, "date32", *map(pa.timestamp, UNITS)) + [pa.array(["2020-01-02 00:00:00"])],
    "2020-01-02 12:00:00.500000": typed(NOON, *map(pa.timestamp, UNITS)),
    "2020-01-02 00:00:00+00:00": typed(DAY, pa.timestamp("us", "UTC"), pa.timestamp("ns", "Asia/Tokyo")),
    "12:00:10": typed(datetime.time(12, 0, 10), pa.time32("s"), pa.time64("us"), pa.time64("ns")),
    "0 days 00:01:30": typed(datetime.timedelta(seconds=90), *map(pa.duration, UNITS)),
    "abc": [pa.array([b"abc"]), pa.array([b"abc", b"\xff"]), pa.array([b"abc", b"\xff"]).dictionary_encode()],
    "0001": [pa.array([b"\x00\x01"]), pa.array([b"\x00\x01", b"\xff\xff"], pa.binary(2))],
    "61" * 16: [pa.array([b"a" * 16], pa.uuid())],
    "2020Q1": [pa.array(pd.Series(pd.period_range("2020", periods=1, freq="Q")))],
    "1.10": [pa.array(["1.10"])],
}


@pytest.mark.parametrize("label", SPELLINGS)
def test_one_value_has_one_label(label):
    assert {first_label(values) for values in SPELLINGS[label]} == {label}


def two_parts(folder, **keys):
    for tract, code, unit in (("36061000100", "int64", "us"), ("3.60610001E10", "float64", "ns")):
        columns = {"code": typed(CODE, code)[0], "day": typed(DAY, pa.timestamp(unit))[0], "y": typed(CODE, code)[0]}
        (folder / f"tract={tract}").mkdir()
        pq.write_table(pa.table(columns), folder / f"tract={tract}/part.parquet")
    keys = DataKeys.checked({"train": "parts", "target": "y", "categorical": ["code", "day", "tract"]} | keys)
    return Source(keys, Location.of(folder), None, classifies=True)


def test_the_parts_of_a_folder_share_their_levels_classes_and_groups(tmp_path):
    source, levels = two_parts(tmp_path, split={"group": "code"}, features=["code", "day", "tract"]), {}
    layout = source.layout([])
    groups = [parse(source, batch, layout, levels, Counts())["key"].item() for batch, _ in source.batches(layout)]
    assert levels == {"code": [str(CODE)], "day": ["2020-01-02"], "tract": [str(CODE)], "y": [str(CODE)]}
    assert groups == [groups[0]] * 2


def test_parsing_that_an_earlier_release_began_goes_on_in_its_spelling(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    source = two_parts(parts)
    with open_context() as base, base.checkpointed(Location.of(tmp_path / "work")) as context:
        context.record("train", staging._StagingCheckpoint(source.layout([]), conventions={}).to_state())
        context.journal.flush()
        levels = staging.stage_in_turn(context, source, Location.of(tmp_path / "work/train"), None).levels
    assert "2020-01-02 00:00:00.000000" in levels["day"]


def level_of(cells, levels):
    """The level that a model from an earlier release, whose conventions are empty, gives the first cell."""
    coding = Coding([Column("a", "text", levels=levels, literal=True)], "mean")
    X = frames.coded_frame(pd.DataFrame({"a": cells}), coding, np.inf)
    return levels[X[0].argmax()] if X[0].any() else None


MONTH = pd.Categorical(pd.period_range("2020-01", periods=1, freq="M"))


def earlier_level_of_month():
    """Earlier releases spelt it as its ordinal where Arrow can convert it, and otherwise as pandas does."""
    try:
        pa.array(pd.Series(MONTH))
    except pa.ArrowInvalid:
        return "2020-01"
    return "600"


@pytest.mark.parametrize(
    ("cells", "level"),
    [
        ([float(CODE)], "3.60610001e+10"),
        ([CODE], "3.60610001e+10"),
        ([float(CODE)], "36061000100"),
        (np.array([DAY], "M8[ns]"), "2020-01-02 00:00:00.000000000"),
        (np.array([DAY], "M8[us]"), "2020-01-02 00:00:00.000000000"),
        (["2020-01-02"], "2020-01-02 00:00:00.000000"),
        (np.array([90], "m8[s]"), "90"),
        ([Decimal("7.50")], "7.50"),
        (MONTH, earlier_level_of_month()),
        ([b"abc", b"\xff"], "616263"),
        ([b"\x01"], "\x01"),
        ([uuid.UUID(int=7)], str(uuid.UUID(int=7))),
    ],
)
def test_the_levels_of_earlier_releases_still_match(cells, level):
    assert level_of(cells, ["ff", level, OTHER_LEVEL]) == level


def test_a_model_that_holds_both_spellings_keeps_them_apart():
    levels = ["3.60610001e+10", "36061000100"]
    assert [level_of([float(CODE)], levels), level_of([CODE], levels)] == levels


def test_a_code_is_not_taken_for_hexadecimal():
    with pytest.warns(DataWarning, match="not seen"):
        assert level_of([12], ["3132", "80"]) is None


def test_a_third_answer_in_a_column_of_yes_and_no_is_an_unseen_level():
    coding = frames.frame_coding(pd.DataFrame({"insured": ["Yes", "No", "No", "No"]}), [])
    with pytest.warns(DataWarning) as told:
        features = frames.coded_frame(pd.DataFrame({"insured": ["yes", "Unknown", "Unknown"]}), coding, np.inf)
    assert features.tolist() == [[1], [0.25], [0.25]]
    assert any("2 rows have a level not seen in training in column 'insured'" in str(w.message) for w in told)
