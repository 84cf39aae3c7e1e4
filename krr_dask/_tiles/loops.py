"""Compiled loops that make kernel entries and use them before they leave the first-level cache.

The unit of work is a *strip*: four rows by a few hundred columns. A metric fills it, a profile maps it
in place, and it is multiplied by every right-hand side. Sums and products of kernels are formed on a small
stack of strips. All arrays are flat and padded by the caller.
"""

import math
from typing import NamedTuple

import numpy as np

from krr_dask._tiles.compiling import compiled_for_sums, compiled_in_place
from krr_dask._tiles.vectors import (
    PANEL_BYTES,
    WIDE_BYTES,
    absolute,
    cosine_of_turns,
    half_power,
    itemsize,
    load,
    load_wide,
    maximum,
    minimum,
    repeat,
    sqrt,
    store,
    total,
    zeros,
)
from krr_dask._types import Array

STRIP_ROWS = 4
#: Rows whose strips are kept between the two halves of a normal product.
BAND_ROWS = 16
#: The raw metrics subtract the features as they are and scale the difference, which loses no digits.
INNER, SQUARED, MANHATTAN, RAW_SQUARED, RAW_MANHATTAN = range(5)
#: ``CUSP`` is the first Matern profile over the distance, for its gradient, and zero at the cusp itself.
#: A profile from ``TABULATED`` on is the table whose first piece is its excess over that.
EXPONENTIAL, MATERN_1, MATERN_3, MATERN_5, COSINE, CUSP, TABULATED = range(7)
#: A table has a polynomial of so many terms for each part of each octave, and a constant beyond either end.
TABLE_TERMS, PIECES_PER_OCTAVE, LOWEST_OCTAVE, OCTAVES = 8, 16, -100, 113
TABLE_PIECES = OCTAVES * PIECES_PER_OCTAVE + 2
#: The bits of a float64 that lie below its exponent and the number of its part.
_BITS_WITHIN_PIECE = 48
TERM, SCALE, ADD, MULTIPLY = range(4)
#: The columns of a program: the operation, and for a term what it computes and where its arrays start.
OPERATION, METRIC, PROFILE, FEATURES, X_AT, X_OFFSET_AT, Z_AT, Z_OFFSET_AT = range(8)
_LN2 = math.log(2)


class Operands(NamedTuple):
    """A kernel between two blocks, as a postfix program over packed points."""

    program: Array
    #: For each step, the factor if it scales.
    factors: Array
    tables: Array
    data: Array
    #: Where the stack's further strips lie in ``data``.
    spare: int
    #: The padded shape, and the columns in a strip.
    rows: int
    columns: int
    span: int


