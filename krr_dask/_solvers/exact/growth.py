"""Adding rows to an exact model: a refit of all its rows, from its factorisation or its coefficients."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.moved import MovedBlock
from krr_dask._data.rows import Rows
from krr_dask._linalg.bordered import Bordered
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model
from krr_dask._model.parts import Part, RowWeights
from krr_dask._plan.shape import Work
from krr_dask._records import stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.growth import KEPT_TOO_LITTLE, Growth, Planner
from krr_dask._solvers.method import Plan, Training
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError

#: A factor is extended by up to this share of its rows, and so many times, before a fresh one is quicker.
_MOST_ADDED, _MOST_PANELS = 0.3, 200


@dataclass(frozen=True)
class RowTargets(Part):
    """The targets of an exact model's training rows, on the scale that was fitted."""

    is_optional = True

    values: Array = stored("targets")


class ExactGrowth(Growth):
    def __init__(self, model: Model) -> None:
        if model.part(RowTargets) is None:
            raise InputError(KEPT_TOO_LITTLE)
        self._model = model

    def rows(self, added: Rows) -> Rows:
        """Return the model's training rows, followed by the new ones."""
        model = self._model
        assert isinstance(model.basis, KernelBasis)
        old = model.basis.centers
        y = model.untransformed(model.required(RowTargets).values)
        w = model.required(RowWeights).values
        is_sparse = sparse.issparse(old.block(0).X)
        parts = []
        for rows, before in ((old.replace(steps=()), 0), (added, old.count)):
            for number, part in enumerate(rows.parts):
                bounds = rows.offsets[number : number + 2]
                span = slice(*bounds.tolist())
                alone = rows.replace(parts=[part], offsets=bounds)
                parts.append(MovedBlock(alone, before + span.start, is_sparse, None if before else (y[span], w[span])))
        if old.in_memory and added.in_memory:
            whole = join([part.load() for part in parts])
            return rows_from_arrays(whole.X, whole.y, whole.w)
        offsets = np.append(old.offsets, old.count + added.offsets[1:])
        sparse_width = (old.sparse_width or 1.0) if is_sparse else None
        return Rows(parts, offsets, added.features, added.targets, sparse_width, generation=old.generation)

    def plans(self, plan: Planner, settings: Settings, rows: int) -> list[Plan]:
        """A dense model stays so while its factor can be extended, and no exact one is approximated."""
        factor = self.cached_factor
        is_extensible = isinstance(factor, Bordered) and len(factor.panels) < _MOST_PANELS
        if is_extensible and rows <= (1 + _MOST_ADDED) * len(self._model.coefficients):
            with suppress(BudgetError):
                reason = "the factor of the earlier rows could be extended"
                return [replace(found, reason=reason) for found in plan(settings.replace(solver="dense"), Work())]
        return plan(settings.replace(solver="exact") if settings.solver == "auto" else settings, Work())

    def solver(self, context: Context, plan: Plan, training: Training) -> Solver:
        solver = plan.prepare(context, training)
        if plan.method.name == self._model.facts.solver:
            solver.cached_factor = self.cached_factor
        self.cached_factor = None
        return solver

    def start(self, plan: Plan, rows: int) -> Array | None:
        coefficients = self._model.coefficients
        return np.pad(coefficients, [(0, rows - len(coefficients)), (0, 0)]) if plan.iterates else None
