"""Data bigger than the memory limit, and the largest exact fits."""

import re
import subprocess
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from harness import case, krr_dask, measured, timed, write_job

FEATURES, CHUNK = 99, 10_000


def generate(folder, form, rows):
    """800 bytes a row, written a chunk at a time."""
    import zarr

    random, path = np.random.default_rng(0), Path(folder) / f"{rows}.{form}"
    if form == "zarr":
        group = zarr.open_group(path, mode="w")
        arrays = [
            group.create_array(name, shape=(rows, *rest), chunks=(CHUNK, *rest), dtype="f8", compressors=None)
            for name, rest in (("X", [FEATURES]), ("y", []))
        ]
    else:
        names = [*(f"x{i}" for i in range(FEATURES)), "y"]
        writer = pq.ParquetWriter(
            path, pa.schema(dict.fromkeys(names, pa.float64())), compression=None, use_dictionary=False
        )
    for start in range(0, rows, 10 * CHUNK):
        columns = random.random((FEATURES, 10 * CHUNK))
        y = np.sin(2 * columns[0]) + columns[1] + 0.1 * random.normal(size=10 * CHUNK)
        if form == "zarr":
            arrays[0][start : start + 10 * CHUNK], arrays[1][start : start + 10 * CHUNK] = columns.T, y
        else:
            writer.write_table(pa.table([*columns, y], names=names))
    if form != "zarr":
        writer.close()


def generated_job(folder, form, rows, **rest):
    if not (path := Path(folder) / f"{rows}.{form}").exists():
        measured(
            [*krr_dask()[:1], "-c", f"import scale; scale.generate({folder!r}, {form!r}, {rows})"],
            {"PYTHONPATH": str(Path(__file__).parent)},
        )
    model = {"solver": "nystrom", "n_components": 200, "gamma": 0.001, "alpha": 0.01, "memory_limit": "1GB"}
    return path, write_job(folder, "job", {"train": path, "target": "y", "test_fraction": 0.05}, model, **rest)


def fit_and_predict(report, folder, form, rows):
    path, file = generated_job(folder, form, rows)
    fit = report.job(f"krr_dask, {rows * 800 / 1e9:g} GB of {form}", file)
    seconds, peak, _ = measured(
        krr_dask(
            "predict", Path(folder) / "job/model.zarr", path, "-o", Path(folder) / "p.parquet", "--memory-limit", "1GB"
        )
    )
    report.add(f"krr_dask predict, {rows * 800 / 1e9:g} GB of {form}", seconds=seconds, peak_gb=peak)
    report.target(f"{form}: peak GB", max(fit["peak_gb"], peak), most=1)
    return fit


@case
def big_zarr(report):
    """8 GB of Zarr within 1 GB, against a tenth of it; then on two workers of 1 GB."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = (fit_and_predict(report, folder, "zarr", rows) for rows in (1_000_000, 10_000_000))
        report.target("time for ten times the rows", large["seconds"] / small["seconds"], most=11)
        report.target("memory for ten times the rows", large["peak_gb"] / small["peak_gb"], most=1.1)
        _, file = generated_job(
            folder, "zarr", 10_000_000, cluster={"workers": 2, "memory_limit": "1GB", "options": {"silence_logs": 30}}
        )
        seconds, run = timed(
            lambda: subprocess.run(
                krr_dask("run", file, "--force", "--debug"), capture_output=True, text=True, check=True
            )
        )
        report.add("krr_dask, 8 GB of zarr on two workers of 1 GB", seconds=seconds)
        report.target("workers restarted or paused", len(re.findall("Restarting|Pausing", run.stderr)), most=0)


@case
def big_parquet(report):
    """8 GB of Parquet within 1 GB."""
    with tempfile.TemporaryDirectory() as folder:
        fit_and_predict(report, folder, "parquet", 10_000_000)


def flights_job(folder, name, train, model):
    """``train`` random rows of flights3m, with 20,000 more to test on."""
    flights = pd.read_parquet(datasets.path("flights3m.parquet"))
    order = np.random.default_rng(0).permutation(len(flights))
    flights.iloc[order[:train]].to_parquet(Path(folder) / "train.parquet")
    flights.iloc[order[-20_000:]].to_parquet(Path(folder) / "test.parquet")
    return write_job(
        folder, name, {"train": "train.parquet", "test": "test.parquet", "target": "y"}, {"gamma": 0.25} | model
    )


@case
def all_flights(report):
    """Nystrom on all 3 million flights, from the Parquet file, within 1 GB."""
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": datasets.path("flights3m.parquet").absolute(), "target": "y", "test_fraction": 0.01}
        model = {"solver": "nystrom", "n_components": 2000, "gamma": 0.25, "alpha": 1, "memory_limit": "1GB"}
        report.target("peak GB", report.job("krr_dask", write_job(folder, "job", data, model))["peak_gb"], most=1)


@case
def exact_200k(report):
    """An exact fit of 200,000 flights, a 320 GB matrix, within 4 GB."""
    with tempfile.TemporaryDirectory() as folder:
        found = report.job(
            "krr_dask", flights_job(folder, "job", 200_000, {"solver": "cg", "alpha": 1, "memory_limit": "4GB"})
        )
        report.target("peak GB", found["peak_gb"], most=4)


@case
def exact_million(report):
    """An exact fit of a million flights, an 8 TB matrix, beside Nystrom. The limit leaves room for Python."""
    with tempfile.TemporaryDirectory() as folder:
        model = {"lam": 1e-6, "tol": 1e-4, "memory_limit": "3.5GB"}
        report.job(
            "krr_dask nystrom",
            flights_job(folder, "nystrom", 1_000_000, model | {"solver": "nystrom", "n_components": 2000}),
        )
        found = report.job("krr_dask exact", flights_job(folder, "exact", 1_000_000, model | {"solver": "cg"}))
        report.target("minutes", found["seconds"] / 60, most=18)
        report.target("peak GB", found["peak_gb"], most=4)
