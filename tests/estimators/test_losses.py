import functools

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, SVR
from threadpoolctl import threadpool_limits

from krr_dask import KernelClassifier, KernelRegressor, losses
from krr_dask.errors import InputError
from tests import user_code
from tests.reference import every_row_solvers, rbf, smooth_data

X, Y = smooth_data(250, noise=0.4)
SIGNS, COUNTS = np.where(Y > 0.3, 1.0, -1.0), np.random.default_rng(0).poisson(np.exp(Y + 1)).astype(float)
W, ALPHA, K = np.random.default_rng(1).random(250) + 0.2, 0.05, rbf(X, X, 0.5)
VALUES, VECTORS = np.linalg.eigh(K)
ROOT = VECTORS * np.sqrt(np.maximum(VALUES, 0))

FORMULAS = {
    "logistic": lambda f, y: np.logaddexp(0, -y * f),
    "squared_hinge": lambda f, y: np.maximum(0, 1 - y * f) ** 2,
    "hinge": lambda f, y: np.maximum(0, 1 - y * f),
    "huber": lambda f, y: np.where(abs(y - f) <= 0.2, (y - f) ** 2, 0.4 * abs(y - f) - 0.04),
    "poisson": lambda f, y: np.exp(f) - y * f,
    "epsilon_insensitive": lambda f, y: np.maximum(0, abs(y - f) - 0.1),
    "quantile": lambda f, y: np.maximum(0.8 * (y - f), -0.2 * (y - f)),
}


OWN_SETTINGS = {"huber": {"delta": 0.2}, "quantile": {"quantile": 0.8}}


def targets(loss):
    return SIGNS if loss in ("logistic", "hinge", "squared_hinge") else COUNTS if loss == "poisson" else Y


def objective(loss, f, norm):
    return W @ FORMULAS[loss](f, targets(loss)) + ALPHA * norm


@functools.cache
@threadpool_limits.wrap(limits=1)  # threads that spin make small problems crawl on a busy machine
def peer_objective(loss):
    y, C = targets(loss), 1 / (2 * ALPHA)
    if loss == "logistic":
        peer = LogisticRegression(C=C, tol=1e-12, solver="newton-cholesky").fit(ROOT, y, W)
        return objective(loss, peer.decision_function(ROOT), np.sum(peer.coef_**2))
    if loss in ("hinge", "epsilon_insensitive"):
        peer = (SVC if loss == "hinge" else SVR)(C=C, kernel="precomputed", tol=1e-9).fit(K, y, W)
        c, own = peer.dual_coef_[0], peer.support_
        return objective(loss, K[:, own] @ c + peer.intercept_, c @ K[np.ix_(own, own)] @ c)
    if loss == "quantile":  # the dual quadratic programme
        dual = minimize(
            lambda c: (ALPHA * (c @ K @ c - 2 * y @ c), 2 * ALPHA * (K @ c - y)),
            np.zeros(250),
            jac=True,
            method="SLSQP",
            bounds=list(zip(-0.2 * C * W, 0.8 * C * W, strict=True)),
            constraints={"type": "eq", "fun": np.sum, "jac": np.ones_like},
            options={"maxiter": 1000, "ftol": 1e-8},
        )
        return -dual.fun

    def primal(point):
        f = ROOT @ point[1:] + point[0]
        slope = W * (FORMULAS[loss](f + 1e-6, y) - FORMULAS[loss](f - 1e-6, y)) / 2e-6
        return objective(loss, f, point[1:] @ point[1:]), np.append(slope.sum(), ROOT.T @ slope + 2 * ALPHA * point[1:])

    return minimize(primal, np.zeros(251), jac=True, method="L-BFGS-B", options={"ftol": 1e-15, "gtol": 1e-9}).fun


@pytest.mark.parametrize("loss", FORMULAS)
@pytest.mark.heavy
def test_every_solver_reaches_the_peers_objective(loss):
    expected = peer_objective(loss)
    for name, solver in every_row_solvers(X).items():
        arguments = solver | {"loss": loss, "gamma": 0.5, "tol": 1e-7}
        if targets(loss) is SIGNS:
            model = KernelClassifier(ALPHA, **arguments)
        else:
            model = KernelRegressor(ALPHA, **OWN_SETTINGS.get(loss, {}), **arguments)
        c = model.fit(X, targets(loss), W).dual_coef_
        reached = objective(loss, K @ c + model.intercept_, c @ K @ c)
        assert model.converged_, name
        assert reached == pytest.approx(expected, rel=1e-6), name
        assert reached - expected <= model.duality_gap_ * W.sum() + 1e-7 * abs(expected), name


