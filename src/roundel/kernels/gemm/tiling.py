"""Picks a GEMM's register tile (MR × NR) by a cost model of multiplies, loads and latency.

Every tile that fits the registers is costed over the whole layer, remainder tiles included.

Where the image's width is symbolic, the remainders have one tile shape whatever the width. It is a
*gathered* tile, which has an address for each pixel and so can run on from one row into the next.
"""

import itertools
from functools import cache
from math import gcd
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.lang.targets import Target

#: The sizes that a symbolic dimension is assumed to take. A tile must suit these and its hint.
LIKELY_DIMS = {16, 128}
_TILE_OVERHEAD_CYCLES = 12
_STORE_CYCLES = 2
#: Requantization in floats takes about so many registers. Accumulators beyond the rest spill.
_REQUANTIZATION_REGISTERS = 14
#: Each shape of leftover tile is more code to compile, so it must gain this share to be worth it.
_VARIANT_PENALTY = 0.02
_FLASH_PENALTY = 0.05
#: Addresses that are a multiple of this apart compete for one set of the L1 cache.
_CACHE_WAY_BYTES = 4096
#: A set has eight lines on many CPUs, and the weights need some.
_PIXELS_PER_SET = 7
#: Each pixel of a gathered tile keeps its address in one of the general registers.
_MAX_GATHERED_PIXELS = 8
#: With fewer pixels, a tile waits for weights that are not in the L1 cache.
_MIN_GATHERED_PIXELS = 4
#: The cost of finding one gathered pixel's inputs and outputs.
_GATHER_CYCLES = 8
#: A typical number of rows in a band, each of which ends in a gathered tile that is partly idle.
_LIKELY_BAND_ROWS = 4
#: A band's last gathered tile is partly idle, so bands have a multiple of this many rows.
_GATHERED_BAND_ROWS = 3
#: Single rows wait on latency, which in a K loop this long costs more than another tile's code.
_LONG_K_LOOP = 128


class Tile(NamedTuple):
    """A register tile: `rows` × `columns` output pixels by `channels` output channels."""

    rows: int
    columns: int
    channels: int
    #: The pixels in the gathered tile, if there is one. With no `columns`, it is the only tile.
    gathered: int = 0
    #: Whether each number of leftover rows has a tile, so that they pass over the weights once.
    has_every_height: bool = False
    #: Whether the rows that a static height leaves over have a tile.
    has_remainder: bool = False

    @property
    def band_multiple(self) -> int:
        """What the rows of a band should be a multiple of."""
        return _GATHERED_BAND_ROWS if self.gathered > 1 else self.rows

    def heights(self, whole: Dim) -> tuple[int, ...]:
        """Returns the tile heights to try before single rows. A dynamic height gets a second."""
        if self.has_every_height:
            return tuple(range(self.rows, 0, -1))
        if isinstance(whole, int):
            return (self.rows, max(whole % self.rows, 1)) if self.has_remainder else (self.rows,)
        return self.rows, ceil_div(self.rows, 3)


