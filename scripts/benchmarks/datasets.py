"""The benchmark data, split the same way for every contender. docs/benchmarks.md says where to get it."""

import gzip
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def path(name):
    file = Path(os.environ.get("KRR_DASK_DATA", "benchmark-data")) / name
    if not file.exists():
        raise SystemExit(f"{file} is missing. Set KRR_DASK_DATA to the folder that holds it; see docs/benchmarks.md.")
    return file


def table(name):
    frame = pq.read_table(path(f"{name}.parquet")).to_pandas()
    return frame.drop(columns="y").to_numpy(float), frame["y"].to_numpy()


def split(name, train, test=None, scale_target=True):
    """Shuffle, train on the head and test on the tail, standardised by the training part."""
    file = pq.ParquetFile(path(f"{name}.parquet"))
    order = np.random.default_rng(0).permutation(file.metadata.num_rows)
    rows = np.append(order[:train], order[-(test or min(len(order) - train, 20_000)) :])
    # A column at a time, so that reading a large file does not set a contender's peak memory.
    columns = {name: file.read([name])[0].to_numpy()[rows] for name in file.schema_arrow.names}
    y = columns.pop("y")
    X = np.column_stack(list(columns.values())).astype(float)
    scale = X[:train].std(axis=0)
    X = (X - X[:train].mean(axis=0)) / np.where(scale > 0, scale, 1)
    if scale_target:
        y = (y - y[:train].mean(dtype=float)) / y[:train].std(dtype=float)
    return X[:train], y[:train], X[train:], y[train:]


def fashion(train):
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    X, y = read("train-images-idx3", 16).reshape(-1, 784)[:train], read("train-labels-idx1", 8)[:train]
    return X / 255, y, read("t10k-images-idx3", 16).reshape(-1, 784) / 255, read("t10k-labels-idx1", 8)
