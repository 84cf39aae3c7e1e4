"""A SIMD vector type for Numba, so that the tile loops read as formulas.

Numba's own ``exp`` is scalar, and its loop vectoriser does not keep a block of accumulators in
registers. These intrinsics emit LLVM vectors several registers wide; LLVM splits them for whatever
the target has, so the same source runs on any processor.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from krr_dask._tiles.internals import FEATURES, moves_explained

with moves_explained():
    from llvmlite import ir
    from numba import extending, types
    from numba.core import cgutils
    from numba.extending import models, overload, register_model

#: Untyped, because Numba supplies each intrinsic's first argument and callers do not.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def _panel_bytes() -> int:
    """Return the width of one accumulator: four of them must leave registers for the operands."""
    if "+avx512f" in FEATURES:
        return 256
    return 64 if "+avx" in FEATURES or "+neon" in FEATURES else 32


PANEL_BYTES = _panel_bytes()
#: Width for the polynomials, whose long dependency chains need several registers in flight.
WIDE_BYTES = max(128, PANEL_BYTES)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, kind: Vector) -> Any:
    if isinstance(source, Vector):
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, source, kind.dtype), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), kind.lanes), None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(kind).as_pointer())


def _loader(width: int, repeat: bool) -> Any:
    @intrinsic
    def read(_: Any, array: Any, index: Any) -> Any:
        kind = Vector(array.dtype, 8 * width // array.dtype.bitwidth)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if repeat:
                data = context.make_array(array)(context, builder, args[0]).data
                return _broadcast(context, builder, builder.load(builder.gep(data, [args[1]])), array.dtype, kind)
            return builder.load(_address(context, builder, array, args[0], args[1], kind), align=1)

        return kind(array, types.intp), emit

    return read


#: ``load(array, i)``: one panel of a flat array from element i. No bounds are checked.
load = _loader(PANEL_BYTES, repeat=False)
load_wide = _loader(WIDE_BYTES, repeat=False)
#: ``repeat(array, i)``: element i in every lane of a panel.
repeat = _loader(PANEL_BYTES, repeat=True)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], value), align=1)

    return types.void(array, types.intp, value), emit


@intrinsic
def zeros(_: Any, array: Any) -> Any:
    """Return a panel of zeros in the array's precision."""
    kind = Vector(array.dtype, 8 * PANEL_BYTES // array.dtype.bitwidth)
    return kind(array), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


@intrinsic
def itemsize(_: Any, array: Any) -> Any:
    """Return the array's ``itemsize`` as a constant that the compiler can see."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, array.dtype.bitwidth // 8)


def _binary(build: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        kind = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a = _broadcast(context, builder, args[0], left, kind)
            return build(builder, a, _broadcast(context, builder, args[1], right, kind))

        return kind(left, right), emit

    return apply


def _define_operator(symbol: Any, instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    @overload(symbol)
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _unary(build: Callable[[Any, Any, Vector], Any]) -> Any:
    @intrinsic
    def apply(_: Any, kind: Any) -> Any:
        return kind(kind), lambda context, builder, signature, args: build(builder, args[0], kind)

    return apply


def _llvm(name: str) -> Callable[[Any, Any, Vector], Any]:
    def call(builder: Any, x: Any, kind: Vector) -> Any:
        full_name = f"llvm.{name}.v{kind.lanes}f{kind.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), full_name)
        return builder.call(function, [x])

    return call


def _constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emit a polynomial by Horner's rule if it is short, or else by Estrin's scheme, which has half the latency."""

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    terms = [_constant(x, value) for value in coefficients]
    while len(terms) > 3 and len(coefficients) > 6:
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms = [multiply_add(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)] + unpaired
        x = builder.fmul(x, x)
    result = terms[-1]
    for term in terms[-2::-1]:
        result = multiply_add(result, x, term)
    return result


def _interpolant(function: Callable[[Any], Any], degree: int, domain: list[float]) -> list[float]:
    return list(map(float, Chebyshev.interpolate(function, degree, domain).convert(kind=Polynomial).coef.real))


def _rounder(kind: Vector) -> float:
    """Return the number whose addition rounds to an integer, which lands in the low bits of the mantissa."""
    return 1.5 * 2.0 ** np.finfo(kind.dtype.name).nmant


def _half_power(builder: Any, x: Any, kind: Vector) -> Any:
    bits = kind.dtype.bitwidth
    # The floor keeps products with small vectors clear of subnormal numbers, which are very slow.
    limit = _constant(x, 60.0 if bits == 32 else 400.0)
    integers = ir.VectorType(ir.IntType(bits), kind.lanes)
    if bits == 32:  # these floats order as their bits do, and an integer minimum leaves the multipliers free
        x_bits, limit_bits = builder.bitcast(x, integers), builder.bitcast(limit, integers)
        x = builder.bitcast(builder.select(builder.icmp_signed("<", x_bits, limit_bits), x_bits, limit_bits), x.type)
    else:
        x = builder.select(builder.fcmp_ordered("<", x, limit), x, limit)
    rounder = _constant(x, _rounder(kind))
    shifted = builder.fsub(rounder, x)
    fraction = builder.fsub(builder.fsub(rounder, shifted), x)
    # Fitting (2^f - 1) / f makes 2^0 exactly 1. The tiny offset keeps a node off the division by zero.
    slope = _interpolant(
        lambda f: np.expm1((f + 1e-30) * np.log(2)) / (f + 1e-30), 4 if bits == 32 else 10, [-0.5, 0.5]
    )
    exponent = builder.bitcast(shifted, integers)
    exponent = builder.shl(exponent, _constant(exponent, np.finfo(kind.dtype.name).nmant))
    mantissa = builder.bitcast(_polynomial(builder, fraction, [1.0, *slope]), integers)
    return builder.bitcast(builder.add(mantissa, exponent), x.type)


def _cosine_of_turns(builder: Any, x: Any, kind: Vector) -> Any:
    rounder = _constant(x, _rounder(kind))
    fraction = builder.fsub(x, builder.fsub(builder.fadd(x, rounder), rounder))
    # cos(2 pi f) = sin(2 pi t) with t = 1/4 - |f|, and sin(2 pi t) / t is a short polynomial in t^2.
    size = _llvm("fabs")(builder, fraction, kind)
    half = _constant(x, 0.5)
    # An angle with no digits after the point is not rounded to a whole turn, and the polynomial would blow up.
    t = builder.fsub(_constant(x, 0.25), builder.select(builder.fcmp_ordered("<", size, half), size, half))
    degree = 4 if kind.dtype.bitwidth == 32 else 8
    ratio = _interpolant(lambda s: 2 * np.pi * np.sinc(2 * np.sqrt(s)), degree, [0, 1 / 16])
    return builder.fmul(t, _polynomial(builder, builder.fmul(t, t), ratio))


sqrt = _unary(_llvm("sqrt"))
absolute = _unary(_llvm("fabs"))
#: ``2 ** -x`` for x of zero or more.
half_power = _unary(_half_power)
#: ``cos(2 pi x)``.
cosine_of_turns = _unary(_cosine_of_turns)


@intrinsic
def add_pair_products(_: Any, kind: Any, left: Any, right: Any) -> Any:
    """Add to each float32 lane the inner product of the two bfloat16 values that ``left`` and ``right`` have in it.

    Only processors with ``avx512bf16`` can compile it.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, pairs = ir.VectorType(ir.FloatType(), 16), ir.VectorType(ir.IntType(32), 16)
        instruction = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(floats, [floats, pairs, pairs]), "llvm.x86.avx512bf16.dpbf16ps.512"
        )
        registers = []
        for first in range(0, kind.lanes, 16):
            sums, a, b = (_lanes(builder, value, value, first, 16) for value in args)
            registers.append(builder.call(instruction, [sums, builder.bitcast(a, pairs), builder.bitcast(b, pairs)]))
        while len(registers) > 1:
            halves = zip(registers[::2], registers[1::2], strict=True)
            registers = [_lanes(builder, low, high, 0, 2 * low.type.count) for low, high in halves]
        return registers[0]

    return kind(kind, left, right), emit


def _lanes(builder: Any, low: Any, high: Any, first: int, count: int) -> Any:
    """Emit some consecutive lanes of two vectors that are laid end to end."""
    return builder.shuffle_vector(low, high, ir.VectorType(ir.IntType(32), count)(list(range(first, first + count))))


@intrinsic
def total(_: Any, kind: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        lanes = kind.lanes
        while lanes > 1:
            lanes //= 2
            value = builder.fadd(*(_lanes(builder, value, value, first, lanes) for first in (0, lanes)))
        return builder.extract_element(value, ir.IntType(32)(0))

    return kind.dtype(kind), emit
