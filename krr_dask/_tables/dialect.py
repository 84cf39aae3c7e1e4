"""What a user may say about a file that cannot be told from the file."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """None means to work it out."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    na_values: Sequence[str] = ()
    header: bool | None = True
    format: str | None = None
