"""What ``evaluate`` finds. The fields of these records are the keys of its JSON, so they are never renamed."""

from typing import Any

from krr_dask._formats.json_record import JsonRecord, Number
from krr_dask._jobs.report.metrics import single_scores
from krr_dask._jobs.report.summary import Verdict

FORMAT = 1


class Difference(JsonRecord):
    """The model against another one, on the rows that both can predict."""

    path: str
    #: The other model's scores on all the rows that it can predict.
    test: dict[str, Any]
    n_test: int
    score: str
    model: Number
    other: Number
    #: The model's score less the other's, and the ends of its 95% confidence interval.
    difference: Number
    lower: Number
    upper: Number
    #: The column whose groups counted as the independent units, if rows did not.
    group: str | None
    verdict: Verdict


class Drift(JsonRecord):
    """How far a column's distribution lies from its training one, from zero to one, and whether that counts."""

    distance: float
    drifted: bool


class Checked(JsonRecord):
    requirement: str
    value: Number
    met: bool


class Findings(JsonRecord):
    format: int
    model: str
    data: str
    n_test: int
    dropped_rows: int
    #: The scores, as a job's metrics have them; and the level of the intervals whose coverage is among them.
    test: dict[str, Any]
    level: float | None
    against: Difference | None
    #: By column, the farthest first.
    drift: dict[str, Drift]
    requirements: list[Checked]
    passed: bool
    notes: list[str]

    @property
    def scores(self) -> dict[str, float]:
        return single_scores(self.test)

    @property
    def drifted(self) -> dict[str, float]:
        return {name: drift.distance for name, drift in self.drift.items() if drift.drifted}
