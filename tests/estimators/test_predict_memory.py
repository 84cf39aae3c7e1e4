"""Only the array that a prediction returns may grow with rows times outputs."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import zarr

from krr_dask import KernelClassifier, KernelRegressor, KernelRidge
from krr_dask.errors import BudgetError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40_000, 3))
SMALL = {"solver": "nystrom", "kernel": "rbf", "n_components": 8, "memory_limit": "150MB", "random_state": 0}


def beyond_the_result(work):
    """The peak of NumPy's allocations, less what is returned."""
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1] - sum(part.nbytes for part in result)
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def classifier():
    model = KernelClassifier(loss="squared", **SMALL).fit(X[:1200], np.arange(1200) % 400)
    # This gives it predict_proba, without 400 runs of Newton's method.
    object.__setattr__(model._model, "settings", model._model.settings.replace(loss="logistic"))
    return model


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_a_classifier_with_many_classes(classifier, method):
    assert beyond_the_result(lambda: [getattr(classifier, method)(X)]) < 70e6  # all the values take 128 MB


def test_a_lazy_block_of_labels(classifier):
    lazy = classifier.predict(da.from_array(X, chunks=-1))
    assert beyond_the_result(lambda: [lazy.compute()]) < 70e6
    np.testing.assert_array_equal(lazy[-50:], classifier.classes_[classifier.decision_function(X[-50:]).argmax(axis=1)])


def test_rates_and_deviations_of_many_targets():
    counts = RANDOM.poisson(3, (60, 400))
    ridge = KernelRidge(**SMALL).fit(X[:60], counts)
    assert beyond_the_result(lambda: ridge.predict(X, return_std=True)) < 70e6
    rates = KernelRegressor(**SMALL).fit(X[:60], np.log1p(counts))
    object.__setattr__(rates._model, "settings", rates._model.settings.replace(loss="poisson"))
    assert beyond_the_result(lambda: [rates.predict(X)]) < 70e6


def test_chunks_that_span_all_the_rows_are_refused_by_fit_and_cut_by_predict(tmp_path):
    columns = zarr.create_array(tmp_path, shape=(10**6, 40), chunks=(10**6, 1), dtype="f8", fill_value=0)
    model = KernelRidge(**SMALL).fit(RANDOM.normal(size=(50, 40)), np.arange(50))
    with pytest.warns(UserWarning, match="absent"):
        assert max(model.predict(columns).chunks[0]) * 40 * 8 < 150e6 / 3
        for lazy in (columns, da.zeros((10**9, 40), chunks=-1)):
            with pytest.raises(BudgetError, match=r"A block of X holds 1,000,000(,000)? rows"):
                model.fit(lazy, da.zeros(lazy.shape[0], chunks=10**6))
