"""Ranges of bytes in delimited text that hold whole rows, and so can be read apart."""

import codecs
import io
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

#: In these encodings, the byte of a line break, a quote or a separator is never part of another character.
_PLAIN = re.compile(r"utf-8(-sig)?|ascii|iso8859-\d+|cp125\d")
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class TextRange:
    """The bytes from ``start`` up to ``stop`` of a text file, and the number of rows in them."""

    start: int
    stop: int
    rows: int


def is_plain(encoding: str, delimiter: str) -> bool:
    return bool(_PLAIN.fullmatch(codecs.lookup(encoding).name)) and delimiter.isascii()


def _closes_its_quotes(lines: bytes, delimiter: str) -> bool:
    """Return whether no cell runs over the end of a line. A quote counts only at the start of a cell, as for Arrow."""
    mark = f"\\x{ord(delimiter):02x}"
    cell = f'(?:"(?:[^"\\n]|"")*")?(?:[^"{mark}\\n][^{mark}\\n]*)?'
    row = f"{cell}(?:{mark}{cell})*"
    return pc.match_substring_regex(pa.scalar(lines, pa.binary()), f"\\A(?:{row}\\n)*{row}\\z").as_py()


def _has_lone_return(lines: bytes) -> bool:
    return b"\r" in lines and lines.count(b"\r") != lines.count(b"\r\n")


def _rest_of_line(file: Any) -> bytes:
    # A remote file's own readline takes no limit.
    return io.IOBase.readline(file, _LONGEST_LINE)


def whole_rows(file: Any, start: int, stop: int, header_lines: int, delimiter: str) -> TextRange | None:
    """Return the range of lines that begin after byte ``start``, or below the header, and up to ``stop``.

    Return None unless each of those lines is one whole row.
    """
    file.seek(start)
    above = [_rest_of_line(file) for _ in range(1 if start else header_lines)]
    if any(len(line) == _LONGEST_LINE or _has_lone_return(line) for line in above):
        return None
    first = file.tell()
    rows = 0
    while file.tell() <= stop:
        lines = file.read(min(stop - file.tell(), _LONGEST_LINE))
        rest = _rest_of_line(file)
        lines += rest
        if not lines:
            break
        if len(rest) == _LONGEST_LINE or _has_lone_return(lines):
            return None
        if b'"' in lines and not _closes_its_quotes(lines, delimiter):
            return None
        rows += lines.count(b"\n")
        if not lines.endswith(b"\n"):
            rows += 1
    return TextRange(first, file.tell(), rows)
