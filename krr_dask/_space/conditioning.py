"""A Gaussian process at many points, each conditioned on a few others. Each SIMD lane solves one point's system."""

import numpy as np

from krr_dask._space.geometry import Geometry, Program
from krr_dask._tiles.compiling import compiled, compiled_in_place
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.loops import ADD, MANHATTAN, METRIC, OPERATION, PROFILE, SCALE, TERM, apply_formula_or_table
from krr_dask._tiles.vectors import PANEL_BYTES, absolute, load, maximum, sqrt, store, zeros
from krr_dask._types import Array

_LANES = PANEL_BYTES // 8
#: The noise of a vacancy among the given points.
VACANT = 1e100


@compiled_in_place
def _entries(program: Program, places: Array, features: int, i: int, stack: Array) -> None:
    """Put the kernel between point i and each point up to it on the bottom of the stack."""
    size = (i + 1) * _LANES
    top = 0
    for step in range(len(program.steps)):
        operation = program.steps[step, OPERATION]
        if operation == TERM:
            line = stack[top]
            scales = program.scales[step]
            top += 1
            for j in range(i + 1):
                total = zeros(places)
                for f in range(features):
                    apart = load(places, (i * features + f) * _LANES) - load(places, (j * features + f) * _LANES)
                    apart = apart * scales[f]
                    total = total + (absolute(apart) if program.steps[step, METRIC] == MANHATTAN else apart * apart)
                store(line, j * _LANES, total)
            apply_formula_or_table(program.steps[step, PROFILE], program.tables, line, 0, size)
            continue
        other = stack[top - 1]
        if operation != SCALE:
            top -= 1
        line = stack[top - 1]
        for j in range(size):
            if operation == ADD:
                line[j] += other[j]
            else:
                line[j] *= program.factors[step] if operation == SCALE else other[j]


@compiled_in_place
def _eliminate_four_rows(matrix: Array, first: int, columns: int) -> None:
    """Finish the leading columns of four rows. One row's sum alone would wait for each of its own additions."""
    row0 = first * (first + 1) // 2 * _LANES
    row1 = row0 + (first + 1) * _LANES
    row2 = row1 + (first + 2) * _LANES
    row3 = row2 + (first + 3) * _LANES
    for j in range(columns):
        other = j * (j + 1) // 2 * _LANES
        at = j * _LANES
        rest0, rest1 = load(matrix, row0 + at), load(matrix, row1 + at)
        rest2, rest3 = load(matrix, row2 + at), load(matrix, row3 + at)
        for k in range(0, at, _LANES):
            factor = load(matrix, other + k)
            rest0, rest1 = rest0 - load(matrix, row0 + k) * factor, rest1 - load(matrix, row1 + k) * factor
            rest2, rest3 = rest2 - load(matrix, row2 + k) * factor, rest3 - load(matrix, row3 + k) * factor
        inverse_pivot = load(matrix, other + at)
        store(matrix, row0 + at, rest0 * inverse_pivot)
        store(matrix, row1 + at, rest1 * inverse_pivot)
        store(matrix, row2 + at, rest2 * inverse_pivot)
        store(matrix, row3 + at, rest3 * inverse_pivot)


@compiled_in_place
def _eliminate(matrix: Array, size: int, given: int, floor: float) -> None:
    """Run Cholesky on the first ``given`` columns of a packed triangle, keeping the pivots' inverses.

    The rest becomes the Schur complement.
    """
    finished = 0
    for i in range(size):
        row = i * (i + 1) // 2 * _LANES
        if i % 4 == 0:
            finished = min(i, given) if i + 4 <= size else 0
            _eliminate_four_rows(matrix, i, finished)
        for j in range(finished, i + 1):
            other = j * (j + 1) // 2 * _LANES
            rest = load(matrix, row + j * _LANES)
            for k in range(0, min(j, given) * _LANES, _LANES):
                rest = rest - load(matrix, row + k) * load(matrix, other + k)
            if j < given:
                rest = 1.0 / sqrt(maximum(rest, floor)) if i == j else rest * load(matrix, other + j * _LANES)
            store(matrix, row + j * _LANES, rest)


