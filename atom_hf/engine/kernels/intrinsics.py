"""LLVM intrinsics that Numba lacks: raw pointers, atomics and spin-wait hints."""

import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, register_jitable

from atom_hf.engine.layout import JOB, SEGMENT, SEQUENCE, STEP

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
# Kernels never raise or allocate, and Python does not call them through Numba.
KERNEL_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
Emitter = Callable[..., ir.Value | None]
Intrinsic = Any  # only compiled code can call one, and Numba types its arguments


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Lets compiled code call the function. Nothing in it is bounds-checked."""
    return register_jitable(**KERNEL_OPTIONS)(function)


def primitive(result: types.Type, *arguments: types.Type) -> Callable[[Emitter], Intrinsic]:
    """Makes a function for compiled code out of `emit(builder, *values)`, which writes LLVM IR."""

    def define(emit: Emitter) -> Intrinsic:
        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: list[ir.Value],
        ) -> ir.Value:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            cast = [
                context.cast(builder, *pair, to) for pair, to in zip(given, arguments, strict=True)
            ]
            value = emit(builder, *cast)
            return context.get_dummy_value() if result is types.void else value

        def typed(typing_context: object, *values: types.Type) -> tuple[Signature, Emitter]:
            return result(types.StarArgTuple.from_types(values)), generate

        return intrinsic(typed)

    return define


def call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **flags: object
) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def read(builder: ir.IRBuilder, kind: ir.Type, address: ir.Value, offset: int = 0) -> ir.Value:
    pointer = builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer())
    return builder.load(pointer, align=1)


def write(builder: ir.IRBuilder, value: ir.Value, address: ir.Value, offset: int = 0) -> None:
    pointer = builder.inttoptr(builder.add(address, I64(offset)), value.type.as_pointer())
    builder.store(value, pointer, align=1)


def _pointer(kind: types.Type, element: ir.Type) -> Intrinsic:
    return primitive(kind, types.int64)(
        lambda b, address: b.inttoptr(address, element.as_pointer())
    )


def _record(dtype: np.dtype) -> Intrinsic:
    return _pointer(from_dtype(dtype), ir.ArrayType(I8, dtype.itemsize))


floats = _pointer(types.CPointer(types.float32), F32)
halves = _pointer(types.CPointer(types.uint16), I16)
words = _pointer(types.CPointer(types.int32), I32)
longs = _pointer(types.CPointer(types.int64), I64)
doubles = _pointer(types.CPointer(types.float64), ir.DoubleType())
job_at, segment_at, sequence_at, step_at = map(_record, (JOB, SEGMENT, SEQUENCE, STEP))


@primitive(types.float32, types.int32)
def float_of_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(bits, F32)


def _counter(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(types.int64, types.int64)
def load_acquire(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(_counter(builder, address), "acquire", 8)


@primitive(types.void, types.int64, types.int64)
def store_release(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, _counter(builder, address), "release", 8)


@primitive(types.void, types.int64, types.int64)
def fetch_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> None:
    builder.atomic_rmw("add", _counter(builder, address), amount, "release")


@primitive(types.void, types.int64, types.int64)
def fetch_max(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.atomic_rmw("max", _counter(builder, address), value, "release")


@primitive(types.boolean, types.int64, types.int64, types.int64)
def compare_exchange(
    builder: ir.IRBuilder, address: ir.Value, expected: ir.Value, new: ir.Value
) -> ir.Value:
    swap = builder.cmpxchg(_counter(builder, address), expected, new, "acq_rel", "monotonic")
    return builder.extract_value(swap, 1)


@primitive(types.void)
def pause(builder: ir.IRBuilder) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def sched_yield(builder: ir.IRBuilder) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
