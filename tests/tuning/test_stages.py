"""The learned kernel on the local solver."""

import pickle
import time
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, TimeSeriesSplit

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, kernels, load_model
from krr_dask._data.arrays import rows_from_arrays
from krr_dask._model import effects
from krr_dask._plan.shape import Request, Work
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask._solvers.choice import choose
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.validated import ValidatedLogistic, ValidatedRidge
from krr_dask._training.fit_plan import shape_of
from krr_dask._training.problem import Data
from krr_dask._tuning.staged import learner, schedule
from krr_dask.errors import ApproximationWarning, SettingWarning, TuningWarning
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import field, rbf

pytestmark = pytest.mark.heavy

X, F = field(4000, 3, noise=0)
NEW, NEW_F = field(1500, 3, seed=1, noise=0)
NOISE = 0.1
Y = F + NOISE * np.random.default_rng(2).normal(size=len(F))
LOCAL = {"effort": "fast", "solver": "local", "cell_size": 200}


def rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.fixture(scope="module")
def model():
    return AutoKernelRegressor(**LOCAL).fit(X, Y)


def cell(y, w, groups, held_out):
    """Return a cell's records and the arguments of its solver, with the covariance that includes the cell's mean."""
    rows = X[: len(y)]
    fields = {"kernel": bind(kernels.RBF(0.5), Space(3)), "layout": Layout(3, 1), "alphas": np.array([[0.1]])}
    return np.column_stack([rows, w, y, groups, held_out]), fields | {"may_round": False}, rbf(rows, rows, 2) + 1


@pytest.mark.parametrize("groups", [np.full(40, -1), np.arange(40) % 15], ids=["rows", "groups"])
def test_a_cell_gives_each_row_the_prediction_of_a_fit_without_it(groups):
    y, w, held_out = Y[:40], np.linspace(0.5, 2, 40), np.arange(40) >= 32
    records, fields, covariance = cell(y, w, groups, held_out)
    fit = ValidatedRidge(**fields)(records)

    def predicted(used):
        return covariance[:, used] @ np.linalg.solve((covariance + np.diag(0.1 / w))[np.ix_(used, used)], y[used])

    units = np.where(groups < 0, np.arange(40), groups)
    expected = [predicted(~held_out & (held_out[row] | (units != units[row])))[row] for row in range(40)]
    np.testing.assert_allclose(fit.left_out[:, 0], expected, atol=1e-9)
    values = (covariance - 1) @ fit.coefficients + fit.intercept
    np.testing.assert_allclose(values.T, [predicted(np.ones(40, bool)), predicted(~held_out)], atol=1e-9)


def test_a_logistic_cell_is_near_the_minimum_of_its_objective():
    y = np.where(Y[:80] + np.random.default_rng(0).normal(size=80) > 1.5, 1.0, -1.0)
    records, fields, covariance = cell(y, np.ones(80), np.full(80, -1), np.zeros(80))
    f = covariance @ ValidatedLogistic(**fields, offset=0.3)(records).coefficients[:, 0]
    reference = np.zeros(80)
    for _ in range(30):
        p = expit(reference + 0.3)
        curvature = p * (1 - p)
        working = reference + ((y > 0) - p) / curvature
        reference = covariance @ np.linalg.solve(covariance + np.diag(0.2 / curvature), working)
    np.testing.assert_allclose(expit(f + 0.3), expit(reference + 0.3), atol=0.01)


def test_it_fits_a_smooth_function_with_calibrated_intervals(model):
    assert model.solver_ == "local" and rms(model.predict(NEW) - NEW_F) < 0.35 * NOISE
    assert model.feature_importances_.argmin() == 1 and model.feature_importances_[1] < 0.02
    fresh = NEW_F + NOISE * np.random.default_rng(3).normal(size=len(NEW))
    lower, upper = model.predict_interval(NEW)
    assert 0.86 < np.mean((lower < fresh) & (fresh < upper)) < 0.94
    assert 0.8 * NOISE < np.median(model.predict_std(NEW[:50], noise=True)) < 1.25 * NOISE


