"""Implements Winograd's transforms in integers, which give the same bits as the direct sum.

The points are whole numbers, and the filter matrix is multiplied by its common denominator. Bytes
then transform into int16, whose products are summed in int32. Those sums may wrap, since only
additions and multiplications follow: the result is the convolution times a constant, modulo 2**32.
The constant's odd factor has an inverse in that ring, and a shift removes its power of two. That
costs as many of the top bits, so it is exact if the convolution needs none of them.
"""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.conv.winograd_transforms import OutputTransform, Transforms
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import require_static
from roundel.lang import Index, Value, minimum

#: For F(4, 3) the points are 0, ±1, ±2 and infinity. The last row leaves a factor of 4 to
#: `outputs`, so that it fits int16.
_FILTER_MATRICES = {
    2: [[-2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]],
}
#: The constant is 2 * 2 or 24 * 24. These are its odd factor and its trailing zero bits.
_SCALES = {2: (1, 2), 4: (9, 6)}


class IntegerTransforms(Transforms):
    """The transforms in int16. Inputs grow at most a hundredfold, so any from -255 to 255 fit."""

    operand_type, product_type = DType.INT16, DType.INT32

    @property
    def filter_matrix(self) -> Array:
        return np.array(_FILTER_MATRICES[self.side])

    def is_exact(self, filters: Array) -> bool:
        """Checks that the transformed filters fit int16, and that no sum needs the lost bits."""
        magnitudes = np.abs(filters, dtype=np.int16).reshape(len(filters), -1)
        growth = int(np.abs(self.filter_matrix).sum(axis=1).max()) ** 2
        # The sums are of inputs as they are stored, which may be unsigned.
        greatest_sum = 255 * int(magnitudes.sum(axis=1, dtype=np.int64).max())
        _, lost_bits = _SCALES[self.side]
        return growth * int(magnitudes.max()) < 2**15 and greatest_sum << lost_bits < 2**31

    def inputs(self, x: Sequence[Value]) -> list[Value]:
        if self.side == 2:
            return super().inputs(x)
        far_even, far_odd = x[4] - x[2], x[3] - x[1]
        near_even, near_odd = x[4] - (x[2] << 2), x[3] - (x[1] << 2)
        return [
            ((x[0] - x[2]) << 2) + far_even,
            near_even + near_odd,
            near_even - near_odd,
            far_even + (far_odd << 1),
            far_even - (far_odd << 1),
            x[5] - x[3] - (far_odd << 2),
        ]

    def outputs(self, m: Sequence[Value]) -> list[Value]:
        if self.side == 2:
            return super().outputs(m)
        evens, odds = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
        doubled = odds[1] << 1
        return [
            m[0] + evens[0] + evens[1],
            odds[0] + doubled,
            evens[0] + (evens[1] << 2),
            odds[0] + ((doubled + m[5]) << 2),
        ]


class WinogradIntegerOutputs(OutputTransform):
    """The output transform in int32. It transforms the columns in place, and then each row.

    Loops keep the code small, since requantization is long and the tile outgrows the registers.
    """

    def emit_tile(
        self,
        builder: KernelBuilder,
        place: Sequence[Index],
        widths: tuple[int, int],
        slot: Sequence[Index] | None = None,
    ) -> None:
        (batch, row, column), (inside, columns) = place, widths
        side, lanes, shape = self.side, builder.isa.lanes, self.epilogue.output.shape
        channels, (odd_factor, zero_bits) = require_static(shape[3]), _SCALES[side]
        tile = builder.pointer(self.products, slot or [batch, row, column // side])
        pitch = (side + 2) * channels
        for first, length in builder.sweep(0, pitch, lanes):
            points = [tile + first + y * pitch for y in range(side + 2)]
            sums = self.transforms.outputs([point.load(length, lanes) for point in points])
            for point, total in zip(points, sums, strict=False):
                point.store(total, length)
        with builder.loop(0, minimum(builder.size(shape[1]) - row * side, side)) as y:
            for channel, length in builder.sweep(0, channels, lanes):
                points = [tile + (y * pitch + channel) + x * channels for x in range(side + 2)]
                sums = self.transforms.outputs([point.load(length, lanes) for point in points])
                sums = [(s * pow(odd_factor, -1, 2**32)) >> zero_bits for s in sums[:columns]]
                origin = batch, row * side + y, column, channel
                self.write_row(builder, origin, ChannelBlock(0, length, lanes), sums, inside)
