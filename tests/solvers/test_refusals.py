"""A combination that cannot be fitted is refused before any row is surveyed, with advice that works."""

import pytest

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV, kernels
from krr_dask.errors import BudgetError, InputError
from tests.reference import field, rbf, smooth_data

X, Y = field(60)
GRAM = rbf(X, X, 1.0)
FOURIER = {"solver": "random_features", "kernel": "matern"}
EXACT, NYSTROM, AUTO_ROUTE = {"solver": "exact"}, {"solver": "nystrom"}, {"route": "auto"}
CASES = [
    (KernelClassifier(route="sampled", **FOURIER), "squared loss", AUTO_ROUTE),
    (KernelRidgeCV(route="sampled", **FOURIER), "one fit", AUTO_ROUTE),
    (KernelRidge(coordinates="lonlat", length_scale=50, **FOURIER), "on the globe", NYSTROM),
    (KernelRidge(solver="random_features", kernel="precomputed"), "needs features", EXACT),
    (KernelRidge(solver="random_features", kernel="additive_chi2"), "not positive definite", {"solver": "dense"}),
    (KernelRidge(solver="random_features", kernel="poly"), "no spectrum", NYSTROM),
    (KernelRegressor(loss="huber", route="tiled", **FOURIER), "Use route='auto'[.]", AUTO_ROUTE),
    (KernelRidge(solver="random_features", kernel="poly", route="sampled"), "no spectrum", NYSTROM | AUTO_ROUTE),
]


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning", "ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(("model", "cause", "advice"), CASES)
def test_the_refusal_is_early_and_its_advice_works(model, cause, advice, monkeypatch):
    rows = GRAM if model.kernel == "precomputed" else X
    y = Y > 1 if isinstance(model, KernelClassifier) else Y
    with monkeypatch.context() as patch, pytest.raises(InputError, match=cause) as refusal:
        patch.delattr("krr_dask._training.problem.survey")
        model.fit(rows, y)
    assert all(f"{name}={value!r}" in str(refusal.value) for name, value in advice.items())
    assert model.set_params(**advice).fit(rows, y).converged_


def test_an_indefinite_kernel_with_another_loss_is_not_sent_to_the_dense_solver():
    with pytest.raises(InputError, match="only the squared loss"):
        KernelClassifier(kernel="sigmoid", solver="cg").fit(X, Y > 1)


@pytest.mark.parametrize("setting", [{"summation": "tree"}, {"preconditioner": "neighbors"}])
def test_auto_refuses_a_setting_of_cg_before_it_compares_times(setting):
    with pytest.raises(InputError, match="not the kernel 'poly'.*Leave it out"):
        KernelRidge(kernel="poly", **setting).fit(*smooth_data(3100, targets=8))


def test_a_trend_over_its_budget_is_told_what_fits():
    rows, y = field(400_000)
    model = KernelRidge(kernel=kernels.RBF(0.3), trend="linear", solver="exact", memory_limit="120MB")
    with pytest.raises(BudgetError, match="Use solver='nystrom',"):
        model.fit(rows, y)
    model.set_params(solver="nystrom", n_components=40)
    assert model.fit(rows, y).score(rows[:1000], y[:1000]) > 0.95


@pytest.mark.parametrize(("kernel", "advice"), [("precomputed", "fewer rows"), ("sigmoid", "positive definite kernel")])
def test_a_fit_over_its_budget_is_not_sent_to_a_solver_that_refuses_it(kernel, advice):
    with pytest.raises(BudgetError, match=advice):
        KernelRidge(kernel=kernel, solver="cg" if kernel == "precomputed" else "auto", memory_limit="20MB").fit(GRAM, Y)


def test_tuning_over_its_budget_is_not_advised_what_it_would_refuse():
    banded = KernelRidgeCV([1], kernel=kernels.RBF() + kernels.Linear(), weights_per_target=True, memory_limit="300MB")
    with pytest.raises(BudgetError, match="Banded ridge.*fewer rows"):
        banded.fit(*field(9000))
    likelihood = KernelRidgeCV(cv="likelihood", solver="nystrom", n_components=20, memory_limit="200MB")
    with pytest.raises(BudgetError, match="another cv"):
        likelihood.fit(*field(1_000_000))
