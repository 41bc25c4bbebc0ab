"""Builds small models of each kind that firmware runs, with seeded random weights."""

from collections.abc import Iterator
from math import prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple

from recurrent import GATES, normal, save

import roundel
from roundel.ir import Array

_CALIBRATION_SAMPLES = 8


class DeviceModel(NamedTuple):
    label: str
    model: roundel.Model
    macs: int


class _Network(NamedTuple):
    """A float graph from x to y: its nodes in ONNX's syntax, and its constants."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    nodes: str
    constants: dict[str, Array]
    macs: int

    def load(self, folder: Path) -> roundel.Model:
        path, (x, y) = folder / "network.onnx", map(list, (self.input_shape, self.output_shape))
        save(f"g (float{x} x) => (float{y} y) {{ {self.nodes} }}", self.constants, path)
        return roundel.optimize(roundel.load(path))

    def quantized(self, folder: Path, **options: Any) -> roundel.Model:
        data = [[normal(*self.input_shape)] for _ in range(_CALIBRATION_SAMPLES)]
        return roundel.quantize(self.load(folder), data, **options)


def _filters(*shape: int) -> Array:
    return normal(*shape) / sqrt(prod(shape[1:]))


def _ds_cnn(channels: int = 32, blocks: int = 3, classes: int = 12) -> _Network:
    """A keyword spotter of depthwise separable convolutions (Zhang et al., 2017)."""
    layers = [((channels, 1, 10, 4), "strides=[2, 2], pads=[4, 1, 5, 1]")]
    for _ in range(blocks):
        layers.append(((channels, 1, 3, 3), f"group={channels}, pads=[1, 1, 1, 1]"))
        layers.append(((channels, channels, 1, 1), "group=1"))
    nodes, constants = ["a0 = Identity(x)"], {"head": _filters(classes, channels)}
    for n, (shape, options) in enumerate(layers):
        constants |= {f"w{n}": _filters(*shape), f"b{n}": normal(channels) / 4}
        nodes.append(f"c{n} = Conv<{options}>(a{n}, w{n}, b{n})  a{n + 1} = Relu(c{n})")
    nodes.append(f"mean = GlobalAveragePool(a{len(layers)})  flat = Flatten(mean)")
    nodes.append("y = Gemm<transB=1>(flat, head)")
    macs = 25 * 5 * sum(constants[f"w{n}"].size for n in range(len(layers))) + classes * channels
    return _Network((1, 1, 49, 10), (1, classes), "\n".join(nodes), constants, macs)


def _recurrent(op: str, steps: int = 25, features: int = 12, units: int = 32) -> _Network:
    options, rows = ", linear_before_reset=1" if op == "GRU" else "", GATES[op] * units
    constants = {
        "w": _filters(rows, features)[None],
        "r": _filters(rows, units)[None] / 2,
        "b": normal(1, 2 * rows) / 4,
    }
    nodes = f"y = {op}<hidden_size={units}{options}>(x, w, r, b)"
    macs = steps * rows * (features + units)
    return _Network((steps, 1, features), (steps, 1, 1, units), nodes, constants, macs)


def _attention(tokens: int = 24, width: int = 32, heads: int = 2) -> _Network:
    """Multi-head self-attention, with its four projections."""
    size = width // heads
    nodes = [
        f"split = Constant<value_ints=[1, {tokens}, {heads}, {size}]>()",
        f"merge = Constant<value_ints=[1, {tokens}, {width}]>()",
    ]
    for name, order in ("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]):
        nodes.append(f"{name}0 = MatMul(x, w{name})  {name}1 = Reshape({name}0, split)")
        nodes.append(f"{name} = Transpose<perm={order}>({name}1)")
    nodes.append("scores = MatMul(q, k)  shares = Softmax(scores)  mixed = MatMul(shares, v)")
    nodes.append("rows = Transpose<perm=[0, 2, 1, 3]>(mixed)  joined = Reshape(rows, merge)")
    nodes.append("y = MatMul(joined, wo)")
    constants = {f"w{name}": _filters(width, width) for name in "qkvo"}
    constants["wq"] /= size**0.5
    shape, macs = (1, tokens, width), tokens * width * (4 * width + 2 * tokens)
    return _Network(shape, shape, "\n".join(nodes), constants, macs)


def device_models(folder: Path) -> Iterator[DeviceModel]:
    """Yields the models. `folder` is for their intermediate files."""
    cnn = _ds_cnn()
    yield DeviceModel("DS-CNN, int8", cnn.quantized(folder, to="int8"), cnn.macs)
    yield DeviceModel("DS-CNN, 16×8", cnn.quantized(folder, to="w8a16"), cnn.macs)
    yield DeviceModel("DS-CNN, 4-bit", cnn.quantized(folder, to="w4a8"), cnn.macs)
    yield DeviceModel("DS-CNN, float", cnn.load(folder), cnn.macs)
    others = {"LSTM": _recurrent("LSTM"), "GRU": _recurrent("GRU"), "Attention": _attention()}
    for label, network in others.items():
        yield DeviceModel(f"{label}, int8", network.quantized(folder, to="int8"), network.macs)
