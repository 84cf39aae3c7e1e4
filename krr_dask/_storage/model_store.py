"""A model as a Zarr group: a generation of arrays, then the one manifest that names it.

Nothing is atomic across keys, so the manifest is written last and the old generation is removed after it.
"""

import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.arrays import rows_from_arrays
from krr_dask._data.location import Location
from krr_dask._data.rows import Rows, even_offsets
from krr_dask._data.scaler import Scaler
from krr_dask._formats.identity import answer_settings
from krr_dask._model.basis import Basis, FourierBasis, KernelBasis, MapBasis, held
from krr_dask._model.model import Model, working_kernel
from krr_dask._runtime.context import full_disk_explained
from krr_dask._settings import Settings
from krr_dask._specs import build, describe
from krr_dask._storage.arrays import StoredChunk, damaged, open_array, read_array, write_array
from krr_dask._types import Array, Matrix
from krr_dask._version import __version__
from krr_dask.errors import InputError
from krr_dask.kernels import Linear

FORMAT = 1
_GENERATION = "arrays-"


def plain(value: Any) -> Any:
    """JSON data without NaN or infinity, which JSON cannot spell."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def describe_settings(settings: Settings) -> dict[str, Any]:
    """Raises for a kernel or loss that could not be loaded again. Paths and budgets belong to a run, not a model."""
    values = answer_settings(settings)
    if not isinstance(settings.centers, str):
        values["centers"] = "given"
    if not isinstance(settings.random_state, int | np.integer):
        values["random_state"] = None
    if isinstance(settings.class_weight, dict):
        values["class_weight"] = list(settings.class_weight.items())
    return describe(values)


def _group(attributes: dict[str, Any]) -> bytes:
    return json.dumps(
        {"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1, allow_nan=False
    ).encode()


def _blocks(centers: Rows) -> Iterator[Matrix]:
    return (centers.block(number).X for number in range(len(centers.parts)))


def _write_centers(folder: Location, centers: Rows) -> dict[str, str]:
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


def _write(location: Location, model: Model, settings: dict[str, Any], interface: dict[str, Any]) -> str:
    generation = _GENERATION + uuid.uuid4().hex[:12]
    folder = location / generation
    arrays = {"coefficients": model.coefficients, "intercept": model.intercept, "alpha": model.alpha, **model.arrays}
    if model.scaler is not None:
        arrays |= vars(model.scaler)
    if isinstance(model.basis, FourierBasis):
        arrays |= vars(model.basis)
    digests = {name: write_array(folder / name, array.shape, array.dtype, [array]) for name, array in arrays.items()}
    if isinstance(model.basis, KernelBasis):
        digests |= _write_centers(folder, model.basis.centers)
    (folder / "zarr.json").write(_group({}))
    manifest = {
        "format": FORMAT,
        "written_by": __version__,
        "generation": generation,
        "digests": digests,
        "features": model.features,
        "settings": settings,
        "classes": None
        if model.classes is None
        else {
            "labels": describe(
                (model.classes.astype(str) if model.classes.dtype.kind == "M" else model.classes).tolist()
            ),
            "dtype": model.classes.dtype.str,
        },
        "facts": plain(model.facts),
        "interface": plain(interface),
    }
    if location.local:  # a power cut must not leave a manifest without its arrays
        for file in folder.files():
            with open(folder.url + file, "rb+") as handle:
                os.fsync(handle.fileno())
    (location / "zarr.json").write(_group({"krr_dask": manifest}), durable=True)
    return generation


def save_model(location: Location, model: Model, interface: dict[str, Any]) -> None:
    """``interface`` is JSON data for the layer above: the estimator, column names, a job's coding."""
    settings, names = describe_settings(model.settings), location.names()
    if any(not name.startswith((_GENERATION, ".")) for name in names):
        try:
            read_manifest(location)
        except InputError as error:
            raise InputError(f"Will not write a model over {location}, which holds something else. {error}") from None
    with full_disk_explained():
        if location.local and not names:
            draft = location.parent / f".{location.name}.draft"
            draft.remove()
            try:
                _write(draft, model, settings, interface)
                os.replace(draft.url, location.url)
            finally:
                draft.remove()
            return
        generation = _write(location, model, settings, interface)
    for name in names:
        if name.startswith(_GENERATION) and name != generation:
            (location / name).remove()


