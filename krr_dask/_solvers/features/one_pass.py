"""Solvers that reduce the rows to one small summary, which then serves every penalty and fold."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, Step
from krr_dask._linalg.factor import CHOLESKY_PENALTIES, EPSILON, add_gram, mirror_upper, solve_by_eigen, solve_shifted
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.parts import FeatureGram, Part
from krr_dask._records import stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._runtime.stages import once
from krr_dask._solvers.base import RidgeProblem, Solution, over_penalty, per_column, ranks_between, relative
from krr_dask._solvers.features.base import FeatureSolver, WhitenedFeatures, Whitening
from krr_dask._tiles.base import spans
from krr_dask._types import Array, State

#: Rows that go into the Gram matrix or the QR factor at once.
PIECE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class RowSums(Part):
    """What a model keeps of its rows' summary beside the features' Gram matrix, so that rows can be added."""

    is_optional = True

    #: For each target: its offset, its column above the targets' corner, its entry of a diagonal that stands in for
    #: that corner, and the summary's rounding error.
    of_targets: Array = stored("target_sums")
    #: The number of rows with weight, as an array of one number.
    active_rows: Array = stored("active_rows")
    #: The first row of a Gram summary, or else the features' corner of a QR summary.
    totals: Array | None = stored("totals", None)
    triangle: Array | None = stored("triangle", None)


def weighted_pieces(
    blocks: Iterable[Block], features: WhitenedFeatures, offset: Array, linear: Array, step: int
) -> Iterator[Array]:
    """Yield ``sqrt(w) [1, Phi, y]``, ``step`` rows at a time, and add ``[1, Phi]' block.linear`` to ``linear``."""
    size = features.size
    for block in map(Block.relevant, blocks):
        if len(block) == 0:
            continue
        if block.linear is not None:
            raw = features.basis.tile(block.X).products(np.empty((size, 0)), block.linear)[1]
            linear += np.vstack([block.linear.sum(axis=0), features.whitening.products(raw)])
            block = block.take(block.w > 0)
        for rows in spans(len(block), step):
            piece = np.empty((rows.stop - rows.start, 1 + size + block.y.shape[1]))
            piece[:, 0] = 1
            piece[:, 1 + size :] = block.y[rows] - offset
            piece[:, 1 : 1 + size] = features.whitening.rows(features.basis.tile(block.X[rows]).matrix())
            if np.any(block.w[rows] != 1):
                piece *= np.sqrt(block.w[rows, None])
            yield piece


def _gram_summary(blocks: Iterable[Block], features: WhitenedFeatures, offset: Array, targets: int) -> State:
    order = 1 + features.size + targets
    gram = np.zeros((order, order))
    linear = np.zeros((1 + features.size, targets))
    for piece in weighted_pieces(blocks, features, offset, linear, PIECE_ROWS):
        add_gram(gram, piece)
    return {"matrix": gram, "linear": linear}


