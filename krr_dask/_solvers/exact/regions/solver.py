"""The solver of one ridge problem by regions. The driver holds only the model that comes of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._formats.facts import TreeCheck
from krr_dask._model.basis import KernelBasis
from krr_dask._model.parts import Part, RowWeights
from krr_dask._model.trend import warn_of_dependent_terms
from krr_dask._operators.accuracy import RESIDUAL_ERROR
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import over_blocks
from krr_dask._runtime.stages import once
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver, relative
from krr_dask._solvers.exact.growth import RowTargets
from krr_dask._solvers.exact.regions import layout, vectors
from krr_dask._solvers.exact.regions.iteration import RegionCG, RegionSystem
from krr_dask._solvers.exact.regions.preconditioner import RegionNeighbors
from krr_dask._solvers.exact.regions.products import RegionTrees
from krr_dask._solvers.exact.regions.rounds import Rounds
from krr_dask._solvers.least_squares import LeastSquares
from krr_dask._solvers.method import Training
from krr_dask._solvers.preconditioners.neighbors import Neighbors, shared_shifts
from krr_dask._space.cuts import Cuts
from krr_dask._types import Array


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How a plan divides the work, and what it keeps in memory."""

    regions: int
    #: The rows that one task regroups, and each row's neighbours.
    piece_rows: int
    neighbors: int
    #: Whether memory holds the rows and CG's vectors, and whether it also holds the preconditioner.
    holds_vectors: bool
    holds_inverses: bool


@dataclass(frozen=True)
class _Outcome(Record):
    """What a solve leaves beside its solution: the fields of ``TreeCheck``, and the number of dependent terms."""

    digits: int = stored("digits")
    order: int = stored("order")
    rows: int = stored("rows")
    error: float = stored("error")
    dependent_terms: int = stored("dependent_terms")


def _labels(blocks: Any) -> list[Block]:
    return [block.without_features() for block in blocks]


class RegionSolver(Solver):
    """A column of its coefficients has one for each row, and then those of the trend. It ignores a warm start."""

    _outcome: _Outcome

    def __init__(self, training: Training, sizes: Sizes) -> None:
        self._training, self._sizes = training, sizes
        self.rows = training.rows
        self.size = training.rows.count

    def _system(self, context: Context, problem: RidgeProblem, fit: LeastSquares) -> tuple[RegionSystem, Rounds]:
        """Build the regions and the preconditioner. Return the system, and the rounds for its vectors."""
        training, sizes, rows = self._training, self._sizes, problem.rows
        geometry = training.kernel.traits.geometry
        assert geometry is not None
        folder = context.scratch / f"{context.scope}regions"

        def cut(inner: Context) -> Cuts:
            folder.remove()  # whatever is there belongs to other cuts
            with context.progress.stage("regrouping"):
                return layout.cut(inner, rows, geometry, sizes.regions, training.active)

        cuts = once(context, "cuts", Cuts, cut)
        context.journal.flush()

        def rounds(name: str, holds: bool) -> Rounds:
            return Rounds(context.runner, len(cuts), folder / name, holds)

        regions = layout.laid_out(
            context, rounds("layout", sizes.holds_vectors), rows, geometry, cuts, fit, sizes.piece_rows
        )
        shifts, inverse_numbers = shared_shifts(problem.alphas[0])
        with context.progress.stage("preconditioner"):
            building = rounds("neighbors", sizes.holds_inverses)
            neighbors = RegionNeighbors.built(building, regions, geometry, shifts, sizes.neighbors)
        stepping = rounds("vectors", sizes.holds_vectors)
        trees = RegionTrees(training.kernel, regions, stepping)
        return RegionSystem(trees, neighbors, problem.alphas[0], inverse_numbers), stepping

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        training = self._training
        context.runner.require(context.scratch)
        self.cached_factor = None
        intercept = training.settings.fit_intercept
        with context.progress.stage("reading"):
            fit = LeastSquares.of(context, problem.rows, training.trend, intercept, training.offset)
        system, rounds = self._system(context, problem, fit)
        with context.progress.stage("conjugate gradients"):
            run = RegionCG(context, rounds, system, problem.tol)
            run.finish(problem.max_steps)
            scalars = run.scalars
            unpenalised = fit.fitted + fit.orthonormal @ scalars.projection
            coefficients = np.zeros((self.size + len(unpenalised[1:]), problem.rows.targets))
            coefficients[self.size :] = unpenalised[1:]
            for index, values in rounds.streamed(vectors.coefficients, [system.trees.layout.regions, run.iterate]):
                coefficients[index] = values
        digits = run.digits.exact or run.digits.rough
        dependent_terms = len(fit.orthonormal) - fit.orthonormal.shape[1]
        self._outcome = _Outcome(digits, scalars.order, scalars.checked_rows, scalars.excess, dependent_terms)
        norms = scalars.best_norm + scalars.error_bound
        return Solution(
            coefficients=coefficients,
            intercept=unpenalised[:1].sum(axis=0),
            residual=relative(norms, scalars.reference),
            gap=norms**2 / max(fit.weight, 1e-300),
            converged=norms <= problem.tol * scalars.reference,
            signal=scalars.signal,
            steps=max(scalars.steps, 1),
            history=scalars.history * problem.tol / (1 + RESIDUAL_ERROR) if scalars.steps else np.zeros(1),
        )

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        """Solve, and remove the regions' files once the answer is safe."""

        def solved(inner: Context) -> dict[str, Any]:
            return self.solve(inner, problem).to_state() | self._outcome.to_state()

        state = context.once(name, solved)
        self._outcome = _Outcome.from_state(state)
        (context.scratch / f"{context.within(name).scope}regions").remove()
        return Solution.from_state(state)

    @property
    def _check(self) -> TreeCheck:
        outcome = self._outcome
        return TreeCheck(digits=outcome.digits, order=outcome.order, rows=outcome.rows, error=outcome.error)

    @property
    def facts(self) -> dict[str, Any]:
        return {"preconditioner": Neighbors.name, "tree_check": self._check}

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        raise NotImplementedError("it is planned only for a single fit, which scores no rows")

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        rows, training = self.rows, self._training
        weights = np.empty(rows.count)
        targets = np.empty((rows.count if with_posterior else 0, rows.targets))
        for _, blocks in over_blocks(context, rows, _labels):
            for block in blocks:
                weights[block.start : block.start + len(block)] = block.w
                if with_posterior:
                    targets[block.start : block.start + len(block)] = block.y
        parts: list[Part] = [RowWeights(weights), RowTargets(targets)] if with_posterior else [RowWeights(weights)]
        warn_of_dependent_terms(self._outcome.dependent_terms)
        of_rows, of_trend = np.split(coefficients, [self.size])
        basis = KernelBasis.checked_as(training.kernel, rows, self._check)
        return Exported(basis, of_rows, tuple(parts), of_trend if training.trend else None)
