"""The learner of the kernel that needs no hints."""

from krr_dask._formats.facts import Tuning
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.method import Plan
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data, Problem
from krr_dask._tuning.folds import Scheme
from krr_dask._tuning.learned import planning
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.tuning import tune_learned
from krr_dask._tuning.learner import KernelLearner, require_memory
from krr_dask._tuning.staged import learner as staged


class LearnedKernel(KernelLearner):
    """Learns a warp and a scale for each feature, in a sum of kernels of distance."""

    def __init__(self, data: Data, settings: Settings, search: Search, scheme: Scheme, start: WarmStart | None) -> None:
        super().__init__(data, settings, search, scheme)
        self._start = start

    def plans(self, context: Context) -> list[Plan]:
        plans = plan_fit(context, self.data, self.settings, self.path_work(planning.PLANNED_PENALTIES))
        require_memory(context, planning.needed_bytes(plans[0].request), "Learning the kernel", "Use rbf")
        return [
            staged.planned(plan, self._start)
            if staged.is_staged(plan)
            else plan.longer_by(planning.seconds(plan.request, self._start is not None))
            for plan in plans
        ]

    def fit(self, context: Context, problem: Problem) -> tuple[Model, Tuning]:
        fit = staged.fit_in_stages if staged.is_staged(problem.plan) else tune_learned
        return fit(context, problem, self.search, self.scheme, self.data.groups, self._start)
