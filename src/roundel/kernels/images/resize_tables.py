"""Computes a resize's tables of indices and weights at run time, for sizes that are symbolic.

The arithmetic is that of `ops.nn.resize`, rounding for rounding, so the tables equal those that a
fixed size gets as constants.
"""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import F32, I64, Value, maximum, minimum, select
from roundel.ops.nn.resize import WEIGHT_BITS


@dataclass(frozen=True)
class FillResizeTables(Kernel):
    """Fills the tables of one axis."""

    input_length: Dim
    align_corners: bool
    half_pixel_centers: bool
    #: [taps, outputs]
    indices: View
    #: [2, outputs], in float32 or in fixed point. Nearest-neighbour resizing has none.
    weights: View | None

    def emit(self, builder: KernelBuilder) -> None:
        outputs = builder.size(self.indices.shape[1])
        old, new = (builder.index(n).to(I64) for n in (builder.size(self.input_length), outputs))
        last = old - 1
        if self.align_corners:
            old, new = select(new > 1, last, old), maximum(new - 1, 1)
        with builder.loop(0, outputs) as output:
            position = builder.index(output).to(I64)
            if self.weights is None:
                indices = [self._nearest(position, old, new)]
            else:
                is_float = self.weights.element.is_float
                taps = self._float_taps if is_float else self._fixed_point_taps
                indices, fraction, one = taps(position, old, new, last)
                for tap, weight in enumerate((one - fraction, fraction)):
                    stored = weight.to(self.weights.element)
                    builder.pointer(self.weights, [tap, output]).store(stored)
            for tap, index in enumerate(indices):
                stored = _inside(index, last).to(self.indices.element)
                builder.pointer(self.indices, [tap, output]).store(stored)

    def _centre(self, output: Value, old: Value, new: Value) -> Value:
        return (output.to(F32) + self.half_pixel_centers / 2) * (old.to(F32) / new.to(F32))

    def _nearest(self, output: Value, old: Value, new: Value) -> Value:
        centre = self._centre(output, old, new)
        whole = centre.to(I64)
        if not self.align_corners:
            return whole
        # Adding a half in float32 could round up a number just below the tie.
        return select(centre - whole.to(F32) >= 0.5, whole + 1, whole)

    def _float_taps(
        self, output: Value, old: Value, new: Value, last: Value
    ) -> tuple[list[Value], Value, int]:
        """Returns the two inputs, the weight of the second, and the sum of the weights."""
        position = self._centre(output, old, new) - self.half_pixel_centers / 2
        below, above = position.math("floor").to(I64), position.math("ceil").to(I64)
        return [below, above], position - _inside(below, last).to(F32), 1

    def _fixed_point_taps(
        self, output: Value, old: Value, new: Value, last: Value
    ) -> tuple[list[Value], Value, int]:
        one = 1 << WEIGHT_BITS
        step = (old * one + (new >> 1)) // new
        position = output * step
        if self.half_pixel_centers:
            position += (step >> 1) - one // 2
        inputs = [position >> WEIGHT_BITS, (position + (one - 1)) >> WEIGHT_BITS]
        return inputs, position & (one - 1), one


def _inside(index: Value, last: Value) -> Value:
    return minimum(maximum(index, 0), last)
