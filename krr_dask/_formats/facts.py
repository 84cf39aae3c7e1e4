"""How a fit went, as a model and a job's metrics store it. The fields are the stored keys, and are never renamed."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict

#: JSON cannot spell NaN or infinity, so they are stored as null.
Number = float | None
#: The ``cv`` of a tuning that held no rows out.
BY_LIKELIHOOD = "the likelihood"


def plain(value: Any) -> Any:
    """JSON data without NaN or infinity."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonRecord(BaseModel):
    """Keys that a later release added are passed over, unless a record forbids them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_json(self) -> dict[str, Any]:
        """Without the optional keys that were not given."""
        return plain(self.model_dump(exclude_unset=True))


class Tuning(JsonRecord):
    metric: str
    cv: str
    #: With a scale for each feature: its spread over that scale.
    relevance: list[Number] | None = None
    #: A list for each column, with an entry for each candidate; and the width that won.
    results: dict[str, list[Any]]
    width: dict[str, Any]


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


class Facts(FitSummary):
    alpha: list[Number]
    residual: list[Number]
    duality_gap: list[Number]
    history: list[Number]
