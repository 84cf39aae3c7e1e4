"""A constant and a linear model, whose scores on the test rows give a model's own score its meaning."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import softmax

from krr_dask._data.rows import Block, dense
from krr_dask._model.model import Model
from krr_dask._records import Record, stored
from krr_dask._types import Array, Matrix
from krr_dask.losses import Quantile

_STEPS = 200
#: With more coefficients than this, the linear model is left out.
_MOST_COEFFICIENTS = 20_000


@dataclass(frozen=True)
class Baselines(Record):
    """A constant and a linear model.

    Both predict a column for each target, or a probability for each of the job's classes.
    """

    #: The rows on which they were fitted. With none, there are no baselines.
    rows: int = stored("rows")
    constant: Array = stored("constant")
    #: The linear model's coefficients, by feature and column. There are no columns if it is left out.
    coefficients: Array = stored("coefficients")
    intercept: Array = stored("intercept")
    #: The features' means, which are taken off first to keep their digits.
    origin: Array = stored("origin")
    classifies: bool = stored("classifies")
    converged: bool = stored("converged")

    def linear(self, X: Matrix) -> Array:
        """Return the linear model's predictions, or no columns if there is none."""
        if self.intercept.size == 0:
            return np.empty((X.shape[0], 0))
        values = (X if sparse.issparse(X) else X - self.origin) @ self.coefficients + self.intercept
        return softmax(values, axis=1) if self.classifies else values

    def predictions(self, linear: Array) -> dict[str, Array]:
        """Return each baseline's predictions by its name, given what ``linear`` made of the same rows."""
        found = {}
        if self.rows:
            found["constant"] = np.broadcast_to(self.constant, (len(linear), len(self.constant)))
        if self.intercept.size:
            found["linear" if self.converged else "linear, not converged"] = linear
        return found


def wanted_quantile(model: Model) -> float | None:
    """Return the quantile that the model predicts, if it has that loss."""
    loss = model.settings.make_loss()
    return loss.quantile if isinstance(loss, Quantile) else None


def _quantiles(values: Array, weights: Array, level: float) -> Array:
    order = np.argsort(values, axis=0)
    below = (np.cumsum(weights[order], axis=0) < level * weights.sum()).sum(axis=0)
    columns = np.arange(values.shape[1])
    return values[order[np.minimum(below, len(values) - 1), columns], columns]


def _constant(model: Model, train: Block) -> Array:
    if model.classes is not None:
        return np.bincount(train.y[:, 0].astype(np.intp), train.w, len(model.classes)) / train.w.sum()
    quantile = wanted_quantile(model)
    return np.average(train.y, axis=0, weights=train.w) if quantile is None else _quantiles(train.y, train.w, quantile)


def _ridge(X: Array, train: Block, quantile: float | None) -> tuple[Array, Array]:
    """Return the coefficients and the intercept of linear ridge regression.

    For a quantile, the line is moved until that share of the targets lies below it.
    """
    w = train.w / train.w.mean()
    means, target_means = w @ X / len(w), w @ train.y / len(w)
    weighted = (X - means) * w[:, None]
    coefficients = np.linalg.solve(weighted.T @ (X - means) + np.eye(X.shape[1]), weighted.T @ (train.y - target_means))
    intercept = target_means - means @ coefficients
    if quantile is not None:
        intercept = _quantiles(train.y - X @ coefficients, train.w, quantile)
    return coefficients, intercept


def _logistic(X: Array, train: Block, classes: int) -> tuple[Array, Array, bool]:
    """Return a softmax over all the classes, and whether it converged. Those that the sample lacks have no chance."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted = LogisticRegression(max_iter=_STEPS).fit(X, train.y[:, 0].astype(np.intp), train.w / train.w.mean())
    coefficients = np.zeros((X.shape[1], classes))
    intercept = np.full(classes, -np.inf)
    intercept[fitted.classes_] = 0
    # Of two classes, only the second has coefficients.
    columns = fitted.classes_[-len(fitted.coef_) :]
    coefficients[:, columns] = fitted.coef_.T
    intercept[columns] = fitted.intercept_
    return coefficients, intercept, not any(issubclass(warning.category, ConvergenceWarning) for warning in caught)


def fit_baselines(model: Model, train: Block) -> Baselines:
    """Fit both to a sample of the training rows. If the sample has no features, only the constant is fitted.

    The linear model is ridge or logistic regression with a unit penalty, on standardised features.
    """
    train = train.relevant()
    classifies = model.classes is not None
    nothing = np.zeros(0)
    baselines = Baselines(0, nothing, nothing, nothing, nothing, classifies, converged=True)
    outputs = len(np.unique(train.y)) if classifies else train.y.shape[1]
    if len(train) < 2 or (classifies and outputs < 2):
        return baselines
    baselines = baselines.replace(rows=len(train), constant=_constant(model, train))
    if not 0 < outputs * train.X.shape[1] <= _MOST_COEFFICIENTS:
        return baselines
    X = dense(train.X)
    means, deviations = X.mean(axis=0), X.std(axis=0)
    deviations[deviations <= 1e-14 * np.abs(means)] = 1
    origin = 0 * means if sparse.issparse(train.X) else means
    X = (X - origin) / deviations
    converged = True
    if model.classes is None:
        coefficients, intercept = _ridge(X, train, wanted_quantile(model))
    else:
        coefficients, intercept, converged = _logistic(X, train, len(model.classes))
    return baselines.replace(
        coefficients=coefficients / deviations[:, None], intercept=intercept, origin=origin, converged=converged
    )
