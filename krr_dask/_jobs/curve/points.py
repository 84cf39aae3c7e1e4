"""Fitting and scoring a curve's training sets, each stage with checkpoints in a folder of its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from krr_dask._data.location import Location
from krr_dask._formats.identity import kernel_identity, settings_identity
from krr_dask._ingest.source import Source
from krr_dask._jobs import job_plan
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.curve.nested_fits import nested_models
from krr_dask._jobs.curve.nesting import first_rows
from krr_dask._jobs.curve.record import Point
from krr_dask._jobs.curve.scoring import scores_of
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.run import train_model
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context, digest
from krr_dask._settings import OPERATIONAL, Settings
from krr_dask._solvers.method import Plan
from krr_dask._solvers.nested import nested_plans
from krr_dask._storage.manifest import read_manifest
from krr_dask._storage.model_reading import open_model
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data, begun
from krr_dask.errors import InputError, StorageError

_log = logging.getLogger("krr_dask")


@dataclass(frozen=True)
class Fitting:
    """Fits and scores the training sets of one curve."""

    context: Context
    #: The job, with the curve's folder as its output, so that the two do not share a work folder.
    job: Job
    source: Source
    dataset: Dataset
    #: The digests of the job's data and settings.
    identity: dict[str, str]

    def _data(self, size: int, ranked: bool = False) -> Data:
        whole = self.dataset.train
        if size < whole.rows.count and self.job.settings.family.precomputed:
            raise InputError(
                "A precomputed kernel has a column for every training row, so its curve must end at all of them, and "
                "cannot take --separate."
            )
        return replace(whole, rows=first_rows(whole.rows, size, self.job.keys.seed, ranked))

    @contextmanager
    def _stage(
        self, data: Data, settings: Settings, plans: list[Plan], sizes: object
    ) -> Iterator[tuple[Context, Plan]]:
        """Open the checkpoints of one fit, and yield their context with the plan that they were begun under."""
        code = settings.family.precomputed or kernel_identity(data.kernel(settings), data.rows.block(0).X)
        content = self.identity, settings_identity(settings), code, data.rows.offsets.tolist(), sizes

        def folder(plan: Plan) -> Location:
            return self.job.work / f"fit-{digest(*content, plan.method.name, plan.route)}"

        plan = begun(plans, folder)
        with self.context.checkpointed(folder(plan), keep=True) as context:
            yield context, plan

    def _points(self, context: Context, models: list[Model], sizes: list[int]) -> list[Point]:
        return [
            Point(
                rows=size,
                solver=model.facts.solver,
                alpha=model.alpha.tolist(),
                converged=model.facts.converged,
                scores=dict(scores),
            )
            for size, model, scores in zip(sizes, models, scores_of(context, models, self.dataset), strict=True)
        ]

    def plans_alone(self, size: int) -> tuple[Data, list[Plan]]:
        data = self._data(size)
        return data, job_plan.plan_job(self.context, self.job, data, self.source)

    def can_share(self, size: int) -> bool:
        """Tell whether the solver of a set of this size can serve the smaller sets too."""
        _, plans = self.plans_alone(size)
        method = plans[0].method
        if self.dataset.train.has_noise:
            _log.info("Each size is fitted as a job of its own, since known noise gives each its own weights.")
            return False
        if not method.shares_nested_fits:
            _log.info("Each size is fitted as a job of its own, since the %s solver shares no work.", method.name)
        return method.shares_nested_fits

    def alone(self, size: int) -> tuple[Model, Point]:
        """Run the job itself on one training set, and return the model with its scores."""
        data, plans = self.plans_alone(size)
        _log.info("%s on %s rows.", "Tuning" if self.job.search else "Fitting", f"{size:,}")
        with self._stage(data, self.job.settings, plans, "alone") as (context, plan):
            model = train_model(context, self.job, data, plan)
            return model, self._points(context, [model], [size])[0]

    def _finished_model(self, location: Location) -> Model | None:
        """Return the model of this very job, if it has been run."""
        with suppress(InputError, StorageError):
            if read_manifest(location).interface.job == self.identity:
                model = open_model(location, True, self.context.budget.driver / 4, False)[0]
                _log.info("Taking the tuned kernel and penalty from %s.", location)
                return model
        return None

    def _tuned(self, size: int, finished: Location) -> tuple[Settings, Point]:
        """Return the settings that tuning chooses on the largest set, and that set's scores."""
        is_whole = size == self.dataset.train.rows.count
        model = self._finished_model(finished) if is_whole else None
        if model:
            folder = self.job.work / f"fit-{digest(self.identity, model.alpha.tolist(), 'finished')}"
            with self.context.checkpointed(folder, keep=True) as context:
                (point,) = self._points(context, [model], [size])
        else:
            model, point = self.alone(size)
        given = {name: getattr(self.job.settings, name) for name in OPERATIONAL}
        return model.settings.replace(**given, lam=None, alpha=model.alpha.tolist()), point

    def shared(self, sizes: list[int], finished: Location) -> list[Point]:
        """Fit and score all the sets with shared work.

        ``finished`` is where the job keeps its model, which saves tuning again.
        """
        settings = self.job.settings
        largest = sizes[-1]
        tuned = []
        if self.job.search is not None:
            settings, point = self._tuned(largest, finished)
            sizes = sizes[:-1]
            tuned = [point]
        if not sizes:
            return tuned
        data = replace(self._data(largest, ranked=True), refits=bool(tuned))
        plans = nested_plans(partial(plan_fit, replace(self.context, scratch=self.job.work), data), settings)
        with self._stage(data, settings, plans, sizes) as (context, plan):
            return self._points(context, nested_models(context, data, settings, plan, sizes), sizes) + tuned
