"""Rows of delimited text that are not what their place suggests: data on top, and totals at the bottom."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

Row = Sequence[str]
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_GAPS = ("", "na", "nan", "?")
_SUMMARY = re.compile(
    r"((grand|overall|sub)[ -]?)?(totals?|totale|totaal|sum|summe|somme|gesamt|average|mean)( \(.*\))?:?", re.IGNORECASE
)


def _values(cell: str) -> list[float]:
    """What a cell may mean as a number, with either decimal mark."""
    bare = re.sub(r"[\s$€£%]", "", cell)
    readings = bare.replace(",", ""), bare.replace(".", "").replace(",", ".")
    return [float(text) for text in readings] if all(map(_NUMBER.fullmatch, readings)) else []


def _numbers(cells: Row, mark: int) -> list[float]:
    return [values[mark] for values in map(_values, cells) if values]


def _column(rows: Sequence[Row], position: int) -> list[str]:
    return [cell for row in rows if position < len(row) and (cell := row[position].strip())]


def _heads_numbers(row: Row, later: Sequence[Row]) -> bool:
    """Whether a row has a word above a column of numbers."""
    words = (at for at, cell in enumerate(row) if cell.strip().lower() not in _GAPS and not _values(cell))
    return any(2 * len(_numbers(below := _column(later, at), 0)) > len(below) for at in words)


def lies_among_data(row: Row, earlier: Sequence[Row], later: Sequence[Row]) -> bool:
    """Whether an earlier row has numbers wherever this one has, which a title above a header does not."""
    numeric = [position for position, cell in enumerate(row) if _values(cell)]
    alike = (len(other) == len(row) and all(_values(other[position]) for position in numeric) for other in earlier)
    return bool(numeric) and any(alike) and not _heads_numbers(row, later)


def _is_numbering(cells: Row) -> bool:
    """Numbers that serve as names: positions, years, or the steps of a scale such as wavelengths."""
    steps = [after - before for before, after in pairwise(_numbers(cells, 0))]
    counted = all(map(str.isdigit, cells)) and cells[0] in "01" and set(steps) <= {1}
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells)
    return counted or years or (len(steps) > 5 and (min(steps) > 0 or max(steps) < 0))


def is_data(row: Row, later: Sequence[Row]) -> bool:
    """Whether a row holds numbers, and every cell of it would pass for one of those below it."""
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


def _adds_up(cell: str, above: list[str], complete: bool) -> bool:
    """Whether a cell is the sum of a column; if just its last cells are known, whether it is as large."""
    for mark, value in enumerate(_values(cell)):
        numbers = _numbers(above, mark)
        total = math.fsum(numbers)
        large = abs(total) > 1.5 * max(map(abs, numbers), default=math.inf)
        if large and (math.isclose(value, total, rel_tol=1e-4) if complete else value / total > 0.9999):
            return True
    return False


def is_summary(row: Row, above: Sequence[Row], complete: bool) -> bool:
    """Whether a row is the total of those above it, which are all of the file's if ``complete``."""
    cells = [cell.strip() for cell in row]
    first = next((position for position, cell in enumerate(cells) if cell), 0)
    if len(above) < 3 or not any(map(_values, cells)):
        return False

    def sums(rows: Sequence[Row], complete: bool) -> int:
        return sum(_adds_up(cell, _column(rows, position), complete) for position, cell in enumerate(cells))

    recent = above[-20:]
    gap = any(not cell and len(_column(recent, position)) == len(recent) for position, cell in enumerate(cells))
    if _SUMMARY.fullmatch(cells[first]):  # unless it is a level like any other
        once = not any(map(_SUMMARY.fullmatch, _column(above, first)))
        return once and (gap or cells[first].lower().startswith(("average", "mean")) or sums(above, complete) > 0)
    # The last rows rule out nearly every file, and cheaply.
    return (gap or complete) and sums(recent, False) > 1 and sums(above, complete) > 1