class OnePassSolver(FeatureSolver):
    """A solver that works from a summary of ``sqrt(w) [1, Phi, y]``, whose leading column gives the intercept."""

    #: The task that reduces some blocks to a summary, and the features as they were sent to the workers.
    _summarise: Any
    _shared: Any = None
    #: The summary of each fold's test part.
    _parts: list[State] | None = None
    #: The summary of the rows that a model has already seen.
    _earlier: State | None = None
    #: What the model keeps of the last solve's summary, so that rows can be added.
    _last_sums: RowSums | None = None

    @abstractmethod
    def _merged(self, first: State, second: State) -> State:
        """Return the summary of both sets of rows. It may reuse the second's arrays."""

    @abstractmethod
    def _solve(self, context: Context, summary: State, problem: RidgeProblem) -> Solution:
        """Solve the problem from the summary of its rows."""

    def _summary(self, context: Context, rows: Rows, name: str, problem: RidgeProblem, share: float = 1) -> State:
        """Return a summary that is accurate enough for the problem. About ``share`` of the rows have weight."""
        return self._plain_summary(context, rows, name, share)

    def _plain_summary(self, context: Context, rows: Rows, name: str, share: float) -> State:
        if self._shared is None:
            self._shared = context.runner.share(self.features)
        return self._reduced(context, rows, self._shared, name, share)

    def _reduced(self, context: Context, rows: Rows, features: Any, name: str, share: float) -> State:
        with context.progress.stage("Gram pass"):
            return reduce_blocks(
                context,
                rows,
                self._summarise,
                features,
                self.offset,
                rows.targets,
                row_seconds=share * (self._row_seconds + 2 * self.size**2 / costs.FLOPS),
                merge=self._merged,
                checkpoint=name,
                window=self.passes.window,
            )

    def _combined(self, parts: Sequence[State]) -> State:
        """Return the summary of all the parts, and leave them as they are."""
        copies = ({name: np.copy(value) for name, value in part.items()} for part in parts)
        return functools.reduce(self._merged, copies)

    def _solve_rows(self, context: Context, problem: RidgeProblem, pull: Array) -> Solution:
        if self._parts is not None and problem.rows is self.rows:
            summary = self._combined(self._parts)
            self._parts = None
        else:
            summary = self._summary(context, problem.rows, "summary", problem)
        with context.progress.stage("factorisation"):
            if self._earlier is not None:
                summary = self._merged(summary, self._earlier)
                self._earlier = None
            self._last_sums = None if problem.gap else self._model_sums(summary)
            linear = summary["linear"] + np.vstack([0 * pull[:1], pull])
            return self._solve(context, summary | {"linear": linear}, problem)

    def _model_sums(self, summary: State) -> RowSums:
        """Return what ``continue_from`` restores the summary from."""
        top, rest = np.split(summary["matrix"][:, 1 + self.size :], [1 + self.size])
        lines = self.offset, top, self._target_diagonal(rest), summary.get("rounding", 0.0)
        return RowSums(np.vstack([line * np.ones(top.shape[1]) for line in lines]), np.array([self._active_rows]))

    @abstractmethod
    def _target_diagonal(self, corner: Array) -> Array:
        """Return a diagonal that can stand in for the targets' corner of a summary, since each is fitted alone."""

    @abstractmethod
    def _restore_features(self, kept: RowSums, features: FeatureGram, corner: Array) -> None:
        """Fill in the corner of a summary that the targets have no part in, from a model's parts."""

    def continue_from(self, kept: RowSums, features: FeatureGram) -> None:
        """Include, in the next solve, the rows that the model with these parts was fitted on."""
        sums = kept.of_targets
        size = 1 + self.size
        matrix = np.zeros((size + sums.shape[1],) * 2)
        self.offset = sums[0]
        matrix[:, size:] = np.vstack([sums[1:-2], np.diag(sums[-2])])
        self._restore_features(kept, features, matrix[:size, :size])
        self._earlier = {"matrix": matrix, "linear": 0 * sums[1:-2], "rounding": sums[-1, 0]}

    def _posterior_parts(self) -> tuple[Part, ...]:
        parts = super()._posterior_parts()
        return (*parts, self._last_sums) if parts and self._last_sums else parts

    def solve_first(self, context: Context, size: int, problem: RidgeProblem, before: Solution | None) -> Solution:
        """Add each row to one running summary, with the first set that holds it."""

        def solve(inner: Context) -> Solution:
            sums: State = dict(context.load("sums") or {"rows": 0})
            done = sums.pop("rows")
            if done > size:
                done = 0
            if done < size:
                share = (size - done) / self.rows.count
                more = self._summary(inner, ranks_between(self.rows, done, size), f"from{done}", problem, share)
                sums = self._combined([sums, more]) if done else more
                context.record("sums", sums | {"rows": size})
            with context.progress.stage("factorisation"):
                return self._solve(inner, sums, problem)

        return once(context, f"rows{size}", Solution, solve)

    def solve_fold(
        self, context: Context, number: int, problem: RidgeProblem, parts: Sequence[Step] | None
    ) -> Solution:
        if parts is None:
            return super().solve_fold(context, number, problem, parts)
        if self._parts is None:
            self._parts = [
                self._summary(context, self.rows.map(part), f"part{i}", problem, 1 / len(parts))
                for i, part in enumerate(parts)
            ]
        with context.progress.stage("factorisation"):
            return self._solve(context, self._combined(self._parts[:number] + self._parts[number + 1 :]), problem)

    def _solution(
        self,
        beta: Array,
        intercept: Array,
        norms: Array,
        right: Array,
        objective: Array,
        weight: float,
        problem: RidgeProblem,
        singular: bool,
    ) -> Solution:
        shifts = problem.alphas.ravel()
        reference = np.linalg.norm(right, axis=0)
        residual = relative(norms, reference)
        return Solution(
            coefficients=beta,
            intercept=intercept + np.resize(self.offset, len(shifts)),
            residual=residual,
            gap=relative(norms**2, shifts * weight),
            converged=residual <= problem.tol,
            signal=over_penalty(objective, shifts),
            steps=1,
            history=residual.max(keepdims=True),
            least_squares=singular,
            reference=reference,
        )


