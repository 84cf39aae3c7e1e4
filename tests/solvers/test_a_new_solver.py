"""A whole solver in one file, listed in one place, as docs/architecture.md describes.

It is ridge on the indicators of the first feature's whole part, which has a closed form.
"""

import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from krr_dask import KernelRegressor, KernelRidge, load_model
from krr_dask._model.basis import Basis
from krr_dask._model.model import ModelKind
from krr_dask._model.parts import Part
from krr_dask._plan.memory import Needs
from krr_dask._records import Record, stored
from krr_dask._runtime.passes import sum_blocks
from krr_dask._solvers.base import Exported, Solution, Solver, per_column
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.choice import METHODS
from krr_dask._solvers.method import Cost, Method, Plan
from krr_dask.errors import InputError


@dataclass(frozen=True)
class Bins(Basis, Record):
    edges: np.ndarray = stored("bin_edges")

    def indicators(self, X):
        return np.eye(len(self.edges) + 1)[np.searchsorted(self.edges, X[:, 0])]

    def product(self, X, coefficients):
        return self.indicators(X) @ coefficients

    def gradient(self, X, coefficients):
        return np.zeros((len(X), coefficients.shape[1], X.shape[1]))

    def arrays(self):
        return self.to_state()


@dataclass(frozen=True)
class BinWeights(Part):
    values: np.ndarray = stored("bin_weights")


def bin_sums(block, bins):
    weighted = bins.indicators(block.X).T * block.w
    return {"weights": weighted.sum(axis=1), "targets": weighted @ block.y}


class BinSolver(Solver):
    def __init__(self, training, count):
        self.rows, self.size, self.bins = training.rows, count, Bins(np.arange(1.0, count))
        self.has_intercept = training.settings.fit_intercept

    def solve(self, context, problem):
        sums = sum_blocks(context, problem.rows, bin_sums, self.bins)
        self.weights = sums["weights"]
        weights, targets = self.weights[:, None], per_column(sums["targets"], problem.alphas)
        shifted = weights + problem.alphas.ravel()
        intercept = np.zeros(targets.shape[1])
        if self.has_intercept:
            intercept = np.sum(targets / shifted, axis=0) / np.sum(weights / shifted, axis=0)
        return Solution.exact((targets - weights * intercept) / shifted, intercept)

    def scored(self, context, rows, image, intercept, keep=False):
        return rows.map(partial(lambda block: block.replace(f=self.bins.product(block.X, image) + intercept)))

    def export(self, context, coefficients, with_posterior):
        return Exported(self.bins, coefficients, (BinWeights(self.weights),))


@dataclass(frozen=True, kw_only=True)
class BinPlan(Plan):
    def prepare(self, context, training):
        return BinSolver(training, self.components)


class Binned(Method):
    name = "binned"
    model_kind = ModelKind.FEATURES
    routes = (Route(None, frozenset({Capability.KERNEL_WITHOUT_SPECTRUM, Capability.KERNEL_WITHOUT_DISTANCE})),)
    takes = ("n_components",)
    parts = (BinWeights,)
    basis_keys = Bins.stored_keys()

    def plans(self, request):
        needs, budget = Needs(driver=0, task=request.shape.reading_bytes), request.budget
        if not needs.fits(budget, request.threads):
            raise needs.refusal(budget, request.threads, "The binned solver", "Use smaller chunks")
        cost = Cost(memory=needs.on_driver(budget, request.threads) + budget.reserved, passes=1, seconds=0)
        return [BinPlan(method=self, request=request, cost=cost, components=request.settings.n_components)]

    def load_basis(self, stored):
        return Bins.from_state(stored.arrays)


X, Y = np.array([[0.5], [0.7], [1.5], [2.5]]), np.array([1.0, 5, 4, 8])


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(METHODS, Binned.name, Binned())


def test_it_fits_saves_loads_and_pickles(tmp_path):
    model = KernelRidge(1.0, solver="binned", n_components=3).fit(X, Y)
    model.save(tmp_path / "model")
    model.save(tmp_path / "model")
    for copy in (model, load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.solver_ == "binned"
        assert copy.predict([[0.1], [1.1], [9]]).tolist() == [2, 2, 4]
        assert copy._model.required(BinWeights).values.tolist() == [2, 1, 1]


def test_it_runs_as_a_job(space):
    space.run(model={"solver": "binned", "n_components": 200, "kernel": "linear", "gamma": None})
    assert space.metrics["solver"] == "binned" and space.metrics["test"]["r2"] > 0
    assert "None" not in space.command("plan", space.folder / "job.yaml")


def test_what_it_does_not_declare_is_refused_for_it():
    with pytest.raises(InputError, match="the binned solver fits only the squared loss. Use solver='exact'"):
        KernelRegressor(1.0, loss="huber", kernel="linear", solver="binned").fit(X, Y)
    model = KernelRidge(1.0, solver="binned", n_components=3).fit(X, Y)
    assert not hasattr(model, "predict_std") and not hasattr(model, "partial_fit")
