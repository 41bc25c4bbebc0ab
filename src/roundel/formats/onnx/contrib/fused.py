"""Converts the GELUs, and the products and convolutions that have an activation built in."""

from roundel.errors import UnsupportedError
from roundel.formats.onnx.contrib.registry import contributes, plus, plus_bias, required, standard
from roundel.formats.onnx.converters.matrices import matmul
from roundel.formats.onnx.registry import OnnxNode
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

#: The activations that may be fused, with the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_GEMM_ACTIVATION = {f"activation_{name}": float for name in ("alpha", "beta", "gamma")}
_TRANSPOSES = {"alpha": 1.0, "transA": 0, "transB": 0}
WINDOW_ATTRIBUTES = {
    "auto_pad": "NOTSET",
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), list[int]),
}


@contributes("Gelu", "X")
@contributes("BiasGelu", "A B")
@contributes("FastGelu", "X bias?")
def gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return plus_bias(x, bias).apply("GELU", approximate=node.op == "FastGelu")


@contributes("QuickGelu", "X", {"alpha": 1.702})
def quick_gelu(node: OnnxNode, x: Value) -> Value:
    return x * (x * float(node["alpha"])).apply("LOGISTIC")


@contributes("GemmFastGelu", "X W bias?")
def matmul_gelu(node: OnnxNode, x: Value, weights: Value, bias: Value | None) -> Value:
    return plus_bias(matmul(x, weights), bias).apply("GELU", approximate=True)


@contributes("BiasSplitGelu", "X bias")
def gated_gelu(node: OnnxNode, x: Value, bias: Value) -> Value:
    values, gates = plus_bias(x, bias).split(2, x.rank - 1)
    return values * gates.apply("GELU")


@contributes("BiasAdd", "X bias skip")
def bias_and_skip(node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    return plus_bias(x, bias) + skip


@contributes("TransposeMatMul", "A B", _TRANSPOSES)
@contributes("FusedMatMul", "A B", {**_TRANSPOSES, "transBatchA": 0, "transBatchB": 0})
def transposed_matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        if node.get(f"transBatch{side}"):
            expect(x.rank > 2, f"tensor {x.tensor} has no batch to transpose")
            x = x.moveaxis(0, -2)
        return x.moveaxis(-1, -2) if node[f"trans{side}"] and x.rank > 1 else x

    return matmul(arranged(a, "A"), arranged(b, "B")) * float(node["alpha"])


def _parameter_names(node: OnnxNode) -> tuple[str, ...]:
    if (name := node["activation"]) not in _ACTIVATIONS:
        raise UnsupportedError(f"with the activation {name!r:.40}")
    return _ACTIVATIONS[name]


def _activated(node: OnnxNode, x: Value, parameters: dict[str, float]) -> Value:
    if node["activation"] == "Clip":
        return standard(node, "Clip", x, x.coerce(parameters["min"]), x.coerce(parameters["max"]))
    if node["activation"] == "Tanh":
        return x.apply("TANH")
    return standard(node, node["activation"], x, **parameters)


@contributes(
    "FusedGemm",
    "A B C?",
    {**_TRANSPOSES, "beta": 1.0, "activation": required(str), **_GEMM_ACTIVATION},
)
def activated_gemm(node: OnnxNode, a: Value, b: Value, c: Value | None) -> Value:
    given = {name: node.get(f"activation_{name}") for name in _parameter_names(node)}
    parameters = {name: number for name, number in given.items() if number is not None}
    return _activated(node, standard(node, "Gemm", a, b, c, **node.attributes), parameters)


@contributes(
    "FusedConv",
    "X W B? Z?",
    {**WINDOW_ATTRIBUTES, "group": 1, "activation": str, "activation_params": list[float]},
)
def activated_convolution(
    node: OnnxNode, x: Value, filters: Value, bias: Value | None, addend: Value | None
) -> Value:
    sums = plus(standard(node, "Conv", x, filters, bias, **node.attributes), addend)
    if not node.get("activation"):
        return sums
    names, given = _parameter_names(node), node.get("activation_params", [])
    expect(len(given) >= len(names), f"its activation needs {len(names)} `activation_params`")
    return _activated(node, sums, dict(zip(names, given, strict=False)))
