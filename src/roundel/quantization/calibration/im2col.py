"""Views any weighted layer as matrices that multiply patches of its input (im2col)."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from roundel.ir import Array, Node
from roundel.ir.dims import ceil_div
from roundel.ops import OPERATORS
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.nn.convolution import Convolution, DepthwiseConv2D
from roundel.ops.nn.transpose_conv import TransposedConvolution
from roundel.quantization.editing import input_named

#: A wider layer is cut into blocks of about so many columns, whose errors do not make up for one
#: another's. Its Hessian is then block-diagonal.
_BLOCK_COLUMNS = 576
#: Blocks of this size take a third of the time, and cost a convolution with 8-bit weights nothing.
_SMALL_BLOCK_COLUMNS = 288


@dataclass(frozen=True)
class Patches:
    """Weights are [groups, blocks, rows, columns], and inputs [groups, blocks, patches, columns].

    A block holds all the taps of some of the channels, since neighbouring pixels are most alike.
    """

    op: str
    shape: tuple[int, ...]
    groups: int = 1
    window_axes: tuple[WindowAxis, ...] = ()
    padding: Padding = Padding.VALID
    #: For a transposed convolution: the output pixels among which one input pixel's taps fall.
    spread: int = 1
    max_columns: int = _BLOCK_COLUMNS

    @classmethod
    def of(cls, node: Node, depth: int, *, small_blocks: bool = False) -> "Patches":
        """`depth` is the input's last dimension."""
        operator, weights = OPERATORS[node.op](node), input_named(node, "weights")
        assert weights is not None
        shape = weights.static_shape
        if isinstance(operator, Convolution):
            groups = depth if node.op == DepthwiseConv2D.name else depth // shape[3]
            columns = _SMALL_BLOCK_COLUMNS if small_blocks else _BLOCK_COLUMNS
            return cls(node.op, shape, groups, operator.window_axes, operator.padding, 1, columns)
        if isinstance(operator, TransposedConvolution):
            return cls(node.op, shape, spread=operator.stride_h * operator.stride_w)
        return cls(node.op, shape)

    @property
    def _order(self) -> tuple[int, ...]:
        """The permutation of the weights' axes that puts the rows first."""
        return (3, 0, 1, 2) if self.op == DepthwiseConv2D.name else tuple(range(len(self.shape)))

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.window_axes)

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return 1 if self.op == DepthwiseConv2D.name else self.shape[-1]

    @property
    def _split(self) -> tuple[int, int, int]:
        """How many runs a row of weights has, their length, and the blocks that cut each."""
        columns = self.taps * self.channels
        runs = self.taps if self.taps <= self.max_columns else 1
        return runs, columns // runs, ceil_div(columns, self.max_columns)

    @property
    def block_columns(self) -> int:
        runs, length, blocks = self._split
        return runs * ceil_div(length, blocks)

    def _blocked(self, rows: Array) -> Array:
        """Takes [groups, rows, columns]. The result is a view where it can be."""
        runs, length, blocks = self._split
        rows = rows.reshape(*rows.shape[:2], runs, length)
        if spare := -length % blocks:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, 0), (0, spare)])
        cut = rows.reshape(*rows.shape[:3], blocks, (length + spare) // blocks)
        shape = self.groups, blocks, rows.shape[1], self.block_columns
        return cut.transpose(0, 3, 1, 2, 4).reshape(shape)

    def matrices(self, weights: Array) -> Array:
        rows = weights.transpose(self._order)
        return self._blocked(rows.reshape(self.groups, -1, self.taps * self.channels))

    def by_row(self, values: Array) -> Array:
        """Makes one value, or one for each output channel, broadcast to the matrices."""
        ordered = [self.shape[axis] for axis in self._order]
        rows = np.broadcast_to(values, ordered[0])
        if not self.window_axes:
            rows = rows.repeat(prod(ordered[1:-1]))
        return rows.reshape(self.groups, 1, -1, 1)

    def weights(self, matrices: Array) -> Array:
        runs, length, _ = self._split
        cut = matrices.reshape(*matrices.shape[:3], runs, -1).transpose(0, 2, 3, 1, 4)
        rows = cut.reshape(*cut.shape[:3], -1)[..., :length]
        ordered = rows.reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order))

    def response(self, matrices: Array, patch: Array) -> Array:
        """Returns what each output channel gets from inputs that all look like one patch."""
        sums = (matrices @ patch[..., None].astype(matrices.dtype)).sum(axis=1, dtype=np.float64)
        return np.asarray(sums.reshape(self.shape[self._order[0]], -1).sum(axis=1) / self.spread)

    def pixels(self, x: Array) -> Array:
        """Returns the input with a row for each pixel or token."""
        return x.reshape(-1, self.groups * self.channels)

    def layout(self, windows: Array) -> Array:
        """Lays out [patches, taps, the input's channels] as the inputs of the matrices."""
        grouped = windows.reshape(len(windows), self.taps, self.groups, self.channels)
        rows = grouped.transpose(2, 0, 1, 3)
        return self._blocked(rows.reshape(self.groups, len(windows), self.taps * self.channels))

    def sampled(self, x: Array, most: int, generator: np.random.Generator) -> Array:
        """Returns a random choice of at most `most` of the input's patches."""
        pixels = self.pixels(x)
        if not self.window_axes:
            return self.layout(pixels[choose(len(pixels), most, generator)])
        rows, columns = self._positions(x)
        counts = len(x), len(rows), len(columns)
        image, row, column = np.unravel_index(choose(prod(counts), most, generator), counts)
        down, across = rows[row][:, :, None], columns[column][:, None, :]
        indices = (image[:, None, None] * x.shape[1] + down) * x.shape[2] + across
        windows = pixels.take(indices, axis=0, mode="clip")
        windows[(down < 0) | (across < 0)] = 0
        return self.layout(windows)

    def coverage(self, x: Array) -> Array:
        """Returns for each tap the share of the patches in which it meets no padding."""
        if not self.window_axes:
            return np.ones(1)
        rows, columns = ((at >= 0).sum(axis=0) / max(len(at), 1) for at in self._positions(x))
        return np.outer(rows, columns).reshape(-1)

    def _positions(self, x: Array) -> list[Array]:
        axes = zip(self.window_axes, x.shape[1:3], strict=True)
        return [_tap_positions(axis, size, self.padding) for axis, size in axes]


@lru_cache(maxsize=256)
def _tap_positions(axis: WindowAxis, size: int, padding: Padding) -> Array:
    """Returns the input index of each [output, tap], which is negative in the padding."""
    starts = np.arange(axis.outputs(size, padding)) * axis.stride - axis.pads(size, padding)[0]
    positions = starts[:, None] + np.arange(axis.taps) * axis.dilation
    return np.where(positions < size, positions, -1)


def choose(count: int, most: int, generator: np.random.Generator) -> Array:
    """Returns a random choice of at most `most` of the indices below `count`."""
    if most >= count:
        return np.arange(count)
    return generator.choice(count, most, replace=False, shuffle=False)
