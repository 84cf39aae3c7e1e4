"""What a job will take, from its first rows and its size, without fitting."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, cast

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, even_offsets
from krr_dask._ingest.blocks import block_rows
from krr_dask._ingest.parsing import Counts, parse
from krr_dask._ingest.read_in_place import held_bytes, stays_in_place
from krr_dask._ingest.sections import is_large
from krr_dask._ingest.source import Source
from krr_dask._jobs.cluster import local_size
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.earlier_model import earlier_model
from krr_dask._runtime.budget import PROCESS_BYTES, default_memory, parse_memory
from krr_dask._runtime.context import Context
from krr_dask._runtime.opening import open_context
from krr_dask._solvers.choice import METHODS
from krr_dask._solvers.method import Plan
from krr_dask._tables.coding import Coding
from krr_dask._tables.deriving import with_levels
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data
from krr_dask._tuning import folds
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.search import plan_tuning
from krr_dask.errors import InputError

#: The part of a process's size that is not yet taken while its input is read.
_UNCOMPILED_BYTES = 100e6


def _reading_bytes(job: Job) -> float:
    limit = job.settings.memory_limit
    free = default_memory() if limit is None else parse_memory(limit) - PROCESS_BYTES
    return max(free, 0) + _UNCOMPILED_BYTES


def open_sources(job: Job) -> tuple[Source, Source | None]:
    """Open the training and test files, and check them as far as their headers go."""
    keys = job.keys.data
    classifies = job.settings.classifies
    apart = job.location(keys.target["path"]) if isinstance(keys.target, dict) else None
    spare = _reading_bytes(job)
    train = Source(keys, job.location(keys.train), apart, classifies, spare=spare)
    train.require()
    if keys.test is None:
        return train, None
    test_apart = job.location(keys.test_target) if keys.test_target else None
    return train, Source(keys, job.location(keys.test), test_apart, classifies, train, spare)


def fold_scheme(job: Job, rows: int) -> folds.Scheme:
    """Return the folds for tuning, which follow the job's split: random, by group or by time."""
    assert job.search is not None
    cv = job.search.held_out(job.settings, rows)
    kind = job.keys.data.split_by[0]
    seed = job.keys.seed + 1

    def make(sample: Callable[[], Block]) -> folds.Folds:
        if kind == "random":
            return folds.by_position(cv, rows, seed, shuffle=True)
        keys = sample().key
        assert keys is not None
        return folds.by_key(cv, keys, seed, in_time=kind == "time")

    count = int(cv) if isinstance(cv, Integral) else 1
    return folds.Scheme(
        make=make,
        count=count,
        share=0.5 if kind == "time" and count > 1 else folds.training_share(cv, count),
        divided=kind != "time",
        identity=None if cv is None and kind == "random" else kind,
        split=cast(Literal["random", "group", "time"], kind),
        seed=seed,
    )


