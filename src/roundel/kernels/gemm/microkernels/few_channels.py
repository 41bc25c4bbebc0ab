"""Implements a split-K microkernel, for so few channels that most lanes would be idle."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.lang.builder import Variable
from roundel.lang.pointers import Pointer
from roundel.lang.types import I32, I64, Type
from roundel.lang.values import Value


@dataclass(frozen=True)
class SplitKMicrokernel(Microkernel):
    """Gives each channel `splits` adjacent lanes, which run as many K steps of `inner` at once.

    The lanes are summed at the end. The weights must be packed, and the channels form one block.
    """

    inner: Microkernel = field(kw_only=True)
    splits: int = field(kw_only=True)

    @property
    def depth(self) -> int:
        return self.inner.depth * self.splits

    @property
    def input_type(self) -> Type | None:
        return self.inner.input_type

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return [ChannelBlock(0, channels, self.isa.lanes // self.splits)]

    def fits(self, pixels: int, blocks: int) -> bool:
        return self.inner.fits(pixels, blocks)

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        return self.inner.cycles(pixels, [self._whole] * len(blocks))

    @property
    def _whole(self) -> ChannelBlock:
        return ChannelBlock(0, self.isa.lanes, self.isa.lanes)

    def init_accumulators(self, initial: Sequence[Value], pixels: int) -> list[list[Variable]]:
        """Puts each channel's initial value in its first lane, and zeros in its others."""
        (start,) = initial
        lanes = range(self.isa.lanes)
        broadcast = start.shuffle([lane // self.splits for lane in lanes])
        picks = [lane + len(lanes) if lane % self.splits else lane for lane in lanes]
        return super().init_accumulators(
            [broadcast.shuffle(picks, start.builder.constant(broadcast.type, 0))], pixels
        )

    def results(self, accumulators: Accumulators, pixels: int) -> list[list[Value]]:
        """Sums each channel's lanes. Adjacent pixels share the shuffles."""
        vectors, lanes = [accumulator.value for (accumulator,) in accumulators], self.isa.lanes
        for _ in range(self.splits.bit_length() - 1):
            even, odd = (range(first, 2 * lanes, 2) for first in (0, 1))
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        width, places = lanes // self.splits, (divmod(n, self.splits) for n in range(pixels))
        return [[vectors[vector].lanes_from(part * width, width)] for vector, part in places]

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
        vector = self.inner.load_weights(weights[0], self._whole, padded=True)
        for (accumulator,), pixel in zip(accumulators, inputs, strict=True):
            # As 64-bit lanes, the inputs are broadcast by the load itself.
            loaded = pixel.load(available, self.depth).bitcast(I64)
            broadcast = loaded.shuffle([n % loaded.lanes for n in range(self.isa.lanes // 2)])
            element = accumulator.value.type.scalar if pixel.element.is_float else I32
            accumulator.value = self.inner.accumulate(
                accumulator.value, broadcast.bitcast(element), vector
            )
