"""The two ways of learning the kernel follow the objectives that they name, and resume."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from krr_dask import AutoKernelRegressor
from krr_dask._data.rows import Block
from krr_dask._tuning.learned import design
from krr_dask._tuning.learned.descent import Descent
from krr_dask._tuning.learned.effort import EFFORTS
from krr_dask._tuning.learned.pool import Pool
from krr_dask._tuning.learned.variational import Variational
from tests.reference import smooth_data

ROWS = 30
GROUPINGS = {"alone": None, "in groups": np.arange(ROWS) // 4}


def pool(groups):
    random = np.random.default_rng(0)
    y = random.normal(size=(ROWS, 2))
    rows = Block(0, random.normal(size=(ROWS, 3)), y / np.sqrt(np.mean(y**2)), random.uniform(0.5, 2, ROWS), key=groups)
    return Pool(rows, ROWS)


def kernel_matrix(terms, point, X):
    """From the kernel that a fit would use, and not from the learner's own matrices."""
    return terms.variance(point) * terms.learned(point, 0.0, 0.0).kernel(X, X)


def refitted_error(covariance, rows):
    groups = np.arange(len(rows)) if rows.key is None else rows.key
    residuals = np.empty(rows.y.shape)
    for group in np.unique(groups):
        out = groups == group
        coefficients = np.linalg.solve(covariance[~out][:, ~out], rows.y[~out])
        residuals[out] = rows.y[out] - covariance[out][:, ~out] @ coefficients
    return rows.w @ np.sum(residuals**2, axis=1) / len(rows)


def point_and_direction(start):
    random = np.random.default_rng(1)
    return start + 0.2 * random.normal(size=len(start)), random.normal(size=len(start))


def slope(objective, point, direction):
    return (objective(point + 1e-5 * direction) - objective(point - 1e-5 * direction)) / 2e-5


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_the_descent_follows_the_error_of_refitted_models(grouping):
    rows = (sample := pool(GROUPINGS[grouping])).rows
    learner = Descent(sample, EFFORTS["standard"], 0)
    point, direction = point_and_direction(learner.start)

    def error(point):
        return refitted_error(kernel_matrix(learner.sum, point, rows.X) + np.diag(learner.noise(point) / rows.w), rows)

    found, gradient = learner.gradient(point, np.arange(ROWS), 0.0)
    assert found == pytest.approx(error(point))
    expected = slope(lambda point: ROWS / 2 * np.log(error(point)), point, direction)
    assert gradient @ direction == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_the_variational_learner_follows_the_likelihood_and_that_error(grouping):
    rows = (sample := pool(GROUPINGS[grouping])).rows
    learner = Variational(sample, EFFORTS["standard"], [0])
    point, direction = point_and_direction(np.zeros(len(learner.start) // 2))

    def objective(point):
        values = learner.values(point)
        covariance = kernel_matrix(learner.sum, values, rows.X) + 1 + np.diag((np.exp(values[-1]) + 1e-6) / rows.w)
        if rows.key is not None:
            covariance += np.exp(values[-2]) * (rows.key[:, None] == rows.key)
        likelihood = multivariate_normal(cov=covariance).logpdf(rows.y.T).mean()
        share = learner.held_out_share
        return share * ROWS / 2 * np.log(refitted_error(covariance, rows)) - (1 - share) * likelihood

    _, gradient, _ = learner.gradient(point, np.arange(ROWS))
    assert gradient @ direction == pytest.approx(slope(objective, point, direction), rel=1e-3)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize(("learner", "few_rows"), [(Descent, 100), (Variational, 3000)])
def test_learning_resumes_where_it_stopped(learner, few_rows, tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], steps=20, rows=100))
    monkeypatch.setattr(design, "FEW_ROWS", few_rows)
    X, y = smooth_data(150)
    expected, begun_at, advance = AutoKernelRegressor("fast").fit(X, y).predict(X), [], learner.round

    def interrupted(self, *arguments):
        if arguments[-1].steps == 10 and not resumed:
            raise KeyboardInterrupt
        begun_at.append((resumed, arguments[-1].steps))
        return advance(self, *arguments)

    monkeypatch.setattr(learner, "round", interrupted)
    resumed = False
    with pytest.raises(KeyboardInterrupt):
        AutoKernelRegressor("fast", work_dir=tmp_path).fit(X, y)
    resumed = True
    np.testing.assert_allclose(AutoKernelRegressor("fast", work_dir=tmp_path).fit(X, y).predict(X), expected)
    assert set(begun_at) == {(False, 0), (True, 10)}
