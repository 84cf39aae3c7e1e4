"""Each built-in kernel between one traced row and centres that are constants.

Centres lie in *pages*, arrays of the shape (pages, coordinates, centres), so that a runtime's loops run along the
centres, and a local model can take the pages of a few cells. The row is a matrix of one row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from krr_dask._data.rows import taken
from krr_dask._export.graph import Traced
from krr_dask._space.globe import in_radians, in_space
from krr_dask._tiles import loops
from krr_dask._tiles.distance import middle
from krr_dask._tiles.place_sums import PlaceTerm
from krr_dask._tiles.profiles import MaternTable
from krr_dask._tiles.warps import Warp
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels import _similarity as similarity
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._bound import Blockwise, BoundKernel, Leaf
from krr_dask.kernels._distance import Chordal, Radial
from krr_dask.kernels._nugget import Equality

#: A traced value, or an array where the same code prepares the centres.
Value = Any
#: Takes a row of the shape (1, coordinates, 1) and some pages to the kernel's values, by page and centre.
Formula = Callable[[Value, Value], Value]


def _warped(warp: Warp, x: Value) -> Value:
    knots = warp.knots
    if len(knots.pieces) == 0:  # every feature is constant
        return (0 * x[:, :1]) + warp(np.zeros((1, len(knots.starts) - 1)))
    rises = knots.ramps(x) * np.diff(warp.values)[knots.pieces]
    totals = np.hstack([np.zeros((1, 1)), rises.cumsum(axis=1)])
    ends = knots.starts - np.arange(len(knots.starts))
    bent = totals[:, ends[1:]] - totals[:, ends[:-1]] + warp.values[knots.starts[:-1]]
    return bent if warp.matrix is None else bent @ warp.matrix


def transformed(leaf: Leaf, X: Value) -> Value:
    """Return what a leaf sees of a traced row or of centres. Every transform but a warp is traceable."""
    for transform in leaf.transforms:
        X = _warped(transform, X) if isinstance(transform, Warp) and isinstance(X, Traced) else transform(X)
    return X


def _places(kernel: Radial | Chordal, X: Value) -> Value:
    if isinstance(kernel, Radial):
        return kernel.places(X)
    geometry = kernel.traits.geometry
    assert geometry is not None
    chart = np.hstack([in_radians(X[:, geometry.columns[:2]]), X[:, geometry.columns][:, 2:]])
    return in_space(chart) * geometry.embedded_units


def places(kernel: BoundKernel, x: Traced) -> Value:
    """Return ``kernel.places`` of a traced row."""
    parts = [
        math.sqrt(leaf.weight) * _places(leaf.kernel, transformed(leaf, x))
        for leaf in kernel.leaves()
        if isinstance(leaf.kernel, Radial | Chordal) and leaf.kernel.traits.place_width
    ]
    return np.hstack(parts)


class _Form(ABC):
    """A kernel that is made of no others."""

    def embedded(self, X: Value) -> Value:
        """Return the coordinates that ``values`` compares."""
        return X

    @abstractmethod
    def values(self, x: Value, Z: Value) -> Value:
        """Return the kernel between an embedded row and pages, by page and centre."""

    def diagonal(self, x: Value) -> Value:
        return self.values(x, x)


def _tabulated(table: MaternTable, squares: Value) -> Value:
    """Return what ``loops.apply_table`` makes of traced values, with a logarithm in place of their bits."""
    lowest, highest = 2.0**loops.LOWEST_OCTAVE, 2.0 ** (loops.LOWEST_OCTAVE + loops.OCTAVES - 0.1)
    within = np.minimum(np.maximum(squares, lowest), highest)
    octaves = np.maximum(np.floor(np.log(within) / math.log(2) - loops.LOWEST_OCTAVE), 0.0)
    starts = lowest * 2.0 ** np.arange(loops.OCTAVES)
    positions = (within / taken(starts, octaves.astype(np.int64)) - 1) * loops.PIECES_PER_OCTAVE
    parts = np.minimum(np.maximum(np.floor(positions), 0.0), loops.PIECES_PER_OCTAVE - 1)
    pieces = (1 + loops.PIECES_PER_OCTAVE * octaves + parts).astype(np.int64)
    u = 2 * (positions - parts) - 1
    values = 0.0
    for coefficients in table.polynomials.T[::-1]:
        values = values * u + taken(coefficients, pieces)
    return np.where(squares < lowest, 1.0, values)


class _Distance(_Form):
    def __init__(self, kernel: Radial | Chordal, some_centers: Array) -> None:
        self._kernel = kernel
        #: It is taken off before the scaling, so that features far from zero keep their digits.
        self._origin = middle(some_centers) if isinstance(kernel, Radial) else 0.0
        self._term: PlaceTerm = kernel.term

    def embedded(self, X: Value) -> Value:
        # The profiles decay in base 2.
        unit = self._term.unit * (math.log(2) if self._has_root or self._is_manhattan else math.sqrt(math.log(2)))
        if isinstance(self._term.profile, MaternTable):
            unit = self._term.unit
        return _places(self._kernel, X - self._origin) * unit

    @property
    def _is_manhattan(self) -> bool:
        return self._term.metric == loops.MANHATTAN

    @property
    def _has_root(self) -> bool:
        return self._term.profile != loops.EXPONENTIAL

    def values(self, x: Value, Z: Value) -> Value:
        differences = Z - x
        distances = (np.abs(differences) if self._is_manhattan else differences**2).sum(axis=1)
        if isinstance(self._term.profile, MaternTable):
            return _tabulated(self._term.profile, distances)
        # The ceiling keeps clear of subnormal numbers, which are slow, and of infinity times zero.
        t = np.minimum(np.sqrt(distances) if self._has_root else distances, 300.0)
        if self._term.profile == loops.MATERN_3:
            return (1 + t) * np.exp(-t)
        if self._term.profile == loops.MATERN_5:
            return (1 + t * (1 + t / 3)) * np.exp(-t)
        return np.exp(-t)

    def diagonal(self, x: Value) -> Value:
        return np.ones((1, 1))


class _ByFormula(_Form):
    def __init__(self, formula: Formula) -> None:
        self._formula = formula

    def values(self, x: Value, Z: Value) -> Value:
        return self._formula(x, Z)


class _Precomputed(_Form):
    """The row holds the kernel's values, and each centre ends in its position among them."""

    def embedded(self, X: Value) -> Value:
        return X if isinstance(X, Traced) else X[:, -1:]

    def values(self, x: Value, Z: Value) -> Value:
        return x.reshape(-1)[Z[:, 0].astype(np.int64)]


