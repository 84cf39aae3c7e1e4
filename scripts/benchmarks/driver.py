"""What an exact fit on a cluster leaves to the driver and the scheduler."""

import time

import psutil
from contenders import load, warm_up, workers
from harness import case


def counted_fit(rows, processes):
    """The scheduler lives in this process, so its time is the driver's."""
    from krr_dask import KernelRidge
    from krr_dask._runtime.cluster import ClusterRunner

    X, y, *_ = load(("flights3m", rows))
    counts = {"tasks": 0, "sent_mb": 0.0, "received_mb": 0.0}
    submit, fetch = ClusterRunner._submit, ClusterRunner._fetch

    def submitting(self, function, tasks):
        counts["tasks"] += len(tasks)
        counts["sent_mb"] += array_bytes(tasks) / 1e6
        return submit(self, function, tasks)

    async def receiving(self, futures):
        counts["received_mb"] += array_bytes(values := await fetch(self, futures)) / 1e6
        return values

    def clocks():
        others = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
        return time.perf_counter(), time.process_time(), others

    warm_up()
    with workers(processes):
        ClusterRunner._submit, ClusterRunner._fetch, before = submitting, receiving, clocks()
        model = KernelRidge(1, kernel="rbf", gamma=0.25).fit(X, y)
        seconds, own, others = (after - earlier for earlier, after in zip(before, clocks(), strict=True))
    facts = {"iterations": model.n_iter_, "rank": model._model.facts.preconditioner_rank}
    return {"seconds": seconds, "driver_seconds": own, "share": own / (own + others)} | counts | facts


def array_bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(array_bytes, value))
    if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        return array_bytes(list((value if isinstance(value, dict) else vars(value)).values()))
    return getattr(value, "nbytes", 0)


@case
def driver_share(report):
    """The driver's and the scheduler's share of all CPU time: 150,000 flights exactly, on four workers."""
    found = report.run("krr_dask", counted_fit, rows=150_000, processes=4)
    report.target("the driver's share", found["share"], most=0.03)
