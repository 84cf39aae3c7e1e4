"""Ingested blocks as training and test rows, coded by what the training rows alone hold."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.rows import Block, Deferred, Rows
from krr_dask._ingest.blocks import ParsedBlock
from krr_dask._ingest.ingested import Ingested
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.split import Split, make_split
from krr_dask._ingest.tally import Tally, tally_of
from krr_dask._runtime.context import Context
from krr_dask._tables.cells import note
from krr_dask._tables.coding import OTHER_LEVEL, Coding, Column
from krr_dask._tables.deriving import report_pools, with_derived, with_levels
from krr_dask._training.problem import Data
from krr_dask._types import Array


@dataclass(frozen=True)
class _SplitSide:
    """The training or the test rows of ingested blocks."""

    split: Split
    test: bool
    coding: Coding
    #: The maps from the blocks' codes to the coding's, for each text column and for class labels.
    recode: list[Array]
    reclass: Array | None
    has_noise: bool

    def read(self, parsed: ParsedBlock, first: int, start: int, ids: bool = False) -> tuple[Block, Any]:
        """Return this side's rows of a parsed block, and their identifiers if ``ids`` is set.

        ``first`` is the block's first row in the input, and ``start`` its first row on this side.
        """
        names = ["numbers", "codes", "y", "w", "key", *(["noise"] if self.has_noise else [])]
        stored = parsed.read([*names, "ids"] if ids else names)
        on_side = self.split.is_test(first, stored["key"]) == self.test
        table = stored.pop("ids").filter(on_side) if ids else None
        part = stored if on_side.all() else {name: values[on_side] for name, values in stored.items()}
        X = self.coding.encode(
            part["numbers"], [recode[code] for recode, code in zip(self.recode, part["codes"].T, strict=True)]
        )
        y = part["y"] if self.reclass is None else self.reclass[part["y"].astype(np.intp)].astype(float)
        key = part["key"][:, 0] if part["key"].shape[1] else None
        return Block(start, X, y, part["w"], key=key, noise=part.get("noise")), table


@dataclass(frozen=True)
class SplitPart(Deferred):
    """One side's rows of one parsed block, which are read when a task needs them."""

    side: _SplitSide
    parsed: ParsedBlock
    first: int
    start: int

    def load(self) -> Block:
        return self.side.read(self.parsed, self.first, self.start)[0]

    def with_ids(self) -> tuple[Block, Any]:
        return self.side.read(self.parsed, self.first, self.start, ids=True)


@dataclass(frozen=True)
class Dataset:
    """A job's training and test rows, with the coding that made their features."""

    train: Data
    test: Rows | None
    coding: Coding
    targets: list[str]
    counts: dict[str, int]
    #: Whether the blocks' keys are groups.
    grouped: bool = False


def _typed_labels(labels: list[str]) -> Array:
    """Return the labels as numbers or as booleans if all of them are, and otherwise as text."""
    if set(labels) <= {"true", "false"}:
        return np.array(labels) == "true"
    if all(re.fullmatch(r"-?\d\.\d{18}e[-+]\d+", label) for label in labels):  # as numpy.savetxt writes any number
        labels = [repr(float(label)).removesuffix(".0") for label in labels]
    for kind in (int, float):
        try:
            if all(str(kind(label)) == label or kind is float and label == f"{float(label):g}" for label in labels):
                return np.array([kind(label) for label in labels])
        except ValueError:
            continue
    return np.array(labels)


def _recode(appearing: list[str], kept: list[str]) -> Array:
    """Return the position of each appearing level among the kept ones; or else that of their pool, or -1."""
    positions = {level: position for position, level in enumerate(kept)}
    return np.array([positions.get(level, positions.get(OTHER_LEVEL, -1)) for level in appearing], np.intp)


def _rows(data: Ingested, side: _SplitSide, sizes: Array) -> Rows | None:
    """Return one side's rows, or None if it has none. ``sizes`` are its numbers of rows in each block."""
    firsts = np.cumsum([0, *data.sizes]).tolist()
    starts = np.cumsum([0, *sizes]).tolist()
    parts = [
        SplitPart(side, data.blocks[number], firsts[number], starts[number])
        for number in np.flatnonzero(sizes).tolist()
    ]
    if not parts:
        return None
    block = parts[0].load()
    width = block.X.nnz / len(block) if sparse.issparse(block.X) else None
    return Rows(parts, np.unique(starts), block.X.shape[1], block.y.shape[1], width)


def _level_counts(train: Ingested, tally: Tally) -> dict[str, dict[str, int]]:
    """Return the training rows of each level that has any."""
    return {
        name: {level: rows for level, rows in zip(train.levels[name], seen.tolist(), strict=False) if rows}
        for name, seen in zip(train.layout.texts, tally.levels[0], strict=True)
    }


