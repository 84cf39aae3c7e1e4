"""The way from a kernel object to the solvers: its bound form, and the name that stored work knows it by."""

import dataclasses
from functools import partial
from typing import Any

from dask.tokenize import tokenize

from krr_dask._specs import describe
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin, Kernel
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._distance import DistanceKernel, per_feature


def bind(kernel: Kernel, space: Space) -> BoundKernel:
    """Return the kernel bound to a space, with the name that stored work knows it by."""
    bound = kernel._bound(space)
    bound.stored_name = partial(_stored_name, kernel, space)
    return bound


def _stored_name(kernel: Kernel, space: Space) -> Any:
    """Return JSON data that describes the kernel and its scaling, spelt as in format 1."""
    scaler = space.scaler
    if scaler and isinstance(kernel, DistanceKernel) and kernel.columns is None and not kernel._is_overridden():
        scales = per_feature(kernel, "length_scale", space.features) * scaler.scale
        kernel = dataclasses.replace(kernel, length_scale=tuple(scales))
        scaler = None
    try:
        name = describe(kernel)
    except InputError:
        name = tokenize(kernel)
    if scaler is None:
        return name
    scaling = {"class": "krr_dask._data.scaler:Scaler", "mean": scaler.mean.tolist(), "scale": scaler.scale.tolist()}
    return {"class": "krr_dask.kernels:_Standardized", "kernel": name, "scaler": scaling}


def without_override(kernel: Any, by_feature_map: bool) -> Any:
    """Return the kernel that version 0.1 fitted with, whose fast paths passed over a subclass's ``__call__``."""
    if not (isinstance(kernel, Builtin) and kernel._is_overridden()):
        return kernel
    if not (by_feature_map or isinstance(kernel, DistanceKernel)):
        return kernel
    parent = next(kind for kind in type(kernel).__mro__ if kind.__module__.startswith("krr_dask."))
    return parent(**{field.name: getattr(kernel, field.name) for field in dataclasses.fields(parent)})
