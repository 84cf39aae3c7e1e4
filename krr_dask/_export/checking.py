"""Running an exported model in onnxruntime, beside the model itself."""

import logging
import warnings
from importlib.util import find_spec

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._export.columns import Columns
from krr_dask._export.intervals import HalfWidths
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.novelty import own_rows
from krr_dask._runtime.context import serial_context
from krr_dask._types import Array
from krr_dask.errors import ApproximationWarning, InputError

_log = logging.getLogger("krr_dask")
_ROWS = 64
#: A difference of this share of the predictions' deviation draws a warning, and one of the second a refusal.
_CLOSE, _WRONG = 1e-5, 1e-3


def _example_rows(model: Model) -> Array:
    """Return some of the rows that the model holds, or else rows that are made up from its profile."""
    random = np.random.default_rng(0)
    profile = model.facts.profile
    if model.kind is not ModelKind.FEATURES and not model.settings.family.precomputed:
        return dense(own_rows(serial_context(), model, _ROWS))
    if isinstance(model.basis, KernelBasis) or profile is None:
        return random.random((min(_ROWS, max(2, 1_000_000 // model.features)), model.features))
    return np.column_stack([random.choice(values, _ROWS) for values in profile.quantiles])


def _expected(model: Model, X: Array, widths: HalfWidths | None) -> dict[str, Array]:
    """Return the outputs to compare. Probabilities stand for the classes that follow from them."""
    f = model.decision(X)
    if model.has_probabilities:
        return {"probabilities": model.probabilities(f)}
    if model.classes is not None:
        return {"prediction": model.response(f)}
    bounds = (
        {} if widths is None else dict(zip(("lower", "upper"), model.bounds(f, widths.computed(X, f)), strict=True))
    )
    return {"prediction": model.response(f), **bounds}


def _difference(model: Model, found: Array, expected: Array) -> float:
    if model.classes is not None and not model.has_probabilities:
        return float(np.any(found != expected.astype(found.dtype if found.dtype != object else str)))
    errors = np.abs(found.reshape(expected.shape) - expected).max(axis=0)
    if model.has_probabilities:
        return float(errors.max())
    units = np.maximum(expected.std(axis=0), 1e-6 * np.abs(expected).max(axis=0))
    return float(np.max(errors / np.where(units > 0, units, 1)))


def check(content: bytes, model: Model, columns: Columns, widths: HalfWidths | None) -> None:
    """Refuse a file whose outputs are not the model's, if onnxruntime is there to tell."""
    if find_spec("onnxruntime") is None:
        _log.warning("The ONNX file was not checked, because onnxruntime is not installed.")
        return
    import onnxruntime

    inputs, X = columns.examples(_example_rows(model))
    expected = _expected(model, X, widths)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    found = session.run(list(expected), inputs)
    worst = np.max([_difference(model, *pair) for pair in zip(found, expected.values(), strict=True)])
    finding = (
        f"On {len(X)} rows, onnxruntime's results differ from the model's by up to {worst:.1g} of their deviation."
    )
    advice = "Rounding matters that much where the penalty is tiny. Fit with a larger one."
    if not worst <= _WRONG:
        raise InputError(f"{finding} No file was written. {advice}")
    if worst > _CLOSE:
        warnings.warn(f"{finding} {advice}", ApproximationWarning, stacklevel=2)
    else:
        _log.info("%s", finding)
