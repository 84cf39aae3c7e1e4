"""The scales on which a skewed target can be fitted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._types import Array
from krr_dask.errors import InputError


@dataclass(frozen=True)
class Transform:
    """A logarithmic transform of the targets. The slope of its inverse is therefore ``exp``."""

    name: str
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    #: Targets must lie above this.
    floor: float

    def applied(self, block: Block) -> Block:
        """Return the block with transformed targets, and known noise to first order.

        Rows without weight may hold anything.
        """
        low = block.y <= self.floor
        wrong = low & (block.w[:, None] > 0)
        if wrong.any():
            fix = "Use 'log1p' if it has zeros, or leave it out" if self.floor == 0 else "Leave it out"
            raise InputError(
                f"target_transform={self.name!r} needs targets above {self.floor:g}, but y is {block.y[wrong][0]:g} "
                f"at training row {block.start + int(wrong.any(axis=1).argmax())}. {fix}."
            )
        y = self.forward(np.where(low, 1, block.y))
        return block.replace(y=y, noise=None if block.noise is None else block.noise * np.exp(-2 * y[:, 0]))


TRANSFORMS = {"log": Transform("log", np.log, np.exp, 0), "log1p": Transform("log1p", np.log1p, np.expm1, -1)}
