"""metrics.json. The fields of these records are the stored keys, so they are never renamed."""

import io
import json
from typing import Any, Literal

from krr_dask._data.location import Location
from krr_dask._formats.facts import FitSummary
from krr_dask._formats.json_record import JsonRecord, Number
from krr_dask._storage.manifest import Interval, ScaledInterval
from krr_dask.errors import InputError

FORMAT = 1


class PlanSummary(JsonRecord):
    """The plan's estimates, in bytes and seconds."""

    memory: Number
    worker_memory: Number
    disk: Number
    passes: int
    seconds: Number


Verdict = Literal["better", "tie", "worse"]


class Comparison(JsonRecord):
    """The model against one baseline, by the score that suits its loss."""

    score: str
    model: Number
    baseline: Number
    #: The standard error of the difference between the two.
    standard_error: Number
    verdict: Verdict


class NewRows(JsonRecord):
    """The scores on just the test rows that repeat no training row."""

    n_test: int
    test: dict[str, Number]
    baselines: dict[str, dict[str, Number]]
    comparison: dict[str, Comparison]

    @property
    def scores(self) -> dict[str, float]:
        return {name: value for name, value in self.test.items() if value is not None}


class JobSummary(FitSummary):
    """The content of metrics.json."""

    format: int
    version: str
    #: Digests of the data and of the settings.
    job: dict[str, str]
    alpha: Number | list[Number]
    residual: Number
    duality_gap: Number
    gamma: Number
    length_scale: Any
    n_features: int
    n_test: int
    dropped_rows: int
    filled_rows: int
    interval: Interval | None
    scaled_interval: ScaledInterval | None = None
    plan: PlanSummary
    #: The runs that the job took. The times are those of all of them.
    runs: int = 1
    fit_seconds: float
    total_seconds: float
    stage_seconds: dict[str, float]
    #: The scores by name; which there are depends on the task and the loss.
    test: dict[str, Any] = {}
    notes: list[str]
    #: The scores of a constant and a linear model, and each input column's share of the model's variation.
    baselines: dict[str, dict[str, Number]] = {}
    importances: dict[str, Number] = {}
    comparison: dict[str, Comparison] = {}
    #: The training rows that the baselines were fitted on.
    baseline_rows: int | None = None
    #: A digest of the test rows' targets and weights.
    test_rows: str | None = None
    #: The test rows that have the features of a training row, and the scores without them.
    repeated_test_rows: int | None = None
    new_rows: NewRows | None = None

    @property
    def scores(self) -> dict[str, float]:
        return {name: value for name, value in self.test.items() if isinstance(value, float)}


def write_summary(file: Location, summary: JobSummary) -> None:
    # json.dumps would hold each cell of a confusion matrix as a separate string.
    buffer = io.BytesIO()
    with io.TextIOWrapper(buffer, "utf-8", newline="") as text:
        json.dump(summary.to_json(), text, indent=2, ensure_ascii=False)
        print(file=text, flush=True)
        file.write(buffer.getvalue(), durable=True)


def read_summary(file: Location) -> JobSummary:
    """Read metrics.json, and raise ``ValueError`` if it is damaged."""
    stored = json.loads(file.read())
    if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise InputError(f"{file} has format {stored['format']}, from a later release. Upgrade krr_dask.")
    return JobSummary.model_validate(stored)
