"""Random networks of several layers, to try fusion, layouts and the sharing of memory."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Graph, Model, Node, Quantization, Record, Signature, Symbol, Tensor
from roundel.ir.dims import size_hint
from roundel.ops.core.shapes import Padding, WindowAxis
from tests.support.cases.common import activations, broadcast_from, seeds, window_options
from tests.support.sketch import F32, I8, Sketch

_BATCHES = 1, 2, Symbol("batch").dim
_CHANNELS = st.sampled_from([1, 3, 8, 16, 20, 64, 72])


def _convolution(draw, sketch, x, _):
    slides = [
        WindowAxis(*map(draw, map(st.sampled_from, ([1, 3, 3, 2], [1, 1, 2], [1, 1, 2]))))
        for _ in range(2)
    ]
    fits = all(slide.span <= length for slide, length in zip(slides, x.shape[1:3], strict=True))
    options = window_options(draw(st.sampled_from(Padding)) if fits else Padding.SAME, slides)
    options["fused_activation_function"] = draw(activations)
    taps = [slide.taps for slide in slides]
    if draw(st.booleans()):
        return sketch.weighted("DEPTHWISE_CONV_2D", x, [1, *taps, x.shape[3]], **options)
    channels = draw(st.just(x.shape[3]) | _CHANNELS)
    return sketch.weighted("CONV_2D", x, [channels, *taps, x.shape[3]], **options)


def _pad(draw, sketch, x, _):
    margins = sketch.rng.integers(0, 3, (4, 2), np.int32)
    margins[0], margins[3] = 0, margins[3] * draw(st.sampled_from([0, 0, 0, 1]))
    return sketch.add("PAD", x, margins)


def _binary(draw, sketch, x, earlier):
    twins = [tensor for tensor in earlier if tensor.shape == x.shape]
    if draw(st.booleans()):
        other = draw(st.sampled_from(twins))
    else:
        other = sketch.operand(
            draw(broadcast_from(list(x.shape[1:]))), constant=draw(st.booleans())
        )
    a, b = draw(st.permutations([x, other]))
    op = draw(st.sampled_from(["ADD", "SUB", "MUL"]))
    return sketch.binary(op, a, b, fused_activation_function=draw(activations))


def _rectifier(draw, sketch, x, _):
    rescaled = sketch.quantization(x.scale) if sketch.dtype is I8 and draw(st.booleans()) else None
    return sketch.add("RELU", x, quantization=rescaled)


def _pool(draw, sketch, x, _):
    op = draw(st.sampled_from(["AVERAGE_POOL_2D", "MAX_POOL_2D"]))
    return sketch.add(op, x, filter_height=2, filter_width=3, stride_h=draw(st.integers(1, 2)))


def _mean(draw, sketch, x, _):
    axes = draw(st.sampled_from([[1, 2], [1], [2], [3]]))
    return sketch.add("MEAN", x, np.array(axes, np.int32), keep_dims=True)


def _transpose(draw, sketch, x, _):
    return sketch.add("TRANSPOSE", x, np.array([0, *draw(st.permutations([1, 2, 3]))], np.int32))


def _reshape(draw, sketch, x, _):
    return sketch.add("RESHAPE", x, np.array([-1, *draw(st.permutations(x.shape[1:]))], np.int32))


def _dense(draw, sketch, x, _):
    return sketch.weighted("FULLY_CONNECTED", x, [draw(_CHANNELS), x.shape[3]], keep_num_dims=True)


def _round_trip(draw, sketch, x, _):
    if sketch.dtype is F32:
        return sketch.add("RELU6", x)
    real = sketch.add("DEQUANTIZE", x, dtype=F32)
    return sketch.add("QUANTIZE", real, dtype=I8, quantization=sketch.quantization(x.scale))


_LAYERS = [_convolution] * 5 + [_binary] * 4 + [_pad] * 2
_LAYERS += [_rectifier, _pool, _mean, _transpose, _reshape, _dense, _round_trip]


@st.composite
def networks(draw, dtype, batches=_BATCHES, convolutional=False):
    """The batch is dynamic in some, and is then given at another size than the file's example."""
    sketch = Sketch(draw(seeds), dtype, draw(st.sampled_from(["typical", "ties"])))
    batch = draw(st.sampled_from(batches))
    shape = [batch, draw(st.integers(1, 20)), draw(st.integers(1, 20)), draw(_CHANNELS)]
    given = [size_hint(batch) if isinstance(batch, int) else draw(st.integers(0, 3)), *shape[1:]]
    tensors = [sketch.given(sketch.random(dtype, given), sketch.quantization(), shape)]
    layers = [_convolution] * 6 + [_pad, _pool, _binary] if convolutional else _LAYERS
    for _ in range(draw(st.integers(2, 9))):
        x = tensors[-draw(st.sampled_from([1, 1, 1, 1, min(2, len(tensors))]))]
        tensors.append(draw(st.sampled_from(layers))(draw, sketch, x, tensors))
    return sketch.case(tensors[-1], *draw(st.lists(st.sampled_from(tensors), max_size=2)))


