"""Saving a model as a Zarr group: a generation of arrays, then the one manifest that names it.

Nothing is atomic across keys, so the manifest is written last and the old generation is removed after it.
"""

import os
import re
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from krr_dask._data.location import Location
from krr_dask._formats.identity import MODEL_KEYS
from krr_dask._model.model import Model
from krr_dask._runtime.claim import Claim
from krr_dask._runtime.context import full_disk_explained
from krr_dask._runtime.runner import Runner, SerialRunner
from krr_dask._solvers.choice import METHODS
from krr_dask._specs import describe
from krr_dask._storage.arrays import array_digest, verify_array, write_array
from krr_dask._storage.manifest import (
    GENERATION,
    Classes,
    Interface,
    Manifest,
    read_manifest,
    stored_manifest,
    write_group,
    write_manifest,
)
from krr_dask._storage.model_arrays import known_keys, named_arrays
from krr_dask._storage.model_settings import describe_settings
from krr_dask._storage.tables import write_table, write_table_by_tasks
from krr_dask._version import __version__
from krr_dask.errors import InputError, StorageError


def _generations(location: Location) -> list[str]:
    """Return the folders that a save wrote. The name alone could be a user's, with a date and time for its digits."""
    ours = {"zarr.json"}.union(*map(known_keys, METHODS.values()))
    return [
        name
        for name in location.names()
        if re.fullmatch(GENERATION, name)
        and not (location / name).is_file()
        and not (location / name).is_link()
        and all(inner in ours or inner[0] == "." for inner in (location / name).names())
    ]


def require_replaceable(location: Location) -> None:
    """Refuse a location that holds anything but a model, whole or damaged, or the start of one."""
    names = {name for name in location.names() if not name.startswith(".")}
    others = names.difference(_generations(location))
    if not (others or location.is_file()):
        return
    try:
        read_manifest(location)
    except InputError as error:
        raise InputError(f"Will not write a model over {location}, which holds something else. {error}") from None
    except StorageError:
        with suppress(StorageError):
            if stored_manifest(location) is not None:
                return
        if others == names:  # nothing shows that the unreadable zarr.json is ours
            raise InputError(f"Will not write a model over {location}, which holds something else.") from None


def _format_of_keys(model: Model, settings: dict[str, Any], interface: dict[str, Any]) -> int:
    """Return the oldest format whose readers know all that the manifest says."""
    columns = (interface.get("coding") or {}).get("columns", ())
    if "scaled_interval" in interface or (model.trend and model.trend.on_sphere):
        return 3
    if any("empty" in column for column in columns) or "krr_dask.kernels:Nugget" in repr(settings["kernel"]):
        return 3
    if "krr_dask.kernels:Rotated" in repr(settings["kernel"]) or "signal_variance" in settings:
        return 3
    if interface["estimator"] in ("KernelRegressorCV", "KernelClassifierCV") or not settings.keys() <= MODEL_KEYS:
        return 2
    return 2 if any("pooled" in column for column in columns) else 1


def _oldest_format(model: Model, settings: dict[str, Any], interface: dict[str, Any]) -> int:
    """Return the oldest format whose readers can use the model."""
    of_parts = (part.first_format for part in model.parts)
    return max(_format_of_keys(model, settings, interface), model.basis.first_format, *of_parts)


def _new_manifest(model: Model, interface: dict[str, Any]) -> Manifest:
    """Return the manifest without its digests. It comes first, so that a refusal precedes any write."""
    classes = None
    if (labels := model.classes) is not None:
        listed = (labels.astype(str) if labels.dtype.kind == "M" else labels).tolist()
        classes = Classes(labels=describe(listed), dtype=labels.dtype.str)
    settings = describe_settings(model.settings)
    return Manifest(
        format=_oldest_format(model, settings, interface),
        written_by=__version__,
        generation=f"arrays-{uuid.uuid4().hex[:12]}",
        digests={},
        features=model.features,
        settings=settings,
        classes=classes,
        facts=model.facts,
        interface=Interface.model_validate(interface),
    )


def _write_arrays(location: Location, model: Model, manifest: Manifest, runner: Runner) -> Manifest:
    """Write the manifest's generation of arrays, and return the manifest with their digests."""
    folder = location / manifest.generation
    try:
        digests = {
            name: write_array(folder / name, array.shape, array.dtype, [array])
            for name, array in named_arrays(model).items()
        }
        for name, table in model.basis.tables().items():
            write = partial(write_table_by_tasks, runner) if model.basis.reads_tables_in_part else write_table
            digests |= write(folder, name, table)
        write_group(folder, {})
        folder.sync()  # a power cut must not leave a manifest without its arrays
    except BaseException:
        with suppress(OSError):
            folder.remove()
        raise
    return manifest.model_copy(update={"digests": digests})


def _generation_in_use(model: Model) -> str | None:
    """Return the stored generation from which the model reads its tables, if it does not hold them."""
    return next(filter(None, (table.generation for table in model.basis.tables().values())), None)


def _already_there(location: Location, model: Model, manifest: Manifest) -> Manifest | None:
    """Return a manifest for the arrays in place, if the model reads its tables from them and has not changed."""
    with suppress(InputError, StorageError):
        generation = _generation_in_use(model)
        stored = read_manifest(location) if generation else None
        if stored is not None and stored.generation == generation:
            digests = {name: array_digest(array) for name, array in named_arrays(model).items()}
            digests |= {name: stored.digests[name] for name in model.basis.tables()}
            for name, digest in digests.items():
                verify_array(location / generation / name, digest)
            return manifest.model_copy(update={"generation": generation, "digests": digests})
    return None


def _save_aside(location: Location, model: Model, manifest: Manifest, runner: Runner) -> bool:
    """Write a first model beside its place and rename it. Return False if a rival's got there first."""
    folder = location.parent / f".{location.name}.draft"
    draft = folder / "unfinished-model"
    try:
        with Claim(folder, wait=True) as claim:
            if location.exists():
                return False
            for name in (draft.name, *_generations(folder)):
                (folder / name).remove()
            try:
                write_manifest(draft, _write_arrays(draft, model, manifest, runner))
                claim.confirm()
                os.replace(draft.url, location.url)
            finally:
                draft.remove()
    finally:
        folder.remove_if_empty()
    return True


def _save_in_place(location: Location, model: Model, manifest: Manifest, runner: Runner) -> None:
    with Claim(location, wait=True) as claim:
        manifest = _already_there(location, model, manifest) or _write_arrays(location, model, manifest, runner)
        claim.confirm()
        write_manifest(location, manifest)
        for name in set(_generations(location)) - {manifest.generation, _generation_in_use(model)}:
            (location / name).remove()


def save_model(location: Location, model: Model, interface: dict[str, Any], runner: Runner | None = None) -> None:
    """Store the model, in place of any that is there. Saves to one location take turns.

    ``interface`` is JSON data for the layer above: the estimator, the column names and a job's coding. The
    ``runner``'s tasks write a local model's rows, if they see the location.
    """
    manifest = _new_manifest(model, interface)
    location = location.resolved()
    require_replaceable(location)
    runner = runner or SerialRunner()
    if not (model.basis.reads_tables_in_part and runner.sees(location.parent)):
        runner = runner.local
    with full_disk_explained(), location.named_in_errors():
        is_first = location.local and not location.exists()
        if is_first and _save_aside(location, model, manifest, runner):
            return
        _save_in_place(location, model, manifest, runner)
