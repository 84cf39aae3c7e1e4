"""An ONNX graph that is built by *tracing*: NumPy code runs on ``Traced`` values, which record what is done to them.

So a function that is marked traceable serves both predictions and their export, and its work on ordinary arrays
becomes the graph's constants. Every real number is a float64.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from krr_dask._types import Array
from krr_dask._version import __version__

#: The first operator set that compares strings, and the version of the file format that goes with it.
OPSET, IR_VERSION = 19, 9
#: Starts the name of every value but the inputs and the outputs.
INNER = "krr_dask/"
_END = np.iinfo(np.int64).max


class Graph:
    """The nodes of a graph or of a loop's body. A body takes its constants and its names from the graph around it."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {} if outer is None else outer.constants
        self._numbers: Iterator[int] = itertools.count() if outer is None else outer._numbers
        self._made: dict[str, Traced] = {}

    def new_name(self) -> str:
        return f"{INNER}{next(self._numbers)}"

    def name_of(self, value: Any) -> str:
        """Return the name of a traced value, or of a constant. A Python number counts as a real one."""
        if isinstance(value, Traced):
            return value.name
        array = np.asarray(float(value) if type(value) is int else value, order="C")
        content = repr(array.tolist()).encode() if array.dtype.kind in "OU" else array.reshape(-1).view(np.uint8).data
        hasher = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
        hasher.update(content)
        name = INNER + hasher.hexdigest()[:16]
        self.constants.setdefault(name, array)
        return name

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> "Traced":
        """Return an operator's result. What has been asked for before is not computed again."""
        names = [self.name_of(value) for value in inputs]
        key = repr((operator, names, attributes))
        if key not in self._made:
            self._made[key] = Traced(self, self.new_name())
            self.nodes.append(helper.make_node(operator, names, [self._made[key].name], **attributes))
        return self._made[key]

    def each_row(self, X: Any, function: Callable[["Traced"], "Traced"], width: int) -> Any:
        """Return ``function`` of each row of X in turn, so that the memory does not grow with the rows.

        It takes a matrix of one row, and gives one of this width.
        """
        body = Graph(self)
        number, going_on = (Traced(body, self.new_name()) for _ in range(2))
        result = function(body.node("Gather", X, number.reshape(1))).reshape(width)
        inputs = [value_info(number.name, np.int64, []), value_info(going_on.name, bool, [])]
        outputs = [
            value_info(body.node("Identity", going_on).name, bool, []),
            value_info(result.name, np.float64, [width]),
        ]
        count = self.node("Shape", X, end=1).reshape()
        loop = helper.make_graph(body.nodes, "one row", inputs, outputs)
        return self.node("Loop", count, np.True_, body=loop).reshape(-1, width)


class WholeGraph(Graph):
    """The outermost graph, which is the file."""

    def __init__(self, inputs: list[onnx.ValueInfoProto], properties: dict[str, str]) -> None:
        super().__init__()
        self._inputs = inputs
        self._outputs: list[onnx.ValueInfoProto] = []
        self._properties = properties

    def add_output(self, name: str, value: "Traced", dtype: Any, shape: list[Any]) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(value_info(name, dtype, shape))

    @property
    def size(self) -> int:
        """The bytes of its constants, which are nearly all of the file."""
        return sum(array.nbytes for array in self.constants.values())

    def serialized(self) -> bytes:
        """Return the file's content. Each constant is dropped as soon as it has been copied."""
        model = helper.make_model(
            helper.make_graph(self.nodes, "krr_dask", self._inputs, self._outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="krr_dask",
            producer_version=__version__,
        )
        helper.set_model_props(model, self._properties)
        while self.constants:
            name, array = self.constants.popitem()
            array = array.astype(object) if array.dtype.kind == "U" else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model.SerializeToString()


def element_type(dtype: Any) -> int:
    return onnx.TensorProto.STRING if dtype is str else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name: str, dtype: Any, shape: list[Any], text: str = "") -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape, text)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


