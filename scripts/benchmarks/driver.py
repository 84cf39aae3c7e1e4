"""What an exact fit on a cluster leaves to the driver and the scheduler, and what that means for a hundred workers."""

import collections
import functools
import math
import time

import numpy as np
import psutil
from contenders import load, warm_up
from harness import case, timed

#: The fit of ``exact_million``: its rows and blocks, its panels and rank, and its products in float32 and float64.
ROWS, BLOCKS, PANELS, RANK, ROUGH_PRODUCTS, EXACT_PRODUCTS = 1_000_000, 246, 7, 5943, 8, 1
WORKERS, LINK_BYTES = 100, 1.25e9
#: The columns of each panel in the small fits that are counted.
NARROW_PANEL = 384


def array_bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(array_bytes, value))
    if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        return array_bytes(list((value if isinstance(value, dict) else vars(value)).values()))
    return value.nbytes if isinstance(value, np.ndarray) else 0


class Meter:
    """Counts by stage. The scheduler lives in this process, so its time is the driver's."""

    def __init__(self, client):
        from krr_dask._runtime.cluster import ClusterRunner
        from krr_dask._solvers.exact import conjugate
        from krr_dask._solvers.preconditioners import low_rank

        self.counts, self._client, self._stage = collections.Counter(), client, "rest"
        before = time.process_time()
        time.sleep(3)
        self.idle_share = (time.process_time() - before) / 3
        submit, fetch = ClusterRunner._submit, ClusterRunner._fetch

        def submitting(runner, function, tasks, spread=False):
            self._add(tasks=len(tasks), sent=array_bytes(tasks))
            started = time.thread_time()
            futures = submit(runner, function, tasks, spread)
            self._add(serial=started - time.thread_time())
            return futures

        async def receiving(runner, futures):
            self._add(received=array_bytes(values := await fetch(runner, futures)))
            return values

        ClusterRunner._submit, ClusterRunner._fetch = submitting, receiving
        self._watch(low_rank.LowRank, "_grow", "panels")
        self._watch(conjugate, "iterate", "steps")

    def _add(self, **counts):
        self.counts.update({f"{self._stage} {name}": value for name, value in counts.items()})

    def _links(self):
        """The bytes that each worker has fetched from the others, and sent to them."""
        moved = self._client.run(
            lambda dask_worker: (
                dask_worker.state.transfer_incoming_count_total,
                list(dask_worker.transfer_incoming_log),
            )
        )
        links = collections.Counter()
        for address, (count, log) in moved.items():
            assert count == len(log), "Dask's log of transfers has overflowed"
            for entry in log:
                links.update({(address, "in"): entry["total"], (entry["who"], "out"): entry["total"]})
        return links

    def _watch(self, owner, name, stage):
        function = getattr(owner, name)

        @functools.wraps(function)
        def watched(*arguments):
            self._stage, links, own, whole = stage, self._links(), time.thread_time(), time.process_time()
            started, result = time.perf_counter(), function(*arguments)
            self._add(serial=time.thread_time() - own, cpu=time.process_time() - whole)
            self._add(heartbeats=self.idle_share * (time.perf_counter() - started))
            self._add(busiest=max((self._links() - links).values(), default=0))
            self._stage = "rest"
            return result

        setattr(owner, name, watched)


def counted_fit(rows, processes, longest_tasks=False):
    """On the cluster that a job would start. With ``longest_tasks``, a product is cut as a large fit's is."""
    import distributed

    from krr_dask import KernelRidge
    from krr_dask._jobs.cluster import connected
    from krr_dask._jobs.config.schema import ClusterKeys
    from krr_dask._runtime import passes

    def clocks():
        others = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
        return time.perf_counter(), time.process_time(), others

    X, y, *_ = load(("flights3m", rows))
    warm_up()
    if longest_tasks:
        passes.TASK_SECONDS *= (rows / ROWS) ** 2 * WORKERS / processes
    with connected(ClusterKeys.checked({"workers": processes})):
        (client := distributed.get_client()).run(warm_up)
        meter, before = Meter(client), clocks()
        model = KernelRidge(1, kernel="rbf", gamma=0.25, tol=1e-4 if longest_tasks else 1e-6).fit(X, y)
        seconds, own, others = np.subtract(clocks(), before)
    facts = {"iterations": model.n_iter_, "rank": model._model.facts.preconditioner_rank}
    return {"seconds": seconds, "driver_seconds": own, "share": own / (own + others), "counts": meter.counts} | facts


@case
def driver_share(report):
    """The driver's and the scheduler's share of all CPU time: 150,000 flights exactly, on four workers."""
    found = report.run("krr_dask", counted_fit, rows=150_000, processes=4)
    report.target("the driver's share", found["share"], most=0.03)
    moved = found["counts"]["steps sent"] + found["counts"]["steps received"]
    report.target("vectors through the driver in a step", moved / found["iterations"] / (8 * 150_000), most=8)


