"""Ingested blocks as training and test rows, coded by what the training rows alone hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Deferred, Rows
from krr_dask._jobs.ingest import Ingested
from krr_dask._jobs.schema import DataKeys
from krr_dask._jobs.split import Split, make_split
from krr_dask._runtime.context import Context
from krr_dask._tables.cells import note
from krr_dask._tables.coding import Coding
from krr_dask._tables.packing import unpack_table
from krr_dask._training.problem import Data
from krr_dask._types import Array, State


@dataclass(frozen=True)
class _Side:
    """The training or the test rows of ingested blocks."""

    split: Split
    test: bool
    coding: Coding
    #: From the blocks' codes to the coding's, for each text column and for class labels.
    recode: list[Array]
    reclass: Array | None

    def read(self, file: Location, first: int, start: int, ids: bool = False) -> tuple[Block, Any]:
        stored = file.read_arrays(["numbers", "codes", "y", "w", "key", *["ids"] * ids])
        own = self.split.is_test(first, stored["key"]) == self.test
        table = unpack_table(stored.pop("ids")).filter(own) if ids else None
        part = stored if own.all() else {name: values[own] for name, values in stored.items()}
        X = self.coding.encode(
            part["numbers"], [recode[code] for recode, code in zip(self.recode, part["codes"].T, strict=True)]
        )
        y = part["y"] if self.reclass is None else self.reclass[part["y"].astype(np.intp)].astype(float)
        return Block(start, X, y, part["w"], key=part["key"][:, 0] if part["key"].shape[1] else None), table


@dataclass(frozen=True)
class _Part(Deferred):
    side: _Side
    file: Location
    first: int
    start: int

    def load(self) -> Block:
        return self.side.read(self.file, self.first, self.start)[0]


@dataclass(frozen=True)
class Dataset:
    train: Data
    test: Rows | None
    coding: Coding
    targets: list[str]
    counts: dict[str, int]

    def test_blocks(self, skip: int) -> Iterator[tuple[Block, Any]]:
        """The test rows from ``skip`` on, with their identifiers."""
        assert self.test is not None
        for part, stop in zip(self.test.parts, self.test.offsets[1:], strict=True):
            if stop > skip:
                block, ids = part.side.read(part.file, part.first, part.start, ids=True)
                yield block.take(slice(max(skip - part.start, 0), None)), ids[max(skip - part.start, 0) :]


def _tally(context: Context, data: Ingested, split: Split, with_means: bool, classifies: bool) -> State:
    """One pass: each block's training rows, the levels on each side, and the training means."""
    texts = [column.name for column in data.layout.columns if column.kind == "text"]
    texts += [data.layout.targets[0].name] * classifies
    firsts, most = np.cumsum([0, *data.sizes]), max((len(data.levels[name]) for name in texts), default=0)
    state = context.load(f"{data.folder.name}-tally-{split.kind}-{split.seed}-{split.threshold}") or {
        "sizes": np.zeros(0, np.int64),
        "levels": np.zeros((2, len(texts), most), np.int64),
        "sums": 0.0,
        "present": 0,
    }
    for number in range(len(state["sizes"]), len(data.sizes)):
        part = data.file(number).read_arrays(["key", "codes", *["y"] * classifies, *["numbers"] * with_means])
        test = split.is_test(int(firsts[number]), part["key"])
        codes = np.hstack([part["codes"], part["y"].astype(np.int32)]) if classifies else part["codes"]
        seen = [[np.bincount(code[test == side], minlength=most) for code in codes.T] for side in (False, True)]
        state = state | {
            "sizes": np.append(state["sizes"], np.sum(~test)),
            "levels": state["levels"] + np.reshape(seen, state["levels"].shape),
        }
        if with_means:
            numbers = part["numbers"][~test]
            if sparse.issparse(numbers):
                absent = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=numbers.shape[1])
                sums = np.bincount(numbers.indices, np.nan_to_num(numbers.data), numbers.shape[1])
            else:
                absent, sums = np.isnan(numbers).sum(axis=0), np.nansum(numbers, axis=0)
            state |= {"sums": state["sums"] + sums, "present": state["present"] + numbers.shape[0] - absent}
        context.record(f"{data.folder.name}-tally-{split.kind}-{split.seed}-{split.threshold}", state)
    return state


