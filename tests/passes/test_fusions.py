"""Each fusion has its effect and keeps the values, and each of its guards declines."""

from math import pi, sqrt

import numpy as np
import pytest

from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import link
from roundel.passes.pipeline import for_session
from tests.support.models.formulas import Term, case_of, counted
from tests.support.optimizing import assert_same_results, operators, reasons

RELU = {"fused_activation_function": Activation.RELU}
LENGTH = Symbol("length", 3).dim
FC = "FULLY_CONNECTED"


def of(shape, formula):
    """A formula in one input."""
    return lambda s: formula(s, s.x(*shape))


def also(first, rest):
    """The intermediate is an output too."""
    return lambda s: (y := first(s), rest(s, y))


def depthwise(s):
    return s.DEPTHWISE_CONV_2D(s.x(1, 4, 4, 2), s.c(1, 3, 3, 4), s.c(4), depth_multiplier=2)


def spreading(s):
    return s.TRANSPOSE_CONV(
        [1, 4, 4, 3], s.c(3, 2, 2, 2), s.x(1, 4, 4, 2), None, dtype=DType.FLOAT32
    )


def hybrid(s):
    return Term(s, s.sketch.weighted(FC, s.x(2, 4).tensor, (3, 4), weights_type=DType.INT8))


def shared_weights(s):
    weights = Tensor.constant("shared", s.c(80, 80))
    return tuple(s.FULLY_CONNECTED(s.x(1, 80), weights, None) * 2 for _ in range(2))


def quantized_bias(s):
    stored = s.sketch.operand([3], DType.INT8, constant=True)
    return s.FULLY_CONNECTED(s.x(2, 4), s.c(3, 4), None) + s.DEQUANTIZE(stored, dtype=DType.FLOAT32)


def quantized_relu(rescales):
    def formula(s):
        s.sketch.dtype = DType.INT8
        y = s.sketch.weighted(FC, s.sketch.operand([4, 8]), (6, 8))
        return s.RELU(y, quantization=s.sketch.quantization() if rescales else y.quantization)

    return formula


def standardized(s, x, *axes, spread=None):
    deviations = x - s.mean(x, *axes)
    return deviations / s.SQRT(s.mean(deviations**2, *(spread or axes)) + 1e-5)


def moments(s, x, *axes, gamma=None, beta):
    mean = s.mean(x, *axes)
    a = s.RSQRT(s.mean(s.SQUARED_DIFFERENCE(x, mean), *axes) + 1e-3)
    a = a if gamma is None else a * gamma
    return x * a + (beta - mean * a)


def outer_epsilon(s, x):
    deviation = s.SQRT(s.mean(s.SQUARE(x - s.mean(x, 1, 2)), 1, 2))
    return (x - s.mean(x, 1, 2)) / (deviation + 1e-9)


def rms(s, x, axis=-1):
    return x * s.RSQRT(s.mean(x * x, axis) + 1e-6)


def unit(s, x, axes, least=1e-12):
    return x * s.RSQRT(s.MAXIMUM(s.SUM(s.SQUARE(x), axes, keep_dims=True), least))


def softmax(s, x, axis=-1):
    powers = s.EXP((x - s.REDUCE_MAX(x, [axis], keep_dims=True)) * 2)
    return powers / s.SUM(powers, [axis], keep_dims=True)


def tanh_gelu(s, x, cubic=0.044715):
    return 0.5 * x * (1 + s.TANH(sqrt(2 / pi) * (x + cubic * x**3)))


def twin_layers(factor):
    def formula(s, x):
        weights, bias = s.c(5, 4), s.c(5)
        y, z = (s.FULLY_CONNECTED(x, weights * k, bias * k) for k in (1, factor))
        return s.dense(y * (1 + s.Erf(z)), 3)

    return of([2, 4], formula)


def rotated(s, x, rows, starts=(2, 0)):
    second, first = (s.SLICE(x, [0, 0, 0, start], [-1, -1, -1, 2]) for start in starts)
    turned = s.CONCATENATION(s.NEG(second), first, axis=-1)
    return x * s.c(1, 1, rows, 4) + turned * s.c(1, 1, rows, 4)


def scores(s, x):
    query, key = (s.RESHAPE(s.dense(x, 8), [1, -1, 2, 4]) for _ in range(2))
    return s.TRANSPOSE(query, [0, 2, 1, 3]) @ s.TRANSPOSE(key, [0, 2, 3, 1]) / 2


