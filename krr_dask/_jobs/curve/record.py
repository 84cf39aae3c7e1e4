"""curve.json, which marks a finished curve. The fields are the stored keys, and are never renamed."""

import json
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._formats.json_record import JsonRecord, Number
from krr_dask._types import Array
from krr_dask.errors import InputError

FORMAT = 1
#: The scores that fall to zero as a model gets better, the one to lead with first.
_ERRORS = ("pinball_loss", "poisson_deviance", "rmse", "mae", "log_loss")
#: The slope is that of so many of the largest sets.
_SLOPE_POINTS = 3


class Point(JsonRecord):
    """One training set's fit and test scores."""

    rows: int
    solver: str
    alpha: list[Number]
    converged: bool
    scores: dict[str, Number]


class Curve(JsonRecord):
    """The content of curve.json."""

    format: int
    version: str
    #: Digests of the data, of the settings, and of the sizes and how they are fitted.
    job: dict[str, str]
    targets: list[str]
    n_test: int
    #: Whether each set was scaled, tuned and given centres apart, and whether the job tunes at all.
    separate: bool
    tuned: bool
    #: In rising order of rows.
    points: list[Point]
    notes: list[str]

    @property
    def converged(self) -> bool:
        return all(point.converged for point in self.points)

    @property
    def rows(self) -> Array:
        return np.array([point.rows for point in self.points], float)

    def scores(self) -> dict[str, Array]:
        """Return each score at every size, with NaN where a set has none."""
        names = dict.fromkeys(name for point in self.points for name in point.scores)
        return {name: np.array([point.scores.get(name) for point in self.points], float) for name in names}

    def errors(self) -> dict[str, Array]:
        """Return the scores that fall to zero as a model gets better, the one to lead with first."""
        scores = self.scores()
        wrong = {"error_rate": 1 - scores["accuracy"]} if "accuracy" in scores else {}
        return wrong | {name: scores[name] for name in _ERRORS if name in scores}

    def power_law(self, errors: Array) -> tuple[float, Array, Array] | None:
        """Fit a line on logarithmic axes to the largest sets, and return its slope, their rows and its values there."""
        rows = self.rows[-_SLOPE_POINTS:]
        last = errors[-_SLOPE_POINTS:]
        if len(rows) < 2 or not np.all(last > 0):
            return None
        line = np.polyfit(np.log(rows), np.log(last), 1)
        return float(line[0]), rows, np.exp(np.polyval(line, np.log(rows)))

    def verdict(self) -> str | None:
        """Return a sentence on what doubling the rows does to the error, or None if no slope can be fitted."""
        name, errors = next(iter(self.errors().items()))
        if (law := self.power_law(errors)) is None:
            return None
        slope, rows, _ = law
        return (
            f"From {rows[0]:,.0f} to {rows[-1]:,.0f} rows, each doubling {'lowers' if slope <= 0 else 'raises'} the "
            f"{name.replace('_', ' ')} by {abs(1 - 2**slope):.0%} (slope {slope:.2f})."
        )

    def columns(self) -> dict[str, list[Any]]:
        """Return the columns of the curve's table. ``alpha`` is the median over the targets."""
        return (
            {"rows": [point.rows for point in self.points]}
            | {name: values.tolist() for name, values in self.scores().items()}
            | {"alpha": [float(np.median(np.array(point.alpha, float))) for point in self.points]}
            | {name: [getattr(point, name) for point in self.points] for name in ("solver", "converged")}
        )


def write_curve(file: Location, curve: Curve) -> None:
    file.write(f"{json.dumps(curve.to_json(), indent=2, ensure_ascii=False)}\n".encode(), durable=True)


def read_curve(file: Location) -> Curve | None:
    """Read a curve, or return None if the file is absent or damaged."""
    try:
        stored = json.loads(file.read())
        later = isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT
        curve = None if later else Curve.model_validate(stored)
    except (FileNotFoundError, ValueError):
        return None
    if later:
        raise InputError(f"{file} has format {stored['format']}, from a later release. Upgrade krr_dask.")
    return curve
