"""A model as named arrays and tables, and back. The names are the stored keys.

A *table* is a matrix of rows, such as the centres, which may be too large to hold.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from krr_dask._data.rows import Rows
from krr_dask._data.scaler import Scaler
from krr_dask._formats.facts import Facts
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._model.parts import Importances, LinearCoefficients, Part
from krr_dask._model.trend import Trend
from krr_dask._records import Record, stored
from krr_dask._settings import Settings
from krr_dask._solvers.choice import METHODS
from krr_dask._solvers.method import Method, StoredBasis
from krr_dask._storage.tables import table_keys
from krr_dask._types import Array
from krr_dask.kernels._bound import Space

#: The parts that a model of any solver may have. Each solver declares its others.
_COMMON_PARTS: tuple[type[Part], ...] = (LinearCoefficients, Importances, ConformalScale)


@dataclass(frozen=True)
class _Core(Record):
    """The arrays that belong to the model itself, to its scaler and to its trend."""

    coefficients: Array = stored("coefficients")
    intercept: Array = stored("intercept")
    alpha: Array = stored("alpha")
    signal_variance: Array = stored("signal_variance")
    mean: Array | None = stored("mean", None)
    scale: Array | None = stored("scale", None)
    trend_coefficients: Array | None = stored("trend", None)
    trend_origin: Array | None = stored("trend_origin", None)
    trend_scale: Array | None = stored("trend_scale", None)


def _part_classes(method: Method) -> tuple[type[Part], ...]:
    return (*_COMMON_PARTS, *method.parts)


def known_keys(method: Method) -> frozenset[str]:
    """Return every key that a model of this solver may have."""
    of_parts = (part.stored_keys() for part in _part_classes(method))
    return method.basis_keys.union(_Core.stored_keys(), *of_parts, *map(table_keys, method.tables))


def optional_keys(method: Method) -> frozenset[str]:
    """Return the keys that only deviations and added rows need."""
    return frozenset[str]().union(*(part.stored_keys() for part in _part_classes(method) if part.is_optional))


def unknown_part(solver: str, keys: Iterable[str]) -> str | None:
    """Name the solver or the first array that this release does not know, or return None."""
    if solver not in METHODS:
        return f"the solver {solver!r}"
    unknown = set(keys) - known_keys(METHODS[solver])
    return f"the array {min(unknown)!r}" if unknown else None


def named_arrays(model: Model) -> dict[str, Array]:
    """Return all that the model stores but its tables."""
    core = _Core(model.coefficients, model.intercept, model.alpha, model.signal_variance)
    if model.scaler is not None:
        core = core.replace(mean=model.scaler.mean, scale=model.scaler.scale)
    if model.trend is not None:
        core = core.replace(
            trend_coefficients=model.trend_coefficients, trend_origin=model.trend.origin, trend_scale=model.trend.scale
        )
    arrays = core.to_state() | model.basis.arrays()
    for part in model.parts:
        arrays |= part.to_state()
    return arrays


def parts_among(arrays: dict[str, Array], method: Method) -> tuple[Part, ...]:
    return tuple(part.from_state(arrays) for part in _part_classes(method) if part.is_in(arrays))


def assemble_model(
    settings: Settings,
    facts: Facts,
    space: Space,
    arrays: dict[str, Array],
    tables: dict[str, Rows],
    classes: Array | None,
) -> Model:
    """Return the model with these ``named_arrays`` and tables. Any scaler is among them, and not yet in ``space``."""
    method = METHODS[facts.solver]
    core = _Core.from_state(arrays)
    if core.mean is not None and core.scale is not None:
        space = replace(space, scaler=Scaler(mean=core.mean, scale=core.scale))
    trend = None
    if core.trend_origin is not None and core.trend_scale is not None:
        trend = Trend.of(settings, core.trend_origin, core.trend_scale)
    return Model(
        settings=settings,
        kind=method.model_kind,
        features=space.features,
        scaler=space.scaler,
        basis=method.load_basis(StoredBasis(settings, facts, space, arrays, tables)),
        coefficients=core.coefficients,
        intercept=core.intercept,
        alpha=core.alpha,
        signal_variance=core.signal_variance,
        facts=facts,
        parts=parts_among(arrays, method),
        classes=classes,
        trend=trend,
        trend_coefficients=core.trend_coefficients,
    )
