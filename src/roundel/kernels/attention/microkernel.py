"""The register tile that both products of attention use, for floats and for bytes.

Each lane holds one column of the right operand, so no product ends in a horizontal sum. A K step
takes one float, or four bytes, from each column.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from roundel.ir import DType
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import CACHE_LINE, UNSIGNED_OFFSET, View
from roundel.lang import F32, I8, I16, I32, U8, Index, Pointer, Value, Variable
from roundel.lang.targets import Isa
from roundel.lang.targets.microcontroller import Microcontroller

#: The bytes that one lane of a dot product takes.
DOT_DEPTH = 4
_UNROLLED_STEPS = 4


class Columns(NamedTuple):
    """Up to one vector of the right operand's columns, at the first K step."""

    start: Pointer
    length: int


def register_tile(isa: Isa) -> tuple[int, int]:
    """Returns how many rows by how many vectors of accumulators fill the registers."""
    if isa.has_lane_multiply:
        return (5, 4) if isa.registers >= 32 else (4, 2)
    if isa.lanes == 1:
        has_fpu = isinstance(isa, Microcontroller) and isa.float_registers
        return (4, 4) if has_fpu else (1, 4)
    if isa.registers <= 8:
        return 3, 2
    if isa.hoists_loads:
        return 4, 2
    return (6, 4) if isa.registers >= 32 else (6, 2)


def row_tiles(builder: KernelBuilder, rows: Index) -> Iterator[tuple[Index, int]]:
    """Yields, inside loops, the first row and the height of each register tile."""
    height = register_tile(builder.isa)[0]
    return builder.sweep(0, rows, height, min(height, 3))


def left_dtype(isa: Isa, *, is_signed: bool) -> DType:
    """Returns the type in which the left operand of an integer product is kept."""
    # Without a byte dot product, the int16 one takes a step's even bytes and then its odd ones.
    if isa.has_int16_dot and not (isa.dot_input or isa.has_lane_multiply):
        return DType.INT16
    return DType.INT8 if is_signed else DType.UINT8


def store_left(builder: KernelBuilder, view: View, position: Sequence[Index], codes: Value) -> None:
    """Stores the low bits of int32 lanes into a left operand, in the order that is multiplied."""
    if view.element == I16 and codes.lanes > 1:
        steps = range(0, codes.lanes, DOT_DEPTH)
        codes = codes.shuffle([step + n for step in steps for n in (0, 2, 1, 3)])
    builder.pointer(view, position).store(codes.to(view.element))


