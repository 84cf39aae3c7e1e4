"""One model's pass over the labelled rows, and its scores."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from krr_dask._data.checks import nearest
from krr_dask._data.location import Location
from krr_dask._formats.facts import Roles
from krr_dask._ingest.sample import share_in_window
from krr_dask._jobs.evaluation import drift
from krr_dask._jobs.evaluation.labels import FEATURES, GROUP, TARGETS, WEIGHT, Labels, matrix_of, roles_of
from krr_dask._jobs.predict.deviations import ScaledPredictor
from krr_dask._jobs.predict.known_noise import KnownVariances, known_in
from krr_dask._jobs.predict.matching import match_columns, named_coding
from krr_dask._jobs.predict.opening import open_predictor, open_table
from krr_dask._jobs.predict.reading import Reader, predict_rows
from krr_dask._jobs.predict.spool import USABLE, Spool
from krr_dask._jobs.report.evaluate import learned_interval
from krr_dask._jobs.report.metrics import Scored, model_metrics, take_sample
from krr_dask._model.conformal import DEFAULT_LEVEL, ConformalScale
from krr_dask._model.novelty import known_profile
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import Context, digest
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.window import Window
from krr_dask._types import Array
from krr_dask.errors import InputError


@dataclass(frozen=True)
class LabelledData:
    """A file, how to read it, and which of its rows and columns score a model."""

    location: Location
    dialect: Dialect
    window: Window
    roles: Roles


def _with_weight(rows: Scored) -> Scored:
    return rows.take(rows.w > 0)


class Candidate:
    """A stored model and the labelled data, checked against each other."""

    def __init__(
        self,
        context: Context,
        location: Location,
        data: LabelledData,
        report: Location | None,
        spare: float,
        trust: bool,
    ) -> None:
        self.location = location
        self._spare = spare
        self._predictor, manifest = open_predictor(context.budget, spare, location, trust, False, False)
        self.model = model = self._predictor.model
        interface = manifest.interface
        trained_on = roles_of(manifest, location).targets
        if sorted(trained_on) == sorted(data.roles.targets):  # they go by name
            data = replace(data, roles=data.roles.model_copy(update={"targets": trained_on}))
        self.targets = interface.targets or data.roles.targets
        interval = interface.interval
        if interval is None and interface.job is None:  # it was fitted in Python
            interval = learned_interval(model, DEFAULT_LEVEL)
            self._predictor = replace(self._predictor, spread=model.part(ConformalScale))
        self.level = None if interval is None else interval.level
        in_use = interface.scaled_interval if isinstance(self._predictor, ScaledPredictor) else interval
        self._margin = None if in_use is None else np.array(in_use.margin, float)
        self.coding = named_coding(interface)
        self.profile = known_profile(context, model)
        self._table = table = open_table(
            data.location, report, interface, data.roles.targets, data.dialect, context.budget.driver, data.window
        )
        sampled = drift.sample_size(model.features) / max(share_in_window(table) * table.row_count(), 1)
        width = 1 if model.classes is not None else len(model.intercept)
        self._labels = Labels(data.roles, model.classes, width, sampled if self.profile else 0.0)
        self._require_labels(data.roles)
        labelled = [table.header.names[table.header.position(name)] for name in self._labels.names]
        coding = match_columns(interface, model.features, table, list(dict.fromkeys(labelled)))
        known = KnownVariances.of(model, table, isinstance(self._predictor, ScaledPredictor))
        others = [*self._labels.names, *table.window.columns, *([known.name] if known else [])]
        names = list(dict.fromkeys([*(column.name for column in coding.columns), *others]))
        table.require(names)
        ranges = None if self.profile is None else Ranges.of(model, self.profile, self.coding)
        annotators = (self._labels, known) if known else (self._labels,)
        self._reader = replace(Reader.of(coding, names, [], self._predictor, ranges), annotators=annotators)
        self._identity = [manifest.generation, self._predictor.width, asdict(data.dialect), data.roles.to_json()]
        self._spool: Spool

    def _require_labels(self, roles: Roles) -> None:
        header = self._table.header
        if self.model.classes is not None and len(roles.targets) > 1:
            raise InputError(f"A classifier has one target, but {roles.targets} were named. Give --target once.")
        for flag, name in [
            *(("target", name) for name in roles.targets),
            ("weight", roles.weight),
            ("group", roles.group),
        ]:
            if name is not None and not header.has(name):
                without = "" if flag == "target" else f", or do without by --{flag} ''"
                raise InputError(
                    f"{self._table.location} has no {flag} column {name!r}. {nearest(name, header.names)} "
                    f"Name another with --{flag}{without}."
                )

    def identity(self) -> str:
        """Return a digest of all that its spool depends on."""
        return digest(self._identity, self._table.fingerprint(self._reader.names), repr(self._table.window))

    def predict(self, context: Context, name: str, warns: bool) -> None:
        """Predict the rows that an earlier run has not, into a spool of this name."""
        self._spool = predict_rows(
            context, Spool(context, name), self._table, self._reader, self._predictor, self._spare
        )
        if warns:
            self._reader.report(self._spool)

    def all_rows(self) -> Iterator[Scored]:
        """Yield every row of the window. One that cannot be scored has NaN as its weight."""
        first = 0
        for values, table in self._spool:
            usable = table[USABLE].to_numpy()
            placed = np.zeros((len(usable), values.shape[1]))
            placed[usable] = values
            f, _, spread = self._predictor.split(placed)
            spread = self.model.with_known_noise(f, spread, known_in(table))
            y = matrix_of(table[TARGETS], self._labels.width)
            covered = None if self._margin is None else self.model.errors(f, y) <= self._margin * spread
            positions = np.arange(first, first + len(f), dtype=np.uint64)
            cluster = table[GROUP].to_numpy() if GROUP in table.column_names else positions
            yield Scored(f, y, np.where(usable, table[WEIGHT].to_numpy(), np.nan), cluster=cluster, covered=covered)
            first += len(f)

    def _scored_rows(self) -> Iterator[Scored]:
        return filter(len, map(_with_weight, self.all_rows()))

    def counts(self) -> tuple[int, int]:
        """Return the numbers of rows that are scored, and of those that lack a label or a prediction."""
        dropped = sum(int(np.isnan(rows.w).sum()) for rows in self.all_rows())
        return sum(map(len, self._scored_rows())), dropped

    def scores(self) -> tuple[dict[str, Any], Scored]:
        """Return the scores that a job would give, and the sample of rows for plots."""
        count = sum(map(len, self._scored_rows()))
        if count == 0:
            raise InputError(
                f"No row of {self._table.location} can be scored: each lacks its target, a weight above zero, or a "
                "feature that the model needs."
            )
        sample = take_sample(self._scored_rows(), count)
        return model_metrics(self.model, self._scored_rows(), sample, self.targets), sample

    def feature_sample(self) -> Array:
        return np.vstack([matrix_of(table[FEATURES], self.model.features) for _, table in self._spool])
