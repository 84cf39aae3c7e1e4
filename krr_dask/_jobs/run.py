"""One job, from its files to its output folder."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._formats.identity import DATA_KEYS, counted_keys, kernel_identity, search_identity, settings_identity
from krr_dask._formats.json_record import plain
from krr_dask._ingest.read_in_place import beside_readers
from krr_dask._ingest.readers import Readers
from krr_dask._ingest.reading import ingest
from krr_dask._ingest.source import Source
from krr_dask._jobs import job_plan
from krr_dask._jobs.config.idle import warn_of_idle_keys
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.dataset import Dataset, make_dataset
from krr_dask._jobs.earlier_model import EarlierModel, earlier_model
from krr_dask._jobs.fitted import keep_fit, kept_fit
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.outputs import finished, require_room
from krr_dask._jobs.report.baselines import Baselines, fit_baselines
from krr_dask._jobs.report.evaluate import Evaluation, learned_interval
from krr_dask._jobs.report.explanation import Explanation, explained, training_sample
from krr_dask._jobs.report.maps import Maps, make_maps
from krr_dask._jobs.report.page import render_report
from krr_dask._jobs.report.summary import FORMAT as SUMMARY_FORMAT
from krr_dask._jobs.report.summary import JobSummary, PlanSummary, write_summary
from krr_dask._jobs.report.variogram import Variogram, make_variogram
from krr_dask._jobs.timing import Stopwatch, Times
from krr_dask._model.model import Model
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._runtime.progress import Progress
from krr_dask._runtime.stages import Kept, once
from krr_dask._settings import Settings
from krr_dask._solvers.method import Plan
from krr_dask._storage.manifest import Interface
from krr_dask._storage.model_settings import describe_settings
from krr_dask._storage.model_store import save_model
from krr_dask._tables.cells import note
from krr_dask._tables.coding import Coding
from krr_dask._tables.writers import fits_one_file, write_tables
from krr_dask._training.problem import Data, begun
from krr_dask._tuning.known_noise import fit
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.search import tune
from krr_dask._types import State
from krr_dask._version import __version__

#: The format of the blocks in a work folder.
FORMAT = 1
_log = logging.getLogger("krr_dask")
_PATHS = frozenset({"train", "test", "test_target"})
#: Below this size, reading all the data is quicker than planning twice.
_LARGE_BYTES = 20e6
#: What a task needs to hash a file, most of it a remote store's buffer.
_DIGEST_BYTES = 60e6


def reading_key(job: Job) -> str:
    """Return a key that is equal for jobs that parse the same files in the same way."""
    return digest(job.keys.data.model_dump(exclude={"test_fraction"}), job.settings.classifies)


@dataclass(frozen=True)
class JobInputs:
    """A job's opened training and test files."""

    job: Job
    train: Source
    test: Source | None
    #: Remembers digests through a batch.
    known: dict[str, str]
    earlier: EarlierModel | None = None

    def start(self, coding: Coding) -> WarmStart | None:
        """Return what the learned kernel starts from, for rows of this coding."""
        return self.earlier.start(coding) if self.earlier else None

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.test) if source]

    @property
    def files(self) -> list[Location]:
        return [file.location for source in self.sources for file in source.table.files]

    @cached_property
    def is_large(self) -> bool:
        return self.train.table.stored_bytes() > _LARGE_BYTES

    def _fingerprints(self) -> list[list[str] | None]:
        if not self.is_large:
            return [source.fingerprint() if source else None for source in (self.train, self.test)]
        with open_context(self.job.settings.memory_limit, PROCESS_BYTES) as context:
            tables = [table for source in self.sources for table in source.tables]
            readers = Readers(context, tables, _DIGEST_BYTES, "fingerprints")
            return [source.fingerprint(readers.stream) if source else None for source in (self.train, self.test)]

    def content(self) -> str:
        """Return a digest of the files' bytes and of how they are parsed.

        The first call takes it, on any active cluster.
        """
        job = self.job
        versions = [list(table.versions.values()) for source in self.sources for table in source.tables]
        key = digest(reading_key(job), versions)
        if key not in self.known:
            keys = counted_keys(job.keys.data, DATA_KEYS, _PATHS | {"test_fraction"})
            keys["target"] = None if isinstance(keys["target"], dict) else keys["target"]
            self.known[key] = digest(FORMAT, keys, job.settings.classifies, self._fingerprints())
        return self.known[key]


