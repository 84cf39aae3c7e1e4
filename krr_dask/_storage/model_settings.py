"""A model's settings as JSON data, and back."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._formats.identity import answer_settings
from krr_dask._settings import Settings
from krr_dask._specs import build, describe, import_object
from krr_dask._storage.manifest import Manifest, newer
from krr_dask.errors import InputError
from krr_dask.kernels._bound import Space

_BUILTIN_PREFIXES = ("krr_dask.kernels:", "krr_dask.losses:")


def describe_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON data, or raise for a kernel or loss that could not be loaded again.

    Paths and budgets are left out, since they belong to a run and not to a model.
    """
    values = answer_settings(settings)
    if not isinstance(settings.centers, str):
        values["centers"] = "given"
    if not isinstance(settings.random_state, int | np.integer):
        values["random_state"] = None
    if isinstance(settings.class_weight, dict):
        values["class_weight"] = list(settings.class_weight.items())
    return describe(values)


def _specs(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every ``{class: ...}`` in JSON data."""
    if isinstance(value, dict) and "class" in value:
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _specs(item)


def _require_known(location: Location, manifest: Manifest, spec: dict[str, Any]) -> None:
    try:
        inspect.signature(import_object(spec["class"])).bind_partial(**{key: None for key in spec if key != "class"})
    except InputError:
        raise newer(location, manifest.written_by, f"the class {spec['class']}") from None
    except TypeError as error:
        raise newer(location, manifest.written_by, f"a {spec['class']} that {error}") from None


def read_settings(location: Location, manifest: Manifest, trust: bool) -> Settings:
    """Return the manifest's settings. Centres that were given are left for the caller to put in."""
    specs = list(_specs(manifest.settings))
    builtin = [spec for spec in specs if str(spec["class"]).startswith(_BUILTIN_PREFIXES)]
    for spec in builtin:
        _require_known(location, manifest, spec)
    # What goes wrong in a user's class is no matter of versions.
    values = build(manifest.settings, trust) if len(builtin) < len(specs) else None
    try:
        values = values or build(manifest.settings, trust)
        if isinstance(values["class_weight"], list):
            values["class_weight"] = dict(values["class_weight"])
        if values["centers"] == "given":
            values["centers"] = "uniform"
        settings = Settings.checked(values)
        settings.bound_kernel(Space(manifest.features))
    except InputError as error:
        raise newer(location, manifest.written_by, f"settings that are not known here ({error})") from None
    return settings
