"""What the first lines of a text show: its separator, its columns' names, and the line on which its rows begin."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import note
from krr_dask._tables.names import numbered_names, plain_name
from krr_dask._tables.odd_rows import counts_from_zero, is_data, is_names, is_number, lies_among_data, may_be_data
from krr_dask.errors import InputError

#: The header must lie within this many lines.
HEAD_LINES = 100
_DELIMITERS = (",", ";", "\t", "|")
#: Stands for any run of spaces and tabs.
_RUNS = ""
_WORD = re.compile(rb'(?:"[^"]*"|\S)+')
_COMMENT = re.compile(rb"^#(?: .*)?$", re.MULTILINE)
_NO_HEADER = "data.header: false in a job, or --no-header for predict"


@dataclass(frozen=True)
class Head:
    """The separator, the names and the first rows of a delimited text."""

    delimiter: str
    #: The number of lines above the first row.
    lines: int
    names: list[str]
    #: The first rows, without the empty ones.
    rows: list[list[str]]
    #: Whether the cells lie between runs of spaces, which ``plain`` makes into the delimiter.
    aligned: bool = False
    #: Whether a line that starts with "# " is a comment, and whether the names are just the columns' numbers.
    comments: bool = False
    numbered: bool = False

    def plain(self, block: bytes) -> bytes:
        """Return the same lines as plain delimited text."""
        block = _COMMENT.sub(b"", block) if self.comments and b"#" in block else block
        return _tabbed(block) if self.aligned else block

    def finds(self, wanted: Sequence[str]) -> bool:
        return bool(set(map(plain_name, wanted)) & set(map(plain_name, self.names)))


def _tabbed(block: bytes) -> bytes:
    cells = _WORD.findall if b'"' in block else bytes.split
    return b"\n".join([b"\t".join(cells(line)) for line in block.split(b"\n")])


def split_lines(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return each row with the number of the line that it ends on, as far as the lines can be parsed."""
    if delimiter == _RUNS:
        lines = [_tabbed(line.encode()).decode() for line in lines]
        delimiter = "\t"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows = []
    try:
        for row in reader:
            rows.append((reader.line_num, row))
    except csv.Error:
        return rows
    return rows


def _filled(lines: list[str], delimiter: str) -> list[list[str]]:
    return [row for _, row in split_lines(lines, delimiter) if "".join(row).strip()]


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _head(delimiter: str, line: int, names: list[str], rows: list[list[str]]) -> Head:
    return Head(delimiter or "\t", line, names, rows, aligned=delimiter == _RUNS, comments=delimiter == _RUNS)


def _named(lines: list[str], wanted: Sequence[str], delimiters: Sequence[str]) -> Head | None:
    """Return the likeliest header, which is the first row that holds the wanted names."""
    targets = set(map(plain_name, wanted))
    best = None
    for delimiter in delimiters:
        numbered = split_lines(lines, delimiter)
        rows = [row for _, row in numbered]
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual = _usual_width([row for row in rows if row])
        for number, (line, row) in enumerate(numbered):
            # A title may be the target's name on its own, and a note may be "target, name".
            width = max(widths[number:])
            full = 2 * widths[number] > width
            if delimiter == _RUNS:  # any sentence has cells, but a header lacks at most that of the rows' names
                width = usual
                full = usual - 1 <= len(row) <= usual
            found = len(targets.intersection(plain_name(cell) for cell in row if cell.strip())) if full else 0
            if found and lies_among_data(row, rows[:number], rows[number + 1 :]):
                found = 0  # a value that happens to equal a name
            fits_aligned_rows = bool(found) and delimiter == _RUNS and len(row) == usual
            rank = found, full and width > 1, width, fits_aligned_rows, -number
            if best is None or rank > best[0]:
                later = [later for later in rows[number + 1 :] if "".join(later).strip()]
                best = rank, _head(delimiter, line, row, later)
    return best[1] if best else None


def _comment_lines(lines: list[str]) -> int:
    """Count the lines on top that are comments or empty.

    A value such as #N/A is no comment: it has numbers beside it, or its like below.
    """

    def leading(is_comment: Callable[[str], object]) -> int:
        return sum(1 for _ in itertools.takewhile(is_comment, lines))

    spaced = re.compile(r"#+\s|\s*$").match
    count = leading(lambda line: spaced(line) or line[0] == "#" and not any(map(is_number, re.split(r"[,;|\s]", line))))
    return leading(spaced) if count == len(lines) or any(re.match(r"#\w", line) for line in lines[count:]) else count


