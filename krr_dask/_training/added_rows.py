"""Adding rows to a ridge model, with its kernel, penalty, scaling and any centres kept."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.rows import Block, Deferred, Rows, dense
from krr_dask._linalg.bordered import Bordered
from krr_dask._model.basis import KernelBasis, held
from krr_dask._model.model import Model
from krr_dask._model.posterior import MOST_COMPONENTS
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.passes import join
from krr_dask._settings import Settings
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.choice import METHODS, serving_route
from krr_dask._solvers.features.base import WhitenedFeatures, Whitening
from krr_dask._solvers.features.one_pass import OnePassSolver
from krr_dask._solvers.features.routes import FeaturePlan
from krr_dask._solvers.method import Plan
from krr_dask._training import factor_cache
from krr_dask._training.fit import finish
from krr_dask._training.fit_plan import plan_fit, request_for
from krr_dask._training.problem import Data, prepared
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError
from krr_dask.kernels._bound import Space

#: A factor is extended by up to this share of its rows, and so many times, before a fresh one is quicker.
_MOST_ADDED, _MOST_PANELS = 0.3, 200


def on_growable_route(context: Context, data: Data, settings: Settings) -> Settings:
    """Return the settings for a first fit to which rows will be added, or refuse if its route cannot add them."""
    request = replace(request_for(context, data, settings), rows_follow=True)
    route = serving_route(request)
    return settings if route == settings.route else settings.replace(route=route)


def require_growable(model: Model) -> None:
    """Raise an ``InputError`` that says what to do instead, unless rows can be added to the fitted model."""
    if not model.settings.is_ridge or model.kernel.traits.precomputed or "kernel_weights" in model.arrays:
        raise InputError(
            "partial_fit needs the squared loss, and neither a precomputed kernel nor weights_per_target. Call fit "
            "with all the rows."
        )
    if model.arrays.keys() & {"targets", "target_sums"}:
        return
    route = model.facts.route
    components = len(model.coefficients)
    if not model.kind.is_dual and "gram" not in model.arrays and components > MOST_COMPONENTS:
        fix = "route='gram' and fewer" if model.facts.approximate else "fewer, or with solver='cg'"
        raise InputError(
            f"With {components:,} components, this model kept no sums of its rows to add to: those are kept for up to "
            f"{MOST_COMPONENTS:,}. Fit it with {fix}."
        )
    if not model.kind.is_dual and not METHODS[model.facts.solver].supports(route, Capability.ADDED_ROWS):
        cause = Capability.ADDED_ROWS.refusal.format(subject=f"the {route} route")
        raise InputError(f"{cause} Fit the model again with route='gram'.")
    raise InputError("This model is from a release that kept too little to add rows to it. Fit it again.")


@dataclass(frozen=True)
class _Part(Deferred):
    """A block at another place, perhaps with other labels, and as sparse or dense as the model's rows."""

    rows: Rows
    start: int
    is_sparse: bool
    labels: tuple[Array, Array] | None

    def load(self) -> Block:
        block = self.rows.block(0)
        X = sparse.csr_matrix(block.X) if self.is_sparse else dense(block.X)
        return Block(self.start, X, *(self.labels or (block.y, block.w)))


def _all_rows(model: Model, new: Rows) -> Rows:
    """Return an exact model's training rows, followed by the new ones."""
    assert isinstance(model.basis, KernelBasis)
    old = model.basis.centers
    y = model.arrays["targets"]
    w = model.arrays["weights"]
    parts = []
    y = model.settings.transform.inverse(y) if model.settings.transform else y
    is_sparse = sparse.issparse(old.block(0).X)
    for rows, before in ((old, 0), (new, old.count)):
        for number, part in enumerate(rows.parts):
            bounds = rows.offsets[number : number + 2]
            span = slice(*bounds.tolist())
            alone = rows.replace(parts=[part], offsets=bounds, steps=())
            parts.append(_Part(alone, before + span.start, is_sparse, None if before else (y[span], w[span])))
    if old.in_memory and new.in_memory:
        whole = join([part.load() for part in parts])
        return rows_from_arrays(whole.X, whole.y, whole.w)
    width = (old.sparse_width or 1.0) if is_sparse else None
    return Rows(parts, np.append(old.offsets, old.count + new.offsets[1:]), new.features, new.targets, width)


