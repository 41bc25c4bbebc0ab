"""The innermost tile of a contraction, and the packing of weights that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

from roundel.lang.builder import Variable
from roundel.lang.pointers import Pointer
from roundel.lang.targets.base import Isa
from roundel.lang.types import I16, I32, Type, lanes_for
from roundel.lang.values import Value

_MULTIPLY_LATENCY = 4
#: For each pixel, one for each block.
Accumulators = Sequence[Sequence[Variable]]


class ChannelBlock(NamedTuple):
    """Neighbouring channels that share a vector: `length` of its `lanes` are in use."""

    start: int
    length: int
    lanes: int

    @classmethod
    def of(cls, length: int) -> "ChannelBlock":
        """The first channels, in the narrowest vector that holds them."""
        return cls(0, length, lanes_for(length))


def blocks_of(channels: int, lanes: int, least_lanes: int = 1) -> list[ChannelBlock]:
    """Splits channels among vectors. The last is no wider than it has to be."""
    lengths = {start: min(lanes, channels - start) for start in range(0, channels, lanes)}
    return [ChannelBlock(start, n, max(lanes_for(n), least_lanes)) for start, n in lengths.items()]


@dataclass(frozen=True)
class Microkernel:
    """Multiplies one input, spread over a vector, by a weight for each channel.

    This serves floats, and integers that are widened and lose their zero points.
    """

    isa: Isa
    input_zero_point: int = 0
    weight_zero_point: int = 0
    #: What integers are widened to.
    accumulator_type: Type = I32
    #: Whether packed weights were moved to fit a byte. One more block's sums then make up for it.
    has_weight_offset: bool = False

    #: The most steps that share one load of inputs.
    span: ClassVar[int] = 1
    #: Whether packed bytes are better stored as int16, if they are used often.
    prefers_int16: ClassVar[bool] = False
    #: For a product of bytes, the least weight for which it is exact.
    min_weight: ClassVar[int] = -128

    @property
    def depth(self) -> int:
        """How many neighbouring inputs one step consumes."""
        return 1

    @property
    def input_type(self) -> Type | None:
        """The type that inputs must be stored as, if it matters."""
        return None

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes)

    def with_offset(self, blocks: Sequence[ChannelBlock]) -> list[ChannelBlock]:
        """The blocks that a step multiplies by."""
        lanes = [block.lanes for block in blocks]
        return [*blocks, *[ChannelBlock(sum(lanes), lanes[0], lanes[0])] * self.has_weight_offset]

    def fits(self, pixels: int, blocks: int) -> bool:
        """Whether a tile's sums stay in registers, beside the operands of one step."""
        return pixels * blocks + (blocks if pixels > 1 else 1) + 1 <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        """An estimate for one step of a tile: it waits on multiplies, loads or latency."""
        vectors = sum(max(block.lanes / self.isa.lanes, 0.5) for block in blocks)
        loads = pixels / 2 + vectors
        return max(pixels * vectors, loads, _MULTIPLY_LATENCY) + (pixels / 2 + 2 * vectors) / 8

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Orders one tile's weights, given as [channel, step, depth], as `step` reads them."""
        spare = sum(block.lanes for block in self.blocks(len(steps))) - len(steps)
        return np.pad(steps, [(0, spare), (0, 0), (0, 0)]).transpose(1, 0, 2).reshape(-1)

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        loaded = (weights + block.start).load(block.lanes if padded else block.length, block.lanes)
        return (
            loaded
            if loaded.type.is_float
            else loaded.to(self.accumulator_type) - self.weight_zero_point
        )

    def load_input(self, inputs: Pointer, available: int, lanes: int) -> Value:
        loaded = inputs.load()
        return (
            loaded
            if loaded.type.is_float
            else loaded.to(self.accumulator_type) - self.input_zero_point
        ).splat(lanes)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return inputs.resized(weights.lanes).muladd(weights, sums)

    def start(self, starts: Sequence[Value], pixels: int) -> list[list[Variable]]:
        """A tile's sums, from the value that each block begins with."""
        return [[start.builder.variable(start) for start in starts] for _ in range(pixels)]

    def totals(self, sums: Accumulators, pixel: int) -> list[Value]:
        """One pixel's, with a lane for each channel."""
        return [total.value for total in sums[pixel]]

    def all_totals(self, sums: Accumulators, pixels: int) -> list[list[Value]]:
        return [self.totals(sums, pixel) for pixel in range(pixels)]

    def steps(
        self,
        sums: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        """Adds a step for each of `weights`: a power of two of them, and no more than `span`.

        Only `available` inputs of each pixel may be read.
        """
        vectors = [self.load_weights(weights[0], block, padded=padded) for block in blocks]
        for pixel_sums, pixel in zip(sums, inputs, strict=True):
            spread = self.load_input(pixel, available, blocks[0].lanes)
            for total, vector in zip(pixel_sums, vectors, strict=True):
                total.value = self.accumulate(total.value, spread, vector)


class Int8DotMicrokernel(Microkernel):
    """Multiplies four bytes at a step. The weights are packed, and have no zero point."""

    depth = 4

    @property
    def input_type(self) -> Type | None:
        return self.isa.dot_input

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes, least_lanes=4)

    def fits(self, pixels: int, blocks: int) -> bool:
        return super().fits(pixels, blocks) and (
            pixels * blocks + blocks + self.isa.dot_temporaries < self.isa.registers
        )

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return (weights + self.depth * block.start).load(self.depth * block.lanes)

    def load_input(self, inputs: Pointer, available: int, lanes: int) -> Value:
        return inputs.load(available, self.depth).bitcast(I32).splat(lanes)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        assert self.input_type is not None
        return self.isa.dot(sums, inputs.resized(sums.lanes).bitcast(self.input_type), weights)


class Int16DotMicrokernel(Int8DotMicrokernel):
    """Multiplies two int16 at a step. Packed weights may be bytes, which widen as they load."""

    depth = 2
    prefers_int16 = True

    @property
    def input_type(self) -> Type | None:
        return I16

    def fits(self, pixels: int, blocks: int) -> bool:
        # A step is two instructions, so a smaller tile hides its loads, and compiles sooner.
        return super().fits(pixels, blocks) and pixels * blocks <= 16

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return self.isa.pair_dot(sums, inputs.resized(sums.lanes).bitcast(I16), weights)

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return super().load_weights(weights, block, padded=padded).to(I16)
