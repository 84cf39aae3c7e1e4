"""Helpers for errors that name the place of a fault and its likely fix."""

import difflib
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError


def library(value: object) -> str:
    """Return the package that a value's type, or one of its bases, comes from. Nothing is imported to ask."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((name for name in packages if name in ("pandas", "polars", "xarray", "zarr")), packages[0])


def nearest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or lists them, to end an error message with."""
    choices = list(choices)
    near = difflib.get_close_matches(name.casefold(), [choice.casefold() for choice in choices], 1)
    if near:
        return f"Did you mean {next(choice for choice in choices if choice.casefold() == near[0])!r}?"
    return f"The choices are {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."


def require_finite(name: str, values: Matrix, first_row: int = 0, first_column: int = 0) -> None:
    """Raise an error that names the first NaN or infinity, in a part of an array that starts at this row and column."""
    if np.isfinite(values.data if sparse.issparse(values) else values).all():
        return
    if sparse.issparse(values):
        entries = values.tocoo()
        at = np.argmin(np.isfinite(entries.data))
        value = entries.data[at]
        place = (entries.row[at], entries.col[at])
    else:
        place = tuple(np.argwhere(~np.isfinite(values))[0])
        value = values[place]
    where = f"row {first_row + place[0]}" + (f", column {first_column + place[1]}" if len(place) > 1 else "")
    raise InputError(
        f"{name} contains {'NaN' if np.isnan(value) else 'infinity'} at {where} (counted from 0). "
        "Remove that row or fill in the value."
    )


def require_variances(values: Array, first_row: int = 0, name: str = "noise_variance") -> None:
    """Raise unless each row's variance is finite and not negative."""
    require_finite(name, values, first_row)
    if values.min(initial=0) < 0:
        row = int(values.argmin())
        raise InputError(f"{name} is negative ({values[row]:g}) at row {first_row + row}. Variances are zero or more.")
