"""Known variances of the observations, as weights.

A row of weight w and known variance v has the noise ``signal alpha / w + v``. That is the noise of a row without a
known variance whose weight is ``w / (1 + w v / (signal alpha))``, so every solver serves such rows as it is.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks, sum_blocks
from krr_dask._training.problem import Problem
from krr_dask._types import State
from krr_dask.errors import ApproximationWarning

#: A weight needs some noise to be relative to. So the penalty's is at least this share of the least known noise.
_LEAST_SHARE = 1e-6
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


def _least_variances(blocks: Iterable[Block]) -> State:
    """Return the least known variance, and the least that is above zero, each of a row of weight one."""
    least = np.full(2, np.inf)
    for block in map(Block.relevant, blocks):
        variances = block.w * block.noise
        least = np.minimum(least, [variances.min(initial=np.inf), variances[variances > 0].min(initial=np.inf)])
    return {"least": least}


def _lesser(first: State, second: State) -> State:
    return {"least": np.minimum(first["least"], second["least"])}


def weighting(context: Context, problem: Problem, signal: float, alpha: float) -> KnownNoise:
    """Return the weighting of the problem's rows for this penalty, which it raises if that is next to zero."""
    least, least_above_zero = reduce_blocks(context, problem.rows, _least_variances, merge=_lesser)["least"] / signal
    floor = _LEAST_SHARE * float(np.clip(least_above_zero if least_above_zero < np.inf else 1e-6, 1e-8, 1))
    if alpha < floor and least < 100 * floor:
        warnings.warn(
            "Some rows have a noise_variance of zero or next to it, and so is alpha. It was raised to "
            f"{floor:.1e}, so that they are fitted nearly, but not quite, exactly.",
            ApproximationWarning,
            stacklevel=2,
        )
    return KnownNoise(signal, max(alpha, floor))


def _weight_sums(block: Block, known: KnownNoise) -> State:
    factors = known.applied(block).w[block.w > 0] / block.w[block.w > 0]
    return {"rows": len(factors), "factors": factors.sum(), "logarithms": np.log(np.maximum(factors, 1e-300)).sum()}


def _tolerance(context: Context, rows: Rows, known: KnownNoise, tol: float) -> float:
    """Return the tolerance at which a typical row is solved to ``tol``, though the precise ones outweigh it."""
    sums = sum_blocks(context, rows, _weight_sums, known)
    typical_share = math.exp(sums["logarithms"] / sums["rows"]) / (sums["factors"] / sums["rows"])
    return max(tol * math.sqrt(typical_share), min(tol, _TIGHTEST))


def reweighted(context: Context, problem: Problem, known: KnownNoise) -> Problem:
    """Return the problem whose weights stand for the known noise."""
    tol = _tolerance(context, problem.rows, known, problem.settings.tol)
    return replace(problem, rows=problem.rows.map(known.applied), signal=known.signal, tighter_tol=tol)
