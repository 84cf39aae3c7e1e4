"""The known variances of new observations, which widen their deviations and intervals as the test rows' did."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._model.model import Model
from krr_dask._tables.cells import CellReader, note
from krr_dask._tables.file import Batch
from krr_dask._tables.table import Table
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: The column that a spool gets.
KNOWN = " known"


@dataclass(frozen=True)
class KnownVariances:
    """Reads a column of variances. A missing one counts as zero, as it must for a place without an observation."""

    name: str

    @classmethod
    def of(cls, model: Model, table: Table, matters: bool) -> "KnownVariances | None":
        """Find the column that the model's job had. If it ``matters``, its absence draws a warning."""
        name = model.facts.roles.noise_variance if model.facts.roles else None
        if name is None or not matters:
            return None
        if table.header.has(name):
            return cls(table.header.names[table.header.position(name)])
        note(f"There is no column {name!r}, so the error bars are those of observations without such known noise.")
        return None

    def __call__(self, cells: CellReader, batch: Batch, X: Matrix, usable: Array) -> dict[str, Any]:
        variances = cells.numbers(batch, {self.name: "number"})[0][:, 0]
        is_wrong = (variances < 0) | np.isinf(variances)
        if is_wrong.any():
            raise InputError(
                f"{batch.where(int(is_wrong.argmax()))} has a negative or infinite variance in column {self.name!r}. "
                "Correct it."
            )
        return {KNOWN: np.nan_to_num(variances)}


def known_in(table: Any) -> Array | None:
    """Return the variances in a spool's table, if it has any."""
    return table[KNOWN].to_numpy() if KNOWN in table.column_names else None
