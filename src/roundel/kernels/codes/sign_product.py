"""Products with binary-coded matrices, by looking up sums and never expanding the weights.

A few neighbouring inputs have so few signed sums that one register holds them all. The bits of a
plane pick from it, with a lane for each row. Rows are sorted by their number of planes, so that
each plane serves a run of them and every vector of signs is alike, whatever the clusters are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.ir.mapping import drop_pages
from roundel.kernels.copy import Copy
from roundel.kernels.deferred import deferred
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import CACHE_LINE, View, static
from roundel.lang import F32, I32, INDEX, U8, Index, Pointer, Value, Variable
from roundel.lang.targets import Target
from roundel.ops.bcq import WORD_BITS, CodedMatrix

_PREFETCH_BYTES = 4096
_PANELS_IN_A_PIECE = 64


def _vectors_in_panel(target: Target) -> int:
    return 6 if target.registers >= 32 else 4 if target.lanes > 1 else 2


def _tokens_in_tile(target: Target) -> int:
    """Each token has a sum for each vector. A small device has room for one token's tables."""
    vectors = _vectors_in_panel(target)
    return 1 if target.frugal else max((target.registers - 2 * vectors) // vectors, 1)


def _fields(target: Target) -> range:
    """Where in a word the bits of each look-up start."""
    return range(0, WORD_BITS, target.pick_bits)


@dataclass(frozen=True)
class SignProduct(Kernel):
    """Adds to sums that were cleared. Its rows are the tokens."""

    #: [token, column]
    x: View
    #: The words in each group of columns, which has scales of its own.
    groups: tuple[int, ...]
    #: For each panel and group: each word of each vector, and then the vectors' scales.
    codes: View
    #: The number of panels, then for each vector the first of the sorted rows that it adds to.
    places: View
    #: [token, word, field, entry]
    tables: View
    #: [token, sorted row]
    sums: View

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, frame: Frame) -> None:
        vectors = _vectors_in_panel(frame.target)
        stride = (sum(self.groups) + len(self.groups)) * vectors * frame.target.lanes
        panels = frame.pointer(self.places).load().to(INDEX)
        for first, tokens in frame.sweep(frame.start, frame.stop, static(self.tables.shape[0])):
            with frame.loop(0, tokens) as token:
                self._tabulate(frame, first + token, token)
            with frame.loop(0, panels) as panel:
                totals = self._panel(frame, frame.pointer(self.codes) + panel * stride, tokens)
                places = frame.pointer(self.places) + (panel * vectors + 1)
                for number in range(vectors):
                    row = (places + number).load().to(INDEX)
                    for token, total in enumerate(each[number].value for each in totals):
                        place = frame.pointer(self.sums, [first + token, row])
                        place.store(place.load(total.lanes) + total)

    def _tabulate(self, frame: Frame, token: Index, slot: Index) -> None:
        bits = frame.target.pick_bits
        for first, count in frame.sweep(0, static(self.x.shape[1]), WORD_BITS):
            x = frame.pointer(self.x, [token, first])
            tables = frame.pointer(self.tables, [slot, first // WORD_BITS])
            if frame.target.lanes == 1 and count == WORD_BITS:
                with frame.loop(0, len(_fields(frame.target))) as field:
                    self._table(frame, tables + field * 2**bits, x + field * bits, bits)
                continue
            for field, start in enumerate(_fields(frame.target)):
                inputs = min(max(count - start, 0), bits)
                self._table(frame, tables + field * 2**bits, x + start, inputs)

    def _table(self, frame: Frame, table: Pointer, x: Pointer, count: int) -> None:
        """Of the first `count` inputs. The other bits are padding."""
        entries = 2**frame.target.pick_bits
        lanes, inputs = min(frame.target.lanes, entries), [(x + n).load() for n in range(count)]
        for first in range(0, entries, lanes):
            total = frame.constant(F32.of(lanes), 0)
            for bit, value in enumerate(inputs):
                signs = tuple((first + lane >> bit & 1) * 2.0 - 1 for lane in range(lanes))
                total = frame.constant(total.type, signs if lanes > 1 else signs[0]).muladd(
                    value, total
                )
            (table + first).store(total)

    def _panel(self, frame: Frame, codes: Pointer, tokens: int) -> list[list[Variable]]:
        lanes, vectors = frame.target.lanes, _vectors_in_panel(frame.target)
        zeros, width = frame.constant(F32.of(lanes), 0), vectors * lanes

        def cleared() -> list[list[Variable]]:
            return [[frame.variable(zeros) for _ in range(vectors)] for _ in range(tokens)]

        totals, words_before = cleared(), 0
        for words, alike in groupby(self.groups):
            count = len(list(alike))
            with frame.loop(0, count) as group:
                here, sums = codes + group * ((words + 1) * width), cleared()
                with frame.loop(0, words) as word:
                    tables = frame.pointer(self.tables, [0, words_before + group * words + word])
                    self._word(frame, here + word * width, tables, sums)
                for number in range(vectors):
                    scale = (here + words * width + number * lanes).load(lanes).bits_as(F32)
                    for total, part in zip(totals, sums, strict=True):
                        total[number].value = part[number].value.muladd(scale, total[number].value)
            codes += count * (words + 1) * width
            words_before += count * words
        return totals

    def _word(
        self, frame: Frame, codes: Pointer, tables: Pointer, sums: Sequence[Sequence[Variable]]
    ) -> None:
        target, lanes, vectors = frame.target, frame.target.lanes, len(sums[0])
        for line in range(0, 4 * vectors * lanes, CACHE_LINE) if not target.frugal else ():
            codes.prefetch(_PREFETCH_BYTES + line)
        words: list[Value] = []
        for field, start in enumerate(_fields(target)):
            # Shifts compete with the look-ups, and a load from a later byte does as well.
            if start == 0 or (start % 8 == 0 and lanes > 1):
                places = (codes.to(U8) + (4 * n * lanes + start // 8) for n in range(vectors))
                words = [place.to(I32).load(lanes) for place in places]
            else:
                words = [word >> target.pick_bits for word in words]
            for token, totals in enumerate(sums):
                table = tables + static(self.tables.offset_of([token, 0, field]))
                for total, word in zip(totals, words, strict=True):
                    total.value += target.pick(table, word)


class Sorted(NamedTuple):
    kernels: list[Kernel]
    #: [token, sorted row]
    sums: View
    #: Where each row is among the sorted, unless they are in order.
    ranks: Array | None


def sign_product(target: Target, x: View, groups: Sequence[CodedMatrix]) -> Sorted:
    """x is [token, column]. The groups are constants, and have the same clusters."""
    lanes, vectors = target.lanes, _vectors_in_panel(target)
    bits, first_planes = groups[0].planes_by_row()
    order = np.argsort(-bits, kind="stable")
    planes, places = [], []
    for bit in range(bits.max()):
        rows = order[: np.count_nonzero(bits > bit)]
        planes.append(np.pad(first_planes[rows] + bit, (0, -len(rows) % lanes), constant_values=-1))
        places.append(np.arange(0, len(rows), lanes))
    spare = -sum(map(len, places)) % vectors
    panels = np.concatenate([*planes, np.full(spare * lanes, -1)]).reshape(-1, vectors * lanes)
    table = np.concatenate([[len(panels)], *places, np.zeros(spare)]).astype(np.int32)

    words = tuple(static(group.binary.shape[1]) for group in groups)
    length = panels.size * (sum(words) + len(words))
    tokens = _tokens_in_tile(target)
    tokens = min(tokens, x.shape[0]) if isinstance(x.shape[0], int) else tokens
    entries = len(_fields(target)), 2**target.pick_bits
    sums = View.scratch(DType.FLOAT32, (x.shape[0], len(bits) + -len(bits) % lanes))
    kernel = SignProduct(
        x,
        words,
        deferred(DType.INT32, length, partial(_packed, groups, panels)),
        View.constant(table).at(0),
        View.scratch(DType.FLOAT32, (tokens, sum(words), *entries)),
        sums,
    )
    ranks = None if (np.diff(order) > 0).all() else np.argsort(order)
    return Sorted([Copy.filling(sums, 0), kernel], sums.sliced(1, 0, len(bits)), ranks)


def _packed(groups: Sequence[CodedMatrix], panels: Array) -> Iterator[Array]:
    """`panels` holds the plane of each lane, or -1 for one that adds nothing."""
    for first in range(0, len(panels), _PANELS_IN_A_PIECE):
        planes, parts = panels[first : first + _PANELS_IN_A_PIECE], []
        for group in groups:
            assert group.binary.value is not None and group.scales.value is not None
            scales = np.where(planes < 0, np.float32(0), group.scales.value[planes])
            parts += [group.binary.value[planes].mT, scales.view(np.int32)[:, np.newaxis]]
        drop_pages(groups[0].binary.data)
        yield np.concatenate(parts, axis=1)
