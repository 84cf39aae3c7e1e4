"""CG on the features' normal equations for rows far more than features, where a sample does most of the work.

The sample's own fit is the start and its Gram matrix the preconditioner, so a pass over all rows gains a digit or two.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._data.shuffle import mix
from krr_dask._linalg import cg
from krr_dask._linalg.factor import EPSILON, ShiftedInverse
from krr_dask._model.basis import Basis
from krr_dask._plan.shape import Shape
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._runtime.stages import once, resumed
from krr_dask._solvers.base import RidgeProblem, Solution
from krr_dask._solvers.features.base import Passes, WhitenedFeatures
from krr_dask._solvers.features.iterative import IterativeSolver, NormalEquations
from krr_dask._solvers.features.one_pass import GramSolver
from krr_dask._solvers.method import Training
from krr_dask._types import Array, Precision, State

#: A row is drawn at least this many times as often as its weight and k(x, x) over the penalty, which bounds its
#: leverage. So whatever the sample misses, the penalty outweighs.
_OVERSAMPLING = 2
_ROWS_PER_FEATURE = 200


@dataclass(frozen=True)
class _Start(Record):
    """The sample's fit, from which CG starts."""

    coefficients: Array = stored("coefficients")
    intercept: Array = stored("intercept")
    #: Centred, and scaled to all the rows.
    gram: Array = stored("gram")


@dataclass(frozen=True)
class _Errors(Record):
    means: Array = stored("means")


def sample_share(shape: Shape, components: int, alpha: float) -> float:
    """Return the share of the rows to sample: what accuracy needs, or more while that costs a third of a pass."""
    affordable = costs.entry(shape.kernel.entry_seconds, 1, True) / 3 / (components / costs.FLOPS)
    needed = _OVERSAMPLING * shape.kernel.variance / max(alpha, 1e-300), _ROWS_PER_FEATURE * components / shape.rows
    return min(1.0, max(*needed, min(affordable, 0.05)))


def _thinned(block: Block, share: float, chance_per_weight: float) -> Block:
    """Return the block with weights for a random sample, whose expectation is ``share`` of the rows' weights."""
    chance = np.clip(chance_per_weight * block.w, share, 1)
    return block.replace(w=np.where(mix(block.index, 3) / 2.0**64 < chance, block.w * share / chance, 0))


def _first_pass(
    block: Block, basis: Basis, coefficients: Array, intercept: Array, offset: Array, precision: Precision
) -> State:
    """Return the block's sums for the right-hand sides, and those of the start's errors."""
    block = block.relevant()
    count = coefficients.shape[1]
    y = block.y - offset
    wide = np.hstack([np.zeros((len(coefficients), 1 + count)), coefficients])
    products = np.zeros(wide.shape)
    totals = np.zeros(wide.shape[1])
    if len(block):
        shift = np.column_stack([np.ones(len(block)), y, intercept - y])
        heaviest = block.w.max()
        # Scaled, so that float32 has the range.
        unit = np.maximum(np.abs(shift).max(axis=0), np.maximum(1e-6 * np.abs(wide).max(axis=0), 1e-300))
        scaled = basis.tile(block.X, precision).normal_product(wide / unit, shift / unit, block.w / heaviest)
        products, totals = (heaviest * unit * values for values in scaled)
    sums = {
        "products": products[:, :-count],
        "totals": np.append(block.w.sum(), block.w @ y),
        "squares": block.w @ y**2,
    }
    return sums | {"errors": products[:, -count:], "error_totals": totals[-count:]}


class SampledSolver(IterativeSolver):
    """The sampled route's solver, for one ridge problem with one penalty for each target."""

    def __init__(self, context: Context, training: Training, features: WhitenedFeatures, passes: Passes) -> None:
        super().__init__(context, training, features, passes)
        self._sampler = GramSolver(context, training, features, replace(passes, resident=False))
        self._variance = training.kernel.traits.variance

    def _start(self, context: Context, problem: RidgeProblem) -> _Start:
        share = self.passes.sample_share
        chance = _OVERSAMPLING * self._variance / problem.alphas.min()
        rows = problem.rows.map(partial(_thinned, share=share, chance_per_weight=chance))
        fitted, gram = self._sampler.roughly(context, problem.replace(rows=rows, alphas=share * problem.alphas), share)
        gram /= share
        return _Start(fitted.coefficients, fitted.intercept - self.offset, gram)

    def _sums(self, context: Context, problem: RidgeProblem, start: _Start, precision: Precision) -> State:
        coefficients = self.features.whitening.coefficients(start.coefficients)
        arguments = self.features.basis, coefficients, start.intercept, self.offset, precision
        return sum_blocks(
            context, problem.rows, _first_pass, *arguments, row_seconds=self._row_seconds, checkpoint="start-sums"
        )

    def _first_state(
        self, problem: RidgeProblem, system: NormalEquations, start: _Start, sums: State, precision: Precision
    ) -> cg.CGState:
        """Return CG's state at the sample's fit.

        Its residual may be rough, so it only steers: zero stays the best iterate until a true residual is taken.
        """
        errors = self.features.whitening.products(sums["errors"] - np.outer(system.raw_mean, sums["error_totals"]))
        goal = problem.tol * np.linalg.norm(system.right, axis=0)
        state = cg.start(np.zeros(errors.shape), system.right, goal, precision)
        return state.replace(solution=start.coefficients, residual=-errors - system.shifts * start.coefficients)

    def _finish(self, problem: RidgeProblem, system: NormalEquations) -> None:
        assert self._gram is not None
        self._totals = system.weight * np.append(1, system.mean)
        self._gram = np.outer(system.weight * system.mean, system.mean) + self._gram

    def _solve_rows(self, context: Context, problem: RidgeProblem, pull: Array) -> Solution:
        assert len(problem.alphas) == 1 and not pull.any()
        # The square of an error in the sums is an error in the true residual.
        rough = self.features.fast_in_float32 and (3e-7 * self.features.whitening.gain) ** 2 < 0.01 * problem.tol
        with context.progress.stage("preconditioner"):
            start = once(context, "start", _Start, lambda inner: self._start(inner, problem))
            sums = self._sums(context, problem, start, np.float32 if rough else np.float64)
            system = NormalEquations(context, self, problem, sums, pull)
            self._gram = start.gram
            shifts = system.shifts + EPSILON * np.trace(start.gram)
            system.inverse = ShiftedInverse(start.gram, shifts, context.budget.threads)
        precision = np.float32 if rough else self._precision(system.weight, system.shifts.min())
        state = resumed(context, "cg", cg.CGState) or self._first_state(problem, system, start, sums, precision)
        solution = self._iterated(context, problem, system, state)
        if not self.intercept:
            return solution
        errors = once(context, "intercept", _Errors, lambda _: _Errors(system.mean_errors(solution.coefficients)))
        return solution.replace(intercept=solution.intercept - errors.means)
