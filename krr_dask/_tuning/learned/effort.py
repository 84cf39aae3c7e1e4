"""What each value of the ``effort`` setting spends on learning the kernel."""

import math
from dataclasses import dataclass, replace

from krr_dask._tiles.distance import WIDE_FEATURES
from krr_dask._tuning.learned.adam import ROUND
from krr_dask._tuning.learned.terms import Form
from krr_dask.kernels._distance import Laplacian, Matern

#: A warm start takes the first share of the usual steps, at the second of the usual rate. A small table's kernel
#: follows its rows more closely, and so has more to unlearn.
_WARM_SHARES, _WARM_SHARES_IF_SMALL = (1 / 12, 0.25), (1 / 4, 0.5)


def warm_steps(steps: int, is_small: bool) -> int:
    share, _ = _WARM_SHARES_IF_SMALL if is_small else _WARM_SHARES
    return ROUND * math.ceil(share * steps / ROUND)


@dataclass(frozen=True)
class Effort:
    #: The terms of the kernel.
    forms: tuple[Form, ...]
    #: The rows in a batch, and Adam's steps and learning rate.
    rows: int
    steps: int
    rate: float
    #: The penalty is chosen with a share of a fold's rows, and a tolerance: for ridge, and for other losses.
    ridge: tuple[float, float]
    others: tuple[float, float]
    #: The most stages of cells on the local solver.
    stages: int

    def warm(self, is_small: bool) -> "Effort":
        """Return the effort for a kernel that starts from an earlier one."""
        _, share = _WARM_SHARES_IF_SMALL if is_small else _WARM_SHARES
        return replace(self, steps=warm_steps(self.steps, is_small), rate=share * self.rate)

    def in_stages(self, features: int, numeric_features: int) -> "Effort":
        """Return the effort on the local solver, for so many features, of which some have more than two values.

        Very wide rows get one term, whose distances are matrix products. Very many numbers get simple warps.
        """
        if features < WIDE_FEATURES:
            return self
        return replace(self, forms=(Form(Matern(), 8 if numeric_features < WIDE_FEATURES else 2),))


TWO_FORMS = Form(Matern(), 8, mixes=True), Form(Laplacian(), 24)
THREE_FORMS = Form(Matern(nu=2.5), 8, mixes=True), Form(Matern(nu=0.5), 8), Form(Laplacian(), 24)
EFFORTS = {
    "fast": Effort(TWO_FORMS, 160, 50, 0.22, (0.25, 8e-3), (0.25, 5e-2), 1),
    "standard": Effort(THREE_FORMS, 256, 120, 0.16, (0.55, 3e-3), (1, 1e-2), 3),
    "best": Effort(THREE_FORMS, 512, 500, 0.08, (1, 1e-3), (1, 3e-3), 5),
}
