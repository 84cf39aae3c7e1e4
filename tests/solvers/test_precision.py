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
from krr_dask._operators.rows import RowStore
from krr_dask._runtime.runner import SerialRunner
from krr_dask._solvers.features.one_pass import GramSolver
from krr_dask._solvers.preconditioners import growth, low_rank
from krr_dask._solvers.preconditioners.factor import LowRankFactor
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._tiles import bfloat16
from krr_dask.kernels import RBF
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import rbf, smooth_data

pytestmark = pytest.mark.heavy


@pytest.fixture
def used(monkeypatch):
    """The number of products in each precision, and the bytes in an entry of each panel."""
    products, panels, product, extend = Counter(), [], Direct._tiles, LowRankFactor.extend

    def counted(operator, accuracy):
        products[(tiles := product(operator, accuracy)).precision] += 1
        return tiles

    monkeypatch.setattr(growth, "HAS_PRODUCTS", False)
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


def test_a_factor_short_of_memory_takes_bfloat16(used, monkeypatch):
    (X, y), (_, panels), plan = smooth_data(3000, 8), used, LowRank.plan
    monkeypatch.setattr(LowRank, "plan", lambda *a: replace(plan(*a), factor_bytes=12e6, max_rank=1500))
    model = KernelRidge(0.01, kernel="rbf", gamma=0.3, solver="cg", preconditioner="low_rank").fit(X, y)
    assert (panels[0], panels[-1]) == (4, 2)
    assert residual(rbf(X, X, 0.3), model, y) < 1e-6


def test_bfloat16_products_bring_such_panels_at_no_cost_in_steps(used, monkeypatch):
    (X, y), (_, panels) = smooth_data(4000, 8), used
    model = KernelRidge(0.01, kernel="rbf", gamma=0.2, solver="cg", preconditioner="low_rank")
    steps = model.fit(X, y).n_iter_
    assert set(panels) == {4}
    monkeypatch.setattr(growth, "HAS_PRODUCTS", True)
    assert model.fit(X, y).n_iter_ <= steps + 1 and panels[-1] == 2
    assert residual(rbf(X, X, 0.2), model, y) < 1e-6


@pytest.mark.parametrize("has_products", {False, bfloat16.HAS_PRODUCTS})
def test_a_weighted_factor_in_bfloat16_matches_its_pivots_and_knows_its_gram_matrix(monkeypatch, has_products):
    monkeypatch.setattr(bfloat16, "HAS_PRODUCTS", has_products)
    X, random = smooth_data(900, 8)[0], np.random.default_rng(0)
    scale = random.uniform(0.3, 3, len(X))
    rows = RowStore.in_memory(SerialRunner(), X, 333)
    factor, pivots = LowRankFactor(bind(RBF(1.5), Space(8)), rows, scale, np.float32), []
    for width in (40, 71, 70, 33):
        factor.extend(recipe := factor.propose(width, random), None, resident=True)
        factor.use_bfloat16()
        pivots.extend(recipe.index)
    vectors = random.normal(size=(len(X), 2))
    there_and_back = factor.sharded.product(factor.sharded.transposed_product(vectors))
    gram, F = factor.take_gram(), factor.take_matrix().astype(float)
    np.testing.assert_allclose(gram, F.T @ F, atol=2e-6 * gram.max())
    np.testing.assert_allclose(there_and_back, F @ F.T @ vectors, atol=1e-5 * np.abs(there_and_back).max())
    np.testing.assert_allclose(F @ F[pivots].T / np.outer(scale, scale[pivots]), rbf(X, X[pivots], 1 / 4.5), atol=0.01)


def test_panels_widen_with_the_rows(monkeypatch):
    (X, y), widths, propose = smooth_data(5000, 8), [], LowRankFactor.propose
    monkeypatch.setattr(LowRankFactor, "propose", lambda self, *a: widths.append(a[0]) or propose(self, *a))
    monkeypatch.setattr(low_rank, "_ROWS_PER_WIDTH", 4000)
    model = KernelRidge(0.001, kernel="rbf", gamma=0.2, solver="cg", preconditioner="low_rank").fit(X, y)
    assert widths[:3] == [384, 384, 768] and max(widths) == 768
    assert residual(rbf(X, X, 0.2), model, y) < 1e-6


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
