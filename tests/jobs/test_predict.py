import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

from krr_dask import KernelRidge, load_model
from krr_dask._jobs.predict import spool
from krr_dask._model.predict import Predictor
from krr_dask._tables import writers
from tests.conftest import houses
from tests.reference import smooth_data


def predict(space, frame, out="p.csv", *flags, status=0):
    frame.to_csv(space.folder / "new.csv", index=False)
    return space.command(
        "predict",
        space.out / "model.zarr",
        space.folder / "new.csv",
        "-o",
        f"{space.folder}/{out}",
        *flags,
        status=status,
    )


READERS = {
    "p.csv": pd.read_csv,
    "p.csv.gz": pd.read_csv,
    "p.parquet": pd.read_parquet,
    "parts/": pd.read_parquet,
    "p.zarr": lambda path: pd.DataFrame(
        {name: array[:].tolist() for name, array in zarr.open_group(path, mode="r").arrays()}
    ),
}


@pytest.mark.parametrize("out", READERS)
def test_every_format_in_input_order_with_columns_matched_by_name(space, out):
    space.run()
    frame, model = houses(3000, seed=2).assign(id=[f"n{i}" for i in range(3000)]), load_model(space.out / "model.zarr")
    for _ in range(2):  # the second run replaces the first's output
        predict(
            space, frame.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}"), out, "--keep", "id", "--std"
        )
    found, (expected, latent) = READERS[out](space.folder / out), model.predict(frame, return_std=True)
    assert found["ID"].tolist() == frame["id"].tolist()
    np.testing.assert_allclose(found["prediction"], expected)
    np.testing.assert_allclose(found["std"], latent * np.sqrt(model.signal_variance_))
    assert (found["lower"] < found["prediction"]).all()
    assert not list(space.folder.glob(".*"))


def test_a_jobs_model_predicts_a_dask_frame_lazily(space):
    space.run()
    model = load_model(space.out / "model.zarr")
    np.testing.assert_allclose(
        model.predict(dd.from_pandas(houses(), npartitions=3)).compute(), model.predict(houses())
    )


def test_unseen_levels_missing_values_and_missing_columns(space):
    space.run(data={"missing": "drop"})
    frame = houses(5).assign(district=["north", "atlantis", "atlantis", "south", "south"], area=[50, 60, 70, None, 80])
    output = predict(space, frame)
    assert "2 rows have a level not seen in training in column 'district', such as 'atlantis'" in output
    assert "1 rows with missing values have no prediction" in output
    assert pd.read_csv(space.folder / "p.csv")["prediction"].isna().tolist() == [False, False, False, True, False]
    assert "no column 'rooms'" in predict(space, frame.drop(columns="rooms"), status=2)
    assert "is the input" in predict(space, frame, "new.csv", status=2)
    assert "something other than predictions" in predict(space, frame, "out", status=2)


def test_formulas_stay_text_in_csv(space):
    houses().replace({"north": "=1+1"}).to_csv(space.folder / "houses.csv", index=False)
    space.run(data={"target": "district"}, model={"loss": "logistic"})
    predict(space, houses(50).assign(**{"@id": "+cmd", "n": -5}), "p.csv", "--keep", "@id", "--keep", "n")
    found = pd.read_csv(space.folder / "p.csv")
    assert (set(found["'@id"]), set(found["n"])) == ({"'+cmd"}, {-5})
    assert "'=1+1" in set(found["prediction"])


def test_a_model_saved_from_python_predicts_arrays_and_tables(space):
    X, y = smooth_data(100, targets=2)
    model = KernelRidge(kernel="rbf").fit(X, y)
    model.save(space.out / "model.zarr")
    np.save(space.folder / "X.npy", X)
    space.command("predict", space.out / "model.zarr", space.folder / "X.npy", "-o", space.folder / "p.parquet")
    np.testing.assert_allclose(
        pd.read_parquet(space.folder / "p.parquet")[["prediction_0", "prediction_1"]], model.predict(X)
    )
    assert "taken in order" in predict(space, pd.DataFrame(X, columns=list("wxyz")))
    np.testing.assert_allclose(pd.read_csv(space.folder / "p.csv"), model.predict(X))


