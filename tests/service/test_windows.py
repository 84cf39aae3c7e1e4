"""A job with a window trains on just the rows that pandas would select, and reads no more than it must."""

import datetime

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

from krr_dask import load_model
from krr_dask._ingest import read_in_place
from krr_dask._jobs.config.job import load_jobs
from krr_dask._tables import dividing

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "dt": np.repeat(pd.date_range("2024-01-01", periods=40), 20),
        "country": RANDOM.choice(["de", "fr", "no"], 800),
        "x": RANDOM.random(800),
        "n": np.arange(800) // 100,
    }
).assign(y=lambda frame: frame.x * 3 + RANDOM.normal(size=800))
IN_WINDOW = (FRAME.dt > "2024-01-24") & (FRAME.dt < "2024-02-01") & FRAME.country.isin(["de", "no"])
WINDOW = 'filter: [[dt, "<", 2024-02-01], [country, in, [de, no]]], last: {dt: 7d}'


def trained_on(space, path, keys, status=0, features="[x]"):
    """Return the values of x that the job's model holds, or the command's output if it is to fail."""
    file = space.folder / "job.yaml"
    data = f"{{train: {path}, target: y, features: {features}, {keys}}}"
    file.write_text(f"data: {data}\nmodel: {{alpha: 1, gamma: 1, solver: dense}}\noutput: out\n")
    output = space.command("run", file, "--force", status=status)
    return output if status else np.sort(load_model(space.out / "model.zarr").X_fit_[:, 0])


def assert_rows(found, is_wanted):
    np.testing.assert_allclose(found, np.sort(FRAME.x[is_wanted]), rtol=1e-12)


