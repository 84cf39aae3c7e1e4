"""Adding rows to a model, with its kernel, penalty, scaling and any centres kept."""

import math
import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from krr_dask._data.checks import require_variances
from krr_dask._data.rows import Block, Rows
from krr_dask._data.transforms import Transform
from krr_dask._model.basis import BandedBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.profile import widened
from krr_dask._runtime.context import Context, digest
from krr_dask._settings import Settings
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.choice import METHODS, serving_route
from krr_dask._solvers.growth import Growth
from krr_dask._training import factor_cache
from krr_dask._training.fit import finish
from krr_dask._training.fit_plan import plan_fit, request_for
from krr_dask._training.known_noise import KnownNoise
from krr_dask._training.problem import Data, prepared
from krr_dask.errors import InputError, SettingWarning
from krr_dask.kernels._bound import Space

#: So many rows give a signal variance that is worth keeping.
_ENOUGH_FOR_SIGNAL = 200


def on_growable_route(context: Context, data: Data, settings: Settings) -> Settings:
    """Return the settings for a first fit to which rows will be added, or refuse if its route cannot add them."""
    route = serving_route(request_for(context, data, settings))
    return settings if route == settings.route else settings.replace(route=route)


def require_growable(settings: Settings, is_banded: bool) -> None:
    """Refuse the settings under which no solver can add rows."""
    if settings.family.precomputed or is_banded:
        raise InputError(
            "Rows cannot be added with a precomputed kernel or weights_per_target. Call fit with all the rows."
        )
    if settings.class_weight == "balanced":
        raise InputError(
            "class_weight='balanced' would change with every added row. Give each class a weight, or call fit with all "
            "the rows."
        )


def growth_of(model: Model) -> Growth:
    """Return the solver's way to add rows to the model, or raise an ``InputError`` that says what to do instead."""
    settings, facts = model.settings, model.facts
    require_growable(settings, isinstance(model.basis, BandedBasis))
    method = METHODS[facts.solver]
    is_plain_ridge = settings.is_ridge and not settings.classifies
    if not (is_plain_ridge or method.supports(facts.route, Capability.ADDED_ROWS_OF_ANY_LOSS)):
        cause = Capability.ADDED_ROWS_OF_ANY_LOSS.refusal.format(subject=f"the {method.name} solver")
        raise InputError(f"{cause} Call fit with all the rows, or fit with solver='local'.")
    return method.growth(model)


def _refitted(context: Context, model: Model, added: Rows, settings: Settings, signal: float | None) -> Model:
    growth = growth_of(model)
    growth.cached_factor = factor_cache.pop(model)
    settings = growth.settings(settings)
    data = Data(growth.rows(added), model.classes, grows=True, space=Space(model.features, model.scaler))
    plans = growth.plans(partial(plan_fit, context, data), settings, data.rows.count)
    stride = math.ceil(len(model.coefficients) / 500)
    model_name = digest(model.facts.n_train, model.coefficients[::stride, 0].tolist())
    with prepared(context, data, settings, plans, model_name) as (context, problem):
        survey = replace(problem.survey, active=problem.survey.active + growth.summarised_rows)
        problem = replace(problem, survey=survey, signal=signal)
        solver = growth.solver(context, problem.plan, problem.training)
        return finish(context, problem, solver, model.alpha, growth.start(problem.plan, data.rows.count))


def _weighted(block: Block, known: KnownNoise, transform: Transform | None) -> Block:
    assert block.noise is not None
    require_variances(block.noise, block.start)
    return block.replace(w=known.applied(transform.applied(block) if transform else block).w, noise=None)


def _with_noise_as_weights(model: Model, rows: Rows) -> Rows:
    """Return added rows whose weights stand for their known noise, under the model's signal variance and penalty."""
    signals, alphas = model.signal_variance, model.alpha
    is_ridge = model.settings.is_gaussian_process and model.kind is not ModelKind.STAGES or model.facts.known_noise
    if not is_ridge or np.ptp(signals) > 0 or np.ptp(alphas) > 0 or not signals[0] * alphas[0] > 0:
        raise InputError(
            "Added rows can have a noise_variance only in ridge regression with one penalty and one signal variance, "
            "both above zero. Call fit with all the rows."
        )
    known = KnownNoise(float(signals[0]), float(alphas[0]))
    return rows.map(partial(_weighted, known=known, transform=model.settings.transform))


def grown(context: Context, model: Model, rows: Rows, operational: dict[str, object], has_noise: bool = False) -> Model:
    """Return the model with the rows added. ``operational`` has the settings that say how that fit runs."""
    if model.classes is None and rows.targets != len(model.alpha):
        raise InputError(f"y has {rows.targets} targets, but the model has {len(model.alpha)}. Give it the same.")
    settings = model.settings.replace(**operational, lam=None, alpha=model.alpha.tolist())
    if has_noise:
        rows = _with_noise_as_weights(model, rows)
    signal = float(model.signal_variance[0]) if has_noise or model.facts.known_noise else None
    is_estimated = signal is not None and settings.signal_variance is None
    if is_estimated and model.facts.n_train < min(_ENOUGH_FOR_SIGNAL, rows.count + 1):
        warnings.warn(
            f"With known noise, partial_fit keeps the signal variance, {signal:.3g}, which only "
            f"{model.facts.n_train:,} rows gave. Set signal_variance, or call fit with all the rows.",
            SettingWarning,
            stacklevel=2,
        )
    later = _refitted(context, model, rows, settings, signal)
    facts: dict[str, object] = {"n_train": model.facts.n_train + rows.count}
    if model.facts.tuning:
        facts["tuning"] = model.facts.tuning
    if growth_of(model).summarised_rows:  # the survey saw only the added rows
        earlier, added = model.facts.profile, later.facts.profile
        facts["profile"] = widened(earlier, added) if earlier and added else None
    if model.facts.roles:
        facts["roles"] = model.facts.roles
    if model.settings.lam is None:
        settings = settings.replace(alpha=model.settings.alpha)
    later = replace(later, settings=settings).with_facts(**facts)
    return later.with_parts(*(part for part in model.parts if part.outlives_added_rows))
