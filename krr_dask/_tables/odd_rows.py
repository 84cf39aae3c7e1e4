"""Rows of delimited text that are not what their place suggests: data on top, and totals at the bottom."""

import math
import re
from collections.abc import Sequence
from itertools import islice, pairwise

Row = Sequence[str]
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_COMPARED = 30
_GAPS = ("", "na", "nan", "?")
#: Words that may stand among numbers.
_NO_VALUE = re.compile(
    r"[-+]?inf(inity)?|n/a|null|none|nil|missing|<na>|\\n|[-.\u2013\u2014]*|#(n/a|.*[!?])", re.IGNORECASE
)
_SUMMARY = re.compile(
    r"((grand|overall|sub)[ -]?)?(totals?|totale|totaal|sum|summe|somme|gesamt|average|mean)( \(.*\))?:?", re.IGNORECASE
)


def _values(cell: str) -> list[float]:
    """Return a cell's value with a decimal point and with a decimal comma, or no values if it is not a number."""
    bare = re.sub(r"[\s$€£%]", "", cell)
    readings = bare.replace(",", ""), bare.replace(".", "").replace(",", ".")
    return [float(text) for text in readings] if all(map(_NUMBER.fullmatch, readings)) else []


def is_number(cell: str) -> bool:
    return bool(_values(cell)) and not re.search(r"\d\s+\d", cell)


def _numbers(cells: Row, mark: int) -> list[float]:
    """Return the numbers among the cells, read with a decimal point if ``mark`` is 0 and a comma if it is 1."""
    return [values[mark] for values in map(_values, cells) if values]


def _column(rows: Sequence[Row], position: int) -> list[str]:
    """Return the cells at a position that are not blank."""
    cells = (row[position].strip() for row in rows if position < len(row))
    return [cell for cell in cells if cell]


def _heads_numbers(row: Row, later: Sequence[Row]) -> bool:
    """Return whether a row has a word above a column of numbers."""
    words = (at for at, cell in enumerate(row) if cell.strip().lower() not in _GAPS and not _values(cell))
    columns = (_column(later, at) for at in words)
    return any(2 * len(_numbers(below, 0)) > len(below) for below in columns)


def _without_gaps(row: Row) -> list[str]:
    return ["" if _NO_VALUE.fullmatch(cell.strip()) else cell for cell in row]


def is_names(row: Row, later: Sequence[Row]) -> bool:
    """Return whether a row has words above numbers, and few numbers itself. One stray word makes no header."""
    cells = _without_gaps(row)
    return _heads_numbers(cells, later) and 2 * len(_numbers(cells, 0)) < len(_numbers(later[0], 0))


def lies_among_data(row: Row, earlier: Sequence[Row], later: Sequence[Row]) -> bool:
    """Return whether an earlier row has numbers wherever this one has, which a title above a header does not."""
    numeric = [position for position, cell in enumerate(row) if _values(cell)]
    alike = (len(other) == len(row) and all(_values(other[position]) for position in numeric) for other in earlier)
    return bool(numeric) and any(alike) and not _heads_numbers(row, later)


def _is_numbering(cells: Row) -> bool:
    """Return whether numbers look like names: positions, years, or the steps of a scale such as wavelengths."""
    steps = [after - before for before, after in pairwise(_numbers(cells, 0))]
    counted = all(map(str.isdigit, cells)) and cells[0] in "01" and set(steps) <= {1}
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells)
    return counted or years or (len(steps) > 5 and (min(steps) > 0 or max(steps) < 0))


def is_data(row: Row, later: Sequence[Row]) -> bool:
    """Return whether a row holds numbers, and every cell of it would pass for one of those below it."""
    numeric = [cell.strip() for cell in row if _values(cell)]
    if not numeric or not later or _is_numbering(numeric) or _heads_numbers(row, later):
        return False
    for position, cell in enumerate(map(str.strip, row)):
        below = _column(later, position)
        numbers = _numbers(below, 0)
        if _values(cell):
            spread = max(numbers, default=0) - min(numbers, default=0)
            if not numbers or not min(numbers) - 3 * spread <= _values(cell)[0] <= max(numbers) + 3 * spread:
                return False
        elif cell.lower() not in _GAPS and cell not in below and 2 * len(set(below)) < len(below):
            return False
    return True


def counts_from_zero(row: Row) -> bool:
    """Return whether a row is 0, 1, 2, ..., as pandas names the columns of a frame that has no names."""
    return len(row) > 2 and [cell.strip() for cell in row] == list(map(str, range(len(row))))


def may_be_data(row: Row, later: Sequence[Row]) -> bool:
    """Return whether nothing in a row marks it as names, though ``is_data`` may not be sure of it."""
    numeric = [at for at, cell in enumerate(row) if _values(cell)]
    if not numeric:
        others = [other for other in later if other != row]
        return bool(others) and all(cell.strip() in _column(others, at) for at, cell in enumerate(row))
    if _heads_numbers(_without_gaps(row), later):
        return False
    cells = [row[at].strip() for at in numeric]
    if not (all(map(str.isdigit, cells)) and _is_numbering(cells)):
        return True
    return bool(later) and all(cell.isdigit() for at in numeric for cell in _column(later, at))


def _adds_up(cell: str, above: list[str], complete: bool) -> bool:
    """Return whether a cell is the sum of a column; if just its last cells are known, whether it is as large."""
    for mark, value in enumerate(_values(cell)):
        numbers = _numbers(above, mark)
        total = math.fsum(numbers)
        large = abs(total) > 1.5 * max(map(abs, numbers), default=math.inf)
        if large and (math.isclose(value, total, rel_tol=1e-4) if complete else value / total > 0.9999):
            return True
    return False


def _sums(row: Row, above: Sequence[Row], complete: bool) -> list[bool]:
    """Return for each of a row's first numbers, zeros aside, whether it is the sum of its column."""
    numeric = islice((at for at, cell in enumerate(row) if any(_values(cell))), _COMPARED)
    return [_adds_up(row[at], _column(above, at), complete) for at in numeric]


def _label(row: Row) -> tuple[int, str]:
    """Return the position and the text of a row's first cell that is not blank."""
    return next(((at, cell.strip()) for at, cell in enumerate(row) if cell.strip()), (0, ""))


def may_be_summary(row: Row, recent: Sequence[Row]) -> bool:
    """Return whether a row could be a total. This quick test on a few rows rules out nearly every file."""
    return bool(_SUMMARY.fullmatch(_label(row)[1])) or any(_sums(row, recent, complete=False))


def is_summary(row: Row, above: Sequence[Row], complete: bool) -> bool:
    """Return whether a row is the total of those above it, which are all of the file's if ``complete``."""
    if len(above) < 3:
        return False
    sums = _sums(row, above, complete)
    if not sums:
        return False
    recent = above[-20:]
    (first, label) = _label(row)
    gap = any(not cell.strip() and len(_column(recent, at)) == len(recent) for at, cell in enumerate(row))
    if _SUMMARY.fullmatch(label):  # unless it is a level like any other
        once = not any(map(_SUMMARY.fullmatch, _column(above, first)))
        return once and (gap or any(sums) or label.lower().startswith(("average", "mean")))
    if len(row) > 2 and sum(bool(cell.strip()) for cell in row) == 1:  # a sum under one column alone
        return gap and complete and len(above) >= 5 and all(sums)
    # In sparse counts, a few cells equal their columns' sums by chance.
    return len(above) >= 5 and (gap or complete) and sum(sums) > max(1, len(sums) / 2)