def arithmetic():
    """The million-row fit's seconds on one core, at this machine's rates."""
    from threadpoolctl import threadpool_limits

    from krr_dask._linalg.factor import ShiftedInverse
    from krr_dask.kernels import RBF
    from krr_dask.kernels._binding import bind
    from krr_dask.kernels._bound import Space

    X, kernel = load(("flights3m", 4096))[0], bind(RBF(2**0.5), Space(8))
    panel = np.random.default_rng(0).normal(size=(60, 384, 4096)).astype(np.float32)
    with threadpool_limits(1):
        flop = timed(lambda: panel[0, :, :384] @ panel[1], 20)[0] / (2 * 384 * 384 * 4096)
        read = timed(lambda: panel.reshape(-1, 4096) @ panel[0, 0], 5)[0] / panel.size
        rough, exact = (
            timed(lambda own=own: kernel.tile(X, X, own).products(X[:, :1], X[:, :1]), 20)[0] / 4096**2
            for own in (np.float32, np.float64)
        )
    gram = np.full((RANK, RANK), 0.5)
    return {
        "core": timed(lambda: ShiftedInverse(gram, np.ones(1), psutil.cpu_count()))[0],
        "panels": 2 * ROWS * RANK**2 * flop,
        "applying": ROUGH_PRODUCTS * 2 * ROWS * RANK * read,
        "products": ROWS**2 / 2 * (ROUGH_PRODUCTS * rough + EXACT_PRODUCTS * exact),
    }


def at_workers(runs, count, logarithm=False):
    """A count at a hundred workers, on the line through those measured."""
    x = np.log2([*runs, WORKERS]) if logarithm else np.array([*runs, WORKERS])
    values = [count(run) for run in runs.values()]
    return max(float(np.polyval(np.polyfit(x[:-1], values, 1), x[-1])), values[-1])


def overheads(runs, rows):
    """Seconds that more workers do not shorten. Each is added in full, as if no other work went on meanwhile."""

    def each(stage, *names):
        def rounds(run):
            return math.ceil(run["rank"] / NARROW_PANEL) if stage == "panels" else run["iterations"] + 1

        return lambda run: sum(run["counts"].get(f"{stage} {name}", 0) for name in names) / rounds(run)

    def total(run, name):
        return sum(run["counts"][f"{stage} {name}"] for stage in ("panels", "steps"))

    steps, longer, first = ROUGH_PRODUCTS + EXACT_PRODUCTS, ROWS / rows, runs[min(runs)]
    higher = RANK / first["rank"] * RANK / PANELS / NARROW_PANEL
    tasks = PANELS * at_workers(runs, each("panels", "tasks")) + steps * at_workers(runs, each("steps", "tasks"))
    measured = np.array(
        [
            (total(run, "tasks"), total(run, "cpu") - total(run, "serial") - total(run, "heartbeats"))
            for run in runs.values()
        ]
    )
    task_seconds = np.polyfit(*measured.T, 1)[0]
    # A panel's matrices grow with the rank and its width, beside one number a row; a step's vectors grow with the rows.
    serial = PANELS * each("panels", "serial")(first) * higher + steps * each("steps", "serial")(first) * longer
    links = sum(
        PANELS * (higher * at_workers(runs, each("panels", *names), True) + 4 * ROWS)
        + steps * longer * at_workers(runs, each("steps", *names), True)
        for names in (("sent", "received"), ("busiest",))
    )
    return (
        tasks,
        task_seconds,
        {
            "scheduling": tasks * task_seconds,
            "the driver's arithmetic": serial,
            "the driver's link and the busiest worker's": links / LINK_BYTES,
        },
    )


@case
def hundred_workers(report):
    """An estimate for a million rows on 100 one-core workers, from counts on 2, 4, 8 and 16."""
    rows, runs = 65_536, {}
    for count in (2, 4, 8, 16):
        runs[count] = report.run(
            f"krr_dask, {count} workers", counted_fit, rows=rows, processes=count, longest_tasks=True
        )
    work = report.run("the arithmetic on one core", arithmetic)
    del work["peak_gb"]
    tasks, task_seconds, fixed = overheads(runs, rows)
    # The factor's blocks are not divided, so the workers with one more of them set the pace.
    shared = (work["panels"] + work["applying"]) * math.ceil(BLOCKS / WORKERS) / BLOCKS + work["products"] / WORKERS
    alone = sum(work.values()) + fixed["the driver's arithmetic"]
    fixed["the core's factorisation"] = work["core"]
    report.add("estimate, one worker", stage_seconds=work, total=alone)
    report.add(
        "estimate, 100 workers", tasks=round(tasks), task_seconds=task_seconds, stage_seconds={"shared": shared} | fixed
    )
    report.target("estimated speed over one worker", alone / (shared + sum(fixed.values())), least=75)