class Traced(NDArrayOperatorsMixin):
    """A value in a graph, with as much of an array's behaviour as the traceable functions need."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.name = name

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known until the graph runs.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> "Traced":
        """Record an operation. An augmented assignment makes a new value, like any other."""
        if ufunc in _OPERATORS:
            return self.graph.node(_OPERATORS[ufunc], *inputs)
        return _COMPOSED[ufunc](*inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> "Traced":
        return _FUNCTIONS[function](self.graph, *arguments, **keywords)

    def __getitem__(self, index: Any) -> "Traced":
        """Take positions along the first axis, or along the second after a colon. None adds that axis."""
        axis, index = (1, index[1]) if isinstance(index, tuple) else (0, index)
        if index is None:
            return self.graph.node("Unsqueeze", self, _integers(axis))
        if isinstance(index, slice):
            ends = _integers(index.start or 0), _integers(_END if index.stop is None else index.stop)
            return self.graph.node("Slice", self, *ends, _integers(axis))
        positions = index if isinstance(index, Traced) else np.asarray(index, np.int64)
        return self.graph.node("Gather", self, positions, axis=axis)

    def rows_of(self, values: Array) -> "Traced":
        """Return the rows of a constant array that are at these positions."""
        return self.graph.node("Gather", values, self)

    def astype(self, dtype: Any) -> "Traced":
        return self.graph.node("Cast", self, to=element_type(dtype))

    def reshape(self, *shape: int) -> "Traced":
        return self.graph.node("Reshape", self, _integers(*shape))

    def _reduced(self, operator: str, axis: int | None, keepdims: bool) -> "Traced":
        axes = [] if axis is None else [_integers(axis)]
        return self.graph.node(operator, self, *axes, keepdims=int(keepdims))

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceSum", axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceMin", axis, keepdims)

    def max(self, axis: int | None = None, keepdims: bool = False) -> "Traced":
        return self._reduced("ReduceMax", axis, keepdims)

    def argmax(self, axis: int) -> "Traced":
        return self.graph.node("ArgMax", self, axis=axis, keepdims=0)

    def cumsum(self, axis: int) -> "Traced":
        return self.graph.node("CumSum", self, np.int64(axis))


def _power(base: Traced, exponent: float) -> Traced:
    return base * base if exponent == 2 else base.graph.node("Pow", base, float(exponent))


def _rounded(graph: Graph, values: Traced, decimals: int = 0) -> Traced:
    return graph.node("Round", values * 10.0**decimals) / 10.0**decimals


def _where(graph: Graph, condition: Any, if_true: Any, if_false: Any) -> Traced:
    return graph.node("Where", condition, if_true, if_false)


def _hstack(graph: Graph, matrices: Sequence[Any]) -> Traced:
    return graph.node("Concat", *matrices, axis=1)


def _flatnonzero(graph: Graph, marks: Traced) -> Traced:
    return graph.node("NonZero", marks).reshape(-1)


def _column_stack(graph: Graph, parts: Sequence[Any]) -> Traced:
    """Join vectors and matrices, of which only the graph will know which is which."""
    return _hstack(graph, [graph.node("Flatten", part, axis=1) for part in parts])


def _interpolated(graph: Graph, x: Any, knots: Array, values: Array) -> Traced:
    lengths = np.diff(knots)
    ramps = np.minimum(np.maximum((x[:, None] - knots[:-1]) / np.where(lengths > 0, lengths, 1), 0.0), 1.0)
    steps = (x[:, None] >= knots[1:]).astype(np.float64)  # between equal knots
    return np.where(lengths > 0, ramps, steps) @ np.diff(values) + values[0]


_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.sin: "Sin",
    np.tanh: "Tanh",
    np.floor: "Floor",
    np.minimum: "Min",
    np.maximum: "Max",
    np.equal: "Equal",
    np.less: "Less",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.bitwise_or: "Or",
    np.invert: "Not",
}
#: What runtimes lack for float64, in terms of what they have.
_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.power: _power,
    np.cos: lambda x: np.sin(x + math.pi / 2),
    np.expm1: lambda x: np.exp(x) - 1,
    np.radians: lambda x: x * (math.pi / 180),
    np.remainder: lambda x, y: x - y * np.floor(x / y),
    np.hypot: lambda x, y: np.sqrt(x * x + y * y),
    np.isnan: lambda x: ~np.equal(x, x),
}
_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    np.where: _where,
    np.hstack: _hstack,
    np.flatnonzero: _flatnonzero,
    np.column_stack: _column_stack,
    np.round: _rounded,
    np.interp: _interpolated,
}
