"""A Nyström fit of all the rows, which gives the cells what lies beyond their own rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._data.shuffle import drawn
from krr_dask._model.basis import KernelBasis, held
from krr_dask._model.parts import FeatureGram
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._solvers.base import RidgeProblem
from krr_dask._solvers.features.base import Passes
from krr_dask._solvers.features.nystrom import Nystrom
from krr_dask._solvers.features.one_pass import GramSolver
from krr_dask._solvers.local.partition import Partition
from krr_dask._solvers.local.records import HELD_OUT, Layout
from krr_dask._solvers.local.stage import Stage
from krr_dask._solvers.local.table import CellTable
from krr_dask._solvers.method import Training
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Precision

_TOLERANCE = 1e-4
#: With more noise than this, float32's rounding of the part's values is far below their error.
_FLOAT32_NOISE = 1e-2
_ROWS_AT_ONCE = 4000


@dataclass(frozen=True)
class _GlobalFit(Record):
    centers: Array = stored("centers")
    coefficients: Array = stored("coefficients")
    intercept: Array = stored("intercept")
    freedom: float = stored("freedom")


def _training_rows(block: Block, layout: Layout, share: float) -> Block:
    records = block.X
    is_used = (records[:, HELD_OUT] == 0) & drawn(block.index, share, 13)
    return Block(block.start, records[:, layout.X], records[:, layout.y], block.w * is_used)


def _fitted(context: Context, training: Training, alpha: float, components: int) -> _GlobalFit:
    features = Nystrom().features(context, training, components)
    solver = GramSolver(
        context, training, features, Passes(resident=False, window=context.runner.threads, repeated=False)
    )
    solution = solver.solve(context, RidgeProblem(solver.rows, np.full((1, training.rows.targets), alpha), _TOLERANCE))
    exported = solver.export(context, solution.coefficients, with_posterior=True)
    grams = [part.gram for part in exported.parts if isinstance(part, FeatureGram)]
    eigenvalues = np.maximum(np.linalg.eigvalsh(grams[0]), 0) if grams else np.full(features.size, 1e300)
    assert isinstance(exported.basis, KernelBasis)
    return _GlobalFit(
        exported.basis.centers.features_in_memory(),
        exported.coefficients,
        solution.intercept,
        float(np.sum(eigenvalues / (eigenvalues + alpha))),
    )


def global_stage(
    context: Context, training: Training, records: Rows, alpha: float, noise: float, components: int, most_rows: int
) -> tuple[Stage, float]:
    """Return a stage whose one cell holds the centres, and its degrees of freedom.

    It is fitted on about ``most_rows`` records that are not held out. ``noise`` is alpha over the mean weight.
    """
    layout = Layout(training.rows.features, training.rows.targets)
    step = partial(_training_rows, layout=layout, share=min(1.0, most_rows / training.active))
    rows = records.map(step, features=layout.features, targets=layout.targets)
    settings = training.settings.replace(fit_intercept=True, centers="uniform")
    training = replace(training, rows=rows, settings=settings, offset=np.zeros(1))
    with context.progress.stage("global part"):
        fit = once(
            context, "global", _GlobalFit, partial(_fitted, training=training, alpha=alpha, components=components)
        )
    table = np.hstack([fit.centers, np.zeros((len(fit.centers), 1 + layout.targets)), fit.coefficients])
    stage = Stage(
        kernel=training.kernel,
        layout=layout,
        partition=Partition.of_one_cell(),
        table=CellTable.over(held(table), np.array([len(table)])),
        intercepts=fit.intercept[None],
        alphas=np.full(layout.targets, alpha),
        noise=noise,
        cell_size=0,
    )
    return stage, fit.freedom


def less_global(records: Array, stage: Stage) -> Array:
    """Return the records with what a global part leaves of their targets."""
    layout = stage.layout
    records = records.copy()
    centers = next(stage.table.cells([0]))
    coefficients = centers[:, layout.after_targets(0, layout.targets)]
    precision: Precision = np.float32 if stage.noise > _FLOAT32_NOISE else np.float64
    units = np.maximum(np.abs(coefficients).max(axis=0), 1e-300)  # so that float32 has the range
    for rows in spans(len(records), _ROWS_AT_ONCE):
        tile = stage.kernel.tile(records[rows, layout.X], centers[:, layout.X], precision)
        records[rows, layout.y] -= units * tile.product(coefficients / units) + stage.intercepts
    return records


def _block_less_global(block: Block, stage: Stage) -> Block:
    return block.replace(X=less_global(block.X, stage))


def all_less_global(records: Rows, stage: Stage) -> Rows:
    return records.map(partial(_block_less_global, stage=stage))
