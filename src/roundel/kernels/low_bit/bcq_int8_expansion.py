"""Expands packed binary codes to int8, for a matmul or for an embedding lookup.

A weight starts at the row's least level, and each digit adds the entry that it selects from its
table. The sum stays within an unsigned byte, so four weights are added as one word.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

from roundel.ir import Dim
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.bcq_int8_packing import BcqPanels, PackedGroup
from roundel.kernels.view import CACHE_LINE, View
from roundel.lang import F32, I32, INDEX, U8, U32, Index, Pointer, Value
from roundel.lang.targets import Isa
from roundel.ops.nn.bcq import WORD_BITS
from roundel.ops.numerics.hybrid import INT8_PEAK

#: A word with 1 in each byte.
ONES = 0x01010101
_WORDS_IN_BLOCK = WORD_BITS // 4
_PREFETCH_BYTES = 12 << 10


class _Digit:
    """One digit of some rows, which has a table of four bytes in each row's lane."""

    def __init__(self, isa: Isa, table: Value, bits: int) -> None:
        self._isa, self._table, self.bits = isa, table, bits
        self._shuffles = isa.shuffles_bytes and table.lanes > 1
        if self._shuffles:
            by_row = table.bitcast(U8)
            picks = [n // 16 * 16 + n % 4 * 4 + n // 4 % 4 for n in range(by_row.lanes)]
            self._by_row, self._by_entry = by_row, by_row.shuffle(picks)

    def entries(self, word: Value, first_bit: int) -> Value:
        """Looks up the field that starts at this bit of each byte."""
        if not self._shuffles:
            low = ((word >> first_bit) & ONES) * ((self._table >> 8) & 255)
            if self.bits == 1:
                return low
            return low + ((word >> (first_bit + 1)) & ONES) * ((self._table >> 16) & 255)
        # An index has the field in one half and the row, of the four in 128 bits, in the other.
        # With a table for either order, a field needs no shift within its nibble.
        nibble, place = divmod(first_bit, 4)
        table, row_stride = (self._by_row, 4) if place < 2 else (self._by_entry, 1)
        rows = tuple(lane % 4 * row_stride * ONES for lane in range(word.lanes))
        field = (word >> (4 * nibble)) & (((2**self.bits - 1) << place) * ONES)
        indices = field | word.builder.constant(word.type, rows)
        return self._isa.shuffle_bytes(table, indices.bitcast(U8)).bitcast(U32)


class Expander:
    """Expands `lanes` rows of a panel. With a static number of planes, tables stay in registers."""

    def __init__(
        self, builder: KernelBuilder, group: PackedGroup, first_row: Index, lanes: int
    ) -> None:
        self._builder, self._group, self._first_row, self._lanes = builder, group, first_row, lanes
        self._digits: list[_Digit] = []
        if isinstance(planes := group.planes, int):
            self._digits = [self._digit(n // 2, min(planes - n, 2)) for n in range(0, planes, 2)]

    def block(self, block: Index) -> list[Value]:
        """Returns 32 weights of each row, as eight words. A byte is its level plus 127."""
        builder, planes = self._builder, self._group.planes
        codes = self._group.codes(block) + self._first_row
        if isinstance(planes, int):
            terms = (self._terms(codes, n, digit) for n, digit in enumerate(self._digits))
            return [reduce(add, column) for column in zip(*terms, strict=True)]
        zeros = builder.constant(U32.of(self._lanes), 0)
        weights = [builder.variable(zeros) for _ in range(_WORDS_IN_BLOCK)]

        def add_digit(number: Index, bits: int) -> None:
            terms = self._terms(codes, number, self._digit(number, bits))
            for weight, term in zip(weights, terms, strict=True):
                weight.value += term

        with builder.loop(0, planes // 2) as number:
            add_digit(number, 2)
        with builder.when((planes & 1).not_equal(0)):
            add_digit(planes // 2, 1)
        return [weight.value for weight in weights]

    def _digit(self, number: Index, bits: int) -> _Digit:
        table = (self._group.table(number) + self._first_row).load(self._lanes)
        return _Digit(self._builder.isa, table, bits)

    def _terms(self, codes: Pointer, number: Index, digit: _Digit) -> list[Value]:
        width, bits = self._group.width, digit.bits
        here = codes + number * (2 * width)
        if self._lanes > 1 and self._first_row == 0 and not self._builder.options.minimize_ram:
            for line in range(0, 4 * bits * width, CACHE_LINE):
                here.prefetch(_PREFETCH_BYTES + line)
        words = [(here + n * width).load(self._lanes) for n in range(bits)]
        return [digit.entries(word, first) for word in words for first in range(0, 8, bits)]


def prefetch_header(builder: KernelBuilder, group: PackedGroup) -> None:
    """Prefetches ahead of a group's steps and tables, as an `Expander` does only for codes."""
    if builder.isa.lanes > 1 and not builder.options.minimize_ram:
        with builder.loop(0, (group.planes + 3) // 2) as vector:
            (group.steps + vector * group.width).prefetch(_PREFETCH_BYTES)


@dataclass(frozen=True)
class GatherBcqRows(Kernel):
    """Looks up rows of one group of columns, so that a tied embedding needs no copy of its own."""

    panels: BcqPanels
    group: int
    indices: View
    #: [pick, column]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as pick:
            row = builder.pointer(self.indices, [pick]).load().to(INDEX)
            place = builder.pointer(self.panels.places, [row]).load().to(INDEX)
            group = self.panels.group(builder, place // self.panels.width, self.group)
            lane = place % self.panels.width
            step = (group.steps + lane).to(F32).load()
            with builder.loop(group.first_block, group.stop_block) as block:
                first = (block - group.first_block) * WORD_BITS
                written = builder.pointer(self.output, [pick, first])
                for number, word in enumerate(Expander(builder, group, lane, 1).block(block)):
                    for byte in range(4):
                        level = ((word >> (8 * byte)) & 255).to(I32) - INT8_PEAK
                        (written + 4 * number + byte).store(level.to(F32) * step)
