"""Which rows and which likelihood a given kernel's open numbers are learned from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._settings import Search, Settings
from krr_dask._solvers.method import Plan
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._training.problem import Data, Problem
from krr_dask._tuning import marginal_likelihood
from krr_dask._tuning.likelihood import learning
from krr_dask._tuning.likelihood.hyperparameters import Hyperparameters
from krr_dask._tuning.likelihood.learning import EXACT_ROWS, Estimate
from krr_dask._tuning.marginal_likelihood import SAMPLE_ROWS, weighted_sample, without_far_rows
from krr_dask._tuning.outcome import warn
from krr_dask._tuning.path import given_grid
from krr_dask.errors import InputError
from krr_dask.kernels._bound import Space


def all_rows(context: Context, problem: Problem) -> Block:
    """Return the rows that have weight, on the driver."""
    return join([part.relevant() for _, (part,) in over_blocks(context, problem.rows, list)])


@dataclass(frozen=True)
class Estimation:
    """What a likelihood is to learn before a given kernel is tuned or fitted."""

    data: Data
    #: With the kernel's columns by position.
    settings: Settings
    search: Search
    plan: Plan

    @property
    def _learns_kernel(self) -> bool:
        return isinstance(self.settings.length_scale, str) or self.settings.nu == "auto"

    @property
    def _gains_from_all(self) -> bool:
        """Whether all the rows are worth using unasked, as for an exact fit that can follow a short range."""
        shape = self.plan.request.shape
        geometry = shape.kernel.geometry
        few = shape.features <= MOST_DIMENSIONS and shape.rows > SAMPLE_ROWS and not self.plan.method.approximate
        return self._learns_kernel and bool(geometry and (self.settings.coordinates or few))

    @property
    def _lacks_memory(self) -> bool:
        request = self.plan.request
        return not self.settings.coordinates and learning.needed_bytes(request) >= request.budget.driver

    @property
    def uses_all_rows(self) -> bool:
        if self.search.by_likelihood:  # scattered entries of a stored matrix are too slow to reach
            shape = self.plan.request.shape
            return shape.kernel.matrix is None or shape.rows <= EXACT_ROWS
        return self._gains_from_all and not self._lacks_memory

    @property
    def _is_of_scales_alone(self) -> bool:
        """Whether just the scales of a named kernel are sought, in the plain model of a sample."""
        settings = self.settings
        is_plain = settings.nu != "auto" and settings.signal_variance is None and not self.data.has_noise
        is_named = not settings.family.composed and settings.length_scale in ("auto", "per_feature")
        return is_plain and is_named and not self.uses_all_rows

    @property
    def _is_needed(self) -> bool:
        return self._learns_kernel or self.search.by_likelihood

    def _numbers(self) -> int:
        return learning.open_numbers(self.settings, Space(self.data.rows.features), self.search.by_likelihood)

    def seconds(self) -> float:
        """Return the time that it takes. What cannot be learned is refused here."""
        request = self.plan.request
        if self.search.by_likelihood and not request.shape.kernel.positive_definite:
            raise InputError("cv='likelihood' needs a positive definite kernel, to be a covariance. Use another cv.")
        rows = request.shape.rows if self.uses_all_rows else min(request.shape.rows, SAMPLE_ROWS)
        if not self._is_of_scales_alone:
            return learning.seconds(request, rows, self._numbers()) if self._is_needed else 0.0
        factorising = rows / costs.FLOPS / request.budget.threads
        evaluation = rows**2 * (factorising + costs.LIKELIHOOD_ENTRY + 3 * request.shape.kernel.entry_seconds)
        further = costs.EACH_SCALE_EVALUATIONS if self.settings.length_scale == "per_feature" else 0
        return evaluation * (costs.ONE_SCALE_EVALUATIONS + further)

    def warn_of_sample(self) -> None:
        if self.search.by_likelihood and not self.uses_all_rows:
            warn(f"The penalty is learned from {EXACT_ROWS:,} rows of the stored matrix. To use all, give another cv.")
        elif self._gains_from_all and not self.uses_all_rows:
            warn("The scale is learned from a sample, since all the rows do not fit in memory_limit. Raise it.")

    def run(self, context: Context, problem: Problem) -> Estimate:
        if not self._is_needed:
            return Estimate(np.zeros(0), np.zeros(0))
        with context.progress.stage("length scales"):
            if self._is_of_scales_alone:
                return marginal_likelihood.learned_scales(context, problem)
            given = given_grid(problem, self.search) if self.search.by_likelihood else None
            alpha = None if given is None else float(given.alphas[0])
            if self.uses_all_rows:
                return learning.estimated(
                    context, problem, all_rows(context, problem), self.search.by_likelihood, alpha
                )
            if self.search.by_likelihood:
                found = learning.estimated(context, problem, weighted_sample(context, problem, EXACT_ROWS), True, alpha)
                return found.replace(log_likelihood=None)
            block = without_far_rows(weighted_sample(context, problem, SAMPLE_ROWS))
            return learning.estimated(context, problem, block).replace(noise=0.0, log_likelihood=None)

    def changes(self, found: Estimate, space: Space) -> dict[str, Any]:
        """Return the changes to the settings that give the kernel what was learned."""
        settings = self.settings
        if found.point is None and not settings.family.composed and len(found.scales):
            is_one = settings.length_scale == "auto"
            return {"length_scale": float(found.scales[0]) if is_one else found.scales.tolist()}
        point = np.log(found.scales) if found.point is None else found.point
        return Hyperparameters(settings, space, self.search.by_likelihood, center=found.center).changes(point)
