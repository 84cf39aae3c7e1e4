import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference
from sklearn.model_selection import TimeSeriesSplit

from krr_dask import load_model
from krr_dask._ingest import staging
from tests.conftest import houses
from tests.reference import rbf, ridge


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_a_job_equals_the_same_work_by_hand(space, solver):
    space.run(model={"solver": solver, "tol": 1e-10})
    frame, predictions, metrics = houses(), space.predictions, space.metrics
    train = ~frame.index.isin(predictions["row"])
    numbers = frame[["area", "rooms", "garden"]].assign(sold=(frame["sold"] - pd.Timestamp(0)).dt.days).to_numpy(float)
    X = np.hstack(
        [(numbers - numbers[train].mean(axis=0)) / numbers[train].std(axis=0), pd.get_dummies(frame["district"])]
    )
    c, b = ridge(rbf(X[train], X[train], 0.02), frame["price"].to_numpy()[train], 0.01, intercept=True)
    expected, actual = rbf(X[~train], X[train], 0.02) @ c + b, frame["price"][~train]
    np.testing.assert_allclose(predictions["prediction"], expected, rtol=1e-8)
    np.testing.assert_allclose(
        load_model(space.out / "model.zarr").predict(frame[~train].iloc[:, ::-1]), expected, rtol=1e-8
    )
    assert (metrics["solver"], metrics["n_train"], metrics["converged"], metrics["resumed_from"]) == (
        solver,
        240,
        True,
        0,
    )
    for name, score in (
        ("rmse", reference.root_mean_squared_error),
        ("mae", reference.mean_absolute_error),
        ("r2", reference.r2_score),
    ):
        assert metrics["test"][name] == pytest.approx(score(actual, expected))
    assert sorted(path.name for path in space.out.iterdir()) == [
        "job.yaml",
        "metrics.json",
        "model.zarr",
        "predictions.parquet",
        "report.html",
    ]


def test_a_finished_job_is_skipped_refused_when_changed_and_replaced_by_force(space):
    space.run(storage_options={"secret": "hunter2"})
    before = snapshot(space.out)
    assert not any(b"hunter2" in content for content in before.values())
    assert "Already finished" in space.command("run", space.out / "job.yaml")
    assert "Already finished" in space.run("--set", "model.memory_limit=3GB")
    assert "other settings" in space.run("--set", "model.alpha=1e-3", status=2)
    houses(seed=1).to_csv(space.folder / "houses.csv", index=False)
    assert "other data" in space.run(status=2)
    assert snapshot(space.out) == before
    space.run("--force")
    assert snapshot(space.out) != before
    assert len(list((space.out / "model.zarr").glob("arrays-*"))) == 1


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        (
            lambda f: f.assign(area=f["area"].mask(f.index == 5)),
            {},
            "line 7 has a missing value (empty, NA, NaN or the like) in column 'area'",
        ),
        (lambda f: f.assign(price=f["price"].mask(f.index == 0, np.inf)), {}, "line 2 has infinity in column 'price'"),
        (lambda f: f.assign(w=np.where(f.index == 9, -1, 1)), {"weight": "w"}, "line 11 has a negative weight"),
        (lambda f: f.iloc[:0], {}, "no rows"),
        (lambda f: f, {"target": "prise"}, "no target column 'prise'. Did you mean 'price'?"),
        (lambda f: f, {"train": "nowhere.csv"}, "nowhere.csv does not exist"),
        (lambda f: f, {"target": {"path": "short.npy"}}, "different numbers of rows"),
        (lambda f: f, {"target": "district"}, "set model.task to classification"),
        (
            lambda f: f.assign(rooms=f["rooms"].astype(str).mask(f.index == 200, "many")),
            {},
            "line 202 has 'many' in column 'rooms'",
        ),
    ],
)
def test_bad_input_gets_one_message_and_spares_the_earlier_model(space, change, data, message):
    space.run()
    before = snapshot(space.out)
    np.save(space.folder / "short.npy", np.zeros(299))
    change(houses()).to_csv(space.folder / "houses.csv", index=False)
    output = space.run("--force", data=data, status=2)
    assert message in output
    assert output.count("Error:") == 1
    assert snapshot(space.out) == before


