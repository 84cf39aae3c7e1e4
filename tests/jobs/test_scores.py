"""Scores that are compared come from the same rows, and a job says what the comparison shows."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from krr_dask._jobs.predict import spool
from krr_dask._jobs.report import explanation, repeats, tested_rows

FEATURES = ["a", "b"]
TWO_FILES = {"train": "train.parquet", "test": "test.parquet", "test_fraction": None, "target": "y"}


def table(count, signal, seed=0, noise=0.3):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 2)), columns=FEATURES)
    return frame.assign(y=signal(frame) + noise * random.normal(size=count))


def line(frame):
    return frame["a"] - 2 * frame["b"]


def bowl(frame):
    return frame["a"] ** 2 + frame["b"]


def nothing(frame):
    return 0 * frame["a"]


def run(space, train, test, data=None, **model):
    train.to_parquet(space.folder / "train.parquet")
    test.to_parquet(space.folder / "test.parquet")
    return space.run(data=TWO_FILES | (data or {}), model={"alpha": 0.1, "gamma": 0.1} | model)


def regression_scores(test, predicted):
    scores = {"rmse": reference.root_mean_squared_error, "r2": reference.r2_score, "mae": reference.mean_absolute_error}
    return {name: score(test["y"], predicted, sample_weight=test.get("w")) for name, score in scores.items()}


def test_baselines_are_scored_on_every_test_row_however_few_they_are_fitted_on(space, monkeypatch):
    monkeypatch.setattr(explanation, "_ROWS", 100)
    monkeypatch.setattr(spool, "_FILE_ROWS", 100)
    monkeypatch.setattr(tested_rows, "_MOST_TASK_ROWS", 130)  # the spools' files end at different rows
    train, test = table(100, bowl).assign(w=1.0), table(700, bowl, seed=1).assign(w=np.arange(700) % 3)
    output = run(space, train, test, {"weight": "w"})
    for name, baseline in (("constant", DummyRegressor()), ("linear", make_pipeline(StandardScaler(), Ridge()))):
        expected = regression_scores(test, baseline.fit(train[FEATURES], train["y"]).predict(test[FEATURES]))
        assert space.metrics["baselines"][name] == pytest.approx(expected)
        assert f"A {name} model: rmse {expected['rmse']:.4g}," in output
        assert f"<td>{name}</td><td>{expected['rmse']:.4g}</td>" in (space.out / "report.html").read_text()
        assert space.metrics["comparison"][name]["verdict"] == "better"
    assert "Warning" not in output and "ties" not in output


@pytest.mark.parametrize("edges", [[0], [-1, 1]], ids=["two", "three"])
def test_the_baselines_of_classes_equal_scikit_learns(space, monkeypatch, edges):
    monkeypatch.setattr(explanation, "_ROWS", 100)
    train, test = (table(count, line, count).assign(y=lambda f: np.digitize(f["y"], edges)) for count in (100, 400))
    run(space, train, test, task="classification")
    linear = make_pipeline(StandardScaler(), LogisticRegression())
    for name, baseline in (("constant", DummyClassifier()), ("linear", linear)):
        baseline.fit(train[FEATURES], train["y"])
        expected = {
            "accuracy": baseline.score(test[FEATURES], test["y"]),
            "log_loss": reference.log_loss(test["y"], baseline.predict_proba(test[FEATURES])),
        }
        assert space.metrics["baselines"][name] == pytest.approx(expected)


def test_too_many_features_leave_the_constant_baseline(space, monkeypatch):
    monkeypatch.setattr(explanation, "_MOST_FEATURES", 1)
    train, test = table(50, bowl), table(50, bowl, seed=1)
    run(space, train, test)
    assert space.metrics["baselines"] == {
        "constant": pytest.approx(regression_scores(test, np.full(50, train["y"].mean())))
    }


@pytest.mark.parametrize(
    ("signal", "model", "warning"),
    [
        (nothing, {"alpha": 1e-4, "gamma": 5}, "the model is worse than a constant model"),
        (nothing, {"alpha": 1e4}, "the model is no better than a constant"),
        (line, {"gamma": 10}, "the model is worse than a linear model"),
    ],
)
def test_a_model_that_falls_short_of_a_baseline_gets_one_warning(space, signal, model, warning):
    output = run(space, table(200, signal), table(200, signal, seed=1), **model)
    assert warning in output and output.count("Warning: On the test rows") == 1
    assert warning in " ".join(space.metrics["notes"]) and warning in (space.out / "report.html").read_text()


def test_a_tie_with_the_linear_model_is_stated_and_is_no_warning(space):
    output = run(space, table(200, line), table(200, line, seed=1), alpha=1e-3, gamma=1e-3)
    assert "ties with the linear one" in output and "ties with the linear" in (space.out / "report.html").read_text()
    assert space.metrics["notes"] == []


def test_the_standard_error_is_that_of_a_paired_bootstrap(space):
    train, test = table(200, line), table(400, line, seed=1)
    run(space, train, test)
    ours, theirs = (test["y"] - space.predictions["prediction"]) ** 2, (test["y"] - train["y"].mean()) ** 2
    draws = np.random.default_rng(0).integers(400, size=(2000, 400))
    gaps = np.sqrt(ours.to_numpy()[draws].mean(axis=1)) - np.sqrt(theirs.to_numpy()[draws].mean(axis=1))
    assert space.metrics["comparison"]["constant"]["standard_error"] == pytest.approx(gaps.std(), rel=0.15)


def test_a_quantile_is_compared_with_the_same_quantile(space):
    train, test = table(101, bowl, noise=2), table(300, bowl, seed=1, noise=2)
    run(space, train, test, loss="quantile", quantile=0.9, tol=1e-2)
    constant = np.full(300, np.quantile(train["y"], 0.9, method="inverted_cdf"))
    comparison = space.metrics["comparison"]["constant"]
    assert comparison["score"] == "pinball_loss"
    assert comparison["baseline"] == pytest.approx(reference.mean_pinball_loss(test["y"], constant, alpha=0.9))


@pytest.mark.parametrize("memory_share", [0.25, 1e-6], ids=["at-once", "a-few-at-a-time"])
def test_repeated_test_rows_are_counted_and_the_rest_scored_alone(space, monkeypatch, memory_share):
    monkeypatch.setattr(repeats, "_MEMORY_SHARE", memory_share)
    train = table(100, nothing).assign(w=np.arange(100) >= 10)
    test = pd.concat([train[:90], table(60, nothing, seed=1)]).sample(frac=1, random_state=0).assign(w=True)
    output = run(space, train, test, {"weight": "w"}, alpha=1e-3, gamma=30, memory_limit="1GB")
    # A row without weight was not trained on.
    new = ~test["a"].isin(train["a"][10:]).to_numpy()
    found, metrics = space.predictions[new], space.metrics
    expected = regression_scores(test[new], found["prediction"])
    expected["coverage"] = found["actual"].between(found["lower"], found["upper"]).mean()
    assert (metrics["repeated_test_rows"], metrics["new_rows"]["n_test"]) == (80, 70)
    assert metrics["new_rows"]["test"] == pytest.approx(expected)
    constant = regression_scores(test[new], np.full(70, train["y"][10:].mean()))
    assert metrics["new_rows"]["baselines"]["constant"] == pytest.approx(constant)
    assert "80 of the 150 test rows have the same features as a training row" in output
    assert f"repeat no training row: rmse {expected['rmse']:.4g}," in output
    assert f"<td>this model</td><td>{expected['rmse']:.4g}</td>" in (space.out / "report.html").read_text()
    # It beats the constant only by remembering.
    assert metrics["comparison"]["constant"]["verdict"] == "better"
    assert "Warning: On the 70 test rows that repeat no training row the model is" in output


def test_a_curve_counts_the_repeats(space):
    table(40, bowl).to_parquet(space.folder / "train.parquet")
    table(60, bowl).to_parquet(space.folder / "test.parquet")
    space.command("curve", space.job(data=TWO_FILES), "--sizes", "20,all")
    (note,) = json.loads((space.out / "curve/curve.json").read_text())["notes"]
    assert note.startswith("40 of the 60 test rows")


@pytest.mark.parametrize(("sweep", "sets"), [({"model.alpha": [0.1, 1]}, 0), ({"seed": [0, 1]}, 2)])
def test_a_sweep_says_when_its_jobs_were_tested_on_different_rows(space, sweep, sets):
    output = space.run(sweep=sweep)
    assert sum(f"set {number}" in output for number in (1, 2)) == sets
    assert ("same set of test rows" in output) == bool(sets)
