"""A map job with known noise and spatial blocks: its report, its description, and its draws."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from scipy.spatial.distance import pdist

from krr_dask import KernelRidge, KernelRidgeCV, load_model
from krr_dask._data.rows import Block
from krr_dask._jobs.report.variogram import DIRECTIONS, LAGS, semivariances
from krr_dask.kernels import RBF, Matern, Rotated
from tests.conftest import Workspace


def command(*arguments, status=0):
    return Workspace.command(None, *arguments, status=status)


def job(folder, data, **sections):
    keys = {"data": {"train": "survey.csv", "target": "z"} | data, "output": "out"} | sections
    (folder / "job.yaml").write_text(yaml.safe_dump(keys))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("survey"), np.random.default_rng(0)
    X = random.uniform(0, [3000, 1500], (1500, 2))
    known = np.where(random.random(1500) < 0.5, 0.01, 4.0)
    covariance = 9 * Rotated(Matern([400, 100], 0.5), 30)(X, X) + np.diag(known + 0.05)
    z = 100 + 0.01 * X[:, 0] + np.linalg.cholesky(covariance) @ random.normal(size=1500)
    pd.DataFrame({"x": X[:, 0], "<y>": X[:, 1], "error": known, "z": z}).to_csv(folder / "survey.csv", index_label="id")
    data = {"noise_variance": "error", "test_fraction": 0.3, "id": "id"}
    model = {"kernel": "matern", "nu": 0.5, "trend": "linear", "length_scale": "full"}
    command("run", job(folder, data, model=model))
    return folder


def test_the_field_is_described_in_the_datas_units(survey):
    field = json.loads((survey / "out/metrics.json").read_text())["field"]
    (term,) = field["terms"]
    # Rows within a few ranges tell only the ratio of the sill to the scale.
    np.testing.assert_allclose(field["partial_sill"] / np.array(term["length_scales"]), [9 / 400, 9 / 100], rtol=0.2)
    np.testing.assert_allclose(term["ranges"], np.log(20) * np.array(term["length_scales"]), rtol=1e-4)
    assert np.degrees(np.arctan2(*term["axes"][0][::-1])) % 180 == pytest.approx(30, abs=4)
    assert 4 < field["partial_sill"][0] < 18
    model = load_model(survey / "out/model.zarr")
    np.testing.assert_allclose(field["trend"], [model.intercept_, *model.trend_coef_])
    assert field["nugget"][0] == pytest.approx(model.alpha * model.signal_variance_)
    shown = command("inspect", survey / "out/model.zarr")
    assert all(word in shown for word in ("sill", "nugget", "° from x towards <y>", "fitted trend", "log likelihood"))
    page = (survey / "out/report.html").read_text()
    assert page.count("<figcaption>Variogram of z") == 4
    assert "<y>" not in page
    deviation = float(page.partition("Standardised errors")[2].partition("and deviation ")[2][:4])
    assert deviation == pytest.approx(1, abs=0.1)


def test_intervals_follow_each_rows_known_noise(survey):
    rows = pd.read_csv(survey / "survey.csv")
    tested = pd.read_parquet(survey / "out/predictions.parquet").astype({"id": int}).merge(rows, on="id")
    covered = tested["actual"].between(tested["lower"], tested["upper"])
    np.testing.assert_allclose(covered.groupby(tested["error"]).mean(), 0.9, atol=0.05)
    tested[rows.columns].to_csv(survey / "new.csv", index=False)
    command("predict", survey / "out/model.zarr", survey / "new.csv", "--noise", "-o", survey / "new.parquet")
    found = pd.read_parquet(survey / "new.parquet")
    assert list(found) == ["prediction", "std", "lower", "upper"]
    model = load_model(survey / "out/model.zarr")
    np.testing.assert_allclose(found["std"], model.predict_std(tested, noise_variance=tested["error"]))
    np.testing.assert_allclose(found["upper"] - found["lower"], tested["upper"] - tested["lower"], rtol=0.06)
    assert f"coverage {tested['actual'].between(found['lower'], found['upper']).mean():.4g}" in command(
        "evaluate", survey / "out/model.zarr", survey / "new.csv"
    )


def test_draws_go_to_netcdf_along_a_sample_dimension(survey):
    grid = xr.Dataset(coords={"<y>": np.linspace(0, 1500, 6), "x": np.linspace(0, 3000, 9)}).rename({"<y>": "north"})
    rows = pd.read_csv(survey / "survey.csv").rename(columns={"<y>": "north"})[:400]
    model = KernelRidge(0.1, kernel="matern", length_scale=200, solver="cg", fit_intercept=True)
    model.fit(rows[["x", "north"]], rows["z"]).save(survey / "cg.zarr")
    grid.assign(z=(("north", "x"), np.full((6, 9), np.nan))).to_netcdf(survey / "grid.nc")
    command(
        "predict",
        survey / "cg.zarr",
        survey / "grid.nc",
        "--samples",
        5,
        "--seed",
        3,
        "--std",
        "-o",
        survey / "maps.nc",
    )
    with xr.open_dataset(survey / "maps.nc") as maps:
        assert maps["samples"].dims == ("sample", "north", "x")
        assert set(maps.data_vars) == {"prediction", "std", "samples"}
        cells = maps["prediction"].to_dataframe().reset_index()[["x", "north"]]
        np.testing.assert_allclose(maps["samples"].values.reshape(5, -1).T, model.sample_y(cells, 5, 3), atol=1e-4)
    command("predict", survey / "out/model.zarr", survey / "survey.csv", "--samples", 2, "-o", survey / "draws.csv")
    assert list(pd.read_csv(survey / "draws.csv"))[-2:] == ["sample_0", "sample_1"]


def test_whole_blocks_are_held_out(survey, tmp_path):
    data = {"train": str(survey / "survey.csv"), "id": "id", "exclude": "error", "test_fraction": 0.3}
    file = job(tmp_path, data | {"split": {"blocks": {"x": 500, "<y>": 300}}}, model={"kernel": "matern"})
    command("run", file)
    rows = pd.read_csv(survey / "survey.csv")
    is_tested = rows["id"].isin(pd.read_parquet(tmp_path / "out/predictions.parquet")["id"].astype(int))
    assert set(is_tested.groupby([rows["x"] // 500, rows["<y>"] // 300]).mean()) == {0, 1}
    assert is_tested.mean() == pytest.approx(0.3, abs=0.03)
    assert "a side in each column" in command("run", file, "--set", "data.split={blocks: [x]}", status=2)
    assert "no column of the blocks" in command("run", file, "--set", "data.split={blocks: {q: 1}}", status=2).lower()


def test_a_job_refuses_known_noise_that_it_cannot_use(survey, tmp_path):
    data = {"train": str(survey / "survey.csv"), "id": "id", "noise_variance": "error"}
    assert "a given kernel" in command("run", job(tmp_path, data, model={"kernel": "learned"}), status=2)
    rows = pd.read_csv(survey / "survey.csv")
    rows.assign(error=rows["error"] - 1).to_csv(tmp_path / "survey.csv")
    assert "negative variance in column 'error'" in command(
        "run", job(tmp_path, data | {"train": "survey.csv"}), status=2
    )


def test_the_variogram_is_matherons():
    random = np.random.default_rng(1)
    X = random.uniform(0, 10, (300, 2))
    y = np.sin(X[:, 0]) + 3 * X[:, 1] + 0.3 * random.normal(size=300)
    model = KernelRidgeCV(kernel=2 * RBF([1.5, 4]), trend=[1], cv="likelihood").fit(X, y)
    lags, empirical, fitted = semivariances(
        model._model, Block(0, X, y[:, None], np.ones(300)), [0, 1], 5.0, np.arange(300)
    )
    first, second = np.triu_indices(300, 1)
    angles = np.degrees(np.arctan2(*(X[first] - X[second]).T[::-1]))
    pairs = pd.DataFrame(
        {
            "direction": (angles + 22.5) % 180 // 45,
            "bin": pdist(X) // (5 / LAGS),
            "lag": pdist(X),
            "empirical": pdist((y - model.trend_coef_ * X[:, 1])[:, None], "sqeuclidean") / 2,
            "fitted": model.signal_variance_ * (2 + model.alpha_ - 2 * np.exp(-pdist(X / [1.5, 4], "sqeuclidean") / 2)),
        }
    )
    expected = pairs[pairs["lag"] < 5].groupby(["direction", "bin"]).mean()
    for name, found in (("lag", lags), ("empirical", empirical), ("fitted", fitted)):
        np.testing.assert_allclose(found, expected[name].to_numpy().reshape(DIRECTIONS, LAGS))


def test_init_takes_a_time_beside_the_places(tmp_path):
    random = np.random.default_rng(2)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 90, 300), "D")
    rows = pd.DataFrame({"when": days, "lat": random.uniform(40, 50, 300), "lon": random.uniform(0, 9, 300)})
    rows.assign(z=np.sin(rows["lon"] / 2) + np.sin((days - days.min()).days / 20)).to_csv(
        tmp_path / "floats.csv", index=False
    )
    command("init", tmp_path / "floats.csv", "--target", "z", "-o", tmp_path / "job.yaml")
    command("run", tmp_path / "job.yaml")
    metrics = json.loads((tmp_path / "runs/floats/metrics.json").read_text())
    assert metrics["test"]["r2"] > 0.95
    assert " in when" in command("inspect", tmp_path / "runs/floats/model.zarr")