def test_a_budget_that_cannot_work_names_one_that_does(space):
    output = space.run(model={"memory_limit": "100MB"}, status=2)
    space.run(model={"memory_limit": output.split("needs ")[1].split(" of memory")[0]})
    assert space.metrics["converged"]


def test_an_unconverged_job_is_written_and_marked(space):
    space.run(model={"loss": "quantile", "max_iter": 2}, status=3)
    assert space.metrics["converged"] is False
    assert "did not converge" in (space.out / "report.html").read_text()
    assert "not converged" in space.run(model={"loss": "quantile", "max_iter": 2}, status=3)


def validation_error(space, frame, split):
    frame.sample(frac=1, random_state=0).to_parquet(space.folder / "rows.parquet")
    space.run(
        data={"train": "rows.parquet", "target": "y", "split": split, "id": "key"},
        model={"alpha": None, "gamma": 0.05, "standardize": False},
        tune={"alphas": [0.01], "cv": 3},
    )
    return space.metrics["tuning"]["results"]["mse"][0]


def test_a_group_split_keeps_groups_whole_in_the_test_rows_and_the_folds(space):
    # A group's target is noise that only its own rows reveal, so a fold that split one would score near zero.
    key = np.arange(300) % 30
    frame = pd.DataFrame({"key": key, "x": 100.0 * key, "y": np.random.default_rng(0).normal(size=30)[key]})
    error = validation_error(space, frame, {"group": "key"})
    assert space.predictions["key"].value_counts().tolist() == [10] * 6
    assert error == pytest.approx(frame["y"][~frame["key"].isin(space.predictions["key"])].var(), rel=0.4)
    assert space.metrics["tuning"]["cv"] == "3 folds of whole groups"


def test_a_time_split_tests_and_validates_only_on_later_rows(space):
    X, y = np.arange(300.0)[:, None], np.random.default_rng(0).normal(size=300).cumsum()
    frame = pd.DataFrame({"key": pd.date_range("2020-01-01", periods=300), "x": X[:, 0], "y": y})
    error, errors = validation_error(space, frame, {"time": "key"}), []
    for past, future in TimeSeriesSplit(3).split(X[:240]):
        c, b = ridge(rbf(X[past], X[past], 0.05), y[past], 0.01, intercept=True)
        errors.append(reference.mean_squared_error(y[future], rbf(X[future], X[past], 0.05) @ c + b))
    assert error == pytest.approx(np.mean(errors))
    np.testing.assert_array_equal(np.sort(space.predictions["actual"]), np.sort(y[240:]))
    assert "later" in space.metrics["tuning"]["cv"]


def test_the_split_does_not_depend_on_the_files_blocks(space):
    houses(5000).to_parquet(space.folder / "one.parquet")
    (space.folder / "many").mkdir()
    for number in range(4):
        houses(5000)[1250 * number : 1250 * (number + 1)].to_csv(space.folder / f"many/{number}.csv", index=False)
    model = {"solver": "nystrom", "n_components": 50}
    space.run(data={"train": "one.parquet"}, model=model)
    first = space.predictions
    for train in ("many", "many/*.csv"):
        space.run("--force", data={"train": train}, model=model)
        pd.testing.assert_frame_equal(space.predictions, first, rtol=1e-9)
    assert 0.87 < space.metrics["test"]["coverage"] < 0.93
    assert space.metrics["test"]["coverage"] == pytest.approx(
        first["actual"].between(first["lower"], first["upper"]).mean()
    )


