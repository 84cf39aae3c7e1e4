"""Every route crossed with every capability: it matches a dense reference, or is refused early with good advice."""

import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from krr_dask import KernelRegressor, KernelRidge, KernelRidgeCV, _costs, kernels
from krr_dask._data.arrays import rows_from_arrays
from krr_dask._plan.shape import Request, Work
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings, SolverName
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.choice import METHODS, choose
from krr_dask._training.fit_plan import shape_of
from krr_dask._training.problem import Data
from krr_dask.errors import InputError
from tests.reference import kriging, rbf, smooth_data

pytestmark = pytest.mark.filterwarnings(
    "ignore::krr_dask.errors.TuningWarning",
    "ignore::krr_dask.errors.SettingWarning",
    "ignore::scipy.linalg.LinAlgWarning",
)
ROUTES = [(method, route) for method in METHODS.values() for route in method.routes]
ROWS, TARGETS = smooth_data(50, 3)
X, Y, NEW = ROWS[:40], TARGETS[:40], ROWS[40:]
ALPHA, GAMMA, FOURIER_FEATURES, EARTH_KM = 0.5, 0.8, 12, 6371.0088


def configured(kind, solver, X=X, **settings):
    """Return an estimator for the solver. Nyström has every row as a centre, and so gives the exact model."""
    given = {"kernel": "linear"} if solver["solver"] == "primal" else {"kernel": "rbf", "gamma": GAMMA}
    given = {} if "kernel" in settings else given
    given |= {} if kind is KernelRidgeCV else {"alpha": ALPHA}
    given |= {"nystrom": {"centers": X}, "random_features": {"n_components": FOURIER_FEATURES}}.get(
        solver["solver"], {}
    )
    return kind(
        **given | {"fit_intercept": False, "standardize": False, "tol": 1e-9, "random_state": 0} | settings | solver
    )


def kernel_of(model):
    """Return the kernel whose dense solution the fitted model should equal."""
    if model.solver == "random_features":
        basis = model._model.basis
        return lambda A, B: 2 / FOURIER_FEATURES * basis.tile(A).matrix() @ basis.tile(B).matrix().T
    return (lambda A, B: A @ B.T) if model.kernel == "linear" else lambda A, B: rbf(A, B, GAMMA)


def dense(kernel, X=X, y=Y, new=NEW, alpha=ALPHA):
    return kernel(new, X) @ np.linalg.pinv(kernel(X, X) + alpha * np.eye(len(X)), 1e-12) @ y


def indefinite_kernel(solver):
    model = configured(KernelRidge, solver, kernel="sigmoid", gamma=0.1, coef0=0).fit(X, Y)
    return model.predict(NEW), dense(lambda A, B: np.tanh(0.1 * A @ B.T))


def linear_terms(A):
    return np.column_stack([np.ones(len(A)), A])


def trend(solver):
    model = configured(KernelRidge, solver, trend="linear").fit(X, Y)
    mean, *_ = kriging(kernel_of(model), linear_terms, X, Y, ALPHA, NEW)
    return model.predict(NEW), mean


def precomputed_kernel(solver):
    model = configured(KernelRidge, solver, kernel="precomputed").fit(rbf(X, X, GAMMA), Y)
    return model.predict(rbf(NEW, X, GAMMA)), dense(lambda A, B: rbf(A, B, GAMMA))


def kernel_without_map(solver):
    model = configured(KernelRidge, solver, kernel="rbf", gamma=GAMMA).fit(X, Y)
    return model.predict(NEW), dense(kernel_of(model))


def globe(solver):
    def in_space(degrees):
        longitude, latitude = np.radians(degrees).T
        ring = np.cos(latitude)
        return EARTH_KM * np.column_stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])

    def kernel(A, B):
        return np.exp(-cdist(in_space(A), in_space(B), "sqeuclidean") / (2 * 1000**2))

    places, new = 20 * X[:, :2], 20 * NEW[:, :2]
    model = configured(KernelRidge, solver, places, kernel="rbf", length_scale=1000, coordinates="lonlat")
    return model.fit(places, Y).predict(new), dense(kernel, places, Y, new)


def linear_kernel(solver):
    model = configured(KernelRidge, solver, kernel="linear").fit(X, Y)
    return model.predict(NEW), dense(kernel_of(model))