@compiled_in_place
def _substitute(matrix: Array, given: int) -> None:
    """Turn the target's row of the factor into its kriging weights, by back substitution."""
    target = given * (given + 1) // 2 * _LANES
    for i in range(given - 1, -1, -1):
        row = i * (i + 1) // 2 * _LANES
        weight = load(matrix, target + i * _LANES) * load(matrix, row + i * _LANES)
        store(matrix, target + i * _LANES, weight)
        for k in range(0, i * _LANES, _LANES):
            store(matrix, target + k, load(matrix, target + k) - weight * load(matrix, row + k))


@compiled
def _condition(program: Program, inputs: tuple, work: tuple, floor: float, weights: Array, schur: Array) -> None:
    """Build, factorise and read off the systems of ``conditioned``, as many at a time as there are lanes."""
    points, values, index, noise = inputs
    places, stack, matrix = work
    features = points.shape[1]
    given = index.shape[1] - 1
    size = index.shape[1] + values.shape[1]
    for first in range(0, len(index), _LANES):
        lanes = min(_LANES, len(index) - first)
        matrix[(given + 1) * (given + 2) // 2 * _LANES :] = 0
        for lane in range(_LANES):
            for i in range(given + 1):
                point = index[first + lane % lanes, i]
                for f in range(features):
                    places[(i * features + f) * _LANES + lane] = points[point, f]
                for k in range(given + 1, size):
                    matrix[(k * (k + 1) // 2 + i) * _LANES + lane] = values[point, k - given - 1]
        for i in range(given + 1):
            _entries(program, places, features, i, stack)
            row = i * (i + 1) // 2 * _LANES
            line = stack[0]
            for j in range(0, (i + 1) * _LANES, _LANES):
                store(matrix, row + j, load(line, j))
            for lane in range(lanes):
                matrix[row + i * _LANES + lane] += noise[first + lane, i]
            matrix[row + i * _LANES + lanes : row + (i + 1) * _LANES] += VACANT
        _eliminate(matrix, size, given, floor)
        if weights.shape[1]:
            _substitute(matrix, given)
        for lane in range(lanes):
            for j in range(weights.shape[1]):
                weights[first + lane, j] = matrix[(given * (given + 1) // 2 + j) * _LANES + lane]
            for i in range(given, size):
                for j in range(given, i + 1):
                    value = matrix[(i * (i + 1) // 2 + j) * _LANES + lane]
                    schur[first + lane, i - given, j - given] = schur[first + lane, j - given, i - given] = value


def with_targets(neighbors: Array, rows: slice, noise: Array) -> tuple[Array, Array]:
    """Return the ``index`` and ``noise`` with which ``conditioned`` conditions rows on their earlier neighbours."""
    targets = np.arange(rows.start, rows.stop, dtype=np.int32)[:, None]
    index = np.hstack([neighbors[rows], targets])
    noises = noise[index]
    noises[:, :-1][index[:, :-1] == targets] = VACANT
    return index, noises


def conditioned(
    geometry: Geometry,
    points: Array,
    index: Array,
    noise: Array,
    values: Array | None = None,
) -> tuple[Array, Array]:
    """Condition each of many targets on a few points, and return kriging weights and Schur complements.

    Each row of ``index`` names some embedded points, and last a target. ``noise`` is added to their variances. The
    weights predict each target from its points; they are left empty if there are ``values``.

    Each target has a symmetric matrix. Its first row is the conditional variance, followed by what the prediction
    misses of each column of ``values``. The rest is minus the values' products under the points' inverse covariance.
    """
    program = Program(*map(np.array, geometry.program))
    rows, size = index.shape
    extra = 0 if values is None else values.shape[1]
    weights = np.empty((rows, size - 1 if values is None else 0))
    schur = np.empty((rows, extra + 1, extra + 1))
    given = (
        (points, np.float64),
        (np.empty((0, 0)) if values is None else values, np.float64),
        (index, np.int32),
        (noise, np.float64),
    )
    work = (
        aligned(size * points.shape[1] * _LANES, np.float64),
        aligned(len(program.steps) * (size + 4) * _LANES, np.float64).reshape(len(program.steps), -1),
        aligned((size + extra) * (size + extra + 1) // 2 * _LANES, np.float64),
    )
    inputs = tuple(np.require(array, kind, ["C", "W"]) for array, kind in given)
    _condition(program, inputs, work, 1e-15 * geometry.variance, weights, schur)
    return weights, schur
