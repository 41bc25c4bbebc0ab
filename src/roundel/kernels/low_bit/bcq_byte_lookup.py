"""Implements the BCQ table lookup with NEON's TBL, whose table holds only 16 bytes.

A signed sum of four inputs has 21 bits, which are split into three 7-bit digits with a table each.
One lookup then serves 16 rows, and the digits for a byte's two nibbles still add as bytes.
"""

from roundel.ir.dims import ceil_div
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.low_bit.bcq_tables import BcqTables
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import CACHE_LINE, require_static
from roundel.lang import F32, I8, I16, I32, U8, Index, Pointer, Value, concatenate, maximum
from roundel.lang.libm.float_bits import ROUNDER, magnitude_bits
from roundel.lang.targets.arm import from_table, halves
from roundel.ops.nn.bcq import WORD_BITS

_FIELD_BITS = 4
_ENTRIES = 2**_FIELD_BITS
_DIGITS, _DIGIT_BITS = 3, 7
#: The shape, in int32, of the tables for one word of codes.
WORD_TABLES = WORD_BITS // _FIELD_BITS, _DIGITS * _ENTRIES // 4
#: The digits of so many words add up within int16.
MAX_WORDS = 32
_PREFETCH_BYTES = 4096


class BcqDigitTables(BcqTables):
    #: A sum of four is at most four times the greatest input, and must stay below 2**20.
    FULL_SCALE = 2.0**18 - 1

    def magnitude(self, builder: KernelBuilder, token: Index) -> Value:
        greatest = builder.variable(builder.constant(I32.of(4), 0))
        for first, count in builder.sweep(0, require_static(self.x.shape[1]), 4):
            bits = magnitude_bits(builder.pointer(self.x, [token, first]).load(count, 4))
            greatest.value = maximum(greatest.value, bits)
        return ReduceOp.MAX.across_lanes(greatest.value).bitcast(F32)

    def fill_word(
        self, builder: KernelBuilder, tables: Pointer, x: Pointer, count: int, inverse: Value
    ) -> None:
        size = _DIGITS * _ENTRIES
        for first, inputs in builder.sweep(0, count, _FIELD_BITS):
            loaded = (x + first).load(inputs, 4) * inverse
            _store_digits(tables.to(U8) + first // _FIELD_BITS * size, loaded)
        for field in range(ceil_div(count, _FIELD_BITS), WORD_TABLES[0]):
            for digit in range(_DIGITS):
                (tables.to(U8) + field * size + digit * _ENTRIES).store(0, _ENTRIES)


def _store_digits(tables: Pointer, scaled: Value) -> None:
    builder = scaled.builder
    signs = [
        builder.constant(F32.of(4), s) for s in ((-1.0, 1.0, -1.0, 1.0), (-1.0, -1.0, 1.0, 1.0))
    ]
    low, high = (signs[0].muladd(scaled.lane(n), signs[1] * scaled.lane(n + 1)) for n in (0, 2))
    entries = concatenate([(low + high.lane(n) + ROUNDER).bitcast(I32) for n in range(4)])
    for digit in range(_DIGITS):
        bits = (entries >> digit * _DIGIT_BITS).to(U8)
        # The top digit is signed, so its byte keeps the eighth bit as a sign extension.
        (tables + digit * _ENTRIES).store(bits if digit == _DIGITS - 1 else bits & 127)


def digit_sums(
    builder: KernelBuilder, codes: Pointer, tables: Pointer, words: int, rows: int
) -> list[Value]:
    """Returns the rows' sums as int32 vectors, in order. The codes are [word, byte, row]."""
    zeros = builder.constant(I16.of(8), 0)
    accumulators = [[builder.variable(zeros) for _ in range(rows // 8)] for _ in range(_DIGITS)]
    with builder.loop(0, 4 * words, 2) as first:
        here = codes.to(U8) + first * rows
        entries = tables.to(U8) + first * (2 * _DIGITS * _ENTRIES)
        for line in range(0, 2 * rows, CACHE_LINE):
            here.prefetch(_PREFETCH_BYTES + line)
        for byte in range(2):
            stored = [(here + byte * rows + row).load(16) for row in range(0, rows, 16)]
            fields = [(both & 15, both >> 4) for both in stored]
            for digit, totals in enumerate(accumulators):
                places = ((2 * byte + half) * _DIGITS + digit for half in (0, 1))
                pair = [[(entries + place * _ENTRIES).load(_ENTRIES)] for place in places]
                for number, indices in enumerate(fields):
                    low, high = map(from_table, pair, indices)
                    found = (low + high).bitcast(I8 if digit == _DIGITS - 1 else U8)
                    for accumulator, half in zip(totals[2 * number :], halves(found), strict=False):
                        accumulator.value += half.to(I16)
    parts = [
        [half.to(I32) for accumulator in totals for half in halves(accumulator.value)]
        for totals in accumulators
    ]
    return [a + (b << _DIGIT_BITS) + (c << 2 * _DIGIT_BITS) for a, b, c in zip(*parts, strict=True)]
