"""Opening and checking a stored model."""

import warnings
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._model.basis import CENTERS
from krr_dask._model.model import Model, ModelKind
from krr_dask._settings import Settings
from krr_dask._solvers.choice import METHODS
from krr_dask._storage.arrays import open_array, read_array, verify_array
from krr_dask._storage.manifest import Manifest, newer, read_manifest
from krr_dask._storage.model_arrays import assemble_model, optional_keys, unknown_part
from krr_dask._storage.model_settings import read_settings
from krr_dask._storage.tables import read_table, table_keys
from krr_dask.errors import SettingWarning, StorageError
from krr_dask.kernels._binding import without_override
from krr_dask.kernels._bound import Space

#: An exact model's dense training rows stay in storage if they take more than this.
HELD_BYTES = 256e6


def verify_model(location: Location, manifest: Manifest) -> None:
    """Read every array, a chunk at a time, and raise if one is damaged."""
    for name, digest in manifest.digests.items():
        verify_array(location / manifest.generation / name, digest)


def coefficient_bytes(location: Location) -> int:
    return int(open_array(location / read_manifest(location).generation / "coefficients").nbytes)


def _coding_keys(coding: dict[str, Any]) -> set[str]:
    return set(coding).union(*coding["columns"])


def _unread_keys(coding: dict[str, Any]) -> list[str]:
    """Return the keys of a stored coding, or of its columns, that this release would pass over."""
    from krr_dask._tables.coding import Coding

    return sorted(_coding_keys(coding) - _coding_keys(Coding.from_json(coding).to_json()))


def _require_known(location: Location, manifest: Manifest) -> None:
    if part := unknown_part(manifest.facts.solver, manifest.digests):
        raise newer(location, manifest.written_by, part)
    coding = manifest.interface.coding
    unknown = [] if coding is None else _unread_keys(coding)
    if unknown:
        raise newer(location, manifest.written_by, f"the key {unknown[0]!r} in the coding of its columns")


def _as_fitted(settings: Settings, manifest: Manifest, kind: ModelKind) -> Settings:
    """Return the settings with the kernel that was really fitted, which version 0.1.0 may have replaced."""
    kernel = without_override(settings.kernel, kind is ModelKind.FEATURES)
    if manifest.written_by != "0.1.0" or kernel is settings.kernel:
        return settings
    warnings.warn(
        f"Version 0.1.0 fitted this model with {kernel!r}, passing over the mathematics of "
        f"{type(settings.kernel).__name__}, and it predicts as it was fitted. Fit it again to use your own.",
        SettingWarning,
        stacklevel=2,
    )
    return settings.replace(kernel=kernel)


def _model(location: Location, manifest: Manifest, trust: bool, hold: float, posterior: bool) -> Model:
    _require_known(location, manifest)
    method = METHODS[manifest.facts.solver]
    settings = _as_fitted(read_settings(location, manifest, trust), manifest, method.model_kind)
    folder = location / manifest.generation
    skipped = set[str]().union(*map(table_keys, method.tables), () if posterior else optional_keys(method))
    digests = manifest.digests
    arrays = {name: read_array(folder / name, digest) for name, digest in digests.items() if name not in skipped}
    most_bytes = hold if method.streams_tables else np.inf
    found = {name: read_table(folder, name, digests, manifest.features, most_bytes) for name in method.tables}
    tables = {name: table for name, table in found.items() if table is not None}
    if manifest.settings["centers"] == "given" and "centers" in method.takes:
        settings = settings.replace(centers=tables[CENTERS].features_in_memory())
    classes = None if manifest.classes is None else np.array(manifest.classes.labels, dtype=manifest.classes.dtype)
    return assemble_model(settings, manifest.facts, Space(manifest.features), arrays, tables, classes)


def open_model(
    location: Location, trust: bool, hold: float | None = None, posterior: bool = True
) -> tuple[Model, Manifest]:
    """Return the stored model and its manifest.

    ``hold`` replaces ``HELD_BYTES``. Without ``posterior``, the arrays that only deviations and added rows need are
    not read.
    """
    manifest = read_manifest(location)
    while True:
        try:
            return _model(location, manifest, trust, HELD_BYTES if hold is None else hold, posterior), manifest
        except StorageError:
            tried = manifest
            manifest = read_manifest(location)
            if manifest.generation == tried.generation:  # or else a save replaced it meanwhile
                raise