def test_a_test_file_several_targets_and_weights(space):
    for name, seed in (("train", 0), ("test", 1)):
        houses(seed=seed).assign(double=lambda f: 2 * f["price"], w=np.arange(300) % 3).to_csv(
            space.folder / f"{name}.csv", index=False
        )
    space.run(
        data={
            "train": "train.csv",
            "test": "test.csv",
            "test_fraction": None,
            "target": ["price", "double"],
            "weight": "w",
        }
    )
    found = space.predictions
    np.testing.assert_allclose(found["prediction_double"], 2 * found["prediction_price"])
    expected = reference.root_mean_squared_error(
        houses(seed=1)["price"], found["prediction_price"], sample_weight=np.arange(300) % 3
    )
    assert space.metrics["test"]["per_target"]["price"]["rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("target", ["district", "garden", "rooms"])
def test_classification_metrics_equal_scikit_learns(space, target):
    space.run(data={"target": target}, model={"loss": "logistic"})
    found, test, model = space.predictions, space.metrics["test"], load_model(space.out / "model.zarr")
    chances, actual = (
        found[[f"probability_{label}" for label in model.classes_]].to_numpy(),
        houses()[target][found["row"]],
    )
    assert model.classes_.tolist() == sorted(set(houses()[target]))
    assert found["actual"].tolist() == actual.tolist()
    assert test["accuracy"] == pytest.approx(reference.accuracy_score(actual, found["prediction"]))
    assert test["log_loss"] == pytest.approx(reference.log_loss(actual, chances))
    assert test["auc"] == pytest.approx(
        reference.roc_auc_score(actual, chances[:, 1] if target == "garden" else chances, multi_class="ovr")
    )
    assert test["confusion"] == reference.confusion_matrix(actual, found["prediction"]).tolist()


@pytest.mark.parametrize(
    ("loss", "target", "metric", "least"),
    [
        ("squared", "price", "r2", 0.99),
        ("huber", "price", "r2", 0.99),
        ("epsilon_insensitive", "price", "r2", 0.99),
        ("quantile", "price", "r2", 0.99),
        ("poisson", "price", "r2", 0.98),
        ("logistic", "garden", "accuracy", 0.85),
        ("hinge", "garden", "accuracy", 0.85),
        ("squared_hinge", "garden", "accuracy", 0.85),
    ],
)
def test_a_job_with_no_penalty_and_no_width_tunes_both_for_any_loss(space, loss, target, metric, least):
    space.run(data={"target": target}, model={"alpha": None, "gamma": None, "loss": loss})
    tuning = space.metrics["tuning"]
    scores = dict(zip(tuning["results"]["alpha"], tuning["results"][tuning["metric"]], strict=True))
    assert space.metrics["length_scale"] == tuning["width"]["length_scale"]
    assert scores[space.metrics["alpha"]] == min(scores.values()) < max(scores.values())
    assert space.metrics["test"][metric] > least


@pytest.mark.parametrize("level", [0.2, 0.8])
def test_a_quantile_job_lies_above_that_share_of_new_rows(space, level):
    houses(2000, seed=1).to_csv(space.folder / "new.csv", index=False)
    model = {"loss": "quantile", "quantile": level, "alpha": 1e-5, "gamma": 0.002, "tol": 1e-4}
    space.run(data={"test": "new.csv", "test_fraction": None}, model=model)
    actual, predicted, test = space.predictions["actual"], space.predictions["prediction"], space.metrics["test"]
    assert test["coverage"] == pytest.approx(np.mean(actual <= predicted))
    assert test["coverage"] == pytest.approx(level, abs=0.08)
    assert test["pinball_loss"] == pytest.approx(reference.mean_pinball_loss(actual, predicted, alpha=level))


def test_the_report_is_self_contained_and_keeps_users_text_as_text(space):
    evil = "<script>alert(1)</script>"
    frame = houses().rename(columns={"area": "<img src=x>", "district": f"d{evil}"}).replace({"north": evil})
    frame.to_csv(space.folder / "houses.csv", index=False)
    space.run(
        data={"target": f"d{evil}"}, model={"task": "classification", "gamma": None, "length_scale": "per_feature"}
    )
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed((space.out / "report.html").read_text())
    assert not [
        tag for tag, attributes in tags if tag in ("script", "img", "link") or {"src", "href"} & set(attributes)
    ]
    for expected in (
        evil,
        "<img src=x>",
        "Confusion matrix",
        "ROC curve",
        "Calibration",
        "Relevance",
        "Validation",
        "Time by stage",
    ):
        assert any(expected in piece for piece in text), expected


def test_a_batch_goes_on_after_a_failure_and_shares_parsed_data_and_tiles(space, monkeypatch):
    from krr_dask._operators.tile_store import TileStore

    parses, tiles, parse, tile = [], [], staging.parse, TileStore.tile
    monkeypatch.setattr(staging, "parse", lambda *arguments: parses.append(1) or parse(*arguments))
    monkeypatch.setattr(TileStore, "tile", lambda self, i, j, make: tile(self, i, j, lambda: tiles.append(1) or make()))
    sweep = space.job("sweep.yaml", model={"tiles": "zarr", "solver": "cg"}, sweep={"model.alpha": [0.1, 1, 10]})
    bad = space.job("bad.yaml", data={"target": "nothing"}, output="bad")
    output = space.command("run", bad, sweep, status=2)
    assert output.count("done") == 3
    assert (len(parses), len(tiles)) == (1, 1)
    assert [json.loads(path.read_text())["alpha"] for path in sorted(space.out.glob("*/metrics.json"))] == [0.1, 1, 10]
    assert not list(space.out.glob("*/work"))


def test_plan_and_inspect(space):
    output = space.command("plan", space.job())
    assert "about 240 training rows of 7 features" in output
    assert all(word in output for word in ("* dense", "cg", "nystrom", "needs the linear kernel"))
    assert not space.out.exists()
    space.run()
    assert "district (3 levels)" in space.command("inspect", space.out / "model.zarr")
    assert "Did you mean" in space.command("inspect", space.out, status=2)


def test_init_writes_a_job_that_works(space):
    frame = houses().assign(listing=[f"L{i}" for i in range(300)], no=range(1, 301))
    frame.assign(area=frame["area"].mask(frame.index == 3)).to_csv(space.folder / "houses.csv", sep=";", decimal=",")
    job = space.folder / "first.yaml"
    assert '"listing", "no"' in space.command("init", space.folder / "houses.csv", "--target", "Price", "-o", job)
    assert "exists" in space.command("init", space.folder / "houses.csv", "--target", "Price", "-o", job, status=2)
    space.command("run", job)
    assert json.loads((space.folder / "runs/first/metrics.json").read_text())["test"]["r2"] > 0.95


def test_help_imports_no_numerical_library():
    lines = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "krr_dask", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in lines.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "dask", "numba", "sklearn", "pyarrow", "pydantic"}


