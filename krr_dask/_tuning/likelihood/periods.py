"""Starts for periods. The likelihood has a narrow peak at the true one, which a periodogram finds from afar."""

from collections.abc import Iterator

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._tuning.likelihood.hyperparameters import Kind, Slot
from krr_dask._types import Array, Matrix

#: Periods are sought within this factor of the given one.
_WITHIN = 1.13
_HARMONICS, _PEAKS = 4, 3
#: The periodogram takes so many bins in a cycle, at most so many cycles, and so many frequencies across a peak.
_BINS, _MOST_CYCLES, _OVERSAMPLING = 32, 16_000, 16


def _periods(slots: list[Slot], X: Matrix) -> Iterator[tuple[float, Array]]:
    """Yield each period that is learned, with its features as columns. A rotated one has none."""
    for slot in slots:
        if slot.kind is Kind.PERIOD:
            positions = slot.view.positions
            columns = np.zeros((X.shape[0], 0)) if positions is None else dense(X[:, positions])
            for number, period in enumerate(np.exp(slot.given)):
                yield period, columns if len(slot.given) == 1 else columns[:, number : number + 1]


def cycle_counts(slots: list[Slot], X: Matrix) -> Array:
    """Return how many times each period fits into its features' range, and at least once."""
    return np.array([np.ptp(columns, axis=0).max(initial=period) / period for period, columns in _periods(slots, X)])


def _without_slow_changes(cycles: Array, y: Array) -> Array:
    """Return y less a broken line through its means over a few cycles each, whose power would hide the peak."""
    bins = (cycles // max(2.0, 8 * cycles.max() / len(y))).astype(np.intp)
    counts = np.bincount(bins)
    middles, means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (cycles, y))
    return y - np.interp(cycles, middles, means)


def _power(cycles: Array, y: Array, ratios: Array) -> Array:
    """Return the power in the first harmonics, for frequencies in these ratios to that of one cycle."""
    cycles = cycles - np.median(cycles)
    near = np.abs(cycles) < _MOST_CYCLES / 2
    cycles = cycles[near] - cycles[near].min()
    sums = np.bincount(np.round(_BINS * cycles).astype(np.intp), _without_slow_changes(cycles, y[near]))
    length = 1 << (_OVERSAMPLING * len(sums)).bit_length() - 1
    power = np.abs(np.fft.rfft(sums, length)) ** 2
    frequencies = np.outer(np.arange(1, _HARMONICS + 1), ratios) * length / _BINS
    return np.interp(frequencies, np.arange(len(power)), power).sum(axis=0)


def likely_periods(slots: list[Slot], X: Matrix, y: Array) -> list[Array]:
    """Return for each period the logarithms of a few that are worth trying, the strongest first."""
    found = []
    for (period, columns), count in zip(_periods(slots, X), cycle_counts(slots, X), strict=True):
        ratios = np.geomspace(1 / _WITHIN, _WITHIN, int(_OVERSAMPLING * min(count, _MOST_CYCLES) / 2) + 9)
        power = np.zeros(len(ratios))
        for column in columns.T:
            for target in y.T[:4]:
                power += _power(column / period, target / (target.std() or 1), ratios)
        padded = np.pad(power, 1)
        peaks = np.flatnonzero((power > padded[:-2]) & (power >= padded[2:]))
        found.append(np.log(period / ratios[peaks[np.argsort(-power[peaks])[:_PEAKS]]]))
    return found
