"""The keys that say where a table is, how it is written, and what its columns are for."""

import codecs
import datetime
import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from krr_dask._settings import Checked
from krr_dask._tables.conditions import checked_condition
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.window import Window, checked_span


def _text(value: Any) -> Any:
    """Turn a number or a date back into text, since YAML reads a column named 2020 as a number."""
    return str(value) if isinstance(value, int | float | datetime.date) else value


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _target(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["path"] and isinstance(value["path"], str):
        return value
    names = [_text(name) for name in _listed(value)]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("must be a column's name, a list of distinct names, or {path: FILE}")
    return names


def _block_sides(sides: Any) -> dict[str, float]:
    lengths = list(sides.values()) if isinstance(sides, dict) else []
    if not (lengths and all(isinstance(length, int | float) and 0 < length < math.inf for length in lengths)):
        raise ValueError(
            f"must give blocks a side in each column's units, as {{blocks: {{x: 5, y: 5}}}}; got {sides!r}"
        )
    return {str(name): float(length) for name, length in sides.items()}


def _split(value: Any) -> Any:
    if isinstance(value, dict) and list(value) in (["group"], ["time"]) and isinstance(_text(*value.values()), str):
        return {kind: _text(column) for kind, column in value.items()}
    if isinstance(value, dict) and list(value) == ["blocks"]:
        return {"blocks": _block_sides(value["blocks"])}
    if value != "random":
        raise ValueError(
            f"must be random, {{group: COLUMN}}, {{time: COLUMN}} or {{blocks: {{COLUMN: SIDE, ...}}}}; got {value!r}"
        )
    return value


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"must name a text encoding, such as utf-8 or cp1252; got {name!r}") from None


def _conditions(value: Any) -> Any:
    conditions = _listed(value)
    is_single = bool(conditions) and not isinstance(conditions[0], list)
    return list(map(checked_condition, [conditions] if is_single else conditions))


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[Name], BeforeValidator(_listed)]


class TextFormat(Checked):
    """The keys that say how a file is written, which ``predict`` takes as flags."""

    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    delimiter: Annotated[str, Field(min_length=1, max_length=1, pattern=r"[\t -!#-~]")] | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    na_values: Names = []
    header: bool = True
    format: Literal["libsvm"] | None = None

    @property
    def dialect(self) -> Dialect:
        conventions = self.encoding, self.delimiter, self.decimal, self.date_format, tuple(self.na_values)
        return Dialect(*conventions, self.header, self.format)


class WindowKeys(TextFormat):
    """The keys that also say which rows are wanted, which ``evaluate`` takes as flags."""

    filter: Annotated[list[Any], BeforeValidator(_conditions)] = []
    last: Annotated[Any, AfterValidator(lambda value: value if value is None else checked_span(value))] = None

    @property
    def window(self) -> Window:
        return Window.of(self.filter, self.last)


class DataKeys(WindowKeys):
    """The ``data`` section."""

    train: Name
    target: Annotated[Any, AfterValidator(_target)]
    features: Names = []
    exclude: Names = []
    id: Names = []
    categorical: Names = []
    weight: Name | None = None
    noise_variance: Name | None = None
    test: Name | None = None
    test_target: Name | None = None
    test_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    split: Annotated[Any, AfterValidator(_split)] = "random"
    missing: Literal["error", "drop", "mean"] = "error"

    @model_validator(mode="after")
    def _one_test_set(self) -> Self:
        if self.test and self.test_fraction:
            raise ValueError("takes test or test_fraction, not both")
        if bool(self.test and isinstance(self.target, dict)) != bool(self.test_target):
            raise ValueError("needs test_target exactly when it has a test file and target is {path: FILE}")
        return self

    @property
    def block_sides(self) -> dict[str, float]:
        return {} if self.split == "random" else self.split.get("blocks", {})

    @property
    def split_by(self) -> tuple[str, str | None]:
        """The kind of split, and its column. Blocks are groups that no one column names."""
        if self.block_sides:
            return "group", None
        return ("random", None) if self.split == "random" else next(iter(self.split.items()))
