"""Adds layers: convolutions, matrix products, pools, reductions and norms."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.generator import F32, GraphGenerator, require
from fuzz.differential.steps.registry import StepKind, step
from fuzz.differential.values import quantize
from roundel.ir import Array, DType, Quantization, Tensor

#: Channel counts on and around the widths of vectors and tiles.
CHANNELS = 1, 2, 3, 4, 4, 5, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 32, 33, 48, 65
_MAX_MACS = 40_000_000


def ints(*numbers: Any) -> Array:
    return np.array(numbers, np.int32)


def is_real(x: Tensor) -> bool:
    return x.dtype is F32 or x.is_quantized


def static_dim(x: Tensor, axis: int) -> int:
    """Returns a dimension, and rejects the step unless it is static and nonzero."""
    require(-x.rank <= axis < x.rank and isinstance(x.shape[axis], int) and x.shape[axis])
    return x.static_shape[axis]


def activation(g: GraphGenerator) -> dict[str, Any]:
    return {"fused_activation_function": g.pick(0, 0, 0, 0, 1, 1, 2, 3)}


def some_axes(g: GraphGenerator, x: Tensor) -> list[int]:
    require(x.rank)
    return sorted({g.between(0, x.rank - 1) for _ in range(g.between(1, 3))})


def _filters(g: GraphGenerator, shape: list[int], axis: int, density: float) -> Array:
    """Draws weights, some with all-zero input or output channels, as weight decay leaves them."""
    numbers = g.rng.normal(size=shape) / np.sqrt(prod(shape) / shape[axis] * density)
    numbers *= g.rng.random(shape) < density
    if g.chance(0.4):
        numbers *= g.rng.random(shape[-1]) < g.pick(0.2, 0.6)
    if g.chance(0.1):
        numbers[g.rng.random(shape[0]) < 0.3] = 0
    return np.asarray(np.abs(numbers) if g.chance(0.05) else numbers)


def parameters(
    g: GraphGenerator,
    x: Tensor,
    shape: list[int],
    axis: int = 0,
    density: float = 1,
    plain: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns weights and a bias whose types suit x. With `plain`, a float layer's are floats."""
    require(is_real(x) and prod(shape) * prod(x.static_shape[:-1]) < _MAX_MACS)
    numbers = _filters(g, shape, axis, density) * 3 / g.magnitude(x)
    dtype = {
        F32: F32 if plain else g.pick(*[F32] * 10, DType.INT8, DType.INT8, DType.FLOAT16),
        DType.INT16: g.pick(DType.INT8, DType.INT8, DType.INT8, DType.INT16),
    }.get(x.dtype, x.dtype)
    quantization = bias_quantization = None
    if dtype.numpy.kind != "f":
        others = tuple(other for other in range(len(shape)) if other != axis)
        per_channel = dtype is not DType.UINT8 and g.chance(0.7)
        reach = np.maximum(np.abs(numbers).max(others if per_channel else None), 1e-5)
        zero_point = g.pick(128, 128, 120, 140) if dtype is DType.UINT8 else 0
        quantization = Quantization.of(
            reach / (2 ** (8 * dtype.numpy.itemsize - 1) - 1), zero_point, axis
        )
        bias_quantization = (
            None if x.dtype is F32 else Quantization.of(quantization.scales * x.scale)
        )
    weights = Tensor.constant(g.name(), quantize(numbers, dtype, quantization), quantization)
    if not g.depth and g.chance(0.05):
        weights = g.add_input(weights, BoundedValue.exactly(g.value(weights)))
        g.pinned.add(weights)
    wide = g.pick(DType.INT64, DType.INT64, DType.INT32) if x.dtype is DType.INT16 else DType.INT32
    offsets = g.rng.normal(size=shape[axis]) / 2
    values = quantize(offsets, F32 if x.dtype is F32 else wide, bias_quantization)
    return weights, Tensor.constant(g.name(), values, bias_quantization) if g.chance(0.9) else None


def _window(g: GraphGenerator) -> tuple[list[int], dict[str, Any]]:
    sizes, stride_choices = (1, 1, 2, 3, 3, 3, 4, 5), (1, 1, 1, 1, 2, 2, 3)
    taps, strides = [g.pick(*sizes)] * 2, [g.pick(*stride_choices)] * 2
    if g.chance(0.3):
        taps[1], strides[1] = g.pick(*sizes), g.pick(*stride_choices)
    return taps, {"padding": g.pick(0, 0, 1), "stride_h": strides[0], "stride_w": strides[1]}


