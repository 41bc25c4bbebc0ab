"""Tests convolutions and matmuls beyond float32 and int8, and the encodings of their weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import roundel
from roundel.ir import DType, Model, Quantization, Record, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding
from tests.support.cases import linear
from tests.support.cases.linear import LAYERS, with_a_bias
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.sketch import F32, I8, Sketch

HYBRID_TOLERANCE = 1e-2
many = settings(max_examples=2 * settings().max_examples)


def _parts(model):
    (node,) = model.main.nodes
    return node, node.inputs[2 if node.op == "TRANSPOSE_CONV" else 0], node.inputs[1]


def _is_grouped(model):
    node, x, weights = _parts(model)
    return node.op == "CONV_2D" and x.shape[3] != weights.shape[3]


@pytest.mark.parametrize(
    ("layer", "bias_type"),
    # tflite-micro has the other two only with a 64-bit bias.
    [*((layer, DType.INT64) for layer in LAYERS), *((layer, DType.INT32) for layer in LAYERS[::2])],
)
@many
@given(data=st.data())
def test_int16_equals_tflite_micro(layer, bias_type, data):
    model, inputs = data.draw(layer(DType.INT16, bias_type=bias_type, bias=True))
    node, x, weights = _parts(model)
    # It aborts on a large factor.
    assume(x.scale * weights.scales.max() < 127 * node.outputs[0].scale)
    assert_agree(interpret(model, inputs), tflite_micro(model)(inputs))


def test_int16_transpose_conv_with_a_32_bit_bias_equals_litert():
    sketch = Sketch(dtype=DType.INT16)
    x, shape = sketch.operand([1, 6, 6, 8]), np.int32([1, 12, 12, 16])
    options = {"stride_h": 2, "stride_w": 2, "bias_type": DType.INT32}
    y = sketch.weighted("TRANSPOSE_CONV", x, [16, 2, 2, 8], before=[shape], **options)
    model, inputs = sketch.case(y)
    assert_agree(interpret(model, inputs), litert_reference(model, inputs))
    assert_native_agrees(model, inputs)


@pytest.mark.parametrize("layer", LAYERS)
@many
@given(data=st.data())
def test_uint8_equals_litert(layer, data):
    model, inputs = data.draw(layer(DType.UINT8, per_channel=False, bias=True))
    assume(not _is_grouped(model))
    (ours,), (theirs,) = interpret(model, inputs), litert_reference(model, inputs)
    # LiteRT's FULLY_CONNECTED rounds once.
    assert np.abs(ours.astype(int) - theirs).max() <= (layer is linear.dense_layers)


@pytest.mark.parametrize("layer", [*LAYERS[:3], linear.matrix_products])
@many
@given(data=st.data())
def test_hybrid_layers_are_near_litert(layer, data):
    options = {"constant": True, "fused_activation_function": 0} if layer in LAYERS else {}
    model, inputs = data.draw(layer(F32, weights_type=I8, **options))
    node, _, weights = _parts(model)
    assume(not _is_grouped(model))
    # With several batch axes LiteRT can be far from the float product; the next test has those.
    assume(node.op != "BATCH_MATMUL" or node.outputs[0].rank <= 3)
    assume(node.op != "DEPTHWISE_CONV_2D" or weights.scales.size == weights.shape[3])
    # TFLite's weights stop at -127, and LiteRT's kernels rely on that.
    assume(weights.value is not None)
    narrow = Tensor.constant("w", weights.value.clip(-127), weights.quantization)
    model = Model((model.main.rewired({weights: narrow}),))
    (ours,), (theirs,) = interpret(model, inputs), litert_reference(with_a_bias(model), inputs)
    assert np.abs(ours - theirs).max() <= HYBRID_TOLERANCE * np.abs(theirs).max()


@many
@given(linear.matrix_products(F32, weights_type=I8))
def test_a_hybrid_matrix_product_is_the_float_one_up_to_its_inputs_rounding(case):
    model, inputs = case
    _, x, weights = _parts(model)
    real_weights = weights.value * np.float32(weights.scale)
    in_floats = Model((model.main.rewired({weights: Tensor.constant("w", real_weights)}),))
    (ours,), (exact,) = interpret(model, inputs), interpret(in_floats, inputs)
    depth = x.shape[-2 if model.main.nodes[0].options.fields["adjoint_lhs"] else -1]
    half_step = np.abs(inputs[0]).max() / 127 / 2
    assert np.abs(ours - exact).max() <= 1.001 * half_step * depth * np.abs(real_weights).max()


def test_int8_transpose_conv_applies_its_fused_activation():
    def result(activation):
        sketch = Sketch(dtype=I8)
        x = sketch.given(np.int8([-4, 5]).reshape(1, 1, 2, 1), Quantization.of(1))
        weights = Tensor.constant("w", np.int8([1, 2]).reshape(1, 1, 2, 1), Quantization.of(1))
        options = {"stride_w": 2, "fused_activation_function": activation, "dtype": I8}
        output = sketch.add(
            "TRANSPOSE_CONV",
            np.int32([1, 1, 4, 1]),
            weights,
            x,
            quantization=x.quantization,
            **options,
        )
        return assert_native_agrees(*sketch.case(output))[0].ravel().tolist()

    assert result(Activation.NONE) == [-4, -8, 5, 10]
    assert result(Activation.RELU6) == [0, 0, 5, 6]


def test_uint8_weights_with_a_zero_point_for_each_channel():
    sketch = Sketch()
    x = sketch.given(np.uint8([[13, 8]]), Quantization.of(1, 10))
    weights = Tensor.constant(
        "w", np.uint8([[1, 255], [255, 0]]), Quantization.of([1, 0.25], [0, 255])
    )
    output = sketch.add("FULLY_CONNECTED", x, weights, quantization=Quantization.of(4, 128))
    # (3 * 1 - 2 * 255) / 4 and (3 * 0 + 2 * 255) / 16.
    assert assert_native_agrees(*sketch.case(output))[0].tolist() == [[128 - 127, 128 + 32]]


def test_int16_sums_pass_32_bits():
    sketch = Sketch()
    x = sketch.given(np.full((1, 2000), 32767, np.int16), Quantization.of(1))
    weights = Tensor.constant("w", np.full((3, 2000), -127, np.int8), Quantization.of(1))
    output = sketch.add(
        "FULLY_CONNECTED", x, weights, np.zeros(3, np.int64), quantization=Quantization.of(2**20)
    )
    expected = round(-2000 * 127 * 32767 / 2**20)
    assert assert_native_agrees(*sketch.case(output))[0].tolist() == [[expected] * 3]


def _stored(dtype, shape, data, **fields):
    return Tensor("w", dtype, shape, data=np.frombuffer(bytes(data), np.uint8), **fields)


def _as_multiplied(weights, **options):
    """The weights as both engines see them, by way of a product with the identity."""
    sketch = Sketch(dtype=F32)
    x = sketch.given(np.eye(weights.shape[1], dtype=np.float32))
    return assert_native_agrees(*sketch.case(sketch.add("FULLY_CONNECTED", x, weights, **options)))[
        0
    ].T


def test_four_bit_weights_come_low_nibble_first():
    signed = _stored(DType.INT4, (1, 3), [0xF7, 0x08], quantization=Quantization.of(0.5))
    np.testing.assert_allclose(_as_multiplied(signed), [[3.5, -0.5, -4]], rtol=1e-6)
    unsigned = replace(signed, dtype=DType.UINT4, quantization=Quantization.of(0.5, 8))
    assert _as_multiplied(unsigned).tolist() == [[-0.5, 3.5, 0]]


def test_ggml_blocks():
    half, steps = np.float16(0.5).tobytes(), np.arange(-16, 16, dtype=np.int8)
    assert (
        _as_multiplied(_stored(DType.GGML_Q8_0, (1, 32), half + steps.tobytes())) == steps / 2
    ).all()
    nibbles = bytes(low | 9 << 4 for low in range(16))
    expected = [[(low - 8) / 2 for low in range(16)] + [0.5] * 16]
    assert _as_multiplied(_stored(DType.GGML_Q4_0, (1, 32), half + nibbles)).tolist() == expected


def test_shuffled_weights(rng):
    plain = rng.normal(size=(32, 3)).astype(np.float32)
    stored = Tensor.constant("w", plain.reshape(2, 16, 3).transpose(0, 2, 1).reshape(32, 3))
    np.testing.assert_array_equal(_as_multiplied(stored, weights_format=127), plain)


def _sparsity(segments, indices):
    def level(size=0, segments=None, indices=None):
        vectors = [
            v and Record("Int32Vector", {"values": np.int32(v)}) for v in (segments, indices)
        ]
        fields = {"format": int(bool(segments)), "dense_size": size}
        fields |= {"array_segments": vectors[0], "array_indices": vectors[1]}
        return Record("DimensionMetadata", fields)

    levels = (level(2), level(0, segments, indices), level(2))
    fields = {"traversal_order": [0, 1, 2], "block_map": [1], "dim_metadata": levels}
    return {"sparsity": Record("SparsityParameters", fields)}


def test_sparse_weights_in_blocks():
    values = np.float32([1, 2, 3, 4, 5, 6])
    weights = _stored(F32, (2, 6), values, extras=_sparsity([0, 2, 3], [0, 2, 1]))
    assert _as_multiplied(weights).tolist() == [[1, 2, 0, 0, 3, 4], [0, 0, 5, 6, 0, 0]]
    for damaged in (
        ([0, 2, 3], [0, 3, 1]),
        ([0, 2], [0, 2]),
        ([0, 3, 2], [0, 1]),
        ([0, 2, 4], [0, 1] * 2),
    ):
        with pytest.raises(roundel.ModelError, match="tensor 'w'"):
            _as_multiplied(replace(weights, extras=_sparsity(*damaged)))


def test_binary_codes_by_hand():
    """One row in two planes, then one in one. The first column is the lowest bit."""
    sketch = Sketch(dtype=F32)
    scales, binary = sketch.given(np.float32([4, 1, 7])), np.int32([[0b011], [0b101], [0b100]])
    rows = sketch.add(
        "BCQ_GATHER",
        scales,
        binary,
        np.int32([0, 1]),
        np.int32([[2, 1], [1, 1]]),
        input_hidden_size=3,
    )
    assert assert_native_agrees(*sketch.case(rows))[0].tolist() == [[5, 3, -3], [-7, -7, 7]]


def test_tensorflows_matrix_products():
    sketch = Sketch(dtype=F32)
    a, b = sketch.operand([3, 2]), sketch.operand([3, 5])
    products = (
        sketch.add("MatMul", a, b, transpose_a=True),
        sketch.add("BatchMatMulV2", a, a, adj_y=True),
    )
    model, (x, y) = sketch.case(*products)
    assert_agree(assert_native_agrees(model, [x, y]), [x.T @ y, x @ x.T])


@pytest.mark.parametrize(
    ("padding", "code", "size"), [(Padding.SAME, 1, 10), (Padding.VALID, 2, 12)]
)
def test_mediapipes_transposed_convolution_equals_the_builtin(padding, code, size):
    sketch = Sketch(dtype=F32)
    x, shape = sketch.operand([1, 5, 5, 3]), np.int32([1, size, size, 2])
    options = {"padding": padding, "stride_h": 2, "stride_w": 2, "before": [shape]}
    model, inputs = sketch.case(sketch.weighted("TRANSPOSE_CONV", x, [2, 4, 4, 3], **options))
    (node,) = model.main.nodes
    custom = replace(
        node,
        op="CUSTOM",
        custom_code="Convolution2DTransposeBias",
        inputs=(x, node.inputs[1], node.inputs[3]),
        options=None,
        extras={"custom_options": np.int32([code, 2, 2]).view(np.uint8)},
    )
    (ours,) = assert_native_agrees(Model((replace(model.main, nodes=(custom,)),)), inputs)
    # With an odd input its SAME drops three rows, where the builtin is asked to drop two.
    assert_agree([ours], [interpret(model, inputs)[0][:, : len(ours[0]), : len(ours[0])]])
    assert len(ours[0]) == (9 if padding is Padding.SAME else 12)