def _exact_plans(context: Context, model: Model, data: Data, settings: Settings, earlier: object) -> list[Plan]:
    """Plan the refit. A dense model stays so while its factor can be extended, and no exact one is approximated."""
    fits = isinstance(earlier, Bordered) and len(earlier.panels) < _MOST_PANELS
    if fits and data.rows.count <= (1 + _MOST_ADDED) * len(model.coefficients):
        with suppress(BudgetError):
            plans = plan_fit(context, data, settings.replace(solver="dense"))
            return [replace(plan, reason="the factor of the earlier rows could be extended") for plan in plans]
    return plan_fit(context, data, settings.replace(solver="exact") if settings.solver == "auto" else settings)


def _exact(context: Context, model: Model, data: Data, settings: Settings, name: str) -> Model:
    """Refit an exact model on all the rows, from its cached factor and its coefficients where they help."""
    data = replace(data, rows=_all_rows(model, data.rows))
    earlier = factor_cache.pop(model)
    plans = _exact_plans(context, model, data, settings, earlier)
    with prepared(context, data, settings, plans, name) as (context, problem):
        solver = problem.solver(context)
        start = None
        if problem.plan.method.name == model.facts.solver:
            solver.cached_factor = earlier
        del earlier
        if problem.plan.iterates:
            start = np.pad(model.coefficients, [(0, data.rows.count - len(model.coefficients)), (0, 0)])
        return finish(context, problem, solver, model.alpha, start)


def _features(model: Model) -> WhitenedFeatures:
    """Return the whitened features that the model was fitted on."""
    arrays, basis = model.arrays, model.basis
    whitening = Whitening(arrays["amplitude"][0], arrays.get("whitener"))
    size = len(arrays["gram"])
    if not isinstance(basis, KernelBasis):
        return WhitenedFeatures(basis, whitening, size, basis.entry_seconds)
    used = KernelBasis(basis.kernel, held(basis.centers.block(0).X[arrays["kept"]]))
    return WhitenedFeatures(used, whitening, size, basis.entry_seconds, full=basis, kept=arrays["kept"])


def _summed(context: Context, model: Model, data: Data, settings: Settings, name: str) -> Model:
    """Refit a model of features, by adding the sums of the new rows to those that it keeps."""
    features = _features(model)
    same = settings.replace(solver=model.facts.solver, route="gram", n_components=features.size)
    if features.full is not None:
        same = same.replace(centers=features.full.centers.block(0).X)
    plan = plan_fit(context, data, same, Work(folds=1, share=1, divided=True))[0]
    assert isinstance(plan, FeaturePlan) and issubclass(plan.solver, OnePassSolver)
    quiet = settings.replace(solver=model.facts.solver)
    with prepared(context, data, quiet, [replace(plan, reason=model.facts.reason)], name) as (context, problem):
        solver = plan.solver(context, problem.training, features, plan.passes)
        solver.continue_from(model.arrays)
        survey = replace(problem.survey, active=problem.survey.active + int(model.arrays["active_rows"][0]))
        return finish(context, replace(problem, survey=survey), solver, model.alpha)


def grown(context: Context, model: Model, rows: Rows, operational: dict[str, object]) -> Model:
    """Return the model with the rows added. ``operational`` has the settings that say how that fit runs."""
    if rows.targets != len(model.alpha):
        raise InputError(f"y has {rows.targets} targets, but the model has {len(model.alpha)}. Give it the same.")
    settings = model.settings.replace(**operational, lam=None, alpha=model.alpha.tolist())
    data = Data(rows, grows=True, space=Space(model.features, model.scaler))
    stride = math.ceil(len(model.coefficients) / 500)
    name = digest(model.facts.n_train, model.coefficients[::stride, 0].tolist())
    refit = _exact if model.kind.is_dual else _summed
    later = refit(context, model, data, settings, name)
    facts: dict[str, object] = {"n_train": model.facts.n_train + rows.count}
    if model.facts.tuning:
        facts["tuning"] = model.facts.tuning
    learned = {key: array for key, array in model.arrays.items() if key == "importances" or key.startswith("spread_")}
    given = settings.replace(alpha=model.settings.alpha) if model.settings.lam is None else settings
    return replace(later, settings=given, facts=later.facts.model_copy(update=facts), arrays=later.arrays | learned)
