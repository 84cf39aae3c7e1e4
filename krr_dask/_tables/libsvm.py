"""LIBSVM text: on each line a label, and then ``index:value`` for the features that are not zero."""

import functools
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from fsspec.utils import infer_compression
from scipy import sparse

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._tables.binary import MATRIX, TypedFile
from krr_dask._tables.file import Batch, note
from krr_dask._tables.listing import version_of
from krr_dask._tables.names import Header
from krr_dask._tables.unpacking import unpacked
from krr_dask._types import Array
from krr_dask.errors import InputError

LABEL = "label"
_log = logging.getLogger("krr_dask")
_BLOCK_BYTES = 2 << 20
#: A scan of a file this large is long enough to announce.
_LARGE_BYTES = 200e6
#: With this share of the values stored, a dense matrix is quicker to work on and not much larger.
_DENSE_SHARE = 1 / 8
_LINE = re.compile(rb"\s*[-+.,\deE]+(\s+qid:\d+)?(\s+\d+:[^\s:]+)*\s*")
_COMMENT = re.compile(rb"#.*")


class Numbering(NamedTuple):
    """Which indices are the features, and how they are held."""

    first: int
    width: int
    dense: bool


@dataclass(frozen=True)
class _Outline:
    """The facts about a file that take a scan of all of it."""

    rows: int
    values: int
    has_zero: bool
    highest: int
    #: For each block of lines, its first byte, and the rows and the lines before it.
    blocks: Array


def _blocks(file: Any) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        yield block + file.readline()


def _uncommented(block: bytes) -> bytes:
    block = block.removeprefix(b"\xef\xbb\xbf")
    return _COMMENT.sub(b"", block) if b"#" in block else block


def looks_like_libsvm(location: Location) -> bool:
    """Return whether the first lines have LIBSVM's form. The public collections of these files give them no suffix."""
    with unpacked(location) as file:
        head = file.read(1 << 18)
    whole = head if len(head) < 1 << 18 else head.rpartition(b" ")[0]
    lines = [line for line in _uncommented(whole).splitlines()[:20] if line.strip()]
    return any(line.count(b":") > 1 for line in lines) and all(map(_LINE.fullmatch, lines))


@functools.lru_cache(maxsize=256)
def _outline(location: Location, version: str) -> _Outline:
    """Scan a file for its size and its highest index.

    The ``version`` only keys the cache. Indices rise along a line, so only the last is looked at. Parsing finds
    whatever is wrong.
    """
    if location.fs.size(location.url) > _LARGE_BYTES:
        _log.info("Looking through %s for its number of features.", location)
    blocks = []
    at = rows = lines = values = highest = 0
    has_zero = False
    with unpacked(location) as file:
        for block in _blocks(file):
            blocks.append((at, rows, lines))
            text = _uncommented(block).replace(b"\t", b" ")
            block_lines = text.split(b"\n")
            filled = list(filter(bytes.strip, block_lines))
            ends = {line.rpartition(b":")[0].rpartition(b" ")[2] for line in filled}
            highest = max([highest, *map(int, filter(bytes.isdigit, ends))])
            at += len(block)
            rows += len(filled)
            lines += len(block_lines) - 1
            values += text.count(b":")
            has_zero = has_zero or b" 0:" in text
    return _Outline(rows, values, has_zero, highest, np.array(blocks, np.int64).reshape(-1, 3))


def _loaded(text: bytes) -> tuple[Any, Array]:
    from sklearn.datasets import load_svmlight_file

    return load_svmlight_file(io.BytesIO(text), zero_based=True)


