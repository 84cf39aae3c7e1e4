"""Block randomly pivoted Cholesky: ``s K s ~ F F'``, grown a panel of columns at a time.

Each block of rows keeps its panels where they were made, or in files once memory is used up. A panel
is a pure function of the earlier ones and a small *recipe*, so the recipes are a whole checkpoint.
Later panels only have to resolve what the first ones leave, so they may be float32 after float64, and may
be stored *halved*, as the upper 16 bits of each float32. F is whatever is stored, so that costs no accuracy.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Deferred, loaded
from krr_dask._linalg.factor import mirror_upper, pivoted_whitener
from krr_dask._operators.rows import RowStore, select
from krr_dask._records import Record, stored
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import StorageError
from krr_dask.kernels._bound import BoundKernel

PANEL_COLUMNS = 384
#: Pivots below this share of what their diagonal entry was when the precision began are rounding noise.
_NOISE = {np.float32: 1e-5, np.float64: 1e-13}


@dataclass(frozen=True)
class Recipe(Record):
    """A panel is ``(s k(rows, pivots) - F known') mixer'``."""

    index: Array = stored("index")
    known: Array = stored("known")
    mixer: Array = stored("mixer")
    halved: bool = stored("halved", False)
    #: A digest of the recipes before it.
    chain: str = stored("chain", "")


def _widened(panel: Array) -> Array:
    return np.left_shift(panel, 16, dtype=np.uint32).view(np.float32) if panel.dtype == np.uint16 else panel


@dataclass(frozen=True)
class _Halved(Deferred):
    bits: Array

    def load(self) -> Array:
        return _widened(self.bits)

    def __sizeof__(self) -> int:  # for Dask's account of a worker's memory
        return self.bits.nbytes


@dataclass(frozen=True)
class _Filed(Deferred):
    file: Location

    def load(self) -> Array:
        return _widened(self.file.read_arrays()["panel"])


def _diagonal(kernel: BoundKernel, block: Any, keep: Array | None) -> Array:
    return kernel.diagonal(select(block, keep))


def _new_panel(
    kernel: BoundKernel,
    block: Any,
    keep: Array | None,
    scale: Array,
    panels: list[Any],
    pivots: Matrix,
    recipe: Recipe,
    file: Location | None,
    resident: bool,
) -> Array | Deferred:
    panel = None
    if file is not None and file.exists():
        try:
            panel = file.read_arrays()["panel"]
        except StorageError:
            panel = None
    if panel is None:
        known, mixer = recipe.known, recipe.mixer
        rest = kernel.tile(pivots, select(block, keep), known.dtype.type).matrix()
        if np.any(scale != 1):
            rest *= scale
        at, update = 0, np.empty_like(rest)
        for earlier in map(loaded, panels):
            if earlier.dtype != rest.dtype:
                rest, update = rest.astype(earlier.dtype), np.empty(rest.shape, earlier.dtype)
            own = known[:, at : at + earlier.shape[1]].astype(earlier.dtype, copy=False)
            rest -= np.matmul(own, earlier.T, out=update)
            at += earlier.shape[1]
        for part in spans(len(mixer), 128):  # the mixer is lower triangular
            np.matmul(mixer[part, : part.stop], rest[: part.stop], out=update[part])
        # Column by column in memory, where products with a vector run twice as fast.
        panel = update.astype(mixer.dtype, copy=False).T
        if recipe.halved:
            panel = ((panel.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        if file is not None:
            file.write_arrays({"panel": panel})
    if file is not None and not resident:
        return _Filed(file)
    return _Halved(panel) if panel.dtype == np.uint16 else panel


def _panel_products(panels: list[Any]) -> tuple[Array, Array]:
    last = loaded(panels[-1])
    return np.einsum("ij,ij->i", last, last), np.vstack(
        [*(loaded(panel).T @ last for panel in panels[:-1]), last.T @ last]
    )


def _rows_of(panels: list[Any], rows: Array) -> Array:
    return np.hstack([_widened(p.bits[rows]) if isinstance(p, _Halved) else loaded(p)[rows] for p in panels])


def _transposed_product(panels: list[Any], vectors: Array) -> Array:
    return np.hstack([vectors.T.astype(panel.dtype, copy=False) @ panel for panel in map(loaded, panels)]).T


def _product(panels: list[Any], vectors: Array) -> Array:
    out, at = 0, 0
    for panel in map(loaded, panels):
        out = out + vectors[at : at + panel.shape[1]].T.astype(panel.dtype, copy=False) @ panel.T
        at += panel.shape[1]
    return np.asarray(out).T


class LowRankFactor:
    def __init__(self, kernel: BoundKernel, rows: RowStore, scale: Array, precision: Precision) -> None:
        self._kernel, self._rows, self._scale, self._first = kernel, rows, scale, precision
        #: Of the next panel.
        self.precision, self.halved = precision, False
        self._numbers, self._slices = rows.occupied, rows.slices
        self._panels: dict[int, list[Any]] = {number: [] for number in self._numbers}
        self._gram_columns: list[Array] = []
        tasks = ((self._kernel, rows.shared[i], rows.keep[i]) for i in self._numbers)
        self._diagonal = scale**2 * np.concatenate(rows.tasks.map(_diagonal, tasks))
        #: The diagonal of what the factor leaves unexplained.
        self.remaining = self._diagonal.copy()
        self._noise = _NOISE[precision] * self._diagonal
        self.rank = self.row_bytes = 0

    @property
    def entry_bytes(self) -> int:
        """Of the next panel."""
        return 2 if self.halved else np.dtype(self.precision).itemsize

    def narrow(self) -> None:
        """Go on in float32."""
        self.precision, self._noise = np.float32, self._noise + _NOISE[np.float32] * self.remaining

    def halve(self) -> None:
        self.halved, self._noise = True, self._noise + 1e-3 * self.remaining

    def _pivot_rows(self, index: Array) -> Array:
        if self.rank == 0:
            return np.empty((len(index), 0), self._first)
        offsets = self._rows.offsets
        owners = np.searchsorted(offsets, index, side="right") - 1
        tasks = ((self._panels[i], index[owners == i] - offsets[i]) for i in np.unique(owners).tolist())
        return np.vstack(self._rows.tasks.map(_rows_of, tasks))

    def propose(self, width: int, random: np.random.Generator) -> Recipe | None:
        """The recipe of the next panel, or None when nothing is left to explain.

        Candidates are drawn in proportion to the remaining diagonal; pivoting among them drops the redundant.
        """
        live = np.flatnonzero(self.remaining > 2 * self._noise)
        if len(live) > (wanted := width + width // 4):
            waits = random.exponential(size=len(live)) / self.remaining[live]
            live = np.sort(live[np.argpartition(waits, wanted)[:wanted]])
        if len(live) == 0:
            return None
        points, known, scale = self._rows.take(live), self._pivot_rows(live), self._scale[live]
        unit = 1 / np.sqrt(self._diagonal[live])
        schur = self._kernel.tile(points, points).matrix() * np.outer(scale, scale) - known @ known.T
        schur *= np.outer(unit, unit)
        noise = np.median(self._noise[live] * unit**2)
        kept, whitener = pivoted_whitener(schur, max(noise, 0.01 * np.median(schur.diagonal())), 1, width)
        if len(kept) == 0:
            return None
        # The pivots' own weights are folded into the two small matrices.
        known = known[kept] / scale[kept, None].astype(self._first)
        mixer = (whitener * (unit * scale)[kept]).astype(self.precision)
        return Recipe(live[kept], known, mixer, self.halved)

    def takes(self, recipe: Recipe) -> bool:
        """Whether a recipe is in the precision of the next panel."""
        return bool(recipe.mixer.dtype == self.precision and recipe.halved == self.halved)

    def extend(self, recipe: Recipe, folder: Location | None, resident: bool) -> None:
        """Add a panel. With a folder it is also written there, and read from there if it already exists."""
        rows, runner, order = self._rows, self._rows.tasks, np.argsort(recipe.index)
        pivots = rows.take(recipe.index[order])[np.argsort(order)]
        shared = runner.share(pivots), runner.share(recipe)
        tasks = (
            (self._kernel, rows.shared[i], rows.keep[i], self._scale[self._slices[i]].astype(self._first))
            + (self._panels[i], *shared, folder and folder / f"block-{i}.npz", resident)
            for i in self._numbers
        )
        for number, panel in zip(self._numbers, runner.hold(_new_panel, tasks), strict=True):
            self._panels[number] = [*self._panels[number], panel]
        self.rank, self.row_bytes = self.rank + len(order), self.row_bytes + len(order) * self.entry_bytes
        gram = np.zeros((self.rank, len(order)))
        results = runner.stream(_panel_products, ((self._panels[i],) for i in self._numbers))
        for number, (explained, products) in zip(self._numbers, results, strict=True):
            self.remaining[self._slices[number]] -= explained
            gram += products
        self.remaining[recipe.index] = 0
        np.maximum(self.remaining, 0, out=self.remaining)
        self._gram_columns.append(gram)

    def take_gram(self) -> Array:
        """``F' F``. Call it once, when the factor is complete."""
        gram = np.empty((self.rank, self.rank))
        while self._gram_columns:
            columns = self._gram_columns.pop()
            gram[: len(columns), len(columns) - columns.shape[1] : len(columns)] = columns
        mirror_upper(gram)
        return gram

    def transposed_product(self, vectors: Array) -> Array:
        vectors = vectors.astype(self._first)
        tasks = ((self._panels[i], vectors[self._slices[i]]) for i in self._numbers)
        return sum(self._rows.tasks.stream(_transposed_product, tasks, 1024), np.zeros((self.rank, vectors.shape[1])))

    def product(self, vectors: Array) -> Array:
        vectors = np.ascontiguousarray(vectors, self._first)
        return np.vstack(self._rows.tasks.map(_product, ((self._panels[i], vectors) for i in self._numbers)))
