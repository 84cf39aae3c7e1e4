"""From a stored model back to a fitted estimator."""

import os
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._estimators import auto, convex, convex_tuned, ridge
from krr_dask._specs import build
from krr_dask._storage.manifest import newer
from krr_dask._storage.model_reading import open_model

_MODULES = ridge, convex, convex_tuned, auto


def load_model(
    path: "str | os.PathLike[str]", *, trust: bool = False, storage_options: dict[str, Any] | None = None
) -> Any:
    """Open a model that ``save`` or a job wrote, as a fitted estimator.

    A job's model also holds its column coding, and predicts from a raw data frame. Training rows above
    256 MB stay in storage and are read as they are needed.

    Parameters
    ----------
    path : path or URL
    trust : bool
        Allow importing a user's kernel or loss that the model names, which runs that module's code.
    storage_options : dict, optional
        Passed to fsspec.
    """
    location = Location.of(path, storage_options)
    model, manifest = open_model(location, trust)
    interface = manifest.interface
    kind: Any = next(vars(own)[interface.estimator] for own in _MODULES if interface.estimator in vars(own))
    if unknown := sorted(interface.parameters.keys() - set(kind._get_param_names())):
        raise newer(location, manifest.written_by, f"the parameter {unknown[0]!r}")
    parameters = {name: value for name, value in model.settings if name in kind._get_param_names()}
    by_name = {"kernel": build(interface.parameters["kernel"], trust)} if "kernel" in interface.parameters else {}
    estimator = kind(**parameters | interface.parameters | by_name)._adopt(model, interface.to_json() | by_name)
    if interface.feature_names is not None:
        estimator.feature_names_in_ = np.array(interface.feature_names, dtype=object)
        estimator.n_features_in_ = len(estimator.feature_names_in_)
    return estimator
