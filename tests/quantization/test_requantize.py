"""Changes to a quantized model, and quantizing by the scales that a model was trained with."""

import numpy as np
import pytest

from roundel.api.model import Model, ir_of
from roundel.api.requantize import (
    copy_quantization,
    fake_quantize,
    force_quantization,
    requantize,
)
from roundel.errors import RoundelError
from roundel.ir import DType, Tensor
from roundel.quantization.one.onnx_pairs import quantize_onnx_fq_model
from roundel.quantization.ptq.qparams import QParams
from tests.support.engines import interpret
from tests.support.models.float_operators import image, lstm, vector
from tests.support.optimizing import operators
from tests.support.quantizing import (
    FULL,
    error_of,
    named,
    quantized,
    real_outputs,
    stored_inputs,
)
from tests.support.recipes import through_circle
from tests.support.sketch import F32, I8, Sketch

U8, I16 = DType.UINT8, DType.INT16


def network():
    s = Sketch(dtype=F32)
    x = s.weighted("CONV_2D", image(s), [8, 3, 3, 8], name="conv")
    x = s.weighted("DEPTHWISE_CONV_2D", s.add("PRELU", x, vector(s), name="bent"), [1, 3, 3, 8])
    x = s.add("RESHAPE", s.add("SIN", x), np.int32([4, 48]))
    return s.case(s.weighted("FULLY_CONNECTED", x, [5, 48], name="y"))


def results(model, inputs):
    model = through_circle(model)
    return real_outputs(model, interpret(model, stored_inputs(model, inputs)))


@pytest.fixture(scope="module")
def int8():
    model, inputs = network()
    return Model(quantized(model, [inputs]).model), inputs


def test_requantizing_changes_no_value(int8):
    model, inputs = int8
    unsigned = ir_of(requantize(model))
    assert I8 not in {tensor.dtype for tensor in unsigned.main.tensors}
    np.testing.assert_array_equal(results(unsigned, inputs), results(ir_of(model), inputs))


def test_requantizing_leaves_the_weights_of_int16_layers():
    model, inputs = network()
    mixed = quantized(
        model, [inputs], config={"layers": [{"name": "conv", "dtype": "int16"}]}
    ).model
    unsigned = ir_of(requantize(Model(mixed)))
    np.testing.assert_array_equal(results(unsigned, inputs), results(mixed, inputs))


@pytest.mark.parametrize("to", [*FULL, "w4"])
@pytest.mark.parametrize("ends", [None, "float32"])
def test_a_fake_quantized_model_rounds_as_the_real_one(to, ends):
    model, inputs = network()
    real = quantized(
        model, [inputs], to, granularity="channel", input_type=ends, output_type=ends
    ).model
    fake = ir_of(fake_quantize(Model(real)))
    assert all(t.dtype is F32 for n in fake.main.nodes if "QUANTIZE" not in n.op for t in n.outputs)
    expected = results(real, inputs)
    if to == "int16":
        assert error_of(results(fake, inputs), expected) < 1e-4
    else:
        assert (
            error_of(results(fake, inputs), expected)
            < error_of(results(model, inputs), expected) / 2
        )


def test_an_lstm_can_be_fake_quantized_but_has_no_uint8_form():
    s = Sketch(dtype=F32)
    model, inputs = s.case(lstm(s, image(s, shape=(1, 5, 4))))
    real = quantized(model, [inputs]).model
    assert (
        error_of(results(ir_of(fake_quantize(Model(real))), inputs), results(real, inputs)) < 0.01
    )
    with pytest.raises(RoundelError, match=r"LSTM.*no uint8 form"):
        requantize(Model(real))


def test_forcing_and_copying_change_only_the_parameters(int8):
    forced = force_quantization(int8[0], {"conv": (0.5, -3)})
    before = named(ir_of(int8[0]))
    after = named(ir_of(copy_quantization(forced, [("conv", "bent"), ("bent", "y")])))
    for name, tensor in after.items():
        if name in ("conv", "bent", "y"):
            assert (tensor.scale, tensor.zero_point) == (0.5, -3)
        else:
            assert tensor is before[name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: force_quantization(m, {"cnv": (1, 0)}), "no tensor 'cnv'; did you mean 'conv'"),
        (lambda m: force_quantization(m, {"conv": (0, 0)}), "not a positive number"),
        (lambda m: force_quantization(m, {"conv": (np.nan, 0)}), "not a positive number"),
        (lambda m: force_quantization(m, {"conv": (1, 128)}), "from -128 to 127"),
        (lambda m: force_quantization(m, {"conv": (1, 0.5)}), "not a whole number"),
        (lambda m: force_quantization(m, {"conv": 1}), "expected a mapping"),
        (lambda m: copy_quantization(m, "ab"), "expected pairs"),
        (lambda m: copy_quantization(m, {"sin3": "y"}), "no quantization parameters"),
        (lambda m: requantize(m, "int16"), "none of uint8"),
        (lambda m: requantize(requantize(m)), "no int8 activations"),
        (lambda _: fake_quantize(Model(network().model)), "not quantized"),
        (lambda _: quantize_onnx_fq_model(network().model), "no ONNXQuantizeLinear"),
    ],
)
def test_a_wrong_request_is_named(int8, change, message):
    with pytest.raises(RoundelError, match=message):
        change(int8[0])


@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_onnx_pairs_give_tensors_their_parameters(dtype):
    s = Sketch(dtype=F32)

    def custom(code, x, qparams, made):
        zero_points = qparams.zero_points.astype(qparams.dtype.numpy)
        output = Tensor(f"{x.name}/{code}", made, x.shape)
        return s.add_all(code, [x, qparams.scales, zero_points], [output], axis=0)[0]

    def pair(x, qparams):
        stored = custom("ONNXQuantizeLinear", x, qparams, dtype)
        return custom("ONNXDequantizeLinear", stored, qparams, F32)

    first, last = (
        QParams.of(dtype, scale / (200 if dtype is I16 else 1), {U8: 120, I8: -8, I16: 0}[dtype])
        for scale in (0.03, 0.11)
    )
    by_row = QParams.of(
        I8 if dtype is I8 else U8, [0.01, 0.02, 0.015], 0 if dtype is I8 else [128, 120, 99]
    )
    values, bias = by_row.round(s.random(F32, [3, 8])), s.random(F32, [3])
    weights = custom("ONNXDequantizeLinear", Tensor.constant("w", values), by_row, F32)
    x = image(s, shape=(2, 1, 8))
    flat = s.add_all("RESHAPE", [pair(x, first), np.int32([2, 8])], [Tensor("flat", F32, (2, 8))])
    y = s.add_all("FULLY_CONNECTED", [*flat, weights, bias], [Tensor("y", F32, (2, 3))])[0]
    result = quantize_onnx_fq_model(s.model(pair(y, last)))
    assert operators(result) == {"RESHAPE": 1, "FULLY_CONNECTED": 1}
    tensors = named(result)
    for name, qparams in ((x.name, first), ("flat", first), ("y", last)):
        assert QParams.of(dtype, tensors[name].scale, tensors[name].zero_point).key == qparams.key
    np.testing.assert_array_equal(tensors["w"].scales, by_row.scales)
    expected = first.real(first.round(s.values[0]))[:, 0] @ by_row.real(values).T + bias
    np.testing.assert_allclose(results(result, s.values)[0], expected, 0, last.scales[0])
