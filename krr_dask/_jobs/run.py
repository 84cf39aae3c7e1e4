"""One job, from its files to its output folder."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from krr_dask._data.location import Location
from krr_dask._data.rows import Block
from krr_dask._formats.identity import DATA_KEYS, counted_keys, search_identity, settings_identity
from krr_dask._jobs import planning
from krr_dask._jobs.config import Job
from krr_dask._jobs.dataset import Dataset, make_dataset
from krr_dask._jobs.evaluate import Evaluation
from krr_dask._jobs.ingest import ingest
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.report import render_report
from krr_dask._jobs.source import Source
from krr_dask._model.model import Model
from krr_dask._plan.sizes import Plan
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.opening import open_context
from krr_dask._solvers.exact import kernel_identity
from krr_dask._storage.model_store import describe_settings, plain, read_manifest, save_model
from krr_dask._tables.writers import write_tables
from krr_dask._training.fit import fit
from krr_dask._tuning import folds
from krr_dask._tuning.search import tune
from krr_dask._version import __version__
from krr_dask.errors import InputError

#: Of metrics.json, and of the blocks in a work folder.
FORMAT = 1
_log = logging.getLogger("krr_dask")
_OUTPUTS = ("job.yaml", "metrics.json", "predictions.parquet", "report.html")
_PATHS = frozenset({"train", "test", "test_target"})
#: Below this size, reading all the data is quicker than planning twice.
_LARGE_BYTES = 20e6


def reading_key(job: Job) -> str:
    """Equal for jobs that parse the same files in the same way."""
    return digest(job.keys.data.model_dump(exclude={"test_fraction"}), job.settings.classifies)


@dataclass(frozen=True)
class Inputs:
    train: Source
    test: Source | None
    #: A digest of the files' bytes and of how they are parsed.
    content: str


def open_inputs(job: Job, known: dict[str, str]) -> Inputs:
    """``known`` remembers digests through a batch."""
    train, test = planning.open_sources(job)
    describe_settings(job.settings)
    if train.table.stored_bytes() > _LARGE_BYTES:  # refuse a hopeless budget at once
        with open_context(job.settings.memory_limit, PROCESS_BYTES) as context:
            planning.plan_job(planning.expected_budget(context, job), job, planning.outline(job, train))
    if (key := reading_key(job)) not in known:
        keys = counted_keys(job.keys.data, DATA_KEYS, _PATHS | {"test_fraction"})
        keys["target"] = None if isinstance(keys["target"], dict) else keys["target"]
        known[key] = digest(
            FORMAT, keys, job.settings.classifies, [source and source.fingerprint() for source in (train, test)]
        )
    return Inputs(train, test, known[key])


def _identity(job: Job, inputs: Inputs) -> dict[str, str]:
    search, keys = job.search and search_identity(job.search), job.keys
    return {
        "data": inputs.content,
        "settings": digest(settings_identity(job.settings), search, keys.seed, keys.data.test_fraction, keys.interval),
    }


def finished(job: Job, inputs: Inputs, force: bool) -> dict[str, Any] | None:
    """The metrics of this very job if it has finished. Raises if the folder holds another's model."""
    model, record, identity = job.output / "model.zarr", job.output / "metrics.json", _identity(job, inputs)
    if not model.exists():
        if not force and (taken := [name for name in _OUTPUTS if (job.output / name).exists()]):
            raise InputError(
                f"{job.output} holds {', '.join(taken)} but no model. Choose another output, or replace "
                "them with --force."
            )
        return None
    try:
        stored = read_manifest(model)["interface"].get("job", {})
    except InputError:
        if all(name.startswith(("arrays-", ".")) for name in model.names()):  # its first write was cut short
            return None
        raise
    if force:
        return None
    if stored != identity:
        changed = " and ".join(part for part in identity if stored.get(part) != identity[part])
        raise InputError(
            f"{job.output} holds a finished model, made from other {changed}. Run with --force to replace it, or "
            "choose another output."
        )
    try:
        metrics = json.loads(record.read())
    except (FileNotFoundError, ValueError):  # stopped between the model and its metrics
        return None
    return metrics if metrics.get("job") == identity else None


def _train(context: Context, job: Job, dataset: Dataset) -> Model:
    if job.search is None:
        return fit(context, dataset.train, job.settings)
    cv, kind, seed = job.search.cv, job.keys.data.split_by[0], job.keys.seed

    def make_folds(sample: Callable[[], Block]) -> folds.Folds:
        if kind == "random":
            return folds.by_position(cv, dataset.train.rows.count, seed + 1, shuffle=True)
        keys = sample().key
        assert keys is not None
        return folds.by_key(cv, keys, seed + 1, in_time=kind == "time")

    identity = None if cv is None and kind == "random" else kind
    return tune(context, dataset.train, job.settings, job.search, make_folds, identity, planning.fold_count(job))