def _inner(x: Value, Z: Value) -> Value:
    return (x.reshape(1, 1, -1) @ Z)[:, 0]


def _cosine(x: Value, Z: Value) -> Value:
    norms = np.sqrt((x * x).sum(axis=1) * (Z * Z).sum(axis=1))
    return _inner(x, Z) / np.where(norms > 0, norms, 1.0)


def _tanimoto(x: Value, Z: Value) -> Value:
    union = (x * x).sum(axis=1) + (Z * Z).sum(axis=1) - _inner(x, Z)
    return np.where(union > 0, _inner(x, Z) / union, 1.0)


def _additive_chi2(x: Value, Z: Value) -> Value:
    totals = x + Z
    refused = np.where(x.min() < 0, np.nan, 0.0)
    return refused - ((x - Z) ** 2 / np.where(totals > 0, totals, 1.0)).sum(axis=1)


def _equality(x: Value, Z: Value) -> Value:
    return (np.abs(x - Z).sum(axis=1) == 0).astype(np.float64)


def _formula(kernel: Any) -> Formula | None:
    """Return the formula of a kernel object of this package, or None for any other object."""
    if not isinstance(kernel, Builtin) or kernel._is_overridden():
        return None
    match kernel:
        case similarity.Cosine():
            return _cosine
        case similarity.Tanimoto():
            return _tanimoto
        case similarity.AdditiveChi2():
            return _additive_chi2
        case similarity.Chi2():
            return lambda x, Z: np.exp(kernel.gamma * _additive_chi2(x, Z))
        case similarity.Polynomial():
            return lambda x, Z: (kernel.gamma * _inner(x, Z) + kernel.coef0) ** kernel.degree
        case similarity.Sigmoid():
            return lambda x, Z: np.tanh(kernel.gamma * _inner(x, Z) + kernel.coef0)
    return None


def _similarity(kernel: BoundKernel) -> _Form:
    """Return the form of a leaf that is no kernel of distance, or refuse it."""
    if kernel.traits.precomputed:
        return _Precomputed()
    if not isinstance(kernel, Blockwise):
        return _ByFormula(_equality if isinstance(kernel, Equality) else _inner)
    formula = _formula(kernel.label)
    if formula is None:
        raise InputError(
            f"ONNX cannot hold the kernel {kernel.label!r:.100}, which is Python code. Fit with the kernels of "
            "krr_dask.kernels other than FeatureMap, or serve this model with load_model."
        )
    return _ByFormula(formula)


def require_exportable(kernel: BoundKernel) -> None:
    for leaf in kernel.leaves():
        if not isinstance(leaf.kernel, Radial | Chordal):
            _similarity(leaf.kernel)


class TracedKernel:
    """A kernel whose centres will be like these few."""

    def __init__(self, kernel: BoundKernel, some_centers: Array) -> None:
        self._kernel = kernel
        self._leaves = kernel.leaves()
        self._forms = [
            _Distance(leaf.kernel, transformed(leaf, some_centers))
            if isinstance(leaf.kernel, Radial | Chordal)
            else _similarity(leaf.kernel)
            for leaf in self._leaves
        ]

    def _embedded(self, X: Value) -> list[Value]:
        return [form.embedded(transformed(leaf, X)) for leaf, form in zip(self._leaves, self._forms, strict=True)]

    def pages(self, Z: Array, size: int) -> list[Array]:
        """Return for each leaf the centres in pages of this size, which divides their number."""
        return [
            np.ascontiguousarray(part.reshape(-1, size, part.shape[1]).swapaxes(1, 2)) for part in self._embedded(Z)
        ]

    def values(self, x: Traced, pages: list[Array], chosen: Value = None) -> Value:
        """Return the kernel by page and centre, on all the pages or on those at the ``chosen`` positions."""
        return self._kernel.combined(
            form.values(row.reshape(1, -1, 1), Z if chosen is None else taken(Z, chosen))
            for form, row, Z in zip(self._forms, self._embedded(x), pages, strict=True)
        )

    def diagonal(self, x: Traced) -> Value:
        """Return k(x, x), as a vector of one number."""
        pairs = zip(self._forms, self._embedded(x), strict=True)
        return self._kernel.combined(form.diagonal(row.reshape(1, -1, 1)) for form, row in pairs).reshape(1)


class TracedCenters:
    """A kernel with fixed centres, which make one page."""

    def __init__(self, kernel: BoundKernel, Z: Array) -> None:
        self._kernel = TracedKernel(kernel, Z[:: max(1, len(Z) // 16)])
        self._pages = self._kernel.pages(Z, len(Z))

    def matrix(self, X: Value) -> Value:
        return self._kernel.values(X, self._pages)

    def diagonal(self, X: Value) -> Value:
        return self._kernel.diagonal(X)
