"""What every way to compute the likelihood is given, and what it answers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._linalg.span import Span
from krr_dask._types import Array, Matrix
from krr_dask.kernels._base import Kernel
from krr_dask.kernels._bound import BoundKernel, Space

#: What a trend leaves of a target is rounding error if it is under this share of the target.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Observations:
    """Rows with weight, ready for a likelihood."""

    X: Matrix
    #: Less their least-squares trend, which changes nothing but saves digits.
    y: Array
    #: An orthonormal basis of the unpenalised terms.
    terms: Array
    weights: Array
    #: The known variances; None if there are none.
    known: Array | None

    @classmethod
    def of(cls, block: Block, terms: Array, keeps_constants: bool) -> "Observations":
        """Prepare some rows. A target that the terms explain wholly says nothing of the kernel, and may be left out."""
        span = Span.of(terms)
        y = span.without(span.without(block.y))
        varies = np.linalg.norm(y, axis=0) > _ROUNDING * np.linalg.norm(block.y, axis=0)
        return cls(block.X, y[:, varies | keeps_constants], span.basis, block.w, block.noise)

    def __len__(self) -> int:
        return len(self.weights)

    def with_few_targets(self, most: int) -> "Observations":
        return replace(self, y=self.y[:, :: max(1, math.ceil(self.y.shape[1] / most))])


@dataclass(frozen=True)
class Covariance:
    """The targets' covariance over their signal variance: ``K + alpha / w + known / signal``."""

    kernel: Kernel
    space: Space
    alpha: float
    #: None if each target takes the one that suits it best.
    signal: float | None

    @cached_property
    def bound(self) -> BoundKernel:
        return self.kernel._bound(self.space)

    def noise(self, rows: Observations, index: Array | slice = slice(None)) -> Array:
        """Return what is added to the kernel's diagonal at some of the rows."""
        noise = np.minimum(self.alpha / rows.weights[index], 1e50)
        if rows.known is None:
            return noise
        assert self.signal is not None
        return noise + rows.known[index] / self.signal


@dataclass(frozen=True)
class Sums:
    """All that the likelihood needs of the covariance C and the terms H."""

    #: ``log |C| + log |H' C^-1 H|``.
    log_determinant: float
    #: For each target, the least ``r' C^-1 r`` over the residuals r that the terms can leave.
    squares: Array
    #: The rows less the terms.
    freedom: int

    def signals(self, given: float | None) -> Array:
        """Return each target's signal variance: the given one, or else the likeliest."""
        if given is not None:
            return np.full(len(self.squares), given)
        return np.maximum(self.squares, 1e-300) / self.freedom

    def cost(self, given: float | None) -> float:
        """Return the negative log likelihood, summed over the targets."""
        signals = self.signals(given)
        return float(
            np.sum(self.freedom * np.log(2 * np.pi * signals) + self.log_determinant + self.squares / signals) / 2
        )


@dataclass(frozen=True)
class Slopes:
    """The cost's gradient, and an estimate of the Fisher information."""

    gradient: Array
    information: Array

    def __add__(self, other: "Slopes") -> "Slopes":
        return Slopes(self.gradient + other.gradient, self.information + other.information)


class Likelihood(ABC):
    """A way to compute the likelihood of some rows."""

    #: The steps along each coordinate whose differences give its slope, as shares of how far a search may move it.
    STEPS: ClassVar[tuple[float, ...]]
    rows: Observations
    #: How it is computed, in words that follow "The likelihood is".
    description: str

    @abstractmethod
    def sums(self, covariance: Covariance) -> Sums: ...

    @abstractmethod
    def slopes(self, covariance: Covariance, moved: list[Covariance]) -> Slopes:
        """Return the slopes along the small steps to the ``moved`` covariances, at constant signal variances.

        They are in units of those steps. One more follows, along the logarithm of the signal variances alone.
        """
