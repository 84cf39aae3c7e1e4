"""From a stored model back to a fitted estimator."""

from typing import Any, TypeAlias, get_args

import numpy as np

from krr_dask._data.location import Location
from krr_dask._estimators import auto, convex, convex_tuned, ridge
from krr_dask._estimators.signatures import Folder
from krr_dask._specs import build
from krr_dask._storage.manifest import newer
from krr_dask._storage.model_reading import open_model

Estimator: TypeAlias = (
    ridge.KernelRidge
    | ridge.KernelRidgeCV
    | convex.KernelRegressor
    | convex.KernelClassifier
    | convex_tuned.KernelRegressorCV
    | convex_tuned.KernelClassifierCV
    | auto.AutoKernelRegressor
    | auto.AutoKernelClassifier
)
_BY_NAME = {estimator.__name__: estimator for estimator in get_args(Estimator)}


def load_model(path: Folder, *, trust: bool = False, storage_options: dict[str, Any] | None = None) -> Estimator:
    """Open a model that ``save`` or a job wrote, as a fitted estimator.

    A job's model also holds its column coding, and predicts from a raw data frame. Training rows above
    256 MB stay in storage and are read as they are needed.

    Parameters
    ----------
    path : path or URL
        The model's folder.
    trust : bool, default=False
        Whether to import a user's kernel or loss that the model names, which runs that module's code.
    storage_options : dict, default=None
        Options for fsspec.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved.

    Examples
    --------
    >>> from krr_dask import KernelRidge, load_model
    >>> KernelRidge(alpha=1e-6).fit([[1.0], [2.0]], [2.0, 4.0]).save("model.zarr")
    >>> load_model("model.zarr").predict([[3.0]]).round(2).tolist()
    [6.0]
    """
    location = Location.of(path, storage_options)
    model, manifest = open_model(location, trust)
    interface = manifest.interface
    kind = _BY_NAME[interface.estimator]
    if unknown := sorted(interface.parameters.keys() - set(kind._get_param_names())):
        raise newer(location, manifest.written_by, f"the parameter {unknown[0]!r}")
    parameters = {name: value for name, value in model.settings if name in kind._get_param_names()}
    by_name = {"kernel": build(interface.parameters["kernel"], trust)} if "kernel" in interface.parameters else {}
    estimator = kind(**(parameters | interface.parameters | by_name))
    estimator._adopt(model, interface.to_json() | by_name)
    if interface.feature_names is not None:
        estimator.feature_names_in_ = np.array(interface.feature_names, dtype=object)
        estimator.n_features_in_ = len(estimator.feature_names_in_)
    return estimator
