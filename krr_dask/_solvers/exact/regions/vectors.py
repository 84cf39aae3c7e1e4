"""A region's part of CG's vectors, and the arithmetic that tasks do on it. Each has a column for each target."""

from dataclasses import dataclass

import numpy as np

from krr_dask._linalg.cg import column_dots
from krr_dask._records import Record, stored
from krr_dask._solvers.exact.regions.layout import MapRegion
from krr_dask._solvers.exact.regions.products import Product
from krr_dask._types import Array


@dataclass(frozen=True)
class Vectors(Record):
    values: Array = stored("values")


@dataclass(frozen=True)
class Iterate(Record):
    """The vectors of ``cg.CGState``, at a region's rows."""

    solution: Array = stored("solution")
    residual: Array = stored("residual")
    direction: Array = stored("direction")
    conjugate: Array = stored("conjugate")
    best: Array = stored("best")

    @classmethod
    def at_zero(cls, residual: Array) -> "Iterate":
        zeros = np.zeros(residual.shape)
        return cls(solution=zeros, residual=residual, direction=zeros, conjugate=zeros, best=zeros)


def right_projection(region: MapRegion) -> Array:
    return region.basis.T @ region.right


def started(region: MapRegion, projection: Array) -> tuple[Iterate, Array]:
    """Return the first iterate, and its residuals' squared norms."""
    residual = region.right - region.basis @ projection
    return Iterate.at_zero(residual), column_dots(residual, residual)


def terms_as_residuals(region: MapRegion, copies: int) -> tuple[Iterate, None]:
    return Iterate.at_zero(np.tile(region.basis, copies)), None


def direction(
    region: MapRegion, iterate: Iterate, steered: Vectors, normals: Vectors, *, along_normals: Array, along_last: Array
) -> Array:
    """Return the preconditioned residuals, brought inside the constraint and made conjugate to the last direction."""
    return steered.values - normals.values @ along_normals - iterate.direction * along_last


def step_measures(region: MapRegion, iterate: Iterate, product: Product, *, shifts: Array) -> Array:
    """Return for a direction p with the image q the rows p'q, p'r, p'p and q'q, and then q along the basis."""
    image = product.image(region, shifts)
    with_direction = [column_dots(product.vectors, other) for other in (image, iterate.residual, product.vectors)]
    return np.vstack([*with_direction, column_dots(image, image), region.basis.T @ image])


def stepped(
    region: MapRegion,
    iterate: Iterate,
    product: Product,
    normals: Vectors,
    *,
    shifts: Array,
    projection: Array,
    lengths: Array,
    curvatures: Array,
) -> tuple[Iterate, Array]:
    """Take the step. Report the residuals' squared norms, and then the normals' products with the conjugates."""
    image = product.image(region, shifts) - region.basis @ projection
    residual = iterate.residual - lengths * image
    conjugate = image / curvatures
    moved = iterate.replace(
        solution=iterate.solution + lengths * product.vectors,
        residual=residual,
        direction=product.vectors,
        conjugate=conjugate,
    )
    return moved, np.vstack([column_dots(residual, residual), normals.values.T @ conjugate])


def solution(region: MapRegion, iterate: Iterate) -> Array:
    return iterate.solution


def residual_measures(region: MapRegion, iterate: Iterate, product: Product, *, shifts: Array) -> Array:
    """Return for a solution u the rows right'u and u'u, and then its remainder along the basis."""
    remainder = region.right - product.image(region, shifts)
    with_solution = [column_dots(product.vectors, other) for other in (region.right, product.vectors)]
    return np.vstack([*with_solution, region.basis.T @ remainder])


def with_true_residual(
    region: MapRegion, iterate: Iterate, product: Product, *, shifts: Array, projection: Array
) -> tuple[Iterate, Array]:
    """Replace the residuals. Report their squared norms, and those of their differences from the running ones."""
    residual = region.right - product.image(region, shifts) - region.basis @ projection
    drift = residual - iterate.residual
    return iterate.replace(residual=residual), np.array([column_dots(residual, residual), column_dots(drift, drift)])


def settled(iterate: Iterate, *, is_restarted: Array, is_improved: Array) -> tuple[Iterate, None]:
    conjugate = np.where(is_restarted, 0.0, iterate.conjugate)
    return iterate.replace(conjugate=conjugate, best=np.where(is_improved, iterate.solution, iterate.best)), None


def coefficients(region: MapRegion, iterate: Iterate) -> tuple[Array, Array]:
    """Return the rows' positions, and their coefficients in the model."""
    return region.index, region.scale[:, None] * iterate.best
