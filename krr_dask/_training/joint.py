"""What concerns many rows jointly: draws of the latent function, and its means over groups."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.posterior import require_posterior
from krr_dask._model.posterior.averages import Averages
from krr_dask._model.posterior.base import ErrorDraws, JointPosterior, Posterior
from krr_dask._model.posterior.prior import FEATURES, PriorDraws
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._training.problem import Data
from krr_dask._training.solved_posterior import SolvedPosterior
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

_log = logging.getLogger("krr_dask")


def _joint_posterior(context: Context, model: Model, columns: int, held: float) -> JointPosterior:
    """Return the posterior for about so many draws or groups, beside ``held`` bytes."""
    context = replace(context, budget=replace(context.budget, reserved=context.budget.reserved + held))
    if model.kind is ModelKind.LARGE_DUAL:
        assert isinstance(model.basis, KernelBasis)
        return SolvedPosterior(context, model, Data(model.basis.centers), columns)
    posterior = Predictor.of(model, True, context.budget, kriging=True).posterior
    assert isinstance(posterior, JointPosterior)
    return posterior


def has_draws(model: Model) -> bool:
    """Tell whether functions can be drawn. Otherwise draws need the covariance of the rows."""
    return model.kind is ModelKind.FEATURES or PriorDraws.serves(model.kernel)


@dataclass(frozen=True, kw_only=True)
class Draws(Predictor):
    """Gives draws in the targets' units, target after target, after the values of any other predictor."""

    count: int
    errors: list[ErrorDraws]
    draw_seconds: float
    other: Predictor | None = None

    @classmethod
    def prepared(cls, context: Context, model: Model, count: int, seed: int, held: float = 0) -> "Draws":
        """Prepare so many draws, beside ``held`` bytes of the caller's."""
        if model.settings.family.precomputed:
            raise InputError("Draws need the kernel between the new rows, which a precomputed one does not give.")
        require_posterior(model)
        if not has_draws(model):
            raise InputError(
                "Functions can be drawn for the rbf, laplacian, matern, periodic and linear kernels and their "
                "compositions. With this kernel, use sample_y in Python, which forms the covariance of the rows."
            )
        targets = len(model.alpha)
        priors = [PriorDraws(model.kernel, count, (seed, target)) for target in range(targets)]
        size = model.facts.n_train if model.kind.is_dual else len(model.coefficients)
        held += 8.0 * size * count * (targets + 1) + context.budget.threads * priors[0].working_bytes
        needed = held + targets * model.basis.working_bytes(count)
        context.budget.require(
            needed, f"Drawing {count:,} functions", "Raise it, or draw fewer at a time, each time with another seed"
        )
        posterior = _joint_posterior(context, model, count, held)
        if model.kind is not ModelKind.FEATURES:
            _log.info("Each draw from the prior is a sum of %s random features.", f"{FEATURES:,}")
        errors = [posterior.error_draws(target, prior) for target, prior in enumerate(priors)]
        seconds = priors[0].row_seconds
        if isinstance(posterior, Posterior):
            seconds += posterior.row_seconds
        else:
            seconds += model.basis.seconds(1, np.empty((size, count)))
        return cls(model, count=count, errors=errors, draw_seconds=targets * seconds)

    @property
    def row_seconds(self) -> float:
        return self.draw_seconds + super().row_seconds + (self.other.row_seconds if self.other else 0)

    @property
    def width(self) -> int:
        return self.count * len(self.errors) + (self.other.width if self.other else 0)

    def __call__(self, X: Matrix) -> Array:
        model = self.model
        f = model.decision(X)
        deviations = np.sqrt(np.maximum(model.signal_variance, 0))
        draws = [f[:, [target]] + deviations[target] * errors(X) for target, errors in enumerate(self.errors)]
        values = model.untransformed(np.hstack(draws))
        return values if self.other is None else np.hstack([self.other(X), values])


def averages_of(context: Context, model: Model, X: Matrix, f: Array, groups: Array) -> tuple[Array, Array]:
    """Return the mean prediction in each group, and its deviation, by group and target.

    ``f`` is the model's at X, and the groups are numbered from zero. With a transform the deviation is of first order.
    """
    order = np.argsort(groups, kind="stable")
    groups, f, X = groups[order], f[order], X[order]
    sizes = np.bincount(groups)
    means = np.column_stack([np.bincount(groups, column) for column in model.response(f).T]) / sizes[:, None]
    posterior = _joint_posterior(context, model, len(sizes), 0)
    run = context.runner.local.map
    if model.settings.transform is None:
        variances = posterior.average_variances(Averages(X, groups, 1 / sizes[groups]), run)
    else:
        variances = np.empty(means.shape)
        for target, slopes in enumerate(np.exp(f).T):
            totals = np.bincount(groups, slopes)
            of_shares = posterior.average_variances(Averages(X, groups, slopes / totals[groups]), run)
            variances[:, target] = of_shares[:, target] * (totals / sizes) ** 2
    return means, np.sqrt(np.maximum(variances * model.signal_variance, 0))
