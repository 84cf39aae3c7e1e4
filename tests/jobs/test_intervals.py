"""A job's intervals: their width follows the deviation, and repeats and groups do not narrow them."""

import json

import numpy as np
import pandas as pd
import pytest

from krr_dask import load_model
from krr_dask._data.location import Location
from krr_dask._jobs.predict import deviations
from krr_dask._jobs.report.intervals import calibration_warning, conformal_margins
from krr_dask._jobs.report.metrics import Scored
from krr_dask._storage.manifest import read_manifest
from krr_dask.errors import InputError

MAP = {"kernel": "matern", "nu": 0.5, "length_scale": 3.0, "gamma": None, "alpha": 0.01, "standardize": False}


@pytest.fixture
def stations(space):
    """A draw from the map's own process: stations around a gap, and places within it, in gap.csv."""
    random = np.random.default_rng(0)
    places = random.uniform(-10, 10, (700, 2))
    covariance = np.exp(-np.linalg.norm(places[:, None] - places, axis=2) / 3) + 0.01 * np.eye(700)
    frame = pd.DataFrame(places, columns=["x", "y"]).assign(z=np.linalg.cholesky(covariance) @ random.normal(size=700))
    in_gap = np.abs(places[:, 0]) < 3
    frame[~in_gap].to_csv(space.folder / "stations.csv", index=False)
    frame[in_gap].to_csv(space.folder / "gap.csv", index=False)
    return frame[~in_gap].reset_index(drop=True)


def run_map(space, **model):
    return space.run(data={"train": "stations.csv", "target": "z", "test_fraction": 0.3}, model=MAP | model)


def predict_gap(space, *flags):
    output = space.folder / "p.parquet"
    printed = space.command("predict", space.out / "model.zarr", space.folder / "gap.csv", "-o", output, *flags)
    return pd.read_parquet(output), printed


def half_widths(frame):
    return (frame["upper"] - frame["lower"]).to_numpy() / 2


@pytest.mark.parametrize("model", [{"trend": "linear"}, {"solver": "nystrom", "n_components": 300}], ids=str)
def test_the_width_is_the_conformal_multiple_of_the_deviation(space, stations, model):
    run_map(space, **model)
    tested, loaded = space.predictions, load_model(space.out / "model.zarr")
    deviation = loaded.predict_std(stations.iloc[tested["row"]], noise=True)
    scores = np.sort(np.abs(tested["actual"] - tested["prediction"]) / deviation)
    margin = scores[int(np.ceil(0.9 * (len(scores) + 1))) - 1]
    np.testing.assert_allclose(half_widths(tested), margin * deviation, rtol=0.15)  # each fold has its own margin
    gap = pd.read_csv(space.folder / "gap.csv")
    for flags in ((), ("--std",), ("--noise",)):
        found = predict_gap(space, *flags)[0]
        np.testing.assert_allclose(half_widths(found), margin * loaded.predict_std(gap, noise=True))
    np.testing.assert_allclose(half_widths(found), margin * found["std"])
    assert gap["z"].between(found["lower"], found["upper"]).mean() > 0.85


def test_a_large_map_takes_its_deviations_from_neighbours(space, stations, monkeypatch):
    monkeypatch.setattr(deviations, "_EXACT_BYTES", 0)
    run_map(space)
    scaled, found = space.metrics["scaled_interval"], predict_gap(space, "--noise")[0]
    assert scaled["deviations"] == "neighbors"
    np.testing.assert_allclose(half_widths(found), scaled["margin"][0] * found["std"], rtol=0.15)


def test_without_cheap_deviations_there_is_one_width_and_no_new_key(space, monkeypatch):
    monkeypatch.setattr(deviations, "_EXACT_BYTES", 0)
    space.run()
    assert "scaled_interval" not in (space.out / "model.zarr/zarr.json").read_text()
    space.command("predict", space.out / "model.zarr", space.folder / "houses.csv", "-o", space.folder / "p.csv")
    found = pd.read_csv(space.folder / "p.csv")
    np.testing.assert_allclose(half_widths(found), space.metrics["interval"]["margin"][0])


def test_a_tight_memory_limit_gives_one_width_and_says_so(space, stations):
    run_map(space)
    found, printed = predict_gap(space, "--memory-limit", "521MB")
    errors = np.sort(np.abs(space.predictions["actual"] - space.predictions["prediction"]))
    np.testing.assert_allclose(half_widths(found), errors[int(np.ceil(0.9 * (len(errors) + 1))) - 1])
    assert "intervals have one width" in printed


