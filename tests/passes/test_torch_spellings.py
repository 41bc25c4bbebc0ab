"""Norms and attention, as litert-torch decomposes them, reach the fused operators."""

import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.optimizing import assert_same_results, operators
from tests.support.sketch import F32, Sketch


def layer_norm(shape, axes, kept):
    s = Sketch(dtype=F32)
    x = s.value(s.operand(shape))
    mean = x.mean(axes)
    factor = (x.apply("SQUARED_DIFFERENCE", mean.reshape(kept)).mean(axes) + 1e-5).apply("RSQRT")
    return s.case((x * factor.reshape(kept) + (0.0 - factor * mean).reshape(kept)).tensor)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_layer_norm_with_flat_statistics_is_fused(rows):
    found = operators(assert_same_results(*layer_norm([1, rows, 6], [0, 2], [1, rows, 1])))
    assert found == {"MEAN": 1, "SUB": 1, "RMS_NORM": 1}


@pytest.mark.parametrize(("axes", "kept"), [([0, 1], [1, 1, 4]), ([0, 2], [1, 1, 4])])
def test_statistics_along_or_for_other_axes_are_not(axes, kept):
    assert "RMS_NORM" not in operators(assert_same_results(*layer_norm([1, 4, 4], axes, kept)))


def test_an_rms_norm_that_restores_the_axis_of_its_mean_is_fused():
    s = Sketch(dtype=F32)
    x = s.value(s.operand([2, 3, 8]))
    y = x * ((x * x).mean(2) + 1e-6).reshape([2, 3, 1]).apply("RSQRT")
    assert operators(assert_same_results(*s.case(y.tensor))) == {"RMS_NORM": 1}


def test_a_group_norm_with_gamma_in_its_factor_is_fused():
    s = Sketch(dtype=F32)
    image = s.value(s.operand([2, 6, 3, 4]))
    gamma, beta = (s.random(F32, [1, 2, 3, 1]) for _ in range(2))
    x = image.reshape([2, 2, 3, 12])
    mean = x.mean([2, 3], keepdims=True)
    deviations = x - mean
    variance = ((deviations * deviations).mean([2, 3]) + 1e-5).reshape([2, 2, 1, 1])
    factor = variance.apply("RSQRT") * gamma
    shift = mean * -1.0 * factor + beta
    y = image * factor.reshape([2, 6, 1, 1]) + shift.reshape([2, 6, 1, 1])
    found = operators(assert_same_results(*s.case(y.tensor)))
    assert (found["RMS_NORM"], found["MEAN"]) == (1, 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_attention_with_its_heads_merged_into_the_batch_is_fused(batch):
    s = Sketch(dtype=F32)
    q, k, v = (s.value(s.operand([batch * 2, *matrix])) for matrix in ([5, 8], [8, 7], [7, 8]))
    scores = q.matmul(k) if batch == 1 else q.matmul(k).reshape([batch, 2, 5, 7])
    masked = scores + s.value(s.operand([batch, 1, 5, 7]))
    y = masked.apply("SOFTMAX", beta=1.0).reshape([batch * 2, 5, 7]).matmul(v)
    case = s.case(y.tensor)
    assert_same_results(*case)
    steps = compile_declared(link(case.model), TARGETS["avx2"]).manifest.steps
    assert [name for step in steps for name in step.operators] == ["FUSED_ATTENTION"]
