"""Making a stage: find its regions, regroup the rows, and cut and solve each region's cells in a task.

A region's summary is written after its records, so the files are their own checkpoint.
"""

import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.row_files import RowFile
from krr_dask._data.rows import Block, Rows
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import add_states, sample
from krr_dask._runtime.regrouping import RegionRuns, regrouped
from krr_dask._runtime.stages import once, resumed
from krr_dask._solvers.local.additive import AdditivePart
from krr_dask._solvers.local.cell_solvers import CellSolver
from krr_dask._solvers.local.partition import Cells, Partition, Regions
from krr_dask._solvers.local.placing import Placing
from krr_dask._solvers.local.records import GROUP, HELD_OUT
from krr_dask._solvers.local.sizes import Sizes
from krr_dask._solvers.local.stage import Stage
from krr_dask._solvers.local.table import CellTable
from krr_dask._space.clustering import clustered, members_of, nearest
from krr_dask._types import Array, State
from krr_dask.errors import InputError, StorageError

_log = logging.getLogger("krr_dask")
_SUM = "sum:"


@dataclass(frozen=True)
class _Division(Record):
    """What a stage's files depend on, beyond the rows and the settings."""

    sample_places: Array = stored("sample_places")
    origin: Array = stored("origin")
    bound: Array = stored("bound")
    centers: Array = stored("region_centers")
    reaches: Array = stored("region_reaches")
    #: Names the folder of the files, so that those of a division that was lost are never taken for this one's.
    token: str = stored("token")


@dataclass(frozen=True)
class _SolvedRegion(Record):
    """The cells that a region's task solved, in the order of its file."""

    centers: Array = stored("centers")
    spreads: Array = stored("spreads")
    offsets: Array = stored("offsets")
    checksums: Array = stored("checksums")
    intercepts: Array = stored("intercepts")
    #: Which of the region's earlier cells they replace, if rows were added.
    replaced: Array = stored("replaced")


@dataclass(frozen=True)
class _EarlierCells:
    """The cells that a region had before rows were added."""

    centers: Array
    spreads: Array
    table: CellTable


@dataclass(frozen=True)
class _RegionWork:
    """What every region's task shares."""

    placing: Placing
    solver: CellSolver
    cell_size: int

    def _cut(self, records: Array) -> Iterator[tuple[Array, Array, float]]:
        """Yield the records of each new cell, with its centre and spread."""
        clusters = clustered(self.placing(records), self.cell_size)
        for members, center, spread in zip(
            members_of(clusters.labels), clusters.centers, clusters.spreads, strict=True
        ):
            yield records[members], center, spread

    def _grown(self, added: Array, earlier: _EarlierCells, labels: Array) -> Iterator[tuple[Array, Array, float]]:
        """Yield the same for the cells that gain rows. One that has become too large is cut again."""
        old_records = earlier.table.cells(np.unique(labels).tolist())
        for members, old in zip(members_of(labels), old_records, strict=True):
            yield from self._cut(np.vstack([self.placing.layout.as_input(old), added[members]]))

    def solved(self, file: RowFile, records: Array, earlier: _EarlierCells | None) -> tuple[_SolvedRegion, State]:
        labelled = self.placing.layout.labelled
        count = len(records)
        replaced = np.zeros(0, np.intp)
        cells = self._cut(records)
        if earlier is not None:
            labels = nearest(self.placing(records), earlier.centers)
            replaced = np.unique(labels)
            count += earlier.table.sizes[replaced].sum()
            cells = self._grown(records, earlier, labels)
        solved = np.empty((count, file.width))
        offsets = [0]
        summaries = []
        sums: State = {}
        for cell, center, spread in cells:
            cell = cell[np.argsort(cell[:, HELD_OUT], kind="stable")]
            fit = self.solver(cell)
            left_out = [] if fit.left_out is None else [fit.left_out]
            offsets.append(offsets[-1] + len(cell))
            solved[offsets[-2] : offsets[-1]] = np.hstack(
                [cell[:, :labelled], fit.coefficients, *left_out, cell[:, GROUP:]]
            )
            summaries.append((center, spread, fit.intercept))
            sums = add_states(sums, dict(fit.sums))
        centers, spreads, intercepts = map(np.array, zip(*summaries, strict=True))
        checksums = file.write(solved, np.array(offsets))
        return _SolvedRegion(centers, spreads, np.array(offsets), checksums, intercepts, replaced), sums


def _summary_file(file: RowFile) -> Location:
    return file.folder / "cells.npz"


def _solve_region(work: _RegionWork, file: RowFile, runs: RegionRuns, earlier: _EarlierCells | None) -> State:
    region, sums = work.solved(file, runs.read(), earlier)
    state = region.to_state() | {_SUM + name: value for name, value in sums.items()}
    _summary_file(file).write_arrays(state)
    return state


