"""Training rows as a sequence of blocks. Targets and weights are blocked like X."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._types import Array, Matrix

BLOCK_BYTES = 8 << 20


def dense(X: Matrix) -> Array:
    return X.toarray() if sparse.issparse(X) else X


def squared_norms(X: Matrix) -> Array:
    """Return each row's squared norm."""
    return np.asarray(X.multiply(X).sum(axis=1)).ravel() if sparse.issparse(X) else np.einsum("ij,ij->i", X, X)


def inner_products(X: Matrix, Z: Matrix) -> Array:
    """Return the dense matrix of the inner products between two sets of rows."""
    return np.asarray(dense(X @ Z.T))


def taken(values: Array, rows: Array) -> Array:
    """Return ``values[rows]``. Unlike that, it is traceable where only the positions are traced."""
    return values[rows] if isinstance(rows, np.ndarray) else rows.rows_of(values)


def even_offsets(count: int, step: int) -> Array:
    """Return where blocks of ``step`` rows start, and then ``count``."""
    return np.append(np.arange(0, count, step), count)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]
    return sparse.vstack(matrices, format="csr") if sparse.issparse(matrices[0]) else np.concatenate(matrices)


def unmasked(values: Any) -> Any:
    """Replace masked entries by NaN, or by None among labels. NumPy's conversions would just drop the mask."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    return np.where(values.mask, np.nan if values.dtype.kind in "biuf" else None, values.data)  # type: ignore[arg-type]


def as_float(X: Matrix) -> Matrix:
    X = unmasked(X)
    return sparse.csr_matrix(X, dtype=np.float64) if sparse.issparse(X) else np.ascontiguousarray(X, dtype=np.float64)


class Deferred(ABC):
    """A value that is read where and when it is needed."""

    @abstractmethod
    def load(self) -> Any: ...


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Deferred) else value


@dataclass(frozen=True)
class Block:
    """The rows that one task owns. Its part of the objective is ``sum(w (y - f)^2 - 2 linear f)``."""

    start: int
    X: Matrix
    y: Array
    w: Array
    linear: Array | None = None
    #: Values of one or more models at these rows, once a solver has scored them.
    f: Array | None = None
    #: A hashed group or a time, for folds that must respect it.
    key: Array | None = None
    #: The known variances of the targets, until they have been turned into weights.
    noise: Array | None = None

    def __len__(self) -> int:
        return len(self.w)

    @property
    def index(self) -> Array:
        return np.arange(self.start, self.start + len(self))

    def replace(self, **changes: Any) -> "Block":
        return dataclasses.replace(self, **changes)

    def take(self, rows: Array | slice) -> "Block":
        """Return some of the rows. The result no longer knows their positions."""
        values = {name: getattr(self, name) for name in ("X", "y", "w", "linear", "f", "key", "noise")}
        return self.replace(**{name: value[rows] for name, value in values.items() if value is not None})

    def without_features(self) -> "Block":
        return self.replace(X=np.empty((len(self), 0)))

    def relevant(self) -> "Block":
        """Return the rows that count in the objective."""
        keep = self.w > 0 if self.linear is None else (self.w > 0) | self.linear.any(axis=1)
        return self if keep.all() else self.take(keep)


Step = Callable[[Block], Block]


def _by_row(values: Any, count: int) -> Array:
    return np.full(count, values) if np.ndim(values) == 0 else np.asarray(values, dtype=np.float64)


def read_block(start: int, part: Any, steps: Sequence[Step]) -> Block:
    """Load a part and apply the steps to it.

    A part is a block, or ``(X, y, w)`` and perhaps the known noise. It, or each of those, may be deferred.
    """
    block = loaded(part)
    if not isinstance(block, Block):
        X, y, w, *known = (loaded(piece) for piece in block)
        count = X.shape[0]
        y = np.empty((count, 0)) if y is None else np.asarray(y, dtype=np.float64)
        block = Block(start, as_float(X), y[:, None] if y.ndim == 1 else y, _by_row(1.0 if w is None else w, count))
        if known:
            block = block.replace(noise=_by_row(known[0], count))
    for step in steps:
        block = step(block)
    return block


@dataclass(frozen=True)
class Rows:
    """Where the blocks are, and the steps that each goes through when a task reads it."""

    parts: Sequence[Any]
    #: The first row of each part, then the number of rows.
    offsets: Array
    features: int
    targets: int
    #: Mean number of stored values in a row of sparse features; None for dense ones.
    sparse_width: float | None = None
    #: Whether the parts are arrays that the caller already holds.
    in_memory: bool = False
    #: Whether the blocks hold no features, so that work on them is not worth a task.
    labels_only: bool = False
    steps: tuple[Step, ...] = ()
    #: The generation of a stored model that the parts are read from, if any.
    generation: str | None = None
    #: Whether they are read from something that ends with this process.
    is_temporary: bool = False

    @property
    def count(self) -> int:
        return int(self.offsets[-1])

    @property
    def row_bytes(self) -> float:
        return 8.0 * self.features if self.sparse_width is None else 12.0 * self.sparse_width + 8

    def replace(self, **changes: Any) -> "Rows":
        return dataclasses.replace(self, **changes)

    def map(self, step: Step, **changes: Any) -> "Rows":
        return self.replace(steps=(*self.steps, step), **changes)

    def block(self, number: int) -> Block:
        return read_block(int(self.offsets[number]), self.parts[number], self.steps)

    def features_in_memory(self) -> Matrix:
        """Return all the rows' features as one matrix."""
        return stack([self.block(number).X for number in range(len(self.parts))])
