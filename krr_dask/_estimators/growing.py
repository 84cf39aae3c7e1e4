"""Adding rows to a fitted ridge model."""

import copy
from typing import Any, Self

from krr_dask._data import named
from krr_dask._data.arrays import is_lazy, large_blocks_explained, rows_from_arrays
from krr_dask._estimators import inputs
from krr_dask._estimators.base import KernelEstimator, working
from krr_dask._settings import OPERATIONAL, Settings
from krr_dask._training.growing import grown, require_growable


class Growing(KernelEstimator):
    _grows = True

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows: the model that ``fit`` would give on all so far, with the kernel, alpha, scaling and centres kept.

        The first call is ``fit``, on a route that can add rows. A failed call leaves the model as it was.
        """
        if not self.__sklearn_is_fitted__():
            X, y, sample_weight = (
                own if is_lazy(named.bare(own)) else copy.deepcopy(own) for own in (X, y, sample_weight)
            )
            approximates = getattr(self, "solver", None) in ("nystrom", "random_features")
            route = {"route": "gram"} if approximates and getattr(self, "route", "auto") == "auto" else {}
            return self._fit(X, y, sample_weight, **route)
        require_growable(self._model)
        inputs.require_targets(self, y)
        own = {name: value for name, value in self.get_params(deep=False).items() if name in OPERATIONAL}
        settings, given = Settings.checked(own), self._like_fitted(X, y, sample_weight)
        X, convert = self._coded(given["X"])
        with working(settings) as context:
            given = self._aligned(context, X, given, convert)
            rows = rows_from_arrays(given["X"], inputs.numbers(given["y"], "y"), inputs.weights(given["sample_weight"]))
            with large_blocks_explained(rows):
                model = grown(context, self._model, rows, {name: getattr(settings, name) for name in own})
        return self._adopt(model, self._interface | ({"job": {"rows": "added"}} if "job" in self._interface else {}))
