"""Compares Cortex-M's 16x8, hybrid, 4-bit and attention kernels with the reference."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from roundel.compiler.lower import lower_graph
from roundel.compiler.static_program import compile_static
from roundel.firmware.code import target_named
from roundel.ir import DType, Quantization, Tensor
from roundel.kernels.cortex_m.channel_planes import PlanarDepthwise
from roundel.kernels.cortex_m.im2col import Im2colConvolution
from roundel.kernels.cortex_m.softmax import ShortByteSoftmax, ShortInt16Softmax
from roundel.kernels.cortex_m.tile_gemm.batch_matmul import TileBatchMatMul
from roundel.ops.core.linking import link
from tests.support.cases import examples
from tests.support.cases.linear import (
    convolutions,
    dense_layers,
    depthwise_convolutions,
    matrix_products,
)
from tests.support.cases.reduction import softmaxes
from tests.support.firmware import assert_exports_agree
from tests.support.sketch import F32, I8, Sketch

CORES = ["cortex-m4", "cortex-m55"]
I16 = DType.INT16
TUNED = Im2colConvolution | PlanarDepthwise | TileBatchMatMul | ShortByteSoftmax | ShortInt16Softmax
#: A thorough run makes more programs.
ROUNDS = range(max(settings().max_examples // 40, 1))


def is_tuned(case, target):
    steps = lower_graph(link(case.model), target_named(target)).steps
    return any(isinstance(action, TUNED) for step in steps for action in step.actions)


def wide(op, image, filters, **options):
    s = Sketch(dtype=I16)
    return s.case(s.weighted(op, s.operand(image), filters, bias_type=DType.INT64, **options))


def with_residual():
    """A tile that backs up reads the fused ADD's operand twice. Four pixels make one do so."""
    s = Sketch(dtype=I16)
    x = s.weighted("FULLY_CONNECTED", s.operand([4, 8]), [8, 8], bias_type=DType.INT64)
    y = s.weighted("FULLY_CONNECTED", x, [8, 8], bias_type=DType.INT64)
    return s.case(s.add("ADD", x, y, quantization=Quantization.of(2 * max(x.scale, y.scale))))


def at_the_extremes(weight, depth, rows, make=Tensor.constant):
    """The largest sums that a 16x8 layer can reach, in both directions."""
    s = Sketch(dtype=I16)
    x = s.given(np.int16([[-32768] * depth, [32767] * depth] * 2)[:rows], Quantization.of(1))
    weights = make("w", np.full((3, depth), weight, np.int8), Quantization.of(1))
    scale = Quantization.of(depth * abs(weight) * 1.1)
    return s.case(s.add("FULLY_CONNECTED", x, weights, None, quantization=scale))


def with_dead_channels(op, filters, axis):
    s = Sketch(3, I16)
    x = s.operand([1, 3, 4, 4])
    scales = np.array([0.002, 1e-12, 0.003, 1e-11])
    weights = s.rng.integers(-127, 128, filters, np.int8)
    bias = Tensor.constant(
        "b", np.int64([40, 2**44, -900, -(2**38)]), Quantization.of(scales * x.scale)
    )
    weights = Tensor.constant("w", weights, Quantization.of(scales, 0, axis))
    return s.case(s.add(op, x, weights, bias, quantization=Quantization.of(x.scale)))


def int4(op, dtype, image, filters, make=Tensor.int4_constant, **options):
    s = Sketch(dtype=dtype)
    x, axis = s.operand(image), 3 if op == "DEPTHWISE_CONV_2D" else 0
    scales = s.rng.uniform(0.01, 0.03, filters[axis])
    weights = make("w", s.rng.integers(-8, 8, filters, np.int8), Quantization.of(scales, 0, axis))
    if dtype is not F32:
        taps = np.prod(filters) / filters[axis]
        options["quantization"] = s.quantization(0.05 * 0.2 * np.sqrt(taps))
    return s.case(s.add(op, x, weights, None, **options))


