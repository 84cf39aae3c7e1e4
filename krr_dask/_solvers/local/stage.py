"""One division of the rows into solved cells, and its predictions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask._solvers.local.partition import Partition
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.table import CellTable
from krr_dask._tiles.base import spans
from krr_dask._tiles.place_sums import PlaceSums
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._bound import BoundKernel

#: A cell's weight is its share over this power of its *doubt*: the prior variance that its nearest row leaves, plus
#: this share of the noise. That stands in for the posterior variance, which would need the cell's factor.
_DOUBT_POWER, _NOISE_SHARE = 2.0, 0.1
_ENTRIES_AT_ONCE = 1 << 19
#: With fewer rows for each cell than this, setting up a fused tile costs more than it saves. The places of several
#: cells are then computed together, about so many values at a time.
_FEW_ROWS, _PLACED_VALUES = 100, 1 << 16

Entries = Callable[[Array], Array]


def _by_tile(kernel: BoundKernel, X: Array, Z: Array, rows: Array) -> Array:
    return kernel.tile(X[rows], Z).matrix()


def _by_places(sums: PlaceSums, places: Array, first: int, count: int, rows: Array) -> Array:
    return sums.matrix(places[rows], first, count)


@dataclass(frozen=True)
class Visit:
    """A cell at the rows where it has a share."""

    cell: int
    records: Array
    rows: Array
    #: Not normalised.
    weights: Array
    values: Array


@dataclass(frozen=True, kw_only=True)
class Stage:
    kernel: BoundKernel
    #: The kernel as an object, unless it is that of the model's settings.
    definition: Kernel | None = None
    layout: Layout
    partition: Partition
    table: CellTable
    #: By cell and output.
    intercepts: Array
    #: The penalty of each target, for rows of weight one; and the same over the mean weight of a row.
    alphas: Array
    noise: float
    #: The wanted rows in a cell. It is zero for a global part, whose one cell holds Nyström's centres.
    cell_size: int
    #: The first of the records' coefficients that it predicts with.
    first_coefficient: int = 0

    @property
    def is_global(self) -> bool:
        return self.cell_size == 0

    def with_outputs(self, first: int, count: int) -> "Stage":
        """Return the stage with only some of its outputs, and with no columns after their coefficients."""
        table = replace(self.table, width=self.layout.after_targets(first, count).stop)
        return replace(self, table=table, intercepts=self.intercepts[:, first : first + count], first_coefficient=first)

    def _matrix_makers(self, X: Array, places: Array, cells: list[Array], are_few: bool) -> list[Entries]:
        """Return for each cell the function from some positions of X to their kernel matrix with the cell's rows."""
        terms = self.kernel.traits.place_terms
        features = [records[:, self.layout.X] for records in cells]
        if terms is None or not are_few:
            return [partial(_by_tile, self.kernel, X, Z) for Z in features]
        sums = PlaceSums(terms, self.kernel.places(np.vstack(features)))
        firsts = np.cumsum([0, *map(len, features)]).tolist()
        return [partial(_by_places, sums, places, first, len(Z)) for first, Z in zip(firsts, features, strict=False)]

    def visits(self, X: Array) -> Iterator[Visit]:
        """Yield each cell that has a share in the prediction at some of these rows."""
        places = self.kernel.places(X)
        shares = [(0, np.arange(len(X)), np.ones(len(X)))]
        if len(self.partition) > 1:
            shares = list(self.partition.shares(places))
        priors = self.kernel.diagonal(X)
        floors = _NOISE_SHARE * self.noise + 1e-9 * priors
        columns = self.layout.after_targets(self.first_coefficient, self.intercepts.shape[1])
        all_cells = self.table.cells(cell for cell, *_ in shares)
        together = max(1, _PLACED_VALUES // (max(self.cell_size, 1) * places.shape[1]))
        for group in spans(len(shares), together):
            cells = list(itertools.islice(all_cells, together))
            are_few = sum(len(rows) for _, rows, _ in shares[group]) < _FEW_ROWS * len(cells)
            makers = self._matrix_makers(X, places, cells, are_few)
            for (cell, rows, share), records, entries in zip(shares[group], cells, makers, strict=True):
                values = np.empty((len(rows), self.intercepts.shape[1]))
                nearest = np.empty(len(rows))
                for part in spans(len(rows), max(64, _ENTRIES_AT_ONCE // len(records))):
                    matrix = entries(rows[part])
                    values[part] = matrix @ records[:, columns]
                    nearest[part] = matrix.max(axis=1)
                doubts = np.maximum(priors[rows] - nearest, 0) + floors[rows]
                yield Visit(cell, records, rows, share / doubts**_DOUBT_POWER, values + self.intercepts[cell])

    def predict(self, X: Array) -> Array:
        """Return the weighted mean of the cells' predictions."""
        totals = np.zeros((len(X), self.intercepts.shape[1]))
        weights = np.zeros(len(X))
        for visit in self.visits(X):
            totals[visit.rows] += visit.weights[:, None] * visit.values
            weights[visit.rows] += visit.weights
        return totals / weights[:, None]
