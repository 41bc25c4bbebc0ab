"""Equalization, GPTQ rounding and bias correction: each gains where it should."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.api.model import ir_of
from roundel.data import open_data
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.replay import GraphRunner
from roundel.evaluation.rewrite_record import RewriteRecord
from roundel.evaluation.shared_probe import SharedProbe
from roundel.quantization.calibration.im2col import Patches
from roundel.quantization.calibration.probe_view import ProbeView
from roundel.quantization.editing import input_named
from roundel.quantization.gptq import round_to_integers
from roundel.quantization.ptq.equalization import equalize
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.observed import float_activations
from tests.support.cases.common import seeds
from tests.support.engines import assert_agree, interpret
from tests.support.quantizing import (
    FULL,
    interpreted,
    normal,
    perceptron,
    random_layers,
    relative_error,
)
from tests.support.sketch import F32, Sketch

PLAIN = {"equalize": False, "compensate": False, "correct_bias": False}


def uneven(s, op, x, shape, **options):
    """A layer whose output channels differ widely in size."""
    axis = 3 if op == "DEPTHWISE_CONV_2D" else 0
    sizes = np.float32(2.0 ** -s.rng.uniform(0, 6, shape[axis]))
    weights = np.moveaxis(np.moveaxis(s.random(F32, shape), axis, -1) * sizes, -1, axis)
    return s.add(
        op, x, np.ascontiguousarray(weights), s.random(F32, sizes.shape) * sizes, **options
    )


def equalized(s, *outputs, granularity="channel"):
    """The names of the tensors that were rescaled, given that the results have not changed."""
    model, inputs = s.case(*outputs)
    data = open_data([inputs], roundel.Model(model).inputs)
    shared = SharedProbe(model, float_activations(model, data))
    result, factors = equalize(model, data, Scheme.of(granularity=granularity), shared)
    (sample,) = data
    (viewed,) = ProbeView(shared, list(factors), factors).runs([sample])
    assert_agree(viewed, ActivationProbe(result, list(factors)).run(sample))
    assert_agree(interpret(result, inputs), interpret(model, inputs))
    return set(RewriteRecord.of(result).steps)


@pytest.mark.parametrize("granularity", ["channel", "layer"])
def test_equalization_passes_through_all_that_is_linear_in_a_channel(granularity):
    s = Sketch(dtype=F32)
    x = s.operand([1, 6, 6, 3])
    a = uneven(s, "CONV_2D", x, [4, 3, 3, 3], name="a", fused_activation_function=3)
    b = uneven(s, "DEPTHWISE_CONV_2D", a, [1, 3, 3, 8], name="b", depth_multiplier=2)
    grouped = uneven(s, "CONV_2D", b, [8, 1, 1, 4], name="grouped")
    total = s.add("ADD", b, grouped, name="total")
    pooled = s.add("MAX_POOL_2D", total, filter_height=2, filter_width=2, name="pooled")
    flat = s.add("RESHAPE", pooled, np.int32([1, -1]), name="flat")
    y = uneven(s, "FULLY_CONNECTED", flat, [3, flat.shape[1]])
    found = equalized(s, y, granularity=granularity)
    assert found == {"a", "b", "grouped", "total", "pooled", "flat"}


def test_equalization_stops_at_anything_else():
    s = Sketch(dtype=F32)
    x = s.operand([4, 4])
    between = [
        lambda y: s.add("TANH", y),
        lambda y: s.add("ADD", y, s.random(F32, [4])),
        lambda y: s.add("MUL", y, y),
        lambda y: s.add("TRANSPOSE", y, np.int32([1, 0])),
        lambda y: s.add("SUM", y, np.int32([1])),
        lambda y: s.add("PAD", y, np.int32([[0, 0], [1, 3]])),
    ]
    middles = [step(uneven(s, "FULLY_CONNECTED", x, [4, 4])) for step in between]
    shown = uneven(s, "FULLY_CONNECTED", x, [4, 4])
    free = uneven(s, "FULLY_CONNECTED", x, [4, 4], name="free")
    ends = [uneven(s, "FULLY_CONNECTED", y, [2, y.shape[-1]]) for y in (*middles, shown, free)]
    assert equalized(s, shown, *ends) == {"free"}


@pytest.mark.parametrize("to", ["int8", "uint8"])
def test_equalization_saves_steadily_weak_channels_and_diff_allows_for_it(to):
    (first, bias), (second, last) = random_layers(16, 12, 4)
    sizes = np.geomspace(1, 1 / 20, 12)
    model = perceptron((first * sizes[:, None], (bias + 2) * sizes), (second / sizes, last))
    plain, even = (
        roundel.quantize(model, normal(128, 16), to, **PLAIN | {"equalize": on})
        for on in (False, True)
    )
    unseen = normal(40, 16, seed=2)
    assert relative_error(even, model, unseen) < 0.6 * relative_error(plain, model, unseen)
    if to == "int8":
        assert roundel.diff(model, even, unseen).first_divergence is None


def test_a_channel_that_hardly_fired_is_not_taken_for_weak():
    model = perceptron((np.eye(3), np.zeros(3)), *random_layers(3, 2))
    samples = np.float32([[10, 1, 0]] * 64)
    samples[0, 2] = 1
    factors = RewriteRecord.of(ir_of(roundel.quantize(model, samples))).factors["layer0"]
    assert factors[1] > 4
    assert factors[0] == factors[2] == 1


@given(seeds, st.sampled_from([1, 5, 64, 70]))
def test_compensated_rounding_is_the_nearest_plane_rule(seed, columns):
    """Each column in turn is rounded, and least squares then fits all those that remain."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, columns)) @ (np.eye(columns) + rng.normal(size=columns) / 2)
    hessian, weights = x.T @ x, np.float32(rng.normal(size=(3, columns)))
    steps = np.float32([[0.25], [0.5], [0.1]])
    got = round_to_integers(weights, hessian, steps, -7, 7)

    damped = hessian + 0.01 * hessian.diagonal().mean() * np.eye(columns)
    order = np.argsort(-hessian.diagonal())
    for count, column in enumerate(order):
        done, rest = order[:count], order[count:]
        lost = (weights - got * steps)[:, done]
        made_up = np.linalg.solve(damped[np.ix_(rest, rest)], damped[np.ix_(rest, done)] @ lost.T)
        wanted = np.clip((weights[:, column] + made_up[0]) / steps[:, 0], -7, 7)
        assert np.abs(got[:, column] - wanted).max() < 0.501


