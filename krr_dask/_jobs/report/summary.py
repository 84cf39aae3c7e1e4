"""metrics.json. The fields of these records are the stored keys, so they are never renamed."""

import io
import json
from typing import Any

from krr_dask._data.location import Location
from krr_dask._formats.facts import FitSummary, JsonRecord, Number
from krr_dask._storage.manifest import Interval
from krr_dask.errors import InputError

FORMAT = 1


class PlanSummary(JsonRecord):
    memory: Number
    worker_memory: Number
    disk: Number
    passes: int
    seconds: Number


class Summary(FitSummary):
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
    plan: PlanSummary
    fit_seconds: float
    total_seconds: float
    stage_seconds: dict[str, float]
    #: The scores by name; which there are depends on the task and the loss.
    test: dict[str, Any] = {}
    notes: list[str]
    #: The scores of a constant and a linear model, and each input column's share of the model's variation.
    baselines: dict[str, dict[str, Number]] = {}
    importances: dict[str, Number] = {}

    @property
    def scores(self) -> dict[str, float]:
        return {name: value for name, value in self.test.items() if isinstance(value, float)}


def write_summary(file: Location, summary: Summary) -> None:
    # json.dumps would hold each cell of a confusion matrix as a string of its own.
    with io.TextIOWrapper(buffer := io.BytesIO(), "utf-8", newline="") as text:
        json.dump(summary.to_json(), text, indent=2, ensure_ascii=False)
        print(file=text, flush=True)
        file.write(buffer.getvalue(), durable=True)


def read_summary(file: Location) -> Summary:
    """Raises ``ValueError`` if the file is damaged."""
    stored = json.loads(file.read())
    if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise InputError(f"{file} has format {stored['format']}, from a later release. Upgrade krr_dask.")
    return Summary.model_validate(stored)