def _coding(keys: DataKeys, train: Ingested, tally: Tally, learned: bool) -> Coding:
    """Derive the coding from the training rows' levels and means."""
    means = tally.means if keys.missing == "mean" else []
    counts = _level_counts(train, tally)
    coding = Coding(train.layout.columns, keys.missing, means, list(keys.na_values), train.conventions)
    coding = with_levels(coding, counts, learned)
    report_pools(coding, counts)
    if not learned:
        return coding
    has_gaps = np.array(tally.present < tally.sizes.sum())
    return with_derived(coding, np.array(tally.means), has_gaps)


def _kept_levels(train: Ingested, tally: Tally, coding: Coding) -> tuple[dict[str, list[str]], Array | None]:
    """Return the kept levels of each text, including a target of classes, and the sorted classes."""
    kept = {column.name: column.levels for column in coding.texts}
    if not train.layout.classifies:
        return kept, None
    target = train.layout.texts[-1]
    labels = sorted(_level_counts(train, tally)[target])
    classes = _typed_labels(labels)
    return kept | {target: [labels[i] for i in np.argsort(classes)]}, np.sort(classes)


def _side(
    data: Ingested, split: Split, is_test: bool, coding: Coding, kept: dict[str, list[str]], has_noise: bool
) -> _SplitSide:
    recode = [_recode(data.levels[name], kept[name]) for name in data.layout.texts]
    return _SplitSide(
        split, is_test, coding, recode[: len(coding.texts)], recode[-1] if data.layout.classifies else None, has_noise
    )


def _report_gaps(inputs: list[Ingested]) -> dict[str, int]:
    """Tell what parsing left out or filled in, and return the counts."""
    dropped = sum(data.counts.dropped for data in inputs)
    filled = sum(data.counts.filled for data in inputs)
    first = "".join(f" The first gap is at {data.counts.first}." for data in inputs if data.counts.first)
    for message in (message for data in inputs for message in data.layout.notes):
        note(message)
    if dropped:
        note(f"Dropped {dropped:,} rows with missing values.{first}")
    if filled:
        note(
            f"Filled in {filled:,} rows: a missing number with the training mean, a missing text as a "
            f"level of its own.{first}"
        )
    return {"dropped": dropped, "filled": filled}


def _report_unseen(tested: Ingested, tally: Tally, kept: dict[str, list[str]]) -> None:
    """Warn of test rows whose level or class no training row has."""
    names = tested.layout.texts
    for name, seen in zip(names, tally.levels[1], strict=True):
        is_unknown = _recode(tested.levels[name], kept[name]) < 0
        if unseen := int(seen[: len(is_unknown)][is_unknown].sum()):
            is_class = tested.layout.classifies and name == names[-1]
            note(
                f"{unseen:,} test rows have a level not seen in training in column {name.strip()!r}. They "
                f"count {'as wrongly classified' if is_class else 'as none of the known levels'}."
            )


def _target_names(targets: list[Column]) -> list[str]:
    return [t.name.strip() if t.width == 1 else f"{t.name.strip()}{i}" for t in targets for i in range(t.width)]


def make_dataset(
    context: Context, keys: DataKeys, seed: int, train: Ingested, test: Ingested | None, learned: bool
) -> Dataset:
    """Split the rows, and derive the coding from the training rows.

    The ``learned`` kernel gets fewer levels, and features for gaps and for the cycles of dates.
    """
    with context.progress.stage("ingest"):
        split = make_split(context, train, keys.split_by[0], keys.test_fraction, seed)
        tally = tally_of(context, train, split, learned or keys.missing == "mean", "means" if learned else "tally")
        tested = train
        test_split = split
        test_tally = tally
        if test is not None:  # all of its rows are test rows
            tested = test
            test_split = Split("random", int(test.sizes.sum()), seed, -1)
            test_tally = tally_of(context, test, test_split, False)
    coding = _coding(keys, train, tally, learned)
    kept, classes = _kept_levels(train, tally, coding)
    counts = _report_gaps([train] if test is None else [train, test])
    _report_unseen(tested, test_tally, kept)
    has_noise = keys.noise_variance is not None
    train_rows = _rows(train, _side(train, split, False, coding, kept, has_noise), tally.sizes)
    test_rows = _rows(tested, _side(tested, test_split, True, coding, kept, has_noise), tested.sizes - test_tally.sizes)
    assert train_rows is not None
    targets = _target_names(train.layout.targets)
    groups = list(coding.groups().values()) if learned else None
    data = Data(train_rows, classes, coding.one_hot(), coding.features_of, groups, has_noise=has_noise)
    return Dataset(data, test_rows, coding, targets, counts, grouped=split.kind == "group")
