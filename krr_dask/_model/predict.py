"""Applying a model to blocks of rows, within a budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.rows import dense
from krr_dask._data.sizes import size_text
from krr_dask._model.conformal import ConformalScale, ErrorKernel
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.novelty import Novelty
from krr_dask._model.posterior import posterior_kind
from krr_dask._model.posterior.base import Posterior
from krr_dask._runtime.budget import Budget
from krr_dask._types import Array, Matrix
from krr_dask.errors import BudgetError

#: The share of the memory that the threads' slabs of a large model take together.
_SLAB_SHARE = 0.7


def _needed_bytes(model: Model, kind: type[Posterior] | None) -> float:
    return model.basis.working_bytes(len(model.intercept)) + (kind.held_bytes(model) if kind else 0)


def within(model: Model, budget: Budget, kind: type[Posterior] | None = None) -> Model:
    """Return the model with a basis that works on all of itself at once if that fits, and otherwise in slabs."""
    memory = budget.worker if budget.workers else budget.driver
    threads = budget.worker_threads if budget.workers else budget.threads
    needed = _needed_bytes(replace(model, basis=model.basis.in_slabs(1)), kind)
    basis = model.basis.in_slabs(1 if needed <= max(memory, 0) else _SLAB_SHARE * memory / needed / threads)
    return model if basis is model.basis else replace(model, basis=basis)


@dataclass(frozen=True)
class Predictor:
    """What a task needs to predict: the model, and its posterior or spread if deviations or intervals are wanted."""

    model: Model
    posterior: Posterior | None = None
    spread: ConformalScale | None = None

    @classmethod
    def of(cls, model: Model, with_std: bool, budget: Budget, kriging: bool = False) -> "Predictor":
        """Prepare to predict within a budget. With ``kriging``, deviations count the intercept and the trend."""
        memory = budget.worker if budget.workers else budget.driver
        kind = posterior_kind(model, kriging, memory) if with_std else None
        model = within(model, budget, kind)
        kind = kind.in_slabs(model) if kind else None
        needed = _needed_bytes(model, kind)
        if needed > budget.driver:
            fix = "" if model.kind in (ModelKind.LARGE_DUAL, ModelKind.STAGES) else ", or fit with solver='cg'"
            raise BudgetError(
                f"The {'standard deviations' if kind else 'predictions'} of this model need "
                f"{size_text(needed + budget.reserved)} of memory, but the limit is {size_text(budget.limit)}. "
                f"Raise it{fix}."
            )
        return cls(model, kind(model, kriging, budget.threads) if kind else None)

    @cached_property
    def _error_kernel(self) -> ErrorKernel:
        assert self.spread is not None
        return ErrorKernel(self.model.kernel, self.spread.centers, self.spread.values)

    @property
    def row_seconds(self) -> float:
        model = self.model
        rows = model.basis.least_task_rows
        seconds = model.basis.seconds(rows, model.coefficients) / rows
        if self.spread:
            seconds += len(self.spread.centers) * (2 * model.basis.entry_seconds + 6 * costs.MOVED_ENTRY)
        return seconds + (self.posterior.row_seconds if self.posterior else 0)

    @property
    def width(self) -> int:
        """The number of values that a call gives for each row."""
        extras = [part for part in (self.posterior, self.spread) if part is not None]
        return len(self.model.intercept) * (1 + len(extras))

    def task_rows(self) -> int:
        """Return the rows for about a second of work, and for at most a block's size in values."""
        rows = max(min(1 / max(self.row_seconds, 1e-12), 65536), self.model.basis.least_task_rows)
        return int(max(1, min(rows, BLOCK_BYTES // (8 * self.width))))

    def _decision(self, X: Matrix) -> Array:
        return self.model.decision(X)

    def __call__(self, X: Matrix) -> Array:
        """Return values of f, followed by the latent deviations if there is a posterior, and then by any spread."""
        f = self._decision(X)
        parts = [f]
        if self.posterior:
            parts.append(self.posterior.deviation(X))
        if self.spread:
            parts.append(self.spread(self._error_kernel, X, f))
        return f if len(parts) == 1 else np.hstack(parts)

    def split(self, values: Array) -> tuple[Array, Array, Array | float]:
        """Split what a call gave into f, the latent deviations, and the spread."""
        outputs = len(self.model.intercept)
        latent_end = outputs if self.posterior is None else 2 * outputs
        f, latent, spread = np.split(values, [outputs, latent_end], axis=1)
        return f, latent, spread if self.spread else 1.0


@dataclass(frozen=True, kw_only=True)
class FewRowsPredictor(Predictor):
    """A predictor for a few rows at a time."""

    #: What the basis's ``for_few_rows`` gave.
    product: Callable[[Matrix], Array]

    def _decision(self, X: Matrix) -> Array:
        return self.model.completed(X, self.product(X))


@dataclass(frozen=True, kw_only=True)
class Novelties(Predictor):
    """Gives each row's novelty, after the values of any other predictor."""

    novelty: Novelty
    other: Predictor | None = None

    @classmethod
    def beside(cls, other: Predictor, novelty: Novelty) -> "Novelties":
        return cls(other.model, novelty=novelty, other=other)

    @property
    def row_seconds(self) -> float:
        return self.novelty.row_seconds + (self.other.row_seconds if self.other else 0)

    @property
    def width(self) -> int:
        return 1 + (self.other.width if self.other else 0)

    def __call__(self, X: Matrix) -> Array:
        novelty = self.novelty(X)[:, None]
        return novelty if self.other is None else np.hstack([self.other(X), novelty])


@dataclass(frozen=True)
class Gradients(Predictor):
    """Gives each feature's slopes for all the outputs, feature after feature."""

    @property
    def row_seconds(self) -> float:
        return self.model.basis.gradient_cost * super().row_seconds

    @property
    def width(self) -> int:
        return len(self.model.intercept) * self.model.features

    def __call__(self, X: Matrix) -> Array:
        return self.model.gradient(dense(X)).swapaxes(1, 2).reshape(X.shape[0], self.width)
