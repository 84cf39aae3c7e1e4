"""Matrices in bfloat16, the upper 16 bits of each float32, kept as ``uint16``.

A product of two such values is exact in float32, so a processor's bfloat16 instructions give what BLAS would give for
the widened matrices, at twice its best rate.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._tiles.compiling import compiled_for_sums, compiled_in_place
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.internals import FEATURES
from krr_dask._tiles.vectors import PANEL_BYTES, add_pair_products, load, repeat, store, zeros
from krr_dask._types import Array

#: Whether this processor has the instructions. ``RightOperand`` needs them; all else here runs on any.
HAS_PRODUCTS = "+avx512bf16" in FEATURES
_LANES = PANEL_BYTES // 4
#: The rows of a block of sums, which stays in registers; and the pairs and the left rows that stay in the caches.
_BLOCK_ROWS, _CACHED_PAIRS, _CACHED_ROWS = 4, 256, 384
#: With more vectors than this, it is quicker to widen the matrix for BLAS.
_FEW_VECTORS = 4


@compiled_in_place
def _round(words: Array, bits: Array) -> None:
    for i in range(len(words)):
        bits[i] = (words[i] + 0x8000) >> 16


def rounded(values: Array) -> Array:
    """Return the nearest bfloat16 values to a float32 matrix, in C's order."""
    bits = np.empty(values.shape, np.uint16)
    _round(np.require(values, np.float32, ["C", "W"]).reshape(-1).view(np.uint32), bits.reshape(-1))
    return bits


def widened(bits: Array) -> Array:
    """Return bfloat16 values as float32."""
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


@compiled_for_sums
def _row_products(bits: Array, vector: Array, out: Array) -> None:
    for i in range(len(bits)):
        row = bits[i]
        total = np.float32(0)
        for j in range(len(row)):
            total += np.uint32(row[j] << 16).view(np.float32) * vector[j]
        out[i] = total


@compiled_for_sums
def _combine_rows(bits: Array, vector: Array, out: Array) -> None:
    for i in range(len(bits)):
        row, factor = bits[i], vector[i]
        for j in range(len(row)):
            out[j] += np.uint32(row[j] << 16).view(np.float32) * factor


def vectors_times(vectors: Array, bits: Array) -> Array:
    """Return ``vectors @ matrix`` in float32, where the vectors are rows. A few need no widened copy of the matrix."""
    vectors = np.require(vectors, np.float32, ["C", "W"])
    if len(vectors) > _FEW_VECTORS:
        return vectors @ widened(bits)
    out = np.zeros((len(vectors), bits.shape[1]), np.float32)
    loop, lines = (_row_products, bits.T) if bits.flags.f_contiguous else (_combine_rows, bits)
    for vector, product in zip(vectors, out, strict=True):
        loop(lines, vector, product)
    return out


@compiled_in_place
def _pair_rows(bits: Array, packed: Array) -> None:
    """Write a matrix as ``[panel, pair of rows, lane]``, reading it along its rows."""
    rows, columns = bits.shape
    for pair in range(packed.shape[1]):
        has_second = 2 * pair + 1 < rows
        for panel in range(len(packed)):
            start, stop = panel * _LANES, min((panel + 1) * _LANES, columns)
            low, high = bits[2 * pair, start:stop], bits[2 * pair + has_second, start:stop]
            target = packed[panel, pair]
            for lane in range(len(low)):
                target[lane] = low[lane] | (high[lane] << 16) * has_second


@compiled_in_place
def _place_columns(pairs: Array, packed: Array) -> None:
    """Write the same, given each column's pairs."""
    for panel in range(len(packed)):
        columns = pairs[panel * _LANES : (panel + 1) * _LANES]
        for first in range(0, pairs.shape[1], 16):
            for lane in range(len(columns)):
                for pair in range(first, min(first + 16, pairs.shape[1])):
                    packed[panel, pair, lane] = columns[lane, pair]


def _paired(bits: Array) -> Array:
    """Return each row as pairs of values, with a zero after an odd one out."""
    even = np.pad(bits, ((0, 0), (0, 1))) if bits.shape[1] % 2 else bits
    return np.require(even, requirements=["C", "A", "W"]).view(np.uint32)


@compiled_in_place
def _block(left: Array, row: int, first: int, stop: int, right: Array, at: int, sums: Array) -> None:
    """Put into ``sums`` the products of four left rows with one right panel, over the pairs from ``first``."""
    rows, pairs = left.shape
    # Past the last row, that one is taken again.
    p0, p1 = row * pairs, min(row + 1, rows - 1) * pairs
    p2, p3 = min(row + 2, rows - 1) * pairs, min(row + 3, rows - 1) * pairs
    a0 = a1 = a2 = a3 = zeros(sums)
    for pair in range(first, stop):
        b = load(right, at + pair * _LANES)
        a0, a1 = add_pair_products(a0, b, repeat(left, p0 + pair)), add_pair_products(a1, b, repeat(left, p1 + pair))
        a2, a3 = add_pair_products(a2, b, repeat(left, p2 + pair)), add_pair_products(a3, b, repeat(left, p3 + pair))
    store(sums, 0, a0)
    store(sums, _LANES, a1)
    store(sums, 2 * _LANES, a2)
    store(sums, 3 * _LANES, a3)


@compiled_in_place
def _add_product(left: Array, right: Array, factors: Array, sums: Array, out: Array) -> None:
    rows, pairs = left.shape
    columns = out.shape[1]
    for first in range(0, pairs, _CACHED_PAIRS):
        for top in range(0, rows, _CACHED_ROWS):
            for column in range(0, columns, _LANES):
                for row in range(top, min(top + _CACHED_ROWS, rows), _BLOCK_ROWS):
                    _block(left, row, first, min(first + _CACHED_PAIRS, pairs), right, column * pairs, sums)
                    for i in range(min(_BLOCK_ROWS, rows - row)):
                        factor = factors[row + i]
                        if column + _LANES <= columns:
                            at = (row + i) * columns + column
                            store(out, at, load(out, at) + load(sums, i * _LANES) * factor)
                        else:
                            for lane in range(columns - column):
                                out[row + i, column + lane] += sums[i * _LANES + lane] * factor


@dataclass(frozen=True)
class RightOperand:
    """A matrix that is laid out for the processor's bfloat16 products."""

    shape: tuple[int, int]
    packed: Array

    @classmethod
    def of(cls, bits: Array) -> "RightOperand":
        rows, columns = bits.shape
        shape = -(-columns // _LANES), -(-rows // 2), _LANES
        packed = aligned(int(np.prod(shape)), np.float32)
        words = packed.view(np.uint32).reshape(shape)
        if bits.flags.c_contiguous:
            _pair_rows(bits, words)
        else:
            _place_columns(_paired(bits.T), words)
        return cls((rows, columns), packed)

    def add_product(self, left: Array, out: Array, factors: Array | float = 1.0) -> None:
        """Add ``left @ matrix``, times a factor for each row, to a float32 matrix in C's order."""
        assert left.shape[1] == self.shape[0] and out.shape == (len(left), self.shape[1])
        assert out.dtype == np.float32 and out.flags.c_contiguous
        sums = aligned(_BLOCK_ROWS * _LANES, np.float32)
        _add_product(_paired(left).view(np.float32), self.packed, np.full(len(left), factors, np.float32), sums, out)
