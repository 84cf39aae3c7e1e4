"""Preconditioners of the exact system."""

from krr_dask._solvers.preconditioners.base import Preconditioner
from krr_dask._solvers.preconditioners.low_rank import LowRank

#: Every preconditioner. The planner takes the one that makes the solve quickest.
PRECONDITIONERS: tuple[type[Preconditioner], ...] = (LowRank,)
