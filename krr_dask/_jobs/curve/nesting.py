"""Nested training sets: the first rows of one seeded order, which can be evaluated at any row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Deferred, Rows, read_block
from krr_dask._data.shuffle import permuted
from krr_dask._types import Array
from krr_dask.errors import InputError

#: Stands for the number of training rows, which is known only once they are parsed.
ALL = "all"
_MOST_SIZES = 50
#: By default, the rows are halved so many times at most, and at least so many while there are enough.
_HALVINGS, _LEAST_HALVINGS = 11, 3
_FEW_ROWS, _LEAST_ROWS = 50, 8


def parse_sizes(text: str) -> list[int | str]:
    """Parse a list such as ``100,1000,all``, and return its distinct sizes in rising order."""
    words = [word.strip().lower() for word in text.split(",") if word.strip()]
    valid = (word == ALL or (word.isdecimal() and word[0] != "0" and int(word) > 1) for word in words)
    if not 0 < len(words) <= _MOST_SIZES or not all(valid):
        raise InputError(
            f"--sizes takes up to {_MOST_SIZES} numbers of rows, each at least 2, such as 100,1000,{ALL}; got {text!r}."
        )
    sizes: list[int | str] = [*sorted({int(word) for word in words if word != ALL})]
    if ALL in words:
        sizes.append(ALL)
    return sizes


def resolved_sizes(asked: list[int | str] | None, rows: int) -> list[int]:
    """Return the sets' numbers of rows in rising order. By default, they are all the rows halved repeatedly."""
    if asked is None:
        halves = [rows >> step for step in range(1, _HALVINGS + 1)]
        kept = [
            half for step, half in enumerate(halves) if half >= (_LEAST_ROWS if step < _LEAST_HALVINGS else _FEW_ROWS)
        ]
        return [*reversed(kept), rows]
    sizes = sorted({rows if size == ALL else int(size) for size in asked})
    if sizes[-1] > rows:
        raise InputError(
            f"--sizes asks for {sizes[-1]:,} rows, but {rows:,} are left for training. Write {ALL} for those."
        )
    return sizes


@dataclass(frozen=True)
class _RowOrder:
    """The seeded order of the training rows, whose first rows make each set."""

    rows: int
    seed: int

    def ranks(self, start: int, stop: int) -> Array:
        # The job's own seed orders the split, and the next one the folds.
        return permuted(np.arange(start, stop), self.rows, self.seed + 2)


@dataclass(frozen=True)
class _Chosen(Deferred):
    """The rows of one block that are among the first ``size``."""

    part: Any
    first: int
    order: _RowOrder
    size: int
    start: int
    ranked: bool

    def load(self) -> Block:
        block = read_block(self.first, self.part, ())
        ranks = self.order.ranks(self.first, self.first + len(block))
        block = block.replace(key=ranks) if self.ranked else block
        return (block if self.size == self.order.rows else block.take(ranks < self.size)).replace(start=self.start)


def first_rows(rows: Rows, size: int, seed: int, ranked: bool = False) -> Rows:
    """Return one training set, in the input's order. If ``ranked``, each row's key is its place in the seeded order."""
    order = _RowOrder(rows.count, seed)
    parts = []
    offsets = [0]
    for part, first, end in zip(rows.parts, rows.offsets.tolist(), rows.offsets[1:].tolist(), strict=False):
        count = end - first if size == rows.count else int(np.sum(order.ranks(first, end) < size))
        if count:
            parts.append(_Chosen(part, first, order, size, offsets[-1], ranked))
            offsets.append(offsets[-1] + count)
    return rows.replace(parts=parts, offsets=np.array(offsets))
