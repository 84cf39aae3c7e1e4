"""One pass over parsed blocks: each block's training rows, the levels on each side, and the training means."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from krr_dask._ingest.ingested import Ingested, Placed
from krr_dask._ingest.split import Split
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._types import Array, Matrix


@dataclass(frozen=True)
class Tally(Record):
    """Counts and sums over the blocks so far. Those of consecutive blocks add up."""

    #: The training rows of each block so far.
    sizes: Array = stored("sizes")
    #: The number of rows by side (training, then test), text column and level.
    levels: Array = stored("levels")
    #: The sum and the number of each numeric feature's training values.
    sums: Array | float = stored("sums", 0.0)
    present: Array | int = stored("present", 0)

    @property
    def means(self) -> list[float]:
        return (self.sums / np.maximum(self.present, 1)).tolist()

    def __add__(self, later: "Tally") -> "Tally":
        sizes = np.append(self.sizes, later.sizes)
        return Tally(sizes, self.levels + later.levels, self.sums + later.sums, self.present + later.present)

    def with_block(self, test: Array, codes: Array, numbers: Matrix | None) -> "Tally":
        most = self.levels.shape[2]
        seen = [[np.bincount(code[test == side], minlength=most) for code in codes.T] for side in (False, True)]
        sums, present = (0.0, 0) if numbers is None else _sums(numbers[~test])
        return self + Tally(np.array([np.sum(~test)]), np.reshape(seen, self.levels.shape), sums, present)


def _sums(numbers: Matrix) -> tuple[Array, Array]:
    """Return the sum and the number of the values in each column that are not missing."""
    rows, width = numbers.shape
    if sparse.issparse(numbers):
        absent = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=width)
        return np.bincount(numbers.indices, np.nan_to_num(numbers.data), width), rows - absent
    return np.nansum(numbers, axis=0), rows - np.isnan(numbers).sum(axis=0)


def _tally(blocks: list[Placed], split: Split, shape: tuple[int, ...], classifies: bool, with_means: bool) -> Tally:
    tally = Tally(np.zeros(0, np.int64), np.zeros(shape, np.int64))
    names = ["key", "codes"]
    if classifies:
        names.append("y")
    if with_means:
        names.append("numbers")
    for block, first, size in blocks:
        part = dict.fromkeys(("key", "codes"), np.empty((size, 0)))
        if shape[1] or with_means or split.kind != "random":
            part = block.read(names)
        codes = np.hstack([part["codes"], part["y"].astype(np.int32)]) if classifies else part["codes"]
        tally = tally.with_block(split.is_test(first, part["key"]), codes, part.get("numbers"))
    return tally


def tally_of(context: Context, data: Ingested, split: Split, with_means: bool, label: str = "tally") -> Tally:
    """Tally all the blocks, resuming from a checkpoint if there is one."""
    name = f"{data.name}-{label}-{split.kind}-{split.seed}-{split.threshold}"
    texts = data.layout.texts
    shape = 2, len(texts), max((len(data.levels[text]) for text in texts), default=0)
    saved = context.load(name)
    tally = Tally.from_state(saved) if saved else Tally(np.zeros(0, np.int64), np.zeros(shape, np.int64))
    arguments = split, shape, data.layout.classifies, with_means
    for part in data.in_groups(context, _tally, *arguments, first=len(tally.sizes)):
        tally = tally + part
        context.record(name, tally.to_state())
    return tally
