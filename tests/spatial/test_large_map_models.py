"""A map's gradients come from its tree, and a model whose tree does not fit in memory works in slabs."""

import numpy as np
import pytest

from krr_dask import KernelRidge, kernels
from krr_dask._model import basis
from krr_dask._model.basis import KernelBasis, TreeBasis, held
from krr_dask._model.posterior.local import SlabCoresetPosterior
from krr_dask._model.predict import Predictor
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask.kernels._bound import Space
from tests.reference import field

pytestmark = pytest.mark.heavy
AXES = [[3.0, 1.0], [-2.0, 5.0]]


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "matern", "nu": 0.5, "length_scale": 5},
        {"kernel": kernels.Matern(8.0, 2.5) + 0.1 * kernels.RBF(2.0)},
        {"kernel": "matern", "length_scale": 500, "coordinates": "lonlat"},
        {"kernel": kernels.Rotated(kernels.Matern(50.0), AXES)},
        {"kernel": kernels.Rotated(kernels.Matern(5000.0), AXES, center=(190.0, 50.0)), "coordinates": "lonlat"},
    ],
)
def test_gradients_by_the_tree_are_those_of_direct_sums(settings, monkeypatch):
    random = np.random.default_rng(0)
    Z = [170, 30] + 40 * random.random((30_000, 2))
    X = np.vstack([Z[:100], [172, 32] + 8 * random.random((900, 2))])
    kernel = Settings.checked(settings).bound_kernel(Space(2))
    charges = random.normal(size=(len(Z), 2))
    direct = KernelBasis(kernel, held(Z)).gradient(X, charges)
    entries, gradient = [], KernelBasis.gradient
    monkeypatch.setattr(
        KernelBasis, "gradient", lambda own, X, c: entries.append(len(X) * len(c)) or gradient(own, X, c)
    )
    found = TreeBasis(kernel, held(Z), 8).gradient(X, charges)
    np.testing.assert_allclose(found, direct, atol=1e-6 * np.abs(direct).max())
    assert sum(entries) < 0.6 * len(X) * len(Z)


@pytest.fixture(scope="module")
def fitted():
    X, y = field(24_000)
    weights = np.where(np.arange(len(X)) < 4000, 0.0, 1.0)
    settings = {"kernel": "matern", "length_scale": 0.2, "trend": "linear", "solver": "cg", "summation": "tree"}
    return KernelRidge(0.05, **settings).fit(X, y, weights)._model


def test_slabs_give_what_the_whole_tree_does(fitted, monkeypatch):
    monkeypatch.setattr(basis, "_LEAST_SLAB_ROWS", 7000)
    whole = Predictor.of(fitted, True, Budget(1e9), kriging=True)
    slabs = Predictor.of(fitted, True, Budget(25e6, threads=4), kriging=True)
    assert isinstance(slabs.posterior, SlabCoresetPosterior) and not isinstance(whole.posterior, SlabCoresetPosterior)
    X = np.random.default_rng(1).uniform(-0.1, 1.1, (300, 2))
    (f, deviations, _), (found, found_deviations, _) = (own.split(own(X)) for own in (whole, slabs))
    np.testing.assert_allclose(found, f, atol=1e-6)
    np.testing.assert_allclose(found_deviations, deviations, rtol=0.08)
    np.testing.assert_allclose(slabs.model.gradient(X), whole.model.gradient(X), atol=1e-4)
    covariances = [own.posterior.covariance(X[:5] / 50 + 0.5, 1e9) for own in (whole, slabs)]
    np.testing.assert_allclose(*covariances, atol=0.05 * covariances[0].max())
