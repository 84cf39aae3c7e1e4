"""Opening and checking a stored model."""

from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.scaler import Scaler
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, working_kernel
from krr_dask._storage.arrays import open_array, read_array, verify_array
from krr_dask._storage.manifest import Manifest, newer, read_manifest
from krr_dask._storage.model_arrays import ARRAY_NAMES, POSTERIOR_MATRICES, make_basis
from krr_dask._storage.model_settings import read_settings
from krr_dask.errors import StorageError

#: An exact model's dense training rows stay in storage if they take more than this.
HELD_BYTES = 256e6
_SOLVERS = ("dense", "cg", "nystrom", "random_features", "primal")


def verify_model(location: Location, manifest: Manifest) -> None:
    """Read every array, a chunk at a time. Raises if one is damaged."""
    for name, digest in manifest.digests.items():
        verify_array(location / manifest.generation / name, digest)


def coefficient_bytes(location: Location) -> int:
    return int(open_array(location / read_manifest(location).generation / "coefficients").nbytes)


def _unread_keys(coding: dict[str, Any]) -> list[str]:
    from krr_dask._tables.coding import Coding

    stored, read = (set(own).union(*own["columns"]) for own in (coding, Coding.from_json(coding).to_json()))
    return sorted(stored - read)


def _require_known(location: Location, manifest: Manifest) -> None:
    if manifest.facts.solver not in _SOLVERS:
        raise newer(location, manifest.written_by, f"the solver {manifest.facts.solver!r}")
    if unknown := sorted(manifest.digests.keys() - ARRAY_NAMES):
        raise newer(location, manifest.written_by, f"the array {unknown[0]!r}")
    if manifest.interface.coding is not None and (unknown := _unread_keys(manifest.interface.coding)):
        raise newer(location, manifest.written_by, f"the key {unknown[0]!r} in the coding of its columns")


def _model(location: Location, manifest: Manifest, trust: bool, hold: float, posterior: bool) -> Model:
    _require_known(location, manifest)
    settings, folder = read_settings(location, manifest, trust), location / manifest.generation
    skipped = set() if posterior else set(POSTERIOR_MATRICES)
    if manifest.facts.solver != "nystrom" and 8 * manifest.facts.n_train * manifest.features > hold:
        skipped.add("centers")
    arrays = {
        name: read_array(folder / name, digest) for name, digest in manifest.digests.items() if name not in skipped
    }
    scaler = Scaler(mean=arrays.pop("mean"), scale=arrays.pop("scale")) if "scale" in arrays else None
    basis = make_basis(manifest, arrays, folder, working_kernel(settings, manifest.features, scaler))
    if manifest.settings["centers"] == "given" and isinstance(basis, KernelBasis):
        settings = settings.replace(centers=basis.centers.block(0).X)
    classes = None if manifest.classes is None else np.array(manifest.classes.labels, dtype=manifest.classes.dtype)
    fitted = arrays.pop("coefficients"), arrays.pop("intercept"), arrays.pop("alpha")
    return Model(settings, manifest.features, scaler, basis, *fitted, manifest.facts.to_json(), arrays, classes)


def open_model(
    location: Location, trust: bool, hold: float | None = None, posterior: bool = True
) -> tuple[Model, Manifest]:
    """``hold`` replaces ``HELD_BYTES``."""
    manifest = read_manifest(location)
    while True:
        try:
            return _model(location, manifest, trust, HELD_BYTES if hold is None else hold, posterior), manifest
        except StorageError:
            tried, manifest = manifest, read_manifest(location)
            if manifest.generation == tried.generation:  # or else a save replaced it meanwhile
                raise
