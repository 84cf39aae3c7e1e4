"""A rising function from least-squares scores to the f of another loss, fitted on held-out rows.

It is Platt scaling with a piecewise linear function in place of the line. That can be a logarithm where the scores
estimate probabilities or counts, and a straight line where the classes are well apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from krr_dask._data.rows import Block
from krr_dask._records import Record, stored
from krr_dask._settings import Settings
from krr_dask._types import Array

_KNOTS = 12
#: The priors' deviations: of the change in the slope's logarithm from piece to piece, of that logarithm around one unit
#: of f for each deviation of the scores, and of an output's offset from its start.
_BEND, _SLOPE, _OFFSET = 0.5, 4.0, 1.0

#: Takes f to the weighted loss and its gradient.
Objective = Callable[[Array], tuple[float, Array]]


def _located(scores: Array, knots: Array) -> tuple[Array, Array]:
    """Return each score's piece, and how far along it lies. The outer pieces go on for ever."""
    pieces = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    return pieces, (scores - knots[pieces]) / np.diff(knots)[pieces]


def constant_model(settings: Settings, means: Array) -> Array:
    """Return the best constant f, given each class's share or each count's mean."""
    means = np.clip(means, 1e-9, 1 - 1e-9 if settings.classifies else np.inf)
    return np.log(means / (1 - means) if settings.classifies and not settings.is_joint(len(means)) else means)


@dataclass(frozen=True)
class Link(Record):
    #: By output and knot.
    knots: Array = stored("link_knots")
    values: Array = stored("link_values")

    @cached_property
    def _bends(self) -> Array:
        """The first piece's slope, and then the change of slope at each inner knot, by knot and output."""
        return np.diff(np.diff(self.values) / np.diff(self.knots), prepend=0).T

    def __call__(self, scores: Array) -> Array:
        """Return f. The outer pieces go on for ever. It is traceable."""
        f = self.values[:, 0] + self._bends[0] * (scores - self.knots[:, 0])
        for bend, knot in zip(self._bends[1:], self.knots.T[1:], strict=False):
            f += bend * np.maximum(scores - knot, 0.0)
        return f

    @classmethod
    def fitted(cls, scores: Array, held_out: Block, settings: Settings, means: Array) -> "Link":
        """Minimise the settings' loss on held-out rows. ``means`` are each class's share, or each count's mean."""
        w = held_out.w[:, None] / held_out.w.mean()
        if settings.is_joint(scores.shape[1]):
            is_true = held_out.y > 0

            def softmax_loss(f: Array) -> tuple[float, Array]:
                logs = log_softmax(f, axis=1)
                return -float(np.sum(w * is_true * logs)), w * (np.exp(logs) - is_true)

            return cls(*_fitted_function(scores, is_true, softmax_loss, np.zeros(len(means))))
        loss = settings.make_loss()
        constants = constant_model(settings, means)
        functions = []
        for output in range(scores.shape[1]):
            y = held_out.y[:, [output]]

            def single_loss(f: Array, y: Array = y) -> tuple[float, Array]:
                return float(np.sum(w * loss.value(f, y))), w * loss.gradient(f, y)

            functions.append(_fitted_function(scores[:, [output]], y > 0, single_loss, constants[[output]]))
        return cls(*map(np.vstack, zip(*functions, strict=True)))


def _knots(scores: Array, is_positive: Array) -> Array:
    """Return rising knots that follow both all the scores and those of the positive targets, which may be rare."""
    levels = np.linspace(0.02, 0.98, _KNOTS // 2)
    positive = scores[is_positive] if is_positive.any() else scores
    knots = np.sort(np.concatenate([np.quantile(scores, levels), np.quantile(positive, levels)]))
    least_gap = 0.01 * (np.ptp(knots) or 1.0)
    return knots[0] + np.append(0, np.maximum(np.diff(knots), least_gap).cumsum())


def _fitted_function(scores: Array, is_positive: Array, objective: Objective, constants: Array) -> tuple[Array, Array]:
    """Return the knots and values, by output, of one function that the outputs share but for an offset."""
    from scipy.optimize import minimize

    knots = _knots(scores, is_positive)
    pieces, along = _located(scores, knots)
    widths = np.diff(knots) / np.ptp(knots) * 4
    count = len(widths)
    # The share of the scores that each piece lifts. Taking that off leaves the mean of f to the offsets.
    lifted = (
        np.bincount(pieces.ravel(), along.ravel(), count)
        + pieces.size
        - np.bincount(pieces.ravel(), None, count).cumsum()
    ) / pieces.size

    def values_at(point: Array) -> tuple[Array, Array]:
        rises = widths * np.exp(point[:count])
        return np.append(0, rises.cumsum()) - rises @ lifted, rises

    def cost(point: Array) -> tuple[float, Array]:
        logs, offsets = np.split(point, [count])
        values, rises = values_at(point)
        f = values[pieces] + along * rises[pieces] + constants + offsets
        loss, pull = objective(np.clip(f, -300, 300))
        within = np.bincount(pieces.ravel(), (pull * along).ravel(), count)
        beyond = pull.sum() - np.bincount(pieces.ravel(), pull.ravel(), count).cumsum()
        bends = np.diff(logs) / _BEND**2
        # A single output's offset is its mean, which may lie far from the constant model's.
        offset_precision = 1 / (_OFFSET if len(offsets) > 1 else 10 * _OFFSET) ** 2
        by_logs = (
            rises * (within + beyond - lifted * pull.sum()) + logs / _SLOPE**2 - np.diff(bends, prepend=0, append=0)
        )
        prior = bends @ np.diff(logs) + logs @ logs / _SLOPE**2 + offset_precision * offsets @ offsets
        return loss + prior / 2, np.append(by_logs, pull.sum(axis=0) + offset_precision * offsets)

    bounds = [(-12, 6)] * count + [(-50, 50)] * len(constants)
    point = minimize(
        cost, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 200}
    ).x
    return np.tile(knots, (len(constants), 1)), values_at(point)[0] + (constants + point[count:])[:, None]
