"""A map that is fitted by regions is the dense solver's, however the rows lie and wherever the regions are kept."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from krr_dask import KernelRegressor, KernelRidge, KernelRidgeCV, kernels, load_model
from krr_dask._data.arrays import rows_from_arrays
from krr_dask._runtime.budget import Budget
from krr_dask._runtime.context import serial_context
from krr_dask._settings import Settings
from krr_dask._solvers.choice import choose
from krr_dask._solvers.exact.regions import plan
from krr_dask._space import kdtree, orders
from krr_dask._space.cuts import Cuts
from krr_dask._space.globe import in_space
from krr_dask._training.fit_plan import request_for
from krr_dask._training.problem import Data
from krr_dask.errors import BudgetError, InputError
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import Space
from tests.reference import field, matern, rbf, ridge
from tests.spatial.test_tree import POINTS, residual, targets

pytestmark = pytest.mark.heavy
REGIONS = {"solver": "cg", "summation": "regions", "block_size": 400}
MATERN = {"kernel": "matern", "length_scale": 0.2}


@pytest.fixture(params=["held", "filed"])
def kept(request, monkeypatch):
    """Runs a test with the regions in memory, and with them in files."""
    if request.param == "filed":
        sizes = plan.Sizes
        monkeypatch.setattr(
            plan, "Sizes", lambda **own: sizes(**own | {"holds_vectors": False, "holds_inverses": False})
        )


@pytest.mark.parametrize("name", POINTS)
def test_awkward_points(name):
    X = POINTS[name]
    y, Z = targets(X), np.random.default_rng(2).uniform(-0.2, 1.2, (600, X.shape[1]))
    model = KernelRidge(0.01, fit_intercept=True, tol=1e-7, **MATERN, **REGIONS).fit(X, y)
    c, b = ridge(K := matern(X, X, 0.2, 1.5), y, 0.01, intercept=True)
    assert residual(model, K, y, 0.01) <= 1.1 * model.residual_ + 1e-10 <= 1.11e-7
    assert model.residual_check_["error"] <= 1
    assert model.n_iter_ <= 40
    np.testing.assert_allclose(model.predict(Z), matern(Z, X, 0.2, 1.5) @ c + b, atol=2e-5)


@pytest.mark.filterwarnings("ignore:The kernel is so narrow")
@pytest.mark.parametrize("scale", [1e-7, 0.01, 300])
@pytest.mark.parametrize("nu", [0.5, None])
def test_narrow_and_wide_kernels(scale, nu):
    X = POINTS["clustered"]
    kernel = kernels.RBF(scale) if nu is None else kernels.Matern(scale, nu)
    model = KernelRidge(0.01, kernel=kernel, fit_intercept=True, **REGIONS).fit(X, y := targets(X))
    K = rbf(X, X, 0.5 / scale**2) if nu is None else matern(X, X, scale, nu)
    assert model.converged_ and residual(model, K, y, 0.01) < 1.1e-6


@pytest.mark.parametrize("trend", [None, "linear"])
def test_weights_penalties_and_trends_give_the_dense_model(trend, kept):
    X, y = field(1500)
    y = np.column_stack([y, 1e6 * y**2, np.full(len(y), 3.0)])
    w = np.random.default_rng(0).choice([0, 1e-6, 1, 50], len(y))
    settings = {"alpha": [0.01, 5, 0.01], "trend": trend, "tol": 1e-9, "standardize": True} | MATERN
    dense = KernelRidge(solver="dense", **settings).fit(X, y, w)
    model = KernelRidge(**settings, **REGIONS).fit(da.from_array(X, chunks=(700, -1)), y, w)
    sizes = np.abs(y).max(axis=0)
    assert model.converged_
    np.testing.assert_allclose(model.predict(X[:300]) / sizes, dense.predict(X[:300]) / sizes, atol=1e-6)
    np.testing.assert_allclose(model.dual_coef_ / sizes, dense.dual_coef_ / sizes, atol=1e-4)
    np.testing.assert_allclose(model._model.signal_variance, dense._model.signal_variance, rtol=1e-6, atol=1e-12)


def test_the_whole_globe_with_its_poles():
    random = np.random.default_rng(0)
    X = np.column_stack([random.uniform(0, 360, 2500), np.degrees(np.arcsin(random.uniform(-1, 1, 2500)))])
    X[:2, 1] = 90, -90
    places = in_space(np.radians(X))
    y = np.sin(places[:, 0] / 2000) + places[:, 2] / 6000 + 0.1 * random.normal(size=len(X))
    settings = {"kernel": "matern", "length_scale": 3000, "coordinates": "lonlat", "fit_intercept": True}
    model = KernelRidge(0.01, **settings, **REGIONS).fit(X, y)
    assert residual(model, matern(places, places, 3000, 1.5), y, 0.01) < 1.1e-6 and model.n_iter_ < 30


def test_no_two_boxes_on_the_globe_are_nearer_than_their_bound():
    random = np.random.default_rng(0)
    chart = np.column_stack([random.uniform(-np.pi, np.pi, 300), np.pi / 2 - random.random(300) ** 2 * 2])
    geometry = Settings.checked({"kernel": "matern", "coordinates": "lonlat"}).bound_kernel(Space(2)).traits.geometry
    tree = kdtree.build(chart, geometry.units, 4, True)
    distances = cdist(*[in_space(tree.points) * geometry.embedded_units] * 2)
    runs = list(map(slice, tree.starts, tree.stops))
    for a, b in random.integers(len(runs), size=(3000, 2)):
        assert kdtree._box_distance(tree, a, tree, b) <= distances[runs[a], runs[b]].min() * (1 + 1e-12)


def test_noisy_rows_take_about_as_few_steps_as_with_one_tree():
    X, y = field(40_000)
    settings = {"alpha": 1.0, "kernel": "matern", "length_scale": 0.3, "fit_intercept": True, "solver": "cg"}
    assert KernelRidge(summation="regions", block_size=10_000, **settings).fit(X, y).n_iter_ <= 13


@pytest.mark.parametrize("name", ["uniform", "gridded", "clustered", "equal"])
def test_regions_hold_about_equally_many_rows(name):
    X = np.ones((2500, 2)) if name == "equal" else POINTS[name]
    index = np.arange(len(X))
    cuts = Cuts.of(bind(kernels.Matern(), Space(2)).traits.geometry, X, index, 5)
    np.testing.assert_allclose(np.bincount(cuts.assigned(X, index)), np.full(5, 500), rtol=0.1)


def test_a_tree_that_cannot_reach_tol_never_passes_for_converged(monkeypatch):
    grids, (X, y) = orders.choose_grids, field(3000)
    monkeypatch.setattr(orders, "choose_grids", lambda tree, _, roughness: grids(tree, 2, roughness))
    with pytest.warns(ConvergenceWarning):
        model = KernelRidge(0.1, fit_intercept=True, tol=1e-8, max_iter=10, **MATERN, **REGIONS).fit(X, y)
    assert 0.5 < model.residual_ / residual(model, matern(X, X, 0.2, 1.5), y, 0.1) < 2


def test_its_model_does_all_that_another_does(tmp_path):
    X, y = field(1600)
    dense = KernelRidge(0.1, solver="dense", fit_intercept=True, **MATERN).fit(X, y)
    KernelRidge(0.1, fit_intercept=True, **MATERN, **REGIONS).fit(X[:1200], y[:1200]).save(tmp_path / "model")
    model = load_model(tmp_path / "model").partial_fit(X[1200:], y[1200:])
    np.testing.assert_allclose(model.predict(X), dense.predict(X), atol=1e-5)
    np.testing.assert_allclose(model.predict_std(X[:20]), dense.predict_std(X[:20]), rtol=0.1)
    assert model.sample_y(X[:20], 3, random_state=0).shape == (20, 3)


def test_it_follows_tuning_by_the_likelihood():
    X, y = field(1200)
    dense, model = (KernelRidgeCV(cv="likelihood", **MATERN, **own).fit(X, y) for own in ({"solver": "dense"}, REGIONS))
    np.testing.assert_allclose(model.predict(X), dense.predict(X), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KernelRidgeCV([0.1, 1], cv=3, **MATERN, **REGIONS), "serves one fit"),
        (KernelRegressor(loss="huber", **MATERN, **REGIONS), "serves one fit"),
        (KernelRidge(0, **MATERN, **REGIONS), "penalty above zero"),
        (KernelRidge(kernel="laplacian", **REGIONS), "one to three"),
        (KernelRidge(tiles="zarr", **MATERN, **REGIONS), "stores no tiles"),
    ],
)
def test_what_it_cannot_serve_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*field(50))


def planned(rows, budget):
    data = Data(rows_from_arrays(da.zeros((rows, 2), chunks=(250_000, 2)), da.zeros(rows, chunks=250_000)))
    settings = Settings.checked({"solver": "exact", "alpha": 0.01} | MATERN)
    request = replace(request_for(serial_context(), data, settings), budget=budget, free_disk=1e12)
    return choose(request)[0]


def test_auto_takes_regions_when_the_driver_is_too_small_or_would_keep_workers_waiting():
    assert planned(10**6, Budget(8e9, threads=2)).route is None
    assert planned(10**7, Budget(1.5e9, threads=2)).route == "regions"
    cluster = Budget(8e9, threads=2, workers=100, worker_threads=1, worker_limit=4e9)
    assert planned(5 * 10**6, cluster).route == "regions"
    assert planned(10**8, cluster).sizes.holds_inverses
    with pytest.raises(BudgetError, match="needs .* of memory"):
        planned(10**8, Budget(1e9, threads=2))
