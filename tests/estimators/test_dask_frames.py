"""Rows of a Dask frame stay with their targets, and predictions with their rows, whatever Dask does to the frame."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from sklearn.kernel_ridge import KernelRidge as Reference
from sklearn.model_selection import GroupKFold, StratifiedKFold

from krr_dask import KernelClassifier, KernelRidge, KernelRidgeCV, kernel_matrix, load_model
from krr_dask.errors import BudgetError, InputError
from tests.conftest import houses

FEATURES = ["a", "b", "c"]
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(320, 3)), columns=FEATURES).assign(
    y=lambda t: np.sin(t.a) + t.b * t.c, w=RANDOM.uniform(0.5, 2, 320), k=RANDOM.integers(0, 120, 320), unused=1.0
)
SIDE = pd.DataFrame({"k": np.arange(110), "side": 1.0})
PROBE = RANDOM.normal(size=(20, 3))
SETTINGS = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.3}


def lazy(frame):
    return isinstance(frame, dd.DataFrame)


#: Each works on pandas too, which gives the reference.
STEPS = {
    "plain": lambda f: f,
    "filter": lambda f: f[f.a > -0.7],
    "empty partitions": lambda f: f[f.k < 8],
    "sort": lambda f: f.sort_values("k"),
    "merge": lambda f: f.merge(dd.from_pandas(SIDE[["k"]], 3) if lazy(f) else SIDE[["k"]], on="k"),
    "groupby": lambda f: f.groupby("k").mean().reset_index(),
    "groupby shuffled": lambda f: f.groupby("k").agg("mean", **{"split_out": 3} if lazy(f) else {}).reset_index(),
    "repartition": lambda f: f.repartition(npartitions=5) if lazy(f) else f,
    "set_index": lambda f: f.set_index("k"),
    "drop_duplicates": lambda f: f.drop_duplicates(),
    "shuffle": lambda f: f.shuffle("k") if lazy(f) else f,
    "timed shuffle": lambda f: f.shuffle("k", shuffle_method="disk", ignore_index=True) if lazy(f) else f,
    "sample": lambda f: f.sample(frac=1.0),
    "random order": lambda f: f.map_partitions(lambda part: part.sample(frac=1.0)) if lazy(f) else f,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("parts")
    dd.from_pandas(TABLE, npartitions=10).to_parquet(path, write_index=False)
    return path


@pytest.fixture
def frame(folder):
    return dd.read_parquet(folder)


def reference(table):
    return Reference(**SETTINGS).fit(table[FEATURES].to_numpy(), table.y, table.w)


def assert_same_model(model, table):
    probe = pd.DataFrame(PROBE, columns=FEATURES) if hasattr(model, "feature_names_in_") else PROBE
    np.testing.assert_allclose(model.predict(probe), reference(table).predict(PROBE), atol=1e-9)


def check_fit_and_assignment(frame, table):
    model, expected = KernelRidge(**SETTINGS).fit(frame[FEATURES], frame.y, frame.w), reference(table)
    assert_same_model(model, table)
    predicted = model.predict(frame[FEATURES])
    assert isinstance(predicted, da.Array) and predicted.shape == (len(table),)
    np.testing.assert_allclose(
        np.sort(predicted.compute()), np.sort(expected.predict(table[FEATURES].values)), atol=1e-9
    )
    frame["p"] = predicted
    for rows in (frame.compute(), frame[[*FEATURES, "p"]].compute()):
        assert len(rows) == len(table)
        np.testing.assert_allclose(rows.p, expected.predict(rows[FEATURES].to_numpy()), atol=1e-9)
    # A selection without the features lets Dask plan the column's input apart from the rest.
    found = frame[["y", "p"]].compute().sort_values("y")
    np.testing.assert_allclose(found.p, expected.predict(table.sort_values("y")[FEATURES].to_numpy()), atol=1e-9)
    assert model.score(frame[FEATURES], frame.y) == pytest.approx(expected.score(table[FEATURES].to_numpy(), table.y))


@pytest.mark.parametrize("step", STEPS)
def test_a_frame_fits_and_takes_its_predictions_after(frame, step):
    check_fit_and_assignment(STEPS[step](frame), STEPS[step](TABLE))


@pytest.mark.parametrize("seed", range(5))
def test_the_same_table_gives_the_same_model_in_every_form(frame, tmp_path, seed):
    random, table = np.random.default_rng(seed), TABLE
    for step in random.choice(["filter", "sort", "merge", "groupby", "repartition"], random.integers(2, 5)):
        frame, table = STEPS[step](frame), STEPS[step](table)
    rows = int(random.integers(20, 90))
    columns = table[FEATURES], table.y, table.w
    arrays = [column.to_numpy() for column in columns]
    forms = [
        arrays,
        columns,
        [pl.from_pandas(column) for column in columns],
        [xr.DataArray(array, dims=("row", "feature")[: array.ndim]) for array in arrays],
        [xr.DataArray(array, dims=("row", "feature")[: array.ndim]).chunk(row=rows).T for array in arrays],
        [zarr.create_array(tmp_path / str(n), data=a, chunks=(rows, 2)[: a.ndim]) for n, a in enumerate(arrays)],
        [da.from_array(array, chunks=rows + n) for n, array in enumerate(arrays)],
        [frame[FEATURES], frame.y, frame.w],
    ]
    for form in forms:
        assert_same_model(KernelRidge(**SETTINGS).fit(*form), table)


@pytest.mark.slow
def test_frames_on_a_cluster(folder):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        check_fit_and_assignment(*(STEPS["sort"](STEPS["filter"](f)) for f in (dd.read_parquet(folder), TABLE)))
        timed = dd.read_parquet(folder).shuffle("k", shuffle_method="p2p", ignore_index=True)
        for frame in (timed, timed.persist()):
            assert_same_model(KernelRidge(**SETTINGS).fit(frame[FEATURES], frame.y, frame.w), TABLE)
        with pytest.raises(InputError, match="cannot be paired"):
            KernelRidge().fit(timed[FEATURES].values, timed.y.values)


def test_a_shuffled_frame_is_read_once_and_a_plain_one_only_for_its_columns(frame, monkeypatch):
    reads = []
    counted = frame.map_partitions(lambda part: reads.append(1) or part, meta=frame._meta).shuffle("k")
    KernelRidge(**SETTINGS).fit(counted[FEATURES], np.log(counted.w), counted.w)
    assert len(reads) == 10
    from pyarrow.parquet import ParquetFile

    columns, read = set(), ParquetFile.read
    monkeypatch.setattr(ParquetFile, "read", lambda self, **kw: columns.update(kw["columns"]) or read(self, **kw))
    KernelRidge(**SETTINGS).fit(frame[FEATURES], frame.y)
    assert columns == {*FEATURES, "y"}


@pytest.mark.parametrize("kind", ["derived", "text", "category", "number category"])
def test_lazy_labels_of_any_type(frame, kind):
    def labels(f):
        words = f.w.astype(str).where(f.y < -9, "low").where(f.y < 0, "high").where(f.y < 1, "top")
        numbers = (f.y > 0).astype(int) * 7
        kinds = {"derived": f.y > 0, "text": words, "category": words, "number category": numbers}
        return kinds[kind].astype("category") if "category" in kind else kinds[kind]

    frame, table = STEPS["merge"](frame), STEPS["merge"](TABLE)
    model = KernelClassifier().fit(frame[FEATURES], labels(frame))
    expected = KernelClassifier().fit(table[FEATURES], labels(table))
    assert model.classes_.tolist() == expected.classes_.tolist()
    X = frame[FEATURES]
    rows = frame.assign(label=model.predict(X), chance=model.predict_proba(X)[:, 1]).compute()
    assert rows.label.tolist() == expected.predict(rows[FEATURES]).tolist()
    np.testing.assert_allclose(rows.chance, expected.predict_proba(rows[FEATURES])[:, 1], atol=1e-6)
    assert model.score(X, labels(frame)) == expected.score(table[FEATURES], labels(table))


def test_a_splitter_sees_the_groups_and_targets_of_the_fitted_rows(frame):
    frame = STEPS["timed shuffle"](frame)
    search = KernelRidgeCV([0.01, 0.1], gamma=0.3, cv=GroupKFold(3))
    expected = search.fit(TABLE[FEATURES], TABLE.y, groups=TABLE.k).cv_results_["mse"]
    np.testing.assert_allclose(search.fit(frame[FEATURES], frame.y, groups=frame.k).cv_results_["mse"], expected)
    search.set_params(cv=StratifiedKFold(3)).fit(frame[FEATURES], frame.y > 0)
    rows = search.X_fit_.compute()
    targets = np.sin(rows[:, 0]) + rows[:, 1] * rows[:, 2] > 0
    np.testing.assert_allclose(search.cv_results_["mse"].copy(), search.fit(rows, targets).cv_results_["mse"])


@pytest.mark.parametrize(
    "inputs",
    [
        lambda f: (f[FEATURES].values, f.y.values, f.w.values),
        lambda f: (f[FEATURES], f.y.to_dask_array(), TABLE.w),
        lambda f: (TABLE[FEATURES], f.y, TABLE.w.to_numpy()),
        lambda f: (f[FEATURES], f.y.repartition(npartitions=3), f.w),
        lambda f: ((A := f.shuffle("k")[[*FEATURES, "y", "w"]].values)[:, :3], A[:, 3], A[:, 4]),
        lambda f: ((g := f.shuffle("k").persist())[FEATURES], g.y.compute(), g.w.values),
        lambda f: ((g := f.set_index("a", drop=False))[FEATURES], g.y.compute(), g.w),
        lambda f: ((g := f.shuffle("k", shuffle_method="disk"))[FEATURES], g.y.repartition(npartitions=3), g.w),
    ],
    ids=["values", "mixed", "lazy y", "other partitions", "one array", "persisted", "index agrees", "one shuffle"],
)
def test_inputs_whose_order_is_certain_are_paired(frame, inputs):
    assert_same_model(KernelRidge(**SETTINGS).fit(*inputs(frame)), TABLE)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda f: ((g := f.groupby("k").mean())[FEATURES].values, g.y.values),
        lambda f: ((g := f.drop_duplicates("k"))[FEATURES].values, g.y.values),
        lambda f: ((g := f.shuffle("k"))[FEATURES], g.y.values),
        lambda f: ((g := STEPS["merge"](f))[FEATURES], g.y.compute()),
        lambda f: (f.shuffle("k")[FEATURES], TABLE.y.to_numpy()),
        lambda f: (f[FEATURES], f.sort_values("k").y),
        lambda f: (dd.from_pandas((t := TABLE.sample(frac=1, random_state=0))[FEATURES], 3), t.y),
    ],
    ids=["groupby", "drop_duplicates", "shuffle", "computed y", "array y", "sorted y", "from_pandas sorts"],
)
def test_inputs_whose_order_is_in_doubt_are_refused(frame, inputs):
    with pytest.raises(InputError, match="cannot be paired"):
        KernelRidge().fit(*inputs(frame))


def test_predictions_from_a_frame_with_a_new_index_go_by_position(frame):
    frame, model = frame[frame.a > 0], KernelRidge(**SETTINGS).fit(TABLE[FEATURES], TABLE.y)
    mean, deviation = model.predict(frame[FEATURES].reset_index(drop=True), return_std=True)
    rows = frame.assign(mean=mean, deviation=deviation).compute()
    np.testing.assert_allclose(rows[["mean", "deviation"]].T, model.predict(rows[FEATURES], return_std=True))
    with pytest.raises(InputError, match="Cannot assign"):
        frame.assign(p=model.predict(frame[frame.b > 0][FEATURES])).compute()


def test_predictions_on_a_frame_work_as_any_dask_array(frame):
    model = KernelRidge(**SETTINGS).fit(TABLE[FEATURES], TABLE.y)
    lazy, expected = model.predict(frame[FEATURES]), model.predict(TABLE[FEATURES])
    for use in (np.mean, np.exp, lambda p: TABLE.y.to_numpy() - p, lambda p: np.concatenate([p, p[5:9]])):
        assert isinstance(use(lazy), da.Array)
        np.testing.assert_allclose(use(lazy).compute(), use(expected))
    np.testing.assert_allclose(TABLE.assign(p=lazy).p, expected)
    np.testing.assert_allclose(dask.compute((lazy, 1))[0][0], expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(lazy)).persist().compute(), expected)


def test_a_model_of_a_shuffled_frame_is_saved_and_pickled_whole(frame, tmp_path):
    frame = frame.shuffle("k")
    model = KernelRidge(**SETTINGS, solver="cg", tol=1e-12).fit(frame[FEATURES], frame.y, frame.w)
    model.save(tmp_path / "model")
    for copy in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same_model(copy, TABLE)


@pytest.mark.parametrize("form", ["frame", "array", "zarr"])
def test_rows_that_change_between_passes_are_refused(tmp_path, monkeypatch, form):
    from krr_dask._training.problem import Problem

    def write(table):
        dd.from_pandas(table, npartitions=4).to_parquet(tmp_path / "parts", write_index=False)
        zarr.create_array(tmp_path / "X", data=table[FEATURES].to_numpy(), chunks=(80, 3), overwrite=True)

    write(TABLE)
    X = {"frame": dd.read_parquet(tmp_path / "parts")[FEATURES], "array": da.from_zarr(tmp_path / "X")}
    solver, changed = Problem.solver, TABLE.assign(b=TABLE.b + 0.1 * (TABLE.index == 200))
    monkeypatch.setattr(Problem, "solver", lambda *arguments: write(changed) or solver(*arguments))
    with pytest.raises(InputError, match="changed between two readings"):
        KernelRidge().fit(X.get(form, zarr.open_array(tmp_path / "X")), TABLE.y.to_numpy())


def test_bad_frames_are_named(frame):
    with pytest.raises(InputError, match=r"\['colour'\] are not numeric"):
        KernelRidge().fit(frame[FEATURES].assign(colour="red"), frame.y)
    with pytest.raises(InputError, match="at least one row"):
        KernelRidge().fit((none := frame[frame.a > 99])[FEATURES], none.y)
    with pytest.raises(ValueError, match="same order"):
        KernelRidge().fit(frame[FEATURES], frame.y).predict(frame[FEATURES[::-1]])
    wide = dd.from_pandas(pd.DataFrame(np.ones((20_000, 10))), npartitions=1)
    with pytest.raises(BudgetError, match="One partition of X takes 1.6 MB"):
        KernelRidge(memory_limit="1MB").fit(wide, wide[0])


def test_the_kernel_matrix_of_a_shuffled_frame_is_symmetric(frame):
    K = kernel_matrix(STEPS["timed shuffle"](frame)[FEATURES], gamma=0.3, chunks=200)
    first = K.compute()
    np.testing.assert_allclose(
        np.sort(first.ravel()), np.sort(kernel_matrix(TABLE[FEATURES], gamma=0.3).compute().ravel())
    )
    np.testing.assert_allclose(first, K.T.compute())


def test_a_jobs_model_takes_dask_and_polars_frames(space):
    space.run()
    model, table = load_model(space.out / "model.zarr"), houses(seed=1)
    dd.from_pandas(table.assign(extra=1, more=2), npartitions=9).to_parquet(space.folder / "parts")
    frame = dd.read_parquet(space.folder / "parts")[list(table)].sort_values("rooms")
    rows = frame.assign(p=model.predict(frame)).compute()
    np.testing.assert_allclose(rows.p, model.predict(rows))
    np.testing.assert_allclose(model.predict(pl.from_pandas(table)), model.predict(table))
    assert model.score(frame, frame.price) == pytest.approx(model.score(table, table.price))
