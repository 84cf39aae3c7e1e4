"""One division of the rows into solved cells, and its predictions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from krr_dask._solvers.local.partition import Partition
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.table import CellTable
from krr_dask._tiles.base import FunctionTile, Tile, spans
from krr_dask._tiles.place_sums import PlaceSums
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._bound import BoundKernel

#: A cell's weight is its share over this power of its *doubt*: the prior variance that its nearest row leaves, plus
#: this share of the noise. That stands in for the posterior variance, which would need the cell's factor.
_DOUBT_POWER, _NOISE_SHARE = 2.0, 0.1
_ENTRIES_AT_ONCE, _GRADIENT_VALUES = 1 << 19, 1 << 20
#: With fewer rows for each cell than this, setting up a fused tile costs more than it saves. The places of several
#: cells are then computed together, about so many values at a time.
_FEW_ROWS, _PLACED_VALUES = 100, 1 << 16
#: The same number of rows for a cell whose places are too many to stay in the cache.
_FEW_ROWS_UNCACHED, _CACHED_VALUES = 12, 1 << 17


def _tile_of_places(sums: PlaceSums, places: Array, first: int, count: int) -> Tile:
    return FunctionTile(lambda rows: sums.matrix(places[rows], first, count), len(places), count, np.float64)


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

    @property
    def coefficient_columns(self) -> slice:
        return self.layout.after_targets(self.first_coefficient, self.intercepts.shape[1])

    def with_outputs(self, first: int, count: int) -> "Stage":
        """Return the stage with only some of its outputs, and with no columns after their coefficients."""
        table = replace(self.table, width=self.layout.after_targets(first, count).stop)
        return replace(self, table=table, intercepts=self.intercepts[:, first : first + count], first_coefficient=first)

    def cell_weights(self, shares: Array, priors: Array, nearest: Array) -> Array:
        """Return unnormalised weights, given k(x, x) and the kernel at each cell's nearest row. It is traceable."""
        doubts = np.maximum(priors - nearest, 0.0) + (_NOISE_SHARE * self.noise + 1e-9 * priors)
        return shares / doubts**_DOUBT_POWER

    def _tiles(self, X: Array, places: Array, cells: list[Array], rows: list[Array], are_few: bool) -> Iterator[Tile]:
        """Yield for each cell the tile between its positions of X and its own rows."""
        terms = self.kernel.traits.place_terms
        features = [records[:, self.layout.X] for records in cells]
        if terms is None or not are_few:
            yield from (self.kernel.tile(X[positions], Z) for positions, Z in zip(rows, features, strict=True))
            return
        sums = PlaceSums(terms, self.kernel.places(np.vstack(features)))
        firsts = np.cumsum([0, *map(len, features)]).tolist()
        for positions, first, Z in zip(rows, firsts, features, strict=False):
            yield _tile_of_places(sums, places[positions], first, len(Z))

    def visits(self, X: Array) -> Iterator[Visit]:
        """Yield each cell that has a share in the prediction at some of these rows."""
        places = self.kernel.places(X)
        shares = [(0, np.arange(len(X)), np.ones(len(X)))]
        if len(self.partition) > 1:
            shares = list(self.partition.shares(places))
        priors = self.kernel.diagonal(X)
        all_cells = self.table.cells(cell for cell, *_ in shares)
        cell_values = max(self.cell_size, 1) * places.shape[1]
        together = max(1, _PLACED_VALUES // cell_values)
        few_rows = _FEW_ROWS if cell_values <= _CACHED_VALUES else _FEW_ROWS_UNCACHED
        for group in spans(len(shares), together):
            cells = list(itertools.islice(all_cells, together))
            positions = [rows for _, rows, _ in shares[group]]
            tiles = self._tiles(X, places, cells, positions, sum(map(len, positions)) < few_rows * len(cells))
            for (cell, rows, share), records, tile in zip(shares[group], cells, tiles, strict=True):
                values = np.empty((len(rows), self.intercepts.shape[1]))
                nearest = np.empty(len(rows))
                for part in spans(len(rows), max(64, _ENTRIES_AT_ONCE // len(records) // 16 * 16)):
                    matrix = tile.piece(part)
                    values[part] = matrix @ records[:, self.coefficient_columns]
                    nearest[part] = matrix.max(axis=1)
                weights = self.cell_weights(share, priors[rows], nearest)
                yield Visit(cell, records, rows, weights, values + self.intercepts[cell])

    def predict(self, X: Array) -> Array:
        """Return the weighted mean of the cells' predictions."""
        totals = np.zeros((len(X), self.intercepts.shape[1]))
        weights = np.zeros(len(X))
        for visit in self.visits(X):
            totals[visit.rows] += visit.weights[:, None] * visit.values
            weights[visit.rows] += visit.weights
        return totals / weights[:, None]

    def slopes(self, X: Array) -> Array:
        """Return the weighted mean of the cells' gradients, by row, output and feature."""
        totals = np.zeros((len(X), self.intercepts.shape[1], X.shape[1]))
        weights = np.zeros(len(X))
        for visit in self.visits(X):
            for part in spans(len(visit.records), _GRADIENT_VALUES // totals[0].size + 1):
                Z = np.ascontiguousarray(visit.records[part, self.layout.X])
                gradient = self.kernel.gradient(X[visit.rows], Z, visit.records[part, self.coefficient_columns])
                totals[visit.rows] += visit.weights[:, None, None] * gradient
            weights[visit.rows] += visit.weights
        return totals / weights[:, None, None]
