"""Tiles whose entries are made and used inside one compiled loop."""

from dataclasses import dataclass

import numpy as np

from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.profiles import Profile, packed_profiles
from krr_dask._tiles.vectors import PANEL_BYTES, WIDE_BYTES
from krr_dask._types import Array, Precision

#: From this many right-hand sides BLAS multiplies faster than the fused loop.
_MANY_COLUMNS = 64


def aligned(size: int, precision: Precision) -> Array:
    """Return zeros that start on a cache line, with room for the last wide vector to run over."""
    itemsize = np.dtype(precision).itemsize
    raw = np.zeros(size + (WIDE_BYTES + 64) // itemsize, precision)
    start = -raw.ctypes.data % 64 // itemsize
    return raw[start : start + size]


def _padded(count: int) -> int:
    return -(-count // 64) * 64


def lines(count: int, length: int, precision: Precision, values: Array | None = None) -> Array:
    """Return ``count`` padded rows, of zeros or of the columns of ``values``: right-hand sides for the loops."""
    rows = aligned(count * length, precision).reshape(count, length)
    if values is not None:
        rows[:, : len(values)] = values.T
    return rows


def read_only(points: Array) -> Array:
    """Return points in the one array type that the loops are compiled for, whether they came writable or not."""
    view = np.ascontiguousarray(points, dtype=np.float64).view()
    view.flags.writeable = False
    return view


def _pack_into(packed: Array, norms: Array, points: Array, origin: Array, scale: Array, width: int) -> None:
    """Write ``(points - origin) * scale`` into ``packed`` as panels of ``width`` rows, and its squared ``norms``."""
    loops.pack(read_only(points), np.array(origin, np.float64), np.array(scale, np.float64), width, packed, norms)


@dataclass(frozen=True)
class PackedPoints:
    """Two blocks of points as the loops read them, with their squared norms as offsets. All are views of ``data``."""

    shape: tuple[int, int]
    features: int
    data: Array
    starts: list[int]
    x: Array
    x_offset: Array
    z: Array
    z_offset: Array

    @classmethod
    def packed(
        cls, x: Array, z: Array, origins: tuple[Array, Array], scale: Array, precision: Precision
    ) -> "PackedPoints":
        rows = _padded(len(x))
        columns = _padded(len(z))
        features = x.shape[1]
        ends = np.cumsum([rows * features, max(rows, _padded(features)), columns * features, columns]).tolist()
        data = aligned(ends[-1], precision)
        points = cls((len(x), len(z)), features, data, [0, *ends[:-1]], *np.split(data, ends[:-1]))
        _pack_into(points.x, points.x_offset, x, origins[0], scale, loops.STRIP_ROWS)
        _pack_into(points.z, points.z_offset, z, origins[1], scale, PANEL_BYTES // data.itemsize)
        return points

    def tile(self, metric: int, profile: Profile, precision: Precision) -> "FusedTile":
        program = np.array([[loops.TERM, metric, 0, self.features, *self.starts]])
        return FusedTile(program, [profile], np.ones(1), self.data, self.shape, precision)


class FusedTile(Tile):
    """The loops work in the type of ``data``, which may have more digits than the ``precision`` asked for."""

    def __init__(
        self,
        program: Array,
        profiles: list[Profile],
        factors: Array,
        data: Array,
        shape: tuple[int, int],
        precision: Precision,
    ) -> None:
        """``profiles`` and ``factors`` have an entry for each step of the program."""
        super().__init__(*shape, precision)
        self._profiles = profiles
        program[:, loops.PROFILE], tables = packed_profiles(profiles)
        self._type = data.dtype.type
        features = int(program[:, loops.FEATURES].sum())
        # A strip, its points and the stack above it should stay in the first-level cache.
        stacked = int(np.sum(program[:, loops.OPERATION] == loops.TERM)) - 1
        size = len(data)
        span = 512 if features <= 32 and not stacked else 256 if features <= 64 else 128
        if stacked:
            points = data
            data = aligned(size + stacked * loops.STRIP_ROWS * span, self._type)
            data[:size] = points
        self._operands = loops.Operands(
            program, factors, tables, data, size, _padded(shape[0]), _padded(shape[1]), span
        )

    def joins(self, other: "FusedTile") -> bool:
        """Tell whether the two tiles work in one precision, so that one program can compute both."""
        return other._type is self._type

    def then(self, operation: int, other: "FusedTile | None" = None, factor: float = 1.0) -> "FusedTile":
        """Return this tile scaled, or added to or multiplied by one that ``joins`` it."""
        first = self._operands
        final_step = np.array([[operation] + [0] * loops.Z_OFFSET_AT])
        programs = [first.program]
        factors = [first.factors]
        profiles = [*self._profiles, *([] if other is None else other._profiles), 0]
        data = first.data[: first.spare]
        if other is not None:
            second = other._operands
            is_position = np.arange(final_step.size) >= loops.X_AT
            programs.append(second.program + np.where(is_position, first.spare, 0))
            factors.append(second.factors)
            data = np.concatenate([data, second.data[: second.spare]])
        program = np.vstack([*programs, final_step])
        return FusedTile(program, profiles, np.concatenate([*factors, [factor]]), data, self.shape, self.precision)

    def _strip(self) -> Array:
        return aligned(loops.STRIP_ROWS * self._operands.span, self._type)

    def piece(self, rows: slice) -> Array:
        assert rows.start % loops.STRIP_ROWS == 0, "the loops start at a whole strip"
        out = np.empty((rows.stop - rows.start, self.shape[1]), self._type)
        loops.fill_matrix(self._operands, self._strip(), rows.start, False, out)
        return out.astype(self.precision, copy=False)

    def lower_triangle(self) -> Array:
        out = np.zeros(self.shape, self._type)
        loops.fill_matrix(self._operands, self._strip(), 0, True, out)
        return out.astype(self.precision, copy=False)

    def _products(self, v: Array, u: Array, lower: bool) -> tuple[Array, Array]:
        tile = self._operands
        kv, ktu = lines(v.shape[1], tile.rows, self._type), lines(u.shape[1], tile.columns, self._type)
        v, u = lines(v.shape[1], tile.columns, self._type, v), lines(u.shape[1], tile.rows, self._type, u)
        loops.products(tile, self._strip(), lower, v, kv, u, ktu)
        return kv[:, : self.shape[0]].T.astype(np.float64), ktu[:, : self.shape[1]].T.astype(np.float64)

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        if max(v.shape[1], u.shape[1]) >= _MANY_COLUMNS:
            return super().products(v, u)
        return self._products(v, u, lower=False)

    def symmetric_product(self, v: Array) -> Array:
        if v.shape[1] >= 2 * _MANY_COLUMNS:
            return self.product(v)
        return np.add(*self._products(v, v, lower=True))

    def normal_product(self, v: Array, shift: Array, weights: Array) -> tuple[Array, Array]:
        tile = self._operands
        count = v.shape[1]
        if count >= _MANY_COLUMNS:
            return super().normal_product(v, shift, weights)
        out = np.zeros((count, tile.columns + 1))
        loops.normal_product(
            tile,
            aligned(loops.BAND_ROWS * tile.columns, self._type),
            lines(count, tile.columns, self._type, v),
            lines(count, tile.rows, self._type, shift),
            lines(1, tile.rows, self._type, weights[:, None])[0],
            lines(count, loops.BAND_ROWS, self._type),
            lines(count, tile.columns, self._type),
            out,
        )
        return out[:, : self.shape[1]].T, out[:, -1]
