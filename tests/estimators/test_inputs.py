import itertools
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

from krr_dask import KernelClassifier, KernelRidge
from krr_dask.errors import InputError
from tests.reference import smooth_data

X, Y = smooth_data(400)
W = np.random.default_rng(0).random(400)


def frame(values):
    return pd.DataFrame(values, columns=list("abcd")) if values.ndim == 2 else pd.Series(values)


FORMS = {
    "pandas": frame,
    "sparse": lambda values: sparse.csc_array(values) if values.ndim == 2 else values,
    "dask": lambda values: da.from_array(values, chunks=(130, 3) if values.ndim == 2 else 77),
    "dask-unknown-sizes": lambda values: da.from_array(values, chunks=150)[da.ones(400, chunks=150) > 0],
    "dask-frame": lambda values: dd.from_pandas(frame(values), npartitions=3),
    "zarr": lambda values: zarr.array(values, chunks=(90, 2) if values.ndim == 2 else (55,)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("solver", ["dense", "cg", "nystrom", "random_features", "primal"])
def test_every_input_form_gives_the_same_model(form, solver):
    kernel = "linear" if solver == "primal" else "rbf"
    model = KernelRidge(
        0.1, kernel=kernel, solver=solver, n_components=50, fit_intercept=True, random_state=0, tol=1e-10
    )
    make = FORMS[form]
    expected = model.fit(X, Y, W).predict(X)
    actual = model.fit(make(X), make(Y), make(W)).predict(make(X))
    assert isinstance(actual, da.Array) == (form not in ("pandas", "sparse"))
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-8)


@pytest.mark.parametrize(("setting", "threads"), [({"scheduler": "synchronous"}, 1), ({"num_workers": 3}, 3)])
def test_lazy_input_keeps_x_fit_lazy_and_a_dask_setting_picks_the_threads(setting, threads):
    readers, together, turns = set(), threading.Barrier(threads), itertools.count()

    def read(block):
        readers.add(threading.current_thread())
        if next(turns) < threads:
            together.wait(30)  # broken unless that many read at once
        return block

    wide = np.tile(X, 400)  # enough work for a task on each thread
    with dask.config.set(setting):
        lazy = da.from_array(wide, chunks=(20, -1)).map_blocks(read, meta=wide[:0])
        model = KernelRidge(kernel="rbf", solver="cg").fit(lazy, Y)
    assert len(readers - {threading.main_thread()}) == threads
    assert isinstance(model.X_fit_, da.Array)
    np.testing.assert_allclose(model.predict(wide), KernelRidge(kernel="rbf").fit(X, Y).predict(X), atol=1e-5)


def test_lazy_labels():
    labels = np.array(["no", "yes"])[(Y > 0).astype(int)]
    expected = KernelClassifier().fit(X, labels)
    model = KernelClassifier().fit(FORMS["dask"](X), FORMS["dask"](labels))
    np.testing.assert_array_equal(model.predict(FORMS["zarr"](X)).compute(), expected.predict(X))
    np.testing.assert_allclose(model.predict_proba(FORMS["dask"](X)).compute(), expected.predict_proba(X), atol=1e-9)


def spoiled(values, place, value):
    values = values.copy()
    values[place] = value
    return values


@pytest.mark.parametrize("form", [np.asarray, FORMS["dask"]])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spoiled(X, (301, 2), np.inf), Y, W), "X contains infinity at row 301, column 2"),
        ((X, spoiled(Y, 7, np.nan), W), "y contains NaN at row 7"),
        ((X, Y, spoiled(W, 333, -1)), r"negative \(-1\) at row 333"),
        ((X, Y, 0 * W), "weight is zero"),
        ((X, Y[:399], W), "X has 400 rows but y has 399"),
        ((X[:0], Y[:0], W[:0]), "0 sample|at least one row"),
    ],
)
def test_bad_data_is_named_and_leaves_the_earlier_fit_whole(form, arguments, message):
    model = KernelRidge().fit(X[:, :2], Y)
    before = model.predict(X[:, :2])
    with pytest.raises(ValueError, match=message):
        model.fit(*map(form, arguments))
    np.testing.assert_array_equal(model.predict(X[:, :2]), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": 1, "lam": 1}, "not both"),
        ({"alpha": -1}, "alpha must be a number"),
        ({"alpha": [1, 2]}, "2 values for 1 targets"),
        ({"solver": "magic"}, "Unknown solver 'magic'. The choices are auto"),
        ({"memory_limit": "lots"}, "such as '2GB'"),
        ({"memory_limit": "1MB"}, r"needs \d+\.\d MB of memory"),
        ({"kernel": "rbf", "length_scale": "auto"}, "Use KernelRidgeCV"),
        ({"kernel": "precomputed"}, "square"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(**arguments).fit(X, Y)


@pytest.mark.parametrize(
    "shuffled",
    [lambda f, side: f.merge(side, on="k"), lambda f, _: f.set_index("k"), lambda f, _: f.shuffle("a")],
    ids=range(3),
)
def test_a_shuffled_dask_frame_keeps_each_row_with_its_target(shuffled):
    table = frame(X).assign(y=Y, k=np.arange(400) % 7)
    lazy = shuffled(
        dd.from_pandas(table, npartitions=6), dd.from_pandas(pd.DataFrame({"k": range(7), "z": 0}), npartitions=3)
    )
    np.testing.assert_allclose(
        KernelRidge().fit(lazy[list("abcd")], lazy["y"]).coef_, KernelRidge().fit(X, Y).coef_, atol=1e-12
    )


def test_blocks_that_all_need_each_other_are_computed_once():
    reads = []
    lazy = da.from_array(X, chunks=(20, 4)).map_blocks(lambda block: reads.append(1) or block, meta=X[:0])
    model = KernelRidge().fit(lazy - lazy.mean(axis=0), Y)
    np.testing.assert_allclose(model.coef_, KernelRidge().fit(X - X.mean(axis=0), Y).coef_, atol=1e-12)
    assert len(reads) == 20


def test_nullable_dask_columns_and_text_columns():
    lazy = dd.from_pandas(frame(X).assign(y=Y, up=Y > 0).convert_dtypes(), npartitions=3)
    np.testing.assert_allclose(KernelRidge().fit(lazy[list("abcd")], lazy["y"]).coef_, KernelRidge().fit(X, Y).coef_)
    assert KernelClassifier().fit(lazy[list("abcd")], lazy["up"]).classes_.tolist() == [False, True]
    with pytest.raises(InputError, match=r"\['colour'\] are not numeric"):
        KernelRidge().fit(frame(X).assign(colour="red"), Y)
