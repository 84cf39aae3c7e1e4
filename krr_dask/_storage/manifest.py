"""A stored model's manifest. The fields of these records are the stored keys, so they are never renamed."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from krr_dask._data.location import Location
from krr_dask._formats.facts import Facts
from krr_dask._formats.json_record import JsonRecord, Number
from krr_dask._storage.arrays import damaged
from krr_dask.errors import InputError

#: The latest format. A model is saved in the oldest whose readers can use it.
FORMAT = 3
GENERATION = r"arrays-[0-9a-f]{12}"


class Interval(JsonRecord):
    level: float
    margin: list[Number]


#: Exact deviations, or those that condition each place on its neighbours and on one row for each farther box.
DeviationMethod = Literal["exact", "neighbors"]


class ScaledInterval(JsonRecord):
    """Half widths at the level of the ``Interval``, in units of the deviation of a new observation."""

    model_config = ConfigDict(extra="forbid")

    deviations: DeviationMethod
    margin: list[Number]


class Interface(JsonRecord):
    """How input becomes features and values become predictions. An unknown key could change the answer."""

    model_config = ConfigDict(extra="forbid")

    estimator: Literal[
        "KernelRidge",
        "KernelRidgeCV",
        "KernelRegressor",
        "KernelClassifier",
        "KernelRegressorCV",
        "KernelClassifierCV",
        "AutoKernelRegressor",
        "AutoKernelClassifier",
    ]
    parameters: dict[str, Any]
    flat: bool
    feature_names: list[str] | None
    coding: dict[str, Any] | None = None
    targets: list[str] | None = None
    interval: Interval | None = None
    #: It is written only where there is one, since earlier releases refuse a model that has this key.
    scaled_interval: ScaledInterval | None = None
    job: dict[str, str] | None = None


class Classes(JsonRecord):
    labels: list[Any]
    dtype: str


class Manifest(JsonRecord):
    format: int
    written_by: str
    generation: Annotated[str, Field(pattern=f"^{GENERATION}$")]
    digests: dict[str, str]
    features: int
    settings: dict[str, Any]
    classes: Classes | None
    facts: Facts
    interface: Interface
    checksum: str | None = None


def newer(source: Location | str, written_by: object, what: str) -> InputError:
    """Return the error for a model that has ``what``, which only a later release knows."""
    place = f"in {source}" if isinstance(source, str) else f"at {source}"
    return InputError(
        f"The model {place}, from krr_dask {written_by}, has {what.rstrip('.')}. This version cannot read that. "
        "Upgrade krr_dask."
    )


def _checksum(stored: dict[str, Any]) -> str:
    content = {key: value for key, value in stored.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_group(location: Location, attributes: dict[str, Any]) -> None:
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (location / "zarr.json").write(json.dumps(group, indent=1, allow_nan=False).encode(), durable=True)


def write_manifest(location: Location, manifest: Manifest) -> None:
    stored = json.loads(json.dumps(manifest.to_json()))  # as a reader will see it, with every key as text
    write_group(location, {"krr_dask": stored | {"checksum": _checksum(stored)}})


def stored_manifest(location: Location) -> Any:
    """Return the manifest's JSON, unchecked, or None if the location holds no group of ours."""
    try:
        return json.loads((location / "zarr.json").read())["attributes"]["krr_dask"]
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
        return None
    except ValueError as error:
        raise damaged(location, "its zarr.json is not JSON") from error


def read_manifest(location: Location) -> Manifest:
    """Return the checked manifest. An error tells a missing model from a damaged one and from a later release's."""
    stored = stored_manifest(location)
    if not isinstance(stored, dict):
        inner = location / "model.zarr"
        hint = f"Did you mean {inner}?" if inner.exists() else "Give the model.zarr folder that a job or save() wrote."
        raise InputError(f"There is no krr_dask model at {location}. {hint}")
    number = stored.get("format")
    if isinstance(number, int) and number > FORMAT:
        raise newer(location, stored.get("written_by"), f"format {number}")
    if "checksum" in stored and stored["checksum"] != _checksum(stored):
        raise damaged(location, "its manifest has changed since it was saved")
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if "checksum" in stored or fault["type"] in ("literal_error", "extra_forbidden"):  # it was written so
            what = f"no {key}" if fault["type"] == "missing" else f"{key} = {fault['input']!r:.60}"
            raise newer(location, stored.get("written_by"), what) from None
        raise damaged(location, f"{key} in its manifest is missing or wrong") from None
