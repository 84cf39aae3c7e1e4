"""Where on the circle the training rows' longitudes lie, however they are written."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._types import State

#: A trend's seam stays this many degrees from every row. Rows that leave it no such room go round the globe.
_SEAM_CLEARANCE = 45.0
#: Angles that differ by fewer degrees than this differ by rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Arc:
    """The shortest arc that holds the longitudes. They rise from west to east, also across the date line."""

    west: float
    east: float
    mean: float
    #: Whether the rows are written so, without a jump of 360 degrees between neighbours.
    is_as_written: bool

    @property
    def origin(self) -> float:
        """The longitude nearest to the mean whose opposite meridian is clear of the rows."""
        reach = 180 - _SEAM_CLEARANCE
        return float(np.clip(self.mean, self.east - reach, self.west + reach))


def _by_degree(block: Block) -> State:
    """Summarise the rows that have weight within each whole degree, which loses no gap that is wider than that."""
    block = block.relevant()
    written, latitudes = dense(block.X[:, :2]).T
    longitudes = written % 360
    degrees = np.minimum(longitudes.astype(np.intp), 359)
    lowest, highest = np.full(360, np.inf), np.full(360, -np.inf)
    np.minimum.at(lowest, degrees, longitudes)
    np.maximum.at(highest, degrees, longitudes)
    return {
        "lowest": lowest,
        "highest": highest,
        "weights": np.bincount(degrees, block.w, 360),
        "sums": np.bincount(degrees, block.w * longitudes, 360),
        "lowest_written": written.min(initial=np.inf),
        "highest_written": written.max(initial=-np.inf),
        "highest_latitude": np.abs(latitudes).max(initial=0),
    }


def _merged(first: State, second: State) -> State:
    def merge(name: str) -> np.ufunc:
        return np.minimum if name.startswith("lowest") else np.maximum if name.startswith("highest") else np.add

    return {name: merge(name)(first[name], second[name]) for name in first}


def _summary(blocks: Iterable[Block]) -> State:
    return reduce(_merged, map(_by_degree, blocks))


def occupied_arc(context: Context, rows: Rows) -> Arc | None:
    """Find the rows' arc in one pass.

    There is none if they go round the globe, reach a pole, or leave two gaps that are equally the widest.
    """
    with context.progress.stage("reading"):
        summary = reduce_blocks(context, rows, _summary, merge=_merged)
    occupied = summary["weights"] > 0
    lowest, highest, weights = (summary[name][occupied] for name in ("lowest", "highest", "weights"))
    gaps_to_the_west = lowest - np.append(highest[-1] - 360, highest[:-1])
    first = int(gaps_to_the_west.argmax())
    gap = gaps_to_the_west[first]
    is_tied = np.count_nonzero(gaps_to_the_west > gap - _ROUNDING) > 1
    if gap < 2 * _SEAM_CLEARANCE + _ROUNDING or is_tied or summary["highest_latitude"] >= 90:
        return None
    west, length = lowest[first], 360 - gap
    mean = (summary["sums"].sum() + 360 * weights[:first].sum()) / weights.sum()
    is_as_written = bool(summary["highest_written"] - summary["lowest_written"] < length + _ROUNDING)
    # The intercept is that of the longitudes as they are written, or else of an arc that starts within 180 of zero.
    turns = np.round((summary["lowest_written"] - west) / 360) if is_as_written else -np.round(west / 360)
    west, mean = west + 360 * turns, mean + 360 * turns
    return Arc(west, west + length, mean, is_as_written)
