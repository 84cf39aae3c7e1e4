"""Preconditioners of the exact system."""

from krr_dask._solvers.preconditioners.base import Preconditioner
from krr_dask._solvers.preconditioners.cells import CellNeighbors
from krr_dask._solvers.preconditioners.low_rank import LowRank
from krr_dask._solvers.preconditioners.neighbors import Neighbors

#: Every preconditioner. The planner takes the one that makes the solve quickest; a tie goes to the first.
PRECONDITIONERS: tuple[type[Preconditioner], ...] = (Neighbors, CellNeighbors, LowRank)
