"""The learned kernel, from Python and as a job."""

import re
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, KernelRidgeCV, load_model
from krr_dask._tuning.learned.effort import EFFORTS
from krr_dask.errors import DataWarning, InputError

LEARNED = {"kernel": "learned", "effort": "fast", "alpha": None, "gamma": None}


def shop(rows, seed=0):
    """A step in a skewed column, a level, a weekday, a telling gap, and a column of noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": np.exp(2 * random.normal(size=rows)).round(4),
            "kind": random.choice(["<b>", "c", "d"], rows),
            "day": pd.Timestamp("2021-01-04") + pd.to_timedelta(random.integers(0, 2000, rows), "D"),
            "note": np.where(random.random(rows) < 0.3, np.nan, random.normal(size=rows).round(3)),
            "idle": random.normal(size=rows).round(3),
        }
    )
    mean = 3 * np.tanh(np.log(frame["size"])) + 2 * (frame.kind == "c") + 2 * (frame.day.dt.day_of_week > 4)
    noise = np.where(frame["size"] > 1, 0.5, 0.1) * random.normal(size=rows)
    return frame, (mean + 1.5 * frame.note.isna() + noise + 10).round(4)


(X, Y), (X_TEST, Y_TEST) = shop(1200), shop(1500, 1)


@pytest.fixture(scope="module")
def model():
    return AutoKernelRegressor("fast").fit(X, Y)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], steps=20, rows=100))


def test_it_finds_what_matters_in_a_raw_table(model):
    assert np.sqrt(np.mean((model.predict(X_TEST) - Y_TEST) ** 2)) < 0.42  # the noise is 0.36
    shares = dict(zip(X, model.feature_importances_, strict=True))
    assert shares["size"] > 0.6 and min(shares["kind"], shares["day"], shares["note"]) > 0.03 > 10 * shares["idle"]


def test_intervals_follow_the_rows_noise(model):
    low, high = model.predict_interval(X_TEST)
    noisy, covered = X_TEST["size"] > 1, (low <= Y_TEST) & (high >= Y_TEST)
    assert np.median((high - low)[noisy]) > 2 * np.median((high - low)[~noisy])
    assert covered[noisy].mean() > 0.85 and 0.85 < covered.mean() < 0.95
    with pytest.raises(InputError, match="support a level of at most"):
        model.predict_interval(X_TEST, 0.9999)


def test_gradients_are_by_input_column(model):
    at = X_TEST.dropna()[:20]
    moved = [model.predict(at.assign(size=at["size"] + step)) for step in (1e-7, -1e-7)]
    found = model.predict_gradient(at)
    np.testing.assert_allclose(found[:, 0], np.subtract(*moved) / 2e-7, rtol=1e-3, atol=1e-5)
    assert np.isnan(found).all(axis=0).tolist() == [False, True, False, False, False]


def test_it_is_saved_and_takes_dask_frames(model, tmp_path):
    model.save(tmp_path / "m.zarr")
    loaded = load_model(tmp_path / "m.zarr")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_allclose(loaded.predict_interval(X_TEST[:50]), model.predict_interval(X_TEST[:50]))
    lazy = AutoKernelRegressor("fast").fit((frame := dd.from_pandas(X.assign(y=Y), 3))[list(X)], frame.y)
    np.testing.assert_allclose(lazy.predict(dd.from_pandas(X_TEST, 2)).compute(), model.predict(X_TEST), atol=1e-2)


def test_the_job_that_init_writes_makes_the_same_model_and_explains_it(model, space):
    X.assign(y=Y).to_csv(space.folder / "shop.csv", index=False)
    X_TEST.assign(y=Y_TEST).to_csv(space.folder / "test.csv", index=False)
    space.command("init", space.folder / "shop.csv", "--target", "y", "-o", job := space.folder / "shop.yaml")
    keys = "model.effort=fast", "data.test=test.csv", "data.test_fraction=null", "output=out"
    space.command("run", job, *(word for key in keys for word in ("--set", key)))
    space.command("predict", space.out / "model.zarr", space.folder / "test.csv", "-o", space.folder / "p.csv")
    expected = np.column_stack([model.predict(X_TEST), *model.predict_interval(X_TEST)])
    for found in (space.predictions, pd.read_csv(space.folder / "p.csv")):
        np.testing.assert_allclose(found[["prediction", "lower", "upper"]], expected, atol=1e-2)
    metrics, page = space.metrics, (space.out / "report.html").read_text()
    assert metrics["baselines"]["constant"]["rmse"] == pytest.approx(np.sqrt(np.mean((Y_TEST - Y.mean()) ** 2)))
    assert metrics["baselines"]["constant"]["r2"] < metrics["baselines"]["linear"]["r2"] < metrics["test"]["r2"]
    titles = re.findall("<figcaption>(.*?)<", page)
    assert [own[:10] for own in titles[:3]] == ["Beside sim", "Importance", "Effect of "]
    assert "Effect of day, weekday" in titles and "in each fifth" in page and "<b></th>" not in page
    levels = re.findall(r"<th>(&lt;b&gt;|c)</th>.*?<td>([\d.]+)</td>", page)
    assert float(levels[1][1]) - float(levels[0][1]) == pytest.approx(2, abs=0.15)


@pytest.mark.heavy
def test_classes_get_calibrated_probabilities(brief, space):
    classes = np.digitize(Y, [10, 13])
    chances = AutoKernelClassifier("fast").fit(X[:500], classes[:500]).predict_proba(X[500:])
    assert chances.max(axis=1).mean() == pytest.approx(np.mean(chances.argmax(axis=1) == classes[500:]), abs=0.05)
    X[:500].assign(y=classes[:500]).to_csv(space.folder / "shop.csv", index=False)
    data = {"train": "shop.csv", "target": "y", "test_fraction": None}
    space.run(data=data, model=LEARNED | {"task": "classification"})
    np.testing.assert_allclose(load_model(space.out / "model.zarr").predict_proba(X[500:]), chances, atol=1e-2)


@pytest.mark.heavy
def test_fifty_thousand_levels_are_pooled(brief, space):
    frame = pd.DataFrame({"town": [f"t{own}" if own < 50_000 else "abc"[own % 3] for own in range(53_000)]})
    frame["y"] = (frame.town == "a") + 0.01 * np.random.default_rng(0).normal(size=len(frame))
    new = pd.DataFrame({"town": ["a", "t7", "never seen"]})
    with pytest.warns(DataWarning, match="Pooled the 50,000 rarest levels of 'town'"):
        model = AutoKernelRegressor("fast", solver="nystrom", n_components=300).fit(frame[["town"]], frame.y)
    np.testing.assert_allclose(model.predict(new), [1, 0, 0], atol=0.03)
    frame[-4500:].to_csv(space.folder / "towns.csv", index=False)
    data = {"train": "towns.csv", "target": "y", "categorical": ["town"], "test_fraction": None}
    assert "Pooled the 503 rarest" in space.run(data=data, model={"kernel": "linear", "gamma": None, "alpha": 1e-3})
    np.testing.assert_allclose(load_model(space.out / "model.zarr").predict(new), [1, 0, 0], atol=0.03)


def test_a_model_of_an_array_with_gaps_predicts_files_by_position(brief, space):
    rows = X[["size", "note"]][:200]
    (model := AutoKernelRegressor("fast").fit(rows.to_numpy(), Y[:200])).save(space.folder / "m.zarr")
    rows.to_csv(space.folder / "rows.csv", index=False)
    np.save(space.folder / "rows.npy", rows.to_numpy())
    for name in ("rows.csv", "rows.npy"):
        space.command("predict", space.folder / "m.zarr", space.folder / name, "-o", space.folder / "p.csv")
        np.testing.assert_allclose(pd.read_csv(space.folder / "p.csv").prediction, model.predict(rows.to_numpy()))


def test_a_transformed_target_is_scored_in_its_own_units(space):
    space.run(model={"target_transform": "log"})
    found, rows = space.predictions, X[["size", "idle"]][:100].to_numpy()
    np.testing.assert_allclose(found.upper / found.prediction, found.prediction / found.lower)
    assert space.metrics["test"]["rmse"] == pytest.approx(np.sqrt(np.mean((found.actual - found.prediction) ** 2)))
    assert space.metrics["test"]["coverage"] == pytest.approx(found.actual.between(found.lower, found.upper).mean())
    plain, logged = (KernelRidgeCV([0.1], gamma=1, target_transform=own) for own in (None, "log"))
    np.testing.assert_allclose(
        logged.fit(rows, Y[:100]).predict(rows), np.exp(plain.fit(rows, np.log(Y[:100])).predict(rows))
    )
    with pytest.raises(InputError, match="needs targets above 0"):
        logged.fit(rows, Y[:100] - 10)
