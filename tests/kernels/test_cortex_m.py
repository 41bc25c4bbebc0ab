"""Compares the Cortex-M4 and M55 kernels, under QEMU, with the reference."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from roundel.compiler.lower import lower_graph
from roundel.firmware.code import target_named
from roundel.ir import Quantization, Tensor
from roundel.kernels.cortex_m.channel_planes import PlanarDepthwise
from roundel.kernels.cortex_m.dsp_convolution import DspConvolution
from roundel.kernels.cortex_m.dsp_packed_convolution import DspPackedConvolution
from roundel.kernels.cortex_m.dsp_pooling import DspAveragePool
from roundel.kernels.cortex_m.im2col import Im2colConvolution
from roundel.ops.core.linking import link
from tests.support.cases import examples
from tests.support.cases.linear import convolutions, dense_layers, depthwise_convolutions
from tests.support.firmware import assert_exports_agree
from tests.support.sketch import I8, Sketch

CORES = ["cortex-m4", "cortex-m55"]
UNIT = Quantization.of(1)
#: A thorough run makes more programs.
ROUNDS = range(max(settings().max_examples // 40, 1))


def kernels_of(case, target):
    steps = lower_graph(link(case.model), target_named(target)).steps
    return [action for step in steps for action in step.actions]


def has_assembly(case, target):
    return any(isinstance(k, Im2colConvolution | PlanarDepthwise) for k in kernels_of(case, target))


def layer(op, image, filters, seed=0, **options):
    sketch = Sketch(seed)
    return sketch.case(sketch.weighted(op, sketch.operand(image), filters, **options))


def every_sum(seed, activation, regime):
    """Three inputs, weighted 1, 127 and 127, make each sum from -4,000 to 4,000."""
    sketch = Sketch(seed, regime=regime)
    sums = np.arange(-4000, 4000)
    coarse = np.round(sums / 127).astype(int)
    x = np.stack([sums - 127 * coarse, coarse // 2, coarse - coarse // 2], axis=1).astype(np.int8)
    scales = sketch.scale_near(2.0 ** -sketch.rng.uniform(2, 9, 5) / 20)
    output = sketch.add(
        "FULLY_CONNECTED",
        sketch.given(x, Quantization.of(1)),
        Tensor.constant("w", np.tile(np.int8([1, 127, 127]), (5, 1)), Quantization.of(scales)),
        np.zeros(5, np.int32),
        quantization=sketch.quantization(),
        fused_activation_function=activation,
    )
    return sketch.case(output)


def with_dead_channels(op, filters, axis):
    """As weight decay leaves them: a tiny scale, and a bias that is vast by comparison."""
    sketch = Sketch(3)
    x = sketch.operand([1, 5, 6, 8])
    scales = np.array([0.002, 1e-9, 0.003, 1e-12, 1e-7, 0.002, 1e-10, 0.001])
    weights = sketch.rng.integers(-127, 128, filters, np.int8)
    bias = np.int32([40, 2**30, -900, -(2**30), 3 * 10**7, 0, 10**9, 5])
    output = sketch.add(
        op,
        x,
        Tensor.constant("w", weights, Quantization.of(scales, 0, axis)),
        Tensor.constant("b", bias, Quantization.of(scales * x.scale)),
        quantization=Quantization.of(0.05, -20),
    )
    return sketch.case(output)


def at_the_extremes(weight, depth):
    """The largest sums that the layer can reach, in both directions."""
    sketch = Sketch()
    x = sketch.given(np.int8([[-128] * depth, [127] * depth]), Quantization.of(1))
    weights = Tensor.constant("w", np.full((3, depth), weight, np.int8), Quantization.of(1))
    scale = Quantization.of(depth * 128 * 128 / 100)
    return sketch.case(sketch.add("FULLY_CONNECTED", x, weights, None, quantization=scale))


def every_depthwise_sum(shifts):
    """Two taps, weighted 1 and 127, make each sum from -2,000 to 2,000 in every channel."""
    sketch, sums = Sketch(), np.arange(-2000, 2000)
    coarse = np.round(sums / 127).astype(int)
    x = np.stack([sums - 127 * coarse, coarse], axis=1).astype(np.int8)[None, ..., None]
    # A mantissa of a half makes ties in both roundings.
    scales = np.outer([0.5, 0.71], 2.0 ** -np.array(shifts)).reshape(-1)
    weights = np.int8([1, 127]).reshape(1, 1, 2, 1).repeat(len(scales), 3)
    output = sketch.add(
        "DEPTHWISE_CONV_2D",
        sketch.given(x.repeat(len(scales), 3), Quantization.of(1)),
        Tensor.constant("w", weights, Quantization.of(scales, 0, 3)),
        np.zeros(len(scales), np.int32),
        quantization=Quantization.of(1, -128),
        padding=1,
    )
    return sketch.case(output)


def average(image, height, width, fill=None):
    sketch = Sketch()
    x = sketch.operand(image) if fill is None else sketch.given(np.full(image, fill, np.int8), UNIT)
    sizes = {"filter_height": height, "filter_width": width, "stride_h": 2, "stride_w": 1}
    pooled = sketch.add("AVERAGE_POOL_2D", x, padding=1, quantization=x.quantization, **sizes)
    return sketch.case(pooled)


CHOSEN = [
    layer("CONV_2D", [1, 7, 5, 3], [9, 3, 3, 3], stride_h=2, stride_w=2),
    layer("CONV_2D", [2, 1, 2, 32], [70, 3, 3, 32], per_channel=False),
    layer("CONV_2D", [1, 4, 4, 16], [5, 1, 1, 16], fused_activation_function=3),
    layer("DEPTHWISE_CONV_2D", [1, 9, 14, 5], [1, 3, 3, 10], depth_multiplier=2),
    layer("DEPTHWISE_CONV_2D", [1, 70, 64, 2], [1, 5, 5, 2], stride_h=2, stride_w=2),
    every_sum(1, 0, "ties"),
    every_sum(2, 1, "typical"),
    with_dead_channels("CONV_2D", [8, 3, 3, 8], 0),
    with_dead_channels("DEPTHWISE_CONV_2D", [1, 3, 3, 8], 3),
    *(at_the_extremes(weight, depth) for weight, depth in [(127, 512), (127, 520), (-128, 40)]),
]


@pytest.mark.parametrize(("target", "level"), [("cortex-m4", "-O0"), ("cortex-m55", "-Os")])
def test_edges_of_tiles_sums_and_roundings(target, level):
    assert all(has_assembly(case, target) for case in CHOSEN)
    assert_exports_agree(CHOSEN, target, level=level, runs=1)


@pytest.mark.parametrize("target", CORES)
def test_random_layers(target):
    layers = st.one_of(
        family(I8) for family in (convolutions, depthwise_convolutions, dense_layers)
    )
    for number in ROUNDS:
        drawn = examples(layers, 24, 2 * number + CORES.index(target))
        cases = [case for case in drawn if has_assembly(case, target)]
        assert len(cases) >= 3
        assert_exports_agree(cases[:12], target, runs=1)


def test_the_m4s_faster_kernels_at_their_limits():
    depthwise = "DEPTHWISE_CONV_2D"
    expected = [
        (at_the_extremes(-128, 252), DspPackedConvolution),
        (at_the_extremes(-128, 256), DspConvolution),
        # Inner loops with and without steps before them, and tiles of every size.
        (layer("FULLY_CONNECTED", [1, 128], [128, 128], per_channel=False), DspPackedConvolution),
        (layer("FULLY_CONNECTED", [2, 75], [14, 75]), DspPackedConvolution),
        (layer("CONV_2D", [1, 5, 4, 16], [7, 3, 3, 16]), DspPackedConvolution),
        # Rows that one tile spans, whose padding is in the biases.
        (layer(depthwise, [1, 26, 5, 3], [1, 3, 3, 3]), PlanarDepthwise),
        (layer(depthwise, [1, 4, 3, 2], [1, 5, 3, 2]), PlanarDepthwise),
        (layer(depthwise, [1, 5, 9, 2], [1, 3, 3, 2], stride_h=2, stride_w=2), PlanarDepthwise),
        (average([2, 6, 7, 8], 3, 5), DspAveragePool),
        (average([1, 16, 16, 4], 16, 16, fill=-128), DspAveragePool),
    ]
    for case, kind in expected:
        assert isinstance(kernels_of(case, "cortex-m4")[0], kind), case
    common_shifts = {(1, 4, 7): 8, (5, 6): 11, (1, 8): None}
    sweeps = list(map(every_depthwise_sum, common_shifts))
    found = [kernels_of(case, "cortex-m4")[0].requant.common_shift for case in sweeps]
    assert found == list(common_shifts.values())
    assert_exports_agree([*(case for case, _ in expected), *sweeps], "cortex-m4", runs=1)
