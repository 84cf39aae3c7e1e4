"""Sizing the solvers that work on m features: Nyström, random features and the primal."""

import math

from krr_dask._plan.exact import CHOLESKY_PENALTIES
from krr_dask._plan.sizes import FLOPS, Needs, Plan, Shape, all_threads
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask.errors import BudgetError

#: Rows that go into the Gram matrix or the QR factor at once.
PIECE_ROWS = 1024
_TYPICAL_STEPS = 16


def pool_rows(rows: int, components: int) -> int:
    """The sample from which randomly pivoted centres are drawn."""
    return min(rows, max(4 * components, 10_000))


def sketch_size(components: int) -> int:
    """More rows in the sketch mean fewer steps, but its Gram matrix costs rows times m squared."""
    return max(min(8000, max(4096, 8 * components)), components * (4 if components <= 6000 else 2))


def _finished(solver: str, shape: Shape, budget: Budget, needs: Needs, window: int, **fields: object) -> Plan:
    """Keep the rows in memory between passes, if there are several and the rows take little of what is left."""
    held = shape.data_bytes + 48 * shape.rows * (shape.solves > 1)
    driver, worker = needs.on_driver(budget, window), needs.on_worker(budget, window)
    if budget.workers:
        held *= 1 + 2 * (shape.solves > 1)
        resident = held <= 0.5 * budget.workers * (budget.worker - worker)
        if shape.in_memory:  # the scheduler, which may live in the driver, keeps what it was sent
            resident = resident and 2 * shape.data_bytes <= budget.driver - driver
            driver += 2 * shape.data_bytes * resident
        worker += resident * held / budget.workers
    else:
        resident = held <= 0.5 * (budget.driver - driver) and (fields["passes"] != 1 or shape.in_memory)
        driver += resident * held
    return Plan(
        solver,
        driver + budget.reserved,
        worker,
        0,
        resident=resident,
        repeated=shape.solves > 1,
        window=window,
        **fields,  # type: ignore[arg-type]
    )


def _widest_window(needs: Needs, budget: Budget) -> int:
    return next((tasks for tasks in range(all_threads(budget), 0, -1) if needs.fits(budget, tasks)), 0)


def _one_pass(solver: str, shape: Shape, budget: Budget, m: int, basis: float, setup: float) -> Plan:
    square = 8.0 * (m + shape.targets + 1) ** 2
    whitener, rows = square * (solver == "nystrom"), min(PIECE_ROWS, shape.block_rows)
    if solver == "primal":
        rows = min(shape.block_rows, max(4 * PIECE_ROWS, 2 * m))
        driver, task, flops = (8 + shape.folds) * square, 4 * square + 4 * 8 * rows * m, 4.0 * m * m
    else:
        matrices = 3 + shape.folds + (shape.folds > 0) + 3 * (shape.penalties > CHOLESKY_PENALTIES)
        driver, task = matrices * square + whitener, 8 * m * (2 * rows + 512)
        # Nearly dependent centres or a tight tol double this, but they slow the cg route too.
        flops = 1.15 * m * m
    needs = Needs(max(driver, setup) + basis, shape.reading_bytes + task + 2 * basis, whitener, square)
    if not (window := _widest_window(needs, budget)):
        fix = "Use fewer features or solver='cg'" if solver == "primal" else "Use a smaller n_components"
        raise needs.refusal(budget, 1, f"The {solver} solver with {m:,} components", fix)
    passes = 1 if shape.folds and shape.solves <= shape.folds + 1 else shape.solves
    work = (
        passes * shape.rows * (m * shape.entry_seconds * (solver != "primal") + flops / FLOPS + 2e-9 * shape.row_bytes)
    )
    seconds = work / window + shape.solves * min(shape.penalties, CHOLESKY_PENALTIES) * m**3 / FLOPS / 3
    route = "qr" if solver == "primal" else "gram"
    return _finished(solver, shape, budget, needs, window, passes=passes, seconds=seconds, route=route, components=m)


def _iterative(solver: str, shape: Shape, budget: Budget, m: int, basis: float, setup: float) -> Plan:
    square, threads = 8.0 * m * m, all_threads(budget)
    whitener, size = square * (solver == "nystrom"), min(sketch_size(m), max(8000, shape.rows))
    driver = whitener + square * (2 if shape.columns == 1 else 4) + 8 * m * (16 * shape.columns + 1024) + basis
    # The sketch is built in rounds, each a pass that takes a share of the rows, until a round's part fits.
    for rounds in (1, 2, 4, 8, 16, 32):
        part = 8.0 * math.ceil(size / rounds) * m
        needs = Needs(
            max(driver + 2 * part, setup), shape.reading_bytes + 3 * 8 * max(1 << 20, 128 * m) + 2 * basis, 0, part
        )
        if needs.fits(budget, threads):
            break
    else:
        raise needs.refusal(budget, threads, f"The {solver} solver with {m:,} components", "Use a smaller n_components")
    # Columns of large penalties finish early, and the final fit has just one penalty.
    columns = shape.targets * (1 + (shape.penalties - 1) * 0.6 * (shape.solves - 1) / shape.solves)
    entry = shape.entry_seconds * (4 + 0.5 * _TYPICAL_STEPS) + 1e-9 * (2 + 0.07 * _TYPICAL_STEPS * columns)
    passes = _TYPICAL_STEPS + 3 + rounds
    reading = passes * 2e-9 * shape.row_bytes * (not shape.in_memory)
    work = (
        shape.rows * (m * entry + reading) / threads
        + (size * (2 if whitener else 1) + m) * m * m / FLOPS / budget.threads
    )
    return _finished(
        solver,
        shape,
        budget,
        needs,
        threads,
        passes=passes * shape.solves,
        seconds=work * shape.solves,
        route="cg",
        components=m,
        sketch_rows=math.ceil(size / rounds),
        sketch_rounds=rounds,
    )


def plan_features(solver: str, shape: Shape, settings: Settings, budget: Budget, m: int) -> Plan:
    if solver == "primal":
        return _one_pass(solver, shape, budget, m, 0, 0)
    basis = m * (shape.row_bytes if solver == "nystrom" else 8 * shape.features)
    setup = 2 * 8 * m * m * (solver == "nystrom") + 3 * basis
    if solver == "nystrom" and isinstance(settings.centers, str) and settings.centers == "rpcholesky":
        setup += pool_rows(shape.rows, m) * (8 * (m + 1024) + 2 * shape.row_bytes)
    plans, refusals = [], []
    for route, make in (("gram", _one_pass), ("cg", _iterative)):
        if settings.route in ("auto", route):
            try:
                plans.append(make(solver, shape, budget, m, basis, setup))
            except BudgetError as refusal:
                refusals.append(refusal)
    if not plans:
        raise refusals[-1]
    # One pass cannot fail to converge and gives the exact posterior, so CG has to win clearly.
    return min(plans, key=lambda plan: plan.seconds if plan.route == "gram" else 1.5 * plan.seconds + 0.5)
