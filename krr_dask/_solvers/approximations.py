"""Drawing the features of an approximation: Nyström centres and Fourier frequencies."""

import numpy as np
from scipy import sparse

from krr_dask._blocked.operator import KernelOperator
from krr_dask._blocked.passes import sample
from krr_dask._data.rows import Rows, as_float, dense
from krr_dask._linalg.factor import EPSILON, pivoted_whitener
from krr_dask._model.basis import FourierBasis, KernelBasis, held
from krr_dask._plan.exact import PANEL_COLUMNS
from krr_dask._plan.features import pool_rows
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.features import Features, Whitening
from krr_dask._solvers.low_rank import LowRankFactor
from krr_dask._types import Matrix
from krr_dask.errors import InputError
from krr_dask.kernels import Kernel
from krr_dask.kernels._distance import DistanceKernel


def _pivoted(context: Context, pool: Matrix, kernel: Kernel, count: int, seed: int) -> Matrix:
    """Randomly pivoted Cholesky picks rows that the earlier ones explain least, and none once all is explained."""
    size, operator = pool.shape[0], KernelOperator.in_memory(context.runner.local, kernel, pool, 2048)
    factor, random, chosen = LowRankFactor(operator, np.ones(size), np.float64), np.random.default_rng(seed), []
    # Narrow panels keep the choice adaptive when few centres are wanted.
    width = min(PANEL_COLUMNS, max(1, count // 10))
    while factor.rank < count and (recipe := factor.propose(min(width, count - factor.rank), random)):
        factor.extend(recipe, None, resident=True)
        chosen.extend(recipe["index"])
    return pool[chosen or [0]]


def _centers(context: Context, rows: Rows, kernel: Kernel, settings: Settings, count: int, seed: int) -> Matrix:
    if not isinstance(settings.centers, str):
        if settings.centers.shape[1] != rows.features:
            raise InputError(f"The centers have {settings.centers.shape[1]} features but X has {rows.features}.")
        return as_float(
            dense(settings.centers) if rows.sparse_width is None else sparse.csr_matrix(settings.centers)
        ).copy()
    if settings.centers == "uniform":
        return sample(context, rows, count, seed).X
    return _pivoted(context, sample(context, rows, pool_rows(rows.count, count), seed).X, kernel, count, seed)


def nystrom_features(
    context: Context, rows: Rows, kernel: Kernel, settings: Settings, count: int, seed: int
) -> Features:
    """A pivoted factor of the centres' kernel matrix whitens the features and drops duplicates, with no jitter."""
    with context.progress.stage("centres"):
        centers = context.once("centers", lambda inner: {"X": _centers(inner, rows, kernel, settings, count, seed)})[
            "X"
        ]
        matrix = np.empty((centers.shape[0],) * 2)
        for part, piece in kernel._tile(centers, centers).pieces():
            matrix[part] = piece
        tolerance = max(len(matrix), 100) * EPSILON * matrix.diagonal().max()
        mean_square = float(np.vdot(matrix, matrix) / matrix.size)
        kept, lower = pivoted_whitener(matrix, tolerance, context.budget.threads)
    if len(kept) == 0:
        raise InputError("The kernel is zero at every centre, so there is nothing to fit with. Check X and the kernel.")
    return Features(
        KernelBasis(kernel, held(centers[kept])),
        Whitening(lower=lower),
        len(kept),
        kernel._entry_seconds(rows.row_bytes / 8),
        kernel._gains_from_float32(),
        KernelBasis(kernel, held(centers)),
        kept,
        mean_square,
    )


def fourier_features(rows: Rows, kernel: Kernel, count: int, seed: int) -> Features:
    """Cosine and sine of each frequency, so that k(x, x) is exact."""
    assert isinstance(kernel, DistanceKernel)
    random, pairs = np.random.default_rng(seed), (count + 1) // 2
    frequencies = kernel._spectrum(pairs, rows.features, random) / kernel._scales(rows.features) / (2 * np.pi)
    phases = np.repeat(random.random(pairs), 2) + np.tile([0, 0.25], pairs)
    # Angles are taken from a point among the data, so that features far from zero keep their digits.
    origin = rows.block(0).X[0].copy() if rows.sparse_width is None else np.zeros(rows.features)
    basis = FourierBasis(origin, np.repeat(frequencies, 2, axis=0)[:count], phases[:count])
    return Features(basis, Whitening(np.sqrt(2 / count)), count, kernel._entry_seconds(rows.row_bytes / 8), True)
