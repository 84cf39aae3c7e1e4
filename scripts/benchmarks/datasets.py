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
    X, y = table(name)
    order = np.random.default_rng(0).permutation(len(y))
    a, b = order[:train], order[-(test or min(len(y) - train, 20_000)) :]
    mean, scale = X[a].mean(axis=0), X[a].std(axis=0)
    scale[scale == 0] = 1
    if scale_target:
        y = (y - y[a].mean(dtype=float)) / y[a].std(dtype=float)
    return (X[a] - mean) / scale, y[a], (X[b] - mean) / scale, y[b]


def fashion(train):
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    X, y = read("train-images-idx3", 16).reshape(-1, 784)[:train], read("train-labels-idx1", 8)[:train]
    return X / 255, y, read("t10k-images-idx3", 16).reshape(-1, 784) / 255, read("t10k-labels-idx1", 8)
