"""The GEMM micro-kernel: a few rows of input times one panel, with the sums held in registers.

Weights are packed into panels as in Goto and van de Geijn 2008, "Anatomy of High-Performance Matrix
Multiplication". Projections and both of attention's products use it.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from atom_hf.engine.kernels.compression import add_outliers, decompress, emit_decompress
from atom_hf.engine.kernels.intrinsics import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Intrinsic,
    call,
    kernel,
    primitive,
    read,
    write,
)
from atom_hf.engine.kernels.target import HOST, Target
from atom_hf.engine.kernels.vectors import FLOATS, FUSED, PAIRS, broadcast, joined, widen
from atom_hf.engine.layout import (
    BFLOAT16,
    BLOCK,
    BLOCK_BYTES,
    COMPRESSED,
    FLOAT32,
    GROUP,
    INT8,
    PANEL,
    PANEL_GROUP_BYTES,
)

ROWS = 8 if HOST.lanes == 16 else 2  # as many as the registers hold
# Bytes ahead, for a single row. On a Zen 4, software prefetching costs up to a quarter in speed.
PREFETCH_DISTANCE = 0 if HOST.cpu == "znver4" else 4096

# An address, a prefetch distance in bytes (0 for none), and in_features, which is even.
Panel = tuple[int, int, int]
Rows = tuple[int, int]  # an address, and the row stride in bytes

# The inputs and the bytes of what each float format holds together.
BLOCKS = {FLOAT32: (2, 8 * PANEL), BFLOAT16: (2, 4 * PANEL), COMPRESSED: (BLOCK, BLOCK_BYTES)}
PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}  # by lanes


def _dot_bytes(
    builder: ir.IRBuilder, target: Target, sums: ir.Value, weights: ir.Value, inputs: list[ir.Value]
) -> ir.Value:
    """Adds to each 32-bit lane the products of its four weights and four inputs."""
    lanes, register = target.lanes, sums.type
    if target.has_sdot:
        signed = [builder.bitcast(each, ir.VectorType(I8, 16)) for each in (weights, *inputs)]
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", register, sums, *signed)
    if target.has_vnni:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return call(builder, name, register, sums, weights, *inputs)
    shorts, wide = ir.VectorType(I16, 2 * lanes), ir.VectorType(I32, 2 * lanes)
    weights, even, odd = (builder.bitcast(each, shorts) for each in (weights, *inputs))
    halves = (builder.and_(weights, shorts(255)), even), (builder.lshr(weights, shorts(8)), odd)
    for left, right in halves:
        if lanes in PMADDWD:
            pairs = call(builder, PMADDWD[lanes], register, left, right)
        else:
            products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
            masks = [register(list(range(start, 2 * lanes, 2))) for start in (0, 1)]
            pairs = builder.add(*(builder.shuffle_vector(products, products, m) for m in masks))
        sums = builder.add(sums, pairs)
    return sums


def _prefetch(builder: ir.IRBuilder, address: ir.Value, distance: ir.Value, size: int) -> None:
    with builder.if_then(builder.icmp_signed("!=", distance, I64(0))):
        for offset in range(0, size, 64):
            place = builder.add(builder.add(address, distance), I64(offset))
            pointer = builder.inttoptr(place, I8.as_pointer())
            call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def _advanced(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, size: int) -> ir.Value:
    return builder.add(address, builder.mul(index, I64(size)))


def _accumulate(builder: ir.IRBuilder, slot: ir.Value, a: ir.Value, b: ir.Value) -> None:
    product = builder.fmul(a, b, flags=FUSED)
    builder.store(builder.fadd(builder.load(slot), product, flags=FUSED), slot)


def _unpacked(
    builder: ir.IRBuilder, weight_format: int, block: ir.Value, half: int
) -> list[ir.Value]:
    """The weights of a block's even or odd inputs."""
    if weight_format == FLOAT32:
        return [read(builder, FLOATS, block, half * 4 * PANEL)]
    if weight_format == BFLOAT16:
        return [widen(builder, read(builder, PAIRS, block, half * 2 * PANEL))]
    return emit_decompress(builder, block)[half::2]


