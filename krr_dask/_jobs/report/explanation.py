"""What a report says of any model: each column's importance, and the main columns' effects."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.report.charts import COLOURS, Series, bars, plot
from krr_dask._model.effects import affordable_rows, importances, outcomes, shuffled
from krr_dask._model.model import Model
from krr_dask._model.parts import Importances
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._tables.coding import Coding, cycles_of
from krr_dask._types import Array, Matrix, State

#: The sample of training rows has at most this many rows and values.
_ROWS, _VALUES = 20_000, 500_000
#: A model with more input columns, or features, than this is not taken apart.
_MOST_COLUMNS, _MOST_FEATURES = 200, 2000
#: Effects are drawn for so many columns, at so many values each, if they have this share of the importance.
_MAIN_COLUMNS, _POINTS, _LEAST_SHARE = 4, 16, 0.01


@dataclass(frozen=True)
class _Sweep:
    """Values to give some features in turn, and what they are called: numbers on an axis, or levels."""

    title: str
    axis: str
    ticks: Array
    features: list[int]
    values: Array


@dataclass(frozen=True)
class Explanation:
    #: Each column's importance, in falling order.
    importances: dict[str, float] = field(default_factory=dict)
    #: The figures of partial dependence, as HTML.
    effects: list[str] = field(default_factory=list)

    def to_state(self) -> State:
        return {"json": json.dumps(asdict(self))}

    @classmethod
    def from_state(cls, state: State) -> "Explanation":
        return cls(**json.loads(state["json"]))


def _cycle_sweeps(name: str, features: list[int], X: Array) -> Iterator[_Sweep]:
    """Yield a sweep for each of a date's cycles that varies among the rows."""
    hours = np.arange(24.0)
    weekdays = np.arange(7.0)
    days = np.linspace(0, 365, _POINTS)
    for cycle, axis, ticks, at, part in (
        ("time of day", "hour", hours, hours / 24, slice(0, 2)),
        ("weekday", "days since Monday", weekdays, weekdays + 4, slice(2, 3)),
        ("season", "day of the year", days, days, slice(3, 5)),
    ):
        if np.ptp(X[:, features[part]], axis=0).max() > 0.1:
            yield _Sweep(f"{name}, {cycle}", axis, ticks, features[part], cycles_of(at)[:, part])


def _sweeps(coding: Coding, name: str, features: list[int], X: Array) -> Iterator[_Sweep]:
    """Yield the sweeps of one column: through its commonest levels, or through its quantiles and any cycles."""
    kinds = {column.name: column.kind for column in coding.columns}
    first = features[0]
    if kinds.get(name) == "text":
        shown = np.sort(np.argsort(-X[:, features].sum(axis=0), kind="stable")[:_POINTS])
        feature_names = np.array(coding.feature_names())[features][shown]
        levels = np.array([feature_name[len(name) + 1 :] for feature_name in feature_names])
        yield _Sweep(name, "", levels, features, np.eye(len(features))[shown])
    elif kinds.get(name) != "vector":
        values = np.unique(np.quantile(X[:, first], np.linspace(0.01, 0.99, _POINTS), method="nearest"))
        origin = np.floor(values[0]) if kinds.get(name) == "date" and 24 < abs(values[-1]) < 1e6 else 0
        axis = f"days since {np.datetime64(int(origin), 'D')}" if origin else name
        swept = features[:2] if first in coding.flags else features[:1]  # with its flag for a gap, which is cleared
        yield _Sweep(name, axis, values - origin, swept, np.outer(values, np.eye(len(swept))[0]))
        if first in coding.cycles:
            yield from _cycle_sweeps(name, features[len(swept) :], X)


def _effect(model: Model, targets: list[str], sweep: _Sweep, means: Array) -> str:
    """Return the figure of one sweep. ``means`` has a row for each of its values, and a column for each output."""
    title = f"Effect of {sweep.title}"
    what = f"mean predicted {targets[0]}"
    labels = [""]
    if model.classes is not None:
        what = "mean probability" if model.has_probabilities else "mean score"
        labels = list(map(str, model.classes))
        if len(labels) == 2 or not sweep.axis:
            what = f"{what} of {labels[-1]}"
            labels = [""]
            means = means[:, -1:]
    if not sweep.axis:
        return bars(f"{title}: {what}", dict(zip(sweep.ticks.tolist(), means[:, 0].tolist(), strict=True)))
    lines = zip(means.T, labels[: len(COLOURS)], strict=False)
    return plot(title, sweep.axis, what, [Series(sweep.ticks, line, "marked", label) for line, label in lines])


def _effects(context: Context, model: Model, dataset: Dataset, pool: Matrix, main: dict[str, list[int]]) -> list[str]:
    """Return figures of partial dependence (Friedman, 2001).

    That is the mean outcome when every row is given the same value of one column.
    """
    X = dense(pool[:2000])
    figures = []
    sweeps = [sweep for name, features in main.items() for sweep in _sweeps(dataset.coding, name, features, X)]
    few = X[: min(200, affordable_rows(model, sum(len(sweep.ticks) for sweep in sweeps) or 1))]
    for sweep in sweeps:
        found = outcomes(context, model, few, ((sweep.features, values) for values in sweep.values))
        figures.append(_effect(model, dataset.targets, sweep, np.array([outcome.mean(axis=0) for outcome in found])))
    return figures


def _has_few_features(model: Model) -> bool:
    return not model.kernel.traits.precomputed and model.features <= _MOST_FEATURES


def training_sample(context: Context, model: Model, dataset: Dataset) -> Block:
    """Draw the rows that the baselines and the explanation use. They come without features if those are too many."""
    rows = dataset.train.rows
    features = model.features
    if not _has_few_features(model):
        rows = rows.map(Block.without_features)
        features = 0
    return sample(context, rows, min(_ROWS, _VALUES // (features + len(model.intercept))), 1)


def explained(context: Context, model: Model, dataset: Dataset, train: Block) -> Explanation:
    """Return the columns' importances and the main columns' effects. ``train`` is the ``training_sample``."""
    groups = dataset.coding.groups()
    known = model.part(Importances)
    if not _has_few_features(model) or (known is None and len(groups) > _MOST_COLUMNS):
        return Explanation()
    pool = shuffled(train)
    shares = known.shares if known else importances(context, model, pool, list(groups.values()))
    ranked = dict(sorted(zip(groups, shares.tolist(), strict=True), key=lambda pair: -pair[1]))
    main = {name: groups[name] for name in list(ranked)[:_MAIN_COLUMNS] if ranked[name] >= _LEAST_SHARE}
    return Explanation(ranked, _effects(context, model, dataset, pool, main))
