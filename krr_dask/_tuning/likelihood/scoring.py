"""Fisher scoring with Levenberg's damping: Newton's method, with the information in place of the Hessian."""

import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._tuning.likelihood.base import Slopes
from krr_dask._types import Array
from krr_dask.errors import TuningWarning

_MOST_STEPS, _MOST_TRIALS, _MOST_STRIDES = 200, 6, 8
#: The steps whose change of gradient corrects the curvature.
_REMEMBERED = 3
#: The cost is flat along a coordinate if a step's reach bends it by less than this.
_FLAT = 0.1
#: About the steps that a search takes, for its progress.
USUAL_STEPS = 10


class Objective(Protocol):
    lows: Array
    highs: Array
    #: How far a step may go in each coordinate.
    reach: Array

    def cost(self, point: Array) -> float: ...

    def slopes(self, point: Array) -> Slopes: ...


@dataclass(frozen=True)
class Minimum(Record):
    """Where a search stands. It has all that the next step needs, so a resumed one ends where an unbroken one would."""

    point: Array = stored("point")
    cost: float = stored("cost")
    damping: float = stored("damping", 1e-2)
    steps: int = stored("steps", 0)
    is_done: bool = stored("done", False)
    #: The last few steps as rows, and the gradient before each.
    last_steps: Array | None = stored("last_steps", None)
    last_gradients: Array | None = stored("last_gradients", None)

    def after(self, step: Array, gradient: Array, **changes: Any) -> "Minimum":
        """Return the state after one more step, from a point with this gradient."""
        steps, gradients = (
            np.vstack([*(() if earlier is None else earlier[1 - _REMEMBERED :]), latest])
            for earlier, latest in ((self.last_steps, step), (self.last_gradients, gradient))
        )
        return self.replace(
            point=self.point + step, steps=self.steps + 1, last_steps=steps, last_gradients=gradients, **changes
        )


def _curvature(slopes: Slopes, state: Minimum) -> Array:
    """Return the information, corrected by BFGS updates to the curvature that the last steps met.

    The two differ where the model is wrong.
    """
    curvature = slopes.information
    if state.last_steps is None or state.last_gradients is None:
        return curvature
    changes = np.diff([*state.last_gradients, slopes.gradient], axis=0)
    for step, change in zip(state.last_steps, changes, strict=True):
        expected = curvature @ step
        met, foreseen = change @ step, expected @ step
        if 0 < 0.02 * foreseen < met < 50 * foreseen:
            curvature = curvature + np.outer(change, change) / met - np.outer(expected, expected) / foreseen
    return curvature


def _step(objective: Objective, point: Array, gradient: Array, curvature: Array, damping: float) -> Array:
    """Return the damped Newton step in the coordinates that no bound holds."""
    is_held = np.where(gradient > 0, point <= objective.lows, point >= objective.highs)
    free = np.flatnonzero(~is_held)
    reach = objective.reach[free]
    pull = gradient[free] * reach
    matrix = curvature[np.ix_(free, free)] * np.outer(reach, reach)
    # Where the cost flattens out, as it does in the logarithm of a vanishing weight, the slope bounds the step.
    added = damping * (1 + np.abs(pull)) + np.maximum(np.abs(pull) - matrix.diagonal(), 0) + 1e-10 * matrix.diagonal()
    shares = np.linalg.solve(matrix + np.diag(added), -pull)
    step = np.zeros(len(point))
    step[free] = reach * shares / max(1, np.abs(shares).max(initial=0))
    return np.clip(point + step, objective.lows, objective.highs) - point


def _off_plateau(objective: Objective, state: Minimum, slopes: Slopes, least_gain: float) -> Minimum:
    """Try long strides downhill where the cost is flat, as it is in the logarithm of a noise that is far too small."""
    best = state
    for flat in np.flatnonzero(slopes.information.diagonal() * objective.reach**2 < _FLAT):
        point = state.point.copy()
        for _ in range(_MOST_STRIDES):
            point[flat] -= np.sign(slopes.gradient[flat]) * objective.reach[flat]
            if not objective.lows[flat] <= point[flat] <= objective.highs[flat]:
                break
            cost = objective.cost(point.copy())
            if cost < best.cost - least_gain:
                best = Minimum(point.copy(), cost, steps=state.steps + 1)
            elif cost > best.cost or slopes.gradient[flat] > 0:
                break
    return best


def _advanced(objective: Objective, state: Minimum, least_gain: float) -> Minimum:
    slopes = objective.slopes(state.point)
    later = _stepped(objective, state, slopes, least_gain)
    return _off_plateau(objective, later, slopes, least_gain) if later.is_done else later


def _stepped(objective: Objective, state: Minimum, slopes: Slopes, least_gain: float) -> Minimum:
    gradient = slopes.gradient
    curvature = _curvature(slopes, state)
    damping = state.damping
    for _ in range(_MOST_TRIALS):
        step = _step(objective, state.point, gradient, curvature, damping)
        promised = -(gradient @ step + step @ curvature @ step / 2)
        cost = objective.cost(state.point + step)
        gain = state.cost - cost
        if gain > 0:
            is_done = max(gain, promised) < least_gain
            damping = max(damping * (0.2 if gain > 0.5 * promised else 3), 1e-4)
            return state.after(step, gradient, cost=cost, damping=damping, is_done=bool(is_done))
        if 0 <= promised < least_gain:
            break
        damping = max(8 * damping, 0.5)
    return state.replace(is_done=True)


def minimised(context: Context, objective: Objective, start: Array, name: str, least_gain: float) -> Minimum:
    """Search from a start until a step neither gains nor promises ``least_gain``."""
    loop = CheckpointedLoop(context, name, Minimum)
    state = loop.saved() or Minimum(start, objective.cost(start), is_done=len(start) == 0)
    while not state.is_done and state.steps < _MOST_STEPS:
        state = _advanced(objective, state, least_gain)
        share = state.steps / max(USUAL_STEPS, state.steps + 3)
        loop.record(state, f"log likelihood {-state.cost:,.2f}", share)
    if not state.is_done:
        message = f"The likelihood was still rising after {_MOST_STEPS} steps. Give the kernel fewer terms or scales."
        warnings.warn(message, TuningWarning, stacklevel=2)
    return state
