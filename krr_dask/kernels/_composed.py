"""A job's nested kernel, and columns given by name, as kernel objects that go by position."""

import copy
import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from krr_dask._data.checks import nearest
from krr_dask._space.globe import LATITUDES, LONGITUDES
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin, Kernel, Product, Scaled, Sum, checked_columns, positions
from krr_dask.kernels._distance import Labelled
from krr_dask.kernels._named import FAMILIES, family, make_kernel
from krr_dask.kernels._periodic import Periodic
from krr_dask.kernels._rotated import Rotated

#: The features that a named column became.
Finder = Callable[[str], Sequence[int]]
_JOINS = {"sum": Sum, "product": Product}
_NAMES = (*(name for name, known in FAMILIES.items() if not (known.precomputed or known.learned)), "periodic")


def finder(names: Sequence[str] | None) -> Finder | None:
    """Return a ``Finder`` for features that are one named column each, or None if they have no names."""

    def find(column: str) -> list[int]:
        assert names is not None
        known = list(map(str, names))
        if column not in known:
            raise InputError(f"The model names the column {column!r}, which X lacks. {nearest(column, known)}")
        return [known.index(column)]

    return None if names is None else find


def located(columns: Any, seen: Sequence[int], find: Finder | None, subject: str = "kernel") -> list[int]:
    """Return the columns' positions among the ``seen`` features, which are those an outer kernel lets through."""
    found: list[str | int] = []
    for column in checked_columns(columns):
        features = find(column) if find and isinstance(column, str) else None
        if features and not set(features) <= set(seen):
            raise InputError(f"A kernel names the column {column!r}, which the kernel around it leaves out.")
        found += [column] if features is None else [seen.index(feature) for feature in features]
    return positions(found, len(seen), subject).tolist()


def require_longitude_first(find: Finder) -> None:
    """Raise if the columns' names show that longitude and latitude are swapped. Small values would not show it."""
    for place, names in enumerate((LONGITUDES, LATITUDES)):
        for name in (spelt for usual in names for spelt in (usual, usual.title(), usual.upper())):
            try:
                found = list(find(name))
            except InputError:
                continue
            if found != [place]:
                raise InputError(
                    f"With coordinates='lonlat' the longitude is the first feature and the latitude the second, but "
                    f"{name!r} is not. Reorder the columns; in a job, list them under data.features."
                )
            break


def _check_keys(spec: dict[str, Any]) -> str:
    """Check one level of a nested kernel, and return its name, or ``sum`` or ``product``."""
    kinds = [key for key in ("name", *_JOINS) if key in spec]
    if len(kinds) != 1:
        raise InputError(f"A kernel needs exactly one of name, sum and product; got the keys {list(spec)}.")
    if kinds == ["name"] and spec["name"] not in _NAMES:
        raise InputError(f"Unknown kernel {spec['name']!r}. {nearest(str(spec['name']), _NAMES)}")
    kind = spec.get("name", kinds[0])
    takes = ("period", "length_scale") if kind == "periodic" else family(kind).takes
    allowed = (*kinds, "columns", "weight", "axes", "center", *takes)
    for key, value in spec.items():
        if key not in allowed:
            raise InputError(f"The kernel {kind} takes no {key}. {nearest(str(key), allowed)}")
        numbers = value if isinstance(value, list) and key in ("period", "length_scale") else [value]
        if key in ("weight", *takes) and not all(isinstance(number, Real) for number in numbers):
            hint = (
                f" To learn that of every term, set model.{key} to it."
                if value in ("auto", "per_feature", "full")
                else ""
            )
            raise InputError(f"The {key} of the kernel {kind} must be a number; got {value!r}.{hint}")
    if kind in _JOINS and not (isinstance(spec[kind], list) and spec[kind]):
        raise InputError(f"A kernel's {kind} must be a list of kernels; got {spec[kind]!r}.")
    if kind == "periodic" and "period" not in spec:
        raise InputError("The periodic kernel needs its period, in the column's own units.")
    return str(kind)


def _parts(spec: dict[str, Any], kind: str) -> list[Any]:
    return [part if isinstance(part, dict | Kernel) else {"name": part} for part in spec[kind]]


def terms(spec: Any) -> list[Any]:
    """Return the names and objects that a kernel is composed of, checking all that does not depend on the data."""
    if not isinstance(spec, dict):
        return [spec]
    kind = _check_keys(spec)
    if kind in _JOINS:
        return [term for part in _parts(spec, kind) for term in terms(part)]
    _built(spec | {"columns": None}, [0], None)
    return [kind]


def _built(spec: dict[str, Any], seen: Sequence[int], find: Finder | None) -> Kernel:
    kind = _check_keys(spec)
    columns = spec.get("columns")
    selected = None if columns is None else located(columns, seen, find)
    seen = seen if selected is None else [seen[position] for position in selected]
    arguments = {
        key: value for key, value in spec.items() if key not in ("name", "columns", "weight", "axes", "center")
    }
    if kind in _JOINS:
        kernel = functools.reduce(_JOINS[kind], (_resolved(part, seen, find) for part in _parts(spec, kind)))
    else:
        kernel = Periodic(**arguments) if kind == "periodic" else make_kernel(kind, len(seen), **arguments)
    if "axes" in spec or "center" in spec:
        kernel = Rotated(kernel, spec.get("axes", 0.0), spec.get("center"))
    if "weight" in spec or (selected is not None and kind in _JOINS):
        return Scaled(kernel, spec.get("weight", 1.0), columns=selected)
    return kernel.set_params(columns=selected) if selected is not None else kernel


def _resolved(kernel: Any, seen: Sequence[int], find: Finder | None) -> Kernel:
    if isinstance(kernel, dict):
        return _built(kernel, seen, find)
    kernel = copy.copy(kernel)
    if isinstance(kernel, Builtin):
        if kernel._selection is not None:
            selected = located(kernel.columns, seen, find)
            vars(kernel)["columns"] = tuple(selected)
            seen = [seen[position] for position in selected]
        for name, values in list(vars(kernel).items()):
            if isinstance(values, Labelled) and find and len(values) == len(seen):
                vars(kernel)[name] = tuple(np.array(values)[np.argsort(located(values.names, seen, find))].tolist())
        parts = {name: part for name, part in vars(kernel).items() if isinstance(part, Kernel)}
        vars(kernel).update({name: _resolved(part, seen, find) for name, part in parts.items()})
    return kernel


def by_position(kernel: Any, features: int, find: Finder | None) -> Any:
    """Return the ``kernel`` argument with no names left in it, as a copy that ``set_params`` cannot change later."""
    return _resolved(kernel, range(features), find) if isinstance(kernel, dict | Kernel) else kernel
