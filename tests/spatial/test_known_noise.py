"""Known variances of the observations, and a fixed signal variance, against scikit-learn's Gaussian process."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

from krr_dask import KernelRidge, KernelRidgeCV, load_model
from krr_dask.errors import ApproximationWarning, InputError, SettingWarning, TuningWarning

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.uniform(0, 10, (300, 2)), RANDOM.uniform(-1, 11, (40, 2))
KNOWN = np.exp(RANDOM.uniform(-6, 2, 300))
TRUTH = 2 * np.sin(X[:, 0]) * np.cos(X[:, 1] / 2)
Y = TRUTH + np.sqrt(KNOWN) * RANDOM.normal(size=300)
MATERN = {"kernel": "matern", "length_scale": 2.0}


def peer(noise, signal=3.0, rows=slice(None)):
    kernel = theirs.ConstantKernel(signal, "fixed") * theirs.Matern(2.0, "fixed")
    return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(X[rows], Y[rows])


@pytest.mark.parametrize("alpha", [0, 0.05])
@pytest.mark.parametrize(
    "solver",
    [
        {"solver": "dense"},
        {"solver": "cg", "deviations": "exact"},
        {"solver": "cg", "summation": "tree", "deviations": "exact"},
        {"solver": "nystrom", "centers": X},
        {"solver": "local", "cell_size": 1000},
    ],
    ids=lambda solver: "-".join(value for value in solver.values() if isinstance(value, str)),
)
def test_predictions_and_deviations(solver, alpha):
    weights = np.linspace(0.5, 2, 300)
    model = KernelRidge(alpha, **MATERN, **solver, signal_variance=3.0).fit(X, Y, weights, noise_variance=KNOWN)
    mean, deviation = peer(KNOWN + 3 * alpha / weights).predict(NEW, return_std=True)
    np.testing.assert_allclose(model.predict(NEW), mean, atol=2e-5)
    np.testing.assert_allclose(model.predict_std(NEW), deviation, rtol=1e-5)


def test_new_observations_take_their_own_variances():
    model = KernelRidge(0.05, **MATERN, signal_variance=3.0).fit(X, Y, noise_variance=KNOWN)
    mean, latent = peer(KNOWN + 0.15).predict(NEW, return_std=True)
    expected = np.sqrt(latent**2 + 0.15 + KNOWN[:40])
    for rows, known in (
        (NEW, pd.Series(KNOWN[:40])),
        (da.from_array(NEW, 7), KNOWN[:40]),
        (NEW, da.from_array(KNOWN[:40])),
    ):
        np.testing.assert_allclose(model.predict_std(rows, noise_variance=known), expected, rtol=1e-8)
        _, upper = model.predict_interval(rows, 0.95, noise_variance=known)
        np.testing.assert_allclose(upper, mean + norm.ppf(0.975) * expected, atol=1e-8)
    np.testing.assert_allclose(model.predict_std(NEW, noise_variance=0), model.predict_std(NEW, noise=True))
    with pytest.raises(InputError, match="one for each of the 40 rows"):
        model.predict_std(NEW, noise_variance=KNOWN)
    with pytest.raises(InputError, match="negative"):
        model.predict_interval(NEW, noise_variance=-1)


def test_an_unknown_signal_variance_is_the_likeliest(tmp_path):
    model = KernelRidge(0, **MATERN).fit(da.from_array(X, (70, 2)), Y, noise_variance=da.from_array(KNOWN, 110))
    fitted = GaussianProcessRegressor(theirs.ConstantKernel() * theirs.Matern(2.0, "fixed"), alpha=KNOWN).fit(X, Y)
    assert model.signal_variance_ == pytest.approx(fitted.kernel_.k1.constant_value, rel=5e-3)
    np.testing.assert_allclose(model.predict(NEW), peer(KNOWN, model.signal_variance_).predict(NEW), atol=1e-5)
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_allclose(loaded.predict_std(NEW, noise=True), model.predict_std(NEW, noise=True))


def test_with_a_fixed_variance_a_design_is_judged_before_any_data():
    model = KernelRidge(0.1, **MATERN, trend="linear", signal_variance=3.0)
    np.testing.assert_allclose(model.fit(X, np.zeros(300)).predict_std(NEW), model.fit(X, 9 * Y).predict_std(NEW))
    assert model.signal_variance_ == 3.0
    assert model.predict_std(NEW).min() > 0.1


@pytest.mark.parametrize("solver", [{"solver": "dense"}, {"solver": "nystrom", "centers": X}, {"solver": "local"}])
@pytest.mark.filterwarnings("ignore:The best alpha")
def test_each_penalty_is_scored_with_its_own_weights(solver):
    folds = [(np.arange(200), np.arange(200, 300))]
    model = KernelRidgeCV([0.0, 0.3], **MATERN, **solver, cv=folds, signal_variance=3.0).fit(X, Y, noise_variance=KNOWN)
    errors = [peer(KNOWN[:200] + 3 * alpha, rows=slice(200)).predict(X[200:]) - Y[200:] for alpha in (0, 0.3)]
    np.testing.assert_allclose(model.cv_results_["mse"], np.mean(np.square(errors), axis=1), rtol=1e-5)
    np.testing.assert_allclose(model.predict(NEW), peer(KNOWN + 3 * model.alpha_).predict(NEW), atol=2e-5)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.filterwarnings("ignore:The best alpha")
def test_tuning_gains_from_knowing_the_noise(cv):
    knowing = KernelRidgeCV(kernel="matern", cv=cv).fit(X, Y, noise_variance=KNOWN)
    plain = KernelRidgeCV(kernel="matern", cv=cv).fit(X, Y)
    assert np.std(knowing.predict(X) - TRUTH) < 0.5 * np.std(plain.predict(X) - TRUTH)
    assert hasattr(knowing, "log_marginal_likelihood_") == (cv is None)


@pytest.mark.parametrize("solver", [{"solver": "dense"}, {"solver": "nystrom", "centers": X}])
def test_added_rows_keep_the_signal_variance(solver):
    model = KernelRidge(0, **MATERN, **solver).partial_fit(X[:200], Y[:200], noise_variance=KNOWN[:200])
    signal = model.signal_variance_
    model.partial_fit(X[200:], Y[200:], noise_variance=KNOWN[200:])
    mean, deviation = peer(KNOWN, signal).predict(NEW, return_std=True)
    np.testing.assert_allclose(model.predict(NEW), mean, atol=2e-5)
    np.testing.assert_allclose(model.predict_std(NEW), deviation, rtol=1e-5)


def test_with_a_transform_the_variances_are_in_the_targets_units():
    y = np.exp(Y / 4)
    model = KernelRidge(0, **MATERN, signal_variance=3 / 16, target_transform="log")
    model.fit(X, y, noise_variance=KNOWN / 16 * y**2)
    np.testing.assert_allclose(np.log(model.predict(NEW)), peer(KNOWN).predict(NEW) / 4, atol=1e-5)
    np.testing.assert_allclose(
        model.predict_std(NEW, noise_variance=2), np.hypot(model.predict_std(NEW), 2**0.5), rtol=1e-6
    )


def test_exact_rows_are_met_and_the_jitter_is_reported():
    known = np.where(np.arange(300) < 10, 0, KNOWN)
    with pytest.warns(ApproximationWarning, match="noise_variance of zero"):
        model = KernelRidge(0, **MATERN, solver="cg", signal_variance=3.0).fit(X, Y, noise_variance=known)
    np.testing.assert_allclose(model.predict(NEW), peer(known).predict(NEW), atol=2e-5)


def test_bad_input_is_refused():
    model = KernelRidge(0.1, **MATERN)
    for known, cause in ((-KNOWN, "negative"), (KNOWN[:9], "inconsistent"), (KNOWN * np.nan, "NaN"), (X, "has shape")):
        with pytest.raises(InputError, match=cause):
            model.fit(X, Y, noise_variance=known)
    with pytest.raises(InputError, match="share one penalty"):
        KernelRidge([0.1, 1], **MATERN).fit(X, np.column_stack([Y, Y]), noise_variance=KNOWN)
    with pytest.raises(InputError, match="above zero"):
        KernelRidge(signal_variance=0).fit(X, Y)
    with pytest.warns(SettingWarning, match="alpha is 1 by default"):
        KernelRidge(**MATERN).fit(X, Y, noise_variance=0.1)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_a_huge_variance_leaves_its_row_out(solver):
    model = KernelRidge(0, **MATERN, solver=solver, signal_variance=3.0)
    model.fit(X, Y, noise_variance=np.where(np.arange(300) < 200, KNOWN, 1e12))
    np.testing.assert_allclose(model.predict(NEW), peer(KNOWN[:200], rows=slice(200)).predict(NEW), atol=2e-5)


def test_the_likelihood_keeps_a_given_penalty():
    model = KernelRidgeCV([0], kernel="matern", length_scale="auto").fit(X, Y, noise_variance=KNOWN)
    fitted = GaussianProcessRegressor(theirs.ConstantKernel() * theirs.Matern(), alpha=KNOWN).fit(X, Y)
    assert model.log_marginal_likelihood_ == pytest.approx(fitted.log_marginal_likelihood_value_, abs=1e-3)
    assert model.alpha_ == 0


def test_a_signal_variance_that_too_few_rows_gave_is_reported():
    with pytest.warns(TuningWarning, match="too few"):
        model = KernelRidge(0.1, **MATERN).partial_fit(X[:1], Y[:1], noise_variance=KNOWN[:1])
    with pytest.warns(SettingWarning, match="keeps the signal variance"):
        model.partial_fit(X[1:], Y[1:], noise_variance=KNOWN[1:])
