"""Convolutions and matrix products."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Model, Quantization, Tensor
from roundel.ops.core.shapes import Padding
from tests.support.cases.common import (
    activations,
    broadcast_from,
    channel_counts,
    family,
    layer_options,
    paddings,
    sketches,
    window_options,
    windows,
)
from tests.support.sketch import F32, I8


@family(F32, I8)
def convolutions(draw, dtype, **types):
    sketch = draw(sketches(dtype))
    padding, slides, size = draw(windows())
    groups, depth = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(channel_counts)
    x = sketch.operand([draw(st.integers(1, 3)), *size, groups * depth])
    filters = [groups * draw(channel_counts), slides[0].taps, slides[1].taps, depth]
    options = window_options(padding, slides) | draw(layer_options()) | types
    return sketch.case(sketch.weighted("CONV_2D", x, filters, **options))


@family(F32, I8)
def depthwise_convolutions(draw, dtype, **types):
    sketch = draw(sketches(dtype))
    padding, slides, size = draw(windows(most_taps=13))
    copies, depth = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(channel_counts)
    x = sketch.operand([draw(st.integers(1, 3)), *size, depth])
    filters = [1, slides[0].taps, slides[1].taps, depth * copies]
    options = (
        window_options(padding, slides)
        | draw(layer_options())
        | types
        | {"depth_multiplier": copies}
    )
    return sketch.case(sketch.weighted("DEPTHWISE_CONV_2D", x, filters, **options))


@family(F32, I8)
def dense_layers(draw, dtype, **types):
    sketch = draw(sketches(dtype))
    depth = draw(channel_counts)
    x = sketch.operand([*draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)), depth])
    options = draw(layer_options()) | types | {"keep_num_dims": draw(st.booleans())}
    units = draw(channel_counts) * draw(st.sampled_from([1, 3]))
    return sketch.case(sketch.weighted("FULLY_CONNECTED", x, [units, depth], **options))


@family(F32, I8)
def matrix_products(draw, dtype, weights_type=None):
    sketch = draw(sketches(dtype))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    rows, depth, columns = (draw(channel_counts) for _ in range(3))
    flips = draw(st.booleans()), draw(st.booleans())
    lhs = sketch.operand(draw(broadcast_from(batch)) + [rows, depth][:: -1 if flips[0] else 1])
    rhs = sketch.operand(
        draw(broadcast_from(batch)) + [depth, columns][:: -1 if flips[1] else 1],
        constant=bool(weights_type) or draw(st.booleans()),
    )
    if weights_type:
        rhs = Tensor.constant(
            "weights", sketch.random(weights_type, rhs.shape), Quantization.of(0.01)
        )
    output = sketch.output_quantization(0.05**2, 9000 * np.sqrt(depth))
    if dtype is DType.INT16:
        output = sketch.output_quantization(lhs.scale * rhs.scale, 2**29 * np.sqrt(depth))
    options = {"adjoint_lhs": flips[0], "adjoint_rhs": flips[1], "quantization": output}
    return sketch.case(sketch.add("BATCH_MATMUL", lhs, rhs, **options))


@family(F32, I8)
def transposed_convolutions(draw, dtype, **types):
    sketch = draw(sketches(dtype))
    padding, depth, channels = draw(paddings), draw(channel_counts), draw(channel_counts)
    taps, strides, size = ([draw(st.integers(1, most)) for _ in "hw"] for most in (5, 3, 6))
    lengths = [
        (n - 1) * stride + draw(st.integers(1, stride)) + (k - 1) * (padding is Padding.VALID)
        for n, k, stride in zip(size, taps, strides, strict=True)
    ]
    x = sketch.operand([draw(st.integers(1, 2)), *size, depth])
    options = draw(layer_options()) | types
    options |= {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    shape = np.int32([x.shape[0], *lengths, channels])
    filters = [channels, *taps, depth]
    return sketch.case(sketch.weighted("TRANSPOSE_CONV", x, filters, before=[shape], **options))


LAYERS = [convolutions, depthwise_convolutions, dense_layers, transposed_convolutions]


@family(DType.UINT8, DType.INT16)
def other_integer_layers(draw, dtype):
    if not draw(st.integers(0, 4)):
        return draw(matrix_products(dtype))
    types = {}
    if dtype is DType.INT16:
        types["weights_type"] = draw(st.sampled_from([I8, I8, dtype]))
        types["bias_type"] = draw(st.sampled_from([DType.INT64, DType.INT32]))
    return draw(draw(st.sampled_from(LAYERS))(dtype, **types))


@family(I8, I8, I8, DType.UINT8, DType.INT16, DType.FLOAT16, mixed=True)
def float_layers_with_narrow_weights(draw, weights_type):
    layer, options = draw(st.sampled_from(LAYERS)), {"weights_type": weights_type}
    if layer is dense_layers:
        options["asymmetric_quantize_inputs"] = draw(st.booleans())
    if weights_type is DType.FLOAT16:
        options["bias_type"] = weights_type
    elif weights_type is I8 and not draw(st.integers(0, 4)):
        layer = matrix_products
    return draw(layer(F32, **options) if layer in LAYERS else layer(F32, I8))


@family(F32)
def binary_coded_matrices(draw, dtype):
    sketch = draw(sketches(dtype))
    cluster = st.tuples(st.integers(1, 4), st.integers(1, 9))
    clusters = np.int32(draw(st.lists(cluster, min_size=1, max_size=3)))
    planes, rows, columns = (
        int(clusters.prod(axis=1).sum()),
        clusters[:, 1].sum().item(),
        draw(channel_counts),
    )
    constant = draw(st.booleans())
    scales = sketch.operand([planes], constant=constant)
    binary = sketch.operand([planes, -(-columns // 32)], DType.INT32, constant=constant)
    if draw(st.booleans()):
        x, bias = sketch.operand([columns, draw(st.integers(1, 5))]), sketch.operand([rows])
        options = {"weights_hidden_size": columns, "fused_activation_function": draw(activations)}
        output = sketch.add("BCQ_FULLY_CONNECTED", x, scales, binary, bias, clusters, **options)
    else:
        axis = draw(st.integers(0, 1))
        indices = sketch.given(sketch.rng.integers(0, (rows, columns)[axis], (2, 3), np.int32))
        options = {"input_hidden_size": columns, "axis": axis}
        output = sketch.add("BCQ_GATHER", scales, binary, indices, clusters, **options)
    return sketch.case(output)


def with_a_bias(model):
    """Roundel takes a convolution without a bias, which the peers refuse or crash on."""
    (node,) = model.main.nodes
    if "CONV" not in node.op or node.inputs[-1] is not None:
        return model
    x, weights = node.inputs[2 if node.op == "TRANSPOSE_CONV" else 0], node.inputs[1]
    wide = x.dtype is DType.INT16 and node.op == "TRANSPOSE_CONV"
    kind = np.float32 if x.dtype is F32 else np.int64 if wide else np.int32
    scales = None if x.dtype is F32 else Quantization.of(weights.scales * x.scale)
    bias = Tensor.constant("bias", np.zeros(node.outputs[0].shape[3], kind), scales)
    return Model((replace(model.main, nodes=(replace(node, inputs=(*node.inputs[:-1], bias)),)),))
