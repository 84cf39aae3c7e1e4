"""An earlier model's learned kernels, as the start of learning on today's features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from krr_dask._model.model import Model
from krr_dask._model.parts import Importances
from krr_dask._runtime.context import digest
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._specs import describe
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel, summands
from krr_dask.kernels._warped import Warped

if TYPE_CHECKING:
    from krr_dask._tables.coding import Coding

#: With more than this share of new features, too much is left to learn.
_MOST_NEW_SHARE = 0.3


@dataclass(frozen=True)
class EarlierTerm:
    """A term of an earlier kernel, with a line of knots and values for each of today's features that it had."""

    profile: Kernel
    variance: float
    knots: list[Array | None]
    values: list[Array | None]
    #: It mixes today's features; a new one stays apart.
    matrix: Array | None

    def rises(self, feature: int, knots: Array) -> Array | None:
        """Return its warp's rise between today's knots, or None if it had none. It goes on at its mean slope."""
        known, values = self.knots[feature], self.values[feature]
        if known is None or values is None or len(known) < 2:
            return None
        mean_slope = (values[-1] - values[0]) / (known[-1] - known[0])
        beyond = knots - np.clip(knots, known[0], known[-1])
        return np.diff(np.interp(knots, known, values) + mean_slope * beyond)


@dataclass(frozen=True)
class EarlierKernel:
    terms: list[EarlierTerm]
    #: The noise's variance over the kernel's.
    noise: float

    def term(self, profile: Kernel) -> EarlierTerm | None:
        return next((term for term in self.terms if term.profile == profile), None)


def _term(scaled: Any, sources: Sequence[int | None]) -> EarlierTerm:
    warped: Warped = scaled.kernel
    knots, values = (
        [None if source is None else np.array(lines[source]) for source in sources]
        for lines in (warped.knots, warped.values)
    )
    matrix = None
    if warped.matrix is not None:
        today = [feature for feature, source in enumerate(sources) if source is not None]
        then = [source for source in sources if source is not None]
        matrix = np.eye(len(sources))
        matrix[np.ix_(today, today)] = np.array(warped.matrix)[np.ix_(then, then)]
    return EarlierTerm(warped.kernel, scaled.factor, knots, values, matrix)


def _warped_terms(kernel: Kernel) -> list[Any]:
    """Return a learned kernel's terms, but for any nugget, which follows from today's repeats."""
    return [term for term in summands(kernel) if isinstance(getattr(term, "kernel", None), Warped)]


def _names(coding: "Coding | None", features: int) -> list[str]:
    """Return the features' names. Rows that have no coding get those of a bare matrix."""
    return [f"X[{feature}]" for feature in range(features)] if coding is None else coding.feature_names()


@dataclass(frozen=True)
class WarmStart:
    """What an earlier model learned, without its rows."""

    #: The kernel of each stage of cells, or the only one; and each one's noise, if the model says.
    kernels: list[Kernel]
    noises: list[float] | None
    alpha: float
    has_global_part: bool = False
    has_additive_part: bool = False
    #: For each of today's features, the position of the same one among its features.
    sources: Sequence[int | None] = ()

    @staticmethod
    def is_in(model: Model) -> bool:
        """Tell whether a model's kernel was learned."""
        return model.part(Importances) is not None

    @classmethod
    def of(cls, model: Model, coding: "Coding | None", todays_coding: "Coding | None", features: int) -> "WarmStart":
        """Take a model with its coding, for so many features of today's coding. They are matched by name."""
        positions = {name: position for position, name in enumerate(_names(coding, model.features))}
        sources = [positions.get(name) for name in _names(todays_coding, features)]
        alpha = math.exp(np.log(model.alpha).mean())
        basis = model.basis
        if not isinstance(basis, StagedBasis):
            return cls([model.settings.kernel], None, alpha, sources=sources)
        stages = [stage for stage in basis.stages if not stage.is_global]
        return cls(
            [stage.definition or model.settings.kernel for stage in stages],
            [stage.noise for stage in stages],
            alpha,
            has_global_part=len(stages) < len(basis.stages),
            has_additive_part=basis.additive is not None,
            sources=sources,
        )

    @property
    def identity(self) -> str:
        return digest(describe(self.kernels), self.noises, self.alpha, list(self.sources))

    @property
    def is_staged(self) -> bool:
        return self.noises is not None

    def kernel(self, stage: int, row_weight: float) -> EarlierKernel:
        """Return a stage's kernel. ``row_weight`` is the mean weight of a row in today's ridge problems."""
        noise = self.alpha / row_weight if self.noises is None else self.noises[stage]
        return EarlierKernel([_term(term, self.sources) for term in _warped_terms(self.kernels[stage])], noise)

    def obstacle(self, X: Array, profiles: Sequence[Kernel]) -> str | None:
        """Say why a kernel with these terms cannot start from it on rows like X, or return None if it can."""
        is_new = np.array([source is None for source in self.sources])
        if is_new.mean() > _MOST_NEW_SHARE or np.any((X[:, is_new] != 0) & (X[:, is_new] != 1)):
            return "the table has a new numeric column, or many new levels"
        if any(term.kernel.kernel not in profiles for term in _warped_terms(self.kernels[0])):
            return "its terms are those of another effort, or of a table of another size"
        return None
