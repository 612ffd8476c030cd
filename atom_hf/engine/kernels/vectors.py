"""A SIMD type of PANEL floats for compiled code. LLVM fits it to the CPU's registers."""

import math
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.extending import models, overload, register_model

from atom_hf.engine.kernels.intrinsics import F32, I8, I16, I32, call, primitive, read, write
from atom_hf.engine.kernels.target import INPUT_BYTES
from atom_hf.engine.layout import PANEL

FLOATS, WORDS, BYTES = (ir.VectorType(kind, PANEL) for kind in (F32, I32, I8))
PAIRS = ir.VectorType(I32, PANEL // 2)  # of bf16
VECTOR = 4 * PANEL  # bytes
HIGH = -(2**16)
FUSED = ("contract",)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("atom_hf.Vector")


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


Vector, Float, Integer = VectorType(), types.float32, types.int64


def broadcast(builder: ir.IRBuilder, value: ir.Value, lanes: int = PANEL) -> ir.Value:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(I32, lanes)(None))


def joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        mask = ir.VectorType(I32, lanes := 2 * parts[0].type.count)(list(range(lanes)))
        parts = [builder.shuffle_vector(*parts[n : n + 2], mask) for n in range(0, len(parts), 2)]
    return parts[0]


def _halved(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    lanes = vector.type.count // 2
    masks = [ir.VectorType(I32, lanes)(list(range(n, n + lanes))) for n in (0, lanes)]
    return [builder.shuffle_vector(vector, vector, mask) for mask in masks]


def widen(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    halves = [builder.shl(pairs, PAIRS(16)), builder.and_(pairs, PAIRS(HIGH))]
    return builder.bitcast(joined(builder, halves), FLOATS)


def _maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _rounded(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, f"llvm.rint.v{PANEL}f32", FLOATS, vector)


def _integers(builder: ir.IRBuilder, whole: ir.Value) -> ir.Value:
    return builder.fptosi(whole, WORDS)


def magnitude(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{PANEL}f32", FLOATS, vector)


absolute = primitive(Vector, Vector)(magnitude)
splat = primitive(Vector, Float)(broadcast)
maximum = primitive(Vector, Vector, Vector)(_maximum)
load = primitive(Vector, Integer)(lambda builder, address: read(builder, FLOATS, address))
store = primitive(types.void, Integer, Vector)(lambda builder, to, value: write(builder, value, to))


def _overload_operator(symbol: Callable[..., object], instruction: str) -> None:
    apply = primitive(Vector, Vector, Vector)(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=FUSED)
    )

    @overload(symbol)
    def on_vectors(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  (as the lambda)
        return (lambda a, b: apply(a, b)) if a == b == Vector else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@primitive(Float, Vector)
def reduce_sum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    name = f"llvm.vector.reduce.fadd.v{PANEL}f32"
    return call(builder, name, F32, F32(-0.0), vector, fastmath=("reassoc",))


@primitive(Float, Vector)
def reduce_max(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    while vector.type.count > 1:
        vector = _maximum(builder, *_halved(builder, vector))
    return builder.extract_element(vector, I32(0))


@primitive(Vector, Vector, Integer, Float)
def mask_tail(
    builder: ir.IRBuilder, vector: ir.Value, count: ir.Value, filler: ir.Value
) -> ir.Value:
    """The first `count` lanes, and the filler in the others."""
    limit = broadcast(builder, builder.trunc(count, I32))
    kept = builder.icmp_signed("<", WORDS(list(range(PANEL))), limit)
    return builder.select(kept, vector, broadcast(builder, filler))


@primitive(Vector, Vector, Float, Vector)
def where_at_least(
    builder: ir.IRBuilder, vector: ir.Value, floor: ir.Value, chosen: ir.Value
) -> ir.Value:
    """`chosen` in the lanes where the vector reaches the floor, and 0 in the others."""
    kept = builder.fcmp_ordered(">=", vector, broadcast(builder, floor))
    return builder.select(kept, chosen, FLOATS(None))


@primitive(Vector, Vector)
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Cody-Waite range reduction and a Taylor series, within 2 ulp. Below -60 it is 0."""
    kept = builder.fcmp_unordered(">", x, FLOATS(-60.0))
    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(60.0)), FLOATS(60.0), x)
    power = _rounded(builder, builder.fmul(x, FLOATS(1 / math.log(2))))
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first product is exact
        x = builder.fsub(x, builder.fmul(power, FLOATS(part), flags=FUSED), flags=FUSED)
    series = FLOATS(1 / math.factorial(7))
    for degree in reversed(range(7)):
        product = builder.fmul(series, x, flags=FUSED)
        series = builder.fadd(product, FLOATS(1 / math.factorial(degree)), flags=FUSED)
    exponent = builder.shl(builder.add(_integers(builder, power), WORDS(127)), WORDS(23))
    scaled = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(kept, scaled, FLOATS(None))


@primitive(Vector, Integer, Vector)
def store_int8(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> ir.Value:
    """Returns the whole numbers that it stored."""
    whole = _rounded(builder, vector)
    if INPUT_BYTES == PANEL:
        write(builder, builder.trunc(_integers(builder, whole), BYTES), address)
    else:
        shorts = builder.trunc(_integers(builder, whole), ir.VectorType(I16, PANEL))
        evens_first = WORDS([*range(0, PANEL, 2), *range(1, PANEL, 2)])
        write(builder, builder.shuffle_vector(shorts, shorts, evens_first), address)
    return whole


@primitive(Vector, Vector)
def nearest_bfloat16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    bits = builder.add(builder.bitcast(vector, WORDS), WORDS(0x8000))
    return builder.bitcast(builder.and_(bits, WORDS(HIGH)), FLOATS)


@primitive(Vector, Vector)
def ceil_bfloat16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Rounds away from zero."""
    bits = builder.add(builder.bitcast(vector, WORDS), WORDS(0xFFFF))
    return builder.bitcast(builder.and_(bits, WORDS(HIGH)), FLOATS)


@primitive(Vector, Integer)
def load_bfloat16(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    bits = builder.zext(read(builder, ir.VectorType(I16, PANEL), address), WORDS)
    return builder.bitcast(builder.shl(bits, WORDS(16)), FLOATS)


def paired(builder: ir.IRBuilder, bfloats: ir.Value) -> ir.Value:
    """The inverse of `widen`."""
    low, high = _halved(builder, builder.bitcast(bfloats, WORDS))
    return builder.or_(builder.lshr(low, PAIRS(16)), high)


@primitive(types.void, Integer, Vector)
def store_pairs(builder: ir.IRBuilder, address: ir.Value, bfloats: ir.Value) -> None:
    write(builder, paired(builder, bfloats), address)
