"""Compares the float and scalar int8 kernels of microcontrollers with the reference, in QEMU."""

import numpy as np
import pytest
from hypothesis import strategies as st

from roundel.compiler.lower import lower_graph
from roundel.firmware.code import target_named
from roundel.kernels.microcontroller.paired_pixels import PairedPixelConvolution
from roundel.kernels.microcontroller.plane_depthwise import PlaneDepthwise
from roundel.ops.core.linking import link
from tests.kernels.test_cortex_m import at_the_extremes, every_sum, with_dead_channels
from tests.support.cases import examples
from tests.support.cases.linear import convolutions, dense_layers, depthwise_convolutions
from tests.support.firmware import assert_exports_agree, whole_matrix
from tests.support.sketch import F32, I8, Sketch


def layer(dtype, op, image, filters, **options):
    sketch = Sketch(dtype=dtype)
    return sketch.case(sketch.weighted(op, sketch.operand(image), filters, **options))


def shapes(dtype):
    """Odd numbers of pixels and channels, and loops over K with remainders."""
    depthwise = "DEPTHWISE_CONV_2D"
    return [
        layer(dtype, "CONV_2D", [1, 5, 5, 3], [35, 3, 3, 3], stride_h=2, stride_w=2),
        layer(dtype, depthwise, [2, 4, 7, 5], [1, 3, 3, 5], fused_activation_function=3),
        layer(dtype, depthwise, [1, 70, 64, 4], [1, 5, 2, 4], stride_h=2, dilation_w_factor=2),
        layer(dtype, "FULLY_CONNECTED", [1, 13], [19, 13]),
    ]


def kernel_types(cases, target):
    graphs = (lower_graph(link(case.model), target_named(target)) for case in cases)
    return {type(action) for graph in graphs for step in graph.steps for action in step.actions}


@pytest.mark.parametrize(("target", "compiler"), [("cortex-m0", "gcc"), ("rv32imc", "zig")])
def test_int8_at_the_edges_of_tiles_sums_and_roundings(target, compiler):
    cases = [
        *shapes(I8),
        every_sum(1, 0, "ties"),
        every_sum(2, 1, "typical"),
        with_dead_channels("DEPTHWISE_CONV_2D", [1, 3, 3, 8], 3),
        at_the_extremes(-128, 520),
    ]
    types = kernel_types(cases, target)
    assert PlaneDepthwise in types
    assert (PairedPixelConvolution in types) == (target == "cortex-m0")
    assert_exports_agree(cases, target, compiler, "-O1", runs=1)


@pytest.mark.parametrize(("target", "compiler"), [("cortex-m4", "zig"), ("cortex-m55", "gcc")])
def test_floats_at_the_edges_of_tiles(target, compiler):
    cases = shapes(F32)
    # The activation must let NaN through.
    cases[1].inputs[0][0, 1, 2, :] = np.nan
    assert PlaneDepthwise in kernel_types(cases, target)
    assert_exports_agree(cases, target, compiler, "-O1", runs=1)


@whole_matrix
@pytest.mark.parametrize("compiler", ["zig", "gcc"])
@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cortex-m0", I8), ("rv32imc", I8), ("cortex-m4", F32), ("cortex-m55", F32)],
)
def test_random_layers(target, dtype, compiler):
    families = convolutions, depthwise_convolutions, dense_layers
    cases = examples(st.one_of(family(dtype) for family in families), 24, len(compiler + target))
    assert_exports_agree(cases, target, compiler, runs=1)
