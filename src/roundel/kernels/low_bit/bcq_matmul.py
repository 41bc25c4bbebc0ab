"""Multiplies by binary-coded (BCQ) weights with lookup tables, as in LUT-GEMM.

A weight row is a sum of bit planes, each a scale times a vector of ±1. A few adjacent inputs have
so few signed sums that one register holds them all as a table. The bits of a plane index that
table, with one row in each lane, so the weights are never expanded. Rows are sorted by their number
of planes, so that each plane covers a prefix of the rows and fills whole vectors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.ir.dims import ceil_div
from roundel.ir.mapping import drop_pages
from roundel.kernels.copy import Copy
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.bcq_byte_lookup import (
    MAX_WORDS,
    WORD_TABLES,
    BcqDigitTables,
    digit_sums,
)
from roundel.kernels.low_bit.bcq_tables import BcqTables, fields_of
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, I32, INDEX, U8, Index, Pointer, Type, Value, Variable
from roundel.lang.targets import Isa, Target
from roundel.ops.nn.bcq import BcqMatrix

_PREFETCH_BYTES = 8192
_PANELS_IN_A_PIECE = 64


def _vectors_in_panel(isa: Isa) -> int:
    if isa.registers >= 32:
        return 8
    return 4 if isa.lanes > 1 else 2


def _tokens_in_tile(target: Target) -> int:
    """Returns how many tokens' accumulators fit the registers, or 1 where tables must be small."""
    vectors = _vectors_in_panel(target.isa)
    is_one_token = target.options.minimize_ram or target.isa.translates_bytes
    return 1 if is_one_token else max((target.isa.registers - 2 * vectors) // vectors, 1)


@dataclass(frozen=True)
class BcqMatmul(Kernel):
    """Adds the product to zeroed `sums`. Its rows are stripes of the matrix, one per thread."""

    tables: BcqTables
    #: The number of code words in each group of columns, which has scales of its own.
    groups: tuple[int, ...]
    #: For each panel and group: each word of each vector, and then the vectors' scales.
    codes: View
    #: The first panel of each stripe, and the end of the last.
    stripes: View
    #: For each vector, the first of the sorted rows that it adds to.
    first_rows: View
    #: [token, sorted row]
    sums: View

    @property
    def rows(self) -> Dim:
        return require_static(self.stripes.shape[0]) - 1

    def emit(self, builder: KernelBuilder) -> None:
        vectors = _vectors_in_panel(builder.isa)
        stride = (sum(self.groups) + len(self.groups)) * vectors * builder.isa.lanes
        start, stop = (
            builder.pointer(self.stripes, [n]).load().to(INDEX)
            for n in (builder.start, builder.stop)
        )
        count, tile = builder.size(self.sums.shape[0]), require_static(self.tables.scales.shape[0])
        for first, tokens in builder.sweep(0, count, tile):
            with builder.loop(0, tokens) as token:
                self.tables.fill(builder, first + token, token)
            with builder.loop(start, stop) as panel:
                totals = self._panel(builder, builder.pointer(self.codes) + panel * stride, tokens)
                first_rows = builder.pointer(self.first_rows) + panel * vectors
                for number in range(vectors):
                    row = (first_rows + number).load().to(INDEX)
                    for token, total in enumerate(per_token[number].value for per_token in totals):
                        place = builder.pointer(self.sums, [first + token, row])
                        token_scale = builder.pointer(self.tables.scales, [token]).load()
                        place.store(total.muladd(token_scale, place.load(total.lanes)))

    def _panel(self, builder: KernelBuilder, codes: Pointer, tokens: int) -> list[list[Variable]]:
        lanes, vectors = builder.isa.lanes, _vectors_in_panel(builder.isa)
        width = vectors * lanes

        totals, words_before = _zero_accumulators(builder, F32, tokens), 0
        for words, equal_groups in groupby(self.groups):
            count = len(list(equal_groups))
            with builder.loop(0, count) as group:
                here = codes + group * ((words + 1) * width)
                for sums in self._sums(builder, here, words_before + group * words, words, tokens):
                    for number in range(vectors):
                        scale = (here + words * width + number * lanes).load(lanes).bitcast(F32)
                        for total, part in zip(totals, sums, strict=True):
                            real = part[number].to(F32)
                            total[number].value = real.muladd(scale, total[number].value)
            codes += count * (words + 1) * width
            words_before += count * words
        return totals

    def _sums(
        self, builder: KernelBuilder, codes: Pointer, first: Index, words: int, tokens: int
    ) -> Iterator[list[list[Value]]]:
        """Yields, perhaps inside a loop, the int32 sums of each token over parts of a group."""
        width = _vectors_in_panel(builder.isa) * builder.isa.lanes
        if isinstance(self.tables, BcqDigitTables):
            for word, count in builder.sweep(0, words, MAX_WORDS):
                tables = builder.pointer(self.tables.entries, [0, first + word])
                yield [digit_sums(builder, codes + word * width, tables, count, width)]
            return
        sums = _zero_accumulators(builder, I32, tokens)
        with builder.loop(0, words) as word:
            tables = builder.pointer(self.tables.entries, [0, first + word])
            self._word(builder, codes + word * width, tables, sums)
        yield [[total.value for total in per_token] for per_token in sums]

    def _word(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        tables: Pointer,
        sums: Sequence[Sequence[Variable]],
    ) -> None:
        isa, lanes, vectors = builder.isa, builder.isa.lanes, len(sums[0])
        if not builder.options.minimize_ram:
            for line in range(0, 4 * vectors * lanes, CACHE_LINE):
                codes.prefetch(_PREFETCH_BYTES + line)
        # Shifts compete with the look-ups, and a load from a later byte does as well as one.
        by_bytes = lanes > 1 and 8 % isa.pick_bits == 0
        fields = 8 // isa.pick_bits if by_bytes else len(fields_of(isa))
        entries = self.tables.entries
        with builder.loop(0, 4 if by_bytes else 1) as byte:
            here = (codes.to(U8) + byte).to(I32) if by_bytes else codes
            first = tables + byte * require_static(entries.offset_of([0, 0, fields]))
            words = [(here + n * lanes).load(lanes) for n in range(vectors)]
            for field in range(fields):
                indices = [word >> field * isa.pick_bits for word in words]
                for token, totals in enumerate(sums):
                    table = first + require_static(entries.offset_of([token, 0, field]))
                    for total, index in zip(totals, indices, strict=True):
                        total.value += isa.pick(table, index)


def _zero_accumulators(builder: KernelBuilder, element: Type, tokens: int) -> list[list[Variable]]:
    zeros = builder.constant(element.of(builder.isa.lanes), 0)
    vectors = _vectors_in_panel(builder.isa)
    return [[builder.variable(zeros) for _ in range(vectors)] for _ in range(tokens)]


class SortedResult(NamedTuple):
    """A BCQ product whose output rows are still sorted by their number of bit planes."""

    kernels: list[Kernel]
    #: [token, sorted row]
    sums: View
    #: Each row's position in the sorted order, or None if sorting moved no row.
    ranks: Array | None


def bcq_matmul(target: Target, x: View, groups: Sequence[BcqMatrix]) -> SortedResult:
    """Multiplies x [token, column] by constant column groups that have equal row clusters."""
    lanes, vectors = target.isa.lanes, _vectors_in_panel(target.isa)
    bits, first_planes = groups[0].planes_by_row()
    order = np.argsort(-bits, kind="stable")
    planes, first_rows = [], []
    for bit in range(bits.max()):
        rows = order[: np.count_nonzero(bits > bit)]
        planes.append(np.pad(first_planes[rows] + bit, (0, -len(rows) % lanes), constant_values=-1))
        first_rows.append(np.arange(0, len(rows), lanes))
    panels, firsts, stripes = _in_stripes(
        np.concatenate(planes).reshape(-1, lanes),
        np.concatenate(first_rows),
        vectors,
        target.options.threads,
    )

    words = tuple(require_static(group.binary.shape[1]) for group in groups)
    length = panels.size * (sum(words) + len(words))
    tokens = _tokens_in_tile(target)
    tokens = min(tokens, x.shape[0]) if isinstance(x.shape[0], int) else tokens
    by_bytes = target.isa.translates_bytes
    entries = WORD_TABLES if by_bytes else (len(fields_of(target.isa)), 2**target.isa.pick_bits)
    tables = View.scratch(DType.INT32, (tokens, sum(words), *entries))
    sums = View.scratch(DType.FLOAT32, (x.shape[0], ceil_div(len(bits), lanes) * lanes))
    kernel = BcqMatmul(
        (BcqDigitTables if by_bytes else BcqTables)(
            x, tables, View.scratch(DType.FLOAT32, (tokens,))
        ),
        words,
        deferred(DType.INT32, length, partial(_pack_codes, groups, panels, by_bytes)),
        View.constant(stripes),
        View.constant(firsts).at(0),
        sums,
    )
    ranks = None if (np.diff(order) > 0).all() else np.argsort(order)
    return SortedResult([Copy.filling(sums, 0), kernel], sums.sliced(1, 0, len(bits)), ranks)


def _in_stripes(
    planes: Array, first_rows: Array, vectors: int, count: int
) -> tuple[Array, Array, Array]:
    """Splits the vectors into `count` stripes of whole panels, no two of which share a row.

    Returns the panels, each vector's first row, and each stripe's first panel.
    """
    counts = np.cumsum(np.bincount(first_rows))
    owners = (counts[first_rows] - 1) * count // len(first_rows)
    stripes = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
    # A stripe is filled up with copies of its last vector, which add nothing.
    whole = [np.pad(stripe, (0, -len(stripe) % vectors), "edge") for stripe in stripes]
    chosen = np.concatenate(whole)
    panels = np.where(np.diff(chosen, prepend=-1)[:, np.newaxis], planes[chosen], -1)
    starts = np.cumsum([0, *map(len, whole)]) // vectors
    return (
        panels.reshape(starts[-1], -1),
        first_rows[chosen].astype(np.int32),
        starts.astype(np.int32),
    )


def _pack_codes(groups: Sequence[BcqMatrix], panels: Array, by_bytes: bool) -> Iterator[Array]:
    """Yields the packed codes and scales. `panels` has each lane's plane, or -1 for padding."""
    for first in range(0, len(panels), _PANELS_IN_A_PIECE):
        planes, parts = panels[first : first + _PANELS_IN_A_PIECE], []
        for group in groups:
            assert group.binary.value is not None and group.scales.value is not None
            scales = np.where(planes < 0, np.float32(0), group.scales.value[planes])
            words = group.binary.value[planes]
            # For a lookup by bytes, the same byte of every lane is stored together.
            codes = words.view(np.uint8).mT.copy().view(np.int32) if by_bytes else words.mT
            parts += [codes.reshape(words.mT.shape), scales.view(np.int32)[:, np.newaxis]]
        drop_pages(groups[0].binary.data)
        yield np.concatenate(parts, axis=1)