def write_zarr(frame, path):
    group = zarr.open_group(path, mode="w")
    for name, values in frame.assign(dt=frame.dt.dt.strftime("%Y-%m-%d")).items():
        group[name] = values.to_numpy() if values.dtype.kind in "if" else values.to_numpy(np.dtypes.StringDType())


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "german.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "t.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=70),
    "zoned.parquet": lambda frame, path: frame.assign(dt=frame.dt.dt.tz_localize("UTC")).to_parquet(
        path, row_group_size=9
    ),
    "text.parquet": lambda frame, path: frame.astype({"dt": str, "country": "category"}).to_parquet(
        path, row_group_size=20
    ),
    "t.feather": lambda frame, path: frame.assign(dt=frame.dt.dt.date).to_feather(path),
    "t.npy": lambda frame, path: np.save(path, frame.to_records(index=False, column_dtypes={"country": "U2"})),
    "t.zarr": write_zarr,
    "folders": lambda frame, path: frame.astype({"dt": str}).to_parquet(path, partition_cols=["dt", "country"]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format(name, space):
    WRITERS[name](FRAME, space.folder / name)
    assert_rows(trained_on(space, name, WINDOW), IN_WINDOW)


def test_a_value_is_read_as_the_column_is(space):
    FRAME.assign(n=FRAME.n.astype(np.float32) / 10).to_parquet(space.folder / "t.parquet", row_group_size=100)
    assert_rows(trained_on(space, "t.parquet", "filter: [[n, '>', 0.2], [n, '<=', 0.4]]"), FRAME.n.isin([3, 4]))
    FRAME.to_csv(space.folder / "t.csv", index=False)
    assert_rows(trained_on(space, "t.csv", "filter: [[dt, '>=', 2024-02]]"), FRAME.dt >= "2024-02-01")
    assert "decimal point" in trained_on(space, "t.csv", "filter: [[x, '>', '0,5']]", status=2)


def test_a_grid(space):
    grid = FRAME.assign(place=np.arange(800) % 20).set_index(["dt", "place"])[["x", "y"]]
    xr.Dataset.from_dataframe(grid).to_netcdf(space.folder / "t.nc")
    assert_rows(trained_on(space, "t.nc", "last: {dt: 2d}"), FRAME.dt > "2024-02-07")


@pytest.mark.parametrize(
    "keys, query",
    [
        ('filter: [x, "<=", 0.25]', "x <= 0.25"),
        ('filter: [[n, "!=", 3], [n, not in, [0, 7]], [country, ">", de]]', "n not in (0, 3, 7) and country > 'de'"),
        ("filter: [[n, in, [2, 5]], [dt, '=', '2024-01-12']]", "'2024-01-11' < dt < '2024-01-13'"),
        ("filter: [[dt, '>=', 2024-02-08T01:00:00+01:00]]", "dt >= '2024-02-08'"),
        ("last: {n: 2}, filter: [[n, '<', 5]]", "2 < n < 5"),
    ],
)
def test_each_operator(keys, query, space):
    WRITERS["t.parquet"](FRAME, space.folder / "t.parquet")
    assert_rows(trained_on(space, "t.parquet", keys), FRAME.eval(query))
    (space.folder / "again.yaml").write_text((space.out / "job.yaml").read_text())
    assert "Already finished" in space.command("run", space.folder / "again.yaml")


@pytest.mark.parametrize("keeps_column", [False, True])
def test_other_partitions_are_not_opened(keeps_column, space):
    for day, rows in FRAME.groupby("dt"):
        file = space.folder / f"days/dt={day.date()}/part.parquet"
        file.parent.mkdir(parents=True)
        if day > pd.Timestamp("2024-02-02"):
            (rows if keeps_column else rows.drop(columns="dt")).to_parquet(file, index=False)
        else:
            file.write_bytes(b"no Parquet")
    assert_rows(trained_on(space, "days", "last: {dt: 7d}"), FRAME.dt > "2024-02-02")
    (space.folder / "days/dt=2024-01-01/part.parquet").write_bytes(b"something else")
    assert "Already finished" in space.command("run", space.folder / "job.yaml")


def test_a_days_folder_may_hold_times(space):
    times = FRAME.assign(dt=FRAME.dt + pd.to_timedelta(np.arange(800) % 20, "h"))
    for day, rows in times.groupby(FRAME.dt):
        (space.folder / f"days/dt={day.date()}").mkdir(parents=True)
        rows.to_parquet(space.folder / f"days/dt={day.date()}/part.parquet", index=False)
    assert_rows(trained_on(space, "days", "last: {dt: 30h}"), times.dt > times.dt.max() - pd.Timedelta("30h"))
    assert_rows(trained_on(space, "days", "filter: [[dt, '>', 2024-02-09 10:00:00]]"), times.dt > "2024-02-09 10:00")
    times[780:781].to_parquet(space.folder / "days/dt=2024-02-09/part.parquet", index=False)  # it has only begun
    wanted = (times.dt > "2024-02-07 10:00") & (times.index <= 780)
    assert_rows(trained_on(space, "days", "filter: [[dt, '>', 2024-02-07 10:00:00]]"), wanted)


def test_other_row_groups_are_not_read(space):
    path = space.folder / "t.parquet"
    FRAME.to_parquet(path, row_group_size=100)
    content = bytearray(path.read_bytes())
    first_wanted = pq.read_metadata(path).row_group(6).column(0).dictionary_page_offset
    for filler in b"\xff\x00":
        content[4:first_wanted] = bytes([filler]) * (first_wanted - 4)
        path.write_bytes(content)
        if filler:
            assert_rows(trained_on(space, "t.parquet", "last: {dt: 7d}"), FRAME.dt > "2024-02-02")
    assert "Already finished" in space.command("run", space.folder / "job.yaml")
    assert "about 140 training rows" in space.command("plan", space.folder / "job.yaml")


@pytest.mark.parametrize("name, in_place", [("t.csv", False), ("t.parquet", False), ("t.parquet", True)])
def test_in_sections(name, in_place, space, monkeypatch):
    WRITERS[name](FRAME, space.folder / name)
    monkeypatch.setattr(dividing, "_TEXT_BYTES", 5000)
    monkeypatch.setattr(dividing, "_TYPED_BYTES", 2000)
    monkeypatch.setattr(read_in_place, "_LARGE_COPY_BYTES", 0 if in_place else 1e9)
    assert_rows(trained_on(space, name, WINDOW), IN_WINDOW)


def test_rows_outside_do_no_harm_and_faults_inside_keep_their_line(space):
    untidy = FRAME.astype({"x": object})
    untidy.loc[FRAME.country == "fr", "x"] = "broken"
    untidy.to_csv(space.folder / "t.csv", index=False)
    assert_rows(trained_on(space, "t.csv", WINDOW), IN_WINDOW)
    row = FRAME.index[IN_WINDOW][-1]
    untidy.loc[row, "x"] = "broken"
    untidy.to_csv(space.folder / "t.csv", index=False)
    assert f"line {row + 2} has 'broken'" in trained_on(space, "t.csv", WINDOW, status=2)


def test_targets_in_a_file_of_their_own_keep_their_rows(space):
    FRAME.drop(columns="y").to_parquet(space.folder / "t.parquet", row_group_size=70)
    np.save(space.folder / "y.npy", 2 * FRAME.x.to_numpy())
    data = {"train": "t.parquet", "target": {"path": "y.npy"}, "features": ["x"], "last": {"dt": "5d"}}
    space.run(data=data, model={"kernel": "linear", "gamma": None, "alpha": 1e-9})
    assert space.metrics["n_train"] == 80 and space.metrics["test"]["rmse"] < 1e-6


@pytest.mark.parametrize(
    "keys, message",
    [
        ("filter: [[dtt, '>', 1]]", "no column to filter by 'dtt'. Did you mean 'dt'"),
        ("filter: [[country, '=', DE]]", "No row of"),
        ("filter: [[n, '>', 99]]", "No row of"),
        ("filter: [[dt, '>', 20240101]]", "takes the column 'dt' for a number"),
        ("filter: [[country, '>', 2024-01-01]]", "takes the column 'country' for a date"),
        ("filter: [[x, '>', '0.5']]", "without quotes"),
        ("filter: [[dt, '<', 2024/03/01]]", "Write it as 2024-03-01"),
        ("filter: [[x, like, 1]]", "has the operator 'like'"),
        ("filter: [[x, in, 1]]", "needs a list"),
        ("filter: x > 1", "must list conditions"),
        ("last: {dt: 3m}", "such as {dt: 60d}"),
        ("last: {dt: 60}", "takes the column 'dt' for a number"),
    ],
)
def test_faults_are_named(keys, message, space):
    FRAME.to_parquet(space.folder / "t.parquet")
    assert message in trained_on(space, "t.parquet", keys, status=2)


def test_one_file_serves_every_night(space):
    file = space.folder / "job.yaml"
    file.write_text(
        "data:\n  train: houses.csv\n  target: price\n  filter: [[sold, '<', {date}], [sold, '!=', '{yesterday}']]\n"
        "model:\n  kernel:\n    from: runs/{yesterday}\noutput: runs/{date}\n"
    )
    (job,) = load_jobs(file, ["date=2024-03-01"])
    assert job.keys.data.filter == [["sold", "<", "2024-03-01"], ["sold", "!=", "2024-02-29"]]
    assert (job.output.name, job.kernel_from) == ("2024-03-01", str(space.folder / "runs/2024-02-29"))
    assert load_jobs(file)[0].output.name == str(datetime.date.today())
    assert "keeps its braces" in space.run(output="{today}")
