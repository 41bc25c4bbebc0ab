"""Packs binary codes that lie on an int8 grid (`ops.numerics.bcq_grid`), to be expanded to int8.

A panel has one row of the matrix in each 32-bit lane, and as many bit planes as its longest row.
So that few are wasted, the rows of each band are sorted by their number of planes.

Two planes make a *digit* of two bits, and an odd plane makes one of one bit. A digit adds one of
four bytes to a weight, so its table for a row fills that row's lane. For each group of columns,
a panel holds these vectors of words:

- the float32 step;
- each digit's table;
- for each block of 32 columns, a word for each plane. Column c is in byte c mod 4. The bytes of a
  digit's two words have columns 0 to 15 and 16 to 31, from the least significant bits up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import deferred
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.low_bit.ggml_microkernels import GGML_MICROKERNELS, GgmlMicrokernel
from roundel.kernels.view import View
from roundel.lang import INDEX, U32, Index, Pointer, Value
from roundel.lang.targets import Target
from roundel.ops.core.checks import known
from roundel.ops.nn.bcq import WORD_BITS, BcqMatrix
from roundel.ops.numerics.bcq_grid import is_on_grid, steps_and_jumps

#: More planes would give more levels than a byte can hold.
MAX_PLANES = 8
#: Longer bands waste fewer planes, and shorter ones keep their sums in the cache.
_MAX_BAND_ROWS = 512
_ROWS_IN_A_PIECE = 2048


@dataclass(frozen=True)
class PackedGroup:
    """Locates the parts of one group of columns in one panel."""

    steps: Pointer
    planes: Index
    width: int
    #: The group's blocks, numbered from the start of the row.
    first_block: Index
    stop_block: Index

    def table(self, digit: Index) -> Pointer:
        return self.steps + (1 + digit) * self.width

    def codes(self, block: Index) -> Pointer:
        vectors = (self.planes + 1) // 2 + (block - self.first_block) * self.planes
        return self.steps + (1 + vectors) * self.width


@dataclass(frozen=True)
class BcqPanels:
    microkernel: GgmlMicrokernel
    stream: View
    #: [panel, 2]: the word of the stream at which it starts, and its number of planes.
    directory: View
    #: Each row's place in the sorted order, padded to whole panels.
    places: View
    #: The first block of each group of columns, and the end of the last.
    borders: tuple[int, ...]
    panels_in_band: int

    @property
    def width(self) -> int:
        return self.microkernel.width

    def planes(self, builder: KernelBuilder, panel: Index) -> Value:
        return builder.pointer(self.directory, [panel, 1]).load().to(INDEX)

    def group(
        self, builder: KernelBuilder, panel: Index, number: Index, planes: int | None = None
    ) -> PackedGroup:
        """Locates a group of columns. `planes` is the panel's number of them, if that is known."""
        start = builder.pointer(self.directory, [panel]).load().to(INDEX)
        count = planes or self.planes(builder, panel)
        first: Index
        stop: Index
        if isinstance(number, int):
            first, stop = self.borders[number : number + 2]
        else:
            borders = builder.table(U32, self.borders) + number
            first, stop = ((borders + n).load().to(INDEX) for n in (0, 1))
        before = number * (1 + (count + 1) // 2) + first * count
        steps = builder.pointer(self.stream) + start + before * self.width
        return PackedGroup(steps, count, self.width, first, stop)


def _by_row(group: BcqMatrix, bits: Array, first_planes: Array) -> tuple[Array, Array]:
    """Returns [row, plane] scales, which are 0 where a row has no such plane, and their indices."""
    numbers = np.arange(bits.max())
    is_present = numbers < bits[:, np.newaxis]
    planes = np.where(is_present, first_planes[:, np.newaxis] + numbers, 0)
    return np.where(is_present, known(group.scales)[planes], np.float32(0)), planes


def expands_exactly(groups: Sequence[BcqMatrix]) -> bool:
    """Whether these groups of columns are whole blocks, and all their levels are int8."""
    rows = groups[0].planes_by_row()
    if rows[0].max() > MAX_PLANES:
        return False
    return all(g.columns % WORD_BITS == 0 and is_on_grid(_by_row(g, *rows)[0]) for g in groups)


def pack_panels(target: Target, groups: Sequence[BcqMatrix]) -> BcqPanels:
    """Packs constant groups of columns that have equal row clusters."""
    microkernel = GGML_MICROKERNELS.choose(target.isa, 8)
    width, threads = microkernel.width, target.options.threads
    bits, first_planes = groups[0].planes_by_row()
    # Padding rows have no planes, and so stay at the end.
    bits, first_planes = (np.pad(a, (0, -len(a) % width)) for a in (bits, first_planes))
    bands = ceil_div(len(bits), _MAX_BAND_ROWS * threads) * threads
    panels_in_band = ceil_div(len(bits) // width, bands)
    order = np.lexsort((-bits, np.arange(len(bits)) // (panels_in_band * width)))
    planes = bits[order[::width]]
    borders = 0, *accumulate(group.columns // WORD_BITS for group in groups)
    sizes = (len(groups) * (1 + (planes + 1) // 2) + borders[-1] * planes) * width
    pack = partial(_pack_pieces, groups, bits[order], first_planes[order], width)
    directory = np.stack([np.cumsum(sizes) - sizes, planes], axis=1)
    return BcqPanels(
        microkernel,
        deferred(DType.UINT32, int(sizes.sum()), pack),
        View.constant(directory.astype(np.uint32)),
        View.constant(np.argsort(order).astype(np.int32)),
        borders,
        panels_in_band,
    )


def _pack_pieces(
    groups: Sequence[BcqMatrix], bits: Array, first_planes: Array, width: int
) -> Iterator[Array]:
    """Yields runs of panels that have the same number of planes."""
    changes = np.flatnonzero(np.diff(bits[::width], prepend=-1)) * width
    starts = np.union1d(changes, np.arange(0, len(bits), _ROWS_IN_A_PIECE))
    for rows in map(slice, starts, [*starts[1:], len(bits)]):
        parts = [_pack_rows(group, bits[rows], first_planes[rows]) for group in groups]
        words = np.concatenate(parts, axis=1)
        yield words.reshape(-1, width, words.shape[1]).mT.copy()
        drop_pages(groups[0].binary.data)


@cache
def _scatter(bits: int) -> Array:
    """Maps 16 columns of a plane to their bits in a word whose fields are so many bits wide."""
    columns = np.arange(16, dtype=np.uint32)
    is_set = np.arange(256, dtype=np.uint32)[:, np.newaxis] >> columns[:8] & 1
    places = (columns % 4 * 8 + columns // 4 * bits).reshape(2, 1, 8)
    low, high = (is_set << places).sum(axis=2, dtype=np.uint32)
    return np.asarray(high[:, np.newaxis] | low).reshape(-1)


def _pack_rows(group: BcqMatrix, bits: Array, first_planes: Array) -> Array:
    """Returns the words of one group, as [row, word]."""
    scales, planes = _by_row(group, bits, first_planes)
    (rows, count), paired = planes.shape, planes.shape[1] // 2 * 2
    steps, jumps = steps_and_jumps(scales)
    # An odd plane's bit may come as either bit of an index.
    jumps = np.pad(np.rint(jumps).astype(np.uint32), [(0, 0), (0, count % 2)], "edge")
    tables = jumps[:, ::2] * np.uint32(0x01000100) + jumps[:, 1::2] * np.uint32(0x01010000)
    halves = known(group.binary)[planes].view(np.uint16).reshape(rows, count, -1, 2)
    codes = np.empty((rows, halves.shape[2], count), np.uint32)
    spread = _scatter(2).take(halves[:, :paired])
    digits = spread[:, ::2] | spread[:, 1::2] << 1
    codes[..., :paired] = digits.transpose(0, 2, 1, 3).reshape(*codes.shape[:2], paired)
    if count % 2:
        spread = _scatter(1).take(halves[:, -1])
        codes[..., -1] = spread[..., 0] | spread[..., 1] << 4
    return np.hstack([steps.astype(np.float32).view(np.uint32), tables, codes.reshape(rows, -1)])
