"""From a float model and its ranges to a quantized one: scales, types, and what stays float."""

from dataclasses import replace

import numpy as np
import pytest

from roundel.errors import OptionError, UnsupportedError
from roundel.ir import DType, Model, Quantization, Signature, Symbol, Tensor
from roundel.ops.core.linking import link
from roundel.quantization.calibration.ranges import with_recorded_ranges
from roundel.quantization.floats import to_float
from roundel.quantization.one.fake_quant import fake_quantize
from roundel.quantization.ptq.convert import apply
from roundel.quantization.ptq.weights import Adjustment, quantize_dequantize_weights
from roundel.quantization.scheme import LayerOverride, Scheme
from roundel.runtime.session import Session
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.models.control_flow import accumulator, counted
from tests.support.models.float_operators import image, lstm, vector
from tests.support.optimizing import operators
from tests.support.quantizing import (
    FULL,
    error_of,
    named,
    quantized,
    ranges_of,
    real_outputs,
    stored_inputs,
)
from tests.support.recipes import through_circle
from tests.support.sketch import F32, I8, Sketch

U8, I16, I32 = DType.UINT8, DType.INT16, DType.INT32
LEAST = np.finfo(np.float32).min


@pytest.fixture
def s():
    return Sketch(dtype=F32)


def error(result, model, inputs):
    """Of the result as a file holds it."""
    saved = through_circle(result.model)
    outputs = interpret(saved, stored_inputs(saved, inputs))
    return error_of(real_outputs(saved, outputs), interpret(model, inputs))


def assert_micro_agrees(model, inputs):
    stored = stored_inputs(model, inputs)
    assert_agree(tflite_micro(model)(stored), interpret(model, stored))


def parameters(tensor):
    return tensor.scale, tensor.zero_point


def reasons(result):
    return {node.op: reason for node, reason in result.left_float.items()}


def dense(s, x, units=6, **options):
    return s.weighted("FULLY_CONNECTED", x, [units, x.shape[-1]], **options)


@pytest.mark.parametrize("granularity", ["layer", "channel"])
@pytest.mark.parametrize("to", FULL)
@pytest.mark.parametrize("three_steps", [False, True])
def test_a_near_zero_filter_keeps_its_large_bias(s, to, granularity, three_steps):
    granularity = "channel" if to == "int16" else granularity
    weights = s.random(F32, [3, 8]) * np.float32([[1e-9], [0], [1e-7]])
    x = image(s, -1e-3, 1e-3, (4, 8))
    model, inputs = s.case(s.add("FULLY_CONNECTED", x, weights, np.float32([900, -700, 5])))
    scheme = Scheme.of(to, granularity=granularity)
    source = quantize_dequantize_weights(model, scheme) if three_steps else model
    result = apply(source, ranges_of(source, [inputs]), scheme)
    assert not result.left_float
    assert error(result, model, inputs) < (1e-4 if to == "int16" else 0.003)


@pytest.mark.parametrize("to", ["int8", "uint8"])
def test_sums_of_very_many_terms_do_not_overflow(s, to):
    x = s.given(np.ones((1, 80_000), np.float32))
    model, inputs = s.case(s.add("FULLY_CONNECTED", x, np.ones((2, 80_000), np.float32), None))
    assert error(quantized(model, [inputs], to), model, inputs) < 0.02


def test_an_int16_mean_that_could_overflow_stays_float(s):
    model, inputs = s.case(s.add("MEAN", image(s, 2, 3, (1, 90_000)), np.int32([1])))
    result = quantized(model, [inputs], "int16")
    assert "32 bits" in reasons(result)["MEAN"]
    assert error(result, model, inputs) < 1e-4


def test_a_layer_that_only_gives_zeros_suits_litert(s):
    x = image(s, shape=(2, 8))
    weights, bias = s.random(F32, [8, 8]), np.full(8, -99, np.float32)
    dead = s.add("FULLY_CONNECTED", x, weights, bias, fused_activation_function=1)
    model, inputs = s.case(dense(s, s.add("ADD", dead, x)))
    result = quantized(model, [inputs])
    assert not result.left_float
    stored = stored_inputs(result.model, inputs)
    assert_agree(
        litert_reference(result.model, stored, "AUTO"), interpret(result.model, stored), steps=1
    )
    assert_micro_agrees(result.model, inputs)


