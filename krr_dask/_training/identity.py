"""What makes two fits the same, so that one may use the other's checkpoints."""

import hashlib
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from scipy import sparse

from krr_dask._settings import OPERATIONAL, Settings
from krr_dask._specs import describe
from krr_dask.errors import InputError


def _identity(value: Any) -> Any:
    """JSON data that changes whenever the value does."""
    if sparse.issparse(value) or isinstance(value, np.ndarray):
        return tokenize(value)
    try:
        return describe(value)
    except InputError:
        return hashlib.sha256(tokenize(value).encode()).hexdigest()


def settings_identity(settings: Settings) -> dict[str, Any]:
    """The settings that decide the answer."""
    values = {name: value for name, value in settings if name not in OPERATIONAL}
    if isinstance(settings.class_weight, dict):
        values["class_weight"] = sorted((str(label), float(weight)) for label, weight in settings.class_weight.items())
    return {name: _identity(value) for name, value in values.items()}
