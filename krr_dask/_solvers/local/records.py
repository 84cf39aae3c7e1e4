"""A row with its labels as one line of numbers, which is how rows are regrouped and kept.

An *input record* has the features, the weight, the targets, the group, and whether the row is held out. A *solved
record* has the features, the weight, the targets, the coefficients, any left-out predictions, and then the same last
two. A model keeps the solved records as far as its own coefficients.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows, Step, dense
from krr_dask._types import Array

#: The columns of the group and of the flag for held-out rows.
GROUP, HELD_OUT = -2, -1
_NO_GROUP = -1.0


@dataclass(frozen=True)
class Layout:
    """The columns of records."""

    features: int
    targets: int

    @property
    def X(self) -> slice:
        return slice(self.features)

    @property
    def w(self) -> int:
        return self.features

    @property
    def y(self) -> slice:
        return slice(self.features + 1, self.labelled)

    @property
    def labelled(self) -> int:
        """The number of columns as far as the targets."""
        return self.features + 1 + self.targets

    @property
    def input_width(self) -> int:
        return self.labelled + 2

    def after_targets(self, start: int, count: int) -> slice:
        """Return so many columns of a solved record, counted from its first coefficient."""
        return slice(self.labelled + start, self.labelled + start + count)

    def block(self, records: Array) -> Block:
        """Return the records as rows, with their groups as keys if they have any."""
        groups = records[:, GROUP]
        key = groups.astype(np.uint64) if len(groups) and groups.min() >= 0 else None
        return Block(0, np.ascontiguousarray(records[:, self.X]), records[:, self.y], records[:, self.w], key=key)

    def as_input(self, kept: Array) -> Array:
        """Return a model's records as input records, of no group and not held out."""
        return np.hstack([kept[:, : self.labelled], np.tile([_NO_GROUP, 0], (len(kept), 1))])


def _packed(block: Block, training: Step | None, grouped: bool) -> Block:
    groups = np.full(len(block), _NO_GROUP)
    if grouped:
        assert block.key is not None
        groups = np.ascontiguousarray(block.key).view(np.uint64) % np.uint64(2**53 - 111)  # which float64 holds
    is_held_out = np.zeros(len(block)) if training is None else training(block).w == 0
    records = np.column_stack([dense(block.X), block.w, block.y, groups, is_held_out])
    return Block(block.start, records, block.y[:, :0], block.w)


def none_of(block: Block) -> Block:
    """Return the block with no weight on any row, as the ``training`` that holds all of them out."""
    return block.replace(w=np.zeros(len(block)))


def as_records(rows: Rows, training: Step | None = None, grouped: bool = False) -> Rows:
    """Return rows whose features are the input records of these. Those that ``training`` leaves out are held out."""
    width = Layout(rows.features, rows.targets).input_width
    return rows.map(partial(_packed, training=training, grouped=grouped), features=width, targets=0, sparse_width=None)
