"""Scoring a job's model and its baselines on the test rows, and calibrating intervals on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._formats.json_record import plain
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.predict.spool import prediction_columns
from krr_dask._jobs.report.baselines import Baselines
from krr_dask._jobs.report.comparison import baseline_scores, compare
from krr_dask._jobs.report.intervals import Margins, calibration_warning, conformal_margins, coverage_warning
from krr_dask._jobs.report.metrics import Scored, model_metrics, single_scores, take_sample
from krr_dask._jobs.report.repeats import repeats_text
from krr_dask._jobs.report.summary import Comparison, NewRows
from krr_dask._jobs.report.tested_rows import TestedRows
from krr_dask._jobs.report.verdicts import shortfall_warning
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._storage.manifest import Interval, ScaledInterval
from krr_dask._tables.cells import note


@dataclass(frozen=True)
class HeldOutScores:
    """The model's and the baselines' scores, all from one set of rows. They are empty if no row has weight."""

    test: dict[str, Any] = field(default_factory=dict)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    comparison: dict[str, Comparison] = field(default_factory=dict)


def _has_intervals(model: Model, level: float | None) -> bool:
    return level is not None and model.classes is None and model.settings.loss_traits.central


def learned_interval(model: Model, level: float | None) -> Interval | None:
    """Return a learned kernel's interval. It is in units of the spread, and comes from rows that the fit held out."""
    spread = model.part(ConformalScale)
    if level is None or spread is None or not _has_intervals(model, level) or not spread.serves(level):
        return None
    return Interval(level=level, margin=spread.margin(level).tolist())


class Evaluation:
    """A model's scores, intervals and predictions on the test rows."""

    def __init__(
        self, context: Context, model: Model, dataset: Dataset, baselines: Baselines, level: float | None
    ) -> None:
        self._model = model
        self.baselines = baselines
        self._targets = dataset.targets
        self._rows = TestedRows(context, model, dataset, baselines, _has_intervals(model, level))
        self._margins: Margins | None = None
        #: What the stored model keeps.
        self.interval = learned_interval(model, level)
        self.scaled_interval: ScaledInterval | None = None
        with context.progress.stage("metrics"):
            sample = take_sample(self._rows, self._rows.count)
            if self.interval is not None:
                self._margins = Margins.fixed(np.array(self.interval.margin, float))
            elif level is not None and _has_intervals(model, level) and model.part(ConformalScale) is None:
                self._calibrate(sample, level)
            sample = self._with_coverage(sample)
            warning = self.interval and coverage_warning(sample, self.interval.level)
            if warning:
                note(warning)
            self.scores = self._scores(self._all_rows, sample)
            #: The part of the sample that the report's figures need.
            self.sample = Scored(sample.f, sample.y, sample.w, covered=sample.covered)
            del sample
            self.new_rows = self._new_row_scores()
            self.repeats = self._rows.repeats
            self.digest = self._rows.digest()
        self._warn()

    def _calibrate(self, sample: Scored, level: float) -> None:
        """Find the conformal margins.

        That of one width is kept even beside a scaled one, for predictions that have no room for deviations.
        """
        errors = self._model.errors(sample.f, sample.y)
        self._margins = conformal_margins(errors, sample, level)
        if self._margins is None:
            return
        self.interval = Interval(level=level, margin=self._margins.whole.tolist())
        method = self._rows.deviation_method
        if method is not None and sample.scale is not None:
            self._margins = conformal_margins(errors / sample.scale, sample, level)
            assert self._margins is not None
            self.scaled_interval = ScaledInterval(deviations=method, margin=self._margins.whole.tolist())
        if warning := calibration_warning(sample, level):
            note(warning)

    def _with_coverage(self, rows: Scored) -> Scored:
        if self._margins is None:
            return rows
        return rows.replace(covered=self._model.errors(rows.f, rows.y) <= self._margins.half_widths(rows))

    def _all_rows(self) -> Iterator[Scored]:
        return map(self._with_coverage, self._rows)

    def _new_rows(self) -> Iterator[Scored]:
        for rows in self._all_rows():
            assert rows.repeated is not None
            if not rows.repeated.all():
                yield rows.take(~rows.repeated)

    def _scores(self, stream: Callable[[], Iterator[Scored]], sample: Scored) -> HeldOutScores:
        if len(sample) == 0:
            return HeldOutScores()
        test = model_metrics(self._model, stream(), sample, self._targets)
        baselines = baseline_scores(self._model, self.baselines, stream(), sample)
        return HeldOutScores(test, baselines, compare(self._model, self.baselines, sample, test, baselines))

    def _new_row_scores(self) -> NewRows | None:
        """Score the rows that repeat no training row, if they are some but not all."""
        count = self._rows.count - self._rows.repeats
        if count in (0, self._rows.count):
            return None
        scores = self._scores(self._new_rows, take_sample(self._new_rows(), count))
        if not scores.test:
            return None
        return NewRows.model_validate(plain(vars(scores) | {"n_test": count, "test": single_scores(scores.test)}))

    def _warn(self) -> None:
        if not self.scores.test:
            note("No test row has weight, so there are no test metrics.")
            return
        if self.repeats:
            rest = "So the scores say nothing of rows with other features."
            if self.new_rows:
                rest = f"The other {self.new_rows.n_test:,} are also scored alone, as a guide to new rows."
            note(f"{repeats_text(self.repeats, self._rows.count)} {rest}")
        warning = shortfall_warning(self.scores.comparison, "the test rows")
        if warning is None and self.new_rows:
            rows = f"the {self.new_rows.n_test:,} test rows that repeat no training row"
            warning = shortfall_warning(self.new_rows.comparison, rows)
        if warning:
            note(warning)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of ``tables``."""
        return self._rows.count, next(self.tables()).num_columns

    def _actual_columns(self, rows: Scored) -> dict[str, Any]:
        if self._model.classes is not None:
            codes = rows.y[:, 0].astype(np.intp)
            return {"actual": pa.array(self._model.classes[codes], mask=codes < 0)}
        names = ["actual"] if len(self._targets) == 1 else [f"actual_{name}" for name in self._targets]
        return dict(zip(names, rows.y.T, strict=True))

    def tables(self) -> Iterator[Any]:
        """Yield the identifiers, the actual targets, and the prediction columns."""
        for rows, ids in self._rows.with_ids():
            half_widths = None if self._margins is None else self._margins.half_widths(rows)
            columns = self._actual_columns(rows)
            columns |= prediction_columns(Predictor(self._model), self._targets, rows.f, half_widths)
            copied = {f"id_{name}" if name in columns else name: ids[name] for name in ids.column_names}
            yield pa.table(copied | columns)
