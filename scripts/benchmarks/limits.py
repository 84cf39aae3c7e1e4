"""How near each kind of fit comes to its limit: the time of its arithmetic alone, at this machine's best rates."""

import threading
from collections import Counter

import numpy as np
import psutil
from approximate import FLIGHTS
from contenders import load
from exact import KIN40K
from harness import case, timed
from spatial import points

MAP = {"kernel": "matern", "nu": 0.5, "length_scale": 0.1, "alpha": 0.01, "fit_intercept": True, "solver": "cg"}
NYSTROM = {"solver": "nystrom", "n_components": 2000, "fit_intercept": True, "memory_limit": "500MB"}
#: Each fit's data and settings, as in the benchmark of that name. A map's data are its rows and dimensions.
FITS = {
    "exact_12k": (("kin40k", 12_000), KIN40K),
    "exact_25k_torch": (("kin40k", 25_600), KIN40K),
    "rough_protein": (("protein", 36_000), {"kernel": "matern", "alpha": 1e-4}),
    "approximations": (FLIGHTS, {"alpha": 1, "gamma": 0.25} | NYSTROM),
    "fashion": (("fashion", 60_000), {"solver": "cg", "alpha": 0.1, "gamma": 0.02, "tol": 1e-3, "memory_limit": "3GB"}),
    "million_in_space": ((10**6, 3), MAP),
    "ten_million": ((10**7, 2), MAP | {"memory_limit": "1GB"}),
}
#: The neighbours of each point of a map, by its dimensions.
NEIGHBOURS = {2: 30, 3: 96}


def unit_seconds(kernel, X, columns):
    """One core's time for a kernel entry and an operation in each precision, and for reading a byte of memory."""
    from threadpoolctl import threadpool_limits

    X, vectors, large = X[:4096], np.ones((4096, columns)), np.ones((16_384, 8192), np.float32)
    with threadpool_limits(1):
        units = {"bytes": timed(lambda: large @ large[0], 5)[0] / large.nbytes}
        for name in ("float32", "float64"):
            square, tile = np.ones((2048, 2048), name), kernel.tile(X, X, np.dtype(name).type)
            units[f"{name} operations"] = timed(lambda square=square: square @ square, 5)[0] / (2 * 2048**3)
            units[f"{name} entries"] = timed(lambda tile=tile: tile.products(vectors, vectors), 10)[0] / 4096**2
    return units


def watch_passes():
    """Return counts of the work in passes over the kernel and in cells, which every later fit adds to."""
    from krr_dask._operators.triangle import TiledOperator
    from krr_dask._solvers.features import iterative
    from krr_dask._solvers.preconditioners.block_vecchia import Remainder
    from krr_dask._space import multipole

    counts, lock = Counter(), threading.Lock()

    def watch(owner, name, work):
        function = getattr(owner, name)

        def watched(*arguments):
            with lock:
                counts.update(work(*arguments))
            return function(*arguments)

        setattr(owner, name, watched)

    def direct(operator, vectors, precision=np.float64):
        return {f"{np.dtype(precision)} entries": len(vectors) ** 2 / 2}

    def tree(geometry, one, other, pairs, precision=np.float64):
        sizes = np.diff(one.offsets)[pairs[:, 0]], np.diff(other.offsets)[pairs[:, 1]]
        return {f"{np.dtype(precision)} entries": float(np.dot(*sizes))}

    def features(system, vectors, columns, intercept, targets, precision):
        return {f"{np.dtype(precision)} passes": 1}

    def cell(remainder, cell):
        width, rank, precision = len(cell.index), remainder.factor.shape[1], np.dtype(remainder.precision)
        return {
            f"{precision} entries": width**2 / 2,
            f"{precision} operations": width**2 * (rank + 2 * width / 3) + cell.size * rank * (2 * width + rank),
            "bytes in cells": precision.itemsize * cell.size * width,
        }

    watch(TiledOperator, "product", direct)
    watch(multipole, "interact", tree)
    watch(iterative.NormalEquations, "_pass", features)
    watch(Remainder, "rows_for", cell)
    return counts


def whole_work(counts, model, rows, dimensions):
    """Add the preconditioner's work to that of the passes. Each step reads the preconditioner twice."""
    facts, work = model._model.facts, Counter(counts)
    if model.solver_ == "nystrom":
        centres = model.n_components
        work["float32 entries"] = rows * centres * (work.pop("float32 passes") + 1)  # one makes the sketch
        work["float64 entries"] = rows * centres * (work.pop("float64 passes") + 1)  # one makes the right side
        work["float32 operations"] = 2 * (4 * centres) * centres**2
        work["float64 operations"] = centres**3
        return work
    if facts.tiles == "zarr":  # its float32 entries are made once, and then read
        work["bytes"], work["float32 entries"] = 4 * work["float32 entries"], rows**2 / 2
    rank, neighbours = facts.preconditioner_rank or 0, NEIGHBOURS.get(dimensions, 0)
    work["float32 entries"] += rows * rank
    work["float32 operations"] += 2 * rows * rank**2
    work["float64 entries"] += rows * neighbours**2 / 2
    work["float64 operations"] += rows * neighbours**3 / 3 + rank**3 / 3
    work["bytes"] += 2 * model.n_iter_ * (4 * rows * rank + 8 * rows * neighbours + work.pop("bytes in cells", 0))
    return work


def beside_its_limit(name):
    from krr_dask import KernelRidge

    data, settings = FITS[name]
    X, y = load(data)[:2] if isinstance(data[0], str) else points(*data, False)
    y = 2.0 * np.eye(10)[y] - 1 if name == "fashion" else y
    model = KernelRidge(**{"kernel": "rbf", "random_state": 0} | settings)
    model.fit(X[:8000], y[:8000])  # loads the compiled loops
    counts = watch_passes()
    seconds, _ = timed(lambda: model.fit(X, y))
    work = whole_work(counts, model, *X.shape)
    units = unit_seconds(model._model.kernel, X, y.size // len(y))
    parts = {kind: amount * units[kind] / psutil.cpu_count() for kind, amount in work.items()}
    limit = sum(parts.values())
    return {"seconds": seconds, "iterations": model.n_iter_, "limit": limit, "share": limit / seconds, "parts": parts}


@case
def limits(report):
    """Seven fits, each beside the time of its entries, operations and reads alone."""
    for name in FITS:
        report.run(f"krr_dask, {name}", beside_its_limit, name=name)