def _bare(lines: list[str], delimiters: Sequence[str]) -> Head:
    """Read the lines as if there were no header, by the separator that gives the most even rows of numbers."""
    top = _comment_lines(lines)
    body = [line for line in lines[top:] if not line.startswith("# ")]

    def rank(rows: list[list[str]]) -> tuple[bool, float, float]:
        width = _usual_width(rows)
        even = [row for row in rows if len(row) == width]
        numbers = sum(is_number(cell) for row in even for cell in row[:50]) / max(min(width, 50), 1)
        return width > 1 and 2 * len(even) > len(rows), numbers, len(even)

    splits = {delimiter: _filled(body, delimiter) for delimiter in delimiters}
    best = max(splits, key=lambda delimiter: rank(splits[delimiter]))
    head = _head(best, top, numbered_names(_usual_width(splits[best])), splits[best])
    return replace(head, comments=True, numbered=True)


def _commented(lines: list[str], wanted: Sequence[str], bare: Head) -> Head | None:
    """Find the names in a comment, as ``numpy.savetxt`` writes them. They may have another separator than the rows."""
    if not bare.rows or is_names(bare.rows[0], bare.rows[1:]) or not any(map(is_number, bare.rows[0])):
        return None
    comments = [line.lstrip("#") for line in reversed(lines[: bare.lines]) if line.strip("#-= \t\r\n")]
    for line, delimiter in itertools.product(comments, (*_DELIMITERS, _RUNS)):
        for names in _filled([line], delimiter):
            head = replace(bare, names=names, numbered=False)
            fits = len(names) == len(bare.names) and not may_be_data(names, bare.rows)
            if fits and (line is comments[0] or head.finds(wanted)):
                return head
    return None


def _delimiters(lines: list[str], given: str | None) -> Sequence[str]:
    """Return the separators to try. Two spaces in a row enclose an empty cell, unless they align the columns."""
    if given != " ":
        return (given,) if given else _DELIMITERS
    body = lines[_comment_lines(lines) :]
    rows = _filled(body, _RUNS)
    return (_RUNS,) if len(set(map(len, rows))) == 1 and rows != _filled(body, " ") else (" ",)


def _is_sound(head: Head, wanted: Sequence[str]) -> bool:
    """Return whether a header holds a wanted name, splits as its rows do, and is not itself data."""
    splits_rows = not head.rows or (_usual_width(head.rows) > 1) == (len(head.names) > 1)
    named = head.finds(wanted) if wanted else len(head.names) > 1
    return named and splits_rows and not is_data(head.names, head.rows)


def _with_names(lines: list[str], wanted: Sequence[str], delimiters: Sequence[str], bare: Head) -> Head | None:
    """Find the header in a delimited row, or else in a comment, or else in a row that is aligned by spaces."""
    head = _named(lines, wanted, delimiters)
    hashed = head and head.delimiter in " \t" and head.names[:1] == ["#"] and len(head.names) > len(bare.names)
    if head and not hashed and _is_sound(head, wanted):
        return head
    if commented := _commented(lines, wanted, bare):
        return commented
    spaced = _named(lines, wanted, (_RUNS,)) if len(delimiters) > 1 else None
    if spaced and len(spaced.names) > 1 and _usual_width(spaced.rows) > 1:
        # Words such as "class 1" are one column, unless the wanted names show otherwise.
        numeric = bare.aligned and 2 * sum(map(is_number, spaced.rows[0])) > len(spaced.rows[0])
        return spaced if numeric or spaced.finds(wanted) else head
    return head


