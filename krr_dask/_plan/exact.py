"""Sizing the dense and the conjugate-gradient solvers."""

import math

from krr_dask._blocked.operator import FLOAT32_SHARE, READ_SECONDS
from krr_dask._blocked.tile_store import stored_bytes
from krr_dask._plan.sizes import FLOPS, Needs, Plan, Shape, all_threads
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings

#: Fixed, so that a lasting tile store serves fits with any budget.
STORED_TILE_ROWS = 1024
PANEL_COLUMNS = 384
#: More penalties than this share one eigendecomposition instead of a Cholesky factor each.
CHOLESKY_PENALTIES = 8
_TYPICAL_STEPS = 30
_LEAST_RANK = 64


def usual_rank(rows: int, most: int) -> float:
    """About where the preconditioner's factor stops repaying its cost."""
    return min(most, 2000 + 4 * math.sqrt(rows))


def _stores_tiles(settings: Settings) -> bool:
    return settings.tiles == "zarr" or settings.tile_dir is not None


def _task_bytes(shape: Shape, block_rows: int) -> float:
    pieces = 3 * 8 * min(block_rows**2, 1 << 20)
    return max(shape.reading_bytes, block_rows * (5 * shape.row_bytes + 8 * 6 * shape.columns) + pieces)


def plan_dense(shape: Shape, settings: Settings, budget: Budget) -> Plan:
    n, stored, threads = shape.rows, _stores_tiles(settings), all_threads(budget)
    block_rows = settings.block_size or (STORED_TILE_ROWS if stored else 512)
    by_eigen = shape.penalties > CHOLESKY_PENALTIES or (shape.solves > 1 and not shape.folds and shape.penalties > 1)
    matrices = 1 + (shape.solves > 1) + 3 * by_eigen
    panels = 5 * 8 * min(n, 2048) * min(n, 1024)
    driver = 8 * n * (matrices * n + 8 * shape.columns) + panels + 2 * shape.data_bytes
    tile = 8 * min(n, block_rows) ** 2
    needs = Needs(driver, _task_bytes(shape, min(n, block_rows)), shape.data_bytes, 2 * tile)
    if not needs.fits(budget, threads):
        raise needs.refusal(budget, threads, f"The dense solver for {n:,} rows", "Use solver='cg'")
    work = n * n / 2 * shape.entry_seconds / threads
    work += shape.solves * n**3 * (6 if by_eigen else 0.4 * shape.penalties) / FLOPS / budget.threads
    return Plan(
        "dense",
        needs.on_driver(budget, threads) + budget.reserved,
        needs.on_worker(budget, threads),
        stored_bytes(n, block_rows) if stored else 0,
        1,
        work,
        repeated=shape.solves > 1,
        block_rows=block_rows,
        tiles="zarr" if stored else "recompute",
    )


def _block_rows(shape: Shape, threads: int) -> int:
    """Enough tiles to share out evenly, each large enough to hide its overhead and small enough for the cache."""
    most = max(256, min(4096, int(16e6 / shape.row_bytes)))
    most = min(most, max(64, int(math.sqrt(0.5 / shape.entry_seconds))))
    count = max(math.ceil(shape.rows / most), min(2 * math.ceil(math.sqrt(2 * threads)), math.ceil(shape.rows / 512)))
    return math.ceil(shape.rows / (count + count % 2 * (count > 1)))


def plan_cg(shape: Shape, settings: Settings, budget: Budget, free_disk: float, gains_from_float32: bool) -> Plan:
    n, threads = shape.rows, all_threads(budget)
    entry = shape.entry_seconds * (FLOAT32_SHARE if gains_from_float32 else 1)
    worth_storing = entry > 1.6 * READ_SECONDS and stored_bytes(n, STORED_TILE_ROWS) < 0.7 * free_disk
    stored = _stores_tiles(settings) or (settings.tiles == "auto" and worth_storing)
    block_rows = min(n, settings.block_size or (STORED_TILE_ROWS if stored else _block_rows(shape, threads)))
    entry = READ_SECONDS if stored else entry

    # CG holds two states of five vectors, and each task a part of the product.
    vectors = 8 * n * (16 * shape.columns + 3 * shape.targets + 16)
    task = _task_bytes(shape, block_rows) + 8 * block_rows * (4 * PANEL_COLUMNS + 4 * block_rows * stored)
    result = 8 * 3 * shape.columns * min(n, 8 * block_rows + n / math.sqrt(threads))
    # The Gram matrix, the recipes of the panels, and one factor or an eigendecomposition.
    square_bytes = 8 * (3 if shape.columns == 1 else 5)
    copies = 3 if budget.workers else 1
    for resident in (True, False):
        held = shape.data_bytes * resident
        needs = Needs(vectors + copies * held + square_bytes * _LEAST_RANK**2 + shape.reading_bytes, task, held, result)
        share = max(copies * held / max(budget.driver, 1), held / max(budget.worker, 1) if budget.workers else 0)
        if needs.fits(budget, threads) and share <= 0.4:
            break
    else:
        raise needs.refusal(budget, threads, f"The cg solver for {n:,} rows", "Use solver='nystrom'")

    spare = 0.9 * (budget.driver - needs.on_driver(budget, threads))
    # Past this rank the factor costs more than a hundred passes, and fewer steps cannot repay that.
    useful = max(1024, math.sqrt(100 * n * max(entry, 1.7e-9) * FLOPS / 4))
    # With much memory the rank is far below this cap, so the rest is better spent on keeping the factor.
    squares = min(0.4 * spare, max(0.15 * spare, 1e9))
    rank = int(min(n, useful, max(_LEAST_RANK, math.sqrt(squares / (square_bytes + shape.row_bytes / 64)))))
    core = square_bytes * rank**2 + rank * shape.row_bytes
    spare = max(0.0, spare - core)
    on_driver = not budget.workers or (resident and n <= 50_000 and spare >= 4 * n * min(rank, 3000))
    room = spare if on_driver else 0.8 * budget.workers * (budget.worker - needs.on_worker(budget, threads))
    factor = min(room, 8.0 * n * rank)
    typical_rank = usual_rank(n, rank)
    work = _TYPICAL_STEPS * (n * n / 2 * (entry + 0.07e-9 * shape.columns) + 1e-9 * n * typical_rank)
    work = shape.solves * (
        work + n * typical_rank**2 / FLOPS + 1.5 * n * n * (entry if stored else shape.entry_seconds)
    )
    return Plan(
        "cg",
        needs.on_driver(budget, threads) + core + factor * on_driver + budget.reserved,
        needs.on_worker(budget, threads) + (0 if on_driver else factor / budget.workers),
        stored * stored_bytes(n, block_rows)
        + (not resident) * shape.data_bytes
        + max(0, 4 * n * typical_rank - factor),
        _TYPICAL_STEPS * shape.solves,
        (work + stored * n * n / 2 * shape.entry_seconds) / threads,
        resident=resident,
        repeated=shape.solves > 1,
        block_rows=block_rows,
        tiles="zarr" if stored else "recompute",
        max_rank=rank,
        factor_bytes=factor,
        factor_on_driver=on_driver,
    )
