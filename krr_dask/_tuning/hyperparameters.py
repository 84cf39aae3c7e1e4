"""The scales and weights inside a composed kernel, as one vector that a likelihood can be minimised over."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._space.geometry import EARTH_KM, in_radians, unwrapped
from krr_dask._training.problem import Problem
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError, TuningWarning
from krr_dask.kernels._base import Builtin, Kernel, Product, Scaled, Sum, summands
from krr_dask.kernels._bound import Space
from krr_dask.kernels._distance import DistanceKernel, Laplacian
from krr_dask.kernels._periodic import Periodic

MOST_HYPERPARAMETERS = 300


def spreads(problem: Problem, X: Matrix) -> Array:
    """Return each feature's spread in the units of its length scale. A stray value moves it little."""
    chart, on_globe = np.array(dense(X[:: max(1, X.shape[0] // 20_000)])), problem.settings.coordinates
    if on_globe:
        chart[:, :2] = in_radians(chart)
        chart[:, 0] = unwrapped(chart[:, 0])
    found = np.ptp(np.quantile(chart, [0.02, 0.98], axis=0), axis=0) / 3.5
    found = np.where(found > 0, found, chart.std(axis=0))
    if on_globe:
        found[:2] = EARTH_KM * min(1.0, float(np.linalg.norm(found[:2])))
    return found if problem.space.scaler is None else found / problem.space.scaler.scale


def _with(kernel: Kernel, /, **changes: Any) -> Kernel:
    return copy.copy(kernel).set_params(**changes)


def _rebuilt(
    kernel: Kernel,
    seen: Sequence[int],
    scale: Callable[[Kernel, Sequence[int]], Any],
    weight: Callable[[Kernel, Sequence[int]], float],
) -> Kernel:
    """Return the kernel with each length scale, and each weight in a sum, replaced by what the two functions give.

    They are called in the same order every time, with a term and the features that it has ``seen``.
    """
    if not isinstance(kernel, Builtin) or kernel._is_overridden():
        return kernel
    if kernel._selection is not None:
        seen = [seen[int(column)] for column in kernel._selection]
    inner = functools.partial(_rebuilt, seen=seen, scale=scale, weight=weight)
    if isinstance(kernel, Sum):
        terms = summands(kernel.left) + summands(kernel.right)
        bare = [inner(term.kernel if type(term) is Scaled and term.columns is None else term) for term in terms]
        weighted: list[Kernel] = [Scaled(term, weight(term, seen)) for term in bare]
        return _with(functools.reduce(Sum, weighted), columns=kernel.columns)
    if isinstance(kernel, Product):
        return _with(kernel, left=inner(kernel.left), right=inner(kernel.right))
    if isinstance(kernel, Scaled):
        return _with(kernel, kernel=inner(kernel.kernel))
    return _with(kernel, length_scale=scale(kernel, seen)) if isinstance(kernel, DistanceKernel | Periodic) else kernel


@dataclass(frozen=True)
class Hyperparameters:
    """The scales and weights of a problem's composed kernel, in the order in which its terms are visited."""

    problem: Problem

    def _scale_indices(self, seen: Sequence[int]) -> Array:
        """Return which of one term's length scales each of its features follows."""
        if self.problem.settings.length_scale != "per_feature":
            return np.zeros(1, int)
        tied = self.problem.settings.coordinates and {0, 1} <= set(seen)
        return np.unique([max(feature, 1) if tied else feature for feature in seen], return_inverse=True)[1]

    def _walk(self, scale: Callable[..., Any], weight: Callable[..., float]) -> Kernel:
        return _rebuilt(self.problem.settings.kernel, range(self.problem.space.features), scale, weight)

    def start(self, X: Matrix) -> tuple[Array, Array]:
        """Return values at which typical rows are one scale apart and all terms vary alike, and which are scales."""
        found: list[tuple[float, bool]] = []
        feature_spreads = spreads(self.problem, X)
        few = X[:: max(1, X.shape[0] // 200)]
        globe = (0, 1) if self.problem.settings.coordinates else ()
        space = Space(X.shape[1], self.problem.space.scaler, self.problem.space.sparse_width, globe)

        def scale(kernel: Kernel, seen: Sequence[int]) -> Any:
            indices, order = self._scale_indices(seen), 1 if isinstance(kernel, Laplacian) else 2
            sizes = feature_spreads[list(seen)]
            values = np.array([np.linalg.norm(sizes, order)]) if len(indices) == 1 else sizes * len(seen) ** (1 / order)
            values = np.where((values > 0) & (not isinstance(kernel, Periodic)), values, 1.0)
            found.extend((value, True) for value in values[np.unique(indices, return_index=True)[1]])
            return values if len(values) > 1 else values[0]

        def weight(term: Kernel, seen: Sequence[int]) -> float:
            matrix = Scaled(term, columns=list(seen))._bound(space).tile(few, few).matrix()
            variation = matrix.diagonal().mean() - matrix.mean()
            found.append((1 / variation if variation > 1e-12 * abs(matrix.mean()) else 1.0, False))
            return found[-1][0]

        self._walk(scale, weight)
        if not 0 < len(found) <= MOST_HYPERPARAMETERS:
            fix = "Use length_scale='auto'" if found else "Leave length_scale out"
            raise InputError(
                f"The kernel has {len(found):,} scales and weights to learn, not 1 to {MOST_HYPERPARAMETERS}. {fix}."
            )
        return np.array([value for value, _ in found]), np.array([is_scale for _, is_scale in found])

    def changes(self, values: Array) -> dict[str, Any]:
        """Return the changes to the settings that give the kernel these values."""
        left = iter(values.tolist())

        def scale(_: Kernel, seen: Sequence[int]) -> Any:
            indices = self._scale_indices(seen)
            scales = np.array([next(left) for _ in range(indices.max() + 1)])[indices]
            return scales if len(scales) > 1 else scales[0]

        return {"kernel": self._walk(scale, lambda *_: next(left)), "length_scale": None}


def warn_of_unit_scales(problem: Problem) -> None:
    """Warn of a term that keeps its default scale. A named kernel's is learned unasked, so a user may expect that."""
    unscaled = []

    def scale(kernel: Any, _: Sequence[int]) -> Any:
        if isinstance(kernel, DistanceKernel) and kernel.length_scale == 1:
            unscaled.append(kernel)
        return kernel.length_scale

    _rebuilt(problem.settings.kernel, range(problem.space.features), scale, lambda *_: 1.0)
    if unscaled:
        message = f"{unscaled[0]!r} keeps its scale of 1. To learn every scale and weight, tune length_scale='auto'."
        warnings.warn(message, TuningWarning, stacklevel=2)
