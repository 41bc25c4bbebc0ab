"""Changes the parameters of a quantized model: int8 to uint8, or one tensor's by name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from roundel.errors import OptionError, UnsupportedError
from roundel.ir import DType, Model, Node, Quantization, Tensor
from roundel.ops import declaration_of
from roundel.ops.core.checks import QUANTIZED_TYPES, has_scale
from roundel.ops.core.inference import check_model, infer
from roundel.ops.core.linking import link
from roundel.quantization.editing import rebuilt, tensors_named
from roundel.quantization.floats import is_constant, value_of

_SHIFT = 128
_NUMBERS = (int, float, np.integer, np.floating)
#: The range of float32's normal numbers.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, 2.0**127


def requantize(model: Model) -> Model:
    """int8 becomes uint8: values and zero points grow by 128, and scales stay.

    The weights of float and of int16 layers stay int8, which is all that their kernels take.
    """
    tensors = model.all_tensors
    unsigned = {tensor: _unsigned(tensor) for tensor in tensors if _is_signed_byte(tensor.decoded)}
    activations = {old: new for old, new in unsigned.items() if not is_constant(old)}
    if not activations:
        raise UnsupportedError("the model has no int8 activations to make uint8")
    graphs = [
        replace(graph, nodes=tuple(_unsigned_node(node, unsigned) for node in graph.nodes))
        for graph in model.graphs
    ]
    result = rebuilt(model, [graph.rewired(activations) for graph in graphs], activations)
    lacking = {node.kind for node, _ in infer(link(model)).unsupported}
    for node, _ in infer(link(result)).unsupported:
        if node.kind not in lacking:
            raise UnsupportedError(f"{node}: it has no uint8 form")
    return _checked(result)


def _unsigned_node(node: Node, unsigned: Mapping[Tensor, Tensor]) -> Node:
    if all(is_constant(t) or t not in unsigned for t in (*node.operands, *node.outputs)):
        return node
    if declaration_of(node).ignores_scales:
        raise UnsupportedError(f"{node}: its result would change with the stored values")
    return node.rewired({t: unsigned.get(t) or _along_axis_0(t) for t in node.operands})


def _is_signed_byte(tensor: Tensor) -> bool:
    return tensor.dtype is DType.INT8 and has_scale(tensor)


def _along_axis_0(tensor: Tensor) -> Tensor:
    """Resets a bias's quantized axis to 0, where some converters write that of the weights."""
    quantization = tensor.quantization
    if is_constant(tensor) and tensor.rank == 1 and quantization and quantization.axis:
        return replace(tensor, quantization=replace(quantization, axis=0))
    return tensor


def _unsigned(tensor: Tensor) -> Tensor:
    quantization = _along_axis_0(tensor).quantization
    assert quantization is not None
    zero_points = (
        quantization.zero_points
        if quantization.zero_points.size
        else np.zeros(quantization.scales.size, int)
    )
    shifted = replace(quantization, zero_points=zero_points + _SHIFT)
    if is_constant(tensor):
        return Tensor.constant(tensor.name, value_of(tensor).view(np.uint8) ^ _SHIFT, shifted)
    data = None if tensor.data is None else tensor.data ^ _SHIFT
    return replace(tensor, dtype=DType.UINT8, quantization=shifted, data=data)


def force_parameters(model: Model, parameters: Mapping[str, tuple[float, int]]) -> Model:
    """Gives each named tensor a scale and a zero point. Stored values and biases stay."""
    forced = {
        tensor: replace(tensor, quantization=_checked_quantization(tensor, scale, zero_point))
        for name, (scale, zero_point) in parameters.items()
        for tensor in tensors_named(model, name)
    }
    return _checked(model.rewired(forced))


def _checked_quantization(tensor: Tensor, scale: object, zero_point: object) -> Quantization:
    if not isinstance(scale, _NUMBERS) or not _LEAST_SCALE <= scale <= _GREATEST_SCALE:
        raise OptionError(f"the scale for {tensor} is {scale!r:.40}, not a positive number")
    dtype = tensor.decoded.dtype
    least, greatest = (dtype if dtype in QUANTIZED_TYPES else DType.INT32).limits
    if (
        not isinstance(zero_point, _NUMBERS)
        or not least <= zero_point <= greatest
        or zero_point % 1
    ):
        raise OptionError(
            f"the zero point for {tensor} is {zero_point!r:.40}, "
            f"not a whole number from {least} to {greatest}"
        )
    return Quantization.of(scale, int(zero_point))


def copy_parameters(model: Model, pairs: Iterable[tuple[str, str]]) -> Model:
    """Gives the second tensor of each pair the parameters of the first, one pair after another."""
    copied: dict[Tensor, Tensor] = {}
    for source_name, destination_name in pairs:
        source, *namesakes = (copied.get(t, t) for t in tensors_named(model, source_name))
        if namesakes:
            raise OptionError(f"the model has several tensors named {source_name!r:.200}")
        if source.quantization is None:
            raise OptionError(f"tensor {source} has no quantization parameters to copy")
        for tensor in tensors_named(model, destination_name):
            copied[tensor] = replace(tensor, quantization=source.quantization)
    return _checked(model.rewired(copied))


def _checked(model: Model) -> Model:
    check_model(model)
    return model
