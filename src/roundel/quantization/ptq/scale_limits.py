"""Detects scales that an integer kernel cannot work with, in Roundel or in TFLite's runtimes."""

from math import prod

from roundel.errors import RoundelError, located
from roundel.ir import Node, Tensor
from roundel.ops import bind, declaration_of
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.math.reduction import Sum
from roundel.quantization.ptq.conventions import TFLITE, Convention


def scale_problem(quantized: Node, original: Node, convention: Convention) -> str | None:
    """Returns why a quantized node cannot run, if so. Faults of the float node do not count."""
    quantized = quantized.rewired({tensor: tensor.decoded for tensor in quantized.operands})
    if (problem := _problem(quantized)) and not _problem(original):
        return problem
    declaration = declaration_of(quantized)
    with located(original):
        is_limited = convention is TFLITE and declaration.defines("tflite_scale_ratio")
        ratio = declaration(quantized).tflite_scale_ratio() if is_limited else 0
    if ratio >= 1:
        return "its scales are beyond what TFLite's kernels take"
    if issubclass(declaration, Sum) and _overflows(quantized.operands[0], quantized.outputs[0]):
        return "its sums could pass 32 bits"
    return None


def _overflows(x: Tensor, output: Tensor) -> bool:
    terms = prod(x.static_shape) // max(prod(output.static_shape), 1)
    return terms * max(abs(end - x.zero_point) for end in x.dtype.limits) > 2**31


def _problem(node: Node) -> str | None:
    """Returns the error that the operator's own checks find in the node, if any."""
    try:
        if not bind(node, shapes_known=False).unknown_shape_inputs:
            bind(node)
    except ShapeUndecidedError:
        return None
    except RoundelError as error:
        return error.problem or "Roundel cannot run it"
    return None