def small_classifier(dtype=I8, seed=0):
    """A fixed network with a border, a residual connection and a dynamic batch."""
    sketch = Sketch(seed, dtype)
    x = sketch.operand([Symbol("batch").dim, 9, 7, 3])
    first = sketch.weighted("CONV_2D", x, [16, 3, 3, 3], fused_activation_function=1)
    second = sketch.weighted("DEPTHWISE_CONV_2D", first, [1, 3, 3, 16])
    flat = sketch.add(
        "RESHAPE", sketch.binary("ADD", first, second), np.array([-1, 1008], np.int32)
    )
    return sketch.case(sketch.weighted("FULLY_CONNECTED", flat, [10, 1008], name="scores"))


def exotic_model():
    """Uses all that both dialects can hold, around operators that Roundel does not know."""
    blockwise = Record("BlockwiseQuantization", {"scales": 1, "zero_points": -1, "block_size": 32})
    ranged = Quantization(np.float32([]), np.int64([]), 0, np.float32([-1]), np.float32([2]))
    segments = Record("Uint8Vector", {"values": np.uint8([0, 1])})
    axis = {"format": 1, "array_segments_type": 3, "array_segments": segments}
    sparsity = {"traversal_order": (0,), "dim_metadata": (Record("DimensionMetadata", axis),)}
    x = Tensor("x é\n", F32, (2,), ranged, extras={"has_rank": True})
    nibbles = Tensor(
        "n", DType.UINT4, (3,), replace(Quantization.of(1), details=blockwise), np.uint8([1, 2])
    )
    sparse = Tensor(
        "s",
        F32,
        (9,),
        data=np.zeros(4, np.uint8),
        extras={"sparsity": Record("SparsityParameters", sparsity)},
    )
    state = Tensor("state", F32, (2,), is_variable=True)
    middle, y = Tensor("", DType.STRING, ()), Tensor("y", F32, (2,))
    extras = {"custom_options": np.uint8([1, 2, 3]), "debug_metadata_index": 0}
    nodes = (
        Node(
            "CUSTOM",
            (x, None, nibbles, sparse, state),
            (middle,),
            None,
            0,
            3,
            "Mine",
            extras=extras,
        ),
        Node(
            "REDUCE_WINDOW", (middle,), (y,), Record("ReduceWindowOptions", {"reduce_function": 5})
        ),
    )
    graph = Graph((x,), (y,), nodes, "main", (Tensor("unused", F32, ()),), debug_metadata_index=4)
    return Model(
        (graph, small_classifier()[0].main),
        "described",
        (Signature("serve", 0, (("in", x),), (("out", y),)),),
        (("note", b"\0\1"), (None, b"old")),
        (("labels.txt", b"cat\ndog\n"),),
    )
