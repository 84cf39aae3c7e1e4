"""Randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber): ``s K s ~ F F'``, a panel of columns at a time.

Each block of rows keeps its panels where they were made, or in files once memory is used up. A panel
is a pure function of the earlier ones and a small *recipe*, so the recipes are a whole checkpoint.
Later panels only have to resolve what the first ones leave, so they may be float32 after float64, and may
be stored in bfloat16, the upper 16 bits of each float32. F is whatever is stored, so that costs no accuracy.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.location import Location
from krr_dask._linalg.factor import mirror_upper, pivoted_whitener
from krr_dask._operators.rows import RowStore
from krr_dask._runtime.runner import Runner
from krr_dask._solvers.preconditioners import panels
from krr_dask._solvers.preconditioners.panels import Extension, Panels, Recipe, Sums
from krr_dask._types import Array, Precision
from krr_dask.errors import StorageError
from krr_dask.kernels._bound import BoundKernel

PANEL_COLUMNS = 384
#: Pivots below this share of what their diagonal entry was when the precision began are rounding noise.
_NOISE = {np.float32: 1e-5, np.float64: 1e-13}


@dataclass(frozen=True)
class Sharded:
    """A complete factor F, divided by rows into shards that tasks multiply by."""

    runner: Runner
    #: Each shard's panels.
    parts: list[Panels]
    #: For each shard, the rows of each of its blocks.
    rows: list[list[slice]]
    precision: Precision

    def transposed_product(self, vectors: Array) -> Array:
        """Return ``F' vectors``."""
        vectors = vectors.astype(self.precision)
        tasks = zip(self.parts, ([vectors[block] for block in shard] for shard in self.rows), strict=True)
        return sum(self.runner.map(panels.transposed_product, tasks), np.zeros((1, 1)))

    def product(self, vectors: Array) -> Array:
        """Return ``F vectors``."""
        vectors = np.ascontiguousarray(vectors, self.precision)
        return np.vstack(self.runner.map(panels.product, ((part, vectors) for part in self.parts)))