def read_manifest(location: Location) -> dict[str, Any]:
    try:
        manifest = json.loads((location / "zarr.json").read())["attributes"]["krr_dask"]
    except (FileNotFoundError, NotADirectoryError, KeyError, ValueError) as error:
        inner = location / "model.zarr"
        hint = f"Did you mean {inner}?" if inner.exists() else "Give the model.zarr folder that a job or save() wrote."
        raise InputError(f"There is no krr_dask model at {location}. {hint}") from error
    if manifest["format"] > FORMAT:
        raise InputError(
            f"The model at {location} has format {manifest['format']}, from krr_dask {manifest['written_by']}; "
            f"this version reads up to format {FORMAT}. Upgrade krr_dask."
        )
    return manifest


def _stored_centers(folder: Location) -> Rows:
    array = open_array(folder / "centers")
    if array.nchunks_initialized != array.nchunks:
        raise damaged(folder.parent, "part of its centres is missing")
    offsets = even_offsets(array.shape[0], array.chunks[0])
    return Rows(
        [(StoredChunk(array, number), None, None) for number in range(array.nchunks)], offsets, array.shape[1], 0
    )


def _basis(manifest: dict[str, Any], arrays: dict[str, Array], folder: Location, kernel: Any) -> Basis:
    if "frequencies" in arrays:
        return FourierBasis(*(arrays.pop(name) for name in ("origin", "frequencies", "phases")))
    if "centers_data" in arrays:
        data, indices, indptr = (arrays.pop(f"centers_{part}") for part in ("data", "indices", "indptr"))
        arrays["centers"] = sparse.csr_matrix((data, indices, indptr), shape=(len(indptr) - 1, manifest["features"]))
    if "centers" in arrays:
        centers = arrays.pop("centers")
        return KernelBasis(
            kernel, held(centers) if manifest["facts"]["solver"] == "nystrom" else rows_from_arrays(centers)
        )
    if "centers" in manifest["digests"]:
        return KernelBasis(kernel, _stored_centers(folder))
    return MapBasis(Linear() if manifest["settings"]["kernel"] == "precomputed" else kernel)


def open_model(
    location: Location, trust: bool, hold: float = 256e6, posterior: bool = True
) -> tuple[Model, dict[str, Any]]:
    """An exact model's dense training rows stay in storage if they take more than ``hold`` bytes."""
    manifest = read_manifest(location)
    folder, facts, values = location / manifest["generation"], manifest["facts"], build(manifest["settings"], trust)
    if isinstance(values["class_weight"], list):
        values["class_weight"] = dict(values["class_weight"])
    given = values["centers"] == "given"
    settings = Settings.checked(values | {"centers": "uniform"} if given else values)
    skipped = set() if posterior else {"gram", "whitener"}
    if facts["solver"] != "nystrom" and 8 * facts["n_train"] * manifest["features"] > hold:
        skipped.add("centers")
    arrays = {
        name: read_array(folder / name, digest) for name, digest in manifest["digests"].items() if name not in skipped
    }
    scaler = Scaler(arrays.pop("mean"), arrays.pop("scale")) if "scale" in arrays else None
    basis = _basis(manifest, arrays, folder, working_kernel(settings, manifest["features"], scaler))
    if given and isinstance(basis, KernelBasis):
        settings = settings.replace(centers=basis.centers.block(0).X)
    classes = manifest["classes"] and np.array(manifest["classes"]["labels"], dtype=manifest["classes"]["dtype"])
    fitted = arrays.pop("coefficients"), arrays.pop("intercept"), arrays.pop("alpha")
    return Model(settings, manifest["features"], scaler, basis, *fitted, facts, arrays, classes), manifest["interface"]
