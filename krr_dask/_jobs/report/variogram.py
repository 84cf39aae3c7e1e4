"""Checks of a map's model: its variogram beside that of the data, and its errors over their predicted deviations."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._formats.field import Field
from krr_dask._jobs.dataset import Dataset
from krr_dask._jobs.report.charts import Series, plot
from krr_dask._jobs.report.maps import affordable_rows, predicted
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._space.globe import in_radians, in_space
from krr_dask._tiles.base import spans
from krr_dask._types import Array
from krr_dask.errors import InputError

#: So many of the sampled rows are each paired with all the others.
_ROWS, _ANCHORS, _ANCHORS_AT_ONCE = 20_000, 600, 20
LAGS, DIRECTIONS, _FEWEST_PAIRS = 14, 4, 10
_MOST_ERRORS = 10_000


@dataclass(frozen=True)
class Variogram(Record):
    #: What the directions are counted from and towards, and the unit of the lags.
    names: Array = stored("names")
    #: By direction and lag, with NaN where there are too few pairs: the pairs' mean distance, half their mean squared
    #: difference, and what the model expects of that.
    lags: Array = stored("lags")
    empirical: Array = stored("empirical")
    fitted: Array = stored("fitted")
    #: Some test rows' errors over the deviations of new observations.
    errors: Array | None = stored("errors", None)

    def _error_figure(self, errors: Array) -> str:
        densities, edges = np.histogram(np.clip(errors, -4.9, 4.9), 30, (-5, 5), density=True)
        middles = (edges[1:] + edges[:-1]) / 2
        normal = Series(middles, np.exp(-(middles**2) / 2) / np.sqrt(2 * np.pi), "guide", "standard normal")
        title = (
            f"Standardised errors of {len(errors):,} test rows: mean {errors.mean():.2f} and deviation "
            f"{errors.std():.2f}, where 0 and 1 are right"
        )
        return plot(
            title, "error over its predicted deviation", "density", [Series(middles, densities, "bars"), normal]
        )

    def figures(self, target: str) -> Iterator[str]:
        start, towards, unit = self.names.tolist()
        for number, (lags, empirical, fitted) in enumerate(zip(self.lags, self.empirical, self.fitted, strict=True)):
            if np.isfinite(lags).any():
                direction = f"{number * 180 // DIRECTIONS}° from {start} towards {towards}"
                title = f"Variogram of {target} less its trend, at {direction}"
                origin = Series(np.zeros(1), np.zeros(1), "guide")
                curves = [Series(lags, empirical, "marked", "data"), Series(lags, fitted, "line", "model"), origin]
                yield plot(title, unit, "semivariance", curves)
        if self.errors is not None and len(self.errors):
            yield self._error_figure(self.errors)


def _offsets(anchors: Array, others: Array, on_globe: bool) -> tuple[Array, Array, Array]:
    """Return for each pair of places its distance, and its two components in any common unit."""
    across, up = (others[:, axis] - anchors[:, axis, None] for axis in range(2))
    if not on_globe:
        return np.sqrt(across**2 + up**2), across, up
    x, z = (in_space(in_radians(places)) for places in (anchors, others))
    distances = np.sqrt(sum((z[:, axis] - x[:, axis, None]) ** 2 for axis in range(3)))
    return distances, (across - 360 * np.round(across / 360)) * np.cos(np.radians(anchors[:, 1:])), up


def _longest_lag(field: Field, places: Array, on_globe: bool) -> float:
    """Return a lag beyond the model's longest range, within the limits that the rows' extent sets."""
    extent = float(np.quantile(_offsets(places[:_ANCHORS_AT_ONCE], places, on_globe)[0], 0.99))
    ranges = [length or np.inf for term in field.terms for length in term.ranges[:2]]
    return float(np.clip(1.5 * max(ranges), extent / 20, extent / 2))


def semivariances(model: Model, block: Block, columns: list[int], longest: float, anchors: Array) -> list[Array]:
    """Return the mean distance, and the empirical and the fitted semivariance, of the anchors' pairs with all rows."""
    kernel, on_globe = model.kernel, bool(model.settings.coordinates)
    places = dense(block.X[:, columns])
    residuals = block.y[:, 0] - model.completed(block.X, np.zeros((len(block), len(model.alpha))))[:, 0]
    signal = model.signal_variance[0]
    variances = signal * (kernel.diagonal(block.X) + model.alpha[0] / block.w)
    if block.noise is not None:
        variances += block.noise
    sums = np.zeros((4, DIRECTIONS * LAGS))
    for part in spans(len(anchors), _ANCHORS_AT_ONCE):
        rows = anchors[part]
        distances, across, up = _offsets(places[rows], places, on_globe)
        pairs = np.nonzero((distances < longest) & (rows[:, None] != np.arange(len(block))))
        first, second = rows[pairs[0]], pairs[1]
        directions = np.round(np.arctan2(up[pairs], across[pairs]) / np.pi * DIRECTIONS).astype(np.intp) % DIRECTIONS
        bins = directions * LAGS + np.minimum(distances[pairs] / longest * LAGS, LAGS - 1).astype(np.intp)
        covariances = signal * kernel.tile(block.X[rows], block.X).matrix()[pairs]
        expected = (variances[first] + variances[second]) / 2 - covariances
        values = None, distances[pairs], (residuals[first] - residuals[second]) ** 2 / 2, expected
        sums += [np.bincount(bins, weights, sums.shape[1]) for weights in values]
    counts = np.where(sums[0] >= _FEWEST_PAIRS, sums[0], np.nan)
    return list((sums[1:] / counts).reshape(3, DIRECTIONS, LAGS))


