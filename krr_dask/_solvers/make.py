"""From a plan to its solver."""

from krr_dask._data.rows import Rows
from krr_dask._model.basis import MapBasis
from krr_dask._plan.sizes import Plan
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.approximations import fourier_features, nystrom_features
from krr_dask._solvers.base import Solver
from krr_dask._solvers.conjugate import ConjugateSolver
from krr_dask._solvers.dense import DenseSolver
from krr_dask._solvers.features import Features, Whitening
from krr_dask._solvers.one_pass import GramSolver, QRSolver
from krr_dask._solvers.sketched import SketchedSolver
from krr_dask._types import Array
from krr_dask.kernels import Kernel


def make_solver(
    context: Context, rows: Rows, kernel: Kernel, settings: Settings, plan: Plan, seed: int, y_mean: Array
) -> Solver:
    if plan.components is None:
        return (DenseSolver if plan.solver == "dense" else ConjugateSolver)(context, rows, kernel, settings, plan)
    if plan.solver == "primal":
        features = Features(MapBasis(kernel), Whitening(), plan.components, 2e-9)
    elif plan.solver == "nystrom":
        features = nystrom_features(context, rows, kernel, settings, plan.components, seed)
    else:
        features = fourier_features(rows, kernel, plan.components, seed)
    solver = QRSolver if plan.route == "qr" else GramSolver if plan.route == "gram" else SketchedSolver
    return solver(context, rows, features, settings, plan, y_mean)
