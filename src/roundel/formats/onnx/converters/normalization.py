"""Converts normalizations to the same formulas as `Operator.decompose`, which the optimizer fuses.

ONNX's norms take any axes and put the channels first, so Circle's own operators do not fit them.
"""

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import align_to_axis, reduce_axes
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.ir import DType
from roundel.ir.dims import product
from roundel.ops.composite.windows import Window, reduce_window
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import WindowAxis
from roundel.ops.core.value import Value, where
from roundel.ops.nn.norm_formulas import (
    center,
    inverse_std,
    mean_square,
    rms_normalize,
    standardize,
)


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    return (
        x * align_to_axis(scale, 1, x.rank) + align_to_axis(bias, 1, x.rank)
        if x.rank > 1
        else x * scale + bias
    )


@converts("BatchNormalization")
def batch_norm(
    node: OnnxNode, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> list[Value]:
    running = []
    if node.get("training_mode"):
        axes = [0, *range(2, x.rank)]
        batch_mean, centered = center(x, axes)
        batch = [moment.reshape(mean.shape) for moment in (batch_mean, mean_square(centered, axes))]
        momentum = float(node["momentum"])
        pairs = zip((mean, variance), batch, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = batch
    elif node.output_count > 1:
        raise UnsupportedError("with the outputs of training")
    factor = scale / (variance + float(node["epsilon"])).apply("SQRT")
    return [_by_channel(x, factor, bias - mean * factor), *running]


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    return _by_channel(standardize(x, range(2, x.rank), node["epsilon"]), scale, bias)


@converts("GroupNormalization")
def group_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    groups, channels = node["num_groups"], static_dim(x.shape[1])
    expect(groups > 0 and not channels % groups, f"{channels} channels are not {groups} groups")
    grouped = x.reshape([x.shape[0], groups, product(x.shape[2:]) * (channels // groups)])
    standard = standardize(grouped, [2], node["epsilon"])
    # Opset 18 had a scale for each group.
    if scale.size == groups:
        return _by_channel(standard, scale, bias).reshape(x.shape)
    return _by_channel(standard.reshape(x.shape), scale, bias)


@converts("LayerNormalization", widening={})
def layer_norm(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    real = DType.FLOAT32
    axes = range(x.resolve_axis(node["axis"]), x.rank)
    mean, centered = center(x.astype(real), axes)
    inverse = inverse_std(mean_square(centered, axes), node["epsilon"])
    scaled = centered * inverse * scale.astype(real)
    return [(scaled + bias.astype(real) if bias else scaled).astype(x.dtype), mean, inverse]


@converts("RMSNormalization", widening={})
def rms_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    real = x.astype(DType.FLOAT32)
    normalized = rms_normalize(real, range(x.resolve_axis(node["axis"]), x.rank), node["epsilon"])
    return (normalized * scale.astype(real.dtype)).astype(scale.dtype)


@converts("LpNormalization")
def unit_length(node: OnnxNode, x: Value) -> Value:
    expect(node["p"] in (1, 2), f"p is {node['p']}, but must be 1 or 2")
    total = reduce_axes("SUM", abs(x) if node["p"] == 1 else x * x, [node["axis"]], keepdims=True)
    norm = total if node["p"] == 1 else total.apply("SQRT")
    return x / where(norm.equal(0), 1, norm)


@converts("LRN")
def local_response_norm(node: OnnxNode, x: Value) -> Value:
    size, bias, beta = node["size"], node["bias"], node["beta"]
    expect(size > 0, f"its size is {size}, but must be positive")
    alpha, pixels = node["alpha"] / size, x.moveaxis(1, -1)
    if size % 2 and x.rank == 4:
        op = "LOCAL_RESPONSE_NORMALIZATION"
        return pixels.apply(op, radius=size // 2, bias=bias, alpha=alpha, beta=beta).moveaxis(-1, 1)
    window = Window([WindowAxis(size)], [((size - 1) // 2, size // 2)])
    squares = reduce_window("ADD", pixels * pixels, window, 0).moveaxis(-1, 1)
    return x / (squares * float(alpha) + float(bias)).apply("POW", beta)
