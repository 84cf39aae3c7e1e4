"""From the data and the settings to a plan."""

import logging

import numpy as np

from krr_dask._data.location import Location
from krr_dask._plan.choice import choose
from krr_dask._plan.sizes import Plan, Shape
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._training.problem import Data
from krr_dask.errors import InputError
from krr_dask.kernels import Kernel

_log = logging.getLogger("krr_dask")
_NEWTON_SOLVES = 12


def shape_of(
    data: Data, settings: Settings, penalties: int = 1, folds: int = 0, tuned: bool = False
) -> tuple[Kernel, Shape]:
    """The kernel and the sizes to plan with. Reads one block if the kernel is a feature map."""
    rows, outputs = data.rows, data.outputs
    kernel = settings.make_kernel(rows.features)
    for name in ("alpha", "lam"):
        if isinstance(penalty := getattr(settings, name), list) and len(penalty) not in (1, outputs):
            raise InputError(f"{name} has {len(penalty)} values for {outputs} targets. Give one, or one for each.")
    if settings.kernel == "precomputed" and (rows.features != rows.count or settings.standardize):
        raise InputError(
            f"A precomputed kernel must be a square matrix, and cannot be standardised; got {rows.count} x "
            f"{rows.features}."
        )
    width = None
    if (feature_map := kernel._feature_map()) is not None:
        width = rows.features if settings.kernel == "linear" else feature_map(rows.block(0).X[:2]).shape[1]
    solves = 1 + max(folds, tuned)
    if not settings.is_ridge:
        solves, outputs, penalties, folds = _NEWTON_SOLVES * outputs * (1 + folds * penalties), 1, 1, 0
    entry = kernel._entry_seconds(rows.row_bytes / 8)
    largest = int(np.diff(rows.offsets).max())
    return kernel, Shape(
        rows.count,
        rows.features,
        outputs,
        rows.row_bytes,
        largest,
        rows.in_memory,
        entry,
        width,
        penalties,
        solves,
        folds,
    )


def make_plan(context: Context, kernel: Kernel, settings: Settings, shape: Shape) -> Plan:
    scratch = context.scratch if settings.work_dir is None else Location.of(settings.work_dir)
    plan = choose(kernel, settings, shape, context.budget, scratch.free_bytes())
    chose_to_store = plan.tiles == "zarr" and settings.tiles == "auto" and settings.tile_dir is None
    if chose_to_store and not context.runner.sees(scratch):
        _log.info("The workers cannot see %s, so tiles are recomputed and not stored.", scratch)
        plan = choose(kernel, settings.replace(tiles="recompute"), shape, context.budget, scratch.free_bytes())
    return plan
