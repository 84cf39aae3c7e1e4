"""The softmax holds several values for each row and class, and its plan counts them."""

import tracemalloc

import numpy as np
import pytest

from krr_dask import KernelClassifier


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_many_classes_stay_within_the_limit():
    X = np.random.default_rng(0).random((3000, 4))
    y = X[:, 0].argsort().argsort() // 10
    # Its last steps fill all the layers from the fourth on.
    model = KernelClassifier(multi_class="softmax", solver="nystrom", n_components=20, max_iter=4, random_state=0)
    model.fit(X[:40], y[:40] % 3)  # loads the compiled loops
    tracemalloc.start()
    try:
        model.set_params(memory_limit="90MB").fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 90e6 - 30e6  # a plan leaves 30 MB for what the allocator and the compiled loops hold