@pytest.mark.parametrize("solver", ["primal", "random_features"])
def test_logistic_on_explicit_features_equals_logistic_regression(solver):
    own = {"kernel": "linear"} if solver == "primal" else {"n_components": 40}
    model = KernelClassifier(ALPHA, solver=solver, tol=1e-12, **own).fit(X, SIGNS, W)
    features = X if solver == "primal" else model._model.basis.tile(X).matrix() * np.sqrt(2 / 40)
    peer = LogisticRegression(C=1 / (2 * ALPHA), tol=1e-12, solver="newton-cholesky").fit(features, SIGNS, W)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(features), atol=1e-6)


@pytest.mark.heavy
def test_the_hinge_on_thousands_of_rows_reaches_svc_in_tens_of_steps():
    X, y = smooth_data(3200, noise=0.5)
    signs, peer = np.sign(y), SVC(C=10, gamma=0.5, tol=1e-6).fit(X, y > 0)
    model = KernelClassifier(0.05, loss="hinge", gamma=0.5, block_size=1000).fit(X, y > 0)
    assert (model.solver_, model.converged_) == ("cg", True)
    assert model.n_iter_ < 90
    c, own = model.dual_coef_, peer.dual_coef_[0]
    reached = np.maximum(0, 1 - signs * model.decision_function(X)).sum() + 0.05 * c @ rbf(X, X, 0.5) @ c
    dual = 0.1 * (np.abs(own).sum() - own @ rbf(peer.support_vectors_, peer.support_vectors_, 0.5) @ own / 2)
    assert reached == pytest.approx(dual, rel=2e-6)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.heavy
def test_the_dual_of_the_hinge_agrees_with_newtons_method(intercept, monkeypatch):
    monkeypatch.setattr("krr_dask._solvers.exact.smo._SET_ROWS", 64)
    X, y = smooth_data(300, noise=0.5)
    w = np.random.default_rng(0).integers(0, 3, 300)
    model = KernelClassifier(0.3, loss="hinge", gamma=0.5, fit_intercept=intercept, tol=1e-10)
    newton = model.set_params(max_iter=300).fit(X, y > 0, w).decision_function(X)
    monkeypatch.setattr("krr_dask._solvers.newton.method.Newton._start", None)
    np.testing.assert_allclose(model.set_params(max_iter=None).fit(X, y > 0, w).decision_function(X), newton, atol=1e-4)


@pytest.mark.heavy
def test_newtons_method_takes_over_where_the_dual_is_slow(monkeypatch):
    (X, y), model = smooth_data(100), KernelClassifier(0.3, loss="hinge", tol=1e-9)
    expected = model.fit(X, y > 0).decision_function(X)
    monkeypatch.setattr("krr_dask._solvers.exact.smo._descend", lambda *_: None)
    np.testing.assert_allclose(model.fit(X, y > 0).decision_function(X), expected, atol=1e-3)


@pytest.mark.heavy
def test_the_softmax_is_multinomial_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    X, y = smooth_data(200, targets=4, noise=0.5)
    y, w = np.array(list("abcd"))[y.argmax(axis=1)], np.random.default_rng(0).integers(0, 3, 200)
    expected = LogisticRegression(C=2, tol=1e-12, max_iter=1000).fit(X, y, w).predict_proba(X)
    for solver in ("dense", "cg", "primal"):
        model = KernelClassifier(0.25, kernel="linear", multi_class="softmax", solver=solver, tol=1e-11).fit(X, y, w)
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=2e-5, err_msg=solver)


def test_the_gap_bounds_the_error_of_a_loose_fit():
    model = KernelRegressor(ALPHA, loss="epsilon_insensitive", gamma=0.5, tol=0.05).fit(X, Y, W)
    c = model.dual_coef_
    excess = objective("epsilon_insensitive", K @ c + model.intercept_, c @ K @ c) - peer_objective(
        "epsilon_insensitive"
    )
    assert 0 < excess <= model.duality_gap_ * W.sum()


SMOOTH = [losses.Squared(), losses.Logistic(), losses.SquaredHinge(), losses.Poisson(), losses.Huber(0.7)]
KINKED = [losses.Hinge(), losses.Quantile(0.3), losses.EpsilonInsensitive(0.2), losses.Huber(0.7)]


@pytest.mark.parametrize("loss", SMOOTH + [loss.smoothed(0.6) for loss in KINKED], ids=repr)
def test_derivatives_match_finite_differences(loss):
    f, h = 2 * Y, 1e-6
    np.testing.assert_allclose(
        loss.gradient(f, SIGNS), (loss.value(f + h, SIGNS) - loss.value(f - h, SIGNS)) / (2 * h), atol=1e-6
    )
    np.testing.assert_allclose(
        loss.curvature(f, SIGNS), (loss.gradient(f + h, SIGNS) - loss.gradient(f - h, SIGNS)) / (2 * h), atol=1e-6
    )


@pytest.mark.parametrize("loss", KINKED, ids=repr)
def test_smoothing_is_the_moreau_envelope(loss):
    f, y, p = 2 * Y[:40, None], SIGNS[:40, None], np.linspace(-8, 8, 160_001)
    envelope = (loss.value(p, y) + (f - p) ** 2 / (2 * 0.6)).min(axis=1)
    np.testing.assert_allclose(loss.smoothed(0.6).value(f, y)[:, 0], envelope, atol=1e-6)


