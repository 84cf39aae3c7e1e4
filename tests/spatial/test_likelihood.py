"""The likelihood against scikit-learn's and the textbook's, and what it learns."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

from krr_dask import KernelRidgeCV, load_model
from krr_dask import _costs as costs
from krr_dask._tuning.likelihood import learning, objective, scoring
from krr_dask.errors import InputError, TuningWarning
from krr_dask.kernels import RBF, Linear, Matern, Periodic, Polynomial, Rotated, Tanimoto


def field(kernel, X, noise, seed=0):
    factor = np.linalg.cholesky(kernel(X, X) + np.diag(np.broadcast_to(noise, len(X))))
    return factor @ np.random.default_rng(seed).normal(size=len(X))


def places(count, width=2, side=10):
    return np.random.default_rng(1).uniform(0, side, (count, width))


def density_of_contrasts(model, X, y, terms, weights=1.0, known=0.0):
    """REML by its definition: the density of an orthonormal basis of what the terms leave."""
    contrasts = scipy.linalg.null_space(terms.T) if terms.size else np.eye(len(X))
    noise = np.broadcast_to(model.signal_variance_ * model.alpha_ / weights + known, len(X))
    covariance = model.signal_variance_ * model.kernel_(X, X) + np.diag(noise)
    return scipy.stats.multivariate_normal(cov=contrasts.T @ covariance @ contrasts).logpdf(contrasts.T @ y)


@pytest.mark.parametrize("known", [None, np.linspace(0, 1, 200)])
@pytest.mark.parametrize("signal", [None, 3.0])
def test_the_maximum_is_scikit_learns(known, signal):
    X = places(200)
    y = field(4 * Matern(1.5, 0.8), X, 0.4 + (0 if known is None else known))
    model = KernelRidgeCV(kernel="matern", nu=0.8, cv="likelihood", signal_variance=signal)
    model.fit(X, y, noise_variance=known)
    constant = theirs.ConstantKernel() if signal is None else theirs.ConstantKernel(signal, "fixed")
    kernel = constant * theirs.Matern(nu=0.8) + theirs.WhiteKernel()
    peer = GaussianProcessRegressor(kernel, alpha=0 if known is None else known).fit(X, y)
    ours = [model.signal_variance_, model.length_scale_, model.alpha_ * model.signal_variance_][signal is not None :]
    assert model.log_marginal_likelihood_ == pytest.approx(peer.log_marginal_likelihood(np.log(ours)), abs=1e-7)
    assert model.log_marginal_likelihood_ > peer.log_marginal_likelihood_value_ - 1e-3
    np.testing.assert_allclose(ours, np.exp(peer.kernel_.theta), rtol=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "matern", "length_scale": "full", "nu": "auto"},
        {"kernel": Polynomial(0.1, 2)},
        {"kernel": Tanimoto()},
        {"kernel": Linear(columns=[0]) * RBF() + Matern(), "length_scale": "per_feature"},
    ],
)
def test_with_a_trend_and_weights_it_is_the_density_of_the_contrasts(settings):
    X = places(150)
    weights = np.linspace(0.5, 2, 150)
    y = field(Matern(2), X, 0.1 / weights) + 5 * X[:, 0] + 1000
    model = KernelRidgeCV(**settings, trend="linear", cv="likelihood").fit(X, y, weights)
    expected = density_of_contrasts(model, X, y, np.column_stack([np.ones(150), X]), weights)
    assert model.log_marginal_likelihood_ == pytest.approx(expected, abs=1e-5)


def test_targets_add_up_and_a_precomputed_kernel_has_a_likelihood():
    X = places(120)
    y = np.column_stack([field(Matern(2), X, 0.1), 50 * field(Matern(2), X, 0.1, seed=3)])
    K = Matern(2)(X, X)
    model = KernelRidgeCV(kernel="precomputed", cv="likelihood").fit(K, y)
    covariance = K + model.alpha_ * np.eye(120)
    pairs = zip(model.signal_variance_, y.T, strict=True)
    expected = sum(scipy.stats.multivariate_normal(cov=signal * covariance).logpdf(column) for signal, column in pairs)
    assert model.log_marginal_likelihood_ == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="positive definite"):
        KernelRidgeCV(kernel="sigmoid", cv="likelihood").fit(X, y)


@pytest.fixture
def by_sequence(monkeypatch):
    def switch():
        monkeypatch.setattr(learning, "EXACT_ROWS", 0)
        monkeypatch.setattr(learning, "_QUICK_ROWS", 0)

    return switch


@pytest.mark.parametrize("kernel", [Matern(nu=0.5), Matern(nu=0.5) + Linear(columns=[1])], ids=["neighbours", "blocks"])
@pytest.mark.parametrize("known", [None, np.linspace(0, 0.2, 900)])
def test_for_many_rows_it_is_near_the_exact_one(kernel, known, by_sequence):
    X = places(900)
    y = field(Matern(1.5, 0.5), X, 0.1 + (0 if known is None else known)) + X[:, 0] + X[:, 1]
    model = KernelRidgeCV(kernel=kernel, length_scale="auto", trend=[0], cv="likelihood")
    best = model.fit(X, y, noise_variance=known).log_marginal_likelihood_
    by_sequence()
    claimed = model.fit(X, y, noise_variance=known).log_marginal_likelihood_
    terms = np.column_stack([np.ones(900), X[:, 0]])
    reached = density_of_contrasts(model, X, y, terms, known=0 if known is None else known)
    assert best - 0.3 < reached < best + 1e-2
    assert 0 < abs(claimed - reached) < 2


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("known", [None, np.linspace(0, 0.2, 300)])
def test_the_gradient_is_the_costs(exact, known, by_sequence, monkeypatch):
    checked = []

    def checking(cost, state, least_gain):
        point = state.point + 0.1 * cost.reach
        steps = np.diag(1e-4 * cost.reach)
        expected = [(cost.cost(point + step) - cost.cost(point - step)) / (2 * step.sum()) for step in steps]
        np.testing.assert_allclose(
            cost.slopes(point).gradient * cost.reach, expected * cost.reach, rtol=2e-3, atol=2e-2
        )
        checked.append(len(point))
        return state.replace(is_done=True)

    monkeypatch.setattr(scoring, "_advanced", checking)
    if not exact:
        by_sequence()
    X = places(300)
    y = np.column_stack([field(Matern(2), X, 0.1), field(Matern(2), X, 0.1, seed=5)])
    kernel = Matern() + Periodic(3, columns=[0])
    KernelRidgeCV(kernel=kernel, length_scale="full", nu="auto", trend=[1], cv="likelihood").fit(
        X, y, noise_variance=known
    )
    assert set(checked) == {9 + (known is not None)}


@pytest.mark.parametrize(("rows", "span"), [(200, 20), (3000, 400)])
@pytest.mark.parametrize("period", [0.91, 1.03, 1.1])
def test_a_period_is_learned_from_a_tenth_away(rows, span, period):
    def signal(t):
        return np.sin(2 * np.pi * t[:, 0] / period) + 0.5 * np.cos(4 * np.pi * t[:, 0] / period) + 0.2 * t[:, 0]

    t = places(rows, 1, span)
    y = signal(t) + 0.1 * np.random.default_rng(0).normal(size=rows)
    model = KernelRidgeCV(kernel=Periodic(1.0), trend="linear", cv="likelihood").fit(t, y)
    later = np.linspace(span, 1.25 * span, 300)[:, None]
    assert np.std(model.predict(later) - signal(later)) < 0.08
    assert model.kernel_.period == pytest.approx(period, rel=1e-3)


def test_another_cv_keeps_the_period():
    t = places(200, 1, 20)
    model = KernelRidgeCV(kernel=Periodic(1.0), length_scale="auto", alphas=[0.1]).fit(t, np.sin(6.1 * t[:, 0]))
    assert model.kernel_.period == 1.0


@pytest.mark.parametrize(("rows", "cv"), [(500, "likelihood"), (3000, 0.2)])
@pytest.mark.filterwarnings("ignore:The best alpha")
def test_rotated_axes_are_learned_and_stored(rows, cv, tmp_path):
    X = places(rows + 500, side=30)
    truth = Rotated(Matern([8, 1], 0.5), 45)
    y = field(truth, X, 0.01)
    model = KernelRidgeCV(kernel="matern", nu=0.5, length_scale="full", cv=cv).fit(X[:rows], y[:rows])
    by_hand = KernelRidgeCV([0.01], kernel=truth, cv=0.2).fit(X[:rows], y[:rows])
    errors = [np.std(each.predict(X[rows:]) - y[rows:]) for each in (model, by_hand)]
    assert errors[0] < 1.03 * errors[1]
    long, short = model.kernel_.kernel.length_scale
    assert long / short == pytest.approx(8, rel=8 / np.sqrt(rows))
    np.testing.assert_allclose(model.kernel_.axes[0], [0.5**0.5] * 2, atol=0.03)
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    assert (loaded.kernel_, loaded.get_params()) == (model.kernel_, model.get_params())


def test_rotated_axes_on_the_globe():
    X = places(500, side=4) + [178, 58]
    truth = Rotated(Matern([200, 40], 0.5), 120, center=(180, 60))
    settings = {"kernel": "matern", "nu": 0.5, "length_scale": "full", "coordinates": "lonlat", "cv": "likelihood"}
    model = KernelRidgeCV(**settings).fit(X, field(truth, X, 0.01))
    east, north = model.kernel_.axes[0]
    assert np.degrees(np.arctan2(north, east)) % 180 == pytest.approx(120, abs=5)
    with pytest.raises(InputError, match="one region at a time"):
        KernelRidgeCV(**settings).fit(places(100) * [36, 16] - [0, 80], np.arange(100.0))


@pytest.mark.parametrize("nu", [0.3, 1.1])
def test_the_smoothness_is_learned(nu, tmp_path):
    X = places(1200)
    model = KernelRidgeCV(kernel="matern", nu="auto", cv="likelihood").fit(X, field(Matern(2, nu), X, 1e-4))
    assert model.nu_ == pytest.approx(nu, rel=0.25)
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    assert (loaded.nu, loaded.nu_, loaded.log_marginal_likelihood_) == (
        "auto",
        model.nu_,
        model.log_marginal_likelihood_,
    )


@pytest.mark.parametrize("cv", ["likelihood", None])
@pytest.mark.filterwarnings("ignore:The best alpha")
def test_space_and_time_get_a_scale_each(cv):
    X = places(700, 3) * [1, 1, 10] + [0, 40, 19_000]
    y = field(Rotated(Matern([400, 400, 25], 0.5), np.eye(3), center=(5, 45)), X, 0.01)
    model = KernelRidgeCV(kernel="matern", nu=0.5, coordinates="lonlat", cv=cv).fit(X, y)
    east, north, time = model.length_scale_
    assert east == north
    assert east / time == pytest.approx(16, rel=0.25)


def test_the_terms_of_a_sum_part_ways():
    X = places(600, 1, 60)
    y = field(3 * RBF(6) + RBF(0.3), X, 0.01)
    model = KernelRidgeCV(kernel=RBF() + RBF(), length_scale="auto", cv="likelihood").fit(X, y)
    terms = model.kernel_.left, model.kernel_.right
    np.testing.assert_allclose(sorted(term.kernel.length_scale for term in terms), [0.3, 6], rtol=0.35)
    assert sum(term.factor for term in terms) == pytest.approx(1)


def test_an_interrupted_search_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    X = places(200)
    y = field(Rotated(Matern([3, 1]), 20), X, 0.05)
    model = KernelRidgeCV(kernel="matern", length_scale="full", cv="likelihood", work_dir=tmp_path, random_state=0)
    slopes, calls = objective.Cost.slopes, []

    def counted(cost, point):
        calls.append(point)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return slopes(cost, point)

    monkeypatch.setattr(objective.Cost, "slopes", counted)
    stop = 0
    unbroken, steps = model.fit(X, y).kernel_, len(calls)
    stop = steps + 4
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert model.fit(X, y).kernel_ == unbroken
    assert len(calls) == 2 * steps + 1


def test_a_search_that_does_not_end_says_so(monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_STEPS", 1)
    X = places(100)
    with pytest.warns(TuningWarning, match="still rising"):
        KernelRidgeCV(kernel="matern", cv="likelihood").fit(X, field(Matern(2), X, 0.05))


@pytest.mark.parametrize("shared", [True, False])
def test_the_terms_of_a_sum_share_their_axes_and_a_tree_unless_each_is_rotated(shared, monkeypatch):
    monkeypatch.setattr(costs, "TREE_SETUP", 0)
    monkeypatch.setattr(costs, "TREE_ENTRIES", {2: (1, 1)})
    monkeypatch.setattr(costs, "TREE_ROW", 0)
    X = places(500)
    y = field(Rotated(Matern([4, 1]) + RBF([1, 0.25]), 60), X, 0.01)
    kernel = Matern() + RBF() if shared else Rotated(Matern()) + Rotated(RBF())
    model = KernelRidgeCV(kernel=kernel, length_scale="full", cv="likelihood", solver="cg").fit(X, y)
    assert (model.residual_check_ is not None) == shared
    for rotated in [model.kernel_] if shared else [model.kernel_.left.kernel, model.kernel_.right.kernel]:
        np.testing.assert_allclose(rotated.axes[0], [0.5, 0.866], atol=0.05 if shared else 0.2)
    np.testing.assert_allclose(model.predict(X) + model.alpha_ * model.dual_coef_, y, atol=1e-4)
