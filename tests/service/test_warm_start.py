"""A fit that starts from an earlier kernel keeps what that knew, in few steps."""

import numpy as np
import pandas as pd
import pytest

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, load_model
from krr_dask._data.rows import Block
from krr_dask._tuning.learned.adam import Adam
from krr_dask._tuning.learned.descent import Descent
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.effort import EFFORTS
from krr_dask._tuning.learned.pool import Pool
from krr_dask.errors import TuningWarning

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.DataWarning")


def night(rows, seed, towns="abcdefgh"):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.random((rows, 5)), columns=list("uvwxz")).assign(town=random.choice(list(towns), rows))
    return frame, np.sin(14 * frame.u) * frame.v + (frame.town == "b") + 0.05 * random.normal(size=rows)


def error(model, towns="abcdefgh"):
    X, y = night(1500, 9, towns)
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.fixture
def steps(monkeypatch):
    taken = []
    advanced = Adam.advanced
    monkeypatch.setattr(Adam, "advanced", lambda *arguments: taken.append(1) or advanced(*arguments))
    return taken


@pytest.mark.heavy
@pytest.mark.parametrize("rows, settings", [(400, {}), (3100, {}), (3100, {"solver": "local", "cell_size": 400})])
def test_it_matches_a_fresh_fit_though_levels_come_and_go(rows, settings, steps, tmp_path):
    X, y = night(rows, 0)
    AutoKernelRegressor("fast", **settings).fit(X, y).save(tmp_path / "model")
    pairs = zip((X[X.town != "a"], y[X.town != "a"]), night(rows // 8, 1, "bcdefghij"), strict=True)
    tonight = [pd.concat(pair, ignore_index=True) for pair in pairs]
    steps.clear()
    fresh = AutoKernelRegressor("fast", **settings).fit(*tonight)
    usual = len(steps)
    warm = load_model(tmp_path / "model").set_params(warm_start=True).fit(tonight[0].iloc[:, ::-1], tonight[1])
    assert 0 < len(steps) - usual <= usual / 2
    assert error(warm, "bcdefghij") < 1.05 * error(fresh, "bcdefghij")
    warm.save(tmp_path / "model")
    assert load_model(tmp_path / "model").warm_start


def test_on_the_same_rows_the_start_is_the_earlier_kernel():
    X, y = night(3100, 0)
    X = X.drop(columns="town").to_numpy()
    pool = Pool(Block(0, X, y.to_numpy()[:, None], np.ones(len(X))), len(X))
    descent = Descent(pool, EFFORTS["standard"], 0)
    point = descent.start + 0.3 * np.random.default_rng(0).normal(size=len(descent.start))
    earlier = descent.sum.learned(point, 0.1, 0.0)
    start = WarmStart([earlier.kernel], [earlier.noise], 1.0, sources=range(5))
    resumed = descent.start_from(start.kernel(0, 1.0))
    np.testing.assert_allclose(resumed.kernel(X[:50], X[:50]), earlier.kernel(X[:50], X[:50]), atol=1e-12)
    assert resumed.noise == pytest.approx(earlier.noise)


def test_a_new_numeric_column_is_learned_afresh():
    X, y = night(150, 0)
    model = AutoKernelClassifier("fast", warm_start=True).fit(X.drop(columns="v"), y > 0)
    with pytest.warns(TuningWarning, match="learned afresh.*new numeric column"):
        model.fit(X, y > 0)
    np.testing.assert_allclose(model.predict_proba(X), AutoKernelClassifier("fast").fit(X, y > 0).predict_proba(X))


def test_a_job_starts_from_the_last_night_before_it(space, steps):
    model = {"kernel": {"from": "runs/*/m"}, "effort": "fast", "alpha": None, "gamma": None}
    assert "No earlier model matches" in space.run("--set", "date=2024-03-02", model=model, output="runs/{date}/m")
    usual = len(steps)
    for day, earlier in [("2024-03-04", "2024-03-02"), ("2024-03-03", "2024-03-02"), ("2024-03-05", "2024-03-04")]:
        assert f"runs/{earlier}/m/model.zarr" in space.command("run", space.folder / "job.yaml", "--set", f"date={day}")
    assert len(steps) - usual <= 3 * usual / 2
    assert "from: " in (space.folder / "runs/2024-03-05/m/job.yaml").read_text()
    assert "Already finished" in space.command("run", space.folder / "job.yaml", "--set", "date=2024-03-02")
    assert "Solver" in space.command("plan", space.folder / "job.yaml")


def test_a_start_that_cannot_be_one_is_refused(space):
    space.run(output="given")
    for kernel, message in [
        ({"from": "given"}, "no learned kernel"),
        ({"from": "nowhere"}, "There is no model at"),
        ({"from": "given", "name": "rbf"}, "no other key"),
    ]:
        assert message in space.run(model={"kernel": kernel, "alpha": None, "gamma": None}, status=2)