def test_a_users_loss_is_stationary_at_the_answer():
    model = KernelRegressor(ALPHA, loss=user_code.LogCosh(), gamma=0.5, tol=1e-13).fit(X, Y)
    np.testing.assert_allclose(-2 * ALPHA * model.dual_coef_, np.tanh(model.predict(X) - Y), atol=1e-6)


REGRESSION = ["huber", "quantile", "epsilon_insensitive", "poisson"]


@pytest.mark.parametrize("loss", REGRESSION)
@pytest.mark.parametrize("unit", [1e4, 1e-4])
@pytest.mark.heavy
def test_targets_in_any_unit_reach_the_peers_objective(loss, unit):
    same_problem = {
        "huber": {"alpha": ALPHA, "delta": 0.2 * unit},
        "quantile": {"alpha": ALPHA / unit, "quantile": 0.8},
        "epsilon_insensitive": {"alpha": ALPHA / unit, "epsilon": 0.1 * unit},
        "poisson": {"alpha": ALPHA * unit},
    }
    model = KernelRegressor(loss=loss, gamma=0.5, tol=1e-7, **same_problem[loss]).fit(X, unit * targets(loss), W)
    f, c = model.predict(X) / unit, model.dual_coef_ / unit
    f, c = (np.log(f), model.dual_coef_) if loss == "poisson" else (f, c)
    assert model.converged_
    assert objective(loss, f, c @ K @ c) == pytest.approx(peer_objective(loss), rel=1e-6)


@pytest.mark.parametrize("loss", REGRESSION)
def test_targets_far_from_the_losss_own_scale_converge(loss):
    large, small, constant = (
        KernelRegressor(1e-3 / max(y.std(), 1e-4), loss=loss).fit(X, y)
        for y in (1e4 * COUNTS, 1e-4 * COUNTS, np.full(250, 3.0))
    )
    assert (large.converged_, small.converged_, constant.converged_) == (True, True, True)
    assert np.abs(large.predict(X) / 1e4 - COUNTS).mean() < 0.5 * np.abs(np.median(COUNTS) - COUNTS).mean()
    tube = 0.1 if loss == "epsilon_insensitive" else 0
    assert np.abs(small.predict(X) - 1e-4 * COUNTS).mean() <= max(1e-4 * COUNTS.std(), tube)
    np.testing.assert_allclose(constant.predict(X), 3, atol=tube + 1e-4)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge", "squared"])
def test_separable_classes_with_a_rare_one(loss):
    labels = np.array(["a"] * 60 + ["b"] * 60 + ["rare"])
    points = np.random.default_rng(0).normal(size=(121, 2)) + 12 * np.unique(labels, return_inverse=True)[1][:, None]
    model = KernelClassifier(1e-6, loss=loss, gamma=0.05).fit(points, labels)
    assert np.isfinite(model.decision_function(points)).all()
    np.testing.assert_array_equal(model.predict(points), labels)
    assert hasattr(model, "predict_proba") == (loss == "logistic")


def test_class_weights_are_sample_weights():
    balanced = KernelClassifier(class_weight="balanced").fit(X, SIGNS)
    by_hand = KernelClassifier().fit(X, SIGNS, 125 / np.where(SIGNS > 0, np.sum(SIGNS > 0), np.sum(SIGNS < 0)))
    np.testing.assert_allclose(balanced.predict_proba(X), by_hand.predict_proba(X), atol=1e-8)
    rarer = int(SIGNS.sum() < 0)
    plain = KernelClassifier().fit(X, SIGNS)
    assert (balanced.predict_proba(X) - plain.predict_proba(X))[:, rarer].mean() > 0.005


def test_impossible_targets_are_refused():
    with pytest.raises(InputError, match="only one class"):
        KernelClassifier().fit(X, np.ones(250))
    with pytest.raises(InputError, match="counts of zero or more"):
        KernelRegressor(loss="poisson").fit(X, Y)
    with pytest.raises(InputError, match="Every count of a target is zero"):
        KernelRegressor(loss="poisson").fit(X, 0 * Y)
    with pytest.raises(InputError, match="penalty above zero"):
        KernelClassifier(0).fit(X, SIGNS)


@pytest.mark.parametrize("loss", ["huber", "quantile", "epsilon_insensitive"])
def test_how_wild_an_outlier_is_makes_no_difference(loss):
    mild, wild = (
        KernelRegressor(loss=loss, tol=1e-8).fit(X, np.append(Y[:-1], value)).predict(X) for value in (50, 1e12)
    )
    np.testing.assert_allclose(wild, mild, atol=1e-3)
    assert np.abs(wild - Y).mean() < 0.7 * np.abs(np.median(Y) - Y).mean()
