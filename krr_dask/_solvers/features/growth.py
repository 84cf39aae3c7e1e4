"""Adding rows to a model of features, by adding their sums to those that it keeps."""

from dataclasses import replace

from krr_dask._model.basis import KernelBasis, held
from krr_dask._model.model import Model
from krr_dask._model.parts import FeatureGram
from krr_dask._model.posterior import MOST_COMPONENTS
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.features.base import FeaturePlan, WhitenedFeatures, Whitening
from krr_dask._solvers.features.one_pass import OnePassSolver, RowSums
from krr_dask._solvers.growth import KEPT_TOO_LITTLE, Growth, Planner
from krr_dask._solvers.method import Method, Plan, Training
from krr_dask.errors import InputError


def _why_no_sums(method: Method, model: Model) -> str:
    route = model.facts.route
    components = len(model.coefficients)
    if model.trend is not None:
        return Capability.TREND_AND_ADDED_ROWS.refusal.format(subject=f"the {method.name} solver") + " Call fit."
    if model.part(FeatureGram) is None and components > MOST_COMPONENTS:
        fix = "route='gram' and fewer" if method.approximate else "fewer, or with solver='cg'"
        return (
            f"With {components:,} components, this model kept no sums of its rows to add to: those are kept for up to "
            f"{MOST_COMPONENTS:,}. Fit it with {fix}."
        )
    if not method.supports(route, Capability.ADDED_ROWS):
        cause = Capability.ADDED_ROWS.refusal.format(subject=f"the {route} route")
        return f"{cause} Fit the model again with route='gram'."
    return KEPT_TOO_LITTLE


class SummedGrowth(Growth):
    def __init__(self, method: Method, model: Model) -> None:
        if model.part(RowSums) is None:
            raise InputError(_why_no_sums(method, model))
        self._model = model

    @property
    def summarised_rows(self) -> int:
        return int(self._model.required(RowSums).active_rows[0])

    def _features(self) -> WhitenedFeatures:
        """Return the whitened features that the model was fitted on."""
        gram = self._model.required(FeatureGram)
        basis = self._model.basis
        whitening = Whitening(gram.amplitude[0], gram.whitener)
        size = len(gram.gram)
        if not isinstance(basis, KernelBasis):
            return WhitenedFeatures(basis, whitening, size, basis.entry_seconds)
        used = KernelBasis(basis.kernel, held(basis.centers.block(0).X[gram.kept]))
        return WhitenedFeatures(used, whitening, size, basis.entry_seconds, full=basis, kept=gram.kept)

    def settings(self, fitted: Settings) -> Settings:
        return fitted.replace(solver=self._model.facts.solver)

    def plans(self, plan: Planner, settings: Settings, rows: int) -> list[Plan]:
        features = self._features()
        same = settings.replace(route="gram", n_components=features.size)
        if features.full is not None:
            same = same.replace(centers=features.full.centers.block(0).X)
        # It holds one summary more than a plain fit, as a single fold would.
        best = plan(same, Work(folds=1, share=1, divided=True))[0]
        return [replace(best, reason=self._model.facts.reason)]

    def solver(self, context: Context, plan: Plan, training: Training) -> Solver:
        assert isinstance(plan, FeaturePlan) and issubclass(plan.solver, OnePassSolver)
        solver = plan.solver(context, training, self._features(), plan.passes)
        solver.continue_from(self._model.required(RowSums), self._model.required(FeatureGram))
        return solver
