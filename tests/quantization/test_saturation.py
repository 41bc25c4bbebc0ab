"""Calibration spends no quantized values where a tensor's readers saturate."""

import numpy as np
import pytest

import roundel
from roundel.ir import DType
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import concatenate
from roundel.quantization.calibration.ranges import recorded_ranges
from tests.support.quantizing import normal

SAMPLES = [[normal(1, 20, 8, seed=n) * 10] for n in range(4)]


def input_range(function):
    b = GraphBuilder()
    x = b.value(b.input(DType.FLOAT32, [1, 20, 8], name="x"))
    model = roundel.Model(b.model(*(value.tensor for value in function(x))))
    ranges = recorded_ranges(roundel.calibrate(model, SAMPLES)._ir)
    return next(found for tensor, found in ranges.items() if tensor.name == "x")


def test_logits_are_followed_through_a_concatenation_and_a_split():
    def head(x, scored):
        halves = concatenate([x, x.coerce(normal(1, 20, 8))], 2).transpose([0, 2, 1]).split(2, 1)
        return [halves[scored].apply("LOGISTIC"), halves[1 - scored] * 2]

    assert input_range(lambda x: head(x, 0)) == pytest.approx((-6.2, 6.2), abs=0.1)
    assert input_range(lambda x: head(x, 1))[0] < -25


def test_scores_that_join_boxes_reach_below_a_thousandth():
    low, _ = input_range(lambda x: [concatenate([x.apply("LOGISTIC"), x.coerce(SAMPLES[0][0])], 2)])
    assert 0.0001 < np.exp(low) < 0.001


def test_silu_saturates_only_below_zero():
    low, high = input_range(lambda x: [x * x.apply("LOGISTIC")])
    assert low == pytest.approx(-6.2, abs=0.1)
    assert high > 25


def test_a_logarithm_undoes_the_saturation():
    assert input_range(lambda x: [x.apply("LOGISTIC").apply("LOG")])[0] < -25