def flattened(s):
    product = s.RESHAPE(s.x(2, 3, 4, 5), [6, 4, 5]) @ s.RESHAPE(s.x(2, 3, 5, 4), [6, 5, 4])
    return s.RESHAPE(product, [2, 3, 4, 4])


def swapped(s, shape):
    return s.RESHAPE(s.TRANSPOSE(s.RESHAPE(s.x(2, 3, 4, 5), [6, 4, 5]), [0, 2, 1]), shape)


def masked(s, constant):
    mask = s.LOGICAL_AND(constant, s.x(1, 4, dtype=DType.BOOL))
    return s.x(4, 4) + s.SELECT_V2(mask, 0, -9, dtype=DType.FLOAT32)


def preactivated(s, gamma, *, residual=False):
    x = s.conv() + s.x(1, 3, 3, 3) if residual else s.conv()
    y = s.conv(s.ADD(x * np.array(gamma, np.float32), s.c(3), **RELU))
    return y + x if residual else y


FUSED = [
    ("fuse_batchnorm_with_conv", lambda s: s.ADD(s.conv() * s.c(3), s.c(3), **RELU), "CONV_2D"),
    ("fuse_batchnorm_with_conv", lambda s: s.c(3) - (s.conv() - s.c(3)) / s.c(3), "CONV_2D"),
    ("fuse_add_with_conv", lambda s: s.c(1, 1, 1, 3) + s.conv(), "CONV_2D"),
    ("fuse_mul_with_conv", lambda s: s.conv(s.x(1, LENGTH, 3, 3)) * 2, "CONV_2D"),
    ("fuse_batchnorm_with_dwconv", lambda s: depthwise(s) * s.c(4) + s.c(4), "DEPTHWISE_CONV_2D"),
    ("fuse_batchnorm_with_tconv", lambda s: spreading(s) * s.c(3) + s.c(3), "TRANSPOSE_CONV"),
    ("fuse_add_with_tconv", lambda s: s.ADD(spreading(s), s.c(3), **RELU), "TRANSPOSE_CONV RELU"),
    ("fuse_mul_with_fullyconnected", lambda s: s.dense(s.x(2, 4), 3) * s.c(1, 3), FC),
    (
        "fuse_mul_with_fullyconnected",
        of([1, LENGTH, 8], scores),
        f"{FC} RESHAPE TRANSPOSE " * 2 + "BATCH_MATMUL",
    ),
    (
        "fuse_add_with_fully_connected",
        lambda s: s.RESHAPE(s.dense(s.x(4, 4), 3), [2, 2, 3]) + s.c(3),
        f"{FC} RESHAPE",
    ),
    ("fuse_add_with_fully_connected", quantized_bias, f"DEQUANTIZE {FC}"),
    ("fuse_mul_to_fullyconnected_weights", lambda s: s.dense(s.x(2, 4) * s.c(4), 3), FC),
    ("fuse_add_to_fullyconnected_bias", lambda s: s.dense(s.x(2, 4) + s.c(4), 3), f"{FC} {FC}"),
    ("fuse_horizontal_fc_layers", of([2, 4], lambda s, x: s.dense(x, 3) + s.dense(x, 3)), FC),
    ("fuse_mul_with_div", lambda s: s.x(2, 3) * 3 / 7, "MUL"),
    ("fuse_mul_with_div", lambda s: 7 / (s.x(2, 3) * 3), "DIV"),
    ("fuse_add_with_add", lambda s: s.x(2, 3) + s.c(3) - s.c(2, 3), "ADD"),
    ("fuse_activation_function", lambda s: s.RELU6(s.conv(**RELU) * 1), "CONV_2D MUL"),
    ("fuse_activation_function", lambda s: s.MINIMUM(s.conv(**RELU), 6), "CONV_2D"),
    ("fuse_activation_function", quantized_relu(rescales=False), FC),
    ("transform_min_max_to_relu6", lambda s: s.MAXIMUM(s.MINIMUM(s.x(40), 6), 0), "RELU6"),
    ("transform_min_relu_to_relu6", lambda s: s.RELU(s.MINIMUM(6, s.x(40) * 9)), "MUL RELU6"),
    ("transform_sqrt_div_to_rsqrt_mul", lambda s: s.x(4) / s.SQRT(s.x(4)), "RSQRT MUL"),
    ("fuse_rsqrt", lambda s: 1 / s.SQRT(s.x(8)), "RSQRT"),
    ("fuse_square", of([4], lambda s, x: (x * x) ** 2), "SQUARE SQUARE"),
    ("fuse_gelu", of([9], lambda s, x: x * (1 + s.Erf(x * 0.70710678)) * 0.5), "GELU"),
    ("fuse_gelu", of([9], lambda s, x: x * 0.5 * (s.Erf(x / sqrt(2)) + 1)), "GELU"),
    ("fuse_gelu", of([9], lambda s, x: (0.5 + 0.5 * s.Erf(x / sqrt(2))) * x), "GELU"),
    ("fuse_gelu", of([9], tanh_gelu), "GELU"),
    ("replace_with_fc_gelu_fc", twin_layers(sqrt(0.5)), f"{FC} GELU {FC}"),
    ("fuse_hardswish", of([40], lambda s, x: x * s.RELU6(x + 3) / 6), "HARD_SWISH"),
    ("fuse_hardswish", of([40], lambda s, x: s.RELU_0_TO_1(x / 6 + 0.5) * x), "HARD_SWISH"),
    ("fuse_prelu", of([4, 3], lambda s, x: s.RELU(x) + (x - s.ABS(x)) * s.c(3) * 0.5), "PRELU"),
    (
        "fuse_instnorm",
        of([2, 3, 3, 3], lambda s, x: moments(s, x, 1, 2, gamma=s.c(3), beta=s.c(3))),
        "INSTANCE_NORM",
    ),
    (
        "fuse_instnorm",
        of([2, 3, 3], lambda s, x: moments(s, x, 2, beta=s.c(3, 1))),
        "INSTANCE_NORM",
    ),
    (
        "fuse_instnorm",
        of([2, 3, 3], lambda s, x: moments(s, x, 2, beta=s.c(3))),
        "INSTANCE_NORM ADD",
    ),
    (
        "fuse_instnorm",
        of([2, 3, 3, 3], lambda s, x: standardized(s, x, 1, 2) * s.c(3) + s.c(3)),
        "INSTANCE_NORM",
    ),
    ("fuse_instnorm", of([2, 3, 3, 3], outer_epsilon), "INSTANCE_NORM"),
    (
        "fuse_layer_norm",
        of([1, LENGTH, 4], lambda s, x: standardized(s, x, -1) * s.c(4) + s.c(4)),
        "MEAN SUB RMS_NORM ADD",
    ),
    (
        "fuse_layer_norm",
        of([1, 3, 4], lambda s, x: moments(s, x, 2, gamma=s.c(4), beta=s.c(4))),
        "MEAN SUB RMS_NORM ADD",
    ),
    ("fuse_rmsnorm", of([1, 3, 3], rms), "RMS_NORM"),
    ("fuse_mul_with_rmsnorm", lambda s: s.RMS_NORM(s.x(1, 3, 4), s.c(1)) * s.c(4), "RMS_NORM"),
    ("fuse_l2_normalization", of([3, 3], lambda s, x: unit(s, x, [1])), "L2_NORMALIZATION"),
    ("fuse_softmax", of([3, 3], softmax), "SOFTMAX"),
    ("fuse_rope", of([1, 2, 3, 4], lambda s, x: rotated(s, x, 3)), "ROPE"),
    ("fuse_batch_matmul", lambda s: s.x(2, LENGTH, 4) @ s.c(1, 4, 5), FC),
    ("fuse_batch_matmul", lambda s: s.x(3, 3) @ s.TRANSPOSE(s.x(3, 3), [1, 0]), "BATCH_MATMUL"),
    ("fuse_batch_matmul", lambda s: (s.x(3, 3) * 2) @ (s.x(3, 3) / 3), "MUL BATCH_MATMUL"),
    ("fuse_batch_matmul", flattened, "BATCH_MATMUL"),
    ("fuse_batch_matmul", lambda s: swapped(s, [2, 3, 5, 4]), "TRANSPOSE"),
    (
        "fuse_mask",
        lambda s: s.SELECT_V2(
            s.LOGICAL_NOT(s.x(20, dtype=DType.BOOL)), 0, s.x(20), dtype=DType.FLOAT32
        ),
        "SELECT_V2",
    ),
    (
        "fuse_batch_matmul",
        lambda s: s.RESHAPE(s.RESHAPE(s.x(2, 3, 4), [6, 4]) @ s.c(4, 5), [2, 3, 5]),
        FC,
    ),
    ("fuse_mask", lambda s: masked(s, np.ones((4, 1), bool)), "SELECT_V2 ADD"),
    (
        "fuse_mask",
        lambda s: s.NEG(s.SELECT_V2(np.ones(3, bool), s.x(3), 0, dtype=DType.FLOAT32)),
        "NEG",
    ),
    ("fuse_preactivation_batchnorm", lambda s: preactivated(s, [1, 0, 3]), "CONV_2D RELU CONV_2D"),
    (
        "fuse_preactivation_batchnorm",
        lambda s: preactivated(s, [1, 2, 3], residual=True),
        "CONV_2D ADD RELU CONV_2D SUB ADD",
    ),
    (
        "fuse_preactivation_batchnorm",
        lambda s: preactivated(s, [1, 2, 1e-10], residual=True),
        "CONV_2D ADD ADD CONV_2D ADD",
    ),
]

