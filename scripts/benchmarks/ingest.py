"""Input that the workers parse, and input too large to copy."""

import os
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow.csv
import pyarrow.parquet as pq
from harness import case, rmse, write_job

MODEL = {"solver": "nystrom", "n_components": 1000, "gamma": 0.25, "alpha": 1.0}


def shares(file, workers):
    """CPU time of a job on a cluster whose scheduler is in this process. A small job first does the starting up."""
    from krr_dask._jobs.batch import run_batch
    from krr_dask._jobs.cluster import connected
    from krr_dask._jobs.config.schema import ClusterKeys

    def used():
        return time.process_time(), sum(sum(own.cpu_times()[:2]) for own in psutil.Process().children(recursive=True))

    with connected(ClusterKeys.checked({"workers": workers})):
        run_batch([Path(file)], ["data.train=head.csv"], force=True)
        before, started = used(), time.perf_counter()
        (outcome,) = run_batch([Path(file)], [], force=True)
        driver, others = np.subtract(used(), before)
    assert outcome.status == 0, outcome.summary
    figures = {"driver_cpu": driver, "workers_cpu": others, "driver_share": driver / (driver + others)}
    return {"seconds": time.perf_counter() - started, "stage_seconds": outcome.metrics.stage_seconds} | figures


@case
def driver_from_csv(report):
    """The driver's and scheduler's part of all CPU time: Nystrom on 3 million flights from CSV, on 4 workers."""
    with tempfile.TemporaryDirectory() as folder:
        table = pq.read_table(datasets.path("flights3m.parquet"))
        pyarrow.csv.write_csv(table, f"{folder}/flights.csv")
        pyarrow.csv.write_csv(table[::30], f"{folder}/head.csv")
        file = write_job(folder, "job", {"train": "flights.csv", "target": "y", "test_fraction": 0.05}, MODEL)
        found = report.run("krr_dask, 4 workers", shares, file=str(file), workers=4)
    report.target("the driver's and scheduler's share", found["driver_share"], most=0.03)


def scratch_and_time(file):
    """Runs a job, and watches the size of its output folder."""
    from krr_dask._jobs.batch import run_batch

    sizes, finished, started = [0], threading.Event(), time.perf_counter()

    def watch():
        while not finished.wait(0.5):
            with suppress(OSError):  # a checkpoint was replaced meanwhile
                sizes.append(sum(path.stat().st_size for path in Path(file).with_suffix("").rglob("*")))

    threading.Thread(target=watch, daemon=True).start()
    (outcome,) = run_batch([Path(file)], [], force=True)
    finished.set()
    assert outcome.status == 0, outcome.summary
    figures = {"scratch_gb": max(sizes) / 1e9, "stage_seconds": outcome.metrics.stage_seconds}
    return {
        "seconds": time.perf_counter() - started,
        "n_train": outcome.metrics.n_train,
        "iterations": outcome.metrics.iterations,
    } | figures


@case
def billion_rows(report):
    """3 million flights repeated as 333 Parquet files (or KRR_DASK_COPIES), read in place, beside one copy."""
    from krr_dask import load_model

    copies, source = int(os.environ.get("KRR_DASK_COPIES", 333)), datasets.path("flights3m.parquet").absolute()
    rows = pq.read_table(source)[::2000].to_pandas()
    y, X = rows.pop("y"), rows.astype(float)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "flights").mkdir()
        for number in range(copies):
            shutil.copyfile(source, f"{folder}/flights/{number}.parquet")
        np.save(f"{folder}/centres.npy", X.sample(1000, random_state=0))
        model = MODEL | {"centers": "centres.npy", "memory_limit": "1.5GB"}
        report.job("krr_dask, one copy", write_job(folder, "one", {"train": source, "target": "y"}, model))
        model |= {"alpha": float(copies), "tol": 1e-4}
        file = write_job(folder, "job", {"train": "flights", "target": "y"}, model)
        found = report.run(f"krr_dask, {copies} copies", scratch_and_time, file=str(file))
        one, many = (load_model(f"{folder}/{name}/model.zarr").predict(X) for name in ("one", "job"))
    report.target("difference from one copy, over y's deviation", rmse(one, many) / y.std(), most=1e-3)
    report.target("seconds", found["seconds"], most=3600)
    report.target("peak GB", found["peak_gb"], most=1.5)
    report.target("scratch GB", found["scratch_gb"], most=1)
