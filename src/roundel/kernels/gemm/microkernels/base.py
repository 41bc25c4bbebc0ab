"""Defines the GEMM microkernel interface, and its generic, int8 and int16 dot-product forms.

A microkernel updates a register tile of accumulators: MR output pixels (the rows of a matmul) by NR
output channels, with one channel in each lane. One step of the loop over K, the summed axis, loads
a vector of weights for each block of channels, broadcasts each pixel's next inputs, and multiplies
and accumulates. A microkernel also defines its cost for the tile search, and the packing of a
panel: the weights of one tile's channels. `ConvGemm` emits the loops around it, and the epilogue.
"""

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
#: A register tile, as [pixel][block of channels].
Accumulators = Sequence[Sequence[Variable]]


class ChannelBlock(NamedTuple):
    """Consecutive channels in one vector, which uses the first `length` of its `lanes`."""

    start: int
    length: int
    lanes: int
    #: For the masked tail of an axis of symbolic length, the lanes in use at run time.
    limit: Value | None = None

    @classmethod
    def of(cls, length: int) -> "ChannelBlock":
        """Returns the block of the first channels, in the narrowest vector that holds them."""
        return cls(0, length, lanes_for(length))


def blocks_of(channels: int, lanes: int, min_lanes: int = 1) -> list[ChannelBlock]:
    """Splits channels among vectors. The last is no wider than it has to be."""
    lengths = {start: min(lanes, channels - start) for start in range(0, channels, lanes)}
    return [ChannelBlock(start, n, max(lanes_for(n), min_lanes)) for start, n in lengths.items()]


