"""Opening and checking a stored model."""

import warnings
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.scaler import Scaler
from krr_dask._model.basis import BandedBasis, KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.trend import Trend
from krr_dask._settings import Settings
from krr_dask._solvers.choice import METHODS
from krr_dask._storage.arrays import open_array, read_array, verify_array
from krr_dask._storage.manifest import Manifest, newer, read_manifest
from krr_dask._storage.model_arrays import ARRAY_NAMES, POSTERIOR_MATRICES, make_basis
from krr_dask._storage.model_settings import read_settings
from krr_dask.errors import SettingWarning, StorageError
from krr_dask.kernels._binding import without_override
from krr_dask.kernels._bound import Space

#: An exact model's dense training rows stay in storage if they take more than this.
HELD_BYTES = 256e6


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
    if manifest.facts.solver not in METHODS:
        raise newer(location, manifest.written_by, f"the solver {manifest.facts.solver!r}")
    if unknown := sorted(manifest.digests.keys() - ARRAY_NAMES):
        raise newer(location, manifest.written_by, f"the array {unknown[0]!r}")
    if manifest.interface.coding is not None and (unknown := _unread_keys(manifest.interface.coding)):
        raise newer(location, manifest.written_by, f"the key {unknown[0]!r} in the coding of its columns")


def _as_fitted(settings: Settings, manifest: Manifest, kind: ModelKind) -> Settings:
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
    kind = METHODS[manifest.facts.solver].model_kind
    settings, folder = (
        _as_fitted(read_settings(location, manifest, trust), manifest, kind),
        location / manifest.generation,
    )
    skipped = set() if posterior else set(POSTERIOR_MATRICES)
    if kind.is_dual and 8 * manifest.facts.n_train * manifest.features > hold:
        skipped.add("centers")
    arrays = {
        name: read_array(folder / name, digest) for name, digest in manifest.digests.items() if name not in skipped
    }
    scaler = Scaler(mean=arrays.pop("mean"), scale=arrays.pop("scale")) if "scale" in arrays else None
    basis = make_basis(manifest, arrays, folder, settings.bound_kernel(Space(manifest.features, scaler)), kind)
    if "kernel_weights" in arrays and isinstance(basis, KernelBasis):
        terms = BandedBasis.terms_of(settings, Space(manifest.features, scaler))
        basis = BandedBasis(basis.kernel, basis.centers, terms, arrays["kernel_weights"])
    if manifest.settings["centers"] == "given" and isinstance(basis, KernelBasis):
        settings = settings.replace(centers=basis.centers.block(0).X)
    trend = Trend.of(settings, arrays.pop("trend_origin"), arrays.pop("trend_scale")) if "trend" in arrays else None
    classes = None if manifest.classes is None else np.array(manifest.classes.labels, dtype=manifest.classes.dtype)
    return Model(
        settings=settings,
        kind=kind,
        features=manifest.features,
        scaler=scaler,
        basis=basis,
        coefficients=arrays.pop("coefficients"),
        intercept=arrays.pop("intercept"),
        alpha=arrays.pop("alpha"),
        facts=manifest.facts,
        arrays=arrays,
        classes=classes,
        trend=trend,
    )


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
