"""What a model holds beside its basis and coefficients. Each part is stored as arrays under the keys that it names."""

from dataclasses import dataclass
from typing import ClassVar

from krr_dask._records import Record, stored
from krr_dask._types import Array


@dataclass(frozen=True)
class Part(Record):
    """Arrays that belong together. A model has at most one part of each class."""

    #: The first model format whose readers know it.
    first_format: ClassVar[int] = 1
    #: Whether it serves only deviations and added rows, so that a plain prediction need not read it.
    is_optional: ClassVar[bool] = False
    #: Whether it stays as it is when rows are added.
    outlives_added_rows: ClassVar[bool] = False


@dataclass(frozen=True)
class RowWeights(Part):
    """The weight of each training row of an exact model."""

    values: Array = stored("weights")


@dataclass(frozen=True)
class LinearCoefficients(Part):
    """The coefficients of the features themselves, for a linear kernel that was solved in another basis."""

    values: Array = stored("linear")


@dataclass(frozen=True)
class FeatureGram(Part):
    """``Phi' W Phi`` of whitened features, and how those follow from the basis."""

    is_optional = True

    gram: Array = stored("gram")
    #: The factor on every basis function, as an array of one number.
    amplitude: Array = stored("amplitude")
    #: ``sum(w)`` followed by ``Phi' w``, if there is an intercept.
    sums: Array | None = stored("feature_sums", None)
    #: For Nyström: the centres that are used, and the triangle that whitens them.
    kept: Array | None = stored("kept", None)
    whitener: Array | None = stored("whitener", None)


@dataclass(frozen=True)
class TrendUncertainty(Part):
    """What the trend adds to the variance of a model of features: the squared norm of a few functions of the row.

    Those functions are ``[1, terms] @ by_terms - basis @ by_basis``. The last two axes of both arrays count the
    distinct penalties and the functions.
    """

    first_format = 3
    is_optional = True

    by_terms: Array = stored("trend_root_terms")
    by_basis: Array = stored("trend_root_basis")


@dataclass(frozen=True)
class Importances(Part):
    """Each input column's share of the predictions' response to permuting it."""

    first_format = 2
    outlives_added_rows = True

    shares: Array = stored("importances")
