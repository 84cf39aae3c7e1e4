"""Kill the driver and the workers at random moments, and compare with uninterrupted runs."""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
from harness import case, krr_dask, measured, write_job
from large_maps import IN_REGIONS, map_table

KILLS = 30
#: Rows and settings for each solver, sized to take several seconds.
JOBS = {
    "dense": (6000, {"solver": "dense"}),
    "cg": (20_000, {"solver": "cg", "tol": 1e-8, "memory_limit": "600MB"}),
    "nystrom": (250_000, {"solver": "nystrom", "n_components": 700, "route": "gram"}),
    "random_features": (250_000, {"solver": "random_features", "n_components": 1000, "route": "cg", "tol": 1e-8}),
    "sampled": (600_000, {"solver": "nystrom", "n_components": 300, "route": "sampled", "alpha": 20, "tol": 1e-8}),
    "tiled": (30_000, {"solver": "nystrom", "n_components": 3000, "route": "tiled", "tol": 1e-8}),
    "primal": (3_000_000, {"kernel": "linear", "gamma": None}),
    "huber": (60_000, {"solver": "nystrom", "n_components": 300, "loss": "huber", "delta": 20, "tol": 1e-12}),
    "cells": (20_000, {"solver": "cg", "preconditioner": "neighbors", "alpha": 0.01, "tol": 1e-8}),
    "regions": (200_000, IN_REGIONS | {"gamma": None}),
}


def job(folder, name, suffix, **rest):
    data = {"train": f"{name}.parquet", "target": "y", "test_fraction": 0.2}
    return write_job(folder, name + suffix, data, {"alpha": 1, "gamma": 0.25} | JOBS[name][1], **rest)


def started(file):
    """The running job, once it has begun its own work."""
    process = subprocess.Popen(krr_dask("run", file), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    output, launched = file.with_suffix(""), time.time()
    while process.poll() is None and not any(lease.stat().st_mtime >= launched for lease in output.glob(".lease-*")):
        time.sleep(0.01)
    return process


def age_of_checkpoint(output, since):
    return time.time() - max([since, *(file.stat().st_mtime for file in output.glob("work/*/checkpoints/*.npz"))])


def kill_driver(file, seconds, wanted, moments, ages):
    kills = 0
    while True:
        process, since = started(file), time.time()
        try:
            process.wait(moments.uniform(0, 0.45 * seconds) if kills < wanted else None)
        except subprocess.TimeoutExpired:
            process.kill()
            ages.append(age_of_checkpoint(file.with_suffix(""), since))
            process.wait()
            kills += 1
            continue
        if process.returncode:
            raise RuntimeError(f"{file.name} ended with status {process.returncode} after {kills} kills")
        return kills


def kill_workers(file, seconds, wanted, moments, _):
    process, kills = started(file), 0
    while process.poll() is None and not list(file.with_suffix("").glob("work/fit-*")):
        time.sleep(0.01)
    while process.poll() is None and kills < wanted:
        time.sleep(moments.uniform(0.1, 0.4) * seconds)
        try:
            found = [
                child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())
            ]
            if found := [child for child in found if child.net_connections()]:
                moments.choice(found).kill()
                kills += 1
        except psutil.Error:
            continue
    if process.wait():
        raise RuntimeError(f"{file.name} ended with status {process.returncode} after {kills} kills")
    return kills


@case
def faults(report):
    """30 kills of the driver and 30 of workers at random moments, across solvers."""
    moments, ages, errors, costs = random.Random(0), [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder, flights, whole = Path(name), pd.read_parquet(datasets.path("flights3m.parquet")), {}
        for solver, (rows, _) in JOBS.items():
            table = map_table(rows) if solver == "regions" else flights.sample(rows, random_state=0)
            table.to_parquet(folder / f"{solver}.parquet")
            measured(krr_dask("run", job(folder, solver, "")))
            whole[solver] = json.loads((folder / solver / "metrics.json").read_text())
            costs.append(whole[solver]["stage_seconds"]["checkpoints"] / whole[solver]["total_seconds"])
        for kill, rest in ((kill_driver, {}), (kill_workers, {"cluster": {"workers": 2}})):
            kills = runs = 0
            while kills < KILLS or runs < len(JOBS):
                solver = list(JOBS)[runs % len(JOBS)]
                file = job(folder, solver, f"-{kill.__name__}{runs}", **rest)
                own = kill(file, whole[solver]["total_seconds"], min(5, max(1, KILLS - kills)), moments, ages)
                expected, found = (
                    pd.read_parquet(path / "predictions.parquet") for path in (folder / solver, file.with_suffix(""))
                )
                errors.append(
                    float(np.abs(found["prediction"] - expected["prediction"]).max() / expected["actual"].std())
                )
                report.add(f"krr_dask {solver}, {kill.__name__}", kills=own, difference=errors[-1])
                kills, runs = kills + own, runs + 1
                if runs == len(JOBS) and not kills:
                    raise RuntimeError("Every job ended before its kill")
            report.target(f"{kill.__name__}: kills", kills, least=KILLS)
    report.target("largest difference, on standardised targets", max(errors), most=2e-5)
    report.target("most seconds since a checkpoint, at a kill", max(ages), most=10)
    report.target("largest share of time in checkpoints", max(costs), most=0.05)
