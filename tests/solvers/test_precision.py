"""Fewer digits speed the solvers up, and never show in the answer."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from krr_dask import KernelRidge
from krr_dask._operators.direct import Direct
from krr_dask._solvers.features.one_pass import GramSolver
from krr_dask._solvers.preconditioners.factor import LowRankFactor
from krr_dask._solvers.preconditioners.low_rank import LowRank
from tests.reference import rbf, smooth_data

pytestmark = pytest.mark.heavy


@pytest.fixture
def used(monkeypatch):
    """The number of products in each precision, and the bytes in an entry of each panel."""
    products, panels, product, extend = Counter(), [], Direct._tiles, LowRankFactor.extend

    def counted(operator, accuracy):
        products[(tiles := product(operator, accuracy)).precision] += 1
        return tiles

    monkeypatch.setattr(Direct, "_tiles", counted)
    monkeypatch.setattr(LowRankFactor, "extend", lambda self, *a: panels.append(self.entry_bytes) or extend(self, *a))
    return products, panels


def residual(K, model, y):
    return np.linalg.norm(y - K @ model.dual_coef_ - model.alpha * model.dual_coef_) / np.linalg.norm(y)


def test_a_rough_kernel_at_a_tiny_penalty_runs_mostly_in_float32(used):
    (X, y), (products, panels) = smooth_data(3000, 8), used
    model = KernelRidge(1e-7, kernel="matern", length_scale=6, solver="cg", preconditioner="low_rank").fit(X, y)
    assert residual(Matern(6)(X), model, y) < 1e-6
    assert products[np.float32] > 3 * products[np.float64]
    assert (panels[0], panels[-1]) == (8, 4)


def test_a_smooth_kernel_at_a_tiny_penalty_soon_turns_to_float64(used):
    (X, y), (products, panels) = smooth_data(2000), used
    model = KernelRidge(1e-7, kernel="rbf", gamma=0.1, solver="cg").fit(X, y)
    assert residual(rbf(X, X, 0.1), model, y) < 1e-6
    assert products[np.float32] <= 4
    assert panels[0] == 8


def test_a_factor_short_of_memory_is_halved(used, monkeypatch):
    (X, y), (_, panels), plan = smooth_data(3000, 8), used, LowRank.plan
    monkeypatch.setattr(LowRank, "plan", lambda *a: replace(plan(*a), factor_bytes=12e6, max_rank=1500))
    model = KernelRidge(0.01, kernel="rbf", gamma=0.3, solver="cg").fit(X, y)
    assert (panels[0], panels[-1]) == (4, 2)
    assert residual(rbf(X, X, 0.3), model, y) < 1e-6


@pytest.mark.parametrize(
    ("alpha", "weight", "passes"), [(1, 1, ["raw"]), (1e-7, 1, ["whitened"]), (1, 1e7, ["raw", "whitened"])]
)
def test_the_gram_matrix_is_whitened_late_only_where_that_is_safe(monkeypatch, alpha, weight, passes):
    (X, y), seen, reduced = smooth_data(4000, 3), [], GramSolver._reduced

    def noted(solver, context, rows, features, *rest):
        seen.append("raw" if features.whitening.lower is None else "whitened")
        return reduced(solver, context, rows, features, *rest)

    monkeypatch.setattr(GramSolver, "_reduced", noted)
    features = Nystroem(gamma=0.5, n_components=100, random_state=0).fit(X)
    model = KernelRidge(alpha, kernel="rbf", gamma=0.5, fit_intercept=True, solver="nystrom", route="gram")
    model.set_params(centers=features.components_).fit(X, y, weight)
    expected = Ridge(alpha / weight, solver="svd").fit(features.transform(X), y).predict(features.transform(X))
    assert seen == passes
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-7)
