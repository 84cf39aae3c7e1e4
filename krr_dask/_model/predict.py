"""Applying a model to blocks of rows, within a budget."""

from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.sizes import size_text
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.posterior import NEIGHBOURS, Posterior, make_posterior, posterior_bytes
from krr_dask._runtime.budget import Budget
from krr_dask._types import Array, Matrix
from krr_dask.errors import BudgetError


@dataclass(frozen=True)
class Predictor:
    """What a task needs to predict: the model, and its posterior if deviations are wanted."""

    model: Model
    posterior: Posterior | None = None

    @classmethod
    def of(cls, model: Model, with_std: bool, budget: Budget) -> "Predictor":
        if not with_std:
            return cls(model)
        if (needed := posterior_bytes(model)) > budget.driver:
            raise BudgetError(
                f"The standard deviations of this model need {size_text(needed + budget.reserved)} of memory, but "
                f"the limit is {size_text(budget.limit)}. Raise it, or fit with solver='cg'."
            )
        return cls(model, make_posterior(model, budget.threads))

    @property
    def row_seconds(self) -> float:
        model, size = self.model, len(self.model.coefficients)
        seconds = size * costs.entry(model.basis.entry_seconds, len(model.intercept))
        if self.posterior is None:
            return seconds
        solving = NEIGHBOURS**3 if model.kind is ModelKind.LARGE_DUAL else size**2
        return 2 * seconds + size * costs.RANKED_ENTRY + 2 * solving / costs.FLOPS

    def task_rows(self) -> int:
        """Rows for about a second of work, and for at most a block's size in values."""
        values = len(self.model.intercept) * (1 + (self.posterior is not None))
        return int(max(1, min(np.clip(1 / self.row_seconds, 64, 65536), BLOCK_BYTES // (8 * values))))

    def __call__(self, X: Matrix) -> Array:
        """Values of f, followed by the latent deviations if there is a posterior."""
        f = self.model.decision(X)
        return f if self.posterior is None else np.hstack([f, self.posterior.deviation(X)])
