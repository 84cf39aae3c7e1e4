"""The way into tuning: choose the learner that the settings ask for, plan, and fit."""

from krr_dask._formats.identity import search_identity
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.method import Plan
from krr_dask._training.problem import Data, prepared
from krr_dask._tuning.folds import Scheme
from krr_dask._tuning.given import BandedKernel, GivenKernel
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.learner import LearnedKernel
from krr_dask._tuning.learner import KernelLearner
from krr_dask.errors import InputError


def _learner(data: Data, settings: Settings, search: Search, scheme: Scheme, start: WarmStart | None) -> KernelLearner:
    if settings.family.learned:
        return LearnedKernel(data, settings, search, scheme, start)
    if search.weights_per_target:
        return BandedKernel(data, settings, search, scheme)
    return GivenKernel(data, settings, search, scheme)


def plan_tuning(
    context: Context, data: Data, settings: Settings, search: Search, scheme: Scheme, start: WarmStart | None = None
) -> list[Plan]:
    """Return the plans of a tuned fit, the best first. What does not fit in memory is refused here."""
    return _learner(data, settings, search, scheme, start).plans(context)


def tune(
    context: Context,
    data: Data,
    settings: Settings,
    search: Search,
    scheme: Scheme,
    plans: list[Plan] | None = None,
    start: WarmStart | None = None,
) -> Model:
    """Choose what the settings leave open, and fit.

    ``plans`` are those of ``plan_tuning``, if the caller has them. The learned kernel may have a ``start``.
    """
    search, settings = search.resolved(settings, data.has_noise)
    learner = _learner(data, settings, search, scheme, start)
    extra = [search_identity(search, frozenset({"cv"})), scheme.identity, *([start.identity] if start else [])]
    with prepared(context, data, settings, plans or learner.plans(context), extra) as (context, problem):
        if problem.survey.active < 2:
            raise InputError("Tuning needs at least two rows with weight; got n_samples=1.")
        model, tuning = learner.fit(context, problem)
    return model.with_facts(tuning=tuning)