def _image(g: GraphGenerator, x: Tensor) -> Tensor:
    """Returns x, at times behind a PAD that the layer may absorb."""
    require(x.rank == 4 and is_real(x))
    if g.chance(0.25):
        return g.add("PAD", x, ints([0, 0], *g.rng.integers(0, 3, (2, 2)), [0, 0]))
    return x


def _dilations(g: GraphGenerator) -> dict[str, Any]:
    return {f"dilation_{side}_factor": g.pick(*[1] * 9, 2, 3) for side in "hw"}


@step(StepKind.LAYER, 4)
def convolution(g: GraphGenerator, x: Tensor) -> Tensor:
    x, (taps, options), depth = _image(g, x), _window(g), static_dim(x, 3)
    groups = g.pick(*(n for n in (*[1] * 12, 2, 3, 4) if depth % n == 0))
    channels = g.pick(depth, groups * g.pick(*CHANNELS), groups * g.pick(*CHANNELS))
    operands = parameters(g, x, [channels, *taps, depth // groups])
    return g.add("CONV_2D", x, *operands, **options, **_dilations(g), **activation(g))


@step(StepKind.LAYER, 3)
def depthwise(g: GraphGenerator, x: Tensor) -> Tensor:
    x, (taps, options), copies = _image(g, x), _window(g), g.pick(1, 1, 1, 1, 1, 2, 3)
    operands = parameters(g, x, [1, *taps, static_dim(x, 3) * copies], axis=3)
    options |= _dilations(g) | activation(g)
    return g.add("DEPTHWISE_CONV_2D", x, *operands, depth_multiplier=copies, **options)


@step(StepKind.LAYER, 2)
def wide_block(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a block wide enough for Winograd, sparse kernels, pruning and line buffers to apply."""
    require(x.rank == 4)
    depth, wide = static_dim(x, 3), g.pick(24, 32, 33, 48, 64)
    y = g.add("CONV_2D", x, *parameters(g, x, [wide, 1, 1, depth], plain=True), **activation(g))
    if g.chance(0.6 if y.dtype is F32 else 0.2) and static_dim(y, 1) <= 24:
        y = _image(g, y)
        operands = parameters(g, y, [wide, 3, 3, wide], plain=True)
        y = g.add("CONV_2D", y, *operands, padding=g.pick(0, 0, 1), **activation(g))
    elif g.chance(0.8):
        y = g.pick(depthwise, depthwise, pool)(g, y)
    shape = [g.pick(depth, wide), 1, 1, static_dim(y, 3)]
    operands = parameters(g, y, shape, density=g.pick(1, 0.1, 0.2), plain=True)
    y = g.add("CONV_2D", y, *operands, **activation(g))
    return g.add("ADD", x, y) if x.shape == y.shape else y


@step(StepKind.LAYER, 0.05)
def large_layer(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a layer with sums long enough for K blocking and Winograd's inner product to apply."""
    channels, depth = g.between(48, 300), static_dim(x, -1)
    if x.rank == 4:
        x, (taps, options) = _image(g, x), _window(g)
        operands = parameters(g, x, [channels, *taps, depth], plain=True)
        return g.add("CONV_2D", x, *operands, **options, **_dilations(g), **activation(g))
    operands = parameters(g, x, [channels, depth], plain=True)
    return g.add("FULLY_CONNECTED", x, *operands, keep_num_dims=True, **activation(g))


@step(StepKind.LAYER, 0.6)
def transposed_convolution(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank == 4)
    (taps, options), channels = _window(g), g.pick(*CHANNELS[:12])
    strides = options["stride_h"], options["stride_w"]
    size = (
        (static_dim(x, axis) - 1) * stride + g.between(1, stride) + (span - 1) * options["padding"]
        for axis, span, stride in zip((1, 2), taps, strides, strict=True)
    )
    weights, bias = parameters(g, x, [channels, *taps, static_dim(x, 3)])
    shape = ints(static_dim(x, 0), *size, channels)
    options |= activation(g) | {"dtype": x.dtype}
    return g.add("TRANSPOSE_CONV", shape, weights, x, bias, **options)


@step(StepKind.LAYER, 2)
def pool(g: GraphGenerator, x: Tensor) -> Tensor:
    x, ((height, width), options) = _image(g, x), _window(g)
    op = g.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
    return g.add(op, x, filter_height=height, filter_width=width, **options, **activation(g))


@step(StepKind.LAYER, 0.5)
def resize(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank == 4)
    size = ints(*(g.pick(2 * n, g.between(1, 12)) for n in x.static_shape[1:3]))
    options: dict[str, Any] = g.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return g.add(g.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), x, size, **options)


@step(StepKind.LAYER, 2)
def dense(g: GraphGenerator, x: Tensor) -> Tensor:
    depth, keeps = static_dim(x, -1), g.chance(0.6)
    if not keeps and g.chance(0.5):
        depth *= static_dim(x, -2)
    operands = parameters(
        g, x, [g.pick(static_dim(x, -1), *CHANNELS[::4], g.pick(*CHANNELS)), depth]
    )
    options: dict[str, Any] = {"keep_num_dims": keeps, "asymmetric_quantize_inputs": g.chance(0.5)}
    return g.add("FULLY_CONNECTED", x, *operands, **options, **activation(g))


@step(StepKind.LAYER)
def matrix_product(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank >= 2 and is_real(x))
    left, right = g.chance(0.25), g.chance(0.5)
    if g.chance(0.5):
        require(prod(x.static_shape) * max(x.static_shape[-2:]) < _MAX_MACS)
        other, right = g.twin(x), not left
    else:
        shape = [static_dim(x, -2 if left else -1), g.pick(*CHANNELS)][:: -1 if right else 1]
        other = g.constant(g.rng.normal(size=shape) / g.magnitude(x), x)
    return g.add("BATCH_MATMUL", x, other, adjoint_lhs=left, adjoint_rhs=right)


@step(StepKind.LAYER, 1.5)
def reduction(g: GraphGenerator, x: Tensor) -> Tensor:
    axes = ints(*g.pick(some_axes(g, x), [-1], [1, 2]))
    if x.dtype is DType.BOOL:
        return g.add(g.pick("REDUCE_ANY", "REDUCE_ALL"), x, axes, keep_dims=g.chance(0.5))
    op, keeps = g.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), g.chance(0.7)
    y = g.add(op, x, axes, keep_dims=keeps)
    return g.add(g.pick("SUB", "MUL", "ADD"), x, y) if keeps and g.chance(0.7) else y


@step(StepKind.LAYER, 0.5)
def ranking(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = np.array(g.between(0, x.rank - 1), np.int32)
    if g.chance(0.3):
        return g.add("CUMSUM", x, axis, exclusive=g.chance(0.5), reverse=g.chance(0.5))
    places = g.add(g.pick("ARG_MAX", "ARG_MIN"), x, axis, dtype=DType.INT32, output_type=2)
    return g.add("GATHER", x, places, axis=int(axis)) if g.chance(0.5) else places


@step(StepKind.LAYER, 1.2)
def normalization(g: GraphGenerator, x: Tensor) -> Tensor:
    require(is_real(x) and x.rank)
    op = g.pick(
        "SOFTMAX", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "RMS_NORM", "INSTANCE_NORM"
    )
    if op.endswith("NORM"):
        channels = static_dim(x, 1 if op == "INSTANCE_NORM" and x.rank == 3 else -1)
        terms = [
            g.constant(g.rng.normal(size=channels), x) for _ in range(1 if op == "RMS_NORM" else 2)
        ]
        return g.add(op, x, *terms, epsilon=g.pick(1e-5, 0.125))
    return g.add(op, x, quantization=fixed_quantization(g, op, x))


def fixed_quantization(g: GraphGenerator, op: str, x: Tensor) -> Quantization | None:
    """Usually returns the output quantization that TFLite fixes for the operator, if any."""
    in_int8 = {
        "SOFTMAX": (1 / 256, -128),
        "LOGISTIC": (1 / 256, -128),
        "TANH": (1 / 128, 0),
        "L2_NORMALIZATION": (1 / 128, 0),
        "LOG_SOFTMAX": (1 / 16, 127),
    }
    if op not in in_int8 or not x.is_quantized or g.chance(0.1):
        return None
    if x.dtype is DType.INT16:
        return None if op == "LOG_SOFTMAX" else Quantization.of(2.0**-15)
    scale, zero_point = in_int8[op]
    return Quantization.of(scale, zero_point + 128 if x.dtype is DType.UINT8 else zero_point)


@step(StepKind.LAYER, 1.5)
def repetition(g: GraphGenerator, x: Tensor) -> Tensor:
    """Repeats an earlier node with the same constants, on the same tensor or a similar one."""
    plain = [n for n in g.nodes if len(n.outputs) == 1 and n.operands and n.operands[0] in g.known]
    node = g.pick(*(n for n in plain if not n.touches_state))
    first, (old,) = node.operands[0], node.outputs
    require(first.dtype not in (DType.INT32, DType.INT64) and node.op != "IF")
    inputs = g.pick(first, g.twin(first), g.twin(first)), *node.inputs[1:]
    again = replace(node, inputs=inputs, outputs=(replace(old, name=g.name()),))
    (new,) = g.append(again)
    return g.add(g.pick("ADD", "MAXIMUM"), old, new) if g.chance(0.6) else new
