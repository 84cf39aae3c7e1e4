"""Each point of a learning curve is the fit of its own rows, though the points share their work."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from krr_dask import KernelRidge
from krr_dask._data.location import Location
from krr_dask._data.shuffle import permuted
from krr_dask._jobs.curve import nested_fits, points
from krr_dask._jobs.curve.nesting import resolved_sizes
from krr_dask._jobs.curve.record import read_curve
from krr_dask._solvers.exact import leading_blocks
from krr_dask._solvers.exact.conjugate import ConjugateSolver
from krr_dask._solvers.features import one_pass
from tests.conftest import Workspace

pytestmark = pytest.mark.heavy
SIZES = [30, 75, 160]
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.normal(size=(200, 2)) * [1, 2], columns=["a", "b"])
FRAME["y"] = np.sin(FRAME["a"]) + FRAME["b"] + 0.1 * RANDOM.normal(size=200) + 9
FRAME["w"] = RANDOM.integers(0, 4, 200)
FRAME["side"] = FRAME["a"] + RANDOM.normal(size=200) > 0
TRAIN, TEST, FEATURES = FRAME[:160], FRAME[160:], ["a", "b"]
DATA = {"train": "train.csv", "test": "test.csv", "test_fraction": None, "target": "y", "features": FEATURES}
LINEAR = {"kernel": "linear", "gamma": None}


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.setattr("krr_dask._ingest.blocks._MOST_ROWS", 50)
    TRAIN.to_csv(tmp_path / "train.csv", index=False)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    return Workspace(tmp_path)


def job(space, data=None, model=None, **rest):
    return space.job(
        data=DATA | (data or {}), model={"alpha": 0.1, "gamma": 0.3, "standardize": False} | (model or {}), **rest
    )


def curve(space, *flags, sizes="30,75,all", status=0, **keys):
    output = space.command("curve", job(space, **keys), "--sizes", sizes, *flags, status=status)
    return output if status in (1, 2) else pd.read_csv(space.out / "curve/curve.csv")


def first(size):
    return TRAIN[permuted(np.arange(160), 160, 2) < size]


def rmse(predicted, w=None):
    return np.sqrt(np.average((TEST["y"] - predicted) ** 2, weights=w))


def expected(sizes=SIZES, **model):
    """Of models that see nothing but their own rows."""
    model = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.3, "fit_intercept": True} | model
    fits = (KernelRidge(**model).fit(first(size)[FEATURES], first(size)["y"]) for size in sizes)
    return [rmse(fit.predict(TEST[FEATURES])) for fit in fits]


def spy(monkeypatch, owner, name, fail_at=None):
    calls, function = [], getattr(owner, name)

    def recorded(*arguments, **options):
        calls.append(arguments)
        if len(calls) == fail_at:
            raise OSError("pulled the plug")
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def test_one_factorisation_gives_the_weighted_fit_of_every_size(space, monkeypatch):
    factorised = spy(monkeypatch, leading_blocks, "cholesky_in_place")
    monkeypatch.setattr("krr_dask._solvers.exact.dense.solve_shifted", None)
    found, truth = curve(space, data={"weight": "w"}), []
    for rows in (own[own["w"] > 0] for own in map(first, SIZES)):
        ones = np.ones((len(rows), 1))
        K = rbf_kernel(rows[FEATURES], gamma=0.3) + np.diag(0.1 / rows["w"])
        c = np.linalg.solve(np.block([[K, ones], [ones.T, 0]]), [*rows["y"], 0])
        truth.append(rmse(rbf_kernel(TEST[FEATURES], rows[FEATURES], gamma=0.3) @ c[:-1] + c[-1], TEST["w"]))
    assert (found["rows"].tolist(), len(factorised), found["converged"].all()) == (SIZES, 1, True)
    np.testing.assert_allclose(found["rmse"], truth, rtol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        {"trend": "linear"},
        {"fit_intercept": False},
        {"alpha": None, "lam": 1e-3},
        {"target_transform": "log"},
        {"solver": "cg", "tol": 1e-10, "trend": "linear"},
        LINEAR,
        LINEAR | {"alpha": 0, "solver": "dense"},
    ],
    ids=["trend", "no-intercept", "lam", "log", "cg", "primal", "singular"],
)
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_each_point_is_the_fit_of_its_own_rows(space, model):
    found = curve(space, model=model, sizes="75,30,120")
    np.testing.assert_allclose(found["rmse"], expected([30, 75, 120], **model), rtol=1e-6)


def test_rows_enter_the_gram_matrix_once_even_across_an_interruption(space, monkeypatch):
    centers = TRAIN[FEATURES][:12].to_numpy()
    np.save(space.folder / "centers.npy", centers)
    model = {"solver": "nystrom", "route": "gram", "centers": "centers.npy"}
    truth, pieces = expected(**model | {"centers": centers}), spy(monkeypatch, one_pass, "add_gram")
    spy(monkeypatch, nested_fits, "_solved", fail_at=3)
    assert "pulled the plug" in curve(space, model=model, status=1)
    pieces.clear()
    np.testing.assert_allclose(curve(space, model=model)["rmse"], truth, rtol=1e-7)
    assert sum(len(piece) for _, piece in pieces) == 160 - 75
    assert sorted(path.name for path in (space.out / "curve").iterdir()) == ["curve.csv", "curve.html", "curve.json"]


def test_cg_resumes_at_the_next_size_from_the_last_solution(space, monkeypatch):
    model = {"solver": "cg", "tol": 1e-10}
    truth, solves = expected(), spy(monkeypatch, ConjugateSolver, "_solve", fail_at=3)
    curve(space, model=model, status=1)
    np.testing.assert_allclose(curve(space, model=model)["rmse"], truth, rtol=1e-7)
    duals = [dual for _, _, dual, _ in solves]
    assert [dual.active.sum() for dual in duals] == [30, 75, 160, 160]
    assert np.count_nonzero(duals[-1].start) == 75


def test_separate_sizes_have_their_own_scaling_and_resume(space, monkeypatch):
    fits = spy(monkeypatch, points, "train_model", fail_at=2)
    curve(space, "--separate", model={"standardize": True}, status=1)
    found = curve(space, "--separate", model={"standardize": True})
    np.testing.assert_allclose(found["rmse"], expected(standardize=True), rtol=1e-9)
    assert [data.rows.count for _, _, data, _ in fits] == [30, 75, 75, 160]


def test_classes_are_scored_as_a_logistic_regression_is(space):
    found = curve(space, data={"target": "side"}, model=LINEAR | {"task": "classification", "tol": 1e-10, "alpha": 0.5})
    fits = [LogisticRegression(tol=1e-10).fit(first(size)[FEATURES], first(size)["side"]) for size in SIZES]
    truth = [log_loss(TEST["side"], fit.predict_proba(TEST[FEATURES])) for fit in fits]
    np.testing.assert_allclose(found["log_loss"], truth, rtol=1e-5)
    assert "Test error rate" in (space.out / "curve/curve.html").read_text()


def test_the_largest_set_is_tuned_once_or_taken_from_the_finished_job(space, monkeypatch):
    tune, tunings = {"alphas": [1e-4, 0.03, 100], "gammas": [1e-3, 0.1, 30]}, spy(monkeypatch, points, "train_model")
    fresh = curve(space, tune=tune)
    space.command("run", job(space, tune=tune))
    truth = expected(alpha=space.metrics["alpha"], gamma=space.metrics["gamma"])
    np.testing.assert_allclose(fresh["rmse"], truth, rtol=1e-9)
    pd.testing.assert_frame_equal(curve(space, "--force", tune=tune), fresh, rtol=1e-9)
    assert len(tunings) == 1


def test_a_finished_curve_is_kept_unless_forced(space, monkeypatch):
    (space.out / "curve").mkdir(parents=True)
    (space.out / "curve/curve.csv").write_text("mine")
    assert "no whole curve" in curve(space, status=2)
    found, solves = curve(space, "--force"), spy(monkeypatch, nested_fits, "_solved")
    (space.out / "curve/curve.csv").unlink()
    pd.testing.assert_frame_equal(curve(space), found)
    assert "other settings" in curve(space, "--set", "model.alpha=1", status=2)
    assert "other options" in curve(space, sizes="30", status=2)
    assert not solves


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sizes": "10,1e3"}, "such as 100,1000,all"),
        ({"sizes": "161"}, "but 160 are left"),
        ({"data": {"test": None}}, "needs test rows"),
    ],
)
def test_what_cannot_be_drawn_is_refused(space, keys, message):
    assert message in curve(space, status=2, **keys)


def test_a_fit_that_falls_short_is_marked_and_names_stay_text(space):
    for name, frame in (("train", TRAIN), ("test", TEST)):
        frame.rename(columns={"y": "<b>y"}).to_csv(space.folder / f"{name}.csv", index=False)
    found = curve(space, data={"target": "<b>y"}, model={"tol": 1e-20}, status=3)
    page = (space.out / "curve/curve.html").read_text()
    assert not found["converged"].any()
    assert "did not converge" in page
    assert "<b>y" not in page and "&lt;b&gt;y" in page


def test_the_default_sizes_halve():
    assert resolved_sizes(None, 5680) == [88, 177, 355, 710, 1420, 2840, 5680]
    assert [resolved_sizes(None, rows) for rows in (9, 100)] == [[9], [12, 25, 50, 100]]


def test_format_1_is_read_and_a_later_one_refused(space):
    point = {"solver": "dense", "alpha": [0.1], "converged": True}
    stored = {"format": 1, "version": "0.3.0", "job": {}, "targets": ["y"], "n_test": 9, "separate": False}
    stored |= {"tuned": False, "notes": []}
    stored["points"] = [point | {"rows": rows, "scores": {"rmse": 8 / rows, "r2": None}} for rows in (2, 4)]
    (file := space.folder / "curve.json").write_text(json.dumps(stored))
    found = read_curve(Location.of(file))
    assert found.to_json() == stored
    assert found.verdict() == "From 2 to 4 rows, each doubling lowers the rmse by 50% (slope -1.00)."
    (space.out / "curve").mkdir(parents=True)
    (space.out / "curve/curve.json").write_text(json.dumps(stored | {"format": 2}))
    assert "Upgrade krr_dask" in curve(space, status=2)


def test_the_effort_that_learned_a_curves_kernel_is_not_called_idle(space):
    model = {"kernel": "learned", "effort": "fast", "alpha": None, "gamma": None}
    assert "no effect" not in space.command("curve", job(space, model=model), "--sizes", "30,all")
