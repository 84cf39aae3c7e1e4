"""The local solver for a given kernel: one stage, whose cells minimise the settings' own loss."""

from dataclasses import replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._settings import Settings
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver, relative
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.cell_solvers import ExactCells, TrendMoments
from krr_dask._solvers.local.posterior import CellEvidence
from krr_dask._solvers.local.records import Layout, as_records
from krr_dask._solvers.local.sizes import Sizes
from krr_dask._solvers.local.solving import solve_stage, where_files_are_seen
from krr_dask._solvers.local.stage import Stage
from krr_dask._solvers.method import Training
from krr_dask._space.clustering import cluster_count
from krr_dask._types import Array, State


def _label_sums(block: Block, classifies: bool) -> State:
    y = block.y > 0 if classifies else block.y
    return {"weight": block.w.sum(), "rows": np.count_nonzero(block.w), "targets": block.w @ y}


def prior_rows(settings: Settings, evidence: CellEvidence) -> tuple[Array, Array] | None:
    """Return targets and weights that stand for one more row, like the average of all, if cells need such a prior."""
    if not ExactCells.needs_prior(settings):
        return None
    means, row_weight = evidence.target_means, evidence.row_weight[0]
    if not settings.classifies:
        return means[None], np.array([row_weight])
    if len(means) == 1:
        return np.array([[-1.0], [1.0]]), row_weight * np.array([1 - means[0], means[0]])
    return 2 * np.eye(len(means)) - 1, row_weight * np.maximum(means, 1e-9)


def solution_from(sums: State, intercept: Array) -> Solution:
    """Return the summary of the cells' solutions. Its one row of coefficients is the stage's weights."""
    residual = np.sqrt(relative(sums["squared_residual"], sums["weight"]))
    return Solution(
        coefficients=np.ones((1, len(intercept))),
        intercept=intercept,
        residual=residual,
        gap=relative(sums["gap"], sums["weight"]),
        converged=sums["unconverged"] == 0,
        signal=sums["signal"],
        steps=1,
        history=residual.max(keepdims=True),
        least_squares=bool(sums["least_squares"][0]),
    )


def _with_values(block: Block, stage: Stage, solver: ExactCells, intercept: Array) -> Block:
    """Return the block with ``f`` filled in. Rows without weight get the intercept, as nothing reads them."""
    f = np.tile(intercept, (len(block), 1))
    needed = block.w > 0
    if needed.any():
        X = dense(block.X[needed])
        f[needed] += stage.predict(X)
        if solver.trend is not None:
            f[needed] += solver.trend.terms(X) @ solver.trend_coefficients
    return block.replace(f=f)


class LocalSolver(Solver):
    """Its solutions only sum up a stage. It keeps the stage of the last solve, whose files are its checkpoint."""

    size = 1
    _stage: Stage
    _cells: ExactCells
    _evidence: CellEvidence

    def __init__(self, training: Training, sizes: Sizes) -> None:
        self.rows = training.rows
        self._training = training
        self._sizes = sizes
        self._layout = Layout(training.rows.features, training.rows.targets)

    def _trend_coefficients(self, context: Context, records: Rows, cells: ExactCells) -> Array:
        """Return the trend's coefficients by generalised least squares, with the cells taken as independent."""
        moments = solve_stage(context, records, TrendMoments(**vars(cells)), self._sizes, 1.0, self._training.seed)
        inverses = np.linalg.pinv(moments.sums["matrices"], 1e-12, hermitian=True)
        return np.einsum("cij,cj->ic", inverses, moments.sums["right"])

    def _solve(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution:
        context = where_files_are_seen(context)
        training = self._training
        labels = sum_blocks(context, rows, _label_sums, settings.classifies)
        row_weight = labels["weight"] / labels["rows"]
        cells = ExactCells(kernel=training.kernel, layout=self._layout, alphas=alphas, settings=settings)
        self._evidence = CellEvidence(labels["targets"] / labels["weight"], np.array([row_weight]))
        if cluster_count(labels["rows"], self._sizes.cell_size) > 1:
            cells = replace(cells, prior=prior_rows(settings, self._evidence))
        records = as_records(rows)
        if training.trend is not None:
            cells = replace(cells, trend=training.trend)
            cells = replace(cells, trend_coefficients=self._trend_coefficients(context.within("trend"), records, cells))
        solved = solve_stage(context, records, cells, self._sizes, float(np.median(alphas)) / row_weight, training.seed)
        stage = solved.stage.with_outputs(0, alphas.size)
        intercept = np.average(stage.intercepts, axis=0, weights=stage.table.sizes)
        self._stage = replace(stage, intercepts=stage.intercepts - intercept)
        self._cells = cells
        return solution_from(solved.sums, intercept)

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        return self._solve(context, problem.rows, self._training.settings.replace(tol=problem.tol), problem.alphas)

    def solved(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        return self.solve(context.within(name), problem)

    def minimise_all(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution:
        return self._solve(context, rows, settings, alphas)

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        return rows.map(partial(_with_values, stage=self._stage, solver=self._cells, intercept=intercept))

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        basis = StagedBasis((self._stage,)).lasting(context)
        return Exported(basis, coefficients, (self._evidence,), self._cells.trend_coefficients)
