"""The sample of rows from which the kernel is learned, and the batches that are drawn from it."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._settings import Settings
from krr_dask._tuning.repeats import Repeats, effective_rows, unit_means
from krr_dask._types import Array
from krr_dask.errors import InputError

#: The sample has at most this many rows and values, and this many of the targets.
_MOST_ROWS, _MOST_VALUES, _MOST_TARGETS = 60_000, 3_000_000, 64


def pool_rows(rows: int, features: int) -> int:
    """Return how many rows are sampled from a table of this shape."""
    return min(rows, _MOST_ROWS, _MOST_VALUES // features)


def _working_targets(sample: Block, settings: Settings) -> Array:
    """Return centred targets on which the squared error stands in for the loss."""
    y = sample.y[:, :: -(-sample.y.shape[1] // _MOST_TARGETS)]
    if settings.loss_traits.link:
        y = settings.loss_traits.link(y, y.mean(axis=0))
    elif not (settings.is_ridge or settings.classifies):  # its loss is there to resist outliers
        y = np.clip(y, *np.quantile(y, [0.01, 0.99], axis=0))
    varies = np.ptp(y, axis=0) > 0
    y = y - np.average(y, axis=0, weights=sample.w)
    if settings.classifies:  # a rare class counts for less, as it does in the loss
        return y
    if not varies.any():
        return np.zeros((len(y), 1))
    y = y[:, varies] / np.abs(y[:, varies]).max(axis=0)  # so that the squares stay in range
    return y / np.sqrt(np.mean(y**2, axis=0))


@dataclass(frozen=True)
class Pool:
    """Distinct rows with centred targets and weights of mean one. Their keys are their groups, if they have any."""

    rows: Block
    #: How many independent rows they are worth.
    worth: float
    #: The variance of the targets among the repeats of a row, summed over the targets.
    repeat_variance: float = 0.0

    @classmethod
    def of(cls, sample: Block, settings: Settings, repeats: Repeats | None, grouped: bool) -> "Pool":
        """Prepare the rows that have weight. The repeats of a row become one row, with their mean target."""
        sample = sample.relevant()
        if len(sample) == 0:
            raise InputError("Too few rows have weight to learn a kernel from. Remove the rows of weight zero.")
        weights = np.maximum(sample.w / sample.w.mean(), 1e-12)
        targets = _working_targets(sample, settings)
        rows = Block(0, dense(sample.X), targets, weights, key=sample.key if grouped else None)
        variance = 0.0
        if repeats:
            rows, variance = _merged(rows, repeats.units(sample))
        return cls(rows, len(rows) if rows.key is None else effective_rows(rows.X, rows.key), variance)

    def __len__(self) -> int:
        return len(self.rows)


def _merged(rows: Block, keys: Array) -> tuple[Block, float]:
    """Return one row for each key, and the variance of the targets that were averaged."""
    _, firsts, units, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    means = unit_means(rows.y, units, rows.w)
    squares = rows.w @ np.sum((rows.y - means[units]) ** 2, axis=1)
    weights = np.bincount(units, rows.w) / counts
    merged = rows.take(firsts).replace(y=means, w=weights / weights.mean())
    return merged, float(squares / max(len(rows) - len(merged), 1))


class NearestRows:
    """Finds the rows that lie nearest to one, by the Euclidean distance between their ``places``."""

    def __init__(self, places: Array) -> None:
        self._places = places
        self._half_norms = np.einsum("ij,ij->i", places, places) / 2

    def typical_distance(self) -> float:
        """Return the median distance from some rows to their nearest other one."""
        rows = range(0, len(self._places), -(-len(self._places) // 32))
        pairs = (self._places[self.around(row, min(2, len(self._places)))] for row in rows)
        return float(np.median([np.linalg.norm(pair[0] - pair[-1]) for pair in pairs]))

    def around(self, row: int, size: int) -> Array:
        """Return the positions of the ``size`` nearest rows."""
        ranks = self._half_norms - self._places @ self._places[row]
        return np.argpartition(ranks, size - 1)[:size]

    def around_each(self, rows: list[int], size: int) -> Array:
        """Return a line of such positions for each of several rows, from one pass over the places."""
        ranks = self._half_norms - self._places[rows] @ self._places.T
        return np.argpartition(ranks, size - 1)[:, :size]