#: With a part of the reason, unless a later rule or order of operands has the last word.
DECLINED = [
    ("fuse_add_with_conv", lambda s: s.conv() + s.c(3, 1), "each channel"),
    ("fuse_add_with_conv", lambda s: s.conv() + s.c(2, 1, 1, 3), "enlarges"),
    ("fuse_add_with_conv", lambda s: s.conv(**RELU) + s.c(3), "activation"),
    ("fuse_add_with_conv", also(lambda s: s.conv(), lambda s, y: y + 1), "else needs"),
    ("fuse_mul_with_conv", lambda s: s.conv() * np.inf, "finite"),
    ("fuse_mul_with_conv", lambda s: s.conv() / 0, "divisor"),
    ("fuse_mul_with_conv", lambda s: 2 / s.conv(), "divisor"),
    ("fuse_mul_with_conv", lambda s: s.TRANSPOSE(s.conv(), [0, 3, 1, 2]) * s.c(3), "CONV_2D"),
    ("fuse_mul_with_fullyconnected", lambda s: hybrid(s) * 2, "float32"),
    ("fuse_mul_with_fullyconnected", shared_weights, "shared"),
    ("fuse_add_with_fully_connected", lambda s: s.dense(s.x(2, 2), 2) @ s.x(2, 2) + 1, FC),
    (
        "fuse_mul_to_fullyconnected_weights",
        lambda s: s.FULLY_CONNECTED(s.x(2, 2) * s.c(2), s.c(3, 4), None),
        "each column",
    ),
    (
        "fuse_mul_to_fullyconnected_weights",
        also(lambda s: s.x(2, 4) * 2, lambda s, y: s.dense(y, 3)),
        "an output",
    ),
    ("fuse_horizontal_fc_layers", lambda s: s.dense(s.x(4), 3) + s.dense(s.x(4), 3), "inputs"),
    ("fuse_horizontal_fc_layers", of([4], lambda s, x: s.dense(x, 3) + s.dense(x, 1)), "shapes"),
    ("fuse_add_with_add", lambda s: s.x(4) + 12582912 - 12582912, "cancel"),
    ("fuse_mul_with_div", lambda s: s.x(3, 3) * s.c(3) * s.c(3, 1), "larger"),
    ("fuse_mul_with_div", lambda s: s.x(3) * 1e-30 * 1e-30, "underflow"),
    ("fuse_activation_function", lambda s: s.RELU_N1_TO_1(s.conv(**RELU)), "bounds"),
    ("fuse_activation_function", lambda s: s.RELU(spreading(s)), "no activation"),
    ("fuse_activation_function", quantized_relu(rescales=True), "rescales"),
    ("transform_min_max_to_relu6", lambda s: s.MAXIMUM(s.MINIMUM(s.x(4), 5), 0), "bounds"),
    ("fuse_square", of([4], lambda s, x: x**3), "not a square"),
    ("fuse_gelu", of([9], lambda s, x: x * (1 + s.Erf(x * 0.7)) * 0.5), ""),
    ("fuse_gelu", of([9], lambda s, x: x * (2 + s.Erf(x / sqrt(2))) * 0.5), ""),
    ("fuse_gelu", of([9], lambda s, x: x * (1 + s.Erf(x / sqrt(2)))), "multiple"),
    ("fuse_gelu", of([9], lambda s, x: tanh_gelu(s, x, 0.05)), ""),
    ("replace_with_fc_gelu_fc", twin_layers(0.7), ""),
    ("fuse_hardswish", of([9], lambda s, x: x * s.RELU6(x + 2) / 6), ""),
    ("fuse_prelu", of([3], lambda s, x: s.RELU(s.x(3)) + (x - s.ABS(x)) * 0.1), ""),
    ("fuse_instnorm", of([2, 3, 3, 3], lambda s, x: standardized(s, x, 2, 3)), ""),
    ("fuse_layer_norm", of([2, 3, 3], lambda s, x: standardized(s, x, 1)), "last axis"),
    ("fuse_layer_norm", of([2, 3, 3], lambda s, x: standardized(s, x, 2, spread=[1])), "else"),
    ("fuse_rmsnorm", of([1, 3, 3], lambda s, x: rms(s, x, 1)), "last axis"),
    ("fuse_l2_normalization", of([3, 3], lambda s, x: unit(s, x, [0, 1])), "last axis"),
    ("fuse_l2_normalization", of([3, 3], lambda s, x: unit(s, x, [1], 1e-3)), "epsilon"),
    ("fuse_softmax", of([3, 3], lambda s, x: softmax(s, x, 0)), "last axis"),
    ("fuse_rope", of([1, 2, 3, 4], lambda s, x: rotated(s, x, 3, (0, 2))), ""),
    ("fuse_batch_matmul", lambda s: s.x(2, 3, 4) @ s.c(2, 4, 5), ""),
    ("fuse_batch_matmul", lambda s: s.BATCH_MATMUL(s.x(3, 3), s.c(3, 3), adjoint_lhs=True), ""),
    ("fuse_batch_matmul", lambda s: swapped(s, [2, 3, 4, 5]), ""),
    ("fuse_mask", lambda s: masked(s, np.eye(4, 1, dtype=bool)), ""),
    ("fuse_preactivation_batchnorm", lambda s: preactivated(s, [1, -2, 3]), "negative"),
]


