"""Rows that are copies of others in all but rounding or one column, such as a row number.

They cannot be tied together as exact repeats are, since nothing says which of their differences matter. So they are
only counted, for a warning.
"""

import numpy as np

from krr_dask._data.repeats import row_keys
from krr_dask._data.rows import Block, dense
from krr_dask._types import Array

#: Two values agree if they differ by less than this share of their column's deviation.
_TOLERANCE = 0.01


def _alike(first: Array, second: Array, tolerances: Array) -> Array:
    """Tell for each pair of rows whether they agree in two columns or more, and in all but one."""
    agreeing = np.sum(np.abs(first - second) < tolerances, axis=1)
    return agreeing >= max(2, len(tolerances) - 1)


def near_copy_share(sample: Block) -> float:
    """Return the share of the rows that have the targets and nearly the features of an earlier one, beyond chance.

    Rows are sorted by their targets, and each is compared with the next. Random pairs show the chance.
    """
    X = dense(sample.X)
    order = np.lexsort(sample.y.T)
    X = X[order][:, np.ptp(X, axis=0) > 0]
    targets = row_keys(sample.y)[order]
    same_targets = targets[1:] == targets[:-1]
    if same_targets.all() or not same_targets.any():
        return 0.0
    tolerances = _TOLERANCE * X.std(axis=0)
    alike = _alike(X[1:], X[:-1], tolerances)
    shuffled = X[np.random.default_rng(0).permutation(len(X))]
    by_chance = _alike(shuffled[1:], shuffled[:-1], tolerances).mean()
    return float(np.sum(alike[same_targets] - by_chance) / len(X))
