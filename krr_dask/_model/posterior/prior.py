"""Functions drawn from a kernel's prior, which can be evaluated at any rows, in any order and any process."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel

#: So many draws share so many random features. Their error in a variance is then a fifth of the draws' own.
FEATURES, _DRAWS_AT_ONCE = 8192, 128
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class PriorDraws:
    """Sums of random features with Gaussian weights. Their covariance, over all that is random, is the kernel."""

    kernel: BoundKernel
    count: int
    seed: tuple[int, ...]

    @staticmethod
    def serves(kernel: BoundKernel) -> bool:
        return kernel.random_features(16, np.random.default_rng(0)) is not None

    def apart(self, number: int) -> "PriorDraws":
        """Return as many other draws, which are independent of these and of those of any other number."""
        return replace(self, seed=(*self.seed, number))

    def normals(self, rows: int, purpose: int) -> Array:
        """Return standard normal numbers with a column for each draw. Each purpose has its own."""
        return np.random.default_rng([1, len(self.seed), *self.seed, purpose]).standard_normal((self.count, rows)).T

    @property
    def row_seconds(self) -> float:
        leaves = len(self.kernel.leaves())
        cosines = -(-self.count // _DRAWS_AT_ONCE) * leaves * (self.kernel.traits.entry_seconds + costs.MOVED_ENTRY)
        return FEATURES * (cosines + 2 * self.count / costs.FLOPS)

    @property
    def working_bytes(self) -> float:
        return 8.0 * FEATURES * (_DRAWS_AT_ONCE + 3 * _ROWS_AT_ONCE)

    def __call__(self, X: Matrix) -> Array:
        out = np.empty((X.shape[0], self.count))
        for draws in spans(self.count, _DRAWS_AT_ONCE):
            random = np.random.default_rng([0, len(self.seed), *self.seed, draws.start])
            features = self.kernel.random_features(FEATURES, random)
            assert features is not None
            weights = random.standard_normal((draws.stop - draws.start, FEATURES)).T
            for rows in spans(X.shape[0], _ROWS_AT_ONCE):
                out[rows, draws] = features(X[rows]) @ weights
        return out