def _as_wide_as_its_rows(head: Head, source: object) -> Head:
    """Mend a header whose width differs from its rows' by a trailing separator or by R's row names."""
    names = head.names
    later = head.rows
    # A separator may end the header and not the rows, or the rows and not the header.
    if later and not "".join(names[len(later[0]) :] + later[0][len(names) :]).strip():
        return replace(head, names=(names + [""] * len(later[0]))[: len(later[0])])
    if not later or any(len(row) != len(names) + 1 for row in later[:-1] or later):
        return head
    problem = f"The header of {source} has {len(names):,} names, but its rows have {len(names) + 1:,} cells"
    firsts = [row[0].strip() for row in later[:-1] or later]
    if all(map(is_number, firsts)) and len(set(firsts)) < len(firsts):  # R's row numbers never repeat
        raise InputError(f"{problem}. Give every column a name.")
    note(f"{problem}. The first is taken for a row's name, as R writes it. If it is not, give every column a name.")
    return replace(head, names=["", *names])


def _refuse_geo_eas(lines: list[str], source: object) -> None:
    """Refuse a Geo-EAS file.

    It has a title, the number of columns, and then a line for each, which could pass for a header.
    """
    counted = re.fullmatch(r"(\d+)(\s.*)?", "".join(lines[1:2]).strip())
    count = int(counted[1]) if counted else 0
    if not 2 <= count < len(lines) - 2:
        return
    names = [line.strip() for line in lines[2 : 2 + count]]
    row = lines[2 + count].split()
    if len(row) == count and all(map(is_number, row)) and all(name[:1].isalpha() for name in names):
        raise InputError(
            f"{source} is in the Geo-EAS (GSLIB) format, with a line for each column's name. Replace its first "
            f"{count + 2} lines with one line of {count} names."
        )


def _shown(row: Sequence[str]) -> str:
    return ", ".join(row)[:60]


def _checked_bare(bare: Head, source: object) -> Head:
    if not bare.rows:
        raise InputError(f"{source} has no rows in its first {HEAD_LINES} lines, but for comments. Check its quotes.")
    if is_names(bare.rows[0], bare.rows[1:]):
        raise InputError(
            f"{source} is said to have no header, but line {bare.lines + 1} has words above numbers "
            f"({_shown(bare.rows[0])}). If they are names, leave out {_NO_HEADER}; if not, mend that line."
        )
    return bare


def _has_header(lines: list[str], wanted: Sequence[str], delimiters: Sequence[str], bare: Head, source: object) -> bool:
    """Return whether a file that is expected to have no header has one after all."""
    if bare.rows and counts_from_zero(bare.rows[0]):
        raise InputError(
            f"Line {bare.lines + 1} of {source} ({_shown(bare.rows[0])}) could be a row or the columns' numbers. "
            "Say which with --header or --no-header."
        )
    head = _named(lines, wanted, delimiters)
    return not bare.rows or bool(head and head.finds(wanted)) or is_names(bare.rows[0], bare.rows[1:])


def read_head(lines: list[str], wanted: Sequence[str], dialect: Dialect, source: object) -> Head:
    """Work out a text's separator and header from its first lines.

    The header is expected to hold the ``wanted`` names.
    """
    _refuse_geo_eas(lines, source)
    delimiters = _delimiters(lines, dialect.delimiter)
    # On a tie the comma comes late, since it may be a decimal mark.
    bare = _bare(lines, delimiters if dialect.delimiter else (*reversed(delimiters), _RUNS))
    has_header = dialect.header
    if has_header is None:
        has_header = _has_header(lines, wanted, delimiters, bare, source)
    if not has_header:
        return _checked_bare(bare, source)
    if (head := _with_names(lines, wanted, delimiters, bare)) is None:
        raise InputError(f"Cannot find a header in the first {HEAD_LINES} lines of {source}. Check its quotes.")
    if bare.finds(wanted) and not head.finds(wanted) and not is_names(bare.rows[0], bare.rows[1:]):
        head = replace(bare, lines=bare.lines + 1, names=bare.rows[0])
    if head.numbered or is_data(head.names, head.rows):
        raise InputError(
            f"{source} has no header: line {head.lines} holds values like those below it ({_shown(head.names)}). "
            f"Add a first line with the columns' names, or call them column_1, column_2, ... with {_NO_HEADER}."
        )
    if may_be_data(head.names, head.rows):
        note(
            f"Line {head.lines} of {source} is taken for the columns' names, though it could be a row "
            f"({_shown(head.names)}). If it is one, say so with {_NO_HEADER}."
        )
    return _as_wide_as_its_rows(head, source)
