"""A product for so few channels that they would leave most of a vector empty."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.lang.builder import Variable
from roundel.lang.pointers import Pointer
from roundel.lang.types import I32, I64, Type
from roundel.lang.values import Value


@dataclass(frozen=True)
class SplitKMicrokernel(Microkernel):
    """Each channel has `folds` neighbouring lanes, for as many steps of the inner product at once.

    They are added up at the end. The weights are packed, and the channels make one block.
    """

    inner: Microkernel = field(kw_only=True)
    folds: int = field(kw_only=True)

    @property
    def depth(self) -> int:
        return self.inner.depth * self.folds

    @property
    def input_type(self) -> Type | None:
        return self.inner.input_type

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return [ChannelBlock(0, channels, self.isa.lanes // self.folds)]

    def fits(self, pixels: int, blocks: int) -> bool:
        return self.inner.fits(pixels, blocks)

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        return self.inner.cycles(pixels, [self._whole] * len(blocks))

    @property
    def _whole(self) -> ChannelBlock:
        return ChannelBlock(0, self.isa.lanes, self.isa.lanes)

    def start(self, starts: Sequence[Value], pixels: int) -> list[list[Variable]]:
        (start,) = starts
        lanes = range(self.isa.lanes)
        spread = start.shuffle([lane // self.folds for lane in lanes])
        picks = [lane + len(lanes) * (lane % self.folds > 0) for lane in lanes]
        return super().start(
            [spread.shuffle(picks, start.builder.constant(spread.type, 0))], pixels
        )

    def all_totals(self, sums: Accumulators, pixels: int) -> list[list[Value]]:
        """Neighbouring pixels share the shuffles, and end up side by side."""
        vectors, lanes = [total.value for (total,) in sums], self.isa.lanes
        for _ in range(self.folds.bit_length() - 1):
            even, odd = (range(first, 2 * lanes, 2) for first in (0, 1))
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        each, places = lanes // self.folds, (divmod(n, self.folds) for n in range(pixels))
        return [[vectors[vector].lanes_from(part * each, each)] for vector, part in places]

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
        vector = self.inner.load_weights(weights[0], self._whole, padded=True)
        for (total,), pixel in zip(sums, inputs, strict=True):
            # As 64-bit lanes, the inputs are spread by the load itself.
            loaded = pixel.load(available, self.depth).bitcast(I64)
            spread = loaded.shuffle([n % loaded.lanes for n in range(self.isa.lanes // 2)])
            element = total.value.type.scalar if pixel.element.is_float else I32
            total.value = self.inner.accumulate(total.value, spread.bitcast(element), vector)
