"""What a fit may ask of a solver, and the terms in which each route declares what it supports.

A route is a solver together with one way of solving its system. The planner in ``choice.py`` compares what a request
needs with these declarations, and the table in ``docs/solvers.md`` is tested against them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from krr_dask._plan.shape import Request


class Capability(Enum):
    """Something that only some routes can do, with its line in the manual and the sentence that refuses it.

    In that sentence, ``subject`` is the solver or the route, and ``kernel`` and ``loss`` are the request's. Where a
    route lacks several, the first is named.
    """

    INDEFINITE_KERNEL = (
        "Kernels that are not positive definite",
        "The kernel {kernel!r} is not positive definite, which {subject} needs.",
    )
    TREND = ("A `trend`", "A trend cannot be fitted by {subject}.")
    PRECOMPUTED_KERNEL = ("A precomputed kernel", "The kernel is precomputed, but {subject} needs features.")
    KERNEL_WITHOUT_MAP = (
        "Kernels with no explicit feature map, such as rbf",
        "The kernel {kernel!r} has no explicit features, but {subject} needs the linear kernel or a FeatureMap.",
    )
    KERNEL_WITHOUT_DISTANCE = (
        "Kernels with no term of distance, such as linear",
        "The kernel {kernel!r} has no distance that {subject} can divide these rows by; rbf, laplacian, matern and "
        "periodic kernels have one, on up to 2,048 features.",
    )
    GLOBE = (
        "Distances on the globe",
        "Distances on the globe (coordinates='lonlat') cannot be followed by {subject}.",
    )
    KERNEL_WITHOUT_SPECTRUM = (
        "Kernels with no spectrum, such as a sum with a linear term",
        "The kernel {kernel!r} has no spectrum, which {subject} needs; rbf, laplacian, matern and periodic kernels "
        "have one, as do their sums and products.",
    )
    OTHER_LOSSES = ("Losses other than the squared", "The loss is {loss!r}, but {subject} fits only the squared loss.")
    REPEATED_FITS = ("Tuning and learning curves", "Several fits are needed here, but {subject} serves one fit.")
    WEIGHTS_PER_TARGET = (
        "`weights_per_target`",
        "Each target weighs the kernel's terms for itself (weights_per_target), which {subject} cannot do.",
    )
    ZERO_PENALTY = ("A penalty of zero", "The penalty is zero, but {subject} needs one above zero.")
    DEVIATIONS = ("`predict_std`", "Standard deviations need a posterior, and {subject} keeps none.")
    ADDED_ROWS = ("`partial_fit`", "Rows cannot be added later, because {subject} keeps no sums to add them to.")
    ADDED_ROWS_OF_ANY_LOSS = (
        "`partial_fit` for classes and other losses",
        "Rows can be added only to a regression with the squared loss, unless the model is local; not with {subject}.",
    )
    TREND_AND_ADDED_ROWS = (
        "`partial_fit` with a `trend`",
        "Rows cannot be added to a model with a trend, because {subject} keeps no sums of its terms.",
    )

    def __init__(self, label: str, refusal: str) -> None:
        self.label = label
        self.refusal = refusal


def needed_by(request: Request) -> frozenset[Capability]:
    """Return the capabilities without which the request cannot be fitted.

    ``DEVIATIONS`` is never among them, since a fit cannot know that they will be asked for.
    """
    shape, settings = request.shape, request.settings
    is_needed = {
        Capability.INDEFINITE_KERNEL: not shape.kernel.positive_definite,
        Capability.TREND: settings.trend is not None,
        Capability.PRECOMPUTED_KERNEL: shape.kernel.precomputed,
        Capability.KERNEL_WITHOUT_MAP: shape.map_width is None,
        Capability.KERNEL_WITHOUT_DISTANCE: shape.kernel.place_width == 0,
        Capability.GLOBE: shape.kernel.on_globe,
        Capability.KERNEL_WITHOUT_SPECTRUM: shape.kernel.spectrum is None or settings.family.learned,
        Capability.OTHER_LOSSES: not settings.is_ridge,
        Capability.REPEATED_FITS: shape.work.repeated or (shape.terms > 0 and request.distinct_penalties > 1),
        Capability.WEIGHTS_PER_TARGET: shape.work.bands > 0,
        Capability.ZERO_PENALTY: request.least_penalty == 0,
        Capability.ADDED_ROWS: request.rows_follow,
        Capability.ADDED_ROWS_OF_ANY_LOSS: request.rows_follow and (settings.classifies or not settings.is_ridge),
        Capability.TREND_AND_ADDED_ROWS: request.rows_follow and settings.trend is not None,
    }
    return frozenset(capability for capability, needed in is_needed.items() if needed)


@dataclass(frozen=True)
class Route:
    """One way in which a solver solves its system, and what that supports."""

    #: As a model's ``Facts`` record it. The exact solvers have one route each, which has no name.
    name: str | None
    supports: frozenset[Capability]

    def lacks(self, request: Request) -> list[Capability]:
        """Return what the request needs and this route does not support, in the order of ``Capability``."""
        missing = needed_by(request) - self.supports
        return [capability for capability in Capability if capability in missing]


@dataclass(frozen=True)
class Restriction:
    """A value of one of a solver's settings that serves only some kernels."""

    setting: str
    value: str
    serves: Callable[[Request], bool]
    #: The kernels that it serves, in words that complete "setting=value serves ...".
    scope: str

    def is_violated(self, request: Request) -> bool:
        return getattr(request.settings, self.setting) == self.value and not self.serves(request)