def outline(job: Job, source: Source) -> Data:
    """Return stand-in data for planning, which has the expected shape and the first rows in every block."""
    layout = source.layout([])
    levels: dict[str, list[str]] = {}
    part = parse(source, source.sample.first, layout, levels, Counts())
    coding = Coding([replace(column, levels=levels.get(column.name, [])) for column in layout.columns])
    seen = {
        column.name: Counter(np.array(column.levels, object)[code])
        for column, code in zip(coding.texts, part["codes"].T, strict=True)
    }
    kept = with_levels(coding, seen, job.settings.family.learned)
    X = kept.encode(
        part["numbers"],
        [np.minimum(code, len(column.levels) - 1) for column, code in zip(kept.texts, part["codes"].T, strict=True)],
    )
    X = X if sparse.issparse(X) else np.nan_to_num(X)
    count = max(1, round(source.expected_rows * (1 - (job.keys.data.test_fraction or 0))))
    offsets = even_offsets(count, min(block_rows(layout, levels), max(2048, count // 8)))
    width = X.nnz / max(X.shape[0], 1) if sparse.issparse(X) else None
    rows = Rows(
        [Block(0, X, part["y"], part["w"])] * (len(offsets) - 1), offsets, X.shape[1], part["y"].shape[1], width
    )
    classes = np.array(levels[layout.targets[0].name]) if job.settings.classifies else None
    return Data(rows, classes, find=kept.features_of, has_noise=bool(source.noise))


def _around_the_fit(job: Job, plan: Plan, source: Source) -> float:
    """Estimate the seconds to parse, to predict the test rows and to write."""
    shape = plan.request.shape
    share = job.keys.data.test_fraction or 0
    rows = shape.rows / (1 - share)
    cell = costs.TEXT_CELL if source.table.files[0].delimiter else costs.TYPED_CELL
    if is_large(source, source.layout([])):
        cell /= plan.request.threads
    reading = (shape.row_bytes / 8 + shape.outputs) * cell + shape.row_bytes * costs.SURVEY_BYTE / plan.request.threads
    predicting = plan.prediction_seconds(share * rows) / plan.request.threads
    return costs.JOB + rows * (reading + share * costs.TEST_ROW) + predicting


def plan_job(
    context: Context, job: Job, data: Data, source: Source, solver: str | None = None, start: WarmStart | None = None
) -> list[Plan]:
    """Return the plans for a job's fit or tuning, each with the time of the job's other stages added."""
    settings = job.settings if solver is None else job.settings.replace(solver=solver)
    context = replace(context, scratch=job.work)
    if job.search is None:
        plans = plan_fit(context, data, settings)
    else:
        plans = plan_tuning(context, data, settings, job.search, fold_scheme(job, data.rows.count), start)
    return [plan.longer_by(_around_the_fit(job, plan, source)) for plan in plans]


def expected_budget(context: Context, job: Job) -> Context:
    """Return the context with the job's workers in its budget, though none is started or asked."""
    if (keys := job.keys.cluster) is None:
        return context
    if keys.address or keys.manager:
        workers = keys.workers or 1
        threads = 1
        memory = 1e12
    else:
        workers, threads = local_size(keys)
        memory = parse_memory(keys.memory_limit) if keys.memory_limit else default_memory() / workers
    return replace(
        context, budget=replace(context.budget, workers=workers, worker_threads=threads, worker_limit=memory)
    )


@dataclass(frozen=True)
class Forecast:
    """What ``krr-dask plan`` shows."""

    rows: int
    features: int
    #: Disk for the parsed rows.
    staged: float
    chosen: Plan | None
    refusal: InputError | None
    #: Each solver's plan, or why it cannot be used.
    alternatives: dict[str, Plan | str]
    remark: str | None


def forecast(job: Job) -> Forecast:
    """Plan a job with every solver, from its first rows and its size."""
    source = open_sources(job)[0]
    data = outline(job, source)
    earlier = earlier_model(job)
    start = earlier.start(Coding(source.layout([]).columns)) if earlier else None
    found: dict[str, Plan | InputError] = {}
    with open_context(job.settings.memory_limit, PROCESS_BYTES) as context:
        for solver in dict.fromkeys((*METHODS, job.settings.solver)):
            try:
                found[solver] = plan_job(expected_budget(context, job), job, data, source, solver, start)[0]
            except InputError as error:
                found[solver] = error
    requested = found[job.settings.solver]
    cluster = job.keys.cluster
    others: dict[str, Plan | str] = {}
    for solver in METHODS:
        plan = found[solver]
        others[solver] = plan if isinstance(plan, Plan) else str(plan)
    remark = None
    if cluster and (cluster.address or cluster.manager):
        remark = (
            f"The cluster was not asked: this assumes {cluster.workers or 1} worker(s) of one thread and ample memory."
        )
    chosen, refusal = (requested, None) if isinstance(requested, Plan) else (None, requested)
    staged = data.rows.count * (data.rows.row_bytes + 24) / (1 - (job.keys.data.test_fraction or 0))
    layout = source.layout([])
    if stays_in_place(source, layout, held_bytes(source, layout), expected_budget(context, job).budget, job.work):
        staged = 0
    return Forecast(data.rows.count, data.rows.features, staged, chosen, refusal, others, remark)
