"""Kinds of model. Most optimizations pay only for some shapes, which chance seldom finds."""

from collections.abc import Sequence
from typing import NamedTuple

from fuzz.differential.growing import F32, Grower
from fuzz.differential.steps.control import loop
from fuzz.differential.steps.idioms import attention, branches, long_tail
from fuzz.differential.steps.layers import CHANNELS, convolution, depthwise, wide_block
from fuzz.differential.steps.registry import Kind, Taste
from roundel.ir import DType

_INTEGERS = [DType.INT8] * 4 + [DType.UINT8, DType.INT16]
_RARELY: Taste = dict.fromkeys(Kind, 0.3)
_CONVOLUTIONS: Taste = {**_RARELY, wide_block: 8, convolution: 1, depthwise: 1, branches: 2}


class Theme(NamedTuple):
    """The first input, the steps that are favoured, and the most that are taken."""

    dtype: DType
    shape: Sequence[int]
    taste: Taste
    most_steps: int


def random_theme(g: Grower) -> Theme:
    return g.pick(*[_anything] * 4, _wide_image, _wide_image, _large_image, _sequence, _control)(g)


def _anything(g: Grower) -> Theme:
    batch, channels, side = g.pick(1, 1, 1, 2, 3), g.pick(*CHANNELS), g.pick(6, 12, 12, 24)
    shape = g.pick(
        *[[batch, g.between(1, side), g.between(1, side), channels]] * 10,
        *[[batch, g.between(1, 2 * side), channels]] * 4,
        [g.between(1, side), channels],
        [g.between(1, 4) for _ in range(g.pick(0, 1, 5))],
    )
    dtype = g.pick(*[F32] * 7, *_INTEGERS * 2, DType.INT32, DType.BOOL)
    # A model that has few kinds of steps has longer runs of each.
    return Theme(dtype, shape, {kind: g.pick(0.1, 1, 1, 3) for kind in Kind}, 10)


def _wide_image(g: Grower) -> Theme:
    """For Winograd's method and skipped zeros, or for pruned channels."""
    shape = g.pick(1, 1, 1, 2), g.between(8, 20), g.between(8, 20), g.pick(3, 8, 16, 24, 33)
    return Theme(g.pick(*[F32] * 8, *_INTEGERS), shape, {**_CONVOLUTIONS, long_tail: 2}, 4)


def _large_image(g: Grower) -> Theme:
    """For fusion by rows, and for outputs that overlap their inputs."""
    side = g.pick(40, 40, 40, 96)
    shape = 1, side - g.between(0, 12), side - g.between(0, 12), g.pick(3, 4, 8)
    return Theme(g.pick(F32, F32, F32, *_INTEGERS), shape, _CONVOLUTIONS, 3)


def _control(g: Grower) -> Theme:
    """For buffers that must outlast a loop, a branch or an assignment."""
    shape = 1, g.between(2, 6), g.between(2, 6), g.pick(*CHANNELS[:12])
    return Theme(g.pick(F32, F32, *_INTEGERS), shape, {Kind.CONTROL: 4, loop: 10}, 5)


def _sequence(g: Grower) -> Theme:
    shape = g.pick(1, 1, 2), g.between(1, 40), g.pick(*CHANNELS)
    return Theme(g.pick(*[F32] * 7, DType.INT8), shape, {**_RARELY, attention: 10}, 3)