def open_inputs(job: Job, known: dict[str, str]) -> JobInputs:
    """Open a job's files, and refuse what can be refused before they are parsed."""
    inputs = JobInputs(job, *job_plan.open_sources(job), known, earlier_model(job))
    describe_settings(job.settings)
    warn_of_idle_keys(job, any(source.reads_text for source in inputs.sources))
    if inputs.is_large:  # refuse a hopeless budget at once
        with open_context(job.settings.memory_limit, PROCESS_BYTES) as context:
            outline = job_plan.outline(job, inputs.train)
            job_plan.plan_job(job_plan.expected_budget(context, job), job, outline, inputs.train)
    else:
        inputs.content()
    return inputs


def job_identity(job: Job, inputs: JobInputs) -> dict[str, str]:
    """Return the digests of a job's data and of its settings, by which its results are known."""
    search = job.search and search_identity(job.search)
    keys = job.keys
    settings = [settings_identity(job.settings), search, keys.seed, keys.data.test_fraction, keys.interval]
    # A finished job stays finished when the model that it started from is replaced or removed.
    is_warm = ["warm start"] if job.kernel_from else []
    return {"data": inputs.content(), "settings": digest(*settings, *is_warm)}


def earlier_result(job: Job, inputs: JobInputs, force: bool) -> JobSummary | None:
    """Return the metrics of a finished job, or None if the job is to run. Raise if it may not run."""
    data = job.keys.data
    targets = data.test_target, data.target["path"] if isinstance(data.target, dict) else None
    require_room(job.output, inputs.files + [job.location(path) for path in targets if path])
    return None if force else finished(job.output, lambda: job_identity(job, inputs))


def read_dataset(base: Context, job: Job, inputs: JobInputs, shared: Location) -> tuple[Dataset, list[int], float]:
    """Return the rows, the sizes of the training file's parsed blocks, and a thread's memory for reading them."""
    with base.checkpointed(shared / f"data-{inputs.content()}", keep=True) as context:
        train = ingest(context, inputs.train, context.scratch / "train")
        test = ingest(context, inputs.test, context.scratch / "test", train) if inputs.test else None
        reader_bytes = max(data.reader_bytes for data in (train, test) if data)
        with beside_readers(context, reader_bytes) as reading:
            dataset = make_dataset(reading, job.keys.data, job.keys.seed, train, test, job.settings.family.learned)
    rows = dataset.train.rows
    tested = f", testing on {dataset.test.count:,}" if dataset.test else ""
    _log.info("Training on %s rows of %s features%s.", f"{rows.count:,}", f"{rows.features:,}", tested)
    return dataset, train.sizes.tolist(), reader_bytes


def train_model(context: Context, job: Job, data: Data, plan: Plan, start: WarmStart | None = None) -> Model:
    if job.search is None:
        return fit(context, data, job.settings, [plan])
    return tune(context, data, job.settings, job.search, job_plan.fold_scheme(job, data.rows.count), [plan], start)


def _plan_and_folder(
    job: Job, identity: dict[str, str], data: Data, plans: list[Plan], sizes: list[int], start: WarmStart | None
) -> tuple[Plan, Location]:
    """Choose the plan, by preference one that an earlier run began, and return it with its checkpoints' folder."""
    code = job.settings.family.precomputed or kernel_identity(data.kernel(job.settings), data.rows.block(0).X)
    if start is not None:
        code = digest(code, start.identity)

    def folder(plan: Plan) -> Location:
        return job.work / f"fit-{digest(identity, code, plan.method.name, plan.route, sizes)}"

    plan = begun(plans, folder)
    if not folder(plan).exists() and any(name.startswith("fit-") for name in job.work.names()):
        _log.info("The unfinished work in %s is for other data, settings or solver route, and is set aside.", job.work)
    return plan, folder(plan)


