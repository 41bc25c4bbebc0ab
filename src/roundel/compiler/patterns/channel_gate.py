"""Multiplies a quantized image by a gate for each channel, as squeeze-and-excite does.

For one value of the gate, the requantized product is a fixed-point linear function of x (a line),
(x * slope + offset) >> bits. The compiler fits such a line to the reference's results for each of
the gate's 256 values. A small kernel looks up each channel's line, so that a pixel costs a
multiply, an add and a shift.
"""

from math import gcd
from typing import NamedTuple

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import size_hint
from roundel.kernels.arithmetic.requantize import bounded, parameters
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Formula, Table
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.map import Map
from roundel.kernels.ragged_rows import FULL_RUN
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import Value, select
from roundel.lang.targets import Isa
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul

#: Looking up a channel's line pays only if it then serves this many pixels.
_MIN_PIXELS = 100
#: With fewer fractional bits the lines rarely fit, and with more they may overflow.
_BITS = range(16, 24)
_SLOPE_ADJUSTMENTS = np.array([0, -1, 1])
_BYTES = np.arange(-128, 128)
_UNBOUNDED = 2**40


class Lines(NamedTuple):
    """For each value of the gate, a line that gives the exact results."""

    bits: int
    slopes: Array
    #: One row, or, since ties round away from zero, one for negative x and one for the rest.
    offsets: Array


class ChannelGate(FusedOp):
    """An int8 MUL of an image by a gate for each channel, which are its inputs in that order."""

    name = "CHANNEL_GATE"
    anchor: Mul
    lines: Lines

    @classmethod
    def fuse_at(cls, op: Operator, dataflow: OperatorGraph) -> None:
        if not (isinstance(op, Mul) and op.is_quantized and op.output.dtype is DType.INT8):
            return
        x, gate = (op.a, op.b) if op.a.shape == op.output.shape else (op.b, op.a)
        if (
            x.shape == op.output.shape
            and x.rank > 1
            and x.shape[-1:] == gate.shape[-1:]
            and size_hint(x.size) >= _MIN_PIXELS * max(size_hint(gate.size), 1)
            and all(t.scales.size == 1 and not t.is_constant for t in (x, gate, op.output))
            # Otherwise the product can join the epilogue that computes x.
            and not dataflow.has_one_use(x)
            and (lines := _fit_lines(op, x, gate))
        ):
            fused = cls(op, [], [x, gate], op.outputs)
            fused.lines = lines
            dataflow.fuse(fused)


def _fit_lines(op: Mul, x: Tensor, gate: Tensor) -> Lines | None:
    """Returns lines that are exact for all 65,536 pairs of bytes, if there are such."""
    row, column = _BYTES.astype(np.int8), _BYTES.astype(np.int8)[:, np.newaxis]
    expected = op.evaluate(row, column) if x is op.a else op.evaluate(column, row)
    real_slopes = (_BYTES - gate.zero_point) * (x.scale * gate.scale / op.output.scale)
    largest = 256 * (np.abs(real_slopes).max() + 1)
    bits = min(30 - int(min(largest, _UNBOUNDED)).bit_length(), _BITS[-1])
    if bits not in _BITS:
        return None
    # Each result bounds the offset from both sides, unless it is clamped: [adjustment, gate, x].
    slopes = np.rint(real_slopes * 2**bits).astype(np.int64) + _SLOPE_ADJUSTMENTS[:, np.newaxis]
    exact = (expected.astype(np.int64) << bits) - slopes[..., np.newaxis] * _BYTES
    floors = np.where(expected > op.bounds[0], exact, -_UNBOUNDED)
    ceilings = np.where(expected < op.bounds[1], exact + (1 << bits) - 1, _UNBOUNDED)
    zero, gates = x.zero_point - _BYTES[0], np.arange(len(_BYTES))
    for sides in ([np.s_[:]], [np.s_[:zero], np.s_[zero:]]):
        least = np.array([floors[..., side].max(-1, initial=-_UNBOUNDED) for side in sides])
        greatest = np.array([ceilings[..., side].min(-1, initial=_UNBOUNDED) for side in sides])
        fits = (least <= greatest).all(axis=0)
        if fits.any(axis=0).all():
            best = fits.argmax(axis=0)
            chosen = slopes[best, gates]
            ideal = ((2 * op.output.zero_point + 1) << (bits - 1)) - chosen * x.zero_point
            offsets = np.clip(ideal, least[:, best, gates], greatest[:, best, gates])
            overflows = (np.abs(offsets) + 128 * np.abs(chosen)).max() >= 2**31
            return None if overflows else Lines(bits, chosen, offsets)
    return None


@Formula
def _look_up_gate(isa: Isa, gate: Value, table: Table) -> Value:
    return isa.look_up(table.pointer(gate.builder), gate + UNSIGNED_OFFSET)


@Formula
def _evaluate_line(
    _: Isa, x: Value, bits: Value, zero: Value, slope: Value, *offsets: Value
) -> Value:
    offset = select(x < zero, *offsets) if len(offsets) > 1 else offsets[0]
    return (x * slope + offset) >> bits


@lowers(ChannelGate, layouts=Layouts.BORDERED, fuses_epilogue=always)
def channel_gate(op: ChannelGate, context: LoweringContext) -> list[Kernel]:
    (x, gate), (bits, slopes, offsets) = op.node.operands, op.lines
    tables = [Table.of(entries.astype(np.int32)) for entries in (slopes, *offsets)]
    *leading, channels = x.shape
    repeats = _pixels_per_row(x, gate)
    rows = [View.scratch(DType.INT32, (*gate.shape[:-1], repeats, channels)) for _ in tables]
    kernels: list[Kernel] = []
    for row, table in zip(rows, tables, strict=True):
        first, others = row.at(0, gate.rank - 1), row.sliced(gate.rank - 1, 1, repeats - 1)
        kernels.append(Map.of(Epilogue.of(first, _look_up_gate(context.view(gate), table))))
        if repeats > 1:
            kernels.append(Copy.of(first.expanded(gate.rank - 1), others))
    by_channel = [row.at(0, gate.rank - 1) for row in rows]
    product = _evaluate_line(
        context.view(x), *parameters(np.int32, bits, x.zero_point), *by_channel
    )
    epilogue = context.epilogue(bounded(product, op.anchor.bounds))
    repeated = {row.buffer for row in rows}

    def widened(view: View) -> View | None:
        """Merges `repeats` pixels into the last axis, if they follow each other in memory."""
        *outer, by_pixel, by_channel = view.strides
        if by_pixel != by_channel * channels and view.buffer not in repeated:
            return None
        shape = *leading[:-1], leading[-1] // repeats, repeats * channels
        return view.restrided(shape, (*outer, by_pixel * repeats, by_channel))

    views = [wide for wide in map(widened, views_in(epilogue)) if wide]
    is_wide = len(views) == len(views_in(epilogue))
    return [*kernels, Map.of(epilogue.rearranged(lambda _: views) if is_wide else epilogue)]


def _pixels_per_row(x: Tensor, gate: Tensor) -> int:
    """Returns how many pixels to take at a time, so that their channels fill whole vectors."""
    width, channels = x.shape[-2:]
    varies_along_row = gate.rank > 1 and gate.shape[-2] != 1
    if varies_along_row or not (isinstance(width, int) and isinstance(channels, int)):
        return 1
    return gcd(width, FULL_RUN // gcd(channels, FULL_RUN))
