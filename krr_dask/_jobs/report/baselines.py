"""What a constant and a linear model score, so that a model's own score means something."""

import warnings

import numpy as np
from scipy import sparse
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from krr_dask._data.rows import Block
from krr_dask._types import Array

_STEPS = 200
#: With more coefficients than this, the linear model is left out.
_MOST_COEFFICIENTS = 20_000


def _regression(predicted: Array, test: Block) -> dict[str, float]:
    scores = {"rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score, "mae": metrics.mean_absolute_error}
    return {name: float(score(test.y, predicted, sample_weight=test.w)) for name, score in scores.items()}


def _classification(classes: Array, chances: Array, test: Block) -> dict[str, float]:
    """As in a job's metrics, a label that training never saw is always missed."""
    given = (chances * (test.y == classes)).sum(axis=1)
    return {
        "accuracy": float(np.average(classes[chances.argmax(axis=1)] == test.y[:, 0], weights=test.w)),
        "log_loss": float(np.average(-np.log(np.maximum(given, 1e-15)), weights=test.w)),
    }


def baselines(train: Block, test: Block, classifies: bool) -> dict[str, dict[str, float]]:
    """The linear model is ridge or logistic regression with a unit penalty, on standardised features."""
    train, test = train.relevant(), test.relevant()
    outputs = len(np.unique(train.y)) if classifies else train.y.shape[1]
    if min(len(train), len(test)) < 2 or outputs <= classifies:
        return {}
    scaler, found = StandardScaler(with_mean=not sparse.issparse(train.X)).fit(train.X), {}
    models = {"constant": DummyClassifier() if classifies else DummyRegressor()}
    if outputs * train.X.shape[1] <= _MOST_COEFFICIENTS:
        models["linear"] = LogisticRegression(max_iter=_STEPS) if classifies else Ridge()
    seen, unseen = scaler.transform(train.X), scaler.transform(test.X)
    for name, model in models.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.fit(seen, train.y[:, 0] if classifies else train.y, train.w / train.w.mean())
        name += ", not converged" * any(issubclass(own.category, ConvergenceWarning) for own in caught)
        if classifies:
            found[name] = _classification(model.classes_, model.predict_proba(unseen), test)
        else:
            found[name] = _regression(model.predict(unseen), test)
    return found
