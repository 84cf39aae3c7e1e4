"""A block of one set of rows as a block of another."""

from dataclasses import dataclass

from scipy import sparse

from krr_dask._data.rows import Block, Deferred, Rows, dense
from krr_dask._types import Array


@dataclass(frozen=True)
class MovedBlock(Deferred):
    """A block at another place, perhaps with other labels, and made sparse or dense."""

    rows: Rows
    start: int
    is_sparse: bool
    labels: tuple[Array, Array] | None

    def load(self) -> Block:
        block = self.rows.block(0)
        X = sparse.csr_matrix(block.X) if self.is_sparse else dense(block.X)
        return Block(self.start, X, *(self.labels or (block.y, block.w)))