def kernel_without_spectrum(solver):
    if solver["solver"] != "local":
        return linear_kernel(solver)
    model = configured(KernelRidge, solver, kernel=kernels.RBF((2 * GAMMA) ** -0.5) + kernels.Linear()).fit(X, Y)
    return model.predict(NEW), dense(lambda A, B: rbf(A, B, GAMMA) + A @ B.T)


def kernel_without_distance(solver):
    if solver["solver"] != "random_features" and solver.get("route") != "sampled":
        return linear_kernel(solver)
    # Kernels with a spectrum measure no distance on very many features.
    wide, new = (np.tile(rows, 700) / 700**0.5 for rows in (X, NEW))
    model = configured(KernelRidge, solver, wide).fit(wide, Y)
    return model.predict(new), dense(kernel_of(model), wide, Y, new)


def beside_reweighted_least_squares(model):
    """Return the predictions of a model with Huber's loss, and their reference."""
    kernel, weights = kernel_of(model), np.ones(len(X))
    matrix = kernel(X, X)
    for _ in range(300):
        coefficients = np.linalg.solve(matrix + np.diag(ALPHA / weights), Y)
        weights = 0.3 / np.maximum(np.abs(Y - matrix @ coefficients), 0.3)
    return model.predict(NEW), kernel(NEW, X) @ coefficients


def other_losses(solver):
    model = configured(KernelRegressor, solver, loss="huber", delta=0.3, tol=1e-13)
    return beside_reweighted_least_squares(model.fit(X, Y))


def added_rows_of_any_loss(solver):
    model = configured(KernelRegressor, solver | {"route": "auto"}, loss="huber", delta=0.3, tol=1e-13)
    return beside_reweighted_least_squares(model.partial_fit(X[:30], Y[:30]).partial_fit(X[30:], Y[30:]))


def repeated_fits(solver):
    alphas, folds = [0.01, 1, 100], [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]
    model = configured(KernelRidgeCV, solver, alphas=alphas, cv=folds).fit(X, Y)
    kernel = kernel_of(model)
    errors = [
        np.mean([(dense(kernel, X[train], Y[train], X[test], alpha) - Y[test]) ** 2 for train, test in folds])
        for alpha in alphas
    ]
    best = dense(kernel, alpha=alphas[np.argmin(errors)])
    return np.append(model.predict(NEW), model.cv_results_["mse"]), np.append(best, errors)


def zero_penalty(solver):
    model = configured(KernelRidge, solver, alpha=0).fit(X, Y)
    return model.predict(NEW), dense(kernel_of(model), alpha=0)


def added_rows(solver):
    model = configured(KernelRidge, solver).partial_fit(X[:30], Y[:30]).partial_fit(X[30:], Y[30:])
    return model.predict(NEW), dense(kernel_of(model))


def trend_and_added_rows(solver):
    model = configured(KernelRidge, solver, trend="linear").partial_fit(X[:30], Y[:30]).partial_fit(X[30:], Y[30:])
    return model.predict(NEW), kriging(kernel_of(model), linear_terms, X, Y, ALPHA, NEW)[0]


def weights_per_target(solver):
    terms = kernels.Linear(columns=[0]), kernels.Linear(columns=[1, 2])
    model = configured(KernelRidgeCV, solver, kernel=terms[0] + terms[1], alphas=[ALPHA], weights_per_target=True)
    scales = model.fit(X, Y).kernel_weights_[0, [0, 1, 1]]
    return model.predict(NEW), dense(lambda A, B: (A * scales) @ B.T)


def deviations(solver):
    model = configured(KernelRidge, solver).fit(X, Y)
    _, covariance, *_ = kriging(kernel_of(model), lambda A: A[:, :0], X, Y, ALPHA, NEW)
    return model.predict_std(NEW), np.sqrt(covariance.diagonal())


#: For each capability, a function that uses it under a solver's settings, and returns the answer and its reference.
USES = {
    Capability.INDEFINITE_KERNEL: indefinite_kernel,
    Capability.TREND: trend,
    Capability.PRECOMPUTED_KERNEL: precomputed_kernel,
    Capability.KERNEL_WITHOUT_MAP: kernel_without_map,
    Capability.KERNEL_WITHOUT_DISTANCE: kernel_without_distance,
    Capability.ADDED_ROWS_OF_ANY_LOSS: added_rows_of_any_loss,
    Capability.GLOBE: globe,
    Capability.KERNEL_WITHOUT_SPECTRUM: kernel_without_spectrum,
    Capability.OTHER_LOSSES: other_losses,
    Capability.REPEATED_FITS: repeated_fits,
    Capability.ZERO_PENALTY: zero_penalty,
    Capability.DEVIATIONS: deviations,
    Capability.ADDED_ROWS: added_rows,
    Capability.TREND_AND_ADDED_ROWS: trend_and_added_rows,
    Capability.WEIGHTS_PER_TARGET: weights_per_target,
}