def test_a_users_kernel_in_a_job_needs_trust_to_predict(space):
    space.run(model={"gamma": None, "kernel": {"class": "tests.user_code:Cauchy", "width": 1e6}})
    assert "--trust" in predict(space, houses(), status=2)
    assert "tests.user_code:Cauchy" in space.command("inspect", space.out / "model.zarr")
    assert "Wrote 300" in predict(space, houses(), "p.csv", "--trust")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (["area"], ["x"], "no column 'area'"),
        (["a", "b"], ["X", "b"], "no column 'a'"),
        (["t", "T"], ["t", "u"], "one column for"),
    ],
    ids=range(3),
)
def test_named_columns_are_never_taken_for_others(space, suffix, fitted, given, message):
    X, y = smooth_data(30)
    KernelRidge().fit(pd.DataFrame(X[:, : len(fitted)], columns=fitted), y).save(space.folder / "m")
    file = space.folder / f"new.{suffix}"
    getattr(pd.DataFrame(X[:, : len(given)], columns=given), f"to_{suffix}")(file, index=False)
    assert message in space.command("predict", space.folder / "m", file, "-o", space.folder / "p.csv", status=2)


def test_a_matrix_is_taken_in_order_and_a_column_called_x_is_no_matrix(space):
    X, y = smooth_data(30)
    frame = pd.DataFrame(X, columns=list("XYZT"))
    frame.to_parquet(space.folder / "named.parquet")
    pd.DataFrame({"X": list(X)}).to_parquet(space.folder / "lists.parquet")
    np.save(space.folder / "bare.npy", X)
    for features, file in ((X, "named.parquet"), (frame, "lists.parquet"), (frame, "bare.npy")):
        (model := KernelRidge().fit(features, y)).save(space.folder / "m")
        assert "order" in space.command(
            "predict", space.folder / "m", space.folder / file, "-o", space.folder / "p.csv"
        )
        np.testing.assert_allclose(pd.read_csv(space.folder / "p.csv")["prediction"], model.predict(features))


def test_a_folder_of_parts_keeps_the_order_and_replaces_a_longer_one(space, monkeypatch):
    space.run()
    monkeypatch.setattr(Predictor, "task_rows", lambda _: 20)
    for module, name in ((spool, "_FILE_ROWS"), (writers, "_GROUP_ROWS"), (writers, "_PART_PIECES")):
        monkeypatch.setattr(module, name, 6)
    for rows in (300, 100):
        predict(space, houses(rows), "parts/")
        assert len(list(space.folder.glob("parts/*"))) == -(-rows // 40)
        expected = load_model(space.out / "model.zarr").predict(houses(rows))
        np.testing.assert_allclose(pd.read_parquet(space.folder / "parts")["prediction"], expected)


def test_a_row_with_no_features_is_no_empty_line(space):
    space.run(data={"missing": "drop"})
    frame = houses(5).astype(object)
    frame.iloc[2, :-1] = None
    predict(space, frame)
    assert pd.read_csv(space.folder / "p.csv")["prediction"].isna().tolist() == [False, False, True, False, False]


def test_an_input_that_changes_before_its_last_rows_are_predicted_is_refused(space, monkeypatch):
    space.run()
    call = Predictor.__call__
    changed = houses(7)

    def overwriting(predictor, X):
        changed.to_csv(space.folder / "new.csv", index=False)
        return call(predictor, X)

    monkeypatch.setattr(Predictor, "__call__", overwriting)
    assert "changed while it was being read" in predict(space, houses(), status=2)
    assert not list(space.folder.glob("*p.csv*"))
