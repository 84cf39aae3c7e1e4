"""evaluate gives the scores that other tools give, and a status that can gate a release."""

import json

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from scipy import stats
from sklearn import metrics
from typer.testing import CliRunner

from krr_dask import AutoKernelRegressor, KernelRidge, load_model
from krr_dask._cli import app
from krr_dask._jobs.evaluation import run
from krr_dask._jobs.predict import reading, spool
from krr_dask._tables import dividing
from tests.conftest import Workspace, houses

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.DataWarning")


def labelled(rows, seed):
    return houses(rows, seed).assign(w=1 + np.arange(rows) % 3, street=[f"s{row // 10}" for row in range(rows)])


NEW = labelled(900, 1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder with new rows, and with a good and a poor model of weighted and grouped rows."""
    space = Workspace(tmp_path_factory.mktemp("served"))
    labelled(400, 0).to_csv(space.folder / "houses.csv", index=False)
    NEW.to_csv(space.folder / "new.csv", index=False)
    for name, alpha in (("good", 0.01), ("poor", 3)):
        space.run(data={"weight": "w", "split": {"group": "street"}}, model={"alpha": alpha}, output=name)
    return space


@pytest.fixture
def evaluated(served, monkeypatch):
    monkeypatch.chdir(served.folder)

    def command(*flags, model="good/model.zarr", data="new.csv", status=0):
        result = CliRunner().invoke(app, list(map(str, ["evaluate", model, data, "--json", *flags])))
        assert result.exit_code == status, result.output
        return result.output if status in (1, 2) else json.loads(result.stdout)

    return command


def test_scores_and_coverage(served, evaluated):
    served.command("predict", "good/model.zarr", "new.csv", "-o", "p.parquet")
    predicted = pd.read_parquet("p.parquet")
    pairs = NEW.price, predicted.prediction
    expected = {
        "rmse": metrics.root_mean_squared_error(*pairs, sample_weight=NEW.w),
        "mae": metrics.mean_absolute_error(*pairs, sample_weight=NEW.w),
        "r2": metrics.r2_score(*pairs, sample_weight=NEW.w),
        "coverage": np.average(NEW.price.between(predicted.lower, predicted.upper), weights=NEW.w),
    }
    found = evaluated()
    assert found["test"] == pytest.approx(expected) and (found["n_test"], found["level"]) == (900, 0.9)
    assert evaluated("--weight", "")["test"]["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pairs))


def test_requirements_decide_the_status(evaluated):
    rmse = evaluated()["test"]["rmse"]
    assert evaluated("--require", f"rmse < {rmse + 1}", "--require", "coverage>=.5")["passed"]
    failed = evaluated("--require", f"rmse < {rmse - 1}", "--require", "n_test >= 900", status=4)
    assert [each["met"] for each in failed["requirements"]] == [False, True] and not failed["passed"]


def test_the_paired_difference_counts_each_group_once(evaluated):
    errors = [(load_model(f"{name}/model.zarr").predict(NEW) - NEW.price) ** 2 for name in ("good", "poor")]
    roots = [np.sqrt(np.average(squares, weights=NEW.w)) for squares in errors]
    parts = sum(sign * (e - root**2) / (2 * root) for sign, e, root in zip((1, -1), errors, roots, strict=True))
    for flags, units in [((), NEW.street), (("--group", ""), NEW.index)]:
        sums = (parts * NEW.w).groupby(units).sum() * units.nunique() / NEW.w.sum()
        expected = stats.ttest_1samp(sums + roots[0] - roots[1], 0).confidence_interval()
        against = evaluated("--against", "poor/model.zarr", *flags)["against"]
        assert (against["lower"], against["upper"]) == pytest.approx(tuple(expected), rel=1e-6)
        assert against["verdict"] == "better" and against["test"]["rmse"] == pytest.approx(roots[1])
    assert evaluated("--against", "good/model.zarr", model="poor/model.zarr", status=4)["against"]["verdict"] == "worse"
    assert evaluated("--against", "good/model.zarr")["against"]["verdict"] == "tie"


def test_drift_names_just_the_columns_that_moved(evaluated, tmp_path):
    assert not any(found["drifted"] for found in evaluated()["drift"].values())
    moved = NEW.assign(area=NEW.area + 60, district=NEW.district.replace("north", "<b>west"))
    moved.rename(columns={"price": "sum"}).to_parquet(tmp_path / "<i>.parquet")
    flags = "--target", "sum", "--require", "drift < 0.2", "-o", tmp_path / "r.html"
    found = evaluated(*flags, data=tmp_path / "<i>.parquet", status=4)
    assert {name for name, drift in found["drift"].items() if drift["drifted"]} == {"area", "district"}
    assert found["drift"]["area"]["distance"] == pytest.approx(stats.ks_2samp(moved.area, NEW.area).statistic, abs=0.07)
    assert any("intervals hold only" in note for note in found["notes"])
    page = (tmp_path / "r.html").read_text()
    assert "Not met: drift &lt; 0.2" in page and "<b>west" not in page and "<i>.parquet" not in page
    assert sorted(path.name for path in tmp_path.iterdir()) == ["<i>.parquet", "r.html"]


def test_a_window_and_rows_without_a_target(evaluated, tmp_path):
    NEW.assign(price=NEW.price.where(NEW.index % 5 > 0)).to_csv(tmp_path / "t.csv", index=False)
    wanted = NEW[NEW.district.isin(["north", "old town"]) & (NEW.rooms > 1)]
    wanted = wanted[wanted.sold > wanted.sold.max() - pd.Timedelta(days=400)]
    kept = wanted[wanted.index % 5 > 0]
    flags = "--filter", "district in [north, old town]", "--filter", "rooms>1", "--last", "sold=400d"
    found = evaluated(*flags, data=tmp_path / "t.csv")
    assert (found["n_test"], found["dropped_rows"]) == (len(kept), len(wanted) - len(kept))
    assert found["test"]["r2"] == pytest.approx(load_model("good/model.zarr").score(kept, kept.price, kept.w))


@pytest.mark.parametrize(
    "labels", [("cheap", "dear", "odd"), (3, 10, 11), (2**60, 2**60 + 1, 2**60 + 2), (False, True, None)], ids=str
)
def test_classes(labels, space, evaluated):
    def classed(frame):
        return frame.assign(price=[labels[int(price > 2500)] for price in frame.price])

    classed(houses()).to_csv(space.folder / "houses.csv", index=False)
    space.run(model={"task": "classification"})
    new = classed(houses(200, 1))
    model = load_model(space.out / "model.zarr")
    new.to_parquet(space.folder / "new.parquet")
    test = evaluated(model=space.out / "model.zarr", data=space.folder / "new.parquet")["test"]
    assert test["log_loss"] == pytest.approx(metrics.log_loss(new.price, model.predict_proba(new)))
    assert test["auc"] == pytest.approx(metrics.roc_auc_score(new.price, model.predict_proba(new)[:, 1]))
    pd.concat([new, new[:50].assign(price=labels[2])]).to_csv(space.folder / "new.csv", index=False)
    found = evaluated(model=space.out / "model.zarr", data=space.folder / "new.csv")
    assert found["test"]["accuracy"] == pytest.approx(model.score(new, new.price) * (1 if labels[2] is None else 0.8))


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
def test_models_that_were_fitted_in_python(evaluated, tmp_path):
    train = houses(150)
    model = AutoKernelRegressor("fast").fit(train.drop(columns="price"), train.price)
    model.save(tmp_path / "auto")
    covered = NEW.price.between(*model.predict_interval(NEW)).mean()
    assert evaluated(model=tmp_path / "auto")["test"]["coverage"] == pytest.approx(covered)
    two = KernelRidge().fit(train[["area"]], train[["price", "rooms"]])
    two.save(tmp_path / "two")
    test = evaluated(model=tmp_path / "two")["test"]
    assert test["r2"] == pytest.approx(two.score(NEW[["area"]], NEW[["price", "rooms"]])) and "per_target" in test
    KernelRidge().fit(train[["area"]], train[["rooms", "price"]]).save(tmp_path / "swapped")
    assert evaluated("--against", tmp_path / "swapped", model=tmp_path / "two")["against"]["verdict"] == "tie"
    KernelRidge().fit(train[["area"]], train.price.to_numpy()).save(tmp_path / "bare")
    assert "--target" in evaluated(model=tmp_path / "bare", status=2)
    assert "but the other one" in evaluated("--against", tmp_path / "two", status=2)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--require", "rsme < 3"], "Did you mean 'rmse'"),
        (["--require", "rmse is small"], "one of < <= > >="),
        (["--group", "town"], "no group column 'town'"),
        (["--filter", "rooms"], "takes a condition"),
        (["--filter", "district != north and rooms > 2"], "Repeat the flag"),
        (["--filter", "rooms > 99"], "No row of"),
        (["-o", "report.json"], "must end in .html"),
    ],
)
def test_faults_are_named(flags, message, evaluated):
    assert message in evaluated(*flags, status=2)


def test_it_resumes_beside_its_report(evaluated, monkeypatch, tmp_path):
    expected = evaluated("--against", "poor/model.zarr")
    flags = "--against", "poor/model.zarr", "-o", tmp_path / "r.html"
    with monkeypatch.context() as patch:
        patch.setattr(run, "paired", None)
        evaluated(*flags, status=1)
    monkeypatch.setattr(reading.Reader, "_piece", None)
    assert evaluated(*flags) == expected


@pytest.mark.slow
def test_in_sections_on_a_cluster(evaluated, monkeypatch):
    flags = "--against", "poor/model.zarr", "--filter", "rooms != 2"
    expected = evaluated(*flags)
    monkeypatch.setattr(dividing, "_TEXT_BYTES", 9000)
    monkeypatch.setattr(spool, "_FILE_ROWS", 200)
    monkeypatch.setattr(reading.Reader, "_piece", None)  # on the driver
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster:
        found = evaluated(*flags, "--address", cluster.scheduler_address)
    assert found["test"] == pytest.approx(expected["test"]) and found["drift"] == expected["drift"]
    assert found["against"]["lower"] == pytest.approx(expected["against"]["lower"])
