"""The driver's side of projected CG over regions. It holds the scalars, and takes the steps of ``_linalg/cg.py``."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._linalg.convergence import Convergence, Turn
from krr_dask._operators.accuracy import RESIDUAL_ERROR, STEP_ERROR, Digits
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import cg_progress
from krr_dask._solvers.exact.regions import vectors
from krr_dask._solvers.exact.regions.preconditioner import RegionNeighbors
from krr_dask._solvers.exact.regions.products import CheckedRows, Multiplied, Operand, Product, RegionTrees
from krr_dask._solvers.exact.regions.rounds import Rounds, Spread
from krr_dask._types import Array, Precision

_log = logging.getLogger("krr_dask")
_CHECKPOINT = "region-cg"
#: Checkpoints of vectors that are held lie at least so many times their own cost apart.
_CHECKPOINT_SPACING = 25


@dataclass(frozen=True, kw_only=True)
class Scalars(Convergence):
    """All that the driver holds of CG. The last axis of each array is that of the targets."""

    #: The norms of the right-hand sides, of the running residuals, and of the solutions at the last true residual.
    reference: Array = stored("reference")
    norms: Array = stored("norms")
    solution_norms: Array = stored("solution_norms")
    #: Of the best solution: its remainder along the basis, its product with the right, and the error of its sums.
    projection: Array = stored("projection")
    signal: Array = stored("signal")
    error_bound: Array = stored("error_bound")
    #: The *normals* are the preconditioned basis, once for each inverse. These are their products with it and
    #: with the conjugates.
    normals_by_basis: Array = stored("normals_by_basis")
    normals_by_conjugate: Array = stored("normals_by_conjugate")
    #: Of the last exact product: the tree's order, the rows that were checked, and their error over the allowance.
    order: int = stored("order", 0)
    checked_rows: int = stored("checked_rows", 0)
    excess: float = stored("excess", 0.0)


@dataclass(frozen=True)
class _Folders(Record):
    """The names under which a checkpoint's vectors are saved."""

    iterate: str = stored("iterate")
    normals: str = stored("normals")
    exact: str | None = stored("exact", None)


@dataclass(frozen=True)
class RegionSystem:
    """The system, its preconditioner, and the number of the inverse that serves each target."""

    trees: RegionTrees
    neighbors: RegionNeighbors
    shifts: Array
    inverse_numbers: Array


