"""What a job finds in its output folder: room, its finished work, or something that it must not replace."""

import logging
from collections.abc import Callable

import pyarrow.parquet as pq

from krr_dask._data.location import Location
from krr_dask._jobs.report.summary import JobSummary, read_summary
from krr_dask._storage.manifest import read_manifest
from krr_dask._storage.model_reading import verify_model
from krr_dask._storage.model_store import require_replaceable
from krr_dask.errors import InputError, StorageError

_log = logging.getLogger("krr_dask")
_FILES = ("job.yaml", "metrics.json", "predictions.parquet", "report.html")


def require_room(output: Location, inputs: list[Location]) -> None:
    """Refuse what even ``--force`` may not replace, since no job wrote it or this one reads it."""
    require_replaceable(output / "model.zarr")
    for file in (output / name for name in _FILES):
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is a folder, where the job writes a file. Move it, or choose another output.")
        if file.exists() and any(map(file.holds, inputs)):
            raise InputError(f"{file} is both an input and an output of the job. Move it, or choose another output.")


def _damaged(output: Location, why: object) -> InputError:
    return InputError(f"The finished job in {output} is damaged. {why} Run with --force to replace it.")


def _stored_rows(file: Location) -> int | None:
    try:
        with file.fs.open(file.url, "rb") as handle:
            return int(pq.read_metadata(handle).num_rows)
    except (OSError, ValueError):
        return None


def _verify_files(output: Location, summary: JobSummary) -> None:
    if summary.n_test and _stored_rows(output / "predictions.parquet") != summary.n_test:
        raise _damaged(output, "It has lost all or part of predictions.parquet.")
    for name in ("job.yaml", "report.html"):
        if not ((output / name).exists() and (output / name).read()):  # no result depends on these
            _log.warning("%s", _damaged(output, f"It has lost {name}, though its model and scores are whole."))


def _finished(output: Location, identify: Callable[[], dict[str, str]]) -> JobSummary | None:
    model = output / "model.zarr"
    if not (model / "zarr.json").exists():  # no model yet, or its first write was cut short
        taken = [name for name in _FILES if (output / name).exists()]
        if not taken:
            return None
        if model.names():
            raise _damaged(output, "Its model has no zarr.json.")
        raise InputError(
            f"{output} holds {', '.join(taken)} but no model. Choose another output, or replace them with --force."
        )
    manifest = read_manifest(model)
    identity = identify()
    stored = manifest.interface.job or {}
    if stored != identity:
        changed = " and ".join(part for part in identity if stored.get(part) != identity[part])
        raise InputError(
            f"{output} holds a finished model, made from other {changed}. Run with --force to replace it, or "
            "choose another output."
        )
    try:
        summary = read_summary(output / "metrics.json")
    except InputError:
        raise
    except (FileNotFoundError, ValueError):  # stopped between the model and its metrics
        return None
    if summary.job != identity:
        return None
    verify_model(model, manifest)
    _verify_files(output, summary)
    return summary


def finished(output: Location, identify: Callable[[], dict[str, str]]) -> JobSummary | None:
    """Return the metrics of this very job if it has finished. Raise if its outputs are damaged, or are another's.

    A job's identity takes a pass over its input, so it is asked for only if there is a model to compare with.
    """
    try:
        return _finished(output, identify)
    except StorageError as error:
        raise _damaged(output, str(error).partition(" Restore ")[0]) from error
