"""Opening a stored model and a file for it to predict, within a memory limit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._jobs.lease import Lease
from krr_dask._jobs.predict.deviations import with_scaled_intervals
from krr_dask._jobs.predict.matching import named_coding
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.predict import Predictor
from krr_dask._runtime.budget import Budget
from krr_dask._storage.manifest import Interface, Manifest, read_manifest
from krr_dask._storage.model_reading import coefficient_bytes, open_model
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.positions import Positions
from krr_dask._tables.table import Table
from krr_dask._tables.window import Window
from krr_dask.errors import BudgetError, InputError

#: Batches in flight, the spool and the writer.
WORKING_BYTES = 120e6
#: Coefficients up to this size are part of that.
_SMALL_MODEL_BYTES = 16e6


def spare_bytes(budget: Budget, model: Location) -> float:
    """Return the memory that the limit leaves beside the work itself and the model's coefficients."""
    needed = WORKING_BYTES + max(coefficient_bytes(model) - _SMALL_MODEL_BYTES, 0) * (2 if budget.workers else 1)
    if budget.driver < needed:
        raise BudgetError(
            f"Predicting needs {size_text(needed + budget.reserved)} of memory, but the limit is "
            f"{size_text(budget.limit)}. Raise it."
        )
    return budget.driver - needed


def open_predictor(
    budget: Budget, spare: float, location: Location, trust: bool, with_std: bool, noise: bool, with_draws: bool = False
) -> tuple[Predictor, Manifest]:
    """Load a model within the memory to spare, and return a predictor with the deviations that are needed."""
    hold = min(spare / 4, budget.worker / 2) if budget.workers else spare / 2
    is_scaled = read_manifest(location).interface.scaled_interval is not None
    model, manifest = open_model(location, trust, hold, with_std or is_scaled or with_draws)
    interface = manifest.interface
    left = replace(budget, reserved=budget.limit - spare)
    kriging = noise or model.trend is not None
    predictor = Predictor.of(model, with_std, left, kriging)
    if interface.scaled_interval is not None:
        return with_scaled_intervals(predictor, interface.scaled_interval.deviations, left, kriging), manifest
    return replace(predictor, spread=model.part(ConformalScale) if interface.interval else None), manifest


def open_table(
    source: Location,
    output: Location | None,
    interface: Interface,
    keep: list[str],
    dialect: Dialect,
    memory: float,
    window: Window | None = None,
) -> Table:
    """Open the input as the model's training data was read, and refuse an output that would replace it."""
    coding = named_coding(interface)
    wanted = [column.name for column in coding.columns] if coding else keep
    grids = coding is not None and not any(column.kind == "vector" for column in coding.columns)
    if dialect.header is None and not Positions.from_conventions(coding.conventions if coding else {}).columns:
        dialect = replace(dialect, header=True)
    table = Table(
        source, wanted, replace(dialect, na_values=coding.na_values if coding else ()), memory, grids, window=window
    )
    if output is not None and any(output.holds(file.location) for file in table.files):
        raise InputError(f"The output {output} is the input. Choose another name.")
    return table


@contextmanager
def work_beside(output: Location, key: str) -> Iterator[tuple[Lease, Location]]:
    """Lease a hidden folder beside the output, which stays only while there is something in it to resume."""
    work = output.parent / f".{output.name}.work"
    with Lease(work) as lease:
        try:
            yield lease, work / key
        except InputError:  # mended input has another key, so nothing here could be used again
            (work / key).remove()
            raise
        for name in work.names():
            if re.fullmatch(r"[0-9a-f]{20}", name) or (name == "draft" and not work.is_link()):
                (work / name).remove()
    work.remove_if_empty()