def multiply_tile(
    builder: KernelBuilder,
    rows: Sequence[Pointer],
    columns: Sequence[Columns],
    steps: Index,
    stride: Index,
    row_sums: Sequence[Pointer] = (),
    prefetch: Index | None = None,
) -> list[list[Value]]:
    """Returns the products, for each row and vector of columns. `stride` leads to the next K step.

    Signed rows of integers come with their sums, as x86 multiplies them only by unsigned bytes.
    `prefetch` is the distance in bytes to the columns that the next block of keys reads.
    """
    isa, is_float = builder.isa, rows[0].element == F32
    zeros = builder.constant((F32 if is_float else I32).of(isa.lanes), 0)
    starts = [[zeros] * len(columns)] * len(rows)
    # Where an operand's sign bit is flipped to suit the instruction, the sums start by undoing it.
    flips_rows = rows[0].element == U8 and isa.dot_input != U8 and isa.lanes > 1
    if flips_rows:
        starts = [[s * UNSIGNED_OFFSET for s in _column_sums(builder, columns, steps, stride)]]
        starts *= len(rows)
    elif rows[0].element == I8 and isa.dot_input == U8:
        offsets = ((total.load() * -UNSIGNED_OFFSET).splat(isa.lanes) for total in row_sums)
        starts = [[offset] * len(columns) for offset in offsets]
    accumulators = [[builder.variable(start) for start in row] for row in starts]
    if is_float and isinstance(isa, Microcontroller) and isa.float_registers:
        _multiply_in_order(builder, accumulators, rows, columns, steps, stride)
        return [[accumulator.value for accumulator in row] for row in accumulators]

    def load(row: Pointer, count: int) -> Value:
        loaded = row.load(count)
        return (loaded ^ UNSIGNED_OFFSET).bitcast(I8) if flips_rows else loaded

    depth = 1 if is_float else DOT_DEPTH
    # NEON multiplies by any lane of a vector, so one load serves several steps.
    for first, count in builder.sweep(0, steps, isa.lanes if isa.has_lane_multiply else 1):
        shared = [load(row + first * depth, count * depth) for row in rows] if count > 1 else []
        for lane in range(count):
            offset = (first + lane) * stride
            # Few rows make a decoding step, whose columns come from memory.
            if prefetch is not None and len(rows) < register_tile(isa)[0] and isa.lanes > 1:
                for column in columns[:: CACHE_LINE // (isa.lanes * I32.bytes)]:
                    (column.start + offset).prefetch(prefetch)
            rights = [_right_operands(isa, c.start + offset, c.length, rows[0]) for c in columns]
            for number, row_accumulators in enumerate(accumulators):
                if shared:
                    lefts = [_broadcast_word(isa, shared[number], lane)]
                else:
                    lefts = _left_operands(isa, rows[number] + first * depth, load)
                for accumulator, parts in zip(row_accumulators, rights, strict=True):
                    for left, right in zip(lefts, parts, strict=True):
                        accumulator.value = _multiply_add(isa, accumulator.value, left, right)
    return [[accumulator.value for accumulator in row] for row in accumulators]


def _multiply_in_order(
    builder: KernelBuilder,
    accumulators: Sequence[Sequence[Variable]],
    rows: Sequence[Pointer],
    columns: Sequence[Columns],
    steps: Index,
    stride: Index,
) -> None:
    """Unrolls the K loop for a scalar FPU. Barriers keep the compiler from loading far ahead."""
    isa = builder.isa
    assert isinstance(isa, Microcontroller)
    # Rows are contiguous, so if K is not, the columns are.
    are_adjacent = isinstance(stride, int) and stride > 1
    for first, count in builder.sweep(0, steps, _UNROLLED_STEPS):
        lefts, rights = [row + first for row in rows], [c.start + first * stride for c in columns]
        for step in range(count):
            if are_adjacent:
                held = isa.load_floats(rights[0] + step * stride, len(columns))
            else:
                held = [(right + step * stride).load() for right in rights]
            for left, row_accumulators in zip(lefts, accumulators, strict=True):
                x = (left + step).load()
                for accumulator, right in zip(row_accumulators, held, strict=True):
                    accumulator.value = right.muladd(x, accumulator.value)
                    builder.schedule_barrier(accumulator.value)


def _column_sums(
    builder: KernelBuilder, columns: Sequence[Columns], steps: Index, stride: Index
) -> list[Value]:
    isa = builder.isa
    sums = [builder.variable(builder.constant(I32.of(isa.lanes), 0)) for _ in columns]
    ones = builder.constant(I8.of(isa.lanes * DOT_DEPTH), 1)
    with builder.loop(0, steps) as step:
        for total, (start, length) in zip(sums, columns, strict=True):
            codes = (start + step * stride).load(length * DOT_DEPTH, ones.lanes)
            total.value = isa.dot(total.value, codes, ones)
    return [total.value for total in sums]


def _broadcast_word(isa: Isa, loaded: Value, number: int) -> Value:
    if loaded.type.is_float:
        return loaded.lane(number)
    return loaded.bitcast(I32).lane(number).splat(isa.lanes).bitcast(loaded.type.scalar)


def _left_operands(isa: Isa, row: Pointer, load: Callable[[Pointer, int], Value]) -> list[Value]:
    """Loads one K step of a row, as one operand for each instruction that the step takes."""
    if row.element == F32:
        return [row.load()]
    if isa.lanes == 1:
        return [(row + n).load().to(I32) for n in range(DOT_DEPTH)]
    word = I32.bytes // row.element.bytes
    return [_broadcast_word(isa, load(row + n, word), 0) for n in range(0, DOT_DEPTH, word)]


def _right_operands(isa: Isa, columns: Pointer, length: int, row: Pointer) -> list[Value]:
    """Loads one K step of some columns, to match `_left_operands` of the row."""
    if row.element == F32:
        return [columns.load(length, isa.lanes)]
    if isa.lanes == 1:
        return [(columns + n).load().to(I32) for n in range(DOT_DEPTH)]
    codes = columns.load(length * DOT_DEPTH, isa.lanes * DOT_DEPTH)
    if row.element == I16:
        return [(codes.bitcast(I16) << 8) >> 8, codes.bitcast(I16) >> 8]
    is_unsigned = row.element == I8 and isa.dot_input == U8
    return [codes.bitcast(U8) ^ UNSIGNED_OFFSET if is_unsigned else codes]


def _multiply_add(isa: Isa, sums: Value, left: Value, right: Value) -> Value:
    if left.type.bits == 32:
        return right.muladd(left, sums)
    if left.type.bits == 16:
        return isa.pair_dot(sums, left, right)
    return isa.dot(sums, left, right) if left.type.scalar == U8 else isa.dot(sums, right, left)