def test_importances_of_a_wide_table_come_from_slopes(model, monkeypatch):
    monkeypatch.setattr(effects, "_TOO_SLOW_SECONDS", 0)
    monkeypatch.delattr(effects, "outcomes")
    shares = AutoKernelRegressor(**LOCAL).fit(X, Y).feature_importances_
    assert np.argsort(shares).tolist() == np.argsort(model.feature_importances_).tolist() and shares[1] < 0.02


@pytest.mark.slow
def test_an_additive_part_finds_a_sharp_effect_in_noise(tmp_path):
    def table(rows, seed):
        random = np.random.default_rng(seed)
        X = np.column_stack([random.integers(100, size=rows), random.random((rows, 4))])
        f = np.random.default_rng(9).normal(size=100)[X[:, 0].astype(int)] / 2 + np.sin(5 * X[:, 1] * X[:, 2])
        return X, f, f + random.normal(size=rows)

    (X, _, y), (new, truth, _) = table(8000, 0), table(500, 1)
    for kind, target in ((AutoKernelRegressor, y), (AutoKernelClassifier, y > 0.5)):
        model = kind(**LOCAL).partial_fit(X[:7500], target[:7500]).partial_fit(X[7500:], target[7500:])
        assert model._model.basis.additive is not None
        assert np.corrcoef(model._values(new)[:, 0], truth)[0, 1] > 0.9
        model.save(tmp_path / "model")
        np.testing.assert_array_equal(load_model(tmp_path / "model")._values(new), model._values(new))


def test_it_keeps_what_programs_use_of_an_exact_model(model, tmp_path):
    exact = AutoKernelRegressor("fast").fit(X[:200], Y[:200])
    assert exact.stages_ == 1
    assert [
        name for name in [*dir(exact), *vars(exact)] if name[0] != "_" and hasattr(exact, name) > hasattr(model, name)
    ] == []
    assert exact.cv_results_.keys() <= model.cv_results_.keys()
    model.save(tmp_path / "model")
    for copy in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.stages_ == model.stages_
        np.testing.assert_array_equal(copy.predict_interval(NEW), model.predict_interval(NEW))


@pytest.mark.slow
def test_a_second_stage_finds_what_the_first_cut_through(tmp_path):
    def two_patterns(rows, seed):
        X = np.random.default_rng(seed).random((rows, 4))
        return X, np.sin(30 * X[:, 0]) * np.sin(30 * X[:, 1]) + np.sin(25 * X[:, 2]) * np.sin(25 * X[:, 3]) / 2

    new, truth = two_patterns(500, 1)
    model = AutoKernelRegressor(**LOCAL | {"effort": "standard", "cell_size": 300}).fit(*two_patterns(4500, 0))
    assert model.stages_ > 1 and rms(model.predict(new) - truth) < 0.15
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load_model(tmp_path / "model").predict(new), model.predict(new))


def test_noise_gets_one_stage_no_confidence_and_a_warning():
    labels = np.random.default_rng(0).random(len(X)) < 0.5
    with pytest.warns(TuningWarning, match="no better than a constant"):
        model = AutoKernelClassifier(**LOCAL | {"effort": "standard"}).fit(X, labels)
    assert model.stages_ == 1 and np.abs(model.predict_proba(NEW) - 0.5).max() < 0.15


@pytest.mark.parametrize("classes", [2, 4])
def test_probabilities_are_near_the_true_ones(classes):
    def chances(f):
        return softmax(np.outer(f - 1.5, np.linspace(-1.5, 1.5, classes)) + np.arange(classes) % 2, axis=1)

    def drawn(f):
        return (np.random.default_rng(0).random((len(f), 1)) > chances(f).cumsum(axis=1)).sum(axis=1)

    model = AutoKernelClassifier(**LOCAL).fit(X, drawn(F))
    assert log_loss(drawn(NEW_F), model.predict_proba(NEW)) < log_loss(drawn(NEW_F), chances(NEW_F)) + 0.04


