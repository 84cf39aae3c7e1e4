"""Whitening by a tiled factor of the centres' kernel matrix.

Pivoting would move rows between tiles. In its place the diagonal is raised by a few rounding errors, which changes only
the coordinates: the solver takes that shift out of the penalty again.
"""

import hashlib
import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from krr_dask._data.shuffle import permuted
from krr_dask._linalg.factor import EPSILON
from krr_dask._linalg.tiled_cholesky import flushed
from krr_dask._linalg.triangle import TiledTriangle
from krr_dask._model.basis import KernelBasis, held
from krr_dask._runtime.context import Context, digest
from krr_dask._solvers.features.base import ZERO_KERNEL, WhitenedFeatures, Whitening
from krr_dask._solvers.features.factor_store import FactorStore, Tiling
from krr_dask._solvers.features.pivots import forget_whitened, warn_if_coarse
from krr_dask._solvers.method import Training
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

_log = logging.getLogger("krr_dask")
#: The shifts that are tried, in units of the pivot below which the other routes drop a centre.
_SHIFTS = (4, 40, 400)
#: Set so that products leave float32 about where its errors begin to cost steps.
_GAIN_OVER_MEAN = 7


@dataclass(frozen=True, kw_only=True)
class TiledWhitening(Whitening):
    """Whitening by solves with the Cholesky factor of the centres' shifted kernel matrix."""

    store: FactorStore
    factor: TiledTriangle
    #: k(z, z) at each centre, and the part of it that the centres before leave unexplained.
    variances: Array
    pivots: Array
    #: The bytes of tiles that the driver may hold beside these.
    room: float

    @property
    def gain(self) -> float:
        """How much errors are magnified, by all the pivots: among so many centres a few close pairs do no harm."""
        return max(1.0, _GAIN_OVER_MEAN * float(np.mean(1 / self.pivots)) ** 0.5)

    def coefficients(self, whitened: Array) -> Array:
        return self.factor.solve(self.store.nearby, whitened, transposed=True)

    def products(self, raw: Array) -> Array:
        return self.factor.solve(self.store.nearby, raw)

    def dependent(self) -> bool:
        """Return whether the kernel matrix seems to have an eigenvalue below the shift, by inverse iteration."""
        vector = np.random.default_rng(0).normal(size=(self.factor.order, 1))
        for _ in range(3):
            vector = self.shift * self.coefficients(self.products(vector / np.linalg.norm(vector)))
        return bool(np.linalg.norm(vector) > 0.5)

    def rows(self, raw: Array) -> Array:
        raw[:] = self.products(raw.T).T
        return raw


@dataclass(frozen=True)
class _ShiftedKernel:
    """The tiles of the centres' kernel matrix, with ``shift`` added to its diagonal."""

    kernel: BoundKernel
    centers: Matrix
    side: int
    shift: float

    def __call__(self, i: int, j: int) -> Array:
        X, Z = (self.centers[k * self.side : (k + 1) * self.side] for k in (i, j))
        values = np.ascontiguousarray(self.kernel.tile(X, Z).matrix())
        if i == j:
            values.flat[:: len(values) + 1] += self.shift
        return flushed(values, self.shift)


def _name(context: Context, training: Training, centers: Matrix, side: int) -> str:
    """Return a name for the factor from the centres' values, since its tiles can be written before their checkpoint."""
    hasher = hashlib.sha256()
    parts = (centers.data, centers.indices, centers.indptr) if sparse.issparse(centers) else (centers,)
    for part in parts:
        hasher.update(np.ascontiguousarray(part).data)
    settings = training.settings
    return "kernel-" + digest(hasher.hexdigest(), settings.gamma, settings.length_scale, side)


def _whitening(context: Context, training: Training, centers: Matrix, tiling: Tiling) -> TiledWhitening:
    """Factorise the centres' kernel matrix with the least shift that works, going on from any stored tiles."""
    count = centers.shape[0]
    variances = training.kernel.diagonal(centers)
    if not variances.max() > 0:
        raise InputError(ZERO_KERNEL)
    store = FactorStore.of(context, count, tiling.side)
    name = _name(context, training, centers, tiling.side)
    store.remove_unless(lambda found: found.startswith(name))
    begun = [units for units in _SHIFTS if (store.folder / f"{name}x{units}").names()]
    for units in _SHIFTS[_SHIFTS.index(max(begun, default=_SHIFTS[0])) :]:
        shift = units * max(count, 100) * EPSILON * float(variances.max())
        factor = store.triangle(f"{name}x{units}", np.float64, tiling.room)
        source = _ShiftedKernel(training.kernel, centers, tiling.side, shift)
        try:
            store.fill(context, factor, source, before=partial(forget_whitened, context))
        except np.linalg.LinAlgError:
            _log.info("Rounding in the centres' kernel matrix exceeds %.1e, so it is factorised again.", shift)
            factor.folder.remove()
            continue
        warn_if_coarse(shift, variances.max(), training.settings)
        pivots = factor.diagonal() ** 2
        room = tiling.room - factor.held_bytes
        return TiledWhitening(shift=shift, store=store, factor=factor, variances=variances, pivots=pivots, room=room)
    raise InputError(
        f"The centres' kernel matrix has an eigenvalue below {-shift:.1e}, which the tiled route cannot take for "
        "rounding. Check that the kernel is positive definite and works in float64, or use route='gram' or 'cg'."
    )


def _distinct(centers: Matrix) -> Array:
    """Return the position of the first of each set of equal centres."""
    first: dict[bytes, int] = {}
    for number, row in enumerate(centers):
        content = row.indices.tobytes() + row.data.tobytes() if sparse.issparse(row) else row.tobytes()
        first.setdefault(hashlib.sha256(content).digest(), number)
    return np.array(list(first.values()))


def tiled_features(context: Context, training: Training, centers: Matrix, tiling: Tiling) -> WhitenedFeatures:
    """Return Nyström's features on the distinct centres, whitened by a tiled factor."""
    kernel = training.kernel
    distinct = _distinct(centers)
    count = len(distinct)
    # In a random order, the last pivots are a sample of what the centres miss at a new row.
    order = distinct[permuted(np.arange(count), count, 0)]
    shuffled = centers[order]
    return WhitenedFeatures(
        basis=KernelBasis(kernel, held(shuffled)),
        whitening=_whitening(context, training, shuffled, tiling),
        size=count,
        entry_seconds=kernel.traits.entry_seconds,
        fast_in_float32=kernel.traits.fast_in_float32,
        full=KernelBasis(kernel, held(centers)),
        kept=order,
    )
