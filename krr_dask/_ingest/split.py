"""Which rows are held out for testing. The answer depends on the row alone, never on the blocks."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.shuffle import mix, permuted
from krr_dask._ingest.ingested import Ingested, Placed
from krr_dask._runtime.context import Context
from krr_dask._types import Array
from krr_dask.errors import InputError

#: A group or time split takes its threshold from the keys of at most this many rows.
_SAMPLE_ROWS = 1_000_000


@dataclass(frozen=True)
class Split:
    """A rule that gives each row a rank, and holds out the rows whose rank is above a threshold."""

    kind: str
    rows: int
    seed: int
    threshold: float = np.inf

    def ranks(self, first: int, keys: Array) -> Array:
        if self.kind == "random":
            return permuted(np.arange(first, first + len(keys)), self.rows, self.seed)
        return keys[:, 0] if self.kind == "time" else (mix(keys[:, 0], self.seed) >> np.uint64(12)).astype(float)

    def is_test(self, first: int, keys: Array) -> Array:
        return np.zeros(len(keys), bool) if self.threshold == np.inf else self.ranks(first, keys) > self.threshold


def _sampled_ranks(blocks: list[Placed], split: Split) -> Array:
    sampled = []
    for block, first, size in blocks:
        ranks = split.ranks(first, block.read(["key"])["key"])
        sampled.append(ranks[permuted(np.arange(first, first + size), split.rows, 0) < _SAMPLE_ROWS])
    return np.concatenate(sampled)


def make_split(context: Context, data: Ingested, kind: str, fraction: float | None, seed: int) -> Split:
    """Return the split of this ``kind`` whose share of test rows is nearest to ``fraction``."""
    rows = int(data.sizes.sum())
    split = Split(kind, rows, seed)
    if not fraction:
        return split
    if kind == "random":
        if rows < 2:
            raise InputError("One row cannot be split into training and test rows. Remove data.test_fraction.")
        return Split(kind, rows, seed, rows - 1 - int(np.clip(round(fraction * rows), 1, rows - 1)))
    sampled = list(data.in_groups(context, _sampled_ranks, split))
    ranks, counts = np.unique(np.concatenate(sampled), return_counts=True)
    if len(ranks) < 2:
        raise InputError(
            f"Every row has the same {kind}, so a {kind} split would leave no test rows. Split by another column, "
            "or by smaller blocks."
        )
    nearest = np.abs(np.cumsum(counts)[:-1] - (1 - fraction) * counts.sum()).argmin()
    return Split(kind, rows, seed, float(ranks[nearest]))
