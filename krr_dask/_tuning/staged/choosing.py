"""The choice of one stage's kernel and penalty, from its input records."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from krr_dask._data.rows import Rows
from krr_dask._linalg.threads import serial_blas
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import rows_at, sample
from krr_dask._settings import Settings
from krr_dask._solvers.local.records import HELD_OUT, Layout
from krr_dask._solvers.local.scores import has_stages
from krr_dask._specs import build, describe
from krr_dask._training.problem import Problem
from krr_dask._tuning.learned.adam import ROUND
from krr_dask._tuning.learned.descent import Descent
from krr_dask._tuning.learned.design import Design
from krr_dask._tuning.learned.earlier import EarlierKernel
from krr_dask._tuning.learned.effort import EFFORTS, Effort
from krr_dask._tuning.learned.pool import Pool, pool_rows
from krr_dask._tuning.learned.terms import Learned
from krr_dask._tuning.learned.variational import Variational, run_together
from krr_dask._tuning.staged.neighborhoods import nearest_rows
from krr_dask._tuning.staged.schedule import TRIAL_CELLS, TRIAL_ROWS, Schedule
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._bound import BoundKernel

#: The rows of each neighbourhood that a kernel is learned from.
_NEIGHBORHOOD_ROWS, _MOST_ANCHORS = 1000, 200
_COARSE_EDGE = 0.02
#: Residuals whose learned noise is this many times their signal have nothing left.
HOPELESS_NOISE = 50
#: A uniform sample may miss what the full density shows, so its noise must be this large.
_HOPELESS_IN_A_SAMPLE = 300


@dataclass(frozen=True)
class StageKernel(Record):
    description: str = stored("kernel")
    noise: float = stored("noise")
    #: The positions of the records of each trial cell, with -1 after them.
    trial_rows: Array = stored("trial_rows")

    @cached_property
    def kernel(self) -> Kernel:
        return build(json.loads(self.description), trust=False)


def bound(problem: Problem, kernel: Kernel) -> BoundKernel:
    return problem.settings.replace(kernel=kernel).bound_kernel(replace(problem.space, sparse_width=None))


def effort_for(settings: Settings, X: Array) -> Effort:
    """Return the settings' effort, with the terms that suit rows like these."""
    is_numeric = np.any((X.min(axis=0) < X) & (X.max(axis=0) > X), axis=0)
    return EFFORTS[settings.effort].in_stages(len(is_numeric), int(is_numeric.sum()))


def records_at(context: Context, records: Rows, positions: Array) -> list[Array]:
    """Return the records at each line of positions. A negative one stands for none."""
    wanted = np.unique(positions[positions >= 0])
    found = rows_at(context, records, wanted).X
    return [found[np.searchsorted(wanted, line[line >= 0])] for line in positions]


@dataclass(frozen=True)
class KernelChoice:
    """Learns a stage's kernel."""

    problem: Problem
    design: Design
    schedule: Schedule
    records: Rows
    seed: int
    #: Whether the targets are what an earlier stage left.
    is_later: bool
    #: Gives the score of a learned kernel on some cells.
    score: Callable[[Learned, list[Array]], float]
    #: The same stage's kernel in the model that the fit starts from.
    earlier: EarlierKernel | None

    @property
    def _layout(self) -> Layout:
        return Layout(self.problem.rows.features, self.problem.rows.targets)

    def _pool(self, records: Array) -> Pool:
        settings: Settings = self.problem.settings
        if has_stages(settings):  # the targets are scores already
            settings = settings.replace(loss="squared")
        return Pool.of(self._layout.block(records), settings, self.design.repeats, self.design.grouped)

    def _around(self, context: Context, learned: Learned, anchors: Array, size: int) -> Array:
        return nearest_rows(context, self.records, bound(self.problem, learned.kernel), self._layout, anchors, size)

    def _refined(self, context: Context, descent: Descent, coarse: Learned, anchors: Array) -> Learned:
        """Learn on from some anchors' neighbourhoods, and return the kernel that is the better on a few others."""
        near = self._around(context, coarse, anchors, _NEIGHBORHOOD_ROWS)
        tried = near[:TRIAL_CELLS, :TRIAL_ROWS]
        studied = np.setdiff1d(near[TRIAL_CELLS:], np.append(tried, -1))
        if len(studied) < TRIAL_ROWS:
            return coarse
        records = records_at(context, self.records, np.append(tried, studied)[None])[0]
        fine = descent.continued(self._pool(records[-len(studied) :]), self.schedule.dense_steps).run(context)
        cells = np.split(records[: -len(studied)], np.cumsum(np.sum(tried >= 0, axis=1))[:-1])
        # The cells follow the coarse kernel, which gives it an edge.
        return fine if self.score(fine, cells) < (1 + _COARSE_EDGE) * self.score(coarse, cells) else coarse

    def _by_variational_bayes(self, context: Context, pool: Pool, effort: Effort) -> Learned:
        learner = Variational(pool, effort, [self.seed, 0])
        if self.earlier is not None:
            learner.start_from(self.earlier)
        return run_together(context, [learner])[0]

    def _by_descent(self, context: Context, pool: Pool, effort: Effort, anchors: Array) -> Learned:
        """Learn from the uniform sample, unless a warm start has no steps for that, and then at the full density."""
        descent = Descent(pool, effort, self.seed)
        if self.earlier is not None:
            learned = descent.start_from(self.earlier)
        elif self.is_later:
            descent.start_narrow()
        if effort.steps:
            learned = descent.run(context)
        if not self.schedule.dense_steps or (self.is_later and learned.noise > _HOPELESS_IN_A_SAMPLE):
            return learned
        return self._refined(context.within("dense"), descent, learned, anchors)

    def learned(self, context: Context) -> StageKernel:
        size = pool_rows(self.records.count, self._layout.features)
        drawn = sample(context, self.records, size, self.seed).relevant().X
        drawn = drawn[drawn[:, HELD_OUT] == 0]
        anchors = drawn[np.random.default_rng(self.seed).permutation(len(drawn))[:_MOST_ANCHORS], self._layout.X]
        pool = self._pool(drawn)
        effort = effort_for(self.problem.settings, pool.rows.X)
        effort = replace(
            effort.warm(self.design.small_pool is not None) if self.earlier else effort, steps=self.schedule.steps
        )
        with context.progress.stage("learning the kernel"), serial_blas():
            if self.design.small_pool:
                learned = self._by_variational_bayes(context, pool, replace(effort, steps=effort.steps or ROUND))
            else:
                learned = self._by_descent(
                    context, pool, effort, anchors[-(TRIAL_CELLS + size // _NEIGHBORHOOD_ROWS) :]
                )
            trial_rows = np.zeros((0, 0), np.intp)
            if not (self.is_later and learned.noise > HOPELESS_NOISE):
                trial_rows = self._around(context, learned, anchors[: self.schedule.trial_cells], TRIAL_ROWS)
        return StageKernel(json.dumps(describe(learned.kernel)), learned.noise, trial_rows)