def attention(tokens, depth):
    s = Sketch()
    query, key, value = (s.operand([2, tokens, depth]) for _ in range(3))
    scores = s.add(
        "BATCH_MATMUL",
        query,
        key,
        adjoint_rhs=True,
        quantization=s.output_quantization(0.05**2, 9000 * np.sqrt(depth)),
    )
    masked = s.binary("ADD", scores, s.operand([tokens, tokens], scale=scores.scale))
    small = s.add("QUANTIZE", masked, dtype=I8, quantization=Quantization.of(masked.scale))
    weights = s.add(
        "SOFTMAX", small, beta=0.05 / small.scale, quantization=Quantization.of(1 / 256, -128)
    )
    return s.case(
        scores, weights, s.add("BATCH_MATMUL", weights, value, quantization=s.quantization())
    )


def symmetric_product(rows):
    """With no zero point on the right, Helium reads the patches as they were gathered."""
    s = Sketch()
    rhs = s.given(s.random(I8, [3, 21, 5]), Quantization.of(0.05))
    output = s.output_quantization(0.05**2, 40_000)
    return s.case(s.add("BATCH_MATMUL", s.operand([3, rows, 21]), rhs, quantization=output))


def pairs_of_levels(op, dtype, regime="typical"):
    """Pairs of values from all over the type's range, both ends included."""
    s = Sketch(dtype=dtype, regime=regime)
    levels = np.linspace(*dtype.limits, 256).astype(dtype.numpy)
    a, b = s.given(levels[::3, None], s.quantization()), s.given(levels, s.quantization(0.02))
    return s.case(s.add(op, a, b, quantization=s.quantization(0.1)))


def int16_softmax(classes, scale):
    s = Sketch(dtype=I16)
    x = s.operand([3, classes], scale=scale)
    return s.case(s.add("SOFTMAX", x, beta=1.0, quantization=Quantization.of(2**-15)))


CHOSEN = [
    wide("CONV_2D", [1, 7, 5, 3], [9, 3, 3, 3], stride_h=2, fused_activation_function=1),
    wide("FULLY_CONNECTED", [2, 48], [35, 48]),
    wide("DEPTHWISE_CONV_2D", [1, 6, 9, 3], [1, 3, 3, 3], fused_activation_function=2),
    with_residual(),
    at_the_extremes(127, 516, 3),
    at_the_extremes(-128, 1100, 1),
    at_the_extremes(7, 600, 4, Tensor.int4_constant),
    with_dead_channels("DEPTHWISE_CONV_2D", [1, 3, 3, 4], 3),
    int4("FULLY_CONNECTED", F32, [1, 50], [7, 50]),
    int4("DEPTHWISE_CONV_2D", I8, [1, 5, 6, 3], [1, 3, 3, 3]),
    attention(7, 10),
    symmetric_product(2),
    int16_softmax(19, 0.02),
]


@pytest.mark.parametrize("target", CORES)
def test_edges_of_tiles_chunks_and_roundings(target):
    assert all(is_tuned(case, target) for case in CHOSEN)
    pairs = [
        pairs_of_levels("MUL", I8, "ties"),
        pairs_of_levels("SQUARED_DIFFERENCE", I8),
        pairs_of_levels("MUL", I16),
        pairs_of_levels("SUB", I16),
    ]
    assert_exports_agree(CHOSEN + pairs, target, level="-O1", runs=1)


@pytest.mark.parametrize("target", CORES)
def test_random_layers(target):
    layers = convolutions, depthwise_convolutions, dense_layers
    families = st.one_of(
        *(family(I16, bias_type=DType.INT64) for family in layers),
        dense_layers(I16),
        dense_layers(F32, weights_type=I8),
        matrix_products(I8),
        softmaxes(I8),
        softmaxes(I16),
    )
    for number in ROUNDS:
        drawn = examples(families, 8, 2 * number + CORES.index(target))
        cases = [case for case in drawn if is_tuned(case, target)]
        assert len(cases) >= 3
        assert_exports_agree(cases[:4], target, level="-O1", runs=1)


@pytest.mark.parametrize("target", CORES)
@pytest.mark.parametrize(
    "layer",
    [
        ("FULLY_CONNECTED", F32, [1, 256], [32, 256]),
        ("CONV_2D", I16, [1, 4, 4, 32], [16, 3, 3, 32]),
        ("DEPTHWISE_CONV_2D", I8, [1, 9, 9, 32], [1, 13, 5, 32]),
    ],
)
def test_4_bit_weights_stay_packed(target, layer):
    packed, plain = (
        compile_static(link(int4(*layer, make).model), target_named(target)).program.constants
        for make in (Tensor.int4_constant, Tensor.constant)
    )
    assert len(packed) < 0.65 * len(plain)
