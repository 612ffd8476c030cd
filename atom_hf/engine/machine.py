"""What Numba has no spelling for: raw addresses, atomic counters and polite waiting."""

import platform
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from atom_hf.engine.layout import JOB, SEGMENT, STEP

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Lets compiled code call the function. Nothing in it is bounds-checked."""
    return register_jitable(error_model="numpy", _nrt=False)(function)


def primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for compiled code out of `emit(builder, *values)`, which writes LLVM IR."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            cast = [
                context.cast(builder, *pair, to) for pair, to in zip(given, arguments, strict=True)
            ]
            value = emit(builder, *cast)
            return context.get_dummy_value() if result is types.void else value

        def typed(typing: Any, *values: Any) -> Any:
            return result(types.StarArgTuple.from_types(values)), generate

        return intrinsic(typed)

    return define


def call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def read(builder: Any, kind: Any, address: Any, offset: int = 0) -> Any:
    pointer = builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer())
    return builder.load(pointer, align=1)


def write(builder: Any, value: Any, address: Any, offset: int = 0) -> None:
    pointer = builder.inttoptr(builder.add(address, I64(offset)), value.type.as_pointer())
    builder.store(value, pointer, align=1)


def _pointer(kind: Any, element: Any) -> Any:
    return primitive(kind, types.int64)(
        lambda b, address: b.inttoptr(address, element.as_pointer())
    )


def _record(dtype: np.dtype) -> Any:
    return _pointer(from_dtype(dtype), ir.ArrayType(I8, dtype.itemsize))


floats = _pointer(types.CPointer(types.float32), F32)
halves = _pointer(types.CPointer(types.uint16), I16)
words = _pointer(types.CPointer(types.int32), I32)
longs = _pointer(types.CPointer(types.int64), I64)
job_at, segment_at, step_at = map(_record, (JOB, SEGMENT, STEP))


@primitive(types.float32, types.int32)
def float_of_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(types.int64, types.int64)
def observe(builder: Any, address: Any) -> Any:
    """Reads a counter, and with it all that its writer wrote before."""
    return builder.load_atomic(_counter(builder, address), "acquire", 8)


@primitive(types.void, types.int64, types.int64)
def announce(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _counter(builder, address), "release", 8)


@primitive(types.void, types.int64, types.int64)
def increase(builder: Any, address: Any, amount: Any) -> None:
    builder.atomic_rmw("add", _counter(builder, address), amount, "release")


@primitive(types.boolean, types.int64, types.int64)
def claim(builder: Any, address: Any, ticket: Any) -> Any:
    """Moves the counter on if it still stands at this ticket."""
    after = builder.add(ticket, I64(1))
    swap = builder.cmpxchg(_counter(builder, address), ticket, after, "acq_rel", "monotonic")
    return builder.extract_value(swap, 1)


@primitive(types.void)
def pause(builder: Any) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def give_way(builder: Any) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
