"""Compares the float and scalar int8 kernels of microcontrollers with the reference, in QEMU."""

import numpy as np
import pytest
from hypothesis import strategies as st

from roundel.compiler.lower import lower_graph
from roundel.firmware.code import target_named
from roundel.firmware.verify.compare import verify
from roundel.kernels.microcontroller.paired_pixels import PairedPixelConvolution
from roundel.kernels.microcontroller.plane_depthwise import PlaneDepthwise
from roundel.ops.core.linking import link
from tests.kernels.test_cortex_m import at_the_extremes, every_sum, with_dead_channels
from tests.support.cases import examples
from tests.support.cases.linear import convolutions, dense_layers, depthwise_convolutions
from tests.support.engines import interpret
from tests.support.firmware import assert_exports_agree, jobs_for, rig_for, whole_matrix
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
        layer(I8, "CONV_2D", [1, 3, 5, 9], [6, 1, 1, 9], fused_activation_function=3),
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


def test_splines_are_precise_on_every_piece_and_beyond():
    special = [0.0, -0.0, 1e-30, -1e-30, 80, -80, 3e38, -3e38, np.inf, np.nan]
    sketch = Sketch(dtype=F32)
    x = sketch.given(np.float32([*np.linspace(-20, 20, 4001), *special]))
    scores = sketch.given(np.float32([*np.linspace(-20, 0, 2000), -np.inf]))
    outputs = [sketch.add(op, x) for op in ("LOGISTIC", "TANH", "GELU")]
    case = sketch.case(*outputs, sketch.add("SOFTMAX", scores, beta=1.0))
    jobs = jobs_for([case], "cortex-m4", runs=1)
    assert jobs[0].code.files["case0.c"].count(b"static const float lookup_table") == 4
    (result,) = verify(rig_for("cortex-m4", "gcc"), jobs)
    with np.errstate(all="ignore"):
        expected = interpret(*case)
    for got, wanted in zip(result.runs[0].outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-35)
    logistic, tanh = result.runs[0].outputs[:2]
    assert (logistic[4001], np.nanmax(logistic), np.nanmax(abs(tanh))) == (0.5, 1, 1)


@pytest.mark.parametrize(("tokens", "depth"), [(4, 1), (11, 6)])
def test_float_attention_with_a_scale_and_a_bias_for_each_head(tokens, depth):
    s = Sketch(dtype=F32)
    x = s.weighted("FULLY_CONNECTED", s.operand([tokens, 5]), [2 * depth, 5])
    x = s.add("RESHAPE", x, np.int32([tokens, 2, depth]))
    x = s.value(s.add("TRANSPOSE", s.add("ADD", x, s.random(F32, [2, depth])), np.int32([1, 0, 2])))
    case = s.case((x.matmul(x, transpose_b=True) * 3.0).apply("SOFTMAX", beta=1.0).matmul(x).tensor)
    (job,) = jobs = jobs_for([case], "cortex-m4", runs=1)
    assert b"map_" not in job.code.files["case0.c"]
    assert verify(rig_for("cortex-m4", "gcc", "-O1"), jobs)[0].difference == ""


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
