"""Picks a profile for a random model: its input, and which steps to favour (swarm testing).

Most optimizations apply only to some shapes, which uniform sampling seldom finds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuzz.differential.generator import F32, GraphGenerator
from fuzz.differential.steps.control import loop
from fuzz.differential.steps.layers import CHANNELS, convolution, depthwise, large_layer, wide_block
from fuzz.differential.steps.patterns import attention, branches, layer_with_epilogue
from fuzz.differential.steps.registry import StepKind, StepWeights
from roundel.ir import DType

_INTEGERS = [DType.INT8] * 4 + [DType.UINT8, DType.INT16]
_RARELY: StepWeights = dict.fromkeys(StepKind, 0.3)
_CONVOLUTIONS: StepWeights = {**_RARELY, wide_block: 8, convolution: 1, depthwise: 1, branches: 2}


class Profile(NamedTuple):
    """The first input's type and shape, the weights of the steps, and their maximum number."""

    dtype: DType
    shape: Sequence[int]
    step_weights: StepWeights
    max_steps: int


def random_profile(g: GraphGenerator) -> Profile:
    aimed = _wide_image, _wide_image, _large_image, _many_channels, _sequence, _control
    return g.pick(*[_anything] * 4, *aimed)(g)


def _anything(g: GraphGenerator) -> Profile:
    batch, channels, side = g.pick(1, 1, 1, 2, 3), g.pick(*CHANNELS), g.pick(6, 12, 12, 24)
    shape = g.pick(
        *[[batch, g.between(1, side), g.between(1, side), channels]] * 10,
        *[[batch, g.between(1, 2 * side), channels]] * 4,
        [g.between(1, side), channels],
        [g.between(1, 4) for _ in range(g.pick(0, 1, 5))],
    )
    dtype = g.pick(*[F32] * 7, *_INTEGERS * 2, DType.INT32, DType.BOOL)
    # A model that has few kinds of steps has longer runs of each.
    return Profile(dtype, shape, {kind: g.pick(0.1, 1, 1, 3) for kind in StepKind}, 10)


def _wide_image(g: GraphGenerator) -> Profile:
    """Aims at Winograd convolution, sparse kernels and channel pruning."""
    shape = g.pick(1, 1, 1, 2), g.between(8, 20), g.between(8, 20), g.pick(3, 8, 16, 24, 33)
    return Profile(
        g.pick(*[F32] * 8, *_INTEGERS), shape, {**_CONVOLUTIONS, layer_with_epilogue: 2}, 4
    )


def _large_image(g: GraphGenerator) -> Profile:
    """Aims at line-buffer fusion, and at outputs that overlap their inputs."""
    side = g.pick(40, 40, 40, 96)
    shape = 1, side - g.between(0, 12), side - g.between(0, 12), g.pick(3, 4, 8)
    return Profile(g.pick(F32, F32, F32, *_INTEGERS), shape, _CONVOLUTIONS, 3)


def _many_channels(g: GraphGenerator) -> Profile:
    """Aims at the GEMMs for large layers."""
    image = 1, g.between(4, 10), g.between(4, 10), g.between(40, 200)
    tokens = g.pick(1, 1, 2), g.between(10, 50), g.between(90, 600)
    weights: StepWeights = {**_RARELY, StepKind.ELEMENTWISE: 1, large_layer: 600}
    return Profile(g.pick(*[F32] * 20, *_INTEGERS), g.pick(image, tokens), weights, 3)


def _control(g: GraphGenerator) -> Profile:
    """Aims at buffers that must stay live across a loop, a branch or an assignment."""
    shape = 1, g.between(2, 6), g.between(2, 6), g.pick(*CHANNELS[:12])
    return Profile(g.pick(F32, F32, *_INTEGERS), shape, {StepKind.CONTROL: 4, loop: 10}, 5)


def _sequence(g: GraphGenerator) -> Profile:
    shape = g.pick(1, 1, 2), g.between(1, 40), g.pick(*CHANNELS)
    return Profile(g.pick(*[F32] * 7, DType.INT8), shape, {**_RARELY, attention: 10}, 3)