def _estimator(settings: Settings) -> Any:
    kind = "KernelClassifier" if settings.classifies else "KernelRegressor"
    if settings.family.learned:
        return f"Auto{kind}"
    return "KernelRidge" if settings.is_ridge and not settings.classifies else kind


def _interface(job: Job, dataset: Dataset, identity: dict[str, str]) -> Interface:
    """Describe the model's input and output, as yet without intervals."""
    columns = dataset.coding.columns
    return Interface(
        estimator=_estimator(job.settings),
        parameters={},
        flat=len(dataset.targets) == 1,
        feature_names=None if any(c.kind == "vector" for c in columns) else [c.name for c in columns],
        coding=dataset.coding.to_json(),
        targets=dataset.targets,
        interval=None,
        job=identity,
    )


@dataclass(frozen=True)
class _JobResult:
    """All that a job's outputs are written from."""

    dataset: Dataset
    plan: Plan
    model: Model
    evaluation: Evaluation | None
    maps: Maps | None
    variogram: Variogram | None
    explanation: Explanation
    interface: Interface


def _fitted_model(
    context: Context, train: Callable[[], Model], interface: Interface, watch: Stopwatch, notes: list[str]
) -> Model:
    """Return the model that an earlier run kept, or else fit one and keep it."""
    model = kept_fit(context)
    if model is None:
        earlier_notes = len(notes)
        with watch.fitting():
            model = train()
        keep_fit(context, model, interface.to_json(), notes[earlier_notes:])
    return model


def _once_if_any(context: Context, name: str, kind: type[Kept], make: Callable[[Context], Kept | None]) -> Kept | None:
    def made(inner: Context) -> State:
        record = make(inner)
        return {} if record is None else record.to_state()

    return kind.if_in(context.once(name, made))


def _tested(context: Context, job: Job, dataset: Dataset, plan: Plan, model: Model, interface: Interface) -> _JobResult:
    """Score the model and its baselines on any test rows, and make the report's maps and explanation."""
    sample = cache(partial(training_sample, context, model, dataset))
    evaluation = None
    intervals: dict[str, Any] = {"interval": learned_interval(model, job.keys.interval)}
    if dataset.test:
        with context.progress.stage("baselines"):
            baselines = once(context, "baselines", Baselines, lambda _: fit_baselines(model, sample()))
        evaluation = Evaluation(context, model, dataset, baselines, job.keys.interval)
        intervals["interval"] = evaluation.interval
        if evaluation.scaled_interval is not None:
            intervals["scaled_interval"] = evaluation.scaled_interval
    with context.progress.stage("report"):
        maps = _once_if_any(context, "maps", Maps, lambda inner: make_maps(inner, model, dataset))
        variogram = _once_if_any(context, "variogram", Variogram, lambda inner: make_variogram(inner, model, dataset))
        state = context.once("explanation", lambda inner: explained(inner, model, dataset, sample()).to_state())
    explanation = Explanation.from_state(state)
    return _JobResult(
        dataset, plan, model, evaluation, maps, variogram, explanation, interface.model_copy(update=intervals)
    )


def _write_model_and_predictions(context: Context, output: Location, result: _JobResult, lease: Lease) -> None:
    with context.progress.stage("writing"):
        lease.confirm()
        context.journal.flush()
        save_model(output / "model.zarr", result.model, result.interface.to_json(), context.runner)
        # metrics.json marks a finished job, so it goes before the other files change, and comes back last.
        for name in ("metrics.json", "predictions.parquet"):
            (output / name).remove()
        if result.evaluation:
            if not fits_one_file(*result.evaluation.shape, context.budget.driver):
                note("So many test rows and outputs may pass memory_limit while predictions.parquet is written.")
            tables = result.evaluation.tables()
            draft = output / ".predictions.draft"
            write_tables(output / "predictions.parquet", "parquet", tables, draft, context.budget.driver)