def _typed_labels(labels: list[str]) -> Array:
    """Labels that are all numbers, or all true and false, get that type back."""
    if set(labels) <= {"true", "false"}:
        return np.array(labels) == "true"
    for kind in (int, float):
        try:
            if all(str(kind(label)) == label or kind is float and label == f"{float(label):g}" for label in labels):
                return np.array([kind(label) for label in labels])
        except ValueError:
            continue
    return np.array(labels)


def _recode(appearing: list[str], kept: list[str]) -> Array:
    positions = {level: position for position, level in enumerate(kept)}
    return np.array([positions.get(level, -1) for level in appearing], np.intp)


def _rows(data: Ingested, side: _Side, sizes: Array) -> Rows | None:
    firsts, starts = np.cumsum([0, *data.sizes]).tolist(), np.cumsum([0, *sizes]).tolist()
    parts = [
        _Part(side, data.file(number), firsts[number], starts[number]) for number in np.flatnonzero(sizes).tolist()
    ]
    if not parts:
        return None
    block = parts[0].load()
    width = block.X.nnz / len(block) if sparse.issparse(block.X) else None
    return Rows(parts, np.unique(starts), block.X.shape[1], block.y.shape[1], width)


def make_dataset(context: Context, keys: DataKeys, seed: int, train: Ingested, test: Ingested | None) -> Dataset:
    layout, classifies = train.layout, train.layout.targets[0].kind == "text"
    with context.progress.stage("ingest"):
        split = make_split(train, keys.split_by[0], keys.test_fraction, seed)
        tally = _tally(context, train, split, keys.missing == "mean", classifies)
        tested, test_split, test_levels = train, split, tally["levels"][1]
        if test is not None:
            tested, test_split = test, Split("random", int(test.sizes.sum()), seed, -1)
            test_levels = _tally(context, test, test_split, False, classifies)["levels"][1]
    names = [column.name for column in layout.columns + layout.targets if column.kind == "text"]
    kept = {
        name: sorted(np.array(train.levels[name], object)[seen[: len(train.levels[name])] > 0])
        for name, seen in zip(names, tally["levels"][0], strict=True)
    }
    classes = None
    if classifies:
        classes = _typed_labels(kept[names[-1]])
        kept[names[-1]], classes = [kept[names[-1]][i] for i in np.argsort(classes)], np.sort(classes)
    columns = [replace(column, levels=kept.get(column.name, [])) for column in layout.columns]
    means = (tally["sums"] / np.maximum(tally["present"], 1)).tolist() if keys.missing == "mean" else []
    coding = Coding(columns, keys.missing, means, list(keys.na_values), train.conventions)

    def side(data: Ingested, split: Split, is_test: bool) -> _Side:
        recode = [_recode(data.levels[name], kept[name]) for name in names]
        return _Side(split, is_test, coding, recode[: len(coding.texts)], recode[-1] if classifies else None)

    counts = {name: sum(data.counts[name] for data in (train, test) if data) for name in ("dropped", "filled")}
    first = "".join(
        f" The first gap is at {data.counts['first']}." for data in (train, test) if data and "first" in data.counts
    )
    for message in layout.notes:
        note(message)
    if counts["dropped"]:
        note(f"Dropped {counts['dropped']:,} rows with missing values.{first}")
    if counts["filled"]:
        note(
            f"Filled in {counts['filled']:,} rows: a missing number with the training mean, a missing text as a "
            f"level of its own.{first}"
        )
    for name, seen in zip(names, test_levels, strict=True):
        if unseen := int(seen[: len(tested.levels[name])][_recode(tested.levels[name], kept[name]) < 0].sum()):
            treatment = "as wrongly classified" if classifies and name == names[-1] else "as none of the known levels"
            note(
                f"{unseen:,} test rows have a level not seen in training in column {name.strip()!r}. They "
                f"count {treatment}."
            )
    train_rows = _rows(train, side(train, split, False), tally["sizes"])
    assert train_rows is not None
    test_rows = _rows(tested, side(tested, test_split, True), test.sizes if test else train.sizes - tally["sizes"])
    targets = [
        t.name.strip() if t.width == 1 else f"{t.name.strip()}{i}" for t in layout.targets for i in range(t.width)
    ]
    return Dataset(Data(train_rows, classes, coding.one_hot()), test_rows, coding, targets, counts)
