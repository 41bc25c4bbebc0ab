"""Shape arithmetic that several families share: broadcasting and sliding windows."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple

from roundel.errors import ModelError
from roundel.ir import Dim, Shape
from roundel.ir.dims import format_shape, surely_differ

#: The most input pixels that a window may span along one axis.
MAX_WINDOW_SPAN = 1 << 20


def with_minus_ones(shape: Iterable[Dim | None]) -> tuple[int, ...]:
    """The shape as operators take it, with -1 for each dynamic length."""
    return tuple(dim if isinstance(dim, int) else -1 for dim in shape)


def broadcast(first: Shape, second: Shape) -> list[Dim | None]:
    shape: list[Dim | None] = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a == b or 1 in (a, b):
            shape.append(b if a == 1 else a)
        elif surely_differ(a, b):
            raise ModelError(
                f"shapes {format_shape(first)} and {format_shape(second)} do not broadcast"
            )
        else:
            shape.append(next((dim for dim in (a, b) if isinstance(dim, int)), None))
    return shape[::-1]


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

    def reach(self, outputs: int) -> int:
        """The input pixels that this many neighbouring outputs cover."""
        return (outputs - 1) * self.stride + self.span if outputs else 0

    def outputs(self, length: Dim, padding: Padding) -> Dim | None:
        if self.span > MAX_WINDOW_SPAN:
            raise ModelError(f"the window spans {self.span} pixels; the limit is {MAX_WINDOW_SPAN}")
        lost = 0 if padding is Padding.SAME else self.span - 1
        if not isinstance(length, int):
            return length if self.stride == 1 and not lost else None
        if lost and length <= lost:
            raise ModelError(f"the window spans {self.span} pixels, but the image has {length}")
        return -((lost - length) // self.stride)

    def margins(self, length: int, padding: Padding) -> tuple[int, int]:
        """The pixels of padding before and after the image. An odd one goes after."""
        outputs = self.outputs(length, padding)
        assert isinstance(outputs, int)
        total = max(self.reach(outputs) - length, 0)
        return total // 2, total - total // 2
