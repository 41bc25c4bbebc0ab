"""Changes to the parameters of a model that is quantized already."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real

import numpy as np

from roundel.errors import OptionError, UnsupportedError
from roundel.ir import DType, Model, Quantization, Tensor
from roundel.ops import bind
from roundel.ops.elementwise import has_scale
from roundel.ops.inference import check_model
from roundel.quantization.editing import rewired, tensors_named
from roundel.quantization.floats import is_constant, value_of

_SHIFT = 128
#: These take stored values for what they are, so adding to those would change the result.
_BLIND_TO_SCALES = {"CAST", "HASHTABLE_LOOKUP", "MATRIX_DIAG", "SCATTER_ND", "WHERE"}
_FLOAT32 = np.finfo(np.float32)


def requantize(model: Model) -> Model:
    """int8 becomes uint8: values and zero points grow by 128, and scales stay.

    The weights of float and of int16 layers stay int8, which is all that their kernels take.
    """
    graphs = []
    unsigned: dict[Tensor, Tensor] = {}
    for graph in model.graphs:
        unsigned |= {t: _unsigned(t) for t in graph.tensors if _is_signed_byte(t.decoded)}
        nodes = []
        for node in graph.nodes:
            computed = (t for t in (*node.operands, *node.outputs) if not is_constant(t))
            if unsigned.keys().isdisjoint(computed):
                nodes.append(node)
                continue
            biases = {t: _along_axis_0(t) for t in node.operands if t not in unsigned}
            nodes.append(node.rewired(unsigned).rewired(biases))
            try:
                bind(nodes[-1], shapes_known=False)
                has_a_form = node.op not in _BLIND_TO_SCALES
            except UnsupportedError:
                has_a_form = node.op == "CUSTOM" or "VARIABLE" in node.op
            if not has_a_form:
                raise UnsupportedError(f"{node}: it has no uint8 form")
        graphs.append(replace(graph, nodes=tuple(nodes), listed_tensors=()))
    activations = {old: new for old, new in unsigned.items() if not is_constant(old)}
    if not activations:
        raise UnsupportedError("the model has no int8 activations to make uint8")
    changed = rewired(model, activations)
    graphs = [graph.rewired(activations) for graph in graphs]
    return _checked(replace(changed, graphs=tuple(graphs)))


def _is_signed_byte(tensor: Tensor) -> bool:
    return tensor.dtype is DType.INT8 and has_scale(tensor)


def _along_axis_0(tensor: Tensor) -> Tensor:
    """Some converters name the weights' axis for a bias too."""
    if not is_constant(tensor) or tensor.rank != 1 or not tensor.quantization:
        return tensor
    return replace(tensor, quantization=replace(tensor.quantization, axis=0))


def _unsigned(tensor: Tensor) -> Tensor:
    given = _along_axis_0(tensor).quantization
    assert given is not None
    zero_points = given.zero_points if given.zero_points.size else np.zeros(given.scales.size, int)
    shifted = replace(given, zero_points=zero_points + _SHIFT)
    if is_constant(tensor):
        return Tensor.constant(tensor.name, value_of(tensor).view(np.uint8) ^ _SHIFT, shifted)
    data = None if tensor.data is None else tensor.data ^ _SHIFT
    return replace(tensor, dtype=DType.UINT8, quantization=shifted, data=data)


def force_parameters(model: Model, parameters: Mapping[str, tuple[float, int]]) -> Model:
    """Gives each named tensor a scale and a zero point. Stored values and biases stay."""
    forced: dict[Tensor, Tensor] = {}
    for name, (scale, zero_point) in parameters.items():
        for tensor in tensors_named(model, name):
            if not (isinstance(scale, Real) and _FLOAT32.tiny <= float(scale) <= _FLOAT32.max):
                raise OptionError(f"the scale for {tensor} is {scale!r:.40}, not a positive number")
            decoded = tensor.decoded.dtype
            least, greatest = (decoded if "int" in decoded else DType.INT32).limits
            if (
                not (isinstance(zero_point, Real) and least <= zero_point <= greatest)
                or zero_point % 1
            ):
                raise OptionError(
                    f"the zero point for {tensor} is {zero_point!r:.40}, "
                    f"not a whole number from {least} to {greatest}"
                )
            forced[tensor] = replace(tensor, quantization=Quantization.of(scale, int(zero_point)))
    return _checked(rewired(model, forced))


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
    return _checked(rewired(model, copied))


def _checked(model: Model) -> Model:
    check_model(model)
    return model
