"""What a user may say about a file that cannot be told from the file."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """How a file is written. A field that is None is worked out from the file."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    na_values: Sequence[str] = ()
    header: bool | None = True
    format: str | None = None
