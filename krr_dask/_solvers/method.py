"""A value of the ``solver`` setting, and the plans that it offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from krr_dask import _costs as costs
from krr_dask._data.rows import Rows
from krr_dask._formats.facts import Facts
from krr_dask._model.basis import Basis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.parts import Part
from krr_dask._model.trend import Trend
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.capabilities import Capability, Restriction, Route
from krr_dask._solvers.growth import Growth
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel, Space


@dataclass(frozen=True)
class Training:
    """What a solver is prepared from."""

    rows: Rows
    kernel: BoundKernel
    settings: Settings
    seed: int
    #: About the middle of the targets that ridge problems will have. Sums are taken from it, so that no digits cancel.
    offset: Array
    trend: Trend | None
    #: The number of rows that have weight, with any earlier ones that a growing model has summed.
    active: int


@dataclass(frozen=True)
class StoredBasis:
    """What a stored model holds, from which its solver makes the basis again."""

    settings: Settings
    facts: Facts
    space: Space
    arrays: dict[str, Array]
    tables: dict[str, Rows]

    @property
    def kernel(self) -> BoundKernel:
        return self.settings.bound_kernel(self.space)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a plan is expected to take, in bytes, passes over the rows and seconds."""

    #: The driver's peak, with what it reserves, and each worker's data; and the scratch disk.
    memory: float
    worker_memory: float = 0
    disk: float = 0
    passes: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """One way to run a method within a budget."""

    #: What to change when it misses the tolerance.
    advice: ClassVar[str] = "Raise the penalty or tol"
    iterates: ClassVar[bool] = False
    #: Whether its solver has ``leave_one_out``.
    leaves_one_out: ClassVar[bool] = False
    #: Whether the learned kernel's fit on it is scheduled to end within ``time_limit``.
    keeps_time: ClassVar[bool] = False
    #: Whether it works only if the workers see the scratch folder.
    needs_shared_scratch: ClassVar[bool] = False

    method: "Method"
    request: Request
    cost: Cost
    #: Why its method was chosen, in words that follow "because".
    reason: str = ""
    route: str | None = None
    components: int | None = None
    #: If it approximates unasked: the time of the exact fit, where that is short.
    exact_seconds: float | None = None

    @property
    def tiles(self) -> str | None:
        return None

    @property
    def detail(self) -> str | None:
        """The choice within its solver that ``krr-dask plan`` shows, if it made any."""
        if self.tiles:
            return f"tiles: {self.tiles}"
        return None if self.route is None else f"route: {self.route}"

    @property
    def approximation(self) -> str:
        """What kind of approximation it is, if its method is one, in words that follow "The model is"."""
        return f"{self.method.description} with {self.components:,} components"

    @property
    def chose_to_store(self) -> bool:
        """Whether it keeps tiles on disk without having been asked to."""
        return False

    def prediction_seconds(self, rows: float) -> float:
        """Return one core's time for its model to predict so many rows."""
        shape = self.request.shape
        return rows * (self.components or shape.rows) * costs.entry(shape.kernel.entry_seconds, shape.outputs)

    def longer_by(self, seconds: float) -> "Plan":
        return replace(self, cost=replace(self.cost, seconds=self.cost.seconds + seconds))

    @abstractmethod
    def prepare(self, context: Context, training: Training) -> Solver:
        """Do the work that every solve shares, such as drawing centres, and return the solver."""


class Method(ABC):
    """A solver as the planner sees it: what it declares that it supports, and the plans that it offers."""

    name: ClassVar[str]
    model_kind: ClassVar[ModelKind]
    approximate: ClassVar[bool] = False
    #: What a warning calls it, if it approximates.
    description: ClassVar[str] = "an approximation"
    #: Whether it centres the features itself, so that it keeps the digits of those far from zero.
    centres_features: ClassVar[bool] = False
    #: Whether its solver fits a trend itself. If not, ``_solvers/trend.py`` does so around it.
    fits_trend: ClassVar[bool] = False
    #: Whether the models of nested training sets can share one basis.
    shares_nested_fits: ClassVar[bool] = True
    #: Its routes, with what each supports. The planner refuses a request that none of them serves.
    routes: ClassVar[tuple[Route, ...]]
    #: The settings that only some methods take, and this one does. The other methods warn that these have no effect.
    takes: ClassVar[tuple[str, ...]] = ()
    #: Values of those settings that serve only some kernels.
    restrictions: ClassVar[tuple[Restriction, ...]] = ()
    #: The classes of the parts that it adds to a model.
    parts: ClassVar[tuple[type[Part], ...]] = ()
    #: The names of its basis's arrays and tables, and whether large tables may stay in storage when a model is opened.
    basis_keys: ClassVar[frozenset[str]] = frozenset()
    tables: ClassVar[tuple[str, ...]] = ()
    streams_tables: ClassVar[bool] = False

    def takes_with(self, settings: Settings) -> tuple[str, ...]:
        """Return the settings that it takes in this fit, of those that only some methods take."""
        return self.takes

    def routes_asked_for(self, settings: Settings) -> list[Route]:
        """Return the routes that the ``route`` setting leaves open."""
        if "route" not in self.takes or settings.route == "auto":
            return list(self.routes)
        return [route for route in self.routes if route.name == settings.route]

    def serving_routes(self, request: Request) -> list[Route]:
        """Return the routes that were asked for and that support all that the request needs."""
        return [route for route in self.routes_asked_for(request.settings) if not route.lacks(request)]

    def supports(self, route_name: str | None, capability: Capability) -> bool:
        """Return whether the route of this name has the capability."""
        return any(route.name == route_name and capability in route.supports for route in self.routes)

    def draws_by_kernel(self, settings: Settings) -> bool:
        """Return whether what ``prepare`` keeps in checkpoints depends on the kernel's width."""
        return False

    def growth(self, model: Model) -> Growth:
        """Return the way to add rows to one of its models, or raise an ``InputError`` that says why there is none."""
        raise InputError(Capability.ADDED_ROWS.refusal.format(subject=f"the {self.name} solver") + " Call fit.")

    def basis_shortfall(self, model: Model) -> str | None:
        """Return a warning if the model's basis, which added rows will not change, is poorer than was asked for."""
        return None

    @abstractmethod
    def load_basis(self, stored: StoredBasis) -> Basis:
        """Return the basis of a stored model, from what its ``arrays`` and ``tables`` gave."""

    @abstractmethod
    def plans(self, request: Request) -> list[Plan]:
        """Return the plans that fit the budget, the best first, or raise ``TooSmallError`` if none does.

        The planner asks only once it knows that one of the method's routes serves the request.
        """