def _test_values(evaluation: Evaluation | None) -> dict[str, Any]:
    if evaluation is None:
        return {"baselines": {}}
    return vars(evaluation.scores) | {
        "baseline_rows": evaluation.baselines.rows,
        "test_rows": evaluation.digest,
        "repeated_test_rows": evaluation.repeats,
        "new_rows": evaluation.new_rows,
    }


def _summary(progress: Progress, result: _JobResult, times: Times, notes: list[str]) -> JobSummary:
    model = result.model
    dataset = result.dataset
    plan = result.plan.cost
    values = model.facts.model_dump(exclude_unset=True) | {
        "format": SUMMARY_FORMAT,
        "version": __version__,
        "job": result.interface.job,
        "residual": np.max(np.array(model.facts.residual, float)),
        "duality_gap": np.max(np.array(model.facts.duality_gap, float)),
        "resumed_from": progress.resumed_from,
        "alpha": model.alpha.tolist() if len(set(model.alpha)) > 1 else float(model.alpha[0]),
        "gamma": model.settings.gamma,
        "length_scale": model.settings.length_scale,
        "n_features": model.features,
        "n_test": 0 if dataset.test is None else dataset.test.count,
        "dropped_rows": dataset.counts["dropped"],
        "filled_rows": dataset.counts["filled"],
        "interval": result.interface.interval,
        "scaled_interval": result.interface.scaled_interval,
        "plan": PlanSummary(
            memory=plan.memory,
            worker_memory=plan.worker_memory,
            disk=plan.disk,
            passes=round(plan.passes),
            seconds=plan.seconds,
        ),
        "notes": notes,
        "importances": result.explanation.importances,
    }
    return JobSummary.model_validate(plain(values | times.to_json() | _test_values(result.evaluation)))


def _write_records(job: Job, result: _JobResult, summary: JobSummary) -> None:
    sample = result.evaluation.sample if result.evaluation else None
    report = render_report(
        job, result.model, result.dataset, summary, sample, result.maps, result.variogram, result.explanation
    )
    (job.output / "job.yaml").write(job.text().encode())
    (job.output / "report.html").write(report.encode())
    write_summary(job.output / "metrics.json", summary)


def run_job(
    job: Job, inputs: JobInputs, lease: Lease, shared: Location, shares_tiles: bool, notes: list[str]
) -> JobSummary:
    """Fit, test and publish. Parsed data goes under ``shared``; ``notes`` gathers the warnings meanwhile."""
    identity = job_identity(job, inputs)
    with open_context(job.settings.memory_limit, PROCESS_BYTES) as base, ExitStack() as stack:
        times_file = shared / f"data-{inputs.content()}" / f"times-{digest(identity, job.output.name)}.json"
        watch = Stopwatch(times_file, base.progress)
        base.runner.require(shared)
        base.runner.require(job.work)
        dataset, sizes, reader_bytes = read_dataset(base, job, inputs, shared)
        base = stack.enter_context(beside_readers(base, reader_bytes))
        start = inputs.start(dataset.coding)
        plans = job_plan.plan_job(base, job, dataset.train, inputs.train, start=start)
        plan, folder = _plan_and_folder(job, identity, dataset.train, plans, sizes, start)
        base = dataclasses.replace(base, shared_tiles=shared / f"tiles-{inputs.content()}" if shares_tiles else None)
        with base.checkpointed(folder, keep=True) as context:
            interface = _interface(job, dataset, identity)
            model = _fitted_model(
                context, lambda: train_model(context, job, dataset.train, plan, start), interface, watch, notes
            )
            model = model.with_facts(roles=inputs.train.roles)
            result = _tested(context, job, dataset, plan, model, interface)
            _write_model_and_predictions(context, job.output, result, lease)
        summary = _summary(base.progress, result, watch.times(), notes)
        _write_records(job, result, summary)
        watch.discard()
    return summary