def test_scales_that_would_stop_tflite_micro_leave_the_node_float(s):
    a, b = image(s, -900, 900), image(s, -900, 900)
    model, inputs = s.case(s.add("LESS", a, b, dtype=DType.BOOL))
    result = quantized(model, [inputs])
    assert "beyond what TFLite" in reasons(result)["LESS"]
    assert_micro_agrees(result.model, inputs)


@pytest.mark.parametrize("to", FULL)
def test_shared_weights_get_a_bias_for_each_use(s, to):
    weights, bias = (Tensor.constant(n, s.random(F32, d)) for n, d in (("w", [8, 8]), ("b", [8])))
    first = s.add("FULLY_CONNECTED", image(s, shape=(8, 8)), weights, bias)
    second = s.add("FULLY_CONNECTED", first, weights, bias)
    model, inputs = s.case(s.add("ADD", second, weights))
    result = quantized(model, [inputs], to)
    one, two, _ = result.model.main.nodes
    assert one.inputs[1] is two.inputs[1]
    assert one.inputs[2].scale != two.inputs[2].scale
    assert len(named(result.model)) == len(result.model.main.tensors)
    assert error(result, model, inputs) < 0.01


@pytest.mark.parametrize("to", [*FULL, "w8"])
def test_weights_that_come_at_run_time_stay_float(s, to):
    model, inputs = s.case(dense(s, dense(s, image(s, shape=(3, 8)), constant=False)))
    result = quantized(model, [inputs], to)
    assert list(result.left_float.values()) == ["it is given its weights at run time"]
    assert error(result, model, inputs) < 0.01


def test_int8_joins_share_one_scale_and_convert_what_cannot_take_it(s):
    x = image(s)
    private, shared = s.add("MUL", x, np.float32(8)), s.add("MUL", x, x)
    parts = s.add("RESHAPE", private, np.int32([1, 4, 6, 8])), shared, s.add("LOGISTIC", x)
    joined = s.add("CONCATENATION", *parts, axis=3)
    model, inputs = s.case(joined, s.add("ABS", shared))
    result = quantized(model, [inputs])
    (join,) = (node for node in result.model.main.nodes if node.op == "CONCATENATION")
    ends = *join.operands, *join.outputs, result.tensors[private]
    assert len(set(map(parameters, ends))) == 1
    assert operators(result.model)["QUANTIZE"] == 2
    assert parameters(result.tensors[parts[2]]) == (1 / 256, -128)
    assert error(result, model, inputs) < 0.01
    assert_micro_agrees(result.model, inputs)


@pytest.mark.parametrize("tf_style", [False, True])
def test_ones_propagation(s, tf_style):
    x = image(s)
    private, shared = s.add("MUL", x, np.float32(8)), s.add("MUL", x, x)
    joined = s.add("CONCATENATION", private, shared, s.random(F32, x.shape), axis=3)
    pooled = s.add("MAX_POOL_2D", joined, filter_height=2, filter_width=2)
    soft, floor = s.add("SOFTMAX", shared, beta=1.0), s.add("FLOOR", x)
    flat = s.add("RESHAPE", soft, np.int32([-1]))
    model, inputs = s.case(pooled, flat, floor)
    result = quantized(model, [inputs], "uint8", tf_style_maxpool=tf_style)
    of = {old: parameters(new) for old, new in result.tensors.items()}
    constant = result.model.main.nodes[2].inputs[2]
    assert of[private] == of[joined] == parameters(constant) != of[shared]
    assert (of[pooled] == of[joined]) == tf_style
    assert of[soft] == of[flat] == (np.float32(1 / 255), 0)
    assert of[floor][0] == 1
    assert "QUANTIZE" not in operators(result.model)


@pytest.mark.parametrize("to", FULL)
@pytest.mark.parametrize("least", [LEAST, np.float32(-np.inf)])
def test_padding_with_the_least_float_takes_the_inputs_scale(s, to, least):
    x = image(s, -3, -1)
    padded = s.add("PADV2", x, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]), np.array(least))
    model, inputs = s.case(s.add("MAX_POOL_2D", padded, filter_height=3, filter_width=3, padding=1))
    result = quantized(model, [inputs], to)
    assert not result.left_float
    assert parameters(result.tensors[padded]) == parameters(result.tensors[x])
    assert error(result, model, inputs) < 0.01


