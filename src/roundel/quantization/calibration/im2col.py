"""Views any weighted layer as matrices that multiply patches of its input (im2col)."""

from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Array, Node
from roundel.ir.dims import ceil_div
from roundel.ops import OPERATORS
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.nn.convolution import Convolution, DepthwiseConv2D
from roundel.ops.nn.transpose_conv import TransposedConvolution
from roundel.quantization.editing import input_named

#: A wider layer is cut into blocks of columns, whose errors do not make up for one another's.
_MAX_BLOCK_COLUMNS = 576


@dataclass(frozen=True)
class Patches:
    """Weights are [groups, blocks, rows, columns], and inputs [groups, blocks, patches, columns].

    Columns run through the taps of one channel first, since neighbouring pixels are most alike.
    """

    op: str
    shape: tuple[int, ...]
    groups: int = 1
    window_axes: tuple[WindowAxis, ...] = ()
    padding: Padding = Padding.VALID
    #: For a transposed convolution: the output pixels among which one input pixel's taps fall.
    spread: int = 1

    @classmethod
    def of(cls, node: Node, depth: int) -> "Patches":
        """`depth` is the input's last dimension."""
        operator, weights = OPERATORS[node.op](node), input_named(node, "weights")
        assert weights is not None
        shape = weights.static_shape
        if isinstance(operator, Convolution):
            groups = depth if node.op == DepthwiseConv2D.name else depth // shape[3]
            return cls(node.op, shape, groups, operator.window_axes, operator.padding)
        if isinstance(operator, TransposedConvolution):
            return cls(node.op, shape, spread=operator.stride_h * operator.stride_w)
        return cls(node.op, shape)

    @property
    def _order(self) -> tuple[int, ...]:
        """The permutation of the weights' axes that puts the rows first."""
        orders = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
        return orders.get(self.op, tuple(range(len(self.shape))))

    @property
    def _columns(self) -> int:
        return prod(self.shape[axis] for axis in self._order[1 if self.window_axes else -1 :])

    def _blocked(self, rows: Array, filler: float = 0) -> Array:
        blocks = ceil_div(self._columns, _MAX_BLOCK_COLUMNS)
        if spare := -self._columns % blocks:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, spare)], constant_values=filler)
        return rows.reshape(*rows.shape[:2], blocks, ceil_div(self._columns, blocks)).swapaxes(1, 2)

    def matrices(self, values: Array, filler: float = 0) -> Array:
        """Lays out the weights, or anything that broadcasts to them, as matrices."""
        ordered = np.broadcast_to(values, self.shape).transpose(self._order)
        return self._blocked(ordered.reshape(self.groups, -1, self._columns), filler)

    def weights(self, matrices: Array) -> Array:
        rows = matrices.swapaxes(1, 2).reshape(self.groups, matrices.shape[2], -1)
        ordered = rows[..., : self._columns].reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order))

    def response(self, matrices: Array, patch: Array) -> Array:
        """Returns what each output channel gets from inputs that all look like one patch."""
        sums = (matrices @ patch[..., None]).sum(axis=1)
        return np.asarray(sums.reshape(self.shape[self._order[0]], -1).sum(axis=1) / self.spread)

    def sampled(self, x: Array, most: int, generator: np.random.Generator) -> Array:
        """Returns a random choice of at most `most` of the input's patches."""

        def chosen(count: int) -> Array:
            return generator.choice(count, min(most, count), replace=False)

        if not self.window_axes:
            rows = x.reshape(-1, self._columns)
            return self._blocked(rows[None, chosen(len(rows))])
        axes = list(zip(self.window_axes, x.shape[1:3], strict=True))
        margins = [window_axis.pads(dim, self.padding) for window_axis, dim in axes]
        padded = np.pad(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x
        row_axis, column_axis = self.window_axes
        windows = np.lib.stride_tricks.sliding_window_view(
            padded, (row_axis.span, column_axis.span), (1, 2)
        )
        windows = windows[
            :,
            :: row_axis.stride,
            :: column_axis.stride,
            :,
            :: row_axis.dilation,
            :: column_axis.dilation,
        ]
        rows = windows[np.unravel_index(chosen(prod(windows.shape[:3])), windows.shape[:3])]
        return self._blocked(rows.reshape(-1, self.groups, self._columns).swapaxes(0, 1))
