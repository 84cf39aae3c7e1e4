"""Rows that are not independent evidence: repeats of one row, and the members of one group.

A model that is scored on a row whose copy it was trained on seems better than it is. So such rows form a *unit*, which
is held out whole. But where the features take few values, rows coincide by chance, and new rows will too. Those are
independent, and stay apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from krr_dask._data.repeats import row_keys
from krr_dask._data.rows import Block, dense
from krr_dask._data.shuffle import mix
from krr_dask._types import Array

#: Rows coincide by chance unless they are this many times as common as independent columns would make them.
_SURPRISE = 5
#: Repeats are ignored while they are under this share of the rows, or make up fewer distinct rows than this.
_LEAST_SHARE, _FEWEST_DISTINCT = 0.02, 12
#: Past this share of held-out rows that repeat a training row, a warning says that their scores are too good.
LEAKING_SHARE = 0.05


def _multiplicities(keys: Array) -> Array:
    """Return how often each entry occurs."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]


def _variables(X: Array) -> Iterator[Array]:
    """Yield the table's columns, with the indicators of one text joined into one column of codes.

    Indicators are neighbouring columns of two values each, of which no row has more than one set.
    """
    codes = None
    for column in X.T:
        is_set = column > column.min()
        is_indicator = np.all(column[is_set] == column.max())
        if codes is not None and is_indicator and not codes[is_set].any():
            codes[is_set] = codes.max() + 1
            continue
        if codes is not None:
            yield codes
        codes = is_set.astype(np.intp) if is_indicator else None
        if not is_indicator:
            yield column
    if codes is not None:
        yield codes


def _expected_multiplicities(X: Array) -> Array:
    """Return how often each row would occur if the table's variables were independent."""
    logarithms = np.full(len(X), np.log(len(X)))
    for variable in _variables(X):
        logarithms += np.log(_multiplicities(variable) / len(X))
    return np.exp(logarithms)


def _with_targets(feature_keys: Array, y: Array) -> Array:
    return mix(feature_keys, 0) + row_keys(y)


@dataclass(frozen=True)
class Repeats:
    """Which rows of a table count as repeats of one another, as judged from a sample."""

    #: Hashes of the features that coincide by chance. All other rows with equal features are repeats.
    by_chance: Array
    #: Whether rows with those features are repeats all the same if their targets are equal too.
    copied_targets: bool
    #: The estimated share of the table's rows that have a repeat, and the mean number of rows in a unit.
    share: float = 0.0
    multiplicity: float = 1.0

    def units(self, block: Block) -> Array:
        """Return a hash for each row, which is equal for the rows of one unit."""
        keys = row_keys(block.X)
        apart = _with_targets(keys, block.y) if self.copied_targets else mix(block.index, 2)
        # NumPy 2.0's other way overflows on large hashes.
        return np.where(np.isin(keys, self.by_chance, kind="sort"), apart, keys)

    def keyed(self, block: Block) -> Block:
        """Return the block with each row's unit as its key."""
        return block.replace(key=self.units(block))


def find_repeats(sample: Block, rows: int) -> Repeats | None:
    """Return the repeats of a table of so many ``rows``, or None if they are too few to matter."""
    keys = row_keys(sample.X)
    counts = _multiplicities(keys)
    if counts.max() == 1:
        return None
    by_chance = (counts > 1) & (counts <= _SURPRISE * _expected_multiplicities(dense(sample.X)))
    # Equal targets show a copy only if they are finely measured, so that rows with other features lack that value.
    copies = _multiplicities(_with_targets(keys, sample.y))
    telling = (copies > 1) & (copies == _multiplicities(row_keys(sample.y)))
    # They show one too if most of the table consists of copies that chance cannot explain.
    mostly_copied = np.mean((copies > 1) & ~by_chance) > 0.5
    copied_targets = bool(mostly_copied or 2 * telling[by_chance].sum() > by_chance.sum())
    chance_keys = np.unique(keys[by_chance])
    sizes = _multiplicities(Repeats(chance_keys, copied_targets).units(sample))
    # A sample holds both rows of a pair less often than it holds one.
    thinning = rows / len(sample)
    share, distinct = min(1.0, np.mean(sizes > 1) * thinning), np.sum(1 / sizes)
    if share < _LEAST_SHARE or distinct < _FEWEST_DISTINCT:
        return None
    return Repeats(chance_keys, copied_targets, share, 1 + (len(sample) / distinct - 1) * thinning)


def copied_share(sample: Block, rows: int) -> float:
    """Return the estimated share of a table's rows that repeat another in their features and their targets."""
    repeats = find_repeats(sample, rows)
    if repeats is None:
        return 0.0
    copies = _multiplicities(_with_targets(repeats.units(sample), sample.y))
    return min(1.0, float(np.mean(copies > 1)) * rows / len(sample))


def unit_means(values: Array, units: Array, weights: Array) -> Array:
    """Return the weighted mean of the rows of each unit. ``units`` counts them from zero."""
    sums = np.zeros((units.max() + 1, values.shape[1]))
    np.add.at(sums, units, values * weights[:, None])
    return sums / np.bincount(units, weights)[:, None]


def effective_rows(X: Array, keys: Array) -> float:
    """Return how many independent rows these are worth.

    Each unit counts as one. Its other rows count as far as its features vary, compared with those of all the rows.
    """
    _, units = np.unique(keys, return_inverse=True)
    count, ones = units.max() + 1, np.ones(len(X))
    shares = []
    for column in X.T[np.ptp(X, axis=0) > 0]:
        scaled = column[:, None] / np.abs(column).max()
        within = np.sum((scaled - unit_means(scaled, units, ones)[units]) ** 2)
        shares.append(within / max(scaled.var(), 1e-300))
    return float(min(len(X), count + np.mean(shares or [0])))