class RegionCG:
    """One run of CG, from a checkpoint if there is one."""

    scalars: Scalars
    iterate: Spread
    _normals: Spread

    def __init__(self, context: Context, rounds: Rounds, system: RegionSystem, tol: float) -> None:
        self._context, self._rounds, self._system, self._tol = context, rounds, system, tol
        self._regions = system.trees.layout.regions
        self.digits = Digits()
        #: The last exact product, and the folders of the last checkpoint.
        self._exact: Spread | None = None
        self._saved: list[str | None] = []
        self._due = 0.0
        if not self._resumed():
            self._start()

    def _resumed(self) -> bool:
        state = self._context.load(_CHECKPOINT)
        if state is None:
            return False
        folders = _Folders.from_state(state)
        iterate = self._rounds.reopened(folders.iterate, vectors.Iterate)
        normals = self._rounds.reopened(folders.normals, vectors.Vectors)
        if iterate is None or normals is None:
            _log.warning("The vectors in %s are missing or damaged, so the steps begin again.", self._rounds.folder)
            return False
        self.iterate, self._normals = iterate, normals
        self._exact = None if folders.exact is None else self._rounds.reopened(folders.exact, Product)
        self.scalars, self.digits = Scalars.from_state(state), Digits.from_state(state)
        self._saved = [folders.iterate, folders.normals, folders.exact]
        return True

    def _start(self) -> None:
        rounds, regions = self._rounds, self._regions
        projection = np.sum(rounds.read(vectors.right_projection, [regions]), axis=0)
        self.iterate, squares = rounds.run(partial(vectors.started, projection=projection), [regions])
        terms, copies = len(projection), len(self._system.neighbors.inverses)
        repeated, _ = rounds.run(partial(vectors.terms_as_residuals, copies=copies), [regions])
        inverse_of = {column: column // terms for column in range(terms * copies)}
        self._normals, _, normals_by_basis = self._system.neighbors.apply(rounds, repeated, inverse_of)
        norms = np.sqrt(np.sum(squares, axis=0))
        zeros = np.zeros(len(norms))
        self.scalars = Scalars.at_start(
            norms,
            self._tol * norms / (1 + RESIDUAL_ERROR),
            np.float32,
            reference=norms,
            solution_norms=zeros,
            projection=projection,
            signal=zeros,
            error_bound=zeros,
            normals_by_basis=normals_by_basis,
            normals_by_conjugate=np.zeros((terms * copies, len(norms))),
            norms=norms,
        )

    def _checkpoint(self) -> None:
        """Save the vectors if that is due, and remove the files that nothing needs any more."""
        context, rounds = self._context, self._rounds
        started = time.monotonic()
        if (context.journal.lasting or context.runner.remote) and started >= self._due:
            self.iterate, self._normals = rounds.saved(self.iterate), rounds.saved(self._normals)
            self._exact = self._exact and rounds.saved(self._exact)
            self._saved = self._names()
            folders = _Folders(*self._saved)  # type: ignore[arg-type]
            context.record(_CHECKPOINT, self.scalars.to_state() | self.digits.to_state() | folders.to_state())
            context.journal.flush()
            self._due = started + _CHECKPOINT_SPACING * (time.monotonic() - started)
        rounds.remove_all_but([*self._saved, *self._names()])

    def _names(self) -> list[str | None]:
        return [self.iterate.name, self._normals.name, self._exact.name if self._exact else None]

    def _along_normals(self, along_basis: Array) -> Array:
        """Return the multiples of the normals that cancel these products with the basis."""
        terms = len(along_basis)
        multiples = np.zeros(self.scalars.normals_by_conjugate.shape)
        for column, number in enumerate(self._system.inverse_numbers):
            normals = slice(number * terms, (number + 1) * terms)
            multiples[normals, column] = (
                np.linalg.pinv(self.scalars.normals_by_basis[:, normals]) @ along_basis[:, column]
            )
        return multiples

    def _direction(self, running: Array) -> Operand:
        system = self._system
        inverse_of = {int(column): int(system.inverse_numbers[column]) for column in np.flatnonzero(running)}
        steered, by_conjugate, along_basis = system.neighbors.apply(self._rounds, self.iterate, inverse_of)
        along_normals = self._along_normals(along_basis)
        along_last = by_conjugate - np.sum(along_normals * self.scalars.normals_by_conjugate, axis=0)
        make = partial(vectors.direction, along_normals=along_normals, along_last=along_last)
        measure = partial(vectors.step_measures, shifts=system.shifts)
        return Operand(make, [self.iterate, steered, self._normals], measure)

    def _step(self, running: Array) -> None:
        scalars, trees = self.scalars, self._system.trees
        operand = self._direction(running)
        checked = CheckedRows.drawn(trees.layout, scalars.precision, 2 * scalars.steps)

        def attempt(digits: int, tiles: Precision) -> tuple[Multiplied, float]:
            made = trees.multiply(operand, checked, digits, tiles)
            projected_squares = made.measures[3] - np.sum(made.measures[4:] ** 2, axis=0)
            return made, made.excess(STEP_ERROR * np.sqrt(np.maximum(projected_squares, 0)))

        self.digits, made = self.digits.raised_until_passed(scalars.precision, attempt)
        curvatures, slopes, squares = made.measures[:3]
        has_curvature = curvatures > 0
        curvatures = np.where(has_curvature, curvatures, np.inf)
        lengths = slopes / curvatures
        work = partial(
            vectors.stepped,
            shifts=self._system.shifts,
            projection=made.measures[4:],
            lengths=lengths,
            curvatures=curvatures,
        )
        self.iterate, reports = self._rounds.run(work, [self._regions, self.iterate, made.product, self._normals])
        totals = np.sum(reports, axis=0)
        norms = np.sqrt(totals[0])
        distances = lengths * np.sqrt(squares)
        scalars = scalars.after_step(norms, np.flatnonzero(running), has_curvature[running], distances[running])
        self.scalars = scalars.replace(norms=norms, normals_by_conjugate=totals[1:])

    def _exact_product(self, allowed: Array) -> Multiplied:
        """Multiply by the solution. After a small change since the last time, fewer digits for that may do."""
        scalars, trees = self.scalars, self._system.trees
        measure = partial(vectors.residual_measures, shifts=self._system.shifts)
        operand = Operand(vectors.solution, [self.iterate], measure)
        checked = CheckedRows.drawn(trees.layout, np.float64, 2 * scalars.steps + 1)

        def attempt(digits: int, tiles: Precision, earlier: Spread | None = None) -> tuple[Multiplied, float]:
            made = trees.multiply(operand, checked, digits, tiles, earlier)
            return made, made.excess(allowed)

        if self._exact is not None:
            share = np.max(np.sqrt(scalars.moved) / np.maximum(scalars.solution_norms, 1e-300))
            digits = self.digits.for_change(share)
            if digits is not None:
                made, excess = attempt(digits, np.float64, self._exact)
                if excess <= 1:
                    return made
        self.digits, made = self.digits.raised_until_passed(np.float64, attempt)
        self.scalars = scalars.replace(order=made.order)
        return made

    def _replace_residual(self, turn: Turn) -> None:
        allowed = RESIDUAL_ERROR * self.scalars.goal
        made = self._exact_product(allowed)
        self._exact = made.product
        scalars = self.scalars
        projection = made.measures[2:]
        work = partial(vectors.with_true_residual, shifts=self._system.shifts, projection=projection)
        replaced, reports = self._rounds.run(work, [self._regions, self.iterate, made.product])
        norms, drift = np.sqrt(np.sum(reports, axis=0))
        judged, restarted, improved = scalars.after_true_residual(turn, norms[scalars.open], drift[scalars.open])
        is_restarted, is_improved = (np.isin(np.arange(len(norms)), columns) for columns in (restarted, improved))
        settling = partial(vectors.settled, is_restarted=is_restarted, is_improved=is_improved)
        self.iterate, _ = self._rounds.run(settling, [replaced])
        self.scalars = judged.replace(
            norms=norms,
            solution_norms=np.sqrt(made.measures[1]),
            projection=np.where(is_improved, projection, scalars.projection),
            signal=np.where(is_improved, made.measures[0], scalars.signal),
            error_bound=np.where(is_improved, made.direct.errors(made.checked_sums), scalars.error_bound),
            normals_by_conjugate=np.where(is_restarted, 0.0, scalars.normals_by_conjugate),
            checked_rows=len(made.checked_sums),
            excess=made.excess(allowed),
        )

    def finish(self, max_steps: int) -> None:
        """Go on until no column is open."""
        progress = self._context.progress
        progress.resumed(self.scalars.steps, "iteration")
        while self.scalars.open.any():
            turn = self.scalars.turn(self.scalars.norms, max_steps)
            if turn.is_step:
                self._step(turn.running)
            else:
                self._replace_residual(turn)
            self._checkpoint()
            detail, share = cg_progress(self.scalars, self._tol)
            if detail:
                progress.update(detail, share)
