"""Each basis's product with a model's coefficients, at one traced row."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import dense, taken
from krr_dask._export.kernels import TracedCenters, TracedKernel, Value, places, transformed
from krr_dask._model.basis import BandedBasis, Basis, FourierBasis, KernelBasis, MapBasis
from krr_dask._model.model import Model
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.stage import Stage
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

#: The centres in a page of a cell. A cell's last page is filled up with a row that has no coefficient.
_PAGE = 64


def basis_values(basis: Basis, x: Value) -> Value:
    """Return the values of the basis functions, as a matrix of one row."""
    if isinstance(basis, KernelBasis):
        return TracedCenters(basis.kernel, dense(basis.centers.features_in_memory())).matrix(x)
    if isinstance(basis, FourierBasis):
        return np.cos(2 * math.pi * ((x - basis.origin) @ np.ascontiguousarray(basis.frequencies.T) + basis.phases))
    if not isinstance(basis, MapBasis):
        raise InputError(f"There is no export for the basis {type(basis).__name__}. Serve this model with load_model.")
    if basis.kernel is None:
        return x
    # Of the kernels that can be exported, only the linear one has features.
    return np.hstack([math.sqrt(leaf.weight) * transformed(leaf, x) for leaf in basis.kernel.leaves()])


@dataclass(frozen=True)
class _PagedCells:
    """A stage's cells, one after another, in pages."""

    kernel: TracedKernel
    pages: list[Array]
    #: By page, centre and output.
    coefficients: Array
    #: The cell of each page.
    cells: Array

    @classmethod
    def of(cls, stage: Stage) -> "_PagedCells":
        counts = -(-stage.table.sizes // _PAGE)
        firsts = np.cumsum([0, *counts])
        some = next(stage.table.cells([len(counts) // 2]))[:, stage.layout.X]
        kernel = TracedKernel(stage.kernel, some)
        pages = [np.empty((firsts[-1], part.shape[1], _PAGE)) for part in kernel.pages(some[:1], 1)]
        coefficients = np.zeros((firsts[-1] * _PAGE, stage.intercepts.shape[1]))
        for records, first, count in zip(stage.table.cells(range(len(counts))), firsts, counts, strict=False):
            filled = records[np.minimum(np.arange(count * _PAGE), len(records) - 1), stage.layout.X]
            for whole, part in zip(pages, kernel.pages(filled, _PAGE), strict=True):
                whole[first : first + count] = part
            coefficients[first * _PAGE :][: len(records)] = records[:, stage.coefficient_columns]
        cells = np.repeat(np.arange(len(counts)), counts)
        return cls(kernel, pages, coefficients.reshape(len(cells), _PAGE, -1), cells)


def _stage_values(stage: Stage, x: Value) -> Value:
    if len(stage.partition) == 1:
        (records,) = stage.table.cells([0])
        matrix = TracedCenters(stage.kernel, np.ascontiguousarray(records[:, stage.layout.X])).matrix(x)
        return matrix @ records[:, stage.coefficient_columns] + stage.intercepts
    paged = _PagedCells.of(stage)
    cells, shares = stage.partition.shares_at(places(stage.kernel, x)[0])
    is_near = (cells[:, None] == np.arange(len(stage.partition))).astype(np.float64).sum(axis=0) > 0
    chosen = np.flatnonzero(is_near[paged.cells])
    entries = paged.kernel.values(x, paged.pages, chosen)
    by_page = (entries[:, None] @ taken(paged.coefficients, chosen))[:, 0]
    owns = cells[:, None] == taken(paged.cells, chosen)
    nearest = np.where(owns, entries.max(axis=1), -np.inf).max(axis=1)
    weights = stage.cell_weights(shares, paged.kernel.diagonal(x), nearest)
    values = owns.astype(np.float64) @ by_page + taken(stage.intercepts, cells)
    return (weights / weights.sum()).reshape(1, -1) @ values


def products(model: Model, x: Value) -> Value:
    """Return what the model's basis gives as its ``product``."""
    basis, coefficients = model.basis, model.coefficients
    if isinstance(basis, StagedBasis):
        additive = basis.additive and basis.additive.by_ramps
        return basis.summed(x, basis.terms(coefficients, lambda stage: partial(_stage_values, stage), additive))
    if isinstance(basis, BandedBasis):
        pairs = zip(basis.terms, basis.weights.T, strict=True)
        first, *others = (basis_values(KernelBasis(k, basis.centers), x) @ (coefficients * w) for k, w in pairs)
        return sum(others, first)
    return basis_values(basis, x) @ coefficients


def _center_bytes(kernel: BoundKernel, features: int, count: int, outputs: int) -> float:
    row = np.zeros((1, features))
    width = 1 if kernel.traits.precomputed else sum(leaf.transformed(row).shape[1] for leaf in kernel.leaves())
    return 8.0 * count * (width + outputs)


def expected_bytes(model: Model) -> float:
    """Return about the size of the basis in a file, without reading its rows."""
    basis, outputs = model.basis, len(model.intercept)
    if isinstance(basis, StagedBasis):
        counts = [int(np.sum(-(-stage.table.sizes // _PAGE))) * _PAGE for stage in basis.stages]
        pairs = zip(basis.stages, counts, strict=True)
        return sum(_center_bytes(stage.kernel, model.features, count, outputs) for stage, count in pairs)
    if isinstance(basis, KernelBasis):
        return _center_bytes(basis.kernel, model.features, basis.centers.count, outputs)
    return model.coefficients.nbytes + sum(array.nbytes for array in basis.arrays().values())
