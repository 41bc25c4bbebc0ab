"""Provides the shape arithmetic of broadcasting and of sliding windows."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple, overload

from roundel.errors import ModelError
from roundel.ir import Dim
from roundel.ir.dims import ceil_div, format_shape, free_symbols, maximum, size_hint
from roundel.ir.guards import active_env, assume_equal, must_be_at_most, must_equal
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError

#: The most input pixels that a window may span along one axis.
MAX_WINDOW_SPAN = 1 << 20


def with_minus_ones(shape: Iterable[Dim | None]) -> tuple[int, ...]:
    """Returns the shape as operators take it, with -1 for each dynamic dimension."""
    return tuple(dim if isinstance(dim, int) else -1 for dim in shape)


def common_dims(a: InferredShape, b: InferredShape) -> tuple[Dim | None, ...]:
    """Returns the dimensions that two shapes of one rank share, with None where they differ."""
    return tuple(first if first == second else None for first, second in zip(a, b, strict=True))


def broadcast(*shapes: InferredShape) -> list[Dim | None]:
    """Returns the broadcast shape. Without guards, it has None where different symbols meet."""
    result: list[Dim | None] = []
    for aligned in zip_longest(*map(reversed, shapes), fillvalue=1):
        dims = list(dict.fromkeys(dim for dim in aligned if dim != 1))
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) > 1:
            raise ModelError(f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
        if len(dims) <= 1:
            result.append(dims[0] if dims else 1)
            continue
        known = [dim for dim in dims if dim is not None]
        size = numbers[0] if numbers else next((d for d in known if size_hint(d) != 1), known[0])
        if None not in dims and all(broadcasts_to(dim, size) for dim in known):
            result.append(size)
        elif active_env():
            raise ShapeUndecidedError
        else:
            result.append(numbers[0] if numbers else None)
    return result[::-1]


def broadcasts_to(dim: Dim, size: Dim) -> bool:
    """Returns whether `dim` is known or may be assumed either to equal `size`, or to be 1.

    Kernels must know which, so the hints decide.
    """
    if dim in (1, size):
        return True
    # A guess is no reason to think that the two differ: a batch need not be the first axis.
    is_guess = any(symbol.is_guessed for symbol in free_symbols([size]))
    seems_one = size_hint(dim) == 1 != size_hint(size) and not is_guess
    return (seems_one and assume_equal(dim, 1)) or assume_equal(dim, size)


def must_broadcast_to(dim: Dim, size: Dim) -> bool:
    """Like `broadcasts_to`, for a check: returns False only if `dim` can be neither."""
    return broadcasts_to(dim, size) or must_equal(dim, size) or must_equal(dim, 1)


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class WindowAxis(NamedTuple):
    """How a window moves along one axis of an image."""

    taps: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @overload
    def reach(self, outputs: int) -> int: ...
    @overload
    def reach(self, outputs: Dim) -> Dim: ...
    def reach(self, outputs: Dim) -> Dim:
        """Returns the input pixels that this many neighbouring outputs cover.

        For a symbolic count that turns out to be 0, the result may be more than that.
        """
        return maximum((outputs - 1) * self.stride + self.span, 0) if outputs else 0

    @overload
    def outputs(self, dim: int, padding: Padding) -> int: ...
    @overload
    def outputs(self, dim: Dim, padding: Padding) -> Dim: ...
    def outputs(self, dim: Dim, padding: Padding) -> Dim:
        """Returns the number of window positions. A VALID window must fit in the image."""
        if self.span > MAX_WINDOW_SPAN:
            raise ModelError(f"the window spans {self.span} pixels; the limit is {MAX_WINDOW_SPAN}")
        lost = 0 if padding is Padding.SAME else self.span - 1
        if lost and not must_be_at_most(self.span, dim):
            raise ModelError(f"the window spans {self.span} pixels, but the image has {dim}")
        return ceil_div(dim - lost, self.stride)

    @overload
    def pads(self, dim: int, padding: Padding) -> tuple[int, int]: ...
    @overload
    def pads(self, dim: Dim, padding: Padding) -> tuple[Dim, Dim]: ...
    def pads(self, dim: Dim, padding: Padding) -> tuple[Dim, Dim]:
        """Returns the padding before and after the image. An odd one goes after."""
        outputs = self.outputs(dim, padding)
        if padding is Padding.VALID or self.span == 1:
            return 0, 0
        total = maximum(self.reach(outputs) - dim, 0)
        return total // 2, total - total // 2

    def most_pads(self, dim: Dim, padding: Padding) -> tuple[int, int]:
        """Returns the most that `pads` can be. With a stride, they depend on the image's size."""
        before, after = self.pads(dim, padding)
        if isinstance(before, int) and isinstance(after, int):
            return before, after
        return self.pads(1, padding)
