"""A model's whole graph, from its columns to its outputs."""

import json
from typing import Any

import numpy as np

from krr_dask._export.bases import products
from krr_dask._export.columns import ROWS, Columns
from krr_dask._export.graph import WholeGraph
from krr_dask._export.intervals import HalfWidths
from krr_dask._export.kernels import Value
from krr_dask._model.model import Model
from krr_dask._storage.manifest import Interface
from krr_dask._types import Array

OUTPUTS = ("prediction", "probabilities", "lower", "upper")
#: The version of the file's inputs, outputs and properties.
FORMAT = 1
#: Each output's value, type and shape.
Outputs = dict[str, tuple[Value, Any, list[Any]]]


def labels_of(classes: Array) -> Array:
    """Return the classes in a type that ONNX has."""
    kinds = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}
    return classes.astype(kinds.get(classes.dtype.kind, str))


def _class_outputs(model: Model, f: Value) -> Outputs:
    assert model.classes is not None
    labels = labels_of(model.classes)
    scores = np.hstack([-f, f]) if len(model.intercept) == 1 else f
    dtype = str if labels.dtype.kind == "U" else labels.dtype
    outputs: Outputs = {"prediction": (scores.argmax(axis=1).rows_of(labels), dtype, [ROWS])}
    if model.has_probabilities:
        if not model.settings.is_joint(len(model.intercept)):
            scores = np.minimum(scores, 0.0) - np.log(1 + np.exp(-np.abs(scores)))
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True) + 0 * f[:, :1]  # a runtime's minimum may drop a NaN
        outputs["probabilities"] = chances, np.float64, [ROWS, len(labels)]
    return outputs


def _regression_outputs(model: Model, f: Value, margin: Value, is_flat: bool) -> Outputs:
    values = {"prediction": model.response(f)}
    if margin is not None:
        values["lower"], values["upper"] = model.bounds(f, margin)
    shape = [ROWS] if is_flat else [ROWS, len(model.intercept)]
    marked = {name: np.where(np.isnan(f), np.nan, value) for name, value in values.items()}
    return {name: (value[:, 0] if is_flat else value, np.float64, shape) for name, value in marked.items()}


def _is_unusable(model: Model, X: Value) -> Value:
    """Mark the rows that the package would refuse, as a matrix of one column."""
    is_unusable = np.isnan((X - X).sum(axis=1, keepdims=True))
    return is_unusable | (np.abs(X[:, 1:2]) > 90) if model.settings.coordinates else is_unusable


def onnx_graph(model: Model, interface: Interface, columns: Columns, widths: HalfWidths | None) -> WholeGraph:
    """Return the graph. A row that cannot be predicted gets NaN, or among classes the first."""
    properties = {
        "format": FORMAT,
        "classes": None if model.classes is None else labels_of(model.classes).tolist(),
        "targets": interface.targets,
        "level": widths and widths.level,
    }
    graph = WholeGraph(columns.described(), {key: json.dumps(value) for key, value in properties.items() if value})
    count = len(model.intercept)

    def at_row(x: Value) -> Value:
        f = model.completed(x, products(model, x))
        return f if widths is None else np.hstack([f, widths.traced(x, f)])

    X = columns.features(graph)
    is_unusable = _is_unusable(model, X)
    values = graph.each_row(np.where(is_unusable, 0.0, X), at_row, count if widths is None else 2 * count)
    values = np.where(is_unusable, np.nan, values)
    f, margin = values[:, :count], None if widths is None else values[:, count:]
    if model.classes is None:
        outputs = _regression_outputs(model, f, margin, interface.flat and count == 1)
    else:
        outputs = _class_outputs(model, f)
    for name, output in outputs.items():
        graph.add_output(name, *output)
    return graph
