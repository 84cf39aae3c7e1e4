"""Ridge on a kernel's explicit features, by streamed QR."""

from krr_dask import _costs as costs
from krr_dask._model.basis import Basis, MapBasis
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.features.base import FeaturePlan, WhitenedFeatures, Whitening
from krr_dask._solvers.features.one_pass import PIECE_ROWS
from krr_dask._solvers.features.qr import QRSolver
from krr_dask._solvers.features.routes import ONE_PASS_SUPPORTS, SummingMethod, one_pass
from krr_dask._solvers.method import Plan, StoredBasis, Training


class Primal(SummingMethod):
    name = "primal"
    centres_features = True
    routes = (Route("qr", ONE_PASS_SUPPORTS | {Capability.KERNEL_WITHOUT_SPECTRUM}),)

    def features(self, context: Context, training: Training, count: int) -> WhitenedFeatures:
        return WhitenedFeatures(MapBasis(training.kernel), Whitening(), count, 2 * costs.MOVED_ENTRY)

    def load_basis(self, stored: StoredBasis) -> Basis:
        return MapBasis(stored.kernel)

    def plans(self, request: Request) -> list[Plan]:
        shape = request.shape
        m = request.shape.map_width or 0
        order = m + shape.targets + 1
        folds = shape.work.folds if shape.work.final_solves == 1 else 0
        square = 8.0 * order**2
        rows = min(shape.block_rows, max(4 * PIECE_ROWS, 2 * order))
        driver = (8 + folds) * square + 8 * 4 * order * shape.columns + shape.result_bytes(m)
        needs = Needs(driver, shape.reading_bytes + 4 * square + 4 * 8 * rows * order, 0, square)
        refusal = f"The primal solver with {m:,} components", "Use fewer features or solver='cg'"
        row = 4 * order**2 / costs.FLOPS + 8 * order * costs.MOVED_ENTRY
        cost, passes = one_pass(request, m, needs, row, 0, refusal)
        return [
            FeaturePlan(
                method=self, request=request, cost=cost, route="qr", components=m, solver=QRSolver, passes=passes
            )
        ]
