"""A model's parts as named arrays, and back. The names are the stored keys."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.location import Location
from krr_dask._data.rows import Rows, even_offsets
from krr_dask._data.scaler import Scaler
from krr_dask._formats.facts import Facts
from krr_dask._model.basis import BandedBasis, Basis, FourierBasis, KernelBasis, MapBasis, held
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.trend import Trend
from krr_dask._settings import Settings
from krr_dask._solvers.choice import METHODS
from krr_dask._storage.arrays import StoredChunk, damaged, open_array, write_array
from krr_dask._storage.manifest import Manifest
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import Space

#: What only deviations and added rows need.
POSTERIOR_MATRICES = frozenset({"gram", "whitener", "targets", "target_sums", "totals", "triangle", "active_rows"})
ARRAY_NAMES = (
    POSTERIOR_MATRICES
    | {"coefficients", "intercept", "alpha", "signal_variance", "mean", "scale", "weights", "linear"}
    | {"centers", "centers_data", "centers_indices", "centers_indptr"}
    | {"origin", "frequencies", "phases", "amplitude", "kept", "feature_sums"}
    | {"trend", "trend_origin", "trend_scale"}
    | {"importances", "kernel_weights", *ConformalScale.names()}
)


def unknown_part(solver: str, array_names: Iterable[str]) -> str | None:
    """Name the solver or the first array that this release does not know, or return None."""
    if solver not in METHODS:
        return f"the solver {solver!r}"
    unknown = set(array_names) - ARRAY_NAMES
    return f"the array {min(unknown)!r}" if unknown else None


def named_arrays(model: Model) -> dict[str, Array]:
    """Return all the model's arrays but the centres, which may be too many to hold."""
    arrays = {"coefficients": model.coefficients, "intercept": model.intercept, "alpha": model.alpha, **model.arrays}
    if model.scaler is not None:
        arrays |= {"mean": model.scaler.mean, "scale": model.scaler.scale}
    if model.trend is not None:
        arrays |= {"trend_origin": model.trend.origin, "trend_scale": model.trend.scale}
    basis = model.basis
    if isinstance(basis, FourierBasis):
        arrays |= {"origin": basis.origin, "frequencies": basis.frequencies, "phases": basis.phases}
    return arrays


def generation_in_use(model: Model) -> str | None:
    """Return the stored generation from which the model reads its centres, if it does not hold them."""
    first = model.basis.centers.parts[0] if isinstance(model.basis, KernelBasis) else None
    return first[0].generation if isinstance(first, tuple) and isinstance(first[0], StoredChunk) else None


def _blocks(centers: Rows) -> Iterator[Matrix]:
    return (centers.block(number).X for number in range(len(centers.parts)))


def write_centers(folder: Location, centers: Rows) -> dict[str, str]:
    """Write the centres a block at a time, and return the digest of each array that holds them."""
    if not sparse.issparse(centers.block(0).X):
        return {
            "centers": write_array(folder / "centers", (centers.count, centers.features), np.float64, _blocks(centers))
        }
    counts = np.concatenate([np.diff(block.indptr) for block in _blocks(centers)])
    stored = (int(counts.sum()),)
    return {
        "centers_indptr": write_array(
            folder / "centers_indptr", (len(counts) + 1,), np.int64, [np.zeros(1, int), counts.cumsum()]
        ),
        "centers_indices": write_array(
            folder / "centers_indices", stored, np.int64, (block.indices for block in _blocks(centers))
        ),
        "centers_data": write_array(
            folder / "centers_data", stored, np.float64, (block.data for block in _blocks(centers))
        ),
    }


def _stored_centers(folder: Location) -> Rows:
    array = open_array(folder / "centers")
    if array.nchunks_initialized != array.nchunks:
        raise damaged(folder.parent, "part of its centres is missing")
    offsets = even_offsets(array.shape[0], array.chunks[0])
    return Rows(
        [(StoredChunk(array, number, folder.name), None, None) for number in range(array.nchunks)],
        offsets,
        array.shape[1],
        0,
    )


def take_centers(manifest: Manifest, arrays: dict[str, Array], folder: Location, kind: ModelKind) -> Rows | None:
    """Remove the centres from the arrays that were read, and return them. Those that were not read stay in storage."""
    if "centers_data" in arrays:
        data, indices, indptr = (arrays.pop(f"centers_{part}") for part in ("data", "indices", "indptr"))
        centers = sparse.csr_matrix((data, indices, indptr), shape=(len(indptr) - 1, manifest.features))
    elif "centers" in arrays:
        centers = arrays.pop("centers")
    else:
        return _stored_centers(folder) if "centers" in manifest.digests else None
    return held(centers) if kind is ModelKind.CENTERS else rows_from_arrays(centers)


def _take_basis(
    settings: Settings, facts: Facts, space: Space, arrays: dict[str, Array], centers: Rows | None
) -> Basis:
    if "frequencies" in arrays:
        return FourierBasis(
            origin=arrays.pop("origin"), frequencies=arrays.pop("frequencies"), phases=arrays.pop("phases")
        )
    kernel = settings.bound_kernel(space)
    if centers is None:
        return MapBasis(None if kernel.traits.precomputed else kernel)
    if "kernel_weights" in arrays:
        return BandedBasis(kernel, centers, BandedBasis.terms_of(settings, space), arrays["kernel_weights"])
    return KernelBasis.checked_as(kernel, centers, facts.tree_check)


def assemble_model(
    settings: Settings,
    facts: Facts,
    space: Space,
    arrays: dict[str, Array],
    centers: Rows | None,
    classes: Array | None,
) -> Model:
    """Return the model with these ``named_arrays``. Any scaler is among them, and not yet in ``space``."""
    arrays = dict(arrays)
    if "scale" in arrays:
        space = replace(space, scaler=Scaler(mean=arrays.pop("mean"), scale=arrays.pop("scale")))
    basis = _take_basis(settings, facts, space, arrays, centers)
    trend = Trend.of(settings, arrays.pop("trend_origin"), arrays.pop("trend_scale")) if "trend" in arrays else None
    return Model(
        settings=settings,
        kind=METHODS[facts.solver].model_kind,
        features=space.features,
        scaler=space.scaler,
        basis=basis,
        coefficients=arrays.pop("coefficients"),
        intercept=arrays.pop("intercept"),
        alpha=arrays.pop("alpha"),
        facts=facts,
        arrays=arrays,
        classes=classes,
        trend=trend,
    )