class LibsvmFile(TypedFile):
    """A LIBSVM file as two columns: the label, and the matrix of features."""

    kind = "LIBSVM"
    parsed = True

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        self.compressed = infer_compression(location.url) is not None
        self._outline = _outline(location, version_of(location))
        self._count = self._outline.rows
        self.header = Header([LABEL, MATRIX], location)
        if not self._outline.values:
            self._parsed(next(self._text(0), b""), 0)
        if not self._count:
            raise InputError(f"{location} is empty: it has no rows.")
        self.numbering = numbering_of([self])

    def number_as(self, numbering: Numbering) -> None:
        """Take the features of a training file or a model, since this file's indices need not reach either end."""
        if self._outline.has_zero and numbering.first:
            raise InputError(
                f"{self.location} has the index 0, but the training data numbers its features from 1. Write both "
                "in the same way, such as with zero_based=False."
            )
        last = numbering.first + numbering.width - 1
        if self._outline.highest > last:
            note(
                f"{self.location} has indices up to {self._outline.highest:,}, but those of the training data run "
                f"from {numbering.first} to {last:,}. The features beyond are left out."
            )
        self.numbering = numbering

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return () if self.compressed else np.unique(self._outline.blocks[:, 1]).tolist()

    def _text(self, start: int) -> Iterator[bytes]:
        """Yield blocks of whole lines, from byte ``start`` of the uncompressed text."""
        with unpacked(self.location) as file:
            if self.compressed:  # not every decompressor can seek
                while start:
                    passed = len(file.read(min(start, _BLOCK_BYTES)))
                    if not passed:
                        break
                    start -= passed
            else:
                file.seek(start)
            yield from _blocks(file)

    def _parsed(self, block: bytes, lines_before: int) -> tuple[Any, Array]:
        """Return a block's features and labels. If it cannot be parsed, the error names the first bad line."""
        text = _uncommented(block)
        try:
            return _loaded(text)
        except (ValueError, OverflowError):
            for number, line in enumerate(text.split(b"\n"), lines_before + 1):
                try:
                    _loaded(line)
                except (ValueError, OverflowError) as error:
                    raise InputError(
                        f"{self.location}, line {number:,} is not LIBSVM ({str(error)[:80].rstrip('.')}): "
                        f"{line[:60].decode(errors='replace')!r}. A line is one number as its label, and then "
                        "index:value pairs with rising indices."
                    ) from error
            raise

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        first, width, dense = self.numbering
        blocks = self._outline.blocks
        blocks = blocks[np.searchsorted(blocks[:, 1], skip, side="right") - 1 :].tolist()
        step = int(np.clip(BLOCK_BYTES // (8 * width), 16, rows)) if dense else rows
        for (_, start, line), block in zip(blocks, self._text(blocks[0][0]), strict=False):
            X, labels = self._parsed(block, line)
            X = sparse.csr_matrix((X.data, X.indices, X.indptr), (len(labels), max(X.shape[1], first + width)))
            for at in range(max(skip - start, 0), len(labels), step):
                features = X[at : at + step, first : first + width]
                values = pa.array(labels[at : at + step]), features.toarray() if dense else features
                columns = {name: values[self.header.position(name)] for name in names}
                yield self._batch(columns, start + at, features.shape[0])


def require_same_base(files: Sequence[LibsvmFile], numbering: Numbering) -> None:
    """Check files that lack the index 0 against training data that has it. They may count from 1 instead."""
    if numbering.first or any(file._outline.has_zero for file in files):
        return
    problem = f"{files[0].location} has no index 0, but the training data numbers its features from 0"
    if max(file._outline.highest for file in files) == numbering.width:
        raise InputError(
            f"{problem} to {numbering.width - 1:,}, and here they reach {numbering.width:,}. Write both in the same "
            "way, such as with zero_based=True."
        )
    note(f"{problem}. It is read in that way; if it counts from 1, write it again with zero_based=True.")


def _note_mixed_bases(files: Sequence[LibsvmFile]) -> None:
    """Warn if some files seem to count their indices from 0 and others from 1."""
    with_zero = [file for file in files if file._outline.has_zero]
    highest = max((file._outline.highest for file in with_zero), default=None)
    for file in files:
        if highest is not None and file._outline.highest == highest + 1:
            note(
                f"{with_zero[0].location} numbers its features from 0, and so {file.location} is read in that way, "
                f"though it has no index 0 and reaches {highest + 1:,}. Write them all in the same way."
            )
            return


def numbering_of(files: Sequence[LibsvmFile]) -> Numbering:
    """Return the numbering that these files share. Indices count from 1, unless one of them is 0."""
    _note_mixed_bases(files)
    outlines = [file._outline for file in files]
    first = 0 if any(outline.has_zero for outline in outlines) else 1
    width = max(1, max(outline.highest for outline in outlines) + 1 - first)
    cells = width * sum(outline.rows for outline in outlines)
    return Numbering(first, width, sum(outline.values for outline in outlines) >= _DENSE_SHARE * cells)