@pytest.mark.slow
def test_counts_and_quantiles_mean_what_their_losses_do():
    counts = np.random.default_rng(0).poisson(np.exp(F - 2))
    predicted = AutoKernelRegressor(**LOCAL, loss="poisson").fit(X, counts).predict(NEW)
    assert abs(predicted.mean() / np.exp(NEW_F - 2).mean() - 1) < 0.1
    assert rms(np.sqrt(predicted) - np.exp(NEW_F / 2 - 1)) < 0.12
    upper = AutoKernelRegressor(**LOCAL, loss="quantile", quantile=0.8).fit(X[:3200], Y[:3200])
    assert 0.7 < np.mean(Y[3200:] < upper.predict(X[3200:])) < 0.87


def test_weights_and_several_targets():
    spoilt = np.arange(len(X)) % 4 == 0
    targets = np.column_stack([Y + 50 * spoilt, 1000 * X[:, 1]])
    model = AutoKernelRegressor(**LOCAL).fit(X, targets, sample_weight=7.0 * ~spoilt)
    errors = model.predict(NEW) - np.column_stack([NEW_F, 1000 * NEW[:, 1]])
    assert rms(errors[:, 0]) < 0.7 * NOISE and rms(errors[:, 1]) < 20


@pytest.mark.slow
def test_groups_are_held_out_together():
    random = np.random.default_rng(0)

    def grouped(count):
        groups = np.repeat(np.arange(count), 5)
        rows = random.random((count, 3))[groups] + 1e-3 * random.normal(size=(len(groups), 3))
        return rows, 3 * rows[:, 0] + 0.3 * random.normal(size=count)[groups], groups

    rows, y, groups = grouped(3500)
    model = AutoKernelRegressor(**LOCAL).fit(rows, y, groups=groups)
    rows, y, _ = grouped(400)
    lower, upper = model.predict_interval(rows)
    assert 0.85 < np.mean((lower < y) & (y < upper)) < 0.95 and rms(model.predict(rows) - y) < 0.33


@pytest.mark.parametrize("edges", [[1.5], [1, 2]])
def test_folds_of_rows_that_are_sorted_by_class_do_not_calibrate_the_model(edges):
    order = np.argsort(F)
    with pytest.warns(TuningWarning, match="classes of the held-out rows .* are unlike the table's"):
        model = AutoKernelClassifier(**LOCAL, cv=KFold(5)).fit(X[order], np.digitize(F[order], edges))
    assert model.score(NEW, np.digitize(NEW_F, edges)) > 0.93


def test_probabilities_follow_the_tables_classes_and_not_those_of_the_held_out_rows():
    labels = np.random.default_rng(0).random(len(X)) < np.where(np.arange(len(X)) < 3200, 0.55, 0.3)
    with pytest.warns(TuningWarning, match="no better than a constant"):
        model = AutoKernelClassifier(**LOCAL, cv=KFold(5)).fit(X, labels)
    assert abs(model.predict_proba(NEW)[:, 1].mean() - 0.5) < 0.05  # the held-out rows have 0.3


def test_many_small_folds_still_calibrate_the_intervals():
    model = AutoKernelRegressor("fast", solver="local", cv=70).fit(X[:3100], Y[:3100])
    lower, upper = model.predict_interval(X[3100:], level=0.99)
    assert np.mean((lower < Y[3100:]) & (upper > Y[3100:])) > 0.97


def test_deviations_are_not_too_small_above_a_global_part(model):
    assert model._model.basis.stages[0].is_global
    assert np.mean(np.abs(model.predict(NEW) - NEW_F) < 2 * model.predict_std(NEW)) > 0.9


def test_time_is_held_out_from_the_end():
    drift = np.cumsum(np.random.default_rng(0).normal(size=len(X))) / 30
    rows = np.column_stack([np.arange(len(X)), X])
    widths = [
        np.median(np.diff(AutoKernelRegressor(**LOCAL, cv=cv).fit(rows, Y + drift).predict_interval(rows), axis=0))
        for cv in (None, TimeSeriesSplit(4))
    ]
    assert widths[1] > 2 * widths[0]


