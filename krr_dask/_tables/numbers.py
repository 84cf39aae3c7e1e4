"""Numbers as people write them: decimal commas, grouped thousands, currency signs and percentages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._types import Array

_GAPS = "[ \u00a0\u202f\u2009'\u2019]"


def _pattern(decimal: str) -> str:
    point, group = ("[.]", ",") if decimal == "." else (",", "[.]")
    whole = rf"(\d+|[1-9]\d{{0,2}}(({group}|{_GAPS})\d{{3}})+)"
    return rf"(?i)^[+-]?(({whole}({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf|infinity)$"


def mask(values: Any) -> Array:
    """Return an Arrow array of booleans as NumPy, with null as false."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: Any, pattern: str) -> Array:
    return mask(pc.match_substring_regex(text, pattern))


def _bare(text: Any) -> Any:
    """Remove currency and percent signs, and write an accountant's or a typesetter's minus as '-'."""
    if not matches(text, "[\\p{Sc}%(\u2212]").any():
        return text
    text = pc.replace_substring_regex(text, r"[\s\p{Zs}]*(\p{Sc}|%$)[\s\p{Zs}]*", "")
    return pc.replace_substring(pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1"), "\u2212", "-")


def readable(text: Any) -> tuple[Array, Array]:
    """Mark the cells that are numbers with a decimal point, and those that are numbers with a decimal comma."""
    bare = _bare(text)
    return matches(bare, _pattern(".")), matches(bare, _pattern(","))


def parse_numbers(text: Any, decimal: str) -> tuple[Array, Array]:
    """Return the values, with NaN where a cell is null or unreadable, and a mask of the unreadable cells."""
    bare = _bare(text)
    good = matches(bare, _pattern(decimal))
    digits = pc.replace_substring_regex(
        pc.if_else(good, bare, None), f"{_GAPS}|[{',' if decimal == '.' else '.'}]|^[+]", ""
    )
    values = pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()).to_numpy(zero_copy_only=False)
    if bare is not text:
        values = np.where(mask(pc.ends_with(text, "%")), values / 100, values)
    return values, ~good & mask(pc.is_valid(text))


def gap_codes(na_values: Sequence[str]) -> Array:
    """Return the numbers that stand for a missing value. A marker that is no number gives NaN, which equals nothing."""
    return parse_numbers(pa.array(na_values, pa.string()), ".")[0]
