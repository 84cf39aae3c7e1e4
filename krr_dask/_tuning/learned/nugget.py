"""The part of the noise that the repeats of a row share, as a term of the kernel.

The penalty is chosen for rows that the model has not seen, so it treats all of a row's unexplained part as noise. Where
repeats agree in that part, it belongs to the features, and a later repeat will have it too. A *nugget* term, which
links equal rows only, lets the model keep it. Predictions for new rows stay about as they were.
"""

from dataclasses import dataclass

from krr_dask._tuning.learned.pool import Pool
from krr_dask._tuning.repeats import Repeats
from krr_dask.kernels._base import Kernel, Scaled
from krr_dask.kernels._nugget import Nugget

#: The least shared part that earns a term. The most keeps a ridge problem well conditioned, and keeps another loss
#: near the quadratic that this reasoning takes it for.
_LEAST_SHARED, _MOST_FOR_RIDGE, _MOST_FOR_OTHERS = 0.1, 0.8, 0.3


@dataclass(frozen=True)
class SharedNoise:
    """How much of the noise the repeats of a row have in common, and what that does to the kernel."""

    #: The share of the noise's variance that repeats have in common.
    shared: float
    #: The mean number of rows in a unit of repeats.
    multiplicity: float

    @classmethod
    def of(cls, repeats: Repeats, pool: Pool, error: float, is_ridge: bool) -> "SharedNoise | None":
        """Return None if the repeats differ about as much as the learner's held-out ``error``."""
        shared = 1 - pool.repeat_variance / (error + 1e-300)
        if shared < _LEAST_SHARED:
            return None
        return cls(min(shared, _MOST_FOR_RIDGE if is_ridge else _MOST_FOR_OTHERS), repeats.multiplicity)

    @property
    def _noise_per_penalty(self) -> float:
        """A penalty that ignores repeats is the noise times their design effect (Kish, 1965)."""
        return 1 / (1 + self.shared * (self.multiplicity - 1))

    @property
    def penalty_factor(self) -> float:
        """Return what is left of a penalty that was chosen without the term."""
        return (1 - self.shared) * self._noise_per_penalty

    def term(self, penalty: float, weight: float) -> Kernel:
        """Return the term that goes with such a penalty, for rows whose ridge weight is about ``weight``."""
        return Scaled(Nugget(), self.shared * self._noise_per_penalty * penalty / weight)
