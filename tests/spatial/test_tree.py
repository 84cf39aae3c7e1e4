"""Tree summation and the neighbour preconditioner give the dense answer, and say how near they came."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask._operators import tree
from krr_dask._space import chebyshev, neighbors, orders
from krr_dask._space.multipole import FastMultipole, tree_of
from krr_dask.errors import ApproximationWarning, BudgetError, InputError
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import field, matern, rbf, ridge

pytestmark = pytest.mark.heavy
FAST = {"solver": "cg", "summation": "tree", "preconditioner": "neighbors"}
RANDOM = np.random.default_rng(1)
N = 2500
LINE = RANDOM.random(N)
POINTS = {
    "uniform": RANDOM.random((N, 2)),
    "clustered": RANDOM.random((12, 2))[np.arange(N) % 12]
    + RANDOM.normal(size=(N, 2)) * 0.3 ** (2 + np.arange(N) % 12 // 2)[:, None],
    "collinear": np.column_stack([LINE, 0.3 + 0.5 * LINE]),
    "on an axis": np.column_stack([LINE, np.ones(N)]),
    "gridded": np.indices((50, 50)).reshape(2, -1).T / 50,
    "duplicated": np.vstack([RANDOM.random((700, 2)).repeat(3, axis=0), np.full((400, 2), 0.5)]),
    "far outlier": np.vstack([RANDOM.random((N - 1, 2)), [[1e12, -3e9]]]),
    "signal": LINE[:, None],
    "space": RANDOM.random((N, 3)),
}


def targets(X):
    return np.sin(7 * X[:, 0]) + np.cos(5 * X[:, -1]) + 0.1 * np.random.default_rng(0).normal(size=len(X))


def residual(model, K, y, alpha):
    left = y - K @ model.dual_coef_ - alpha * model.dual_coef_ - model.intercept_
    return np.linalg.norm(left) / np.linalg.norm(y - y.mean())


def check(X, kernel, reference, alpha=1e-2, most_steps=40):
    y, Z = targets(X), np.random.default_rng(2).uniform(-0.2, 1.2, (600, X.shape[1]))
    model = KernelRidge(alpha, kernel=kernel, fit_intercept=True, tol=1e-7, **FAST).fit(X, y)
    c, b = ridge(K := reference(X, X), y, alpha, intercept=True)
    assert residual(model, K, y, alpha) <= 1.1 * model.residual_ + 1e-10 <= 1.11e-7
    assert model.residual_check_["error"] <= 1
    assert model.n_iter_ <= most_steps
    np.testing.assert_allclose(model.predict(Z), reference(Z, X) @ c + b, atol=2e-5)


@pytest.mark.parametrize("name", POINTS)
def test_awkward_points(name):
    check(POINTS[name], kernels.Matern(0.2, 1.5), lambda X, Z: matern(X, Z, 0.2, 1.5), most_steps=20)


@pytest.mark.parametrize("scale", [1e-7, 0.01, 300])
@pytest.mark.parametrize("nu", [0.5, 2.5, None])
def test_narrow_and_wide_kernels(scale, nu):
    if nu is None:
        check(POINTS["clustered"], kernels.RBF(scale), lambda X, Z: rbf(X, Z, 0.5 / scale**2))
    else:
        check(POINTS["clustered"], kernels.Matern(scale, nu), lambda X, Z: matern(X, Z, scale, nu))


def test_composed_kernels_on_some_columns():
    scales = np.array([0.3, 0.1])
    kernel = kernels.Scaled(
        2 * kernels.Matern(scales, 0.5) * kernels.RBF(0.4) + kernels.RBF(scales / 2), columns=[3, 1]
    )

    def reference(X, Z):
        X, Z = X[:, [3, 1]], Z[:, [3, 1]]
        return 2 * matern(X, Z, scales, 0.5) * rbf(X, Z, 0.5 / 0.16) + rbf(X / scales, Z / scales, 2)

    check(np.random.default_rng(0).random((N, 5)), kernel, reference)


def test_timestamps_keep_their_digits():
    X = 1.7e9 + np.arange(N)[:, None] * 0.01
    model = KernelRidge(1e-3, kernel="matern", length_scale=1.0, fit_intercept=True, tol=1e-9, **FAST).fit(
        X, y := targets(X)
    )
    assert residual(model, matern(X - 1.7e9, X - 1.7e9, 1, 1.5), y, 1e-3) < 1e-9


def test_ten_times_the_rows_take_few_more_entries_each():
    def entries(rows):
        geometry = bind(kernels.Matern(0.1, 0.5), Space(2)).traits.geometry
        shares = FastMultipole(geometry, tree_of(geometry, field(rows)[0]), 4).shares(1, 1e9)
        return sum(np.diff(own.groups.offsets)[own.pairs].prod(axis=1).sum() for own in shares) / rows

    assert entries(200_000) < 1.3 * entries(20_000) < 1000


def test_the_order_follows_tol():
    X, y = field(4000)
    fits = [KernelRidge(0.1, kernel="matern", length_scale=0.2, tol=tol, **FAST).fit(X, y) for tol in (1e-2, 1e-11)]
    assert fits[0].residual_check_["order"] + 3 < fits[1].residual_check_["order"]


@pytest.mark.parametrize("falls_back", [True, False])
def test_a_tree_that_cannot_reach_tol_never_passes_for_converged(falls_back, monkeypatch, caplog):
    choose, (X, y) = orders.choose_grids, field(3000)
    monkeypatch.setattr(orders, "choose_grids", lambda tree, _, roughness: choose(tree, 2, roughness))
    model = KernelRidge(0.1, kernel="matern", length_scale=0.2, fit_intercept=True, tol=1e-8, **FAST)
    if falls_back:
        assert residual(model.fit(X, y), matern(X, X, 0.2, 1.5), y, 0.1) < 1e-8
        assert model.residual_check_ is None and "sums are direct" in caplog.text
        return
    monkeypatch.setattr(tree, "_FALLBACK_SECONDS", 0)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert 0.5 < model.residual_ / residual(model, matern(X, X, 0.2, 1.5), y, 0.1) < 2
    assert model.residual_check_["error"] > 1


def test_neighbours_are_the_nearest_earlier_rows():
    X = POINTS["space"][:700]
    order, found = neighbors.earlier_neighbors(X.copy(), 9, lambda function, tasks: [function(*own) for own in tasks])
    assert sorted(order) == list(range(700))
    for row, distances in enumerate(cdist(X[order], X[order])):
        nearest = np.argsort(distances[:row])[:9].tolist()
        assert found[row].tolist() == nearest + [row] * (9 - len(nearest))


@pytest.mark.parametrize(("alpha", "nu", "power", "steps"), [(1e-4, 0.5, 1, 14), (3.0, 0.5, 1, 14), (0.01, 1.5, 4, 14)])
def test_noise_and_clusters_cost_few_steps(alpha, nu, power, steps):
    X, y = field(30_000)
    model = KernelRidge(alpha, kernel="matern", length_scale=0.3, nu=nu).fit(X**power, y)
    assert model.residual_check_ and model._model.facts.preconditioner == "neighbors"
    assert model.n_iter_ <= steps


def test_in_many_dimensions_neighbours_are_used_where_they_pay():
    X, y = field(3500, 6)
    X *= 0.02 ** np.random.default_rng(0).random((len(X), 1))
    model = KernelRidge(1e-5, kernel="matern", nu=0.5, fit_intercept=True)
    assert residual(model.fit(X, y), matern(X, X, 6**0.5, 0.5), y, 1e-5) < 1e-6
    facts = model._model.facts
    assert facts.preconditioner == "neighbors" and facts.preconditioner_rank > 0
    assert facts.iterations < 0.6 * model.set_params(preconditioner="low_rank").fit(X, y).n_iter_
    assert KernelRidge(1.0, kernel="matern").fit(X, y)._model.facts.preconditioner == "low_rank"


def test_neighbours_serve_the_laplacian_kernel():
    X, y = field(1000, 6)
    model = KernelRidge(
        1e-3, kernel="laplacian", gamma=0.5, fit_intercept=True, solver="cg", preconditioner="neighbors"
    )
    assert residual(model.fit(X, y), np.exp(-cdist(X, X, "cityblock") / 2), y, 1e-3) < 1e-6


def test_a_wide_smooth_kernel_gets_the_low_rank_factor():
    assert (
        KernelRidge(0.01, kernel="rbf", length_scale=0.3).fit(*field(60_000))._model.facts.preconditioner == "low_rank"
    )


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("kind", ["weights", "path", "logistic", "quantile"])
def test_weights_paths_and_newton_steps(kind):
    X, y = field(1200)
    w = np.random.default_rng(0).choice([0, 1e-6, 1, 50], len(y))
    make, y = {
        "weights": (lambda **own: KernelRidge([0.01, 5], trend="linear", **own), np.column_stack([y, y**2])),
        "path": (lambda **own: KernelRidgeCV(np.logspace(-2, 1, 12), cv=2, **own), y),
        "logistic": (lambda **own: KernelClassifier(0.1, **own), y > 1.5),
        "quantile": (lambda **own: KernelRegressor(3.0, loss="quantile", **own), y),
    }[kind]
    dense, fast = (make(kernel="matern", length_scale=0.2, **own).fit(X, y, w) for own in ({"solver": "dense"}, FAST))
    values = (getattr(own, "decision_function", own.predict)(X[:300]) for own in (dense, fast))
    np.testing.assert_allclose(*values, atol=1e-3 if kind in ("weights", "path") else 2e-2)
    assert fast.converged_ and fast.residual_check_
    if kind == "path":
        np.testing.assert_allclose(fast.cv_results_["mse"], dense.cv_results_["mse"], rtol=1e-4)


def test_a_loaded_model_predicts_by_its_tree(tmp_path):
    X, y = field(3000)
    (model := KernelRidge(0.1, kernel="matern", length_scale=0.2, **FAST).fit(X, y)).save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert loaded.residual_check_ == model.residual_check_
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_allclose(loaded.predict(X[:5]), model.predict(X)[:5], atol=1e-6)


def test_auto_still_approximates_but_says_that_exact_is_quick():
    X, y = field(400_000)
    with pytest.warns(ApproximationWarning, match="in so few dimensions is quick"):
        assert KernelRidge(kernel="matern", n_components=20).fit(X, y).solver_ == "nystrom"
    with pytest.warns(ApproximationWarning, match="exact answer, or"):
        KernelRidge(kernel="laplacian", n_components=20).fit(X, y)
    with pytest.raises(BudgetError, match="needs .* of memory"):
        KernelRidge(kernel="matern", memory_limit="60MB", **FAST).fit(X, y)


@pytest.mark.parametrize(
    ("settings", "features", "message"),
    [
        ({"summation": "tree", "kernel": "matern"}, 4, "one to three"),
        ({"summation": "tree", "kernel": "laplacian"}, 2, "one to three"),
        ({"summation": "tree", "kernel": kernels.Matern(columns=[0]) * kernels.Matern(columns=[1])}, 2, "every column"),
        ({"summation": "tree", "kernel": kernels.RBF([0.01, 9]) + kernels.RBF([9, 0.01])}, 2, "like scales"),
        ({"summation": "tree", "kernel": kernels.Matern() + kernels.RBF(1e-8)}, 2, "like scales"),
        ({"summation": "tree", "kernel": "rbf", "tiles": "zarr"}, 2, "stores no tiles"),
        ({"preconditioner": "neighbors", "kernel": "poly"}, 2, "serves rbf"),
    ],
)
def test_what_cannot_be_served_is_refused(settings, features, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(solver="cg", **settings).fit(*field(50, features))


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_proxies_carry_polynomials_up_and_down_the_tree(dimensions):
    X = RANDOM.random((6000, dimensions))
    boxes = tree_of(bind(kernels.Matern(0.3, 0.5), Space(dimensions)).traits.geometry, X)
    grids = orders.choose_grids(boxes, 5, 1)
    places = np.empty((grids.sizes[0], dimensions))
    chebyshev.proxy_points(boxes.lows[:1], boxes.highs[:1], grids.orders[:1], places)
    of_root = slice(grids.first[0], grids.first[0] + grids.sizes[0])
    assert len(places) <= {1: 1, 2: 0.9, 3: 0.7}[dimensions] * grids.orders[0].prod()

    def polynomial(points):
        return (1 + points.sum(axis=1)) ** 2

    charges, potentials = np.zeros((2, 1, grids.slots))
    charges[0, : len(X)] = RANDOM.normal(size=len(X))
    chebyshev.upward_pass(boxes, grids, charges)
    assert charges[0, of_root] @ polynomial(places) == pytest.approx(charges[0, : len(X)] @ polynomial(X), rel=1e-10)
    potentials[0, of_root] = polynomial(places)
    chebyshev.downward_pass(boxes, grids, potentials)
    np.testing.assert_allclose(potentials[0, : len(X)], polynomial(X), rtol=1e-11)


def test_later_true_residuals_sum_only_the_change(monkeypatch):
    product, digits = tree._CheckedMultipole._product, []
    monkeypatch.setattr(tree._CheckedMultipole, "_product", lambda *given: digits.append(given[1]) or product(*given))
    X, y = field(4000)
    model = KernelRidge(0.01, kernel="matern", length_scale=0.2, fit_intercept=True, tol=1e-6, **FAST).fit(X, y)
    assert digits.count(max(digits)) == 1 and digits[-1] < max(digits)
    assert residual(model, matern(X, X, 0.2, 1.5), y, 0.01) <= 1.1 * model.residual_ <= 1.1e-6