@pytest.mark.parametrize("to", FULL)
@pytest.mark.parametrize("size", [-1e4, LEAST, -np.inf])
def test_a_masked_softmax_stays_float(s, to, size):
    scores = dense(s, image(s, shape=(6, 8)))
    if np.isfinite(size):
        hidden = s.given(np.triu(np.ones((6, 6), np.float32), 1))
        mask = s.add("MUL", hidden, np.array(size, np.float32))
    else:
        mask = np.triu(np.full((6, 6), size, np.float32), 1)
    model, inputs = s.case(dense(s, s.add("SOFTMAX", s.add("ADD", scores, mask), beta=1.0)))
    unmasked = [inputs[0], *map(np.zeros_like, inputs[1:])]
    result = quantized(model, [unmasked, inputs] if size == LEAST else [unmasked], to)
    assert "mask" in reasons(result)["SOFTMAX"]
    assert len(result.layers) == 2
    assert error(result, model, inputs) < 0.01


def test_what_has_no_int8_form_stays_float_with_what_moves_its_values(s):
    turned = s.add("TRANSPOSE", s.add("SIN", dense(s, image(s, shape=(3, 8)))), np.int32([1, 0]))
    model, inputs = s.case(dense(s, s.add("COS", turned)))
    result = quantized(model, [inputs])
    between = [node.op for node in result.model.main.nodes[1:-1]]
    assert between == ["DEQUANTIZE", "SIN", "TRANSPOSE", "COS", "QUANTIZE"]
    assert reasons(result)["SIN"] == "TFLite has no int8 form of it"
    assert error(result, model, inputs) < 0.02


def test_a_custom_operator_stays_float_and_keeps_its_options(s):
    x = image(s, shape=(3, 8))
    (made,) = s.add_all("Mine", [x], [Tensor("made", F32, (3, 8))], gain=2)
    model = s.model(dense(s, made))
    result = apply(model, dict.fromkeys(model.main.tensors, (-4, 4)), Scheme())
    mine = result.model.main.nodes[1]
    assert (mine.custom_code, mine.extras) == ("Mine", model.main.nodes[0].extras)
    assert operators(result.model)["FULLY_CONNECTED"] == len(result.layers) == 1


@pytest.mark.parametrize("to", FULL)
def test_a_fused_tanh_becomes_a_node(s, to):
    model, inputs = s.case(dense(s, image(s, -9, 9, (9, 8)), fused_activation_function=4))
    result = quantized(model, [inputs], to)
    assert result.model.main.outputs[0].scale == (1 / 32768 if to == "int16" else 1 / 128)
    assert error(result, model, inputs) < (0.001 if to == "int16" else 0.02)


def test_shapes_that_are_worked_out_in_floats_stay_exact(s):
    x = s.given(s.random(F32, [301, 2]), shape=[Symbol("rows").dim, 2])
    lengths = s.add("CAST", s.add("SHAPE", x, dtype=I32, out_type=2), dtype=F32)
    halved = s.add("CAST", s.add("MUL", lengths, np.float32([2, 0.5])), dtype=I32)
    model, inputs = s.case(s.add("RESHAPE", s.add("RELU", x), halved))
    result = quantized(model, [inputs])
    assert "shape" in reasons(result)["MUL"]
    assert error(result, model, [inputs[0][:77]]) < 0.01


def test_an_integer_lstm_keeps_its_state_as_tflite_micro_does(s):
    model, inputs = s.case(lstm(s, image(s, shape=(1, 5, 4))))
    result = quantized(model, [inputs])
    assert not result.left_float
    stored = stored_inputs(result.model, inputs)
    ours, theirs = Session(result.model, engine="reference"), tflite_micro(result.model)
    first, second = ours.run(*stored), ours.run(*stored)
    assert not np.array_equal(first, second)
    assert_agree([*theirs(stored), *theirs(stored)], first + second)


@pytest.mark.parametrize("to", FULL)
def test_other_recurrent_layers_stay_float(s, to):
    x = dense(s, image(s, shape=(2, 8)))
    state = Tensor("state", F32, (2, 4), is_variable=True)
    weights = [s.random(F32, shape) for shape in ([4, 6], [4, 4], [4])]
    y = s.add("RNN", x, *weights, state, fused_activation_function=4)
    model, inputs = s.case(
        dense(s, lstm(s, s.add("RESHAPE", y, np.int32([1, 2, 4])), fused_activation_function=1))
    )
    result = quantized(model, [inputs], to)
    assert {"RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM"} <= reasons(result).keys()
    assert error(result, model, inputs) < 0.03


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_loop_variable_that_lacks_a_range_stays_float(calibrated):
    inputs = [np.array(0, np.int32), np.float32([[1, -2, 3, 0.5]])]
    model = counted(3, inputs[1:], lambda s, x: [s.add("TANH", dense(s, x, 4))])
    ranges = ranges_of(model, [inputs])
    body = [*model.graphs[2].inputs, *(t for n in model.graphs[2].nodes for t in n.outputs)]
    ranges |= dict.fromkeys(body if calibrated else (), (-4, 4))
    result = apply(model, ranges, Scheme())
    assert [t.dtype for t in result.model.graphs[2].inputs] == [I32, F32]
    assert len(result.layers) == calibrated
    assert error(result, model, inputs) < 0.04


