"""The local solver as a job on very many rows: the flights, repeated and jittered."""

import math
import tempfile
import time
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
from driver import LINK_BYTES, WORKERS, Meter
from harness import case, krr_dask, measured, write_job

FILE_ROWS, TEST_ROWS, MOST_ROWS = 1_000_000, 20_000, 100_000_000
REGIONS = 2048
MODEL = {"kernel": "learned", "effort": "fast", "memory_limit": "2GB"}


def write_flights(folder, rows):
    """Write files that go round the flights, with noise of a hundredth of each column's deviation.

    The flights that test are kept out of them.
    """
    random = np.random.default_rng(0)
    flights = pd.read_parquet(datasets.path("flights3m.parquet"))
    flights = flights.iloc[random.permutation(len(flights))].astype(np.float32)
    flights[-TEST_ROWS:].to_parquet(Path(folder, "test.parquet"), index=False)
    Path(folder, str(rows)).mkdir()
    for start in range(0, rows, FILE_ROWS):
        part = flights.iloc[np.arange(start, min(start + FILE_ROWS, rows)) % (len(flights) - TEST_ROWS)]
        noise = random.standard_normal(part.shape, np.float32) * np.float32(flights.std() / 100)
        (part + noise).to_parquet(Path(folder, str(rows), f"{start:010}.parquet"), index=False, row_group_size=100_000)


def flights_job(folder, rows, **rest):
    if not Path(folder, str(rows)).exists():  # in a process of its own, so that the job's peak memory is the job's
        code = f"import large_jobs; large_jobs.write_flights({folder!r}, {rows})"
        measured([krr_dask()[0], "-c", code], {"PYTHONPATH": str(Path(__file__).parent)})
    return write_job(folder, "job", {"train": str(rows), "test": "test.parquet", "target": "y"}, MODEL, **rest)


@case
def hundred_million(report):
    """10 and 100 million rows from Parquet, in one stage within 2 GB. It needs 50 GB of disk."""
    found = []
    for rows in (MOST_ROWS // 10, MOST_ROWS):
        with tempfile.TemporaryDirectory() as folder:
            found.append(report.job(f"krr_dask, {rows:,} rows", flights_job(folder, rows)))
    fewer, more = found
    report.target("seconds", more["seconds"], most=3600)
    report.target("peak GB", more["peak_gb"], most=2)
    report.target("time for ten times the rows", more["seconds"] / fewer["seconds"], most=12)
    report.target("memory for ten times the rows", more["peak_gb"] / fewer["peak_gb"], most=1.1)


def counted_job(folder, rows, processes):
    """Run the job on real workers, and count its tasks, the bytes through the driver, and CPU seconds."""
    import distributed

    from krr_dask import AutoKernelRegressor
    from krr_dask._jobs.batch import run_batch
    from krr_dask._jobs.cluster import connected
    from krr_dask._jobs.config.schema import ClusterKeys

    def clocks():
        others = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
        return time.perf_counter(), time.process_time(), others

    warnings.simplefilter("ignore")
    file = flights_job(folder, rows)
    with connected(ClusterKeys.checked({"workers": processes, "memory_limit": "2GB"})):
        # This loads the compiled loops.
        X = np.random.default_rng(0).random((4000, 2))
        AutoKernelRegressor("fast", solver="local", cell_size=100).fit(X, X[:, 0])
        meter, before = Meter(distributed.get_client()), clocks()
        run_batch([file], [], force=True)
        seconds, driver, workers = np.subtract(clocks(), before)
    counts = meter.counts
    return {
        "seconds": seconds,
        "driver": driver - meter.idle_share * seconds,
        "workers": workers,
        "tasks": counts["rest tasks"],
        "bytes": counts["rest sent"] + counts["rest received"],
    }


@case
def local_workers(report):
    """An estimate for that job of 100 million rows on 100 one-core workers, from counts on 2 and 8."""
    fewer, more = 2_000_000, 8_000_000
    with tempfile.TemporaryDirectory() as folder:
        small, crowded, large = (
            report.run(f"krr_dask, {rows:,} rows on {count}", counted_job, folder=folder, rows=rows, processes=count)
            for rows, count in ((fewer, 2), (fewer, 8), (more, 2))
        )

    def extended(name, workers):
        """Return a count for the whole job, on the plane through the three that were measured."""
        by_rows = (large[name] - small[name]) * (MOST_ROWS - fewer) / (more - fewer)
        return small[name] + max(by_rows, 0) + max(crowded[name] - small[name], 0) * (workers - 2) / 6

    # Regions are not divided, so the workers with one more of them set the pace.
    shared = extended("workers", 2) * math.ceil(REGIONS / WORKERS) / REGIONS
    parts = {"shared": shared, "driver": extended("driver", WORKERS), "link": extended("bytes", WORKERS) / LINK_BYTES}
    alone = extended("workers", 2) + extended("driver", 2)
    report.add("estimate, 100 workers", tasks=round(extended("tasks", WORKERS)), stage_seconds=parts, alone=alone)
    report.target("estimated speed over one worker", alone / sum(parts.values()), least=80)
