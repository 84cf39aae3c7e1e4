"""Arrow columns whose stored values are not what they mean: bytes, and pandas' periods."""

import re
from contextlib import suppress
from typing import Any

import pandas.core.arrays.arrow.extension_types  # noqa: F401  (without it, Arrow reads a period as its ordinal)
import pyarrow as pa
import pyarrow.compute as pc

_BYTES = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)
#: The control characters, but for tabs and line breaks.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def _extension_name(values: Any) -> str | None:
    return values.type.extension_name if isinstance(values, pa.ExtensionArray) else None


def is_period(values: Any) -> bool:
    return _extension_name(values) == "pandas.period"


def period_starts(periods: Any) -> Any:
    return pa.array(periods.to_pandas().dt.to_timestamp())


def period_names(periods: Any) -> Any:
    """Spell periods as pandas does, such as 2020-01 or 2020Q1."""
    return pa.array(periods.to_pandas().astype("string"), pa.string())


def bytes_as_text(cell: bytes) -> str:
    """Return the text that the bytes are, or else their hexadecimal digits."""
    with suppress(UnicodeDecodeError):
        text = cell.decode()
        if not _CONTROL.search(text):
            return text
    return cell.hex()


def _binary_as_text(values: Any) -> Any:
    """Spell each cell by its bytes alone, so that it is the same in whichever batch it lies."""
    with suppress(pa.ArrowInvalid):
        text = values.cast(pa.string())
        if not pc.any(pc.match_substring_regex(text, _CONTROL.pattern)).as_py():
            return text
    return pa.array([None if cell is None else bytes_as_text(cell) for cell in values.to_pylist()], pa.string())


def _is_bytes(kind: Any) -> bool:
    return any(test(kind) for test in _BYTES)


def legible(values: Any) -> Any:
    """Return a column in a type that cells are read from. UUIDs, and bytes that are not text, become hexadecimal."""
    if isinstance(values, pa.DictionaryArray):
        kind = values.type.value_type
        if _is_bytes(kind) or pa.types.is_string_view(kind) or isinstance(kind, pa.BaseExtensionType):
            return legible(values.dictionary).take(values.indices)
    if _extension_name(values) == "arrow.uuid":
        return pa.array([cell and cell.hex() for cell in values.storage.to_pylist()], pa.string())
    if isinstance(values, pa.ExtensionArray) and not is_period(values):
        values = values.storage
    if pa.types.is_string_view(values.type):
        return values.cast(pa.string())
    return _binary_as_text(values) if _is_bytes(values.type) else values
