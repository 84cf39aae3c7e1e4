"""From a folder of Parquet parts to a column of predictions, through a Dask data frame."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import datasets
import numpy as np
from harness import case

SETTINGS = {"kernel": "rbf", "solver": "nystrom", "n_components": 500, "random_state": 0, "standardize": True}


def write_parts(folder):
    import dask.dataframe as dd
    import pandas as pd

    dd.from_pandas(pd.read_parquet(datasets.path("flights3m.parquet")), npartitions=24).to_parquet(f"{folder}/parts")
    return {}


def from_numpy(folder):
    import pandas as pd

    from krr_dask import KernelRidge

    table = pd.read_parquet(datasets.path("flights3m.parquet"))
    table = table[table.distance > 200]
    X, started = table.drop(columns="y").to_numpy(float), time.perf_counter()
    np.save(f"{folder}/expected.npy", KernelRidge(**SETTINGS).fit(X, table.y.to_numpy()).predict(X))
    return {"seconds": time.perf_counter() - started, "rows": len(X)}


def from_frame(folder, adaptive):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    from krr_dask import KernelRidge

    with ExitStack() as stack:
        if adaptive:
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
            cluster = stack.enter_context(LocalCluster(n_workers=0, threads_per_worker=1, **options))
            cluster.adapt(minimum=0, maximum=2)
            stack.enter_context(Client(cluster))
        started = time.perf_counter()
        frame = dd.read_parquet(f"{folder}/parts")
        frame = frame[frame.distance > 200]
        features = [name for name in frame.columns if name != "y"]
        model = KernelRidge(**SETTINGS, memory_limit="1GB").fit(frame[features], frame.y)
        frame["prediction"] = model.predict(frame[features])
        frame.to_parquet(f"{folder}/predicted", overwrite=True)
        return {"seconds": time.perf_counter() - started}


@case
def dask_frame(report):
    """Three million flights in 24 Parquet parts: filter, fit within 1 GB, and predict into a new column."""
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory() as folder:
        report.run("writing the parts", write_parts, folder=folder)
        report.run("krr_dask from NumPy", from_numpy, folder=folder)
        for label, adaptive in (("on threads", False), ("on an adaptive cluster", True)):
            figures = report.run(f"krr_dask {label}", from_frame, folder=folder, adaptive=adaptive)
            files = sorted(Path(folder, "predicted").glob("part.*"), key=lambda file: int(file.name.split(".")[1]))
            found = np.concatenate([pq.read_table(file, columns=["prediction"])[0].to_numpy() for file in files])
            expected = np.load(f"{folder}/expected.npy")
            report.target(f"the largest process's peak {label}, GB", figures["peak_gb"], most=1)
            report.target(f"the largest difference from NumPy {label}", float(abs(found - expected).max()), most=1e-6)
