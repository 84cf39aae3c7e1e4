"""The local solver with a given kernel."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from krr_dask import KernelClassifier, KernelClassifierCV, KernelRegressor, KernelRidge, KernelRidgeCV, load_model
from krr_dask._solvers.local import basis, stage
from krr_dask._solvers.local.cell_solvers import ExactCells
from krr_dask.errors import InputError, SettingWarning
from tests.reference import field, kriging, matern, ridge

X, Y = field(2400)
NEW, TRUTH = field(300, seed=1, noise=0)
SCALE, ALPHA = 0.3, 0.02
MATERN = {"kernel": "matern", "length_scale": SCALE, "fit_intercept": True, "random_state": 0}
LOCAL = MATERN | {"solver": "local", "cell_size": 150}


def kernel(A, B):
    return matern(A, B, SCALE, 1.5)


def exact(X, y, new=NEW, w=None):
    coefficients, intercept = ridge(kernel(X, X), y, ALPHA, w, intercept=True)
    return kernel(new, X) @ coefficients + intercept


def rms(values):
    return np.sqrt(np.mean(values**2))


def error_over_exact(model):
    """Return the model's distance from the true function, over that of the exact model."""
    return rms(model.predict(NEW) - TRUTH) / rms(exact(X, Y) - TRUTH)


def cell_sizes(model):
    return model._model.basis.stages[0].table.sizes


@pytest.fixture(scope="module")
def model():
    return KernelRidge(ALPHA, **LOCAL).fit(X, Y)


def test_one_cell_is_the_exact_model_with_weights_and_several_targets():
    w = np.random.default_rng(0).uniform(0, 3, 200) * (np.arange(200) % 7 > 0)
    targets = np.column_stack([Y[:200], X[:200, 1]])
    model = KernelRidge(ALPHA, **LOCAL | {"cell_size": 200}).fit(X[:200], targets, w)
    np.testing.assert_allclose(model.predict(NEW).T, [exact(X[:200], y, w=w) for y in targets.T], atol=1e-8)


def test_many_cells_come_close_to_the_exact_model(model):
    assert model.solver_ == "local" and model._model.facts.approximate
    assert 12 <= len(cell_sizes(model)) <= 24 and cell_sizes(model).sum() == len(X)
    assert error_over_exact(model) < 1.15


def test_each_cell_is_solved_exactly(model):
    ends = np.cumsum(cell_sizes(model))[:-1]
    targets = {tuple(row): y for row, y in zip(X, Y, strict=True)}
    for rows, coefficients in zip(np.split(model.X_fit_, ends), np.split(model.dual_coef_, ends), strict=True):
        y = np.array([targets.pop(tuple(row)) for row in rows])
        np.testing.assert_allclose(coefficients, ridge(kernel(rows, rows), y, ALPHA, intercept=True)[0], atol=1e-6)
    assert not targets


@pytest.mark.parametrize("features", [2, 6])
def test_predictions_are_continuous_across_cells_and_regions(features):
    rows, y = field(2400, features, noise=1)  # so that neighbouring cells disagree
    model = KernelRidge(ALPHA, **LOCAL | {"cell_size": 30}).fit(rows, y)
    line = np.linspace(np.full(features, -0.5), np.linspace(1.5, 1, features), 2001)
    for _ in range(6):  # close in on the steepest step, which a jump would survive
        values = model.predict(line)
        steps = np.abs(np.diff(values))
        line = np.linspace(line[steps.argmax()], line[steps.argmax() + 1], 11)
    assert steps.max() < 1e-5


def test_a_row_alone_is_predicted_as_among_others(model, monkeypatch):
    together = model.predict(NEW)
    np.testing.assert_allclose([model.predict(row[None])[0] for row in NEW[:20]], together[:20], atol=1e-9)
    monkeypatch.setattr(stage, "_FEW_ROWS", 0)
    np.testing.assert_allclose(model.predict(NEW), together, atol=1e-9)


def test_many_rows_at_once_are_predicted_exactly_from_a_large_cell():
    many, _ = field(1000, seed=3)
    model = KernelRidge(ALPHA, **LOCAL | {"cell_size": 3000}).fit(X[:2307], Y[:2307])
    np.testing.assert_allclose(model.predict(many), exact(X[:2307], Y[:2307], many), atol=1e-7)


def test_the_model_does_not_depend_on_how_the_rows_are_held(model):
    for rows in (da.from_array(X, chunks=(170, -1)), sparse.csr_matrix(X)):
        other = KernelRidge(ALPHA, **LOCAL).fit(rows, Y)
        np.testing.assert_allclose(other.predict(NEW), model.predict(NEW), atol=1e-8)


