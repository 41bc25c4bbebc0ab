"""Interpolates an NHWC image at arbitrary points, with vectors along the channels."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import NamedTuple

from roundel.ir import Dim
from roundel.kernels.images.window import images_in_range
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import INDEX, U32, Index, Value, select


class _Tap(NamedTuple):
    #: In elements of the image. It is 0 for a tap outside.
    offset: Value
    weight: Value
    is_inside: Value


@dataclass(frozen=True)
class InterpolatePoints(Kernel):
    """Computes `ops.vision.interpolate`. A row is one point."""

    #: [batch, *axes, channel]
    x: View
    #: [axis, tap, batch, point], both.
    taps: View
    weights: View
    #: [batch, point, channel]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0] * self.output.shape[1]

    @property
    def hoists_addresses(self) -> bool:
        return True

    def emit(self, builder: KernelBuilder) -> None:
        axes, count = map(require_static, self.taps.shape[:2])
        for batch, start, stop in images_in_range(builder, self.x.shape[:1], self.output.shape[1]):
            with builder.loop(start, stop) as point:
                position = [*batch, point]
                taps = [
                    [self._tap(builder, axis, tap, position) for tap in range(count)]
                    for axis in range(axes)
                ]
                with builder.when(reduce(and_, (tap.is_inside for row in taps for tap in row))):
                    self._sum(builder, taps, position, is_masked=False)
                with builder.otherwise():
                    self._sum(builder, taps, position, is_masked=True)

    def _tap(self, builder: KernelBuilder, axis: int, tap: int, position: list[Index]) -> _Tap:
        index, weight = (
            builder.pointer(view, [axis, tap, *position]).load()
            for view in (self.taps, self.weights)
        )
        # As an unsigned number, a negative index is too great.
        is_inside = index.bitcast(U32) < builder.index(builder.size(self.x.shape[axis + 1])).to(U32)
        offset = select(is_inside, index, 0).to(INDEX) * builder.size(self.x.strides[axis + 1])
        return _Tap(offset, weight, is_inside)

    def _sum(
        self,
        builder: KernelBuilder,
        taps: list[list[_Tap]],
        position: list[Index],
        *,
        is_masked: bool,
    ) -> None:
        image = builder.pointer(self.x, position[:1])
        output = builder.pointer(self.output, position)
        pixels = [
            (
                image + sum(tap.offset for tap in choice),
                reduce(mul, (tap.weight for tap in choice)),
                reduce(and_, (tap.is_inside for tap in choice)) if is_masked else None,
            )
            for choice in product(*taps)
        ]
        for channel, count in builder.sweep(0, builder.size(self.x.shape[-1]), builder.isa.lanes):
            total = None
            for pixel, weight, is_inside in pixels:
                value = (pixel + channel).load(count)
                value = value if is_inside is None else select(is_inside, value, 0.0)
                total = value * weight if total is None else value.muladd(weight, total)
            assert total is not None
            (output + channel).store(total, count)
