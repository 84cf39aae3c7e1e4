"""Kernels and losses as plain data, ``{class: "module:Name", ...parameters}``, so that nothing is pickled."""

import functools
import importlib
import inspect
from typing import Any

import numpy as np

from krr_dask.errors import InputError

_PUBLIC_MODULES = ("krr_dask.kernels", "krr_dask.losses")


def import_object(name: str) -> Any:
    """Return the object called ``module:Name``."""
    module, _, attribute = name.partition(":")
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {name!r} ({error}). Write it as 'module:Name', and install the module or put it "
            "on PYTHONPATH, on the workers too."
        ) from error


def _name(thing: Any) -> str:
    """Return the name by which ``import_object`` finds a class or a function, the public one if it is built in."""
    module = thing.__module__
    name = thing.__qualname__
    if "<" in name:
        raise InputError(
            f"{name} is a lambda or is defined inside a function, so a stored model could not name it. "
            "Define it at the top level of a module."
        )
    home = next((public for public in _PUBLIC_MODULES if module.startswith(public)), module)
    return f"{home}:{name}"


def describe(value: Any) -> Any:
    """Return the value as JSON data. An object's parameters are its constructor's, read from its attributes."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, functools.partial) and not value.args:
        return {**describe(value.func), **describe(value.keywords)}
    if inspect.isfunction(value):
        return {"class": _name(value)}
    try:
        parameters = {name: getattr(value, name) for name in inspect.signature(type(value)).parameters}
    except (AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot store {value!r}: keep each argument of its constructor in an attribute of the same name, "
            "as a dataclass does."
        ) from error
    for name, default in getattr(value, "_LATER", {}).items():
        if parameters.get(name, default) is default:
            parameters.pop(name, None)
    return {"class": _name(type(value)), **describe(parameters)}


def build(spec: Any, trust: bool) -> Any:
    """Return the value that ``describe`` described. Without ``trust``, only built-in kernels and losses are made."""
    if isinstance(spec, list):
        return [build(item, trust) for item in spec]
    if not isinstance(spec, dict):
        return spec
    name = str(spec.get("class"))
    module, _, attribute = name.partition(":")
    is_builtin = module in _PUBLIC_MODULES and attribute in importlib.import_module(module).__all__
    if "class" in spec and not (trust or is_builtin):
        raise InputError(
            f"This model needs {name!r}, and importing that runs its code. If you trust where the model came "
            "from, pass trust=True (--trust on the command line)."
        )
    parameters = {key: build(item, trust) for key, item in spec.items() if key != "class"}
    if "class" not in spec:
        return parameters
    thing = import_object(name)
    if not inspect.isclass(thing):
        return functools.partial(thing, **parameters) if parameters else thing
    try:
        return thing(**parameters)
    except TypeError as error:
        raise InputError(f"Cannot make {name} from {sorted(parameters)}: {error}.") from error