@dataclass(frozen=True)
class Microkernel:
    """The generic microkernel: it broadcasts one input per step, and does a multiply-add.

    It serves floats, and integers that it widens and takes the zero points off.
    """

    isa: Isa
    input_zero_point: int = 0
    weight_zero_point: int = 0
    #: The type that integer operands are widened to and summed in.
    accumulator_type: Type = I32
    #: Whether a constant was added to the packed weights to make them fit int8, as uint8 weights
    #: need. An extra block then accumulates that constant times the inputs, to be subtracted.
    has_weight_offset: bool = False

    #: The most K steps that share one load of inputs.
    span: ClassVar[int] = 1
    #: Whether int8 weights are better packed as int16, if many pixels reuse them.
    prefers_int16: ClassVar[bool] = False
    #: How many weights are packed into each element of a panel.
    weights_per_element: ClassVar[int] = 1
    #: The most blocks of channels that a tile may have.
    max_blocks: ClassVar[int] = 10
    #: Whether it is for a microcontroller, which often runs a layer a few rows at a time.
    is_in_order: ClassVar[bool] = False
    #: The least int8 weight for which the result is exact.
    min_weight: ClassVar[int] = -128

    @property
    def depth(self) -> int:
        """How many consecutive inputs along K one step consumes (KR)."""
        return 1

    @property
    def input_type(self) -> Type | None:
        """The type that inputs must be stored as, if it matters."""
        return None

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes)

    def with_offset(self, blocks: Sequence[ChannelBlock]) -> list[ChannelBlock]:
        """Returns the blocks, followed by the weight offset's block if there is one."""
        lanes = [block.lanes for block in blocks]
        if not self.has_weight_offset:
            return list(blocks)
        return [*blocks, ChannelBlock(sum(lanes), lanes[0], lanes[0])]

    def fits(self, pixels: int, blocks: int) -> bool:
        """Checks that a tile's accumulators and one step's operands fit in the registers."""
        return pixels * blocks + (blocks if pixels > 1 else 1) + 1 <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        """Estimates one step of a tile, which is bound by multiplies, loads or latency."""
        vectors = sum(max(block.lanes / self.isa.lanes, 0.5) for block in blocks)
        loads = pixels / 2 + vectors
        return max(pixels * vectors, loads, _MULTIPLY_LATENCY) + (pixels / 2 + 2 * vectors) / 8

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Packs a panel from [channel, step, depth] to [step, channel, depth], padding channels."""
        spare = sum(block.lanes for block in self.blocks(len(steps))) - len(steps)
        padded = np.pad(steps, [(0, spare), (0, 0), (0, 0)]) if spare else steps
        return padded.transpose(1, 0, 2).reshape(-1)

    def widened(self, stored: Value) -> Value:
        """Returns the weights that packed ones stand for, in the accumulators' type."""
        if stored.type.is_float:
            return stored
        return stored.to(self.accumulator_type) - self.weight_zero_point

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        length = block.lanes if padded else block.length
        return self.widened((weights + block.start).load(length, block.lanes))

    def load_input(self, inputs: Pointer, available: int, lanes: int) -> Value:
        loaded = inputs.load()
        if not loaded.type.is_float:
            loaded = loaded.to(self.accumulator_type) - self.input_zero_point
        return loaded.splat(lanes)

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        return inputs.resized(weights.lanes).muladd(weights, accumulators)

    def init_accumulators(self, initial: Sequence[Value], pixels: int) -> list[list[Variable]]:
        """Creates a tile's accumulators from each block's initial value, usually the bias."""
        return [[start.builder.variable(start) for start in initial] for _ in range(pixels)]

    def pixel_results(self, accumulators: Accumulators, pixel: int) -> list[Value]:
        """Returns one pixel's sums: a vector for each block, with a lane for each channel."""
        return [accumulator.value for accumulator in accumulators[pixel]]

    def results(self, accumulators: Accumulators, pixels: int) -> list[list[Value]]:
        return [self.pixel_results(accumulators, pixel) for pixel in range(pixels)]

    def emit_steps(
        self,
        accumulators: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        """Emits one K step for each pointer in `weights`: a power of two of them, up to `span`.

        `inputs` has a pointer for each pixel, at which only `available` elements may be read.
        `padded` says that whole vectors of weights may be loaded even for a partial block.
        """
        vectors = [self.load_weights(weights[0], block, padded=padded) for block in blocks]
        for pixel_accumulators, pixel in zip(accumulators, inputs, strict=True):
            broadcast = self.load_input(pixel, available, blocks[0].lanes)
            for accumulator, vector in zip(pixel_accumulators, vectors, strict=True):
                accumulator.value = self.accumulate(accumulator.value, broadcast, vector)


class Int8DotMicrokernel(Microkernel):
    """The int8 GEMM microkernel, on a four-byte dot product such as VNNI's VPDPBUSD.

    Each step broadcasts four input bytes of a pixel as one 32-bit word. The dot multiplies them by
    four packed weights of each channel, and adds the products to that channel's int32 lane.

    The loop handles no zero points. The weights lose theirs when they are packed, and the input's
    is folded into the bias by `GemmOperands.fold_zero_points`. VPDPBUSD takes unsigned inputs, so
    int8 ones are stored with an offset, which the bias cancels too. The epilogue then requantizes
    the accumulators to int8. Arm's counterparts are in `neon`.
    """

    depth = 4

    @property
    def input_type(self) -> Type | None:
        return self.isa.dot_input

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes, min_lanes=4)

    def fits(self, pixels: int, blocks: int) -> bool:
        return super().fits(pixels, blocks) and (
            pixels * blocks + blocks + self.isa.dot_temporaries < self.isa.registers
        )

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return (weights + self.depth * block.start).load(self.depth * block.lanes)

    def load_input(self, inputs: Pointer, available: int, lanes: int) -> Value:
        return inputs.load(available, self.depth).bitcast(I32).splat(lanes)

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        assert self.input_type is not None
        return self.isa.dot(
            accumulators, inputs.resized(accumulators.lanes).bitcast(self.input_type), weights
        )


class Int16DotMicrokernel(Int8DotMicrokernel):
    """Multiplies two int16 per step (VPMADDWD, VPDPWSSD).

    Packed int8 weights widen as they load.
    """

    depth = 2
    prefers_int16 = True

    @property
    def input_type(self) -> Type | None:
        return I16

    def fits(self, pixels: int, blocks: int) -> bool:
        # A step is two instructions, so a smaller tile hides its loads, and compiles sooner.
        return super().fits(pixels, blocks) and pixels * blocks <= 16

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        return self.isa.pair_dot(
            accumulators, inputs.resized(accumulators.lanes).bitcast(I16), weights
        )

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return super().load_weights(weights, block, padded=padded).to(I16)
