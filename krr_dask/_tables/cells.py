"""From a column of cells to numbers or labels. Whatever cannot be read is an error that names its place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from krr_dask._data.rows import as_float
from krr_dask._tables import dates
from krr_dask._tables.arrow_values import is_period, period_starts
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch, note
from krr_dask._tables.labels import BY_VALUE, as_text, is_by_value, respelt
from krr_dask._tables.numbers import gap_codes, mask, matches, parse_numbers, readable
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: Missing in any column, and also missing where a number or a date is expected. Letter case is ignored.
MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n", "nat")
MISSING_NUMBER = (
    "none",
    "nil",
    "missing",
    "n.a.",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    ".",
    "#div/0!",
    "#value!",
    "#num!",
    "#ref!",
    "#null!",
    "#name?",
)
_TRUE, _FALSE = ("true", "yes"), ("false", "no")
_SAMPLE = 2000
_FEW_LEVELS = 1000
_MOST_WARNINGS = 10


def is_text(values: Any) -> bool:
    return (
        pa.types.is_string(values.type) or pa.types.is_large_string(values.type) or pa.types.is_string_view(values.type)
    )


def is_vector(values: Any) -> bool:
    return not isinstance(values, pa.Array) or hasattr(values.type, "value_type")


def undictionaried(values: Any) -> Any:
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def _among(text: Any, spellings: Any) -> Any:
    """Mark the cells that are one of these lower-case spellings, whatever their letter case."""
    return pc.is_in(pc.utf8_lower(text), pa.array(list(spellings), pa.string()))


class Known(NamedTuple):
    """The conventions found so far in one file, and in all files."""

    found: dict[str, str]
    conventions: dict[str, str]


@dataclass
class CellReader:
    """A reader of one table's cells. Once it has learnt a file's conventions, it keeps to them for that file."""

    dialect: Dialect
    #: Whether a few unreadable cells or lines count as missing, with a warning, and not as an error.
    lenient: bool = False
    #: The conventions found in this file, and those of earlier files or of training, which settle a tie.
    found: dict[str, str] = field(default_factory=dict)
    fallback: dict[str, str] = field(default_factory=BY_VALUE.copy)
    #: In a task, the warnings wait here for the driver.
    held: list[str] | None = None
    _warnings: int = 0

    @property
    def conventions(self) -> dict[str, str]:
        return {key: value for key, value in (self.fallback | self.found).items() if key != "file"}

    def known_at(self, batch: Batch | None = None) -> Known:
        """Return the conventions by which this batch is read or, without a batch, the rest of the current file."""
        same = batch is None or self.found.get("file", batch.place) == batch.place
        return Known({key: value for key, value in self.found.items() if same and key != "file"}, self.conventions)

    def knowing(self, known: Known) -> "CellReader":
        """Return a reader for a task, which goes on from these conventions and holds its warnings back."""
        return CellReader(self.dialect, self.lenient, dict(known.found), dict(known.conventions), held=[])

    def warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            if self.held is None:
                note(message)
            else:
                self.held.append(message)

    def _enter(self, batch: Batch) -> None:
        """Begin a new file if the batch comes from one. The conventions found so far then only settle ties."""
        if self.found.setdefault("file", batch.place) != batch.place:
            self.fallback = self.conventions
            self.found = {"file": batch.place}

    def _unreadable(self, batch: Batch, count: int, problem: str, fix: str) -> None:
        """Report ``count`` unreadable rows, as an error or as a warning.

        Many faults point to a misread format, so leniency ends at 1% of the rows.
        """
        if not self.lenient or count > max(2, batch.count // 100):
            hint = (
                f" There are {count:,} such rows nearby."
                if count > 1
                else " With data.missing set to drop or mean, it counts as missing."
            )
            raise InputError(f"{problem}. {fix}.{hint}")
        others = f", like {count - 1:,} more nearby" if count > 1 else ""
        self.warn(f"{problem}. It counts as missing{others}.")

    def _text(self, values: Any, missing: Sequence[str] = MISSING + MISSING_NUMBER) -> Any:
        """Return trimmed text with missing cells as null."""
        text = pc.utf8_trim_whitespace(pc.cast(values, pa.string()))
        if pc.any(pc.starts_with(text, '"')).as_py():  # quoted after a space, so the parser kept the quotes
            text = pc.replace_substring_regex(text, '^"(.*)"$', r"\1")
        return pc.if_else(
            _among(text, [*missing, *(value.strip().lower() for value in self.dialect.na_values)]), None, text
        )

    def blank_rows(self, batch: Batch) -> Array:
        """Mark the rows of a text file that have nothing in any cell.

        Lines that could not be split are reported here.
        """
        damaged = batch.damaged
        if damaged.any():
            row = int(damaged.argmax())
            problem = f"{batch.where(row)} {batch.faults[batch.numbers[row]]}"
            self._unreadable(batch, int(damaged.sum()), problem, "Remove that line, or mend its separators and quotes")
        if self.held is None:
            for message in batch.totals.values():
                note(message)
        blank = ~damaged & ~batch.rows_among(batch.filled_elsewhere) & (batch.delimiter is not None)
        for name, values in batch.columns.items():
            if blank.any() and name not in batch.untyped and isinstance(values, pa.Array) and is_text(values):
                blank &= mask(pc.equal(pc.utf8_trim_whitespace(values), ""))
        # With one column, an empty line before the last value is a missing value.
        return np.logical_and.accumulate(blank[::-1])[::-1] if batch.single else blank

    def kind(self, batch: Batch, name: str) -> str | None:
        """Return the kind of most of a column's cells: number, boolean, date, vector or text.

        Return None if all are missing.
        """
        values = undictionaried(batch.columns[name])
        if is_vector(values):
            return "vector"
        if is_period(values):
            values = period_starts(values)
        if not is_text(values):
            kinds = {"boolean": pa.types.is_boolean, "date": pa.types.is_temporal}
            if pa.types.is_nested(values.type):
                raise InputError(
                    f"The column {name!r} holds {values.type} values. Flatten it, or list it under data.exclude."
                )
            kind = next((kind for kind, test in kinds.items() if test(values.type)), "number")
            empty = values.null_count == len(values) or (kind == "number" and np.isnan(self._typed(values)).all())
            return None if empty else kind
        text = self._text(values).drop_null()
        if len(text) == 0:
            return None
        sample = text[:_SAMPLE]
        if self.dialect.date_format and dates.has_format(pc.unique(sample).to_pylist(), self.dialect.date_format):
            return "date"
        if np.logical_or(*readable(sample)).mean() > 0.5:
            return "number"
        if mask(_among(text, _TRUE + _FALSE)).all():
            return "boolean"
        return "date" if self._date_formats(pc.unique(sample).to_pylist()) else "text"

    def has_words(self, batch: Batch, name: str) -> bool:
        """Return whether a column that its file calls text has recurring levels, of which not all are numbers."""
        values = undictionaried(batch.columns[name])
        if not batch.is_typed(name) or is_vector(values) or not is_text(values):
            return False
        text = self._text(values).drop_null()
        levels = pc.unique(text)
        return len(levels) <= np.clip(len(text) // 2, 10, _FEW_LEVELS) and not np.logical_or(*readable(levels)).all()

    def _date_formats(self, cells: list[str]) -> list[str]:
        """Return the user's format if it reads most of the cells, and otherwise the best guesses."""
        given = self.dialect.date_format
        if given and np.isfinite(dates.parse_dates(cells, given)).mean() > 0.5:
            return [given]
        return dates.best_formats(cells)

    def _decimal(self, batch: Batch, numeric: list[str]) -> str:
        """Return the file's decimal mark, from the first cells that can be read only one way."""
        key = f"decimal {batch.delimiter}"  # another separator suggests another locale
        if self.dialect.decimal:
            self.found[key] = self.dialect.decimal
        if key in self.found:
            return self.found[key]
        evidence: dict[str, int] = {}
        doubtful: str | None = None
        for name in numeric:
            values = undictionaried(batch.columns[name])
            if isinstance(values, pa.Array) and is_text(values):
                rows = np.flatnonzero(mask(pc.match_substring_regex(values, "[.,]")))[:_SAMPLE]
                text = self._text(values.take(rows))
                point, comma = readable(text)
                for mark, only_this_way in ((".", point & ~comma), (",", comma & ~point)):
                    evidence[mark] = evidence.get(mark, 0) + int(only_this_way.sum())
                unsure = point & comma & (mask(pc.match_substring(text, ",")) | (batch.delimiter == ";"))
                if doubtful is None and unsure.any():
                    row = unsure.argmax()
                    doubtful = f"{batch.where(rows[row])} has {text[row].as_py()!r} in {name!r}"
        if any(evidence.values()):
            self.found[key] = max(evidence, key=lambda mark: evidence[mark])
        elif doubtful and key not in self.fallback:
            raise InputError(
                f"{doubtful}, where the mark could be a decimal one or group thousands. Say which is the decimal mark: "
                "data.decimal in a job, or --decimal for predict."
            )
        return self.found.get(key) or (self.fallback[key] if doubtful else ".")

    def _date_format(self, batch: Batch, name: str, text: Any) -> str:
        """Return the file's format for a column, from the first cells that show it."""
        key = f"date {name}"
        if key in self.found:
            return self.found[key]
        cells = pc.unique(text.drop_null()).to_pylist()
        earlier = self.fallback.get(key)
        if not cells:
            return dates.ISO
        if earlier and not self.dialect.date_format and dates.reads_all(cells, earlier):
            forms = [earlier]
        else:
            forms = self._date_formats(cells)
        if earlier and (earlier in forms or not forms):
            forms = [earlier]
        if not forms:
            return dates.ISO
        if len(forms) > 1:
            raise InputError(
                f"The dates in column {name!r} from {batch.where(0)}, such as {cells[0]!r}, could be day "
                "first or month first. "
                f"Set data.date_format in a job, or --date-format for predict, to {' or '.join(map(repr, forms))}."
            )
        if "%y" in forms[0] and forms[0] != earlier:
            self.warn(
                f"The dates in column {name!r}, such as {cells[0]!r}, have years of two digits, which are read as "
                "1969 to 2068. If any lies outside those years, as a birth date may, write them with four digits."
            )
        self.found[key] = forms[0]
        return forms[0]

    def _note_zones(self, batch: Batch, name: str, zoned: Array) -> None:
        """Warn the first time that a column has had times both with and without a zone, in training or since."""
        if not len(zoned):
            return
        key = f"zone {name}"
        here = "some"
        if zoned.all():
            here = "all"
        elif not zoned.any():
            here = "none"
        before = self.conventions.get(key)
        self.found[key] = here if before in (None, here) else "some"
        if self.found[key] == "some" and before != "some":
            self.warn(
                f"The column {name!r} has times with a time zone and times without one, counting the training data and "
                f"the rows from {batch.where(0)}. Those without are taken as UTC. If they are local, give them a zone."
            )

    def _dates_from_text(self, batch: Batch, name: str, text: Any) -> Array:
        form = self._date_format(batch, name, text)
        encoded = pc.dictionary_encode(text, null_encoding="encode")
        cells = encoded.dictionary
        numbers = dates.parse_dates(cells.to_numpy(zero_copy_only=False), form)
        if not dates.is_clock(form):
            zoned = matches(cells, dates.ZONE) if form == dates.ISO else np.full(len(cells), "%z" in form.lower())
            self._note_zones(batch, name, zoned[np.isfinite(numbers)])
        return numbers[encoded.indices.to_numpy()]

    def _from_typed(self, batch: Batch, name: str, kind: str) -> Array:
        """Return a column of typed numbers or dates as floats, and refuse one that has changed its kind."""
        values = undictionaried(batch.columns[name])
        if is_period(values):  # a model that took them for numbers was fitted on their ordinals
            values = period_starts(values) if kind == "date" else values.storage
        present = len(values) - values.null_count
        if present and (kind == "date") != pa.types.is_temporal(values.type):
            raise InputError(
                f"{batch.where(0)} has {values.type} values in column {name!r}, which held a {kind} before. Convert it."
            )
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            self._note_zones(batch, name, np.full(present, getattr(values.type, "tz", None) is not None))
        return self._typed(values)

    def _typed(self, values: Any) -> Array:
        """Return typed values as floats: a time of day in hours, a date in days since 1970, and a duration in days."""
        if pa.types.is_time(values.type):
            return self._typed(pc.cast(pc.cast(values, pa.time64("ns")), pa.int64())) / 3.6e12
        if pa.types.is_temporal(values.type):
            moments = values.to_numpy(zero_copy_only=False)
            return (moments if moments.dtype.kind == "m" else moments - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        return pc.cast(values, pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def _vectors(self, batch: Batch, name: str) -> Matrix:
        """Return a matrix, or a column of lists of one length, as a matrix of floats."""
        values = batch.columns[name]
        if not isinstance(values, pa.Array):
            values = as_float(values)
            if sparse.issparse(values):
                values.sum_duplicates()
            return values
        if not is_vector(values) or not pa.types.is_primitive(values.type.value_type):
            raise InputError(f"The column {name!r} must hold a list of numbers in each row, not {values.type}.")
        lengths = pc.list_value_length(values).fill_null(-1).to_numpy()
        width = int(lengths[np.argmax(lengths >= 0)])
        odd = (lengths != width) & (lengths >= 0)
        if odd.any():
            row = int(odd.argmax())
            raise InputError(
                f"{batch.where(row)} has {lengths[row]} values in {name!r}, but earlier rows have {width}."
            )
        matrix = np.full((len(values), max(width, 0)), np.nan)
        matrix[lengths >= 0] = self._typed(values.flatten()).reshape(np.sum(lengths >= 0), max(width, 0))
        return matrix

    def _from_text(self, batch: Batch, name: str, kind: str, decimal: str) -> Array:
        """Parse a column of text as numbers, booleans or dates, and report the cells that are none."""
        values = undictionaried(batch.columns[name])
        if kind == "number" and decimal == "." and not self.dialect.na_values:
            try:
                return self._typed(values)  # the usual case, and many times faster
            except pa.ArrowInvalid:
                pass
        text = self._text(values)
        if kind == "date":
            numbers = self._dates_from_text(batch, name, text)
            stray = np.isnan(numbers) & mask(pc.is_valid(text))
        else:
            numbers, stray = parse_numbers(text, decimal)
            if kind == "boolean" or (len(text) > text.null_count and stray.sum() == len(text) - text.null_count):
                true = mask(_among(text, _TRUE))
                false = mask(_among(text, _FALSE))
                numbers = np.where(true | false, true, numbers)
                stray = stray & ~true & ~false
        if stray.any():
            row = int(stray.argmax())
            expected = f"a number with the decimal mark {decimal!r}" if kind == "number" else f"a {kind} like the rest"
            self._unreadable(
                batch,
                int(stray.sum()),
                f"{batch.where(row)} has {text[row].as_py()[:60]!r} in column {name!r}, which is not {expected}",
                "Correct it, or fit with it under data.na_values, or with the column under data.categorical "
                "or data.exclude",
            )
        return numbers

    def other_answers(self, batch: Batch, name: str) -> Array:
        """Tell which rows of a column of yes and no hold another word, such as "unknown"."""
        values = undictionaried(batch.columns[name])
        if not is_text(values):
            return np.zeros(batch.count, bool)
        text = self._text(values)
        return parse_numbers(text, ".")[1] & ~mask(_among(text, (*_TRUE, *_FALSE)))

    def numbers(self, batch: Batch, kinds: dict[str, str]) -> list[Matrix]:
        """Return each of these columns as a matrix of floats, with NaN where a value is missing."""
        self._enter(batch)
        decimal = self._decimal(batch, [name for name, kind in kinds.items() if kind == "number"])
        out = []
        codes = gap_codes(self.dialect.na_values) if self.dialect.na_values else None
        for name, kind in kinds.items():
            values = undictionaried(batch.columns[name])
            if kind == "vector" or is_vector(values):
                matrix = self._vectors(batch, name)
            elif is_text(values):
                matrix = self._from_text(batch, name, kind, decimal)[:, None]
            else:
                matrix = self._from_typed(batch, name, kind)[:, None]
            if codes is not None and not sparse.issparse(matrix):
                matrix = np.where(np.isin(matrix, codes), np.nan, matrix)
            out.append(matrix)
        return out

    def labels(self, batch: Batch, name: str, literal: bool = False) -> Any:
        """Return a column as text, with null where it is missing.

        The values 7, 7.0 and "7" are one label. If ``literal``, a text such as "NA" is a label too.
        """
        values = undictionaried(batch.columns[name])
        if not isinstance(values, pa.Array):
            if values.shape[1] != 1:
                raise InputError(f"The column {name!r} holds {values.shape[1]} values a row, so it cannot be a label.")
            values = pa.array(values[:, 0])
        by_value = is_by_value(self.conventions)
        encoded = pc.dictionary_encode(as_text(values) if by_value else pc.cast(values, pa.string()))
        levels = self._text(encoded.dictionary, [""] if literal else MISSING)
        levels = pc.replace_substring_regex(levels, r"^(-?\d+)[.,]0+$", r"\1")
        levels = pc.if_else(_among(levels, ("true", "false")), pc.utf8_lower(levels), pc.utf8_normalize(levels, "NFC"))
        return (respelt(levels) if by_value else levels).take(encoded.indices)
