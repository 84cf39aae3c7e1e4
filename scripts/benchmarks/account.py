"""Where the time of an exact fit goes."""

import threading
import time
from collections import Counter

import numpy as np
from contenders import load, warm_up
from exact import KIN40K_25K
from harness import case, timed


def accounted(data, **settings):
    from krr_dask import KernelRidge
    from krr_dask._operators import triangle
    from krr_dask._runtime.sharing import allowed_threads
    from krr_dask._solvers.exact import dual
    from krr_dask._solvers.preconditioners import cells, low_rank

    X, y, *_ = load(data)
    warm_up()
    seconds, lock = Counter(), threading.Lock()

    def clock(owner, name, label):
        """``label`` names a call from its arguments."""
        function = getattr(owner, name)

        def clocked(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            with lock:
                seconds[label(arguments)] += time.perf_counter() - started
            return result

        setattr(owner, name, clocked)

    clock(dual, "collect", lambda _: "reading")
    for plan, inverse in ((low_rank.LowRank, low_rank._Woodbury), (cells.CellNeighbors, cells._ByShift)):
        clock(plan, "build", lambda _: "making the preconditioner")
        clock(inverse, "__call__", lambda _: "applying it")
    clock(triangle.TiledOperator, "product", lambda _: "Dask and idle threads")
    clock(triangle, "_product_task", lambda arguments: f"{np.dtype(arguments[0].precision)} tiles")
    total, _ = timed(lambda: KernelRidge(**settings).fit(X, y))
    for name in ("float32 tiles", "float64 tiles"):
        seconds[name] /= allowed_threads(1)
        seconds["Dask and idle threads"] -= seconds[name]
    return {"seconds": total, "stage_seconds": dict(seconds) | {"the rest": total - sum(seconds.values())}}


@case
def account(report):
    """The time of two exact fits of kin40k, divided among tiles, the preconditioner, Dask and reading."""
    report.run("krr_dask rbf", accounted, kernel="rbf", **KIN40K_25K)
    report.run("krr_dask matern", accounted, data=KIN40K_25K["data"], kernel="matern", length_scale=9, alpha=1e-6)