@pytest.mark.parametrize("capability", Capability, ids=lambda capability: capability.name.lower())
@pytest.mark.parametrize(("method", "route"), ROUTES, ids=[f"{method.name}-{route.name}" for method, route in ROUTES])
def test_a_route_matches_the_reference_or_is_refused_with_advice_that_works(method, route, capability, monkeypatch):
    solver = {"solver": method.name} | ({"route": route.name} if "route" in method.takes else {})
    if capability not in route.supports:
        with monkeypatch.context() as patch, pytest.raises(InputError) as refusal:
            if capability is not Capability.DEVIATIONS:  # which are asked for only after the fit
                patch.delattr("krr_dask._training.problem.survey")
            USES[capability](solver)
        advice = dict(re.findall(r"(solver|route)='(\w+)'", str(refusal.value).rpartition(". ")[2]))
        assert advice
        solver |= advice
    # The posterior of the cg route comes from a sketch of the rows.
    is_sketched = capability is Capability.DEVIATIONS and solver.get("route") == "cg"
    np.testing.assert_allclose(*USES[capability](solver), atol=1e-5, rtol=0.05 if is_sketched else 0)


@pytest.mark.parametrize(("method", "route"), ROUTES, ids=[f"{method.name}-{route.name}" for method, route in ROUTES])
def test_every_route_fits_an_intercept(method, route):
    solver = {"solver": method.name} | ({"route": route.name} if "route" in method.takes else {})
    model = configured(KernelRidge, solver, fit_intercept=True).fit(X, Y + 100)
    mean, *_ = kriging(kernel_of(model), lambda A: np.ones((len(A), 1)), X, Y + 100, ALPHA, NEW)
    np.testing.assert_allclose(model.predict(NEW), mean, atol=1e-5)


def test_the_solver_settings_type_lists_every_solver():
    assert set(get_args(SolverName)) == {"auto", "exact", *METHODS}


@pytest.mark.parametrize("route", ["cg", "sampled", "tiled"])
def test_rows_added_after_fit_are_refused_with_advice_that_works(route):
    model = configured(KernelRidge, {"solver": "nystrom", "route": route}).fit(X[:30], Y[:30])
    with pytest.raises(InputError, match=f"the {route} route keeps no sums.*route='gram'"):
        model.partial_fit(X[30:], Y[30:])
    model.set_params(route="gram").fit(X[:30], Y[:30]).partial_fit(X[30:], Y[30:])
    np.testing.assert_allclose(model.predict(NEW), dense(kernel_of(model)), atol=1e-5)


@pytest.mark.parametrize("cheap", ["FEATURE_STEPS_PER_DIGIT", "SAMPLED_STEPS_PER_DIGIT", "TILED_STEPS_PER_DIGIT"])
def test_no_estimate_of_time_takes_away_deviations_or_added_rows(cheap, monkeypatch):
    monkeypatch.setattr(_costs, cheap, 0.0)
    settings = Settings(alpha=100, n_components=8000)
    shape = replace(shape_of(Data(rows_from_arrays(X, Y, None)), settings, Work()), rows=10_000_000)
    request = Request(shape, settings, Budget(limit=1e11, threads=2), 1e12)
    for asked, capability in (
        (request, Capability.DEVIATIONS),
        (replace(request, rows_follow=True), Capability.ADDED_ROWS),
    ):
        assert all(plan.method.supports(plan.route, capability) for plan in choose(asked))


def test_the_manuals_table_follows_the_declarations():
    def line(*cells):
        return "| " + " | ".join(cells) + " |\n"

    def cell(method, capability):
        able = [f"`{route.name}`" for route in method.routes if capability in route.supports]
        return "yes" if len(able) == len(method.routes) else ", ".join(able) or "no"

    table = line("", *(f"`{name}`" for name in METHODS)) + "|---" * (1 + len(METHODS)) + "|\n"
    for capability in Capability:
        table += line(capability.label, *(cell(method, capability) for method in METHODS.values()))
    page = (Path(__file__).parents[2] / "docs" / "solvers.md").read_text("utf-8")
    assert f"\n\n{table}\n" in page, f"docs/solvers.md should have this table:\n{table}"
