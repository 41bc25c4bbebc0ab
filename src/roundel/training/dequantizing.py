"""Rewrites quantized operators in floats, clamped but not rounded, so gradients can pass.

This is the straight-through estimator.
"""

from dataclasses import replace

from roundel.ir import DType, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import has_scale
from roundel.ops.math.conversion import Dequantize, Quantize
from roundel.ops.nn.activations import Logistic
from roundel.ops.nn.softmax import Softmax
from roundel.ops.tensor.base import DataMovement


def is_quantized(node: Node) -> bool:
    """Whether the node has quantized activations. A hybrid layer's VJP handles its own weights."""
    computed = (tensor for tensor in node.operands if tensor.data is None)
    return not node.subgraphs and any(map(has_scale, (*computed, *node.outputs)))


def in_floats(node: Node, tape: GraphBuilder) -> Node:
    """Returns the node in floats, and dequantizes any operands that are not floats already."""
    operands = {tensor: _real(tensor, tape) for tensor in node.operands}
    outputs = {
        t: replace(t, dtype=DType.FLOAT32, quantization=None) for t in node.outputs if has_scale(t)
    }
    real = node.rewired(operands | outputs)
    converts = node.op in (Quantize.name, Dequantize.name)
    return replace(real, op="CAST", options=None) if converts else replace(real, intermediates=())


def clamp_to_range(node: Node, declared: Tensor, result: Tensor, tape: GraphBuilder) -> Tensor:
    """Clamps a result to its quantized range, since converters drop a RELU that the range implies.

    Probabilities are left unclamped, for the loss.
    """
    if not has_scale(declared) or issubclass(
        declaration_of(node), DataMovement | Softmax | Logistic
    ):
        return result
    low, high = ((limit - declared.zero_point) * declared.scale for limit in declared.dtype.limits)
    return tape.value(result).clip(low, high).tensor


def _real(tensor: Tensor, tape: GraphBuilder) -> Tensor:
    is_stored = tensor.is_quantized and tensor.scales.any() and tensor.dtype.numpy.kind in "iu"
    if not is_stored or tensor.quantization is None:
        return tensor
    if tensor.value is None:
        return tape.apply(Dequantize.name, tape.value(tensor), dtype=DType.FLOAT32).tensor
    return Tensor.constant(tensor.name, tensor.quantization.real(tensor.value))