@compiled_in_place
def pack(points: Array, origin: Array, scale: Array, width: int, packed: Array, norms: Array) -> None:
    """Write ``(points - origin) * scale`` as panels ``[panel, feature, width]``, and its squared norms."""
    count, features = points.shape
    for i in range(count):
        at = (i // width) * width * features + i % width
        norm = 0.0
        for f in range(features):
            packed[at + f * width] = (points[i, f] - origin[f]) * scale[f]
            norm += float(packed[at + f * width]) ** 2
        norms[i] = norm


@compiled_in_place
def centre_rows(points: Array, origin: Array, scale: Array, rows: Array, norms: Array) -> None:
    """Write ``(points - origin) * scale`` as plain rows, and their squared norms."""
    for i in range(len(points)):
        point, row = points[i], rows[i]
        for f in range(len(point)):
            row[f] = (point[f] - origin[f]) * scale[f]
        norms[i] = _squared_norm(row)


@compiled_for_sums
def _squared_norm(row: Array) -> float:
    norm = 0.0
    for f in range(len(row)):
        norm += np.float64(row[f]) ** 2
    return norm


@compiled_in_place
def apply_profile(profile: int, values: Array, start: int, stop: int) -> None:
    """Map metric values to kernel entries in place. Distances are scaled so that the decay is base 2."""
    step = WIDE_BYTES // itemsize(values)
    if profile == EXPONENTIAL:
        for i in range(start, stop, step):
            store(values, i, half_power(load_wide(values, i)))
    elif profile == COSINE:
        for i in range(start, stop, step):
            store(values, i, cosine_of_turns(load_wide(values, i)))
    elif profile == CUSP:
        for i in range(start, stop, step):
            square = minimum(load_wide(values, i), 160000.0)
            store(values, i, half_power(sqrt(square)) * sqrt(square) / (square + 1e-16))
    else:
        linear = 0.0 if profile == MATERN_1 else _LN2
        quadratic = _LN2 * _LN2 / 3 if profile == MATERN_5 else 0.0
        # The power has a floor, so the polynomial needs a ceiling.
        farthest = 3600.0 if itemsize(values) == 4 else 160000.0
        for i in range(start, stop, step):
            r = sqrt(minimum(maximum(load_wide(values, i), 0.0), farthest))
            store(values, i, (1.0 + r * (linear + r * quadratic)) * half_power(r))


@compiled_in_place
def apply_table(tables: Array, first: int, values: Array, start: int, stop: int) -> None:
    """Map metric values by the table that starts at the piece ``first``. A value's leading bits name its piece."""
    below_table = (1023 + LOWEST_OCTAVE) * PIECES_PER_OCTAVE - 1
    for i in range(np.uint64(start), np.uint64(stop)):
        bits = int(np.float64(values[i]).view(np.int64))
        piece = np.uint64(first + min(max((bits >> _BITS_WITHIN_PIECE) - below_table, 0), TABLE_PIECES - 1))
        u = (bits & ((1 << _BITS_WITHIN_PIECE) - 1)) * 2.0 ** (1 - _BITS_WITHIN_PIECE) - 1.0
        square = u * u
        low = tables[piece, 0] + tables[piece, 1] * u + (tables[piece, 2] + tables[piece, 3] * u) * square
        high = tables[piece, 4] + tables[piece, 5] * u + (tables[piece, 6] + tables[piece, 7] * u) * square
        values[i] = low + high * (square * square)


@compiled_in_place
def apply_formula_or_table(profile: int, tables: Array, values: Array, start: int, stop: int) -> None:
    if profile < TABULATED:
        apply_profile(profile, values, start, stop)
    else:
        apply_table(tables, profile - TABULATED, values, start, stop)


@compiled_in_place
def _term(program: Array, step: int, data: Array, row: int, column: int, columns: int, strip: Array, at: int) -> None:
    """Put one term's metric for four rows and ``columns`` columns at ``strip[at:]``, row after row.

    The accumulators ``a0`` to ``a3``, one for each row, stay in registers. ``p`` and ``q`` walk through the packed x
    and z.
    """
    metric, features, x_offset = program[step, METRIC], program[step, FEATURES], program[step, X_OFFSET_AT]
    x_at, z_at, z_offset = program[step, X_AT], program[step, Z_AT], program[step, Z_OFFSET_AT]
    lanes = PANEL_BYTES // itemsize(data)
    for j in range(0, columns, lanes):
        p, q = x_at + row * features, z_at + (column + j) * features
        a0 = a1 = a2 = a3 = zeros(data)
        if metric == INNER:
            b, o = load(data, z_offset + column + j), x_offset + row
            a0, a1 = b + repeat(data, o), b + repeat(data, o + 1)
            a2, a3 = b + repeat(data, o + 2), b + repeat(data, o + 3)
            for _ in range(features):
                b = load(data, q)
                a0, a1 = a0 + b * repeat(data, p), a1 + b * repeat(data, p + 1)
                a2, a3 = a2 + b * repeat(data, p + 2), a3 + b * repeat(data, p + 3)
                p, q = p + STRIP_ROWS, q + lanes
        elif metric == SQUARED:
            for _ in range(features):
                b = load(data, q)
                d0, d1 = b - repeat(data, p), b - repeat(data, p + 1)
                d2, d3 = b - repeat(data, p + 2), b - repeat(data, p + 3)
                a0, a1, a2, a3 = a0 + d0 * d0, a1 + d1 * d1, a2 + d2 * d2, a3 + d3 * d3
                p, q = p + STRIP_ROWS, q + lanes
        elif metric == MANHATTAN:
            for _ in range(features):
                b = load(data, q)
                d0, d1 = b - repeat(data, p), b - repeat(data, p + 1)
                d2, d3 = b - repeat(data, p + 2), b - repeat(data, p + 3)
                a0, a1, a2, a3 = a0 + absolute(d0), a1 + absolute(d1), a2 + absolute(d2), a3 + absolute(d3)
                p, q = p + STRIP_ROWS, q + lanes
        else:
            for feature in range(features):
                b, s = load(data, q), repeat(data, x_offset + feature)
                d0, d1 = (b - repeat(data, p)) * s, (b - repeat(data, p + 1)) * s
                d2, d3 = (b - repeat(data, p + 2)) * s, (b - repeat(data, p + 3)) * s
                if metric == RAW_SQUARED:
                    a0, a1, a2, a3 = a0 + d0 * d0, a1 + d1 * d1, a2 + d2 * d2, a3 + d3 * d3
                else:
                    a0, a1, a2, a3 = a0 + absolute(d0), a1 + absolute(d1), a2 + absolute(d2), a3 + absolute(d3)
                p, q = p + STRIP_ROWS, q + lanes
        store(strip, at + j, a0)
        store(strip, at + columns + j, a1)
        store(strip, at + 2 * columns + j, a2)
        store(strip, at + 3 * columns + j, a3)


@compiled_in_place
def _fill(tile: Operands, row: int, column: int, columns: int, strip: Array, at: int) -> None:
    """Run the program for four rows and ``columns`` columns. The bottom of its stack is ``strip[at:]``."""
    program, data = tile.program, tile.data
    size = STRIP_ROWS * columns
    _term(program, 0, data, row, column, columns, strip, at)
    apply_formula_or_table(program[0, PROFILE], tile.tables, strip, at, at + size)
    top = tile.spare - size
    lanes = PANEL_BYTES // itemsize(data)
    for step in range(1, len(program)):
        operation = program[step, OPERATION]
        if operation == TERM:
            top += size
            _term(program, step, data, row, column, columns, data, top)
            apply_formula_or_table(program[step, PROFILE], tile.tables, data, top, top + size)
            continue
        other, top = top, top - size * (operation != SCALE)
        out, start = (strip, at) if top < tile.spare else (data, top)
        if operation == SCALE:
            factor = tile.factors[step]
            for i in range(start, start + size, lanes):
                store(out, i, load(out, i) * factor)
        elif operation == ADD:
            for i in range(0, size, lanes):
                store(out, start + i, load(out, start + i) + load(data, other + i))
        else:
            for i in range(0, size, lanes):
                store(out, start + i, load(out, start + i) * load(data, other + i))


@compiled_in_place
def _gather(strip: Array, at: int, column: int, columns: int, v: Array, out: Array, row: int) -> None:
    """Multiply by a strip: ``out[:, row:row + 4] += v[:, column:column + columns] @ strip.T``."""
    lanes = PANEL_BYTES // itemsize(strip)
    for k in range(v.shape[0]):
        a0 = a1 = a2 = a3 = zeros(strip)
        for j in range(0, columns, lanes):
            b, s = load(v, k * v.shape[1] + column + j), at + j
            a0, a1 = a0 + b * load(strip, s), a1 + b * load(strip, s + columns)
            a2, a3 = a2 + b * load(strip, s + 2 * columns), a3 + b * load(strip, s + 3 * columns)
        out[k, row] += total(a0)
        out[k, row + 1] += total(a1)
        out[k, row + 2] += total(a2)
        out[k, row + 3] += total(a3)


@compiled_in_place
def _scatter(strip: Array, at: int, column: int, columns: int, u: Array, out: Array, row: int) -> None:
    """Multiply by a strip's transpose: ``out[:, column:column + columns] += u[:, row:row + 4] @ strip``."""
    lanes = PANEL_BYTES // itemsize(strip)
    for k in range(u.shape[0]):
        p, q = k * u.shape[1] + row, k * out.shape[1] + column
        u0, u1, u2, u3 = repeat(u, p), repeat(u, p + 1), repeat(u, p + 2), repeat(u, p + 3)
        for j in range(0, columns, lanes):
            s = at + j
            near = u0 * load(strip, s) + u1 * load(strip, s + columns)
            both = near + u2 * load(strip, s + 2 * columns) + u3 * load(strip, s + 3 * columns)
            store(out, q + j, load(out, q + j) + both)


@compiled_in_place
def fill_matrix(tile: Operands, strip: Array, first_row: int, lower: bool, out: Array) -> None:
    """Write the kernel entries of the rows from ``first_row``, a multiple of four, into ``out``.

    With ``lower``, most of those above the diagonal are left as they are.
    """
    rows, count = out.shape
    padded, span = tile.columns, tile.span
    for column in range(0, padded, span):
        for row in range(column if lower else 0, rows, STRIP_ROWS):
            columns = min(span, padded - column)
            if lower:
                columns = min(columns, (row - column) // 64 * 64 + 64)
            _fill(tile, first_row + row, column, columns, strip, 0)
            for i in range(min(STRIP_ROWS, rows - row)):
                source, target = strip[i * columns :], out[row + i, column : min(column + columns, count)]
                for j in range(len(target)):
                    target[j] = source[j]


@compiled_in_place
def products(tile: Operands, strip: Array, lower: bool, v: Array, kv: Array, u: Array, ktu: Array) -> None:
    """Add ``v K'`` to ``kv`` and ``u K`` to ``ktu``. With ``lower``, K is symmetric and one triangle is made."""
    rows, padded, span = tile.rows, tile.columns, tile.span
    for column in range(0, padded, span):
        columns = min(span, padded - column)
        for row in range(column if lower else 0, rows, STRIP_ROWS):
            _fill(tile, row, column, columns, strip, 0)
            _gather(strip, 0, column, columns, v, kv, row)
            if not lower or row >= column + columns:
                _scatter(strip, 0, column, columns, u, ktu, row)


@compiled_in_place
def matrix_products(matrix: Array, v: Array, kv: Array, u: Array, ktu: Array) -> None:
    """Do what ``products`` does for entries that are in memory, in whole strips and panels."""
    rows, columns = matrix.shape
    for row in range(0, rows, STRIP_ROWS):
        _gather(matrix, row * columns, 0, columns, v, kv, row)
        _scatter(matrix, row * columns, 0, columns, u, ktu, row)


@compiled_in_place
def normal_product(
    tile: Operands, band: Array, v: Array, shift: Array, weights: Array, t: Array, part: Array, out: Array
) -> None:
    """Add ``(weights * (v K' + shift)) K`` to ``out``, making each entry once. ``t`` and ``part`` are scratch.

    One more column of ``out`` gets the sum of the bracket.
    """
    rows, padded, span = tile.rows, tile.columns, tile.span
    for first in range(0, rows, BAND_ROWS):
        t[:] = 0
        for column in range(0, padded, span):
            columns = min(span, padded - column)
            for row in range(0, BAND_ROWS, STRIP_ROWS):
                at = column * BAND_ROWS + row * columns
                _fill(tile, first + row, column, columns, band, at)
                _gather(band, at, column, columns, v, t, row)
        for k in range(t.shape[0]):
            for row in range(BAND_ROWS):
                t[k, row] = weights[first + row] * (t[k, row] + shift[k, first + row])
                out[k, padded] += t[k, row]
        for column in range(0, padded, span):
            columns = min(span, padded - column)
            for row in range(0, BAND_ROWS, STRIP_ROWS):
                _scatter(band, column * BAND_ROWS + row * columns, column, columns, t, part, row)
        # Long sums lose digits in float32, so they move to the float64 result every few hundred rows.
        if (first // BAND_ROWS) % 32 == 31 or first + BAND_ROWS >= rows:
            for k in range(t.shape[0]):
                for j in range(padded):
                    out[k, j] += part[k, j]
                    part[k, j] = 0


@compiled_in_place
def add_offsets(values: Array, row_offset: Array, column_offset: Array) -> None:
    for i in range(values.shape[0]):
        line = values[i]
        for j in range(len(line)):
            line[j] += row_offset[i] + column_offset[j]


@compiled_in_place
def add_rows(source: Array, buckets: Array, factors: Array, out: Array) -> None:
    """Add a sparse sketch of the rows to ``out``: ``out[buckets[i, k]] += factors[i, k] * source[i]``."""
    for i in range(source.shape[0]):
        line = source[i]
        for k in range(buckets.shape[1]):
            target, factor = out[buckets[i, k]], factors[i, k]
            for j in range(len(line)):
                target[j] += factor * line[j]
