"""Every setting of a fit, declared once. Estimators and job files are both checked against these."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from dask.utils import parse_timedelta
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from krr_dask._data.checks import nearest
from krr_dask._data.transforms import TRANSFORMS, Transform
from krr_dask._loss_traits import LOSSES, LossTraits, check_subclass, loss_traits
from krr_dask.errors import InputError
from krr_dask.kernels._base import Kernel, checked_columns
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._composed import terms
from krr_dask.kernels._named import ARGUMENTS, Family, check_arguments, family, make_kernel, names_taking
from krr_dask.losses import Logistic, Loss

#: Settings that change how a fit runs but not its answer.
OPERATIONAL = frozenset({"memory_limit", "work_dir", "tile_dir", "tiles", "preconditioner", "verbose"})
_LEARNED_HOLD_OUT = 0.15
#: The most held-out rows from which intervals are calibrated.
CALIBRATION_ROWS = 2000

SolverName = Literal["auto", "exact", "dense", "cg", "nystrom", "random_features", "primal", "local"]
RouteName = Literal["auto", "gram", "cg", "sampled", "tiled"]
TilesName = Literal["auto", "zarr", "recompute"]
CoordinatesName = Literal["lonlat"]
PreconditionerName = Literal["auto", "low_rank", "neighbors"]
SummationName = Literal["auto", "direct", "tree", "regions"]
TransformName = Literal["log", "log1p"]
DeviationsName = Literal["auto", "exact"]
EffortName = Literal["fast", "standard", "best"]
MultiClassName = Literal["ovr", "softmax"]
CentersName = Literal["uniform", "rpcholesky"]
TrendName = Literal["linear", "quadratic"]
LearnedScaleName = Literal["auto", "per_feature", "full"]
# These three repeat the keys of FAMILIES and LOSSES for type checkers, and a test holds them to those tables.
KernelName = Literal[
    "linear",
    "rbf",
    "laplacian",
    "poly",
    "polynomial",
    "sigmoid",
    "chi2",
    "matern",
    "cosine",
    "additive_chi2",
    "tanimoto",
    "precomputed",
]
RegressionLossName = Literal["squared", "huber", "quantile", "epsilon_insensitive", "poisson"]
ClassificationLossName = Literal["logistic", "squared_hinge", "hinge", "squared"]


def learned_defaults(effort: Any, loss: Any) -> dict[str, Any]:
    """Return the defaults in which a fit with the learned kernel differs from others."""
    return {"tol": 1e-3 if effort == "fast" else 1e-4, "multi_class": "softmax" if loss == "logistic" else "ovr"}


def _numbers(positive: bool, many: bool | None) -> BeforeValidator:
    """Return a validator of finite numbers. ``many`` is True for a list, False for one number, and None for either."""

    def check(value: Any) -> Any:
        if value is None:
            return None
        try:
            array = np.asarray(value)
            array = array.astype(float) if array.dtype.kind == "U" else array  # quoted in a job file
        except ValueError:
            array = np.asarray(None)
        most_dimensions = 0 if many is False else 1
        shaped = array.ndim <= most_dimensions and array.size > 0 and array.dtype.kind in "iuf"
        if not (shaped and np.all(np.isfinite(array) & (array > 0 if positive else array >= 0))):
            what = {True: "a list of numbers", False: "a number", None: "a number, or a list of numbers,"}[many]
            raise ValueError(f"must be {what} {'above zero' if positive else 'of zero or more'}; got {value!r}")
        return (np.atleast_1d(array) if many else array).astype(float).tolist()

    return BeforeValidator(check)


def _scale_or_word(value: Any) -> Any:
    if isinstance(value, str) and value in get_args(LearnedScaleName):
        return value
    return _numbers(True, None).func(value)  # type: ignore[call-arg]


def _smoothness(value: Any) -> Any:
    if isinstance(value, str) and value == "auto":
        return value
    with suppress(ValueError):
        if value is not None:
            return _numbers(True, False).func(value)  # type: ignore[call-arg]
    raise ValueError(
        f"must be a positive number, or 'auto' to learn it; got {value!r}. An infinite one is the rbf kernel"
    )


def _centers(value: Any) -> Any:
    if isinstance(value, str):
        if value not in get_args(CentersName):
            raise ValueError(f"must be 'uniform', 'rpcholesky' or an array of centres; got {value!r}")
        return value
    from sklearn.utils import check_array

    return check_array(value, accept_sparse="csr", dtype=np.float64, input_name="centers")


def _trend(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value in get_args(TrendName)):
        return value
    if isinstance(value, str) or not np.iterable(value):
        raise ValueError(f"must be 'linear', 'quadratic' or a list of columns; got {value!r}")
    return list(checked_columns(value))


def _seed(value: Any) -> Any:
    is_seed = isinstance(value, int | np.integer) and 0 <= value < 2**32
    if not (value is None or is_seed or isinstance(value, np.random.RandomState)):
        raise ValueError(f"must be a whole number of zero or more, or a numpy.random.RandomState; got {value!r}")
    return value


def _duration(value: Any) -> Any:
    try:
        if value is None or 0 < parse_timedelta(value) < np.inf:
            return value
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        pass
    raise ValueError(f"must be a number of seconds, or a duration such as 90s or 10m; got {value!r}")


def _cv(value: Any) -> Any:
    if isinstance(value, str) and value == "likelihood":
        return value
    if isinstance(value, Real):
        is_fold_count = isinstance(value, Integral) and int(value) >= 2
        if not (is_fold_count or 0 < float(value) < 1):
            raise ValueError(f"must be a number of folds (2 or more) or a hold-out fraction below 1; got {value}")
    elif isinstance(value, str) or not (value is None or hasattr(value, "split") or isinstance(value, Iterable)):
        raise ValueError(f"must be a number of folds, a hold-out fraction, 'likelihood' or a splitter; got {value!r}")
    return value


Penalty = Annotated[float | list[float] | None, _numbers(False, None)]
Grid = Annotated[list[float] | None, _numbers(False, True)]
Scale = Annotated[Any, BeforeValidator(_scale_or_word)]
Count = Annotated[int, Field(ge=1)]


class Checked(BaseModel):
    """A frozen set of values that a user gave, whose faults are reported as an ``InputError``."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(" ".join(text for _, text in problems(error))) from None


