"""What tuning asks of a way to find the kernel."""

from abc import ABC, abstractmethod

from krr_dask._formats.facts import Tuning
from krr_dask._model.model import Model
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.method import Plan
from krr_dask._training.problem import Data, Problem
from krr_dask._tuning.folds import Scheme
from krr_dask._tuning.path import penalty_count


class KernelLearner(ABC):
    """Chooses what the settings leave open of the kernel and the penalty, and then fits all the rows."""

    def __init__(self, data: Data, settings: Settings, search: Search, scheme: Scheme) -> None:
        self.data = data
        self.settings = settings
        self.search = search
        self.scheme = scheme

    def path_work(self, default_penalties: int | None = None) -> Work:
        """Return the ridge problems of a path of penalties over the folds."""
        is_default = not (self.search.alphas or self.search.lams)
        penalties = (is_default and default_penalties) or penalty_count(self.settings, self.search)
        return Work(
            folds=self.scheme.count,
            share=self.scheme.share,
            penalties=penalties,
            fold_penalties=penalties,
            open_ended=is_default,
            divided=self.scheme.divided,
        )

    @abstractmethod
    def plans(self, context: Context) -> list[Plan]:
        """Return the plans of the whole fit, the best first. What does not fit in memory is refused here."""

    @abstractmethod
    def fit(self, context: Context, problem: Problem) -> tuple[Model, Tuning]:
        """Return the model, and the account of its tuning."""


def require_memory(context: Context, size: float, what: str, fix: str) -> None:
    """Refuse ``what`` if the driver has no room for so many bytes."""
    needs = Needs(size)
    if not needs.fits(context.budget, 0):
        raise needs.refusal(context.budget, 0, what, fix)