def test_added_rows_improve_a_regressor_and_a_classifier():
    regressor = AutoKernelRegressor(**LOCAL).partial_fit(X[:3100:4], Y[:3100:4])
    before = rms(regressor.predict(NEW) - NEW_F)
    assert rms(regressor.partial_fit(X, Y).predict(NEW) - NEW_F) < 0.8 * before
    for edges in ([1.5], [1, 2]):
        labels, truth = np.digitize(F, edges), np.digitize(NEW_F, edges)
        classifier = AutoKernelClassifier("fast", cell_size=200)
        with pytest.warns(ApproximationWarning, match="only its models can be given more rows"):
            before = 1 - classifier.partial_fit(X[:300], labels[:300]).score(NEW, truth)
        assert 1 - classifier.partial_fit(X[300:], labels[300:]).score(NEW, truth) < 0.7 * before


def plans(rows, outputs=1, **settings):
    settings = Settings.checked({"kernel": "learned"} | settings)
    shape = shape_of(Data(rows_from_arrays(X, np.tile(Y[:, None], outputs), None)), settings, Work())
    return choose(Request(replace(shape, rows=rows), settings, Budget(limit=4e9, threads=2), 1e12))


def test_auto_is_exact_while_that_is_quick_and_local_beyond():
    assert [plans(rows)[0].method.name for rows in (3000, 6000, 10**5, 10**8)] == ["dense", "cg", "local", "local"]
    assert plans(10**5, kernel="rbf")[0].method.name == "cg"


def test_a_longer_limit_never_gets_a_poorer_schedule():
    plan = plans(3_000_000, time_limit=1)[0]
    limits = [10, 30, 60, 120, 300, 600, 3600]
    found = [schedule.within(plan.request, limit, plan.largest_cell_size) for limit in limits]
    assert all(one.seconds(plan.request) <= limit for one, limit in zip(found[1:], limits[1:], strict=True))
    for name in ("share", "stages", "steps", "cell_size"):
        assert np.all(np.diff([getattr(one, name) for one in found]) >= 0), name
    assert found[0].share < 1 and found[-1].stages > 3


def test_a_limit_that_is_too_short_says_what_was_left_out():
    with pytest.warns(ApproximationWarning, match="time_limit='1ms', the fit left out .*some steps of learning"):
        model = AutoKernelRegressor(solver="local", time_limit="1ms").fit(X, Y)
    assert rms(model.predict(NEW) - NEW_F) < NOISE
    with pytest.warns(SettingWarning, match="time_limit has no effect with the dense solver"):
        AutoKernelRegressor("fast", time_limit="1ms").fit(X[:100], Y[:100])


def test_no_stage_is_begun_that_would_end_too_late(monkeypatch):
    monkeypatch.setattr(learner.StagedFit, "add_another", lambda *_: pytest.fail("a second stage was begun"))
    add_first, monotonic = learner.StagedFit.add_first, time.monotonic

    def slow_first(*arguments):
        monkeypatch.setattr(learner, "time", type("Clock", (), {"monotonic": lambda: monotonic() + 2000}))
        return add_first(*arguments)

    monkeypatch.setattr(learner.StagedFit, "add_first", slow_first)
    monkeypatch.setattr(schedule, "within", lambda request, *_: schedule.Schedule.by_default(request))
    with pytest.warns(ApproximationWarning, match="left out further stages"):
        AutoKernelRegressor(**LOCAL | {"effort": "standard"}, time_limit="1h").fit(X, Y)


@pytest.mark.parametrize("target", ["price", "district"])
def test_a_job_reports_on_it(space, target):
    model = {"kernel": "learned", "alpha": None, "gamma": None, "time_limit": "10m"} | LOCAL | {"cell_size": 60}
    space.run(data={"target": target}, model=model | ({"task": "classification"} if target == "district" else {}))
    metrics = space.metrics
    assert metrics["solver"] == "local" and max(metrics["importances"], key=metrics["importances"].get) in (
        "area",
        "price",
    )
    assert metrics["test"]["r2"] > 0.98 if target == "price" else metrics["test"]["accuracy"] > 0.5
    space.command("predict", space.out / "model.zarr", space.folder / "houses.csv", "-o", space.folder / "p.csv")