def test_thousands_of_equal_rows_do_no_harm(model):
    error_without = error_over_exact(model)
    copies = np.tile(X[:1], (5000, 1))
    y = Y[0] + 0.1 * np.random.default_rng(0).normal(size=5000)
    model = KernelRidge(ALPHA, **LOCAL).fit(np.vstack([X, copies]), np.append(Y, y))
    assert cell_sizes(model).max() < 300
    assert abs(model.predict(X[:1])[0] - y.mean()) < 0.01
    assert error_over_exact(model) < 1.1 * error_without


@pytest.mark.parametrize("far", [1e4, 1e15, -1e100])
def test_one_far_value_does_no_harm(far):
    rows = X.copy()
    rows[7, 0] = far
    model = KernelRidge(ALPHA, **LOCAL).fit(rows, Y)
    assert error_over_exact(model) < 1.15
    assert Y.min() < model.predict([[-far, 0.5]])[0] < Y.max()


@pytest.mark.parametrize(
    "settings", [{"tol": 1e-6}, {"multi_class": "softmax"}, {"loss": "squared_hinge"}, {"loss": "hinge"}]
)
def test_cells_of_one_class_do_no_harm(settings):
    def labels(rows):
        return np.digitize(rows[:, 0], [0.5, 0.9])

    model = KernelClassifier(ALPHA, **LOCAL | {"tol": 1e-3} | settings).fit(X[:1200], labels(X[:1200]))
    assert model.converged_ and np.abs(model.decision_function(NEW)).max() < 25
    assert model.score(NEW, labels(NEW)) > 0.96


def test_probabilities_and_counts_are_close_to_the_truth():
    random = np.random.default_rng(0)
    _, f = field(2400, noise=0)
    classifier = KernelClassifier(0.3, **LOCAL).fit(X, random.random(2400) < expit(2 * f - 3))
    assert rms(classifier.predict_proba(NEW)[:, 1] - expit(2 * TRUTH - 3)) < 0.08
    counts = KernelRegressor(1, loss="poisson", **LOCAL).fit(X, random.poisson(np.exp(2 * f - 4)))
    assert rms(np.sqrt(counts.predict(NEW)) - np.exp(TRUTH - 2)) < 0.12


def test_a_trend_is_shared_by_all_the_cells():
    model = KernelRidge(ALPHA, **LOCAL, trend="linear").fit(X, Y)
    tilted = KernelRidge(ALPHA, **LOCAL, trend="linear").fit(X, Y + X @ [50, -20])
    np.testing.assert_allclose(tilted.trend_coef_ - model.trend_coef_, [50, -20], atol=1e-6)
    np.testing.assert_allclose(tilted.predict(5 * NEW), model.predict(5 * NEW) + 5 * NEW @ [50, -20], atol=1e-5)


def test_deviations_are_close_to_the_exact_ones_and_the_covariance_is_one(model):
    _, covariance, *_ = kriging(kernel, lambda A: np.ones((len(A), 1)), X, Y, ALPHA, NEW[:60])
    deviations = model.predict_std(NEW[:60])
    assert 1 <= np.median(deviations / np.sqrt(covariance.diagonal())) < 1.15
    joint = model.predict_cov(NEW[:60])
    np.testing.assert_allclose(joint.diagonal(), deviations**2, atol=1e-10)
    assert np.linalg.eigvalsh(joint).min() > -1e-10


def test_gradients_are_those_of_the_predictions(model):
    step = 1e-5 * np.eye(2)
    differences = [(model.predict(NEW + shift) - model.predict(NEW - shift)) / 2e-5 for shift in step]
    np.testing.assert_allclose(model.predict_gradient(NEW).T, differences, atol=2e-3)


def test_tuning_chooses_as_the_exact_solver_does():
    search = {"alphas": [1e-4, 0.03, 10], "cv": 2}
    local, dense = (KernelRidgeCV(**search, **settings).fit(X, Y) for settings in (LOCAL, MATERN))
    assert local.alpha_ == dense.alpha_ == 0.03
    np.testing.assert_allclose(local.cv_results_["mse"][1], dense.cv_results_["mse"][1], rtol=0.03)
    classifier = KernelClassifierCV(alphas=[1e-3, 0.1, 100], cv=2, **LOCAL).fit(X[:600], Y[:600] > 1.5)
    assert classifier.alpha_ < 100 and classifier.score(X[600:], Y[600:] > 1.5) > 0.93


