"""Gradients against central differences of predict."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from krr_dask import KernelRegressor, KernelRidge, KernelRidgeCV, kernels
from krr_dask.errors import InputError
from krr_dask.kernels import RBF, Laplacian, Linear, Matern, Periodic, Warped
from tests import user_code
from tests.reference import smooth_data

pytestmark = pytest.mark.heavy
X, Y = smooth_data(150, 3, targets=2)
X = np.abs(X) * [1, 10, 0.3] + [0, 40, 0]
AT = X[:21] * 1.003 + 0.01
BENT = Warped(
    Matern([1, 1]), [[0.1, 1, 2], [41, 50], [0.2, 0.3, 0.9]], [[0, 2, 3], [0, 1], [0, 1, 0]], np.eye(3, 2) + 0.3
)
KERNELS = {
    "rbf": RBF([1, 8, 0.5]),
    **{f"matern-{nu}": Matern(2, nu) for nu in (0.5, 1.5, 2.5)},
    "laplacian": Laplacian([1, 8, 0.5]),
    "sum": 2 * Periodic(7, columns=[1]) + Linear(columns=[2, 0]),
    "product": Laplacian(3) * Matern(2, 0.5, columns=[0, 2]) * (Linear() + kernels.Polynomial(0.1)),
    "warped": BENT + 0.3 * Warped(Laplacian(), BENT.knots, BENT.values),
    "cosine": kernels.Cosine() * RBF(3),
    "tanimoto": kernels.Tanimoto(),
    "sigmoid": kernels.Sigmoid(0.001, 0),
}


def check(model, at=AT, step=1e-6):
    expected = np.stack([model.predict(at + own) - model.predict(at - own) for own in step * np.eye(at.shape[1])], 1)
    expected /= 2 * step
    np.testing.assert_allclose(model.predict_gradient(at), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel(name, standardize):
    check(KernelRidge(0.5, kernel=KERNELS[name], standardize=standardize).fit(X, Y))


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "cg", "trend": "quadratic"},
        {"trend": [2], "kernel": "chi2", "standardize": False},
        {"solver": "nystrom", "n_components": 30},
        {"solver": "random_features", "n_components": 31},
        {"solver": "primal", "kernel": 2 * Linear(columns=[1]) + Warped(Linear(), BENT.knots, BENT.values)},
        {"kernel": "matern", "coordinates": "lonlat", "length_scale": [300, 300, 2], "trend": "linear"},
        {"target_transform": "log1p"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values()))[:20],
)
def test_every_solver_and_trend(settings):
    check(KernelRidge(0.1, **{"kernel": "rbf", "standardize": True} | settings).fit(X, Y[:, 0] + 4))


def test_a_poisson_rate_and_weights_for_each_target():
    check(KernelRegressor(loss="poisson", standardize=True).fit(X, np.exp(Y)))
    check(KernelRidgeCV(kernel=RBF(2, columns=[0]) + Linear(), weights_per_target=True).fit(X, Y))


@pytest.mark.parametrize("kernel", [Laplacian(2), Matern(2, 0.5)])
def test_at_a_kink_it_is_the_mean_of_both_sides(kernel):
    check(KernelRidge(0.1, kernel=kernel).fit(X, Y), X[:9], 1e-6)


def test_lazy_input_gives_a_lazy_result():
    frame = pd.DataFrame(X, columns=list("abc"))
    model = KernelRidge(kernel="rbf").fit(frame, Y)
    assert (expected := model.predict_gradient(frame)).shape == (150, 3, 2)
    np.testing.assert_allclose(model.predict_gradient(dd.from_pandas(frame, 3)).compute(), expected, atol=1e-12)
    np.testing.assert_allclose(model.fit(X, Y).predict_gradient(da.from_array(X, 40)).compute(), expected, atol=1e-12)


@pytest.mark.parametrize("kernel", [user_code.Cauchy() + RBF(), kernels.FeatureMap(user_code.squares), "precomputed"])
def test_an_unknown_gradient_is_refused_before_anything_is_computed(kernel):
    rows = X @ X.T if isinstance(kernel, str) else X
    with pytest.raises(InputError, match="precomputed"):
        KernelRidge(kernel=kernel).fit(rows, Y).predict_gradient(da.from_array(rows))