def test_a_scaled_interval_survives_saving_and_an_unknown_kind_is_refused(space, stations):
    run_map(space)
    load_model(space.out / "model.zarr").save(space.folder / "copy.zarr")
    location = Location.of(space.folder / "copy.zarr")
    manifest = read_manifest(location)
    assert manifest.interface.scaled_interval.to_json() == space.metrics["scaled_interval"]
    assert manifest.format >= 2  # a reader of format 1 would pass over the key
    group = json.loads((location / "zarr.json").read())
    del group["attributes"]["krr_dask"]["checksum"]
    group["attributes"]["krr_dask"]["interface"]["scaled_interval"]["deviations"] = "novel"
    (location / "zarr.json").write(json.dumps(group).encode())
    with pytest.raises(InputError, match="Upgrade"):
        load_model(space.folder / "copy.zarr")


def test_rows_that_the_model_has_seen_do_not_narrow_the_stored_interval(space):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1200, 4)), columns=["a", "b", "c", "y"])
    frame[:100].to_csv(space.folder / "train.csv", index=False)
    pd.concat([frame[:100]] * 20 + [frame[100:200]]).to_csv(space.folder / "test.csv", index=False)
    frame[200:].to_csv(space.folder / "gap.csv", index=False)
    data = {"train": "train.csv", "test": "test.csv", "test_fraction": None, "target": "y"}
    space.run(data=data, model={"gamma": 5, "alpha": 1e-3})
    found = predict_gap(space)[0]
    assert 0.85 < frame["y"][200:].reset_index(drop=True).between(found["lower"], found["upper"]).mean() < 0.95


def test_a_groups_rows_share_one_margin_from_other_groups(space, monkeypatch):
    monkeypatch.setattr(deviations, "_EXACT_OPERATIONS", 0)
    random = np.random.default_rng(0)
    group = np.arange(300) % 50
    frame = pd.DataFrame(random.normal(size=(300, 4)), columns=list("abcd"))
    frame.assign(group=group, y=random.normal(size=50)[group]).to_csv(space.folder / "groups.csv", index=False)
    data = {"train": "groups.csv", "target": "y", "split": {"group": "group"}, "id": "group", "test_fraction": 0.5}
    space.run(data=data)
    widths = pd.Series(half_widths(space.predictions)).round(9).groupby(space.predictions["group"])
    assert widths.nunique().max() == 1 < widths.first().nunique()


def rows_of(cluster, repeated=False):
    count = len(cluster)
    columns = np.zeros((count, 1))
    return Scored(columns, columns, np.ones(count), repeated=np.broadcast_to(repeated, count), cluster=cluster)


@pytest.mark.parametrize("shared", [0.0, 0.5, 1.0])
def test_margins_from_a_few_groups_cover_new_groups_and_report_it_truly(shared):
    """``shared`` is the part of the errors' variance that a group's rows have in common."""
    random, group, fresh, reported = np.random.default_rng(0), np.arange(144) % 12, [], []
    reference = np.abs(random.normal(size=20_000))
    for _ in range(300):
        errors = np.sqrt(shared) * random.normal(size=12)[group] + np.sqrt(1 - shared) * random.normal(size=144)
        rows = rows_of(random.integers(1 << 50, size=12).astype(np.uint64)[group])
        margins = conformal_margins(np.abs(errors)[:, None], rows, 0.9)
        fresh.append(np.mean(reference <= margins.whole))
        reported.append(np.mean(np.abs(errors)[:, None] <= margins.half_widths(rows)))
    assert 0.885 < np.mean(fresh) < 0.93
    assert np.mean(reported) == pytest.approx(np.mean(fresh), abs=0.02)


@pytest.mark.parametrize(
    ("clusters", "repeated", "warning"),
    [(9, False, None), (8, False, "just 8 new cases"), (50, True, "far too narrow")],
)
def test_test_rows_that_cannot_vouch_for_new_ones_get_a_warning(clusters, repeated, warning):
    found = calibration_warning(rows_of(np.arange(100, dtype=np.uint64) % clusters, repeated), 0.9)
    assert found is None if warning is None else warning in found
