"""How a solver adds rows to one of its models."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from krr_dask._data.rows import Rows
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._types import Array

if TYPE_CHECKING:
    from krr_dask._solvers.method import Plan, Training

#: Returns the plans for the rows at hand under some settings, the best first.
Planner = Callable[[Settings, Work], "list[Plan]"]
KEPT_TOO_LITTLE = "This model is from a release that kept too little to add rows to it. Fit it again."


class Growth(ABC):
    """A refit of one model with more rows, at the same kernel, penalty and scaling. Making one does no work."""

    #: The factorisation that the model's fit left in this process, if it is still there.
    cached_factor: Any = None

    def rows(self, added: Rows) -> Rows:
        """Return the rows that the refit passes over."""
        return added

    @property
    def summarised_rows(self) -> int:
        """The earlier rows with weight that the refit counts without passing over them."""
        return 0

    def settings(self, fitted: Settings) -> Settings:
        """Return the settings under which the refit reports itself."""
        return fitted

    @abstractmethod
    def plans(self, plan: Planner, settings: Settings, rows: int) -> "list[Plan]":
        """Return the plans of a refit that passes over so many rows, the best first."""

    @abstractmethod
    def solver(self, context: Context, plan: "Plan", training: "Training") -> Solver:
        """Return a solver whose next solve takes over what it can of the earlier fit."""

    def start(self, plan: "Plan", rows: int) -> Array | None:
        """Return a warm start for that solve, if one helps."""
        return None
