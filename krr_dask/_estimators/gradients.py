"""Gradients of a regression's predictions."""

from functools import partial
from typing import Any

import numpy as np

from krr_dask._estimators.availability import available_with, require_gradient
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.signatures import RowValues
from krr_dask._model.predict import Gradients
from krr_dask._types import Array


def _by_column(features: list[int | None], outputs: int, flat: bool, values: Array) -> Array:
    """Return the slopes by input column. ``features`` has each column's feature, or None if it has no slope."""
    slopes = values.reshape(len(values), -1, outputs)[:, [feature or 0 for feature in features]]
    slopes[:, [feature is None for feature in features]] = np.nan
    return slopes[:, :, 0] if flat else slopes


class Differentiable(KernelEstimator):
    """An estimator whose predictions have a gradient."""

    @available_with(require_gradient)
    def predict_gradient(self, X: Any) -> RowValues:
        """Return the prediction's slopes in your units, of shape (rows, features) or (rows, features, targets).

        At a kink it is the mean of the two sides'. A text column has NaN, and a date the slope of a day with its
        cycles held still. The result is lazy for Dask or Zarr input. The method is absent for a precomputed kernel, a
        ``FeatureMap`` and a kernel of your own.
        """
        model = self._fitted_model()
        model.require_gradient()
        features: list[int | None] = list(range(model.features))
        if self._service.coding is not None:
            features = self._service.coding.features_by_input()
        shaped = partial(_by_column, features, len(model.intercept), self._interface["flat"])
        return self._applied(
            self._rows_to_predict(X), lambda context: Gradients.of(model, False, context.budget), shaped
        )
