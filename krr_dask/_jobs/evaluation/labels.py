"""What is read beside a row's features in order to score it: its targets, its weight and its group."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._data.rows import dense
from krr_dask._data.shuffle import drawn
from krr_dask._formats.facts import Roles
from krr_dask._jobs.config import document
from krr_dask._storage.manifest import Manifest
from krr_dask._tables.cells import MISSING, CellReader
from krr_dask._tables.coding import Gaps, level_codes
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: The columns that a spool gets.
TARGETS, WEIGHT, GROUP, FEATURES = " targets", " weight", " group", " features"


def roles_of(manifest: Manifest, location: Location) -> Roles:
    """Return the columns that a model was fitted with. An earlier release left them only in the job beside it."""
    if manifest.facts.roles is not None:
        return manifest.facts.roles
    targets = manifest.interface.targets or []
    with suppress(OSError, ValueError, LookupError, TypeError):
        if manifest.interface.job:
            file = location.parent / "job.yaml"
            data = document.parse(file.read().decode(), file)[0]["data"]
            group = None if data["split"] == "random" else data["split"].get("group")
            return Roles(targets=targets, weight=data["weight"], group=group)
    return Roles(targets=targets)


def _as_lists(values: Array, lengths: Array) -> Any:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values.ravel())


def matrix_of(lists: Any, width: int) -> Array:
    """Return the lists in a spool's column that are not empty, as the rows of a matrix."""
    return lists.combine_chunks().flatten().to_numpy().reshape(-1, width)


@dataclass(frozen=True)
class Labels:
    """Reads the columns that score a batch's rows. A row without one of them gets NaN as its weight."""

    roles: Roles
    classes: Array | None
    #: The number of values in a row's targets.
    width: int
    #: The share of the rows whose features are kept, to show any drift.
    sampled: float

    @property
    def names(self) -> list[str]:
        return [*self.roles.targets, *filter(None, (self.roles.weight, self.roles.group))]

    def _class_codes(self, cells: CellReader, batch: Batch) -> Array:
        """Return each row's position among the classes: -1 for another label, and NaN for none."""
        assert self.classes is not None
        (name,) = self.roles.targets
        fits_floats = self.classes.dtype.kind in "iu" and np.abs(self.classes).max() < 2**53
        if self.classes.dtype.kind in "bf" or (fits_floats and cells.kind(batch, name) != "text"):
            values = cells.numbers(batch, {name: "boolean" if self.classes.dtype == bool else "number"})[0][:, 0]
            return np.where(np.isnan(values), np.nan, pd.Index(self.classes.astype(float)).get_indexer(values))
        spelt = Batch({name: pa.array(self.classes.tolist())}, len(self.classes), 0, "")
        levels = CellReader(Dialect(), fallback=cells.conventions).labels(spelt, name, literal=True).to_pylist()
        text = cells.labels(batch, name, literal=any(str(level).lower() in MISSING for level in levels))
        codes = level_codes(text.fill_null(""), levels, cells.conventions)
        return np.where(text.is_null().to_numpy(zero_copy_only=False), np.nan, codes)

    def _targets(self, cells: CellReader, batch: Batch, gaps: Gaps) -> Array:
        if self.classes is not None:
            return self._class_codes(cells, batch)[:, None]
        kinds = {name: "date" if cells.kind(batch, name) == "date" else "number" for name in self.roles.targets}
        matrices = cells.numbers(batch, kinds)
        for name, matrix in zip(kinds, matrices, strict=True):
            gaps.add_numbers(name, matrix)
        y = np.hstack(matrices)
        if y.shape[1] != self.width:
            raise InputError(
                f"The model predicts {self.width} targets, but {list(kinds)} hold {y.shape[1]}. Give --target."
            )
        return y

    def _weights(self, cells: CellReader, batch: Batch, gaps: Gaps) -> Array:
        name = self.roles.weight
        if name is None:
            return np.ones(batch.count)
        (w,) = cells.numbers(batch, {name: "number"})
        gaps.add_numbers(name, w)
        if np.any(w < 0):
            raise InputError(
                f"{batch.where(int(np.argmax(w < 0)))} has a negative weight in column {name!r}. Correct it."
            )
        return w[:, 0]

    def __call__(self, cells: CellReader, batch: Batch, X: Matrix, usable: Array) -> dict[str, Any]:
        gaps = Gaps(batch, ~usable)  # it refuses infinity
        y = self._targets(cells, batch, gaps)
        is_labelled = ~np.isnan(y).any(axis=1)
        columns = {TARGETS: _as_lists(y, np.full(len(y), y.shape[1]))}
        if self.roles.group is not None:
            groups = cells.labels(batch, self.roles.group)
            columns[GROUP] = pd.util.hash_array(groups.fill_null("").to_numpy(zero_copy_only=False))
        columns[WEIGHT] = np.where(is_labelled, self._weights(cells, batch, gaps), np.nan)
        is_drawn = drawn(batch.numbers, self.sampled, zlib.crc32(batch.place.encode())) & usable
        return columns | {FEATURES: _as_lists(dense(X[is_drawn[usable]]), is_drawn * X.shape[1])}
