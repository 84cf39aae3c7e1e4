"""CG on the features' normal equations, preconditioned by a sparse sketch of all the rows.

A step costs n m kernel entries in place of the n m^2 operations of the Gram matrix. The sketch adds
each row, with a random sign, to two of a few times m buckets. Unlike a sample, it misses no rare row.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._data.shuffle import mix
from krr_dask._linalg import cg
from krr_dask._linalg.factor import EPSILON, ShiftedInverse, add_gram, mirror_upper
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.basis import Basis
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks, sum_blocks
from krr_dask._runtime.stages import resumed
from krr_dask._solvers.base import Ridge, Solution, iterate, over_penalty, per_column, relative
from krr_dask._solvers.features.base import FeatureSolver
from krr_dask._tiles import loops
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Precision, State

_COPIES = 2


@dataclass(frozen=True)
class _Rounds(Record):
    """The Gram matrix of the rounds of the sketch that are done."""

    gram: Array = stored("gram")
    done: int = stored("done")
    rounds: int = stored("rounds")


def _labels(block: Block, offset: Array) -> Array:
    """``w``, ``w y`` and any linear term, whose products with the features make the right-hand sides."""
    return np.column_stack(
        [block.w, block.w[:, None] * (block.y - offset), *([] if block.linear is None else [block.linear])]
    )


def _first_pass(block: Block, basis: Basis, size: int, offset: Array) -> State:
    block = block.relevant()
    labels = _labels(block, offset)
    products = (
        basis.tile(block.X).products(np.empty((size, 0)), labels)[1]
        if len(block)
        else np.zeros((size, labels.shape[1]))
    )
    return {"products": products, "totals": labels.sum(axis=0), "squares": block.w @ (block.y - offset) ** 2}


def _sketch(
    blocks: Iterable[Block], basis: Basis, shape: tuple[int, int], round_: int, rounds: int, precision: Precision
) -> State:
    sketch, ones = np.zeros(shape, precision), np.zeros(shape[0])
    for block in blocks:
        index = block.index
        own = (block.w > 0) & (mix(index, 0) % np.uint64(rounds) == round_)
        if not own.any():
            continue
        hashes = np.column_stack([mix(index[own], 1 + copy) for copy in range(_COPIES)])
        buckets = ((hashes >> np.uint64(1)) % np.uint64(shape[0])).astype(np.intp)
        factors = np.where(hashes & np.uint64(1), 1.0, -1.0) * np.sqrt(block.w[own, None] / _COPIES)
        ones += np.bincount(buckets.ravel(), factors.ravel(), shape[0])
        for rows, piece in basis.tile(block.X if own.all() else block.X[own], precision).pieces():
            loops.add_rows(piece, buckets[rows], factors[rows].astype(piece.dtype), sketch)
    return {"sketch": sketch, "ones": ones}


def _normal(
    block: Block,
    basis: Basis,
    coefficients: Array,
    intercept: Array,
    targets: Array | None,
    offset: Array,
    precision: Precision,
) -> State:
    """``Phi' w (Phi c + b - (y - offset)[:, targets])``; without ``targets``, y is left out."""
    block = block.take(block.w > 0) if not block.w.all() else block
    if len(block) == 0:
        return {"sum": np.zeros(coefficients.shape)}
    shift = np.broadcast_to(intercept, (len(block), len(intercept)))
    if targets is not None:
        shift = shift - (block.y - offset)[:, targets]
    return {"sum": basis.tile(block.X, precision).normal_product(coefficients, shift, block.w)}


class _System:
    """The normal equations of centred features. Means are subtracted row by row, so float32 cancels nothing."""

    def __init__(self, context: Context, solver: "SketchedSolver", problem: Ridge, sums: State, pull: Array) -> None:
        self._context, self._solver, self._rows = context, solver, problem.rows
        self.shifts, count, self.weight = problem.alphas.ravel(), problem.rows.targets, sums["totals"][0]
        products = solver.features.whitening.products(sums["products"])
        totals = sums["totals"][1:].reshape(-1, count).sum(axis=0)
        fraction = 1 / self.weight if solver.intercept else 0.0
        pull = pull + products[:, 1 + count :] if products.shape[1] > 1 + count else pull
        self.mean, self._pull = products[:, 0] * fraction, per_column(pull, problem.alphas)
        self.centre = per_column(totals * fraction, problem.alphas)
        self.right = per_column(products[:, 1 : 1 + count] + pull - np.outer(self.mean, totals), problem.alphas)
        self.squares = per_column(sums["squares"] - totals**2 * fraction, problem.alphas)

    def _pass(self, vectors: Array, intercept: Array, targets: Array | None, fast: bool) -> Array:
        features = self._solver.features
        coefficients = features.whitening.coefficients(vectors)
        arguments = (
            features.basis,
            coefficients,
            intercept - self.mean @ vectors,
            targets,
            self._solver.offset,
            np.float32 if fast else np.float64,
        )
        seconds = features.size * costs.entry(features.entry_seconds, len(intercept), fast)
        return features.whitening.products(
            sum_blocks(self._context, self._rows, _normal, *arguments, row_seconds=seconds)["sum"]
        )

    def apply(self, vectors: Array, columns: Array, fast: bool) -> Array:
        return self._pass(vectors, np.zeros(len(columns)), None, fast) + self.shifts[columns] * vectors

    def residual(self, solution: Array, columns: Array) -> Array:
        """Targets are subtracted row by row, before the whitening can magnify what would cancel."""
        errors = self._pass(solution, self.centre[columns], columns % self._rows.targets, False)
        return self._pull[:, columns] - errors - self.shifts[columns] * solution

    def use(self, inverse: ShiftedInverse) -> None:
        self._inverse = inverse

    def precondition(self, residuals: Array, columns: Array) -> Array:
        return self._inverse(residuals, columns)