def _finished_region(file: RowFile) -> State | None:
    """Return the summary of a region that an earlier run solved, if its files are whole."""
    try:
        state = _summary_file(file).read_arrays()
    except StorageError:
        return None
    region = _SolvedRegion.from_state(state)
    return state if file.is_intact(region.offsets, region.checksums) else None


@dataclass(frozen=True)
class _Sizes(Record):
    rows: Array = stored("rows")


@dataclass(frozen=True)
class SolvedStage:
    stage: Stage
    solver: CellSolver
    #: What the cell solver sums, over the cells that were solved now.
    sums: State
    #: Those cells' solved records.
    solved: CellTable


def _next_records(
    block: Block, solver: CellSolver, weights: Array, additive: AdditivePart | None, only_held_out: bool
) -> Block:
    """Return solved records as input records whose targets are what the weighted left-out predictions leave."""
    solved, layout = block.X, solver.layout
    records = np.hstack([solved[:, : layout.labelled], solved[:, GROUP:]])
    f = weights * solved[:, GROUP - layout.targets : GROUP]
    if additive is not None:
        f += additive(solved[:, layout.X])
    records[:, layout.y], records[:, layout.w] = solver.unexplained(solved[:, layout.y], solved[:, layout.w], f)
    if only_held_out:
        records[:, layout.w] *= records[:, HELD_OUT]
    return block.replace(X=records, w=records[:, layout.w])


def residual_records(
    solved: SolvedStage, weights: Array, additive: AdditivePart | None, only_held_out: bool = False
) -> Rows:
    """Return the next stage's input, after one that validates and has these weights, and any part beside it."""
    step = partial(_next_records, solver=solved.solver, weights=weights, additive=additive, only_held_out=only_held_out)
    return solved.solved.as_rows().map(step, features=solved.stage.layout.input_width)


def where_files_are_seen(context: Context) -> Context:
    """Return the context, with the driver's threads in place of workers that cannot see its scratch folder."""
    # A probe must outlive the fit's own folder.
    if context.runner.sees(context.scratch.parent if context.journal.lasting else context.scratch):
        return context
    _log.warning(
        "The workers cannot see %s, so the cells are solved on the driver. Set work_dir to storage that they share.",
        context.scratch,
    )
    return replace(context, runner=context.runner.local)