def test_inputs_that_are_always_zero_leave_plain_rounding():
    weights = normal(3, 5)
    got = round_to_integers(weights, np.zeros((5, 5)), np.float32([[0.1]]), -127, 127)
    np.testing.assert_array_equal(got, np.rint(weights / 0.1))


@pytest.mark.parametrize(
    ("op", "depth", "shape", "options"),
    [
        ("CONV_2D", 3, [4, 3, 2, 3], {"stride_h": 2, "dilation_w_factor": 2}),
        ("CONV_2D", 4, [6, 3, 3, 2], {"padding": 1}),
        ("CONV_2D", 65, [2, 3, 3, 65], {}),
        ("DEPTHWISE_CONV_2D", 3, [1, 3, 3, 6], {"depth_multiplier": 2, "stride_w": 2}),
        ("CONV_2D", 1, [2, 25, 25, 1], {}),
        ("FULLY_CONNECTED", 577, [3, 577], {}),
    ],
    ids=range(6),
)
def test_patches_times_weights_are_the_layers_outputs(rng, op, depth, shape, options):
    s = Sketch(dtype=F32)
    model, inputs = s.case(
        s.weighted(op, s.operand([2, 5, 6, depth]), shape, bias=False, **options)
    )
    (node,), (expected,) = model.main.nodes, interpret(model, inputs)
    patches, weights = Patches.of(node, depth), input_named(node, "weights").value
    matrices = patches.matrices(weights)
    np.testing.assert_array_equal(patches.weights(matrices), weights)
    products = (matrices @ patches.sampled(inputs[0], 1000, rng).swapaxes(2, 3)).sum(axis=1)
    by_channel = expected.reshape(-1, expected.shape[-1]).T
    assert_agree([np.sort(products.reshape(by_channel.shape))], [np.sort(by_channel)])


def test_compensation_gains_on_inputs_that_go_together():
    model = perceptron(*random_layers(48, 16))
    samples = normal(200, 4) @ normal(4, 48, seed=2) + normal(200, 48, seed=3) / 10
    plain, compensated = (
        roundel.quantize(model, samples[:160], "w4", **PLAIN | {"compensate": on})
        for on in (False, True)
    )
    unseen = samples[160:]
    assert relative_error(compensated, model, unseen) < 0.4 * relative_error(plain, model, unseen)


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"])
def test_bias_correction_takes_out_the_mean_error(op):
    """int8 weights with a float output, whose rounding would hide the effect."""
    s = Sketch(dtype=F32)
    x = s.input(F32, [1, 12, 12, 8])
    if op == "TRANSPOSE_CONV":
        spread = {"before": [np.int32([1, 24, 24, 6])], "stride_h": 2, "stride_w": 2}
        y = s.weighted(op, x, [6, 2, 2, 8], **spread)
    else:
        y = s.weighted(op, x, [1 if op == "DEPTHWISE_CONV_2D" else 6, 3, 3, 8])
    model, samples = roundel.Model(s.model(y)), 3 + normal(24, 12, 12, 8)
    wide = {"layers": [{"name": y.name, "dtype": "int16"}]}
    options = {"config": wide, "input_type": "int16", "output_type": "int16"}

    def mean_error(on):
        result = roundel.quantize(model, samples[:16], **options, **PLAIN | {"correct_bias": on})
        errors = interpreted(result, samples[16:]) - interpreted(model, samples[16:])
        return np.abs(errors.mean(axis=(0, 1, 2))).max()

    assert mean_error(True) < 0.1 * mean_error(False)


@pytest.mark.parametrize("to", [*FULL, "w8"])
def test_a_near_zero_filter_keeps_its_large_bias_through_every_refinement(to):
    (weights, bias), last = random_layers(16, 12, 4)
    weights[:3] *= [[1e-9], [0], [1e-30]]
    bias[:3] = 9, 7, 5
    model = perceptron((weights, bias), last)
    result = roundel.quantize(model, normal(64, 16), to)
    assert relative_error(result, model, normal(20, 16, seed=2)) < 0.02
    assert ir_of(result).main.nodes[0].operands[1].is_quantized


def test_quantizing_compiles_two_models_and_runs_each_sample_twice_in_float(monkeypatch):
    runs = Counter()
    run = GraphRunner.run

    def counting(self, inputs, reservoirs):
        runs[self] += 1
        return run(self, inputs, reservoirs)

    monkeypatch.setattr(GraphRunner, "run", counting)
    roundel.quantize(perceptron(*random_layers(16, 12, 4)), normal(20, 16), "int8")
    in_float, _ = runs.values()
    assert in_float <= 40