class LowRankFactor:
    """A factor F of ``s K s`` while it grows: ``propose`` chooses the next pivots, and ``extend`` adds their panel."""

    def __init__(self, kernel: BoundKernel, rows: RowStore, scale: Array, precision: Precision) -> None:
        self._kernel = kernel
        self._rows = rows
        self._scale = scale
        self._first_precision = precision
        #: The precision in which the next panel is computed, and whether it is then stored in bfloat16.
        self.precision, self.bfloat16 = precision, False
        self._shards = rows.shards()
        self._slices = rows.slices
        self._panels: list[Panels] = [[] for _ in self._shards]
        self._gram_columns: list[Array] = []
        tasks = ((kernel, rows.handles(shard)) for shard in self._shards)
        self._diagonal = scale**2 * np.concatenate(rows.tasks.map(panels.diagonal, tasks))
        #: The diagonal of what the factor leaves unexplained.
        self.remaining = self._diagonal.copy()
        self._noise = _NOISE[precision] * self._diagonal
        self.rank = self.row_bytes = 0
        #: How each panel was made, while all of them are in this process's memory and someone wants to know.
        self.extensions: list[Extension] | None = None

    @property
    def entry_bytes(self) -> int:
        """The bytes that each entry of the next panel takes."""
        return 2 if self.bfloat16 else np.dtype(self.precision).itemsize

    def use_float32(self) -> None:
        """Compute the later panels in float32."""
        self.precision = np.float32
        self._noise = self._noise + _NOISE[np.float32] * self.remaining

    def use_bfloat16(self) -> None:
        """Store the later panels in bfloat16."""
        self.bfloat16 = True
        self._noise = self._noise + 1e-3 * self.remaining

    def _pivot_rows(self, index: Array) -> Array:
        """Return the rows of F at these sorted positions."""
        if self.rank == 0:
            return np.empty((len(index), 0), self._first_precision)
        offsets = self._rows.offsets
        by_block = np.split(index, np.searchsorted(index, offsets[1:-1]))
        tasks = zip(self._panels, ([by_block[i] - offsets[i] for i in shard] for shard in self._shards), strict=True)
        return np.vstack(self._rows.tasks.map(panels.rows_of, (task for task in tasks if any(map(len, task[1])))))

    def propose(self, width: int, random: np.random.Generator) -> Recipe | None:
        """Return the recipe of the next panel, or None when nothing is left to explain.

        Candidates are drawn in proportion to the remaining diagonal; pivoting among them drops the redundant.
        """
        live = np.flatnonzero(self.remaining > 2 * self._noise)
        wanted = width + width // 4
        if len(live) > wanted:
            waits = random.exponential(size=len(live)) / self.remaining[live]
            live = np.sort(live[np.argpartition(waits, wanted)[:wanted]])
        if len(live) == 0:
            return None
        points = self._rows.take(live)
        known = self._pivot_rows(live)
        scale = self._scale[live]
        unit = 1 / np.sqrt(self._diagonal[live])
        schur = self._kernel.tile(points, points).matrix() * np.outer(scale, scale) - known @ known.T
        schur *= np.outer(unit, unit)
        noise = np.median(self._noise[live] * unit**2)
        kept, whitener = pivoted_whitener(schur, max(noise, 0.01 * np.median(schur.diagonal())), 1, width)
        if len(kept) == 0:
            return None
        # The pivots' own weights are folded into the two small matrices.
        known = known[kept] / scale[kept, None].astype(self._first_precision)
        mixer = (whitener * (unit * scale)[kept]).astype(self.precision)
        return Recipe(live[kept], known, mixer, self.bfloat16)

    def accepts(self, recipe: Recipe) -> bool:
        """Return whether a recipe is in the precision of the next panel."""
        return bool(recipe.mixer.dtype == self.precision and recipe.bfloat16 == self.bfloat16)

    def _scales(self, shard: list[int]) -> list[Array | None]:
        """Return s for each block of the shard, or None for a block where it is all ones."""
        scales = (self._scale[self._slices[i]] for i in shard)
        return [scale.astype(self._first_precision) if np.any(scale != 1) else None for scale in scales]

    def _last_sums(self, folder: Location | None) -> Sums:
        """Return the last panel's ``Sums``. They are half of a panel's work, so they are kept with its files."""
        file = folder / "sums.npz" if folder else None
        if file:
            with suppress(StorageError):
                saved = file.read_arrays()
                return saved["explained"], saved["gram"]
        explained, gram = self._rows.tasks.reduce(panels.last_sums, zip(self._panels), panels.joined)
        if file:
            file.write_arrays({"explained": explained, "gram": gram})
        return explained, gram

    def extend(self, recipe: Recipe, folder: Location | None, resident: bool) -> None:
        """Add a panel, as ``Extension`` describes."""
        rows = self._rows
        runner = self._rows.tasks
        order = np.argsort(recipe.index)
        pivots = rows.take(recipe.index[order])[np.argsort(order)]
        pivot_scale = self._scale[recipe.index, None].astype(np.float32)
        extension = runner.share(Extension(self._kernel, pivots, pivot_scale, recipe, folder, resident))
        if self.extensions is not None:
            self.extensions = (
                [*self.extensions, replace(extension, folder=None)] if resident and not runner.remote else None
            )
        shards = list(zip(self._shards, self._panels, strict=True))
        tasks = ((extension, rows.handles(shard), self._scales(shard), earlier) for shard, earlier in shards)
        made = runner.hold(panels.new_panel, tasks, spread=self.rank == 0)
        self._panels = [[*earlier, panel] for earlier, panel in zip(self._panels, made, strict=True)]
        self.rank += len(order)
        self.row_bytes += len(order) * self.entry_bytes
        explained, gram = self._last_sums(folder)
        self.remaining -= explained
        self.remaining[recipe.index] = 0
        np.maximum(self.remaining, 0, out=self.remaining)
        self._gram_columns.append(gram)

    def take_gram(self) -> Array:
        """Return ``F' F``, and release its pieces. Call it once, when the factor is complete."""
        gram = np.empty((self.rank, self.rank))
        while self._gram_columns:
            columns = self._gram_columns.pop()
            gram[: len(columns), len(columns) - columns.shape[1] : len(columns)] = columns
        mirror_upper(gram)
        return gram

    def take_matrix(self) -> Array:
        """Return F as one array, and release its panels. They must be in this process."""
        matrix = np.empty((len(self.remaining), self.rank), self._first_precision)
        self.extensions = None
        while self._panels:
            shard_panels = self._panels.pop()
            for number, *block_panels in zip(self._shards[len(self._panels)], *shard_panels, strict=True):
                matrix[self._slices[number]] = panels.values_of(block_panels)
        return matrix

    @property
    def sharded(self) -> Sharded:
        rows = [[self._slices[i] for i in shard] for shard in self._shards]
        return Sharded(self._rows.tasks, self._panels, rows, self._first_precision)
