"""Multiples, sums and products of tiles. Fused tiles stay fused; any others are combined piece by piece."""

import numpy as np

from krr_dask._tiles import loops
from krr_dask._tiles.base import FunctionTile, Tile
from krr_dask._tiles.fused import FusedTile
from krr_dask._types import Array


class _Weighted(Tile):
    """A weighted sum, whose parts each multiply in their own way."""

    def __init__(self, *parts: tuple[float, Tile]) -> None:
        super().__init__(*parts[0][1].shape, parts[0][1].precision)
        self._parts = parts

    def piece(self, rows: slice) -> Array:
        return np.asarray(sum(weight * tile.piece(rows) for weight, tile in self._parts), self.precision)

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        forward, backward = zip(*(tile.products(weight * v, weight * u) for weight, tile in self._parts), strict=True)
        return np.sum(forward, axis=0), np.sum(backward, axis=0)

    def symmetric_product(self, v: Array) -> Array:
        return np.sum([tile.symmetric_product(weight * v) for weight, tile in self._parts], axis=0)


def scaled(tile: Tile, factor: float) -> Tile:
    return tile.then(loops.SCALE, factor=factor) if isinstance(tile, FusedTile) else _Weighted((factor, tile))


def added(left: Tile, right: Tile) -> Tile:
    if isinstance(left, FusedTile) and isinstance(right, FusedTile) and left.joins(right):
        return left.then(loops.ADD, right)
    return _Weighted((1.0, left), (1.0, right))


def multiplied(left: Tile, right: Tile | None) -> Tile:
    """Return the entrywise product of two tiles. A ``right`` of None stands for ones."""
    if right is None:
        return left
    if isinstance(left, FusedTile) and isinstance(right, FusedTile) and left.joins(right):
        return left.then(loops.MULTIPLY, right)
    return FunctionTile(lambda rows: left.piece(rows) * right.piece(rows), *left.shape, left.precision)
