"""Exact maps on a cluster: what they leave to the driver, what a restart costs, and an estimate for 100 workers."""

import re
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from driver import LINK_BYTES, WORKERS, Meter
from harness import case, krr_dask, write_job
from spatial import points

MODEL = {"kernel": "matern", "nu": 0.5, "length_scale": 0.1, "alpha": 0.01, "fit_intercept": True, "solver": "exact"}
#: A small fit by regions, for the benchmarks that break things.
IN_REGIONS = MODEL | {"summation": "regions", "block_size": 30_000, "tol": 1e-8}
CLUSTER = {"workers": 4, "memory_limit": "6GB"}
ROWS, MOST_ROWS, MOST_REGIONS, CHUNK = 10**7, 10**8, 200, 250_000
#: Allowed for ten times the rows: more steps, more regions with margins on all sides, and the largest region's excess.
MORE_STEPS, MORE_MARGINS, IMBALANCE = 1.2, 1.2, 1.1


def map_table(rows):
    X, y = points(rows, 2, False)
    return pd.DataFrame({"east": X[:, 0], "north": X[:, 1], "y": y})


def written(folder, rows):
    """Write the points of ``ten_million`` to Zarr, a chunk at a time."""
    import zarr

    group = zarr.open_group(path := Path(folder, f"{rows}.zarr"), mode="w")
    X = group.create_array("X", shape=(rows, 2), chunks=(CHUNK, 2), dtype="f8", compressors=None)
    y = group.create_array("y", shape=(rows,), chunks=(CHUNK,), dtype="f8", compressors=None)
    for start in range(0, rows, CHUNK):
        X[start : start + CHUNK], y[start : start + CHUNK] = points(CHUNK, 2, False, seed=start)
    return path, X, y


def warm_up():
    from krr_dask import KernelRidge

    KernelRidge(summation="regions", block_size=1000, **MODEL).fit(*points(3000, 2, False))


def counted_map(rows, **settings):
    """Fit on real workers, and count the tasks, the bytes through the driver, and CPU seconds."""
    import distributed

    from krr_dask import KernelRidge
    from krr_dask._jobs.cluster import connected
    from krr_dask._jobs.config.schema import ClusterKeys

    def clocks():
        others = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
        return time.perf_counter(), time.process_time(), others

    with tempfile.TemporaryDirectory() as folder, connected(ClusterKeys.checked(CLUSTER)):
        _, X, y = written(folder, rows)
        warm_up()
        meter, before = Meter(distributed.get_client()), clocks()
        model = KernelRidge(work_dir=folder, **MODEL, **settings).fit(X, y)
        seconds, driver, workers = np.subtract(clocks(), before)
    assert model.converged_ and model._model.facts.route == "regions"
    return {
        "seconds": seconds,
        "iterations": model.n_iter_,
        "driver": driver,
        "heartbeats": meter.idle_share * seconds,
        "workers": workers,
        "tasks": meter.counts["rest tasks"],
        "bytes": meter.counts["rest sent"] + meter.counts["rest received"],
        "driver_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


@case
def map_workers(report):
    """Ten million points on four workers, and from that an estimate for a hundred million on 100 one-core workers."""
    small = report.run("krr_dask, a million", counted_map, rows=ROWS // 10, summation="regions")
    large = report.run("krr_dask, ten million", counted_map, rows=ROWS)
    crowded = report.run(
        f"krr_dask, {MOST_REGIONS} small regions",
        counted_map,
        rows=CHUNK,
        summation="regions",
        block_size=CHUNK // MOST_REGIONS,
    )
    report.target("the driver's share", large["driver"] / (large["driver"] + large["workers"]), most=0.03)
    report.target("the driver's bytes a row", 1e9 * (large["driver_gb"] - small["driver_gb"]) / (0.9 * ROWS), most=90)

    # The large fit gives what grows with the rows, and the crowded one what grows with the regions. Both count tasks.
    growth = MORE_STEPS * MOST_ROWS / ROWS
    by_regions = (crowded["driver"] - crowded["heartbeats"]) * MORE_STEPS * large["iterations"] / crowded["iterations"]
    parts = {
        "shared": growth * large["workers"] * IMBALANCE / WORKERS,
        "driver": growth * MORE_MARGINS * (large["driver"] - large["heartbeats"]) + by_regions,
        "link": growth * MORE_MARGINS * large["bytes"] / LINK_BYTES,
    }
    report.add("estimate, 100 workers", tasks=round(growth * large["tasks"]), stage_seconds=parts)
    report.target("estimated minutes", sum(parts.values()) / 60, most=5)


def _step_times(file, last):
    """Run a job until it has taken the step ``last``, then kill it. Return when it reported each step."""
    started, times = time.perf_counter(), {}
    job = subprocess.Popen(krr_dask("run", file), stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    for line in job.stderr:
        if step := re.search(r"iteration (\d+), residual", line):
            times.setdefault(int(step[1]), time.perf_counter() - started)
        if times and max(times) >= last:
            break
    for process in (*psutil.Process(job.pid).children(recursive=True), job):
        process.kill()
    job.wait()
    return times


@case
def map_restart(report):
    """That fit as a job, whose driver and workers are killed during CG. It runs until it has taken one more step."""
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": written(folder, ROWS)[0], "target": "y"}
        file = write_job(folder, "job", data, MODEL, cluster=CLUSTER)
        before = _step_times(file, 2)
        after = _step_times(file, 3)
    step = before[2] - before[1]
    report.add("krr_dask", to_first_step=before[1], step=step, first_after_restart=min(after), to_it=after[min(after)])
    # At worst the kill comes just before a step is saved, so all the time up to that step's end is lost.
    report.target("seconds that a restart costs at most", after[3], most=60)
