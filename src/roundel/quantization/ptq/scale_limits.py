"""Scales that an integer kernel cannot work with, in Roundel or in TFLite's runtimes."""

from collections.abc import Callable
from math import prod

from roundel.errors import RoundelError
from roundel.ir import DType, Node, Tensor
from roundel.ops import bind
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.quantization.editing import input_named, option
from roundel.quantization.ptq.conventions import COMPARING, TFLITE, WEIGHTED, Convention

_SUMMING = ("MEAN", "SUM")


def _common_scale(node: Node) -> float:
    return 2 * max(tensor.scale for tensor in node.operands)


def _sum_factor(node: Node) -> float:
    (output,) = node.outputs
    return _common_scale(node) / output.scale / (2**15 if output.dtype is DType.INT16 else 2**20)


def _layer_factor(node: Node) -> float:
    """LiteRT's default kernels take factors below 256."""
    x, weights = (input_named(node, name) for name in ("x", "weights"))
    assert x is not None and weights is not None
    return x.scale * float(weights.scales.max()) / node.outputs[0].scale / 256


def _softmax_factor(node: Node) -> float:
    (x,) = node.operands
    return 2**-26 / (x.scale * (option(node, "beta") or 1.0)) if x.dtype is DType.INT8 else 0.0


#: TFLite's kernels stop the process, or refuse the model, unless these are below 1.
_FACTORS: dict[str, Callable[[Node], float]] = {
    **dict.fromkeys(COMPARING, lambda node: _common_scale(node) / 2),
    **dict.fromkeys(WEIGHTED, _layer_factor),
    "ADD": _sum_factor,
    "SUB": _sum_factor,
    "SQUARED_DIFFERENCE": lambda node: _common_scale(node) ** 2 / node.outputs[0].scale / 2**14,
    "HARD_SWISH": lambda node: node.operands[0].scale / node.outputs[0].scale / 128,
    "SOFTMAX": _softmax_factor,
}


def complaint(quantized: Node, original: Node, convention: Convention) -> str | None:
    """What speaks against a quantized node. One that could not be checked as a float passes."""
    if (problem := _problem(quantized)) and not _problem(original):
        return problem
    if convention is TFLITE and quantized.op in _FACTORS and _FACTORS[quantized.op](quantized) >= 1:
        return "its scales are beyond what TFLite's kernels take"
    if quantized.op in _SUMMING and _overflows(quantized.operands[0], quantized.outputs[0]):
        return "its sums could pass 32 bits"
    return None


def _overflows(x: Tensor, output: Tensor) -> bool:
    terms = prod(x.static_shape) // max(prod(output.static_shape), 1)
    return terms * max(abs(end - x.zero_point) for end in x.dtype.limits) > 2**31


def _problem(node: Node) -> str | None:
    """What the operator's own checks have against the node."""
    try:
        if not bind(node, shapes_known=False).unknown_shape_inputs:
            bind(node)
    except ShapeUndecidedError:
        return None
    except RoundelError as error:
        return error.problem or "Roundel cannot run it"
    return None