def problems(error: ValidationError) -> list[tuple[tuple[int | str, ...], str]]:
    """Return each fault's path, and a sentence about it."""
    found = []
    for fault in error.errors():
        name = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if fault["type"] == "missing":
            message = "is required"
        elif fault["type"] != "value_error":
            message = f"{message.replace('Input should', 'must')}; got {fault['input']!r:.80}"
        if name and message[0].isupper():  # a sentence about a whole section
            name = f"{name}:"
            message = message[0].lower() + message[1:]
        found.append((fault["loc"], f"{name} {message}.".strip()))
    return found


class Settings(Checked):
    """The estimators' parameters; ``_estimators/docstrings.py`` describes each."""

    alpha: Penalty = None
    lam: Penalty = None
    kernel: Any = "rbf"
    gamma: Annotated[float | None, _numbers(False, False)] = None
    degree: Annotated[float, Field(ge=0)] = 3.0
    coef0: float = 1.0
    kernel_params: dict[str, Any] | None = None
    length_scale: Scale = None
    nu: Annotated[Any, BeforeValidator(_smoothness)] = 1.5
    fit_intercept: bool = True
    standardize: bool = False
    #: The planner knows the choices, which ``SolverName`` repeats for type checkers.
    solver: str = "auto"
    n_components: Count | None = None
    centers: Annotated[Any, AfterValidator(_centers)] = "uniform"
    route: RouteName = "auto"
    tiles: TilesName = "auto"
    tile_dir: Any = None
    block_size: Count | None = None
    tol: Annotated[float, Field(gt=0, lt=1)] = 1e-6
    max_iter: Count | None = None
    memory_limit: Any = None
    work_dir: Any = None
    random_state: Annotated[Any, AfterValidator(_seed)] = None
    verbose: int = 0
    trend: Annotated[Any, AfterValidator(_trend)] = None
    coordinates: CoordinatesName | None = None
    preconditioner: PreconditionerName = "auto"
    summation: SummationName = "auto"
    target_transform: TransformName | None = None
    deviations: DeviationsName = "auto"
    effort: EffortName = "standard"
    cell_size: Annotated[int, Field(ge=2, le=20_000)] | None = None
    time_limit: Annotated[Any, AfterValidator(_duration)] = None
    signal_variance: Annotated[float | None, _numbers(True, False)] = None

    task: Literal["regression", "classification"] = "regression"
    loss: Any = "squared"
    delta: Annotated[float, Field(gt=0)] = 1.0
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    epsilon: Annotated[float, Field(ge=0)] = 0.1
    class_weight: Any = None
    multi_class: MultiClassName = "ovr"

    @model_validator(mode="before")
    @classmethod
    def _trend_has_intercept(cls, values: Any) -> Any:
        return (
            values | {"fit_intercept": True} if isinstance(values, dict) and values.get("trend") is not None else values
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.alpha is not None and self.lam is not None:
            raise ValueError("Give alpha or lam, not both: alpha = lam * (the sum of the weights)")
        check_arguments(self.kernel, self.gamma, self.length_scale, self.kernel_params)
        terms(self.kernel)
        if self.tile_dir is not None and self.tiles == "recompute":
            raise ValueError("A tile_dir stores tiles, which tiles='recompute' forbids. Leave one of them out")
        if self.summation in ("tree", "regions") and (self.tiles == "zarr" or self.tile_dir is not None):
            raise ValueError(f"A tree stores no tiles. Leave out summation={self.summation!r}, or tiles and tile_dir")
        if self.trend is not None and (self.family.precomputed or not self.is_ridge):
            raise ValueError(
                "A trend needs the squared loss and the rows' own features. Add a Linear term to the kernel instead"
            )
        if not isinstance(self.centers, str) and self.n_components not in (None, self.centers.shape[0]):
            raise ValueError(f"There are {self.centers.shape[0]} centers, but n_components is {self.n_components}")
        names = [
            name for name, traits in LOSSES.items() if (traits.classifies if self.classifies else traits.regresses)
        ]
        if not isinstance(self.loss, Loss) and self.loss not in names:
            raise ValueError(f"Unknown loss {self.loss!r} for {self.task}. {nearest(str(self.loss), names)}")
        check_subclass(self.make_loss(), self.classifies)
        if self.class_weight is not None and not self.classifies:
            raise ValueError("The class_weight setting applies only to classification")
        if not (self.class_weight in (None, "balanced") or isinstance(self.class_weight, dict)):
            raise ValueError(f"Set class_weight to 'balanced' or to a weight for each class; got {self.class_weight!r}")
        if not self.is_ridge and self.penalty is not None and np.min(self.penalty) <= 0:
            raise ValueError("Losses other than the squared one need a penalty above zero, or f may grow without bound")
        return self

    @model_validator(mode="after")
    def _suited(self) -> Self:
        if self.multi_class == "softmax" and self.make_loss() != Logistic():
            raise ValueError("The softmax of multi_class needs classification with loss='logistic'")
        if self.target_transform and (self.classifies or self.loss_traits.link):
            raise ValueError("A target_transform suits neither classes nor the Poisson loss. Leave it out")
        if self.family.learned and (self.coordinates or self.trend is not None):
            raise ValueError("The learned kernel takes no coordinates or trend. For kriging, use the matern kernel")
        if self.signal_variance is not None and not self.is_gaussian_process:
            raise ValueError(
                "A signal_variance needs a regression with the squared loss and a given kernel, such as matern"
            )
        return self

    @property
    def classifies(self) -> bool:
        return self.task == "classification"

    @property
    def penalty(self) -> float | list[float] | None:
        """Whichever of alpha and lam is given."""
        return self.lam if self.alpha is None else self.alpha

    @property
    def seconds_allowed(self) -> float:
        return np.inf if self.time_limit is None else float(parse_timedelta(self.time_limit))

    @property
    def family(self) -> Family:
        return family(self.kernel)

    @property
    def loss_traits(self) -> LossTraits:
        return loss_traits(self.loss)

    @property
    def is_ridge(self) -> bool:
        return self.loss_traits.ridge

    @property
    def is_gaussian_process(self) -> bool:
        """Whether the model is a Gaussian process with a given covariance, whose variances may be known."""
        return self.is_ridge and not self.classifies and not self.family.learned

    @property
    def transform(self) -> Transform | None:
        return TRANSFORMS.get(self.target_transform or "")

    def is_joint(self, outputs: int) -> bool:
        """Tell whether the classes share one loss. For two, the softmax is the logistic loss."""
        return self.multi_class == "softmax" and outputs > 1

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def make_kernel(self, features: int) -> Kernel:
        """Return the kernel, whose columns must go by position. Defaults stand in for what is to be learned."""
        arguments = {name: getattr(self, name) for name in ARGUMENTS}
        arguments |= {name: ARGUMENTS[name] for name in ("length_scale", "nu") if isinstance(arguments[name], str)}
        return make_kernel(self.kernel, features, planning=True, **arguments)

    def bound_kernel(self, space: Space) -> BoundKernel:
        """Return the kernel bound to the rows' width and scaling, and to the globe if they are coordinates."""
        kernel = self.make_kernel(space.features)
        if self.coordinates is None:
            return bind(kernel, space)
        bound = bind(kernel, replace(space, globe=(0, 1))) if space.features >= 2 else None
        if bound is None or not bound.traits.on_globe:
            raise InputError(
                "coordinates='lonlat' needs the longitude and the latitude as the first two features, and a matern "
                "or rbf kernel that sees both."
            )
        return bound

    def make_loss(self) -> Loss:
        if isinstance(self.loss, Loss):
            return self.loss
        traits = self.loss_traits
        arguments = [getattr(self, traits.parameter)] if traits.parameter else []
        return traits.kind(*arguments)


class Search(Checked):
    """What to tune, and how to score it."""

    alphas: Grid = None
    lams: Grid = None
    gammas: Annotated[list[float] | None, _numbers(True, True)] = None
    length_scales: list[Annotated[Any, _numbers(True, None)]] | None = Field(default=None, min_length=1)
    length_scale: Scale = None
    cv: Annotated[Any, AfterValidator(_cv)] = None
    alpha_per_target: bool = False
    weights_per_target: bool = False

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.alphas and self.lams:
            raise ValueError("Give alphas or lams, not both")
        if sum(value is not None for value in (self.gammas, self.length_scales, self.length_scale)) > 1:
            raise ValueError("Give only one of gammas, length_scales and length_scale")
        return self

    @property
    def by_likelihood(self) -> bool:
        return isinstance(self.cv, str)

    def held_out(self, settings: Settings, rows: int) -> Any:
        """Return ``cv`` as far as it holds rows out. A learned kernel keeps back no more than its intervals need."""
        if self.cv is None and settings.family.learned:
            return min(max(_LEARNED_HOLD_OUT, min(20 / rows, 0.3)), CALIBRATION_ROWS / rows)
        return None if self.by_likelihood else self.cv

    def resolved(self, settings: Settings, has_noise: bool = False) -> tuple["Search", Settings]:
        """Fill in what is left open, and move a single width into the settings. ``has_noise`` is of known noise."""
        changes: dict[str, Any] = {}
        penalties = self.alphas or self.lams or settings.penalty
        if has_noise and np.size(penalties or 0) == 1:  # the likelihood keeps it, and learns the signal variance
            penalties = None
        grids = penalties, self.gammas, self.length_scales, self.alpha_per_target or None
        has_grid = any(grid is not None for grid in grids)
        if self.by_likelihood and (has_grid or not settings.is_ridge or settings.classifies):
            raise InputError(
                "cv='likelihood' learns one penalty for a regression with the squared loss. Leave out the penalties, "
                "the grids and alpha_per_target, or use another cv."
            )
        if has_noise and (self.alpha_per_target or self.weights_per_target):
            raise InputError(
                "With noise_variance all the targets share one penalty and one kernel. Leave out alpha_per_target and "
                "weights_per_target, or fit each target alone."
            )
        if has_noise and self.cv is None and not has_grid and settings.is_gaussian_process:
            changes["cv"] = "likelihood"
        if settings.nu == "auto" and (self.gammas or self.length_scales):
            raise InputError("nu='auto' is learned together with the scale. Leave out the grid of widths, or give nu.")
        if settings.family.learned and (self.by_likelihood or self.weights_per_target):
            raise InputError(
                "The learned kernel needs held-out rows. Leave out cv='likelihood' and weights_per_target."
            )
        if (penalty := settings.penalty) is not None:
            if self.alphas or self.lams or np.ndim(penalty):
                raise InputError("The penalty is both fixed and tuned. Give one alpha or lam, or a grid of them.")
            changes["lams" if settings.alpha is None else "alphas"] = [penalty]
            settings = settings.replace(alpha=None, lam=None)
        fixed = settings.gamma is not None or settings.length_scale is not None
        searched = self.gammas or self.length_scales or self.length_scale is not None
        if fixed and searched:
            raise InputError(
                "The kernel's width is both fixed and tuned. Leave out gamma or length_scale, or the grid."
            )
        if self.gammas and "gamma" not in settings.family.takes:
            raise InputError(f"gammas applies to the kernels {names_taking('gamma')}, not to {settings.kernel!r}.")
        scale = self.length_scale
        if not (fixed or searched or self.alphas or self.lams) and "length_scale" in settings.family.takes:
            scale = "auto"
        check_arguments(settings.kernel, None, self.length_scales or scale, None)
        if not settings.is_ridge and min(self.alphas or self.lams or [1]) <= 0:
            raise InputError("Losses other than the squared one need penalties above zero.")
        if scale is not None:
            settings = settings.replace(length_scale=scale)
        return self.model_copy(update=changes | {"length_scale": None}), settings
