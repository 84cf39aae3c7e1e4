"""What a fit shows on the way, and exact deviations on request."""

import sys
import warnings
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest

from krr_dask import KernelRidge, KernelRidgeCV
from krr_dask._model import posterior
from krr_dask.errors import SettingWarning
from tests.reference import field, kriging, rbf, smooth_data

pytestmark = pytest.mark.heavy
X, Y = smooth_data(500, 6)


@pytest.mark.parametrize(("factor", "word"), [(300, "narrow"), (1e-5, "wide")])
def test_a_width_far_from_the_datas_draws_a_hint(factor, word):
    with pytest.warns(SettingWarning, match=f"so {word}.*standardize=True"):
        KernelRidge(kernel="rbf").fit(da.from_array(X * factor, (200, 6)) if factor > 1 else X * factor, Y)
    with warnings.catch_warnings(action="error"):
        KernelRidge(kernel="rbf", standardize=True).fit(X * factor, Y)
        KernelRidge(kernel="matern", length_scale=0.02).fit(*field(2000))


def test_a_notebook_gets_one_bar_that_goes_at_the_end(monkeypatch):
    shown = []
    handle = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    display = SimpleNamespace(display=lambda *_, **__: shown.append("new") or handle)
    notebook = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=display)
    monkeypatch.setitem(sys.modules, "IPython", notebook)
    monkeypatch.setattr("krr_dask._runtime.progress._UPDATE_SECONDS", 0)
    KernelRidge(kernel="rbf", solver="cg", verbose=-1).fit(X, Y)
    assert not shown
    KernelRidge(kernel="rbf", solver="cg").fit(X, Y)
    assert (shown.count("new"), shown[-1]) == (1, "")
    assert any(own.startswith("<progress value=") and "iteration" in own for own in shown)


def test_a_search_tells_the_time_left(monkeypatch, caplog):
    monkeypatch.setattr("krr_dask._runtime.progress._UPDATE_SECONDS", 0)
    with caplog.at_level("INFO", "krr_dask"):
        KernelRidgeCV([0.1], gammas=[1e-3, 0.1, 9], cv=2).fit(X, Y)
    assert "Tried 2 of 3 widths; about" in caplog.text


@pytest.mark.parametrize("factorised", [0, 500])
def test_cg_gives_the_dense_deviations_when_asked(factorised, monkeypatch):
    monkeypatch.setattr(posterior, "_FACTORISED_ROWS", factorised)
    monkeypatch.setattr(posterior.cg, "_RANK", 60)
    monkeypatch.setattr(posterior.local, "NEIGHBOURS", 16)
    Z, K = X[:70] + 0.1, rbf(X, X, 0.1)
    model = KernelRidge(0.01, kernel="rbf", gamma=0.1, solver="cg", trend="linear").fit(X, Y)
    cross = rbf(X, Z, 0.1)
    latent = np.sqrt(1 - np.sum(cross * np.linalg.solve(K + 0.01 * np.eye(500), cross), axis=0))
    assert np.median(model.predict(Z, return_std=True)[1] / latent) > 1.3
    full = kriging(lambda a, b: rbf(a, b, 0.1), lambda a: np.c_[np.ones(len(a)), a], X, Y, 0.01, Z)[1]
    unasked = model.predict_std(Z) / np.sqrt(full.diagonal())
    model.set_params(deviations="exact")
    for ratios in (
        unasked,
        model.predict(Z, return_std=True)[1] / latent,
        model.predict_std(Z) / np.sqrt(full.diagonal()),
    ):
        assert 0.999 < ratios.min() <= ratios.max() < 1.035
