"""Known variances of the observations, as weights.

A row of weight w and known variance v has the noise ``signal alpha / w + v``. That is the noise of a row without a
known variance whose weight is ``w / (1 + w v / (signal alpha))``, so every solver serves such rows as it is.
"""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._training.problem import Problem
from krr_dask._types import State
from krr_dask.errors import ApproximationWarning

#: A weight needs some noise to be relative to. So the penalty's is at least this share of the mean known noise.
_LEAST_SHARE = 1e-8
_TIGHTEST = 1e-10


@dataclass(frozen=True)
class KnownNoise:
    """The signal variance and the penalty that turn known variances into weights."""

    signal: float
    alpha: float

    def applied(self, block: Block) -> Block:
        if block.noise is None:
            return block
        return block.replace(w=block.w / (1 + block.w * block.noise / (self.signal * self.alpha)), noise=None)


def _known_sums(block: Block) -> State:
    assert block.noise is not None
    return {"known": block.w @ block.noise, "exact_rows": np.count_nonzero((block.noise == 0) & (block.w > 0))}


def weighting(context: Context, problem: Problem, signal: float, alpha: float) -> KnownNoise:
    """Return the weighting of the problem's rows for this penalty, which it raises if that is next to zero."""
    sums = sum_blocks(context, problem.rows, _known_sums)
    least = _LEAST_SHARE * (sums["known"] / problem.survey.active / signal or 1e-4)
    if alpha < least and sums["exact_rows"]:
        warnings.warn(
            f"{sums['exact_rows']:,} rows have a noise_variance of zero, and alpha is next to zero too. It was raised "
            f"to {least:.1e}, so that they are fitted nearly, but not quite, exactly.",
            ApproximationWarning,
            stacklevel=2,
        )
    return KnownNoise(signal, max(alpha, float(least)))


def _weight_sums(block: Block, known: KnownNoise) -> State:
    factors = known.applied(block).w[block.w > 0] / block.w[block.w > 0]
    return {"rows": len(factors), "factors": factors.sum(), "inverses": np.sum(1 / factors)}


def _tolerance(context: Context, rows: Rows, known: KnownNoise, tol: float) -> float:
    """Return the tolerance at which the noisy rows are solved to ``tol``, though the precise ones outweigh them."""
    sums = sum_blocks(context, rows, _weight_sums, known)
    return max(tol * sums["rows"] / math.sqrt(sums["factors"] * sums["inverses"]), min(tol, _TIGHTEST))


def reweighted(context: Context, problem: Problem, known: KnownNoise) -> Problem:
    """Return the problem whose weights stand for the known noise."""
    tol = _tolerance(context, problem.rows, known, problem.settings.tol)
    return replace(problem, rows=problem.rows.map(known.applied), signal=known.signal, tighter_tol=tol)