def test_the_users_own_files_in_the_output_folder_survive(space):
    (space.out / "work").mkdir(parents=True)
    (space.folder / "houses.csv").rename(space.out / "work/houses.csv")
    space.run(data={"train": "out/work/houses.csv"})
    assert [path.name for path in (space.out / "work").iterdir()] == ["houses.csv"]
    assert "holds job.yaml but no model" in space.run(data={"train": "out/work/houses.csv"}, output=".", status=2)


@pytest.mark.parametrize("named", [{"loss": "poisson"}, {"loss": "quantile", "quantile": 0.8}], ids=str)
def test_a_loss_object_tunes_and_scores_as_its_name(space, named):
    spelled = {"class": f"krr_dask.losses:{named['loss'].title()}"} | {k: v for k, v in named.items() if k != "loss"}
    found = []
    for model in (named, {"loss": spelled}):
        space.run("--force", model=model | {"alpha": None, "tol": 1e-3}, tune={"cv": 0.3})
        found.append((space.metrics["alpha"], space.metrics["test"]))
    assert found[0] == found[1]


def test_a_plain_regression_starts_without_the_slowest_imports(space):
    code = "import sys; from krr_dask._cli import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code, "run", space.job()], capture_output=True, text=True).stdout
    assert "zarr" in output.split() and not {"sklearn", "scipy.stats", "scipy.optimize"}.intersection(output.split())