def _float_sums(
    builder: ir.IRBuilder,
    weight_format: int,
    panel: ir.Value,
    distance: ir.Value,
    inputs: list[ir.Value],
    in_features: ir.Value,
) -> list[ir.Value]:
    # Even and odd inputs are summed apart, so that a lone row's additions need not wait for each
    # other. A full tile does the same in two sweeps, so no row's bits depend on its neighbours.
    count, size = BLOCKS[weight_format]
    slots = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in inputs]
    blocks = builder.udiv(in_features, I64(count))
    for halves in [(0,), (1,)] if len(inputs) == ROWS else [(0, 1)]:
        # Memory is fastest in order, whatever order the sweeps read it in.
        fetched = _advanced(builder, panel, blocks, halves[0] * size // 2)
        stride = len(halves) * size // 2
        with cgutils.for_range(builder, blocks) as loop:
            _prefetch(builder, _advanced(builder, fetched, loop.index, stride), distance, stride)
            here = _advanced(builder, panel, loop.index, size)
            rows = [_advanced(builder, start, loop.index, 4 * count) for start in inputs]
            for half in halves:
                for pair, weights in enumerate(_unpacked(builder, weight_format, here, half)):
                    for sums, row in zip(slots, rows, strict=True):
                        value = read(builder, F32, row, 8 * pair + 4 * half)
                        _accumulate(builder, sums[half], weights, broadcast(builder, value))
    sums = [builder.fadd(*map(builder.load, sums)) for sums in slots]
    if weight_format == COMPRESSED:
        scales = read(builder, FLOATS, _advanced(builder, panel, blocks, size))
        return [builder.fmul(row, scales) for row in sums]
    return sums


def int8_sums(
    builder: ir.IRBuilder,
    target: Target,
    panel: ir.Value,
    distance: ir.Value,
    inputs: list[ir.Value],
    in_features: ir.Value,
) -> list[ir.Value]:
    lanes, size = target.lanes, target.input_bytes
    register = ir.VectorType(I32, lanes)
    slots = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in inputs]
    with cgutils.for_range(builder, builder.udiv(in_features, I64(GROUP))) as group:
        here = _advanced(builder, panel, group.index, PANEL_GROUP_BYTES)
        rows = [_advanced(builder, start, group.index, size + 8) for start in inputs]
        offsets = [broadcast(builder, read(builder, I32, row, size + 4), lanes) for row in rows]
        sums = [
            [cgutils.alloca_once_value(builder, offset) for _ in range(PANEL // lanes)]
            for offset in offsets
        ]
        with cgutils.for_range(builder, I64(GROUP // 4)) as quad:
            block = _advanced(builder, here, quad.index, 4 * PANEL)
            _prefetch(builder, block, distance, 4 * PANEL)
            weights = [read(builder, register, block, at) for at in range(0, 4 * PANEL, 4 * lanes)]
            for row, parts in zip(rows, sums, strict=True):
                first = _advanced(builder, row, quad.index, 4)
                words = [read(builder, I32, first, at) for at in range(0, size, GROUP)]
                four = [broadcast(builder, word, lanes) for word in words]
                for part, weight in zip(parts, weights, strict=True):
                    builder.store(
                        _dot_bytes(builder, target, builder.load(part), weight, four), part
                    )
        _prefetch(builder, builder.add(here, I64(GROUP * PANEL)), distance, 2 * PANEL)
        scales = widen(builder, read(builder, PAIRS, here, GROUP * PANEL))
        for slot, row, parts in zip(slots, rows, sums, strict=True):
            whole = joined(builder, [builder.load(part) for part in parts])
            scale = builder.fmul(scales, broadcast(builder, read(builder, F32, row, size)))
            _accumulate(builder, slot, builder.sitofp(whole, FLOATS), scale)
    return [builder.load(slot) for slot in slots]


def _tile(weight_format: int, rows: int) -> Intrinsic:
    @primitive(types.void, *[types.int64] * 7, types.boolean)
    def tile(builder: ir.IRBuilder, *values: ir.Value) -> None:
        panel, distance, in_features, source, source_stride, target, target_stride, add = values
        inputs = [_advanced(builder, source, source_stride, row) for row in range(rows)]
        if weight_format == INT8:
            sums = int8_sums(builder, HOST, panel, distance, inputs, in_features)
        else:
            sums = _float_sums(builder, weight_format, panel, distance, inputs, in_features)
        for row, value in enumerate(sums):
            output = _advanced(builder, target, target_stride, row)
            before = builder.select(add, read(builder, FLOATS, output), FLOATS(None))
            write(builder, builder.fadd(before, value), output)

    return tile


def _multiplier(weight_format: int) -> Callable[..., None]:
    several, half, single = (_tile(weight_format, rows) for rows in (ROWS, ROWS // 2, 1))

    @kernel
    def multiply_rows(panel: Panel, rows: int, x: Rows, y: Rows, add: bool) -> None:
        (weights, distance, in_features), (source, x_stride), (target, y_stride) = panel, x, y
        for _ in range(rows // ROWS):
            several(weights, distance, in_features, source, x_stride, target, y_stride, add)
            source, target = source + ROWS * x_stride, target + ROWS * y_stride
        if rows % ROWS >= ROWS // 2:
            half(weights, distance, in_features, source, x_stride, target, y_stride, add)
            source, target = source + ROWS // 2 * x_stride, target + ROWS // 2 * y_stride
        for _ in range(rows % (ROWS // 2)):
            single(weights, distance, in_features, source, x_stride, target, y_stride, add)
            source, target = source + x_stride, target + y_stride

    return multiply_rows


_float32, _bfloat16, _int8 = map(_multiplier, (FLOAT32, BFLOAT16, INT8))
_compressed_row = _tile(COMPRESSED, 1)


@kernel
def multiply(weight_format: int, panel: Panel, rows: int, x: Rows, y: Rows, add: bool) -> None:
    """y[rows, PANEL] = x[rows, in_features] @ panel, or += with `add`."""
    if weight_format == INT8:
        _int8(panel, rows, x, y, add)
    elif weight_format == BFLOAT16:
        _bfloat16(panel, rows, x, y, add)
    else:
        _float32(panel, rows, x, y, add)


@kernel
def multiply_compressed(panel: Panel, rows: int, x: Rows, y: Rows, add: bool, room: int) -> None:
    """As `multiply`. Many rows share one bf16 copy in `room`, and get a lone row's very bits."""
    weights, distance, in_features = panel
    if rows < 4:
        for row in range(rows):
            _compressed_row(
                weights, distance, in_features, x[0] + row * x[1], 0, y[0] + row * y[1], 0, add
            )
    else:
        decompress(weights, in_features, room)
        _bfloat16((room, weights + distance - room, in_features), rows, x, y, add)
    for row in range(rows):
        add_outliers(weights, in_features, x[0] + row * x[1], y[0] + row * y[1])