def test_variables_signatures_and_metadata_carry_over():
    notes = ("mine", b"kept"), ("OfflineMemoryAllocation", b"stale")
    notes += (("model_control_dependencies", b"stale"),)
    model = replace(accumulator(), metadata=notes)
    x = np.float32([1, 2])
    result = through_circle(apply(model, ranges_of(model, [[x]]), Scheme()).model)
    assert result.metadata == notes[:1]
    assert [signature.key for signature in result.signatures] == ["add", "peek"]
    session = Session(result, engine="reference", float_io=True)
    session.run(x)
    # The named type's output saturates at 20, the most that its one sample reached.
    np.testing.assert_allclose(session.run(x)[0], [11, 20], atol=0.1)
    assert dict(result.signatures[0].outputs)["new"] is result.main.outputs[1]


def test_input_and_output_types(s):
    x, index = image(s, shape=(3, 8)), s.given(np.int32([1]))
    y = dense(s, x, name="y")
    constant = Tensor.constant("constant", np.float32([1, 2]))
    graph = s.graph(y, s.add("GATHER", y, index), x, constant)
    model = Model((graph,), signatures=(Signature("run", 0, (("in", x),), (("out", y),)),))
    types = {"input_type": "UInt8, int32", "output_type": ["float32", "int16", "int8", "int8"]}
    result = quantized(model, [s.values], **types)
    main, (signature,) = result.model.main, result.model.signatures
    assert [t.dtype for t in (*main.inputs, *main.outputs)] == [U8, I32, F32, I16, I8, I8]
    assert (main.inputs[0].name, main.outputs[0].name) == (x.name, "y")
    assert signature.outputs == (("out", main.outputs[0]),)
    assert error(result, model, s.values) < 0.01
    with pytest.raises(OptionError, match="2 output types, but the model has 4"):
        quantized(model, [s.values], output_type="int8,int8")
    with pytest.raises(OptionError, match="cannot become int32"):
        quantized(model, [s.values], input_type="int32")


def test_int16_layers_in_an_int8_model_run_on_tflite_micro(s):
    first = s.weighted("CONV_2D", image(s), [4, 3, 3, 8])
    second = dense(s, s.add("RESHAPE", first, np.int32([4, 24])), bias=False)
    model, inputs = s.case(s.add("TANH", second))
    scheme = Scheme(layers=(LayerOverride((first.name, second.name), I16),))
    result = apply(model, ranges_of(model, [inputs]), scheme)
    assert operators(result.model)["QUANTIZE"] == 2
    assert [t.dtype for t in result.model.main.nodes[3].inputs] == [I16, I8, DType.INT64]
    assert_micro_agrees(result.model, inputs)


def test_recorded_ranges_are_used_and_then_erased(s):
    model, inputs = s.case(s.add("SIN", dense(s, image(s, shape=(3, 8)))))
    with pytest.raises(OptionError, match="calibrate the model first"):
        apply(model, None, Scheme())
    measured = with_recorded_ranges(model, ranges_of(model, [inputs]))
    for keeps in (False, True):
        tensors = apply(measured, None, Scheme(save_min_max=keeps)).tensors.values()
        assert {bool(t.quantization) and t.quantization.minimum is not None for t in tensors} == {
            keeps
        }