class SketchedSolver(FeatureSolver):
    def _sketched_gram(self, context: Context, rows: Rows, raw_mean: Array, precision: Precision) -> Array:
        """The Gram matrix of the sketch of the centred, whitened features."""
        plan, state = self.passes, resumed(context, "sketch-gram", _Rounds)
        if state is None or state.rounds != plan.sketch_rounds and state.done < state.rounds:
            state = _Rounds(np.zeros((self.size, self.size)), 0, plan.sketch_rounds)
        gram, rounds = state.gram, state.rounds
        for round_ in range(state.done, rounds):
            name = f"sketch{round_}of{rounds}"
            total = reduce_blocks(
                context,
                rows,
                _sketch,
                *(self.features.basis, (plan.sketch_rows, self.size), round_, rounds, precision),
                row_seconds=(self._row_seconds + costs.MOVED_ENTRY * self.size) / rounds / 2,
                checkpoint=name,
                window=plan.window,
            )
            if context.journal.lasting and round_:
                gram = gram.copy()  # the last one may be waiting to be written
            with blas_threads(context.budget.threads):
                for part in spans(plan.sketch_rows, 2048):
                    piece = total["sketch"][part] - np.outer(
                        total["ones"][part].astype(precision), raw_mean.astype(precision)
                    )
                    add_gram(gram, self.features.whitening.rows(piece))
            del total
            context.record("sketch-gram", _Rounds(gram, round_ + 1, rounds).to_state())
            context.journal.discard(context.scope + name)
        mirror_upper(gram)
        return gram

    def _precision(self, weight: float, alpha: float) -> Precision:
        """Float32 serves if its errors, magnified by the whitening and summed over the rows, stay below the penalty."""
        lower = self.features.whitening.lower
        gain = 1.0 if lower is None else float(lower.diagonal().max(initial=1))
        fine = (
            self.features.fast_in_float32 and (3e-7 * gain) ** 2 * weight < 0.1 * alpha and 1e-7 * weight < 30 * alpha
        )
        return np.float32 if fine else np.float64

    def _solve_rows(self, context: Context, problem: Ridge, pull: Array) -> Solution:
        self._gram = None
        with context.progress.stage("preconditioner"):
            arguments = self.features.basis, self.size, self.offset
            sums = sum_blocks(
                context, problem.rows, _first_pass, *arguments, row_seconds=self._row_seconds, checkpoint="sums"
            )
            system = _System(context, self, problem, sums, pull)
            shifts = system.shifts
            precision = self._precision(system.weight, shifts.min())
            raw_mean = sums["products"][:, 0] / system.weight if self.intercept else np.zeros(self.size)
            gram = self._sketched_gram(context, problem.rows, raw_mean, precision)
            system.use(ShiftedInverse(gram, shifts + EPSILON * np.trace(gram), context.budget.threads))
        reference = np.linalg.norm(system.right, axis=0)
        if (state := resumed(context, "cg", cg.CGState)) is None:
            goal = problem.tol * reference
            if problem.gap is not None:  # every CG step lowers the objective, so a loose solve is safe
                goal = np.clip(np.sqrt(problem.gap * shifts), 1e-4 * reference, 0.1 * reference)
            state = cg.start(np.zeros(system.right.shape), system.right, goal, precision is np.float32)
        state = iterate(context, system, state, problem.max_steps, problem.tol)
        if problem.gap is None:
            self._gram = gram if not system.mean.any() else self._uncentred(gram, system)
        return Solution(
            coefficients=state.best,
            intercept=system.centre - system.mean @ state.best + np.resize(self.offset, len(shifts)),
            residual=relative(state.best_norm, reference),
            gap=relative(state.best_norm**2, shifts * system.weight),
            converged=state.best_norm <= state.goal,
            signal=over_penalty(system.squares - np.einsum("ij,ij->j", system.right, state.best), shifts),
            steps=max(state.steps, 1),
            history=state.history * problem.tol,
        )

    def _uncentred(self, gram: Array, system: _System) -> Array:
        del system._inverse  # its room goes to the new matrix; the old one may be waiting in a checkpoint
        uncentred = np.outer(system.weight * system.mean, system.mean)
        uncentred += gram
        return uncentred
