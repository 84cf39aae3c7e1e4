"""A kriging model's sill, nugget, ranges and trend, in the user's units."""

import math

import numpy as np

from krr_dask._formats.field import Field, FieldTerm
from krr_dask._model.model import Model
from krr_dask._space.frame import Axis
from krr_dask._space.geometry import Distance
from krr_dask._tiles import loops
from krr_dask._tiles.fused import aligned
from krr_dask._tiles.profiles import CLOSED_FORMS, MaternTable, map_in_place
from krr_dask._types import Array

_MOST_FEATURES = 4
_CORRELATION_AT_RANGE = 0.05


def _name_and_unit(term: Distance) -> tuple[str, float]:
    """Return the term's kernel in words, and what its loop multiplies a distance in length scales by."""
    if term.profile == loops.EXPONENTIAL:
        is_laplacian = term.metric == loops.MANHATTAN
        return ("laplacian", math.log2(math.e)) if is_laplacian else ("rbf", math.sqrt(math.log2(math.e) / 2))
    table = term.profile
    if not isinstance(table, MaternTable):
        table = MaternTable(next(nu for nu, profile in CLOSED_FORMS.items() if profile == table))
    return f"matern, nu {table.nu:.3g}", table.unit


def _reach(term: Distance) -> float:
    """Return the distance, in the loop's units, at which the correlation is ``_CORRELATION_AT_RANGE``."""
    distances = np.geomspace(30, 1e-3, 2048)
    values = aligned(len(distances), np.float64)
    values[:] = distances if term.metric == loops.MANHATTAN else distances**2
    map_in_place(term.profile, values)
    return float(np.interp(_CORRELATION_AT_RANGE, values, distances))


def _principal_lengths(term: Distance) -> tuple[list[int], bool, Array, Array | None]:
    """Return the term's features, whether it is on the globe, the lengths of one of its units, and any axes."""
    axes = [column for column in term.columns if isinstance(column, Axis)]
    if not axes:
        return (
            [column for column in term.columns if isinstance(column, int)],
            term.spherical,
            1 / np.array(term.scales),
            None,
        )
    frame = axes[0].frame
    matrix = np.array(frame.matrix)[:, [axis.number for axis in axes]] * term.scales
    directions, inverses, _ = np.linalg.svd(matrix, full_matrices=False)
    return list(frame.columns), frame.center is not None, 1 / np.maximum(inverses[::-1], 1e-300), directions.T[::-1]


def _term(term: Distance, share: float) -> FieldTerm:
    name, unit = _name_and_unit(term)
    features, on_globe, lengths, axes = _principal_lengths(term)
    return FieldTerm(
        kernel=name,
        share=share,
        features=features,
        on_globe=on_globe,
        length_scales=(unit * lengths).tolist(),
        ranges=(_reach(term) * lengths).tolist(),
        axes=None if axes is None else axes.tolist(),
    )


def field_of(model: Model) -> Field | None:
    """Describe a ridge model whose kernel is one of distance on a few features. Any other has no such description."""
    kernel = model.kernel
    geometry = kernel.traits.geometry
    if geometry is None or not model.settings.is_gaussian_process:
        return None
    if max(len(term.columns) for term in geometry.terms) > _MOST_FEATURES:
        return None
    factors: list[list[int | str]] = [[]] if model.settings.fit_intercept else []
    trend = model.intercept[: len(factors)]
    if model.trend is not None and model.trend_coefficients is not None:
        constant, coefficients = model.trend.in_users_units(model.trend_coefficients)
        factors += model.trend.factors()
        trend = np.append(trend + constant[0], coefficients[:, 0])
    pairs = zip(geometry.terms, kernel.leaves(), strict=True)
    return Field(
        partial_sill=(geometry.variance * model.signal_variance).tolist(),
        nugget=(model.alpha * model.signal_variance).tolist(),
        terms=[_term(term, leaf.weight / geometry.variance) for term, leaf in pairs],
        trend_terms=factors,
        trend=trend.tolist(),
    )
