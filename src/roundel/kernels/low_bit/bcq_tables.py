"""Builds BCQ's lookup tables: every signed sum of each few adjacent inputs.

The entries are int32 fixed point, scaled so that no sum of a token's inputs overflows. That is
about as precise as float32, and integers add faster, by far on a core with no FPU.
"""

from dataclasses import dataclass
from typing import ClassVar

from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, Index, Pointer, Value, maximum
from roundel.lang.libm.float_bits import magnitude_bits
from roundel.lang.targets import Isa
from roundel.ops.nn.bcq import WORD_BITS

#: Smaller magnitudes are raised to this, since the inverse of their scale might overflow.
_MIN_MAGNITUDE = 2.0**-90


def fields_of(isa: Isa) -> range:
    """Returns the bit positions in a code word at which each table index starts."""
    return range(0, WORD_BITS, isa.pick_bits)


@dataclass(frozen=True)
class BcqTables:
    """The tables of a tile of tokens, each of which has one slot."""

    #: [token, column]
    x: View
    #: Scratch: [slot, word, field, entry], and each slot's fixed-point scale.
    entries: View
    scales: View

    #: The fixed-point value that a token's `magnitude` maps to.
    FULL_SCALE: ClassVar[float] = 2.0**30

    def fill(self, builder: KernelBuilder, token: Index, slot: Index) -> None:
        """Fills one token's tables. A NaN or infinite input makes the scale NaN instead."""
        total = maximum(self.magnitude(builder, token), _MIN_MAGNITUDE)
        # The difference is NaN for an infinite total, and otherwise zero.
        scale = total * (1 / self.FULL_SCALE) + (total - total)
        builder.pointer(self.scales, [slot]).store(scale)
        inverse = 1.0 / scale
        with builder.when(scale.equals(scale)):
            for first, count in builder.sweep(0, require_static(self.x.shape[1]), WORD_BITS):
                x = builder.pointer(self.x, [token, first])
                tables = builder.pointer(self.entries, [slot, first // WORD_BITS])
                self.fill_word(builder, tables, x, count, inverse)

    def fill_word(
        self, builder: KernelBuilder, tables: Pointer, x: Pointer, count: int, inverse: Value
    ) -> None:
        bits, fields = builder.isa.pick_bits, fields_of(builder.isa)
        if builder.isa.lanes == 1 and count == WORD_BITS:
            with builder.loop(0, len(fields)) as field:
                _table(builder, tables + field * 2**bits, x + field * bits, bits, inverse)
            return
        for field, start in enumerate(fields):
            inputs = min(max(count - start, 0), bits)
            _table(builder, tables + field * 2**bits, x + start, inputs, inverse)

    def magnitude(self, builder: KernelBuilder, token: Index) -> Value:
        """Returns the sum of a token's absolute inputs, which bounds every signed sum."""
        lanes = builder.isa.lanes
        total = builder.variable(builder.constant(F32.of(lanes), 0))
        for first, count in builder.sweep(0, require_static(self.x.shape[1]), lanes):
            bits = magnitude_bits(builder.pointer(self.x, [token, first]).load(count, lanes))
            total.value += bits.bitcast(F32)
        return ReduceOp.SUM.across_lanes(total.value)


def _table(builder: KernelBuilder, table: Pointer, x: Pointer, count: int, inverse: Value) -> None:
    """Stores one table for `count` inputs. The index's other bits are padding."""
    entries, inputs = 2**builder.isa.pick_bits, [(x + n).load() for n in range(count)]
    if (lanes := builder.isa.lanes) == 1:
        sums = [builder.constant(I32, 0)]
        for fixed in ((value * inverse).to(I32) for value in inputs):
            sums = [total - fixed for total in sums] + [total + fixed for total in sums]
        for entry in range(entries):
            (table + entry).store(sums[entry % len(sums)])
        return
    for first in range(0, entries, lanes):
        total = builder.constant(F32.of(lanes), 0)
        for bit, value in enumerate(inputs):
            signs = tuple(1.0 if (first + lane) >> bit & 1 else -1.0 for lane in range(lanes))
            total = builder.constant(total.type, signs).muladd(value, total)
        (table + first).store((total * inverse).to(I32))
