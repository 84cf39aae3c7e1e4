"""One job's learning curve, from its files to the folder ``curve`` under its output."""

from contextlib import ExitStack
from dataclasses import replace

from krr_dask._data.location import Location
from krr_dask._ingest.read_in_place import beside_readers
from krr_dask._jobs import job_plan
from krr_dask._jobs.batch import clear_work
from krr_dask._jobs.cluster import connected
from krr_dask._jobs.config.job import Job
from krr_dask._jobs.curve.nesting import resolved_sizes
from krr_dask._jobs.curve.page import as_csv, as_page
from krr_dask._jobs.curve.points import Fitting
from krr_dask._jobs.curve.record import FORMAT, Curve, read_curve, write_curve
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.outcome import noted
from krr_dask._jobs.report.repeats import count_repeats, find_repeats, hash_rows, repeats_text
from krr_dask._jobs.run import JobInputs, job_identity, read_dataset
from krr_dask._runtime.budget import PROCESS_BYTES
from krr_dask._runtime.context import Context, digest, full_disk_explained
from krr_dask._runtime.opening import open_context
from krr_dask._tables.cells import note
from krr_dask._version import __version__
from krr_dask.errors import InputError

_RECORD, _TABLE, _PAGE = "curve.json", "curve.csv", "curve.html"


def folder_of(job: Job) -> Location:
    return job.output / "curve"


def _finished(folder: Location, inputs: JobInputs, identity: dict[str, str], force: bool) -> Curve | None:
    """Return the finished curve, or None if it is to be made. Raise if it may not be made."""
    taken = [folder / name for name in (_RECORD, _TABLE, _PAGE) if (folder / name).exists()]
    for file in taken:
        if not file.is_file() or any(map(file.holds, inputs.files)):
            raise InputError(f"{file} is a folder or an input, where the curve writes a file. Move it.")
    if force or not taken:
        return None
    if (curve := read_curve(folder / _RECORD)) is None:
        raise InputError(f"{folder} holds {taken[0].name} but no whole curve. Move it, or replace it with --force.")
    if changed := " and ".join(part for part in identity if curve.job.get(part) != identity[part]):
        raise InputError(
            f"{folder} holds a finished curve, made from other {changed}. Run with --force to replace it, or choose "
            "another output."
        )
    return curve


def _separately(fitting: Fitting, curve: Curve, sizes: list[int], notes: list[str]) -> Curve:
    """Fit each size as a separate job. The points so far are kept in the work folder, in place of their fits."""
    file = fitting.job.work / f"data-{curve.job['data']}" / f"curve-{digest(curve.job)}.json"
    curve = read_curve(file) or curve
    fitting.context.progress.resumed(len(curve.points), "size")
    fitting.plans_alone(sizes[-1])  # refuse a hopeless budget at once
    for size in sizes[len(curve.points) :]:
        points = [*curve.points, fitting.alone(size)[1]]
        curve = curve.model_copy(update={"points": points, "notes": list(dict.fromkeys(curve.notes + notes))})
        write_curve(file, curve)
        clear_work(fitting.job.work, "fit")
    return curve


def _warn_of_repeats(context: Context, dataset: Dataset, folder: Location) -> None:
    assert dataset.test is not None
    with context.checkpointed(folder, keep=True) as inner:
        repeats = count_repeats(find_repeats(inner, dataset.train.rows, hash_rows(inner, dataset.test, "test-keys")))
    if repeats:
        note(
            f"{repeats_text(repeats, dataset.test.count)} A larger set holds more of them, so the curve may fall "
            "faster than it would on new rows."
        )


def _made(
    inputs: JobInputs,
    model: Location,
    identity: dict[str, str],
    asked: list[int | str] | None,
    separate: bool,
    notes: list[str],
) -> Curve:
    """Read the data and fit every size. ``model`` is where the job keeps its model, if it has been run."""
    job = inputs.job
    with open_context(job.settings.memory_limit, PROCESS_BYTES) as base, ExitStack() as stack:
        base.runner.require(job.work)
        dataset, _, reader_bytes = read_dataset(base, job, inputs, job.work)
        assert dataset.test is not None
        sizes = resolved_sizes(asked, dataset.train.rows.count)
        context = stack.enter_context(beside_readers(base, reader_bytes))
        fitting = Fitting(context, job, inputs.train, dataset, job_identity(job, inputs))
        _warn_of_repeats(context, dataset, job.work / f"data-{identity['data']}" / f"repeats-{digest(identity)}")
        separate = separate or not fitting.can_share(sizes[-1])
        curve = Curve(
            format=FORMAT,
            version=__version__,
            job=identity,
            targets=dataset.targets,
            n_test=dataset.test.count,
            separate=separate,
            tuned=job.search is not None,
            points=[],
            notes=[],
        )
        if separate:
            return _separately(fitting, curve, sizes, notes)
        return curve.model_copy(update={"points": fitting.shared(sizes, model), "notes": notes})


def make_curve(job: Job, sizes: list[int | str] | None, separate: bool, force: bool) -> Curve:
    """Make a job's learning curve.

    An interrupted curve resumes, and a finished one is read. The job's outputs are left alone.
    """
    if not (job.keys.data.test or job.keys.data.test_fraction):
        raise InputError(f"{job.name}: a curve needs test rows. Set data.test_fraction or data.test.")
    folder = folder_of(job)
    curve_job = replace(job, keys=job.keys.model_copy(update={"output": folder.url}))
    with noted() as notes, full_disk_explained():
        inputs = JobInputs(curve_job, *job_plan.open_sources(curve_job), {})
        with Lease(folder) as lease, connected(job.keys.cluster):
            identity = job_identity(curve_job, inputs) | {"options": digest(sizes, separate)}
            if (curve := _finished(folder, inputs, identity, force)) is None:
                curve = _made(inputs, job.output / "model.zarr", identity, sizes, separate, notes)
                lease.confirm()
                write_curve(folder / _RECORD, curve)
            # These follow from the record, so a run that stopped between them is made good.
            (folder / _TABLE).write(as_csv(curve).encode())
            (folder / _PAGE).write(as_page(curve, job.output.name).encode())
            clear_work(curve_job.work, "fit|data|tiles")
    return curve