def _parts(length: int, size: int) -> list[tuple[int, int]]:
    """Returns the (size, count) of the full tiles and the remainder that cover a dimension."""
    parts = [(size, length // size), (length % size, 1)]
    return [(part, count) for part, count in parts if part and count]


def max_tile_pixels(target: Target, pixel_bytes: Dim) -> int:
    """Returns how many pixels this far apart a tile can read without cache set conflicts."""
    if target.options.minimize_ram or not isinstance(pixel_bytes, int):
        return target.isa.registers
    sets = _CACHE_WAY_BYTES // gcd(pixel_bytes or 1, _CACHE_WAY_BYTES)
    return min(_PIXELS_PER_SET * sets, target.isa.registers)


@cache
def choose_tile(
    microkernel: Microkernel,
    height: Dim,
    width: Dim,
    channels: Dim,
    steps: int,
    is_float: bool,
    pixels: int,
) -> Tile:
    """Returns the cheapest tile of at most `pixels` pixels, for a K loop of `steps` steps."""
    lanes, total_columns = microkernel.isa.lanes, max(size_hint(width), 1)

    def likely_sizes(dim: Dim) -> set[int]:
        return {max(size_hint(dim), 1)} | (set() if isinstance(dim, int) else LIKELY_DIMS)

    @cache
    def tile_cycles(pixels: int, length: int, *, is_gathered: bool = False) -> float:
        blocks = microkernel.blocks(length)
        stores: float = len(blocks) if is_float else ceil_div(len(blocks), 4)
        if not is_float and length == channels and not is_gathered:
            stores = len(blocks) / 4
        epilogue_cycles = pixels * stores * _STORE_CYCLES + _TILE_OVERHEAD_CYCLES
        if not is_float and microkernel.isa.has_fma_round_down:
            spilled = pixels * len(blocks) + _REQUANTIZATION_REGISTERS - microkernel.isa.registers
            epilogue_cycles += max(spilled, 0) * _STORE_CYCLES
        epilogue_cycles += pixels * _GATHER_CYCLES if is_gathered else 0
        return steps * microkernel.cycles(pixels, microkernel.with_offset(blocks)) + epilogue_cycles

    def cycles_at_any_width(tile: Tile, total_rows: int, total_channels: int) -> float:
        """Averages over the remainders, so that no tile wins by dividing the width's hint."""
        rest = min((tile.columns - 1) / 2, total_columns) if tile.columns else total_columns
        whole = total_rows * (total_columns - rest) / max(tile.columns, 1)
        idle = ceil_div(total_rows, _LIKELY_BAND_ROWS) * (tile.gathered - 1) / 2
        gathered = (total_rows * rest + idle) / tile.gathered
        panels = _parts(total_channels, tile.channels)
        total = sum(
            count * whole * tile_cycles(tile.columns, length)
            + count * gathered * tile_cycles(tile.gathered, length, is_gathered=True)
            for length, count in panels
        )
        return total * (1 + _VARIANT_PENALTY * len(panels) * (2 if tile.columns else 1))

    def cycles(tile: Tile, total_rows: int, total_channels: int) -> float:
        if tile.gathered:
            return cycles_at_any_width(tile, total_rows, total_channels)
        row_parts = []
        for rows in (*tile.heights(height), 1):
            count, total_rows = divmod(total_rows, rows)
            row_parts.append((rows, count))
        others = _parts(total_columns, tile.columns), _parts(total_channels, tile.channels)
        total = sum(
            a * b * c * tile_cycles(rows * columns, length)
            for (rows, a), (columns, b), (length, c) in itertools.product(row_parts, *others)
        )
        variants = (1.5 if tile.rows > 1 else 1.0) * len(others[0]) * len(others[1])
        if microkernel.is_in_order:
            # Each shape of tile that a microcontroller runs takes flash.
            shapes = sum(count > 0 for _, count in row_parts) * len(others[0]) * len(others[1])
            return total * (1 + _FLASH_PENALTY * shapes)
        return total * (1 + _VARIANT_PENALTY * variants)

    def cost(tile: Tile) -> float:
        shapes = itertools.product(likely_sizes(height), likely_sizes(channels))
        return sum(cycles(tile, rows, length) / (rows * length) for rows, length in shapes)

    offset_blocks = 1 if microkernel.has_weight_offset else 0
    most_blocks = min(ceil_div(max(likely_sizes(channels)), lanes), microkernel.max_blocks)
    block_counts = range(1, most_blocks + 1)
    if not isinstance(width, int):
        candidates_for_any_width = (
            Tile(1, columns, blocks * lanes, min(count, _MAX_GATHERED_PIXELS))
            for blocks in block_counts
            for count in range(1, pixels + 1)
            if microkernel.fits(count, blocks + offset_blocks)
            for columns in (0, count)
        )
        return min(
            candidates_for_any_width, key=lambda t: (t.gathered < _MIN_GATHERED_PIXELS, cost(t))
        )
    candidates = (
        Tile(rows, columns, blocks * lanes, has_remainder=steps >= _LONG_K_LOOP)
        for blocks in block_counts
        for columns in range(1, min(total_columns, pixels) + 1)
        for rows in range(1, min(max(likely_sizes(height)), pixels // columns) + 1)
        if microkernel.fits(rows * columns, blocks + offset_blocks)
        # Row-wise fusion may leave only one row, so it must make a good tile if it can.
        and not (microkernel.is_in_order and rows > 1 and total_columns > 2)
    )
    return min(candidates, key=cost)