@pytest.mark.parametrize(("name", "formula", "left"), FUSED, ids=[row[0] for row in FUSED])
def test_a_fusion_has_its_effect(name, formula, left):
    model, inputs = case_of(formula)
    assert operators(assert_same_results(model, inputs, [name])) == counted(left)
    assert_same_results(model, inputs)


@pytest.mark.parametrize(("name", "formula", "why"), DECLINED, ids=[row[0] for row in DECLINED])
def test_a_guard_declines(name, formula, why):
    model, inputs = case_of(formula)
    assert operators(assert_same_results(model, inputs, [name])) == operators(model)
    assert any(why in reason for reason in reasons(model, name))
    assert_same_results(model, inputs)


def test_a_column_added_to_a_product_is_not_its_bias():
    model, inputs = case_of(lambda s: s.x(2, 2) @ s.c(2, 1) + np.ones((2, 1), np.float32))
    dense, add = assert_same_results(model, inputs).main.nodes
    assert (dense.op, len(dense.operands), add.op) == (FC, 2, "ADD")


def _layer_norm_and_projections(s, x):
    y = standardized(s, x, -1) * s.c(4) + s.c(4)
    return tuple(y @ s.c(4, 5) + s.c(5) for _ in range(2))


@pytest.mark.parametrize(
    ("formula", "left"),
    [
        (of([1, LENGTH, 4], _layer_norm_and_projections), f"MEAN SUB RMS_NORM {FC} {FC}"),
        (of([2, 4], lambda s, x: s.dense(tanh_gelu(s, x), 3)), f"GELU {FC}"),
        (of([40], lambda s, x: x * (s.MINIMUM(s.MAXIMUM(x + 3, 0), 6) / 6)), "HARD_SWISH"),
        (of([4, 3], lambda s, x: s.RELU(x) + (x - s.ABS(x)) * s.c(3) * 0.5), "PRELU"),
        (of([1, 2, 1, 4], lambda s, x: rotated(s, x, 1)), "ROPE"),
        # The shift may be what takes away a large mean.
        (lambda s: s.dense(s.given(s.c(2, 4) + 1e5) - 1e5, 3), f"SUB {FC}"),
    ],
)
def test_the_default_rules_work_together(formula, left):
    assert operators(assert_same_results(*case_of(formula))) == counted(left)


def test_the_default_leaves_an_epsilon_outside_the_root():
    assert "INSTANCE_NORM" not in operators(
        assert_same_results(*case_of(of([2, 3, 3, 3], outer_epsilon)))
    )


def test_only_a_session_makes_a_rope_of_several_positions_unasked():
    model, inputs = case_of(of([1, 2, 3, 4], lambda s, x: rotated(s, x, 3)))
    assert "ROPE" not in operators(assert_same_results(model, inputs))
    assert [node.op for node in for_session(link(model)).nodes] == ["ROPE"]
