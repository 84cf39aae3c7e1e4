"""How a value is spelt as a level, a class or a group, so that it is one label whatever type it was stored in.

Arrow's own spelling depends on the type: 36061000100 as a float is 3.60610001e+10, and a date has as many zeros as its
unit. Models and checkpoints whose conventions lack ``BY_VALUE`` hold that spelling, and are still read with it.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._tables.arrow_values import bytes_as_text, is_period, period_names

#: The convention with which all new reading starts.
BY_VALUE = {"labels": "by value"}

_LARGE_FLOAT = r"-?[1-9](\.\d*[1-9])?(e\+|E)1\d"
_MOMENT = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:?\d\d)?"
_TIME_OF_DAY = r"\d\d:\d\d:\d\d\.\d+"
_RESPELT = f"^(-0|{_LARGE_FLOAT}|{_MOMENT}|{_TIME_OF_DAY})$"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HEXADECIMAL = re.compile(r"([0-9a-f]{2})+")


def is_by_value(conventions: Mapping[str, str]) -> bool:
    return BY_VALUE.items() <= conventions.items()


def _without_trailing_zeros(number: str) -> str:
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _moment(cell: str) -> str:
    """Spell a moment in UTC if it has a zone, and as a date if it has none and is midnight."""
    try:
        moment = pd.Timestamp(cell)
    except ValueError:
        return cell
    return str(moment.tz_convert("UTC")) if moment.tz else str(moment).removesuffix(" 00:00:00")


def _respelt(cell: str) -> str:
    if cell == "-0":
        return "0"
    if re.fullmatch(_LARGE_FLOAT, cell):
        return format(Decimal(cell), "f")
    if re.fullmatch(_TIME_OF_DAY, cell):
        return _without_trailing_zeros(cell)
    return _moment(cell) if re.fullmatch(_MOMENT, cell) else cell


def _each_distinct(spell: Callable[[Any], str], values: Any) -> Any:
    encoded = pc.dictionary_encode(values)
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def as_text(values: Any) -> Any:
    """Return a column as text. Types whose text would not show their value are spelt here."""
    if is_period(values):
        return period_names(values)
    if pa.types.is_duration(values.type):
        return _each_distinct(lambda duration: str(pd.Timedelta(duration)), values)
    if pa.types.is_decimal(values.type):
        return _each_distinct(
            lambda cell: _without_trailing_zeros(format(Decimal(cell), "f")), values.cast(pa.string())
        )
    return pc.cast(values, pa.string())


def respelt(text: Any) -> Any:
    """Give large numbers, moments and times of day the one spelling that does not depend on their type."""
    chosen = pc.match_substring_regex(text, _RESPELT).fill_null(False)
    cells = text.filter(chosen).to_pylist()
    return pc.replace_with_mask(text, chosen, pa.array(map(_respelt, cells), text.type)) if cells else text


def _key(label: str) -> str:
    return label.replace("-", "") if _UUID.fullmatch(label) else _respelt(bytes_as_text(label.encode()))


def _texts_of_hexadecimal(levels: list[str]) -> dict[str, int]:
    """Find the levels that are text in hexadecimal, as earlier releases spelt it beside bytes that were not text."""
    texts = {}
    has_bytes = False
    for position, level in enumerate(levels):
        if _HEXADECIMAL.fullmatch(level):
            with suppress(UnicodeDecodeError):
                texts[bytes.fromhex(level).decode().strip()] = position
                continue
            has_bytes |= not level.isdigit()
    return texts if has_bytes else {}


def positions_by_value(labels: Any, levels: list[str], conventions: Mapping[str, str]) -> Any:
    """Return the position of the level that spells each label's value in another way, or null if none does."""
    positions = {} if is_by_value(conventions) else _texts_of_hexadecimal(levels)
    positions |= {_key(level): position for position, level in enumerate(levels)}
    encoded = pc.dictionary_encode(labels)
    found = [positions.get(_key(label)) for label in encoded.dictionary.to_pylist()]
    return pa.array(found, pa.int32()).take(encoded.indices)