def _on_fitted_scale(model: Model, block: Block) -> Block:
    """Return the rows that have weight, and whose targets any transform can take, after that transform."""
    transform = model.settings.transform
    block = block.relevant()
    return block if transform is None else transform.applied(block.take(block.y.min(axis=1) > transform.floor))


def _standardised_errors(context: Context, model: Model, dataset: Dataset) -> Array | None:
    with suppress(InputError):  # it has no posterior, or no room for one
        predictor = Predictor.of(model, True, context.budget, kriging=True)
        test = dataset.test and _on_fitted_scale(
            model, sample(context, dataset.test, affordable_rows(predictor, _MOST_ERRORS), 0)
        )
        if test:
            f, latent, _ = predictor.split(predicted(context, predictor, test.X))
            variances = model.signal_variance[0] * (latent[:, 0] ** 2 + model.alpha[0] / test.w)
            variances += 0 if test.noise is None else test.noise
            return (test.y[:, 0] - f[:, 0])[variances > 0] / np.sqrt(variances[variances > 0])
    return None


def make_variogram(context: Context, model: Model, dataset: Dataset) -> Variogram | None:
    """Return the checks of the first target of a model on the globe or on two features, or None for any other."""
    field, on_globe = model.facts.field, bool(model.settings.coordinates)
    if field is None:
        return None
    columns = [0, 1] if on_globe else sorted({feature for term in field.terms for feature in term.features})
    if len(columns) != 2 or dataset.coding.one_hot()[columns].any():
        return None
    block = _on_fitted_scale(model, sample(context, dataset.train.rows, _ROWS, 0))
    block = block.take(np.random.default_rng(0).permutation(len(block)))
    longest = _longest_lag(field, dense(block.X[:, columns]), on_globe) if len(block) else 0.0
    if not longest > 0:
        return None
    features = dataset.coding.feature_names()
    names = ["east", "north", "km"] if on_globe else [*(features[column] for column in columns), "distance"]
    lags, empirical, fitted = semivariances(model, block, columns, longest, np.arange(min(len(block), _ANCHORS)))
    return Variogram(np.array(names), lags, empirical, fitted, _standardised_errors(context, model, dataset))