@pytest.mark.parametrize("is_held", [True, False])
def test_it_is_saved_and_pickled_whether_or_not_it_fits_in_memory(model, tmp_path, monkeypatch, is_held):
    monkeypatch.setattr(basis, "HELD_SHARE", 0.25 * is_held)
    fitted = KernelRidge(ALPHA, **LOCAL, work_dir=tmp_path / "work").fit(X, Y)
    assert fitted._model.basis.stages[0].table.in_memory == is_held
    fitted.save(tmp_path / "model")
    pickled = pickle.dumps(fitted)
    np.testing.assert_array_equal(fitted.predict(NEW), model.predict(NEW))
    del fitted
    assert not list((tmp_path / "work").iterdir())
    for copy in (load_model(tmp_path / "model"), pickle.loads(pickled)):
        np.testing.assert_array_equal(copy.predict(NEW, return_std=True), model.predict(NEW, return_std=True))


def test_added_rows_solve_only_the_cells_that_gain_them(monkeypatch, tmp_path):
    KernelRidge(ALPHA, **LOCAL).fit(X, Y).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    before = model.predict(NEW)
    corner = 0.05 * field(30, seed=2)[0]
    solved, solve = [], ExactCells.__call__
    monkeypatch.setattr(ExactCells, "__call__", lambda self, records: solved.append(records) or solve(self, records))
    model.partial_fit(corner, np.full(30, 2.0))
    assert len(solved) == 1 and cell_sizes(model).sum() == len(X) + 30
    far = NEW.min(axis=1) > 0.6
    np.testing.assert_allclose(model.predict(NEW)[far], before[far], atol=1e-9)
    expected = exact(np.vstack([X, corner]), np.append(Y, np.full(30, 2.0)), corner)
    np.testing.assert_allclose(model.predict(corner), expected, atol=0.02)


def test_a_model_that_grows_tenfold_keeps_its_cells_small_and_its_accuracy():
    model = KernelRidge(ALPHA, **LOCAL)
    for part in np.array_split(np.arange(len(X)), 10):
        model.partial_fit(X[part], Y[part])
    assert cell_sizes(model).max() < 250
    assert error_over_exact(model) < 1.15


def test_a_classifier_learns_a_class_that_comes_later():
    labels = np.array(["a", "b", "c"])[np.digitize(X[:900, 0], [0.4, 0.8])]
    early = labels != "c"
    model = KernelClassifier(ALPHA, **LOCAL, tol=1e-3)
    model.partial_fit(X[:900][early], labels[early], classes=["a", "b", "c"])
    with pytest.raises(InputError, match="the label 'd', which is not among the classes"):
        model.partial_fit(X[:1], ["d"])
    with pytest.raises(InputError, match="classes differs from the model's"):
        model.partial_fit(X[:1], ["a"], classes=["a", "b"])
    assert model.partial_fit(X[:900][~early], labels[~early]).score(X[:900], labels) > 0.97


def test_only_local_models_of_other_losses_have_partial_fit():
    assert hasattr(KernelClassifier(solver="local"), "partial_fit")
    assert not hasattr(KernelClassifier(), "partial_fit")
    assert not hasattr(KernelRegressor(loss="huber").fit(X[:30], Y[:30]), "partial_fit")
    with pytest.raises(InputError, match="class_weight='balanced' would change"):
        KernelClassifier(solver="local", class_weight="balanced").partial_fit(X, Y > 1)


def test_settings_of_other_solvers_are_warned_of():
    with pytest.warns(SettingWarning, match="cell_size has no effect with the dense solver"):
        KernelRidge(ALPHA, **MATERN, cell_size=10).fit(X[:50], Y[:50])
    with pytest.warns(SettingWarning, match="n_components has no effect with the local solver"):
        KernelRidge(ALPHA, **LOCAL, n_components=10).fit(X[:50], Y[:50])


def test_a_job_plans_runs_predicts_and_makes_a_curve(space):
    job = {"model": {"solver": "local", "cell_size": 60}}
    assert "cells of 60 rows" in space.command("plan", space.job(**job))
    space.run(**job)
    assert space.metrics["solver"] == "local" and space.metrics["approximate"] and space.metrics["test"]["r2"] > 0.98
    assert "An approximate" in (space.out / "report.html").read_text("utf-8")
    space.command(
        "predict", space.out / "model.zarr", space.folder / "houses.csv", "-o", space.folder / "p.csv", "--std"
    )
    assert "local" in space.command("inspect", space.out / "model.zarr")
    assert "each doubling lowers" in space.command("curve", space.job(**job))
    assert "time_limit has no effect with a kernel that is given" in space.run("--force", model={"time_limit": 9})