def _interface(job: Job, dataset: Dataset, evaluation: Evaluation | None, identity: dict[str, str]) -> dict[str, Any]:
    settings, margins = job.settings, None if evaluation is None else evaluation.margins
    return {
        "estimator": "KernelClassifier"
        if settings.classifies
        else "KernelRidge"
        if settings.is_ridge
        else "KernelRegressor",
        "parameters": {},
        "flat": len(dataset.targets) == 1,
        "feature_names": None
        if any(c.kind == "vector" for c in dataset.coding.columns)
        else [c.name for c in dataset.coding.columns],
        "coding": dataset.coding.to_json(),
        "targets": dataset.targets,
        "interval": None if margins is None else {"level": job.keys.interval, "margin": margins[2].tolist()},
        "job": identity,
    }


def _metrics(context: Context, model: Model, dataset: Dataset, plan: Plan, interface: dict[str, Any]) -> dict[str, Any]:
    facts = {name: value for name, value in model.facts.items() if name != "history"}
    return facts | {
        "format": FORMAT,
        "version": __version__,
        "job": interface["job"],
        "residual": max(facts["residual"]),
        "duality_gap": max(facts["duality_gap"]),
        "resumed_from": context.progress.resumed_from,
        "alpha": model.alpha.tolist() if len(set(model.alpha)) > 1 else float(model.alpha[0]),
        "gamma": model.settings.gamma,
        "length_scale": model.settings.length_scale,
        "n_features": model.features,
        "n_test": 0 if dataset.test is None else dataset.test.count,
        "dropped_rows": dataset.counts["dropped"],
        "filled_rows": dataset.counts["filled"],
        "interval": interface["interval"],
        "plan": {name: getattr(plan, name) for name in ("memory", "worker_memory", "disk", "passes", "seconds")},
    }


def run_job(
    job: Job, inputs: Inputs, lease: Lease, shared: Location, shares_tiles: bool, notes: list[str]
) -> dict[str, Any]:
    """Fit, test and publish. Parsed data goes under ``shared``; ``notes`` gathers the warnings meanwhile."""
    identity, started = _identity(job, inputs), time.monotonic()
    with open_context(job.settings.memory_limit, PROCESS_BYTES) as base:
        base.runner.require(shared)
        base.runner.require(job.work)
        with base.checkpointed(shared / f"data-{inputs.content}", keep=True) as context:
            train = ingest(context, inputs.train, context.scratch / "train")
            test = ingest(context, inputs.test, context.scratch / "test", train) if inputs.test else None
            dataset = make_dataset(context, job.keys.data, job.keys.seed, train, test)
        rows = dataset.train.rows
        _log.info(
            "Training on %s rows of %s features%s.",
            f"{rows.count:,}",
            f"{rows.features:,}",
            f", testing on {dataset.test.count:,}" if dataset.test else "",
        )
        plan = planning.plan_job(base, job, dataset.train)
        code = job.settings.kernel == "precomputed" or kernel_identity(
            job.settings.make_kernel(rows.features), rows.block(0).X
        )
        folder = job.work / f"fit-{digest(identity, code, plan.solver, plan.route, train.sizes.tolist())}"
        if not folder.exists() and any(name.startswith("fit-") for name in job.work.names()):
            _log.info(
                "The unfinished work in %s is for other data, settings or solver route, and is set aside.", job.work
            )
        base = dataclasses.replace(base, shared_tiles=shared / f"tiles-{inputs.content}" if shares_tiles else None)
        with base.checkpointed(folder, keep=True) as context:
            fit_started = time.monotonic()
            model = _train(context, job, dataset)
            fit_seconds = time.monotonic() - fit_started
            evaluation = Evaluation(context, model, dataset, job.keys.interval) if dataset.test else None
            interface = _interface(job, dataset, evaluation, identity)
            metrics = _metrics(context, model, dataset, plan, interface)
            # metrics.json marks a finished job, so it goes first and comes back last.
            with context.progress.stage("writing"):
                lease.confirm()
                context.journal.flush()
                save_model(job.output / "model.zarr", model, interface)
                for name in ("metrics.json", "predictions.parquet"):
                    (job.output / name).remove()
                if evaluation:
                    write_tables(
                        job.output / "predictions.parquet",
                        "parquet",
                        evaluation.tables(),
                        job.output / ".predictions.draft",
                    )
        timings = {
            "fit_seconds": fit_seconds,
            "total_seconds": time.monotonic() - started,
            "stage_seconds": dict(base.progress.seconds),
        }
        metrics = plain(metrics | timings | ({"test": evaluation.metrics} if evaluation else {}) | {"notes": notes})
        (job.output / "job.yaml").write(job.text().encode())
        (job.output / "report.html").write(
            render_report(job, model, dataset, metrics, evaluation.sample if evaluation else None).encode()
        )
        (job.output / "metrics.json").write(
            json.dumps(metrics, indent=2, ensure_ascii=False).encode() + b"\n", durable=True
        )
    return metrics