class GramSolver(OnePassSolver):
    """Solves the normal equations of whitened features, whose condition is no worse than the exact system's."""

    _summarise = staticmethod(_gram_summary)
    _whitens_rows = False

    def _summary(self, context: Context, rows: Rows, name: str, problem: RidgeProblem, share: float = 1) -> State:
        """Return a summary as accurate as the tolerance needs, or a rough one for a step of Newton's method."""
        error = 10 * min(problem.tol, 1e-5) if problem.gap is None else 1e-4
        return self._summary_within(context, rows, name, share * problem.alphas.min() * error, share)

    def roughly(self, context: Context, problem: RidgeProblem, share: float) -> tuple[Solution, Array]:
        """Return a solution and its centred Gram matrix, good enough to steer by. About ``share`` of the rows count."""
        summary = self._summary_within(context, problem.rows, "summary", 0.01 * problem.alphas.min(), share)
        solution = self._solve(context, summary, problem)
        matrix = summary["matrix"]
        gram = self._gram
        self._gram = None
        sums = matrix[0, 1 : 1 + self.size]
        assert gram is not None
        if self.intercept:
            gram -= np.outer(sums, sums / (matrix[0, 0] or 1))
        return solution, gram

    def _summary_within(self, context: Context, rows: Rows, name: str, allowed: float, share: float) -> State:
        """Return a summary whose rounding error is within ``allowed``.

        Whitening the sum in place of each row halves the work, but magnifies its rounding. That rounding is
        guessed from the centres and then checked on the sum.
        """
        lower = self.features.whitening.lower
        if lower is not None and not self._whitens_rows and share * rows.count > 4 * self.size:
            gain = EPSILON * float(np.vdot(lower, lower))
            if gain * share * rows.count * self.features.mean_square < allowed and context.load(name) is None:
                summary = context.once(
                    f"{name}-late", functools.partial(self._whitened_sum, rows=rows, share=share, gain=gain)
                )
                if summary["rounding"] < allowed:
                    return summary
                del summary
                self._whitens_rows = True
        return self._plain_summary(context, rows, name, share)

    def _whitened_sum(self, context: Context, rows: Rows, share: float, gain: float) -> State:
        """Return the summary whitened after summing, with about the norm of its matrix's error as ``rounding``."""
        whitening = self.features.whitening
        inner = slice(1, 1 + self.size)
        plain = context.runner.share(dataclasses.replace(self.features, whitening=Whitening(), full=None, kept=None))
        raw = self._reduced(context, rows, plain, "summary", share)
        # Copies, since the sums may be waiting in a checkpoint.
        matrix = raw.pop("matrix").copy()
        linear = raw["linear"].copy()
        mirror_upper(matrix)
        typical = np.sqrt(np.einsum("ij,ij", matrix[inner, inner], matrix[inner, inner])) / self.size
        with blas_threads(context.budget.threads):
            whitening.rows(matrix[:, inner])
            whitening.rows(matrix.T[:, inner])
        linear[1:] = whitening.products(linear[1:])
        return {"matrix": matrix, "linear": linear, "rounding": float(gain * typical)}

    def _target_diagonal(self, corner: Array) -> Array:
        return corner.diagonal()

    def _restore_features(self, kept: RowSums, features: FeatureGram, corner: Array) -> None:
        corner[1:, 1:] = features.gram
        corner[0] = corner[:, 0] = kept.totals

    def _model_sums(self, summary: State) -> RowSums:
        return super()._model_sums(summary).replace(totals=summary["matrix"][0, : 1 + self.size].copy())

    def _merged(self, first: State, second: State) -> State:
        sums = {name: np.add(second[name], first[name], out=second[name]) for name in ("matrix", "linear")}
        return sums | {"rounding": first.get("rounding", 0.0) + second.get("rounding", 0.0)}

    def _solve(self, context: Context, summary: State, problem: RidgeProblem) -> Solution:
        alphas = problem.alphas
        matrix = summary["matrix"]
        linear = summary["linear"]
        inner = slice(1, 1 + self.size)
        shifts = alphas.ravel()
        self._gram = None
        # A sample may have no weight.
        gram = np.array(matrix[inner, inner])
        weight = matrix[0, 0] or 1.0
        sums = matrix[0, inner].copy()
        mirror_upper(gram)
        right = matrix[inner, inner.stop :] + linear[1:]
        total = matrix[0, inner.stop :] + linear[0]
        mean, centre = (sums / weight, total / weight) if self.intercept else (0 * sums, 0 * total)
        for rows in spans(self.size, 256):
            gram[rows] -= np.outer(sums[rows], mean)
        right = per_column(right - np.outer(mean, total), alphas)
        few = len(np.unique(shifts)) <= CHOLESKY_PENALTIES or not self.passes.repeated
        beta = solve_shifted(gram, right, shifts, context.budget.threads) if few else None
        singular = few and beta is None
        if beta is None:
            beta = solve_by_eigen(gram, right, shifts, context.budget.threads)
        norms = np.linalg.norm(right - gram @ beta - shifts * beta, axis=0)
        norms += summary.get("rounding", 0.0) * np.linalg.norm(beta, axis=0)
        for rows in spans(self.size, 256):
            gram[rows] += np.outer(sums[rows], mean)
        self._gram = gram
        self._totals = np.append(weight, sums)
        squares = per_column(matrix.diagonal()[inner.stop :] - total * centre, alphas)
        objective = squares - np.einsum("ij,ij->j", right, beta)
        return self._solution(
            beta, per_column(centre, alphas) - mean @ beta, norms, right, objective, weight, problem, singular
        )
