"""Normalizations, spelled out as exporters spell them, which the optimizer knows."""

from collections.abc import Sequence

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import along, move_axis, reduced, reshape
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import Value, require_static, where
from roundel.formats.onnx.windows import Window, combined
from roundel.ir import DType
from roundel.ir.dims import product
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import WindowAxis


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, x less that, and the variance."""
    mean = reduced("MEAN", x, axes, keep=True)
    centred = x - mean
    return mean, centred, reduced("MEAN", centred * centred, axes, keep=True)


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = _moments(x, axes)
    return centred * (variance + epsilon).apply("RSQRT")


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    return x * along(scale, 1, x.rank) + along(bias, 1, x.rank) if x.rank > 1 else x * scale + bias


@converts("BatchNormalization")
def batch_norm(
    node: OnnxNode, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> list[Value]:
    running = []
    if node.get("training_mode"):
        found = _moments(x, [0, *range(2, x.rank)])[::2]
        batch = [reshape(moment, mean.shape) for moment in found]
        kept = float(node["momentum"])
        pairs = zip((mean, variance), batch, strict=True)
        running = [old * kept + new * (1 - kept) for old, new in pairs]
        mean, variance = batch
    elif node.output_count > 1:
        raise UnsupportedError("with the outputs of training")
    factor = scale / (variance + float(node["epsilon"])).apply("SQRT")
    return [_by_channel(x, factor, bias - mean * factor), *running]


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    return _by_channel(_standardized(x, range(2, x.rank), node["epsilon"]), scale, bias)


@converts("GroupNormalization")
def group_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    groups, channels = node["num_groups"], require_static(x.shape[1])
    expect(groups > 0 and not channels % groups, f"{channels} channels are not {groups} groups")
    grouped = reshape(x, [x.shape[0], groups, product(x.shape[2:]) * (channels // groups)])
    standard = _standardized(grouped, [2], node["epsilon"])
    # Opset 18 had a scale for each group.
    if scale.size == groups:
        return reshape(_by_channel(standard, scale, bias), x.shape)
    return _by_channel(reshape(standard, x.shape), scale, bias)


@converts("LayerNormalization", widening={})
def layer_norm(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    real = DType.FLOAT32
    mean, centred, variance = _moments(x.cast(real), range(x.axis(node["axis"]), x.rank))
    inverse = (variance + float(node["epsilon"])).apply("RSQRT")
    scaled = centred * inverse * scale.cast(real)
    return [(scaled + bias.cast(real) if bias else scaled).cast(x.dtype), mean, inverse]


@converts("RMSNormalization", widening={})
def rms_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    real = x.cast(DType.FLOAT32)
    mean = reduced("MEAN", real * real, range(x.axis(node["axis"]), x.rank), keep=True)
    inverse = (mean + float(node["epsilon"])).apply("RSQRT")
    return (real * inverse * scale.cast(real.dtype)).cast(scale.dtype)


@converts("LpNormalization")
def unit_length(node: OnnxNode, x: Value) -> Value:
    expect(node["p"] in (1, 2), f"p is {node['p']}, but must be 1 or 2")
    total = reduced("SUM", abs(x) if node["p"] == 1 else x * x, [node["axis"]], keep=True)
    norm = total if node["p"] == 1 else total.apply("SQRT")
    return x / where(norm.equals(0), 1, norm)


@converts("LRN")
def local_response_norm(node: OnnxNode, x: Value) -> Value:
    size, bias, beta = node["size"], node["bias"], node["beta"]
    expect(size > 0, f"its size is {size}, but must be positive")
    alpha, pixels = node["alpha"] / size, move_axis(x, 1, -1)
    if size % 2 and x.rank == 4:
        op = "LOCAL_RESPONSE_NORMALIZATION"
        return move_axis(
            pixels.apply(op, radius=size // 2, bias=bias, alpha=alpha, beta=beta), -1, 1
        )
    window = Window([WindowAxis(size)], [((size - 1) // 2, size // 2)])
    squares = move_axis(combined("ADD", pixels * pixels, window, 0), -1, 1)
    return x / (squares * float(alpha) + float(bias)).apply("POW", beta)