def _divided(context: Context, records: Rows, solver: CellSolver, sizes: Sizes, seed: int) -> _Division:
    drawn = sample(context, records, sizes.sample_rows, seed).relevant()
    if len(drawn) == 0:
        raise InputError("Too few rows have weight to divide them into cells. Remove the rows of weight zero.")
    places = solver.kernel.places(drawn.X[:, solver.layout.X])
    with_weight = records.count * len(drawn) / min(sizes.sample_rows, records.count)
    regions = Regions.of(places, sizes.region_count(with_weight))
    few = places[:: -(-len(places) // 1000)]
    return _Division(few, regions.origin, regions.bound, regions.centers, regions.reaches, uuid.uuid4().hex[:12])


def _solved_regions(
    context: Context, folder: Location, records: Rows, work: _RegionWork, sizes: Sizes, earlier: Stage | None
) -> dict[int, State]:
    """Return the summary of each region that has rows, solving those that the folder lacks."""

    def file(region: int) -> RowFile:
        return RowFile(folder / f"region{region}", work.solver.solved_width)

    def before(region: int) -> _EarlierCells | None:
        if earlier is None:
            return None
        cells = earlier.partition.cells_of(region)
        table = earlier.table.subset(cells)
        known = earlier.partition.cells
        return _EarlierCells(known.centers[cells], known.spreads[cells], table.held() if table.in_memory else table)

    begun = [int(name.removeprefix("region")) for name in folder.names() if name.startswith("region")]
    states = context.runner.map(_finished_region, ((file(region),) for region in begun)) if begun else []
    finished = {region: state for region, state in zip(begun, states, strict=True) if state is not None}
    known = resumed(context, "regions", _Sizes)
    if known is not None and finished.keys() >= set(np.flatnonzero(known.rows).tolist()):
        return finished
    pieces = regrouped(context, folder / "pieces", records, work.placing, sizes.piece_rows)
    rows = pieces.region_sizes
    # The largest go first, so that all the threads finish together.
    waiting = [
        region for region in np.argsort(-rows, kind="stable").tolist() if rows[region] and region not in finished
    ]
    shared = context.runner.share(work)
    tasks = ((shared, file(region), pieces.runs(region), before(region)) for region in waiting)
    with context.progress.stage("cells"):
        context.progress.resumed(len(finished), "region")
        total = len(finished) + len(waiting)
        for region, state in zip(waiting, context.runner.stream(_solve_region, tasks, len(waiting) or 1), strict=True):
            finished[region] = state
            context.progress.update(f"region {len(finished):,} of {total:,}", len(finished) / total)
    context.record("regions", _Sizes(rows).to_state())
    context.journal.flush()
    pieces.folder.remove()
    return finished


def _assembled(folder: Location, states: dict[int, State], width: int) -> tuple[Cells, CellTable, Array, State]:
    """Return the solved cells in the order of their regions, their table and intercepts, and their sums."""
    numbers = sorted(states)
    regions = [_SolvedRegion.from_state(states[number]) for number in numbers]
    counts = [len(region.centers) for region in regions]
    centers, spreads, intercepts = (
        np.concatenate([getattr(region, name) for region in regions]) for name in ("centers", "spreads", "intercepts")
    )
    runs = [
        np.column_stack([np.full(count, source), region.offsets[:-1], region.offsets[1:], region.checksums])
        for source, (count, region) in enumerate(zip(counts, regions, strict=True))
    ]
    table = CellTable(tuple(RowFile(folder / f"region{number}", width) for number in numbers), np.vstack(runs), width)
    sums = (
        {name.removeprefix(_SUM): np.array(value) for name, value in states[number].items() if name.startswith(_SUM)}
        for number in numbers
    )
    return Cells(np.repeat(numbers, counts), centers, spreads, np.ones(1)), table, intercepts, reduce(add_states, sums)


def _folder(context: Context, token: str) -> Location:
    context.journal.flush()  # the token is in storage before any file that it names
    return context.scratch / "cells" / f"{context.scope}{token}"


def solve_stage(
    context: Context, records: Rows, solver: CellSolver, sizes: Sizes, noise: float, seed: int
) -> SolvedStage:
    """Divide the records into cells, and solve each. ``noise`` is the penalty over the mean weight of a row."""
    with context.progress.stage("regrouping"):
        division = once(context, "division", _Division, lambda inner: _divided(inner, records, solver, sizes, seed))
    regions = Regions.from_state(division.to_state())
    folder = _folder(context, division.token)
    work = _RegionWork(Placing(solver.kernel, solver.layout, regions), solver, sizes.cell_size)
    states = _solved_regions(context, folder, records, work, sizes, None)
    cells, table, intercepts, sums = _assembled(folder, states, solver.solved_width)
    # A region that no row chose is dropped, or it would attract places that it has no cell for.
    occupied, renumbered = np.unique(cells.regions, return_inverse=True)
    regions = regions.replace(centers=regions.centers[occupied], reaches=regions.reaches[occupied])
    stage = Stage(
        kernel=solver.kernel,
        layout=solver.layout,
        partition=Partition(regions, cells.replace(regions=renumbered)).calibrated(division.sample_places),
        table=table,
        intercepts=intercepts,
        alphas=solver.alphas.ravel(),
        noise=noise,
        cell_size=sizes.cell_size,
    )
    return SolvedStage(stage, solver, sums, table)


@dataclass(frozen=True)
class _Token(Record):
    token: str = stored("token")


def grow_stage(context: Context, earlier: Stage, added: Rows, solver: CellSolver, sizes: Sizes) -> SolvedStage:
    """Add records to the nearest cells of a stage, and solve just those cells again."""
    folder = _folder(context, once(context, "division", _Token, lambda _: _Token(uuid.uuid4().hex[:12])).token)
    partition = earlier.partition
    work = _RegionWork(Placing(solver.kernel, solver.layout, partition.regions), solver, earlier.cell_size)
    states = _solved_regions(context, folder, added, work, sizes, earlier)
    new, solved, intercepts, sums = _assembled(folder, states, solver.solved_width)
    replaced = [
        partition.cells_of(region).start + _SolvedRegion.from_state(state).replaced for region, state in states.items()
    ]
    kept = np.setdiff1d(np.arange(len(partition)), np.concatenate(replaced))
    old = partition.cells
    order = np.argsort(np.append(old.regions[kept], new.regions), kind="stable")

    def merged(before: Array, after: Array) -> Array:
        return np.concatenate([before[kept], after])[order]

    cells = old.replace(
        regions=merged(old.regions, new.regions),
        centers=merged(old.centers, new.centers),
        spreads=merged(old.spreads, new.spreads),
    )
    stage = replace(
        earlier,
        partition=Partition(partition.regions, cells),
        table=CellTable.joined([earlier.table.subset(kept), solved], earlier.table.width).subset(order),
        intercepts=merged(earlier.intercepts, intercepts[:, : earlier.layout.targets]),
    )
    return SolvedStage(stage, solver, sums, solved)
