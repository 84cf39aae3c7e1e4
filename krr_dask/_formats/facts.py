"""How a fit went, as a model and a job's metrics store it. The fields are the stored keys, and are never renamed."""

from typing import Any

from krr_dask._formats.field import Field
from krr_dask._formats.json_record import JsonRecord, Number

#: The ``cv`` of a tuning that held no rows out.
BY_LIKELIHOOD = "the likelihood"


class Tuning(JsonRecord):
    metric: str
    cv: str
    #: With a scale for each feature: its spread over that scale.
    relevance: list[Number] | None = None
    #: A list for each column, with an entry for each candidate; and the width that won.
    results: dict[str, list[Any]]
    width: dict[str, Any]
    #: If the likelihood alone chose: its logarithm, and how it was computed.
    log_likelihood: Number = None
    likelihood: str | None = None


class TreeCheck(JsonRecord):
    """How a tree's sums were held to the tolerance."""

    #: The accuracy that was needed, and so the most proxies along one side of a box.
    digits: int
    order: int
    #: The rows that were also summed directly, and the error that they showed, over the error allowed.
    rows: int
    error: Number

    @property
    def text(self) -> str:
        return f"a tree of order {self.order}, checked against direct sums on {self.rows:,} rows"


class Profile(JsonRecord):
    """What the training rows with weight were like. Each list but the last has an entry for each feature."""

    #: The least and the greatest value among all the rows.
    lows: list[float]
    highs: list[float]
    #: The size of the uniform sample that the rest is from.
    sample_rows: int
    means: list[Number]
    deviations: list[Number]
    #: The distinct values at every twentieth of the sample, and the share of the sample at or below each.
    quantiles: list[list[float]]
    shares: list[list[float]]
    #: For a model that does not hold its training rows: quantiles of their remoteness, which novelty is ranked by.
    remoteness: list[Number] | None = None


class Roles(JsonRecord):
    """The names of the training table's columns that were not features, as far as they are known."""

    targets: list[str] = []
    weight: str | None = None
    group: str | None = None
    noise_variance: str | None = None


class FitSummary(JsonRecord):
    """The facts that a job's metrics repeat."""

    solver: str
    route: str | None
    tiles: str | None
    reason: str
    approximate: bool
    n_components: int | None
    n_train: int
    converged: bool
    iterations: int
    resumed_from: int
    preconditioner_rank: int
    tuning: Tuning | None = None
    #: Of the cg solver. Without a check, its sums were direct.
    preconditioner: str | None = None
    tree_check: TreeCheck | None = None
    #: Of a ridge model with a given kernel of distance on a few features.
    field: Field | None = None


class Facts(FitSummary):
    alpha: list[Number]
    residual: list[Number]
    duality_gap: list[Number]
    history: list[Number]
    #: Earlier releases stored neither, and a model of very many features has no profile.
    profile: Profile | None = None
    roles: Roles | None = None
    #: Whether the rows had known noise, whose weights hold only for the model's signal variance.
    known_noise: bool = False
