"""Adam (Kingma and Ba, 2015), with a falling rate and an average of its last points."""

from dataclasses import dataclass

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._types import Array

#: The steps between two checkpoints, and between two searches for neighbours in the current kernel.
ROUND = 10
#: The share of the steps, at the end, whose points are averaged.
_AVERAGED = 0.3
#: The parameters are logarithms or small numbers, and stay within these bounds.
_LOWEST, _HIGHEST = -18.0, 12.0


@dataclass(frozen=True)
class AdamState(Record):
    point: Array = stored("point")
    momentum: Array = stored("momentum")
    squares: Array = stored("squares")
    average: Array = stored("average")
    #: A running mean of the batches' held-out errors.
    usual_error: float = stored("usual", 0.0)
    steps: int = stored("steps", 0)

    @classmethod
    def at(cls, point: Array) -> "AdamState":
        """Return the state before the first step."""
        return cls(point, *np.zeros((3, len(point))))


@dataclass(frozen=True)
class Adam:
    #: Each parameter's learning rate, which holds for the first half of the steps and then falls.
    rates: Array
    steps: int
    #: How much of the gradient's running mean, and of its running square, each step keeps.
    momentum_memory: float
    squares_memory: float

    def advanced(self, state: AdamState, gradient: Array, error: float) -> AdamState:
        """Return the state after one step, whose batches had this gradient and held-out error."""
        steps = state.steps + 1
        momentum = self.momentum_memory * state.momentum + (1 - self.momentum_memory) * gradient
        squares = self.squares_memory * state.squares + (1 - self.squares_memory) * gradient**2
        size = np.sqrt(squares / (1 - self.squares_memory**steps)) + 1e-6
        direction = momentum / (1 - self.momentum_memory**steps) / size
        slowing = min(1, max(2.05 - 2 * steps / self.steps, 0.05))
        point = np.clip(state.point - slowing * self.rates * direction, _LOWEST, _HIGHEST)
        averaged = max(steps - round((1 - _AVERAGED) * self.steps), 1)
        average = state.average + (point - state.average) / averaged
        usual_error = state.usual_error + (error - state.usual_error) / min(steps, 10)
        return AdamState(point, momentum, squares, average, usual_error, steps)
