"""Random Fourier features (Rahimi and Recht) of a stationary kernel."""

import numpy as np

from krr_dask._model.basis import Basis, FourierBasis
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.features.base import WhitenedFeatures, Whitening
from krr_dask._solvers.features.routes import Approximation, Drawing, approximation_routes, default_components
from krr_dask._solvers.method import StoredBasis, Training
from krr_dask._tiles.distance import middle


class RandomFeatures(Approximation):
    name = "random_features"
    routes = approximation_routes(Capability.KERNEL_WITHOUT_MAP)
    basis_keys = FourierBasis.stored_keys()

    def load_basis(self, stored: StoredBasis) -> Basis:
        return FourierBasis.from_state(stored.arrays)

    def drawing(self, request: Request) -> Drawing:
        count = request.settings.n_components or default_components(request.shape.rows)
        basis = 8 * count * request.shape.features
        return Drawing(components=count, basis_bytes=basis, peak_bytes=3 * basis)

    def features(self, context: Context, training: Training, count: int) -> WhitenedFeatures:
        """Return the cosine and the sine of each random frequency, so that k(x, x) is exact."""
        traits, rows = training.kernel.traits, training.rows
        assert traits.spectrum is not None
        random = np.random.default_rng(training.seed)
        pairs = (count + 1) // 2
        origin = np.zeros(rows.features)
        frequencies = traits.spectrum(pairs, random) / (2 * np.pi)
        phases = random.random(pairs)
        if rows.sparse_width is None:
            # Angles are taken from among the data, so that features far from zero keep their digits. The phases are
            # those at the first row, which is what checkpoints assume.
            X = rows.block(0).X
            origin = middle(X)
            phases = (phases + frequencies @ (origin - X[0]) % 1) % 1
        phases = np.repeat(phases, 2) + np.tile([0, 0.25], pairs)
        basis = FourierBasis(origin, np.repeat(frequencies, 2, axis=0)[:count], phases[:count])
        return WhitenedFeatures(
            basis, Whitening(np.sqrt(2 * traits.variance / count)), count, traits.entry_seconds, True
        )
