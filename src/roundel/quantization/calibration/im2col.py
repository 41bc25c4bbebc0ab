"""Any weighted layer as matrices that multiply rows of inputs: the patches that filters meet."""

from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Array, Node
from roundel.ops import OPERATORS
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.nn.convolution import Convolution, DepthwiseConv2D
from roundel.ops.nn.transpose_conv import TransposedConvolution
from roundel.quantization.editing import input_named

#: A wider layer is cut into blocks of columns, whose errors do not make up for one another's.
_MOST_COLUMNS = 576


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
    #: Of a transposed convolution: the output pixels among which one input pixel's taps fall.
    spread: int = 1

    @classmethod
    def of(cls, node: Node, depth: int) -> "Patches":
        """`depth` is the length of the input's last axis."""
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
        """Of the weights' axes, rows first."""
        orders = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
        return orders.get(self.op, tuple(range(len(self.shape))))

    @property
    def _columns(self) -> int:
        return prod(self.shape[axis] for axis in self._order[1 if self.window_axes else -1 :])

    def _blocked(self, rows: Array, filler: float = 0) -> Array:
        blocks = -(-self._columns // _MOST_COLUMNS)
        if spare := -self._columns % blocks:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, spare)], constant_values=filler)
        return rows.reshape(*rows.shape[:2], blocks, -(-self._columns // blocks)).swapaxes(1, 2)

    def matrices(self, values: Array, filler: float = 0) -> Array:
        """For the weights, or anything that broadcasts to them."""
        ordered = np.broadcast_to(values, self.shape).transpose(self._order)
        return self._blocked(ordered.reshape(self.groups, -1, self._columns), filler)

    def weights(self, matrices: Array) -> Array:
        rows = matrices.swapaxes(1, 2).reshape(self.groups, matrices.shape[2], -1)
        ordered = rows[..., : self._columns].reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order))

    def response(self, matrices: Array, patch: Array) -> Array:
        """What each output channel gets from inputs that all look like one patch."""
        sums = (matrices @ patch[..., None]).sum(axis=1)
        return np.asarray(sums.reshape(self.shape[self._order[0]], -1).sum(axis=1) / self.spread)

    def sampled(self, x: Array, most: int, generator: np.random.Generator) -> Array:
        """At most so many of the input's patches."""

        def chosen(count: int) -> Array:
            return generator.choice(count, min(most, count), replace=False)

        if not self.window_axes:
            rows = x.reshape(-1, self._columns)
            return self._blocked(rows[None, chosen(len(rows))])
        axes = list(zip(self.window_axes, x.shape[1:3], strict=True))
        margins = [slide.margins(length, self.padding) for slide, length in axes]
        padded = np.pad(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x
        down, across = self.window_axes
        windows = np.lib.stride_tricks.sliding_window_view(padded, (down.span, across.span), (1, 2))
        windows = windows[
            :, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation
        ]
        rows = windows[np.unravel_index(chosen(prod(windows.shape[:3])), windows.shape[:3])]
        return self._blocked(rows.reshape(-1, self.groups, self._columns).swapaxes(0, 1))