@pytest.mark.parametrize("to", ["int8", "uint8", "w4"])
def test_adjustments_take_the_place_of_weights_and_bias(s, to):
    y = dense(s, image(s, shape=(3, 8)), bias=False)
    model, inputs = s.case(y)
    ranges, scheme = ranges_of(model, [inputs]), Scheme.of(to)
    layer = apply(model, ranges, scheme).layers[y]
    adjustment = Adjustment(layer.qparams.round(layer.weights * 0), np.full(6, 0.5, np.float32))
    result = apply(model, ranges, scheme, lambda layer: (layer, adjustment)).model
    outputs = real_outputs(result, interpret(result, stored_inputs(result, inputs)))
    np.testing.assert_allclose(outputs[0], 0.5, atol=0.02)
    with pytest.raises(OptionError, match="another shape"):
        apply(model, ranges, scheme, lambda layer: (layer, Adjustment(bias=np.zeros(5))))


@pytest.mark.parametrize(
    ("to", "dtype", "most"), [("w4", "int4", 0.1), ("w8", I8, 0.01), ("w16", I16, 1e-4)]
)
def test_weights_only_and_back_to_float(s, to, dtype, most):
    x = s.weighted("CONV_2D", image(s, shape=(1, 5, 5, 3)), [3, 3, 3, 3])
    x = s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 3])
    model, inputs = s.case(dense(s, x))
    result = apply(model, {}, Scheme.of(to))
    layers = result.model.main.nodes
    assert all([t.dtype for t in node.inputs] == [F32, dtype, F32] for node in layers)
    assert [node.inputs[1].scales.size for node in layers] == [3, 3, 6]
    assert error(result, model, inputs) < most
    for layer, node in zip(result.layers.values(), to_float(result.model).main.nodes, strict=True):
        expected = layer.qparams.real(layer.qparams.round(layer.weights))
        np.testing.assert_allclose(node.inputs[1].value, expected, rtol=1e-6, strict=True)


def test_packed_constants_of_every_kind_become_float(s):
    def packed(shape, scales=0.01, zero_point=0, axis=0):
        stored = s.random(I8, shape)
        return Tensor.constant("packed", stored, Quantization.of(scales, zero_point, axis))

    index = s.given(np.int32([2, 0]))
    rows = s.add("DEQUANTIZE", s.add("GATHER", packed([4, 6], zero_point=9), index), dtype=F32)
    more = s.add("EMBEDDING_LOOKUP", index, packed([4, 6], [0.01, 0.02, 0.03, 0.04]), dtype=F32)
    x = s.add(
        "MUL",
        s.add("ADD", rows, more),
        s.add("DEQUANTIZE", s.random(DType.FLOAT16, [6]), dtype=F32),
    )
    x = s.add("BATCH_MATMUL", x, packed([3, 6], [0.01, 0.02, 0.04]), adjoint_rhs=True)
    state = Tensor("state", F32, (2, 4), is_variable=True)
    x = s.add("RNN", x, packed([4, 3]), packed([4, 4]), s.random(F32, [4]), state)
    model, inputs = s.case(x)
    plain = to_float(model)
    assert {tensor.dtype for tensor in link(plain).tensors} == {F32, I32}
    assert to_float(plain) is plain
    assert error_of(interpret(plain, inputs), interpret(model, inputs)) < 0.01


@pytest.mark.parametrize("to", ["uint8", "int16"])
def test_values_that_become_scales_may_all_be_zero(s, to):
    zeros = np.zeros(8, np.float32)
    x = s.add("INSTANCE_NORM", image(s), vector(s), zeros, epsilon=1e-3)
    model, inputs = s.case(s.add("PRELU", x, zeros))
    result = quantized(model, [inputs], to, granularity="channel")
    gamma, beta = result.model.main.nodes[0].inputs[1:]
    np.testing.assert_array_equal(gamma.scales, np.abs(model.main.nodes[0].inputs[1].value))
    assert not beta.scales.any()
    assert error(result, model, inputs) < 0.01
    assert_native_agrees(result.model, stored_inputs(result.model, inputs), ["host"])
    assert error_of(interpret(fake_quantize(result.model), inputs), interpret(model, inputs)) < 0.01


def test_a_float_model_may_take_bytes(s):
    x = s.add("DEQUANTIZE", s.operand([3, 8], U8), dtype=F32)
    model, inputs = s.case(dense(s, x))
    result = quantized(model, [inputs]).model
    assert result.main.inputs == model.main.inputs
    assert (
        error_of(real_outputs(result, interpret(result, inputs)), interpret(model, inputs)) < 0.01
    )


def test_a_quantized_model_is_refused(s):
    model, inputs = s.case(dense(s, image(s, shape=(3, 8))))
    with pytest.raises(UnsupportedError, match="quantized already"):
        to_float(quantized(model, [inputs], input_type="float32", output_type="float32").model)
