"""A type for PANEL floats in compiled code. LLVM fits it to the registers that the CPU has."""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from atom_hf.engine.layout import PANEL
from atom_hf.engine.machine import F32, I8, I32, call, primitive, read, write

FLOATS, WORDS, BYTES = (ir.VectorType(kind, PANEL) for kind in (F32, I32, I8))
PAIRS = ir.VectorType(I32, PANEL // 2)  # of bf16
HIGH = -(2**16)
FUSED = ("contract",)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("atom_hf.Vector")


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


Vector, Float, Integer = VectorType(), types.float32, types.int64


def broadcast(builder: Any, value: Any, lanes: int = PANEL) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(I32, lanes)(None))


def joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        mask = ir.VectorType(I32, lanes := 2 * parts[0].type.count)(list(range(lanes)))
        parts = [builder.shuffle_vector(*parts[n : n + 2], mask) for n in range(0, len(parts), 2)]
    return parts[0]


def _halved(builder: Any, vector: Any) -> list[Any]:
    lanes = vector.type.count // 2
    masks = [ir.VectorType(I32, lanes)(list(range(n, n + lanes))) for n in (0, lanes)]
    return [builder.shuffle_vector(vector, vector, mask) for mask in masks]


def widen(builder: Any, pairs: Any) -> Any:
    halves = [builder.shl(pairs, PAIRS(16)), builder.and_(pairs, PAIRS(HIGH))]
    return builder.bitcast(joined(builder, halves), FLOATS)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _rounded(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.rint.v{PANEL}f32", FLOATS, vector)


def _integers(builder: Any, whole: Any) -> Any:
    return builder.fptosi(whole, WORDS)


splat = primitive(Vector, Float)(broadcast)
larger = primitive(Vector, Vector, Vector)(_larger)
load = primitive(Vector, Integer)(lambda builder, address: read(builder, FLOATS, address))
store = primitive(types.void, Integer, Vector)(lambda builder, to, value: write(builder, value, to))


def _define(symbol: Any, instruction: str) -> None:
    apply = primitive(Vector, Vector, Vector)(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=FUSED)
    )

    @overload(symbol)
    def on_vectors(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  (as the lambda)
        return (lambda a, b: apply(a, b)) if a == b == Vector else None


for _symbol, _instruction in (
    ("add", "fadd"),
    ("sub", "fsub"),
    ("mul", "fmul"),
    ("truediv", "fdiv"),
):
    _define(getattr(operator, _symbol), _instruction)


@primitive(Float, Vector)
def total(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{PANEL}f32"
    return call(builder, name, F32, F32(-0.0), vector, fastmath=("reassoc",))


@primitive(Float, Vector)
def largest(builder: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        vector = _larger(builder, *_halved(builder, vector))
    return builder.extract_element(vector, I32(0))


@primitive(Vector, Vector, Integer, Float)
def first(builder: Any, vector: Any, count: Any, filler: Any) -> Any:
    """The first `count` lanes, and the filler in the others."""
    limit = broadcast(builder, builder.trunc(count, I32))
    kept = builder.icmp_signed("<", WORDS(list(range(PANEL))), limit)
    return builder.select(kept, vector, broadcast(builder, filler))


@primitive(Vector, Vector, Float, Vector)
def where_at_least(builder: Any, vector: Any, floor: Any, chosen: Any) -> Any:
    """`chosen` in the lanes where the vector reaches the floor, and 0 in the others."""
    kept = builder.fcmp_ordered(">=", vector, broadcast(builder, floor))
    return builder.select(kept, chosen, FLOATS(None))


@primitive(Vector, Vector)
def exp(builder: Any, x: Any) -> Any:
    """Within two units in the last place. Below -60 it is 0, which keeps denormals away."""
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
def store_int8(builder: Any, address: Any, vector: Any) -> Any:
    """Returns the whole numbers that it stored."""
    whole = _rounded(builder, vector)
    write(builder, builder.trunc(_integers(builder, whole), BYTES), address)
    return whole


@primitive(Vector, Vector)
def nearest_bfloat16(builder: Any, vector: Any) -> Any:
    bits = builder.add(builder.bitcast(vector, WORDS), WORDS(0x8000))
    return builder.bitcast(builder.and_(bits, WORDS(HIGH)), FLOATS)


@primitive(types.void, Integer, Vector)
def store_pairs(builder: Any, address: Any, bfloats: Any) -> None:
    low, high = _halved(builder, builder.bitcast(bfloats, WORDS))
    write(builder, builder.or_(builder.lshr(low, PAIRS(16)), high), address)
