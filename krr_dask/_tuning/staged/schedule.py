"""What a staged fit will do, and how long that takes: by default, or as much as fits into a time limit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from krr_dask import _costs as costs
from krr_dask._plan.shape import Request, Shape
from krr_dask._records import Record, stored
from krr_dask._solvers.local.additive import MOST_FEATURES, MOST_ROWS
from krr_dask._solvers.local.scores import has_stages, starts_by_newton
from krr_dask._solvers.local.sizes import Sizes, default_cell_size
from krr_dask._tuning.learned import planning
from krr_dask._tuning.learned.adam import ROUND
from krr_dask._tuning.learned.design import FEW_ROWS
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.effort import EFFORTS, THREE_FORMS, warm_steps
from krr_dask._tuning.learned.pool import pool_rows

#: The rows that are held out: at most this share, and this many.
_HELD_OUT_SHARE, HELD_OUT_ROWS = 0.15, 6000
#: Penalties are tried on so many cells of so many rows.
TRIAL_CELLS, TRIAL_ROWS = 12, 500
#: A global part is tried on the first number of rows. If it helps it is fitted on the second, which is all that so few
#: centres gain from.
_GLOBAL_CENTERS, TRIED_GLOBAL_ROWS, GLOBAL_ROWS = 500, 80_000, 400_000
#: Fewer cells than this see far enough without it.
_CELLS_FOR_GLOBAL_PART = 16
#: A table is learned from at its full density once it has this many times the rows of the sample.
_DENSER = 2
#: The passes of a stage that only fetch a few rows, such as its sample and its trial cells.
_PASSES = 6
#: Under a time limit, the fit is planned to take at most this share of it.
_PLANNED_SHARE = 0.8


def held_out_share(rows: int) -> float:
    return min(_HELD_OUT_SHARE, HELD_OUT_ROWS / rows)


def _term_count(request: Request) -> int:
    return len(EFFORTS[request.settings.effort].in_stages(request.shape.features, 0).forms)


def with_learned_terms(request: Request) -> Shape:
    """Return the shape with the costs of the terms that will be learned. The kernel that stands in has three."""
    kernel = request.shape.kernel
    share = _term_count(request) / len(THREE_FORMS)
    kernel = replace(kernel, entry_seconds=share * kernel.entry_seconds, place_width=round(share * kernel.place_width))
    return replace(request.shape, kernel=kernel)


@dataclass(frozen=True)
class Schedule(Record):
    cell_size: int = stored("cell_size")
    #: The most stages of cells, and the centres of a global part, which may be none.
    stages: int = stored("stages")
    global_centers: int = stored("global_centers")
    #: The steps of learning each kernel: on a uniform sample, and then on neighbourhoods at the full density.
    steps: int = stored("steps")
    dense_steps: int = stored("dense_steps")
    has_additive_part: bool = stored("has_additive_part")
    #: The share of the rows that is fitted.
    share: float = stored("share", 1.0)

    @property
    def trial_cells(self) -> int:
        return TRIAL_CELLS * (2 if self.dense_steps else 1)

    @classmethod
    def by_default(cls, request: Request) -> "Schedule":
        shape, settings = request.shape, request.settings
        effort = EFFORTS[settings.effort]
        cell_size = settings.cell_size or default_cell_size(shape)
        is_denser = shape.rows > _DENSER * pool_rows(shape.rows, shape.features) >= 20 * TRIAL_ROWS
        is_least_squares = has_stages(settings) and not starts_by_newton(settings, shape.outputs)
        has_global_part = is_least_squares and shape.rows > _CELLS_FOR_GLOBAL_PART * cell_size
        return cls(
            cell_size=cell_size,
            stages=effort.stages if has_stages(settings) else 1,
            global_centers=(settings.n_components or _GLOBAL_CENTERS) if has_global_part else 0,
            steps=_whole_rounds(effort.steps / 2) if is_denser else effort.steps,
            dense_steps=effort.steps if is_denser else 0,
            has_additive_part=has_stages(settings) and shape.rows > cell_size and shape.features <= MOST_FEATURES,
        )

    def after(self, start: WarmStart | None, request: Request) -> "Schedule":
        """Return the schedule for a warm start: a few steps, and only the parts that the earlier model had kept."""
        if start is None:
            return self
        steps = 0 if self.dense_steps else warm_steps(self.steps, request.shape.rows <= FEW_ROWS)
        warm = self.replace(
            steps=steps,
            dense_steps=warm_steps(self.dense_steps, is_small=False),
            stages=min(self.stages, len(start.kernels)),
        )
        if not start.is_staged:
            return warm
        return warm.replace(
            global_centers=self.global_centers if start.has_global_part else 0,
            has_additive_part=self.has_additive_part and start.has_additive_part,
        )

    def stage_seconds(self, request: Request) -> float:
        """Return the time of one stage, from learning its kernel to scoring it."""
        shape = with_learned_terms(request)
        batches = planning.step_seconds(request, _term_count(request)) * 2 / min(2, request.budget.threads)
        placing = pool_rows(shape.rows, shape.features) * shape.kernel.place_width * costs.PLACE / 2 / ROUND
        learning = (batches + placing) * (self.steps + self.dense_steps)
        fitted = replace(shape, rows=max(1, round(self.share * shape.rows)))
        reading = _PASSES * shape.rows * (costs.RECORD + (0 if shape.in_memory else shape.row_bytes * costs.ROW_BYTE))
        searching = shape.rows * shape.kernel.place_width * costs.PLACE
        is_validated = has_stages(request.settings)
        factorisations = 2 if is_validated else 2 * shape.work.final_solves
        if starts_by_newton(request.settings, shape.outputs):
            factorisations += costs.SMOOTH_SOLVES / min(self.stages, costs.EXPECTED_STAGES)
        trials = Sizes(replace(shape, rows=self.trial_cells * TRIAL_ROWS), TRIAL_ROWS, 1).seconds(5 * factorisations)
        sizes = Sizes(fitted, self.cell_size, 1)
        cells = sizes.seconds(factorisations)
        if not is_validated:
            cells += factorisations * fitted.rows / self.cell_size * costs.CELL_NEWTON_STEP
        scoring = sizes.prediction_seconds(held_out_share(shape.rows) * shape.rows)
        return learning + trials / request.budget.threads + (reading + searching + cells + scoring) / request.threads

    def other_seconds(self, request: Request) -> float:
        """Return the time of the global part, and of what precedes and follows the stages."""
        shape = with_learned_terms(request)
        m = self.global_centers
        entries = m * shape.kernel.entry_seconds
        summed = min(shape.rows, (TRIED_GLOBAL_ROWS + GLOBAL_ROWS) / 2) * (entries + 2 * m * m / costs.FLOPS)
        passes = shape.rows * (entries + shape.row_bytes * (costs.SURVEY_BYTE + 3 * costs.ROW_BYTE))
        additive = min(self.share * shape.rows, MOST_ROWS) * costs.ADDITIVE_ROW if self.has_additive_part else 0
        return costs.STAGED_FIT + (summed + passes + additive) / request.threads

    def expected_stages(self, request: Request) -> float:
        """Return the stages to plan for. Most tables stop after one or two, and the last that is tried costs too."""
        return min(self.stages, costs.EXPECTED_STAGES) if request.settings.time_limit is None else self.stages

    def seconds(self, request: Request) -> float:
        return self.other_seconds(request) + self.expected_stages(request) * self.stage_seconds(request)

    def left_out(self, full: "Schedule") -> list[str]:
        """Return what this schedule leaves out of another, in words."""
        is_left_out = {
            f"{1 - self.share:.0%} of the rows": self.share < 1,
            f"cells of {full.cell_size:,} rows, for ones of {self.cell_size:,}": self.cell_size < full.cell_size,
            "the global part": self.global_centers < full.global_centers,
            "learning at the full density": self.dense_steps == 0 < full.dense_steps,
            "some steps of learning": self.steps < full.steps or 0 < self.dense_steps < full.dense_steps,
        }
        return [words for words, is_so in is_left_out.items() if is_so]


def _whole_rounds(steps: float) -> int:
    return ROUND * max(1, round(steps / ROUND))


def _from_most_to_least(request: Request, largest_cell: int) -> Iterator[Schedule]:
    """Yield schedules in falling order of their time, each giving up what is worth least."""
    usual = Schedule.by_default(request)
    fixed_size = request.settings.cell_size

    def scaled(steps: float, cells: float, stages: int) -> Schedule:
        size = min(round(cells * usual.cell_size), max(largest_cell, usual.cell_size))
        return usual.replace(
            cell_size=fixed_size or size,
            stages=1 if usual.stages == 1 else stages,
            steps=_whole_rounds(steps * usual.steps),
            dense_steps=usual.dense_steps and _whole_rounds(steps * usual.dense_steps),
        )

    for richer in ((8, 4, 5), (6, 3, 4), (4, 2.5, 4), (3, 2, 3), (2, 1.5, 3), (1.5, 1, 3), (1, 1, 3), (1, 1, 2)):
        yield scaled(*richer)
    for poorer in ((0.5, 0.5, 2), (0.5, 0.5, 1)):
        yield scaled(*poorer).replace(global_centers=0)
    least = scaled(0.3, 0.4, 1).replace(global_centers=0, dense_steps=0)
    for share in (1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001):
        if share == 1 or share * request.shape.rows >= 2 * HELD_OUT_ROWS:
            yield least.replace(share=share)


def within(request: Request, seconds: float, largest_cell: int, start: WarmStart | None = None) -> Schedule:
    """Return the richest schedule that is expected to end in so many seconds, or else the poorest."""
    for afresh in _from_most_to_least(request, largest_cell):
        schedule = afresh.after(start, request)
        if schedule.seconds(request) <= _PLANNED_SHARE * seconds:
            break
    return schedule
