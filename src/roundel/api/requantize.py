"""Implements the public functions that change an already quantized model."""

from collections.abc import Iterable, Mapping
from typing import Any

from roundel.api.model import AnyModel, Model, ir_of
from roundel.errors import OptionError
from roundel.options import one_of


def requantize(model: AnyModel, to: str = "uint8") -> Model:
    """Converts an int8 model to uint8: scales stay, and values and zero points grow by 128."""
    from roundel.quantization.one.requantize import requantize as int8_to_uint8

    one_of("the type to requantize to", to, ["uint8"])
    return Model(int8_to_uint8(ir_of(model)))


def fake_quantize(model: AnyModel) -> Model:
    """Returns a float model that rounds its weights and activations as the quantized one does."""
    from roundel.quantization.one import fake_quant

    return Model(fake_quant.fake_quantize(ir_of(model)))


def force_quantization(model: AnyModel, parameters: Mapping[str, tuple[float, int]]) -> Model:
    """Sets the (scale, zero point) of tensors by name. Stored values and biases do not change."""
    from roundel.quantization.one.requantize import force_parameters

    expected = "a mapping from names to (scale, zero point)"
    if not isinstance(parameters, Mapping):
        raise OptionError(f"expected {expected}, but got {parameters!r:.60}")
    pairs = {str(name): _pair(pair, expected) for name, pair in parameters.items()}
    return Model(force_parameters(ir_of(model), pairs))


def copy_quantization(
    model: AnyModel, pairs: Mapping[str, str] | Iterable[tuple[str, str]]
) -> Model:
    """Copies quantization parameters for each (source, destination) pair, in order."""
    from roundel.quantization.one.requantize import copy_parameters

    expected = "pairs of names, as (source, destination)"
    if not isinstance(pairs, Iterable):
        raise OptionError(f"expected {expected}, but got {pairs!r:.60}")
    listed = [_pair(p, expected) for p in (pairs.items() if isinstance(pairs, Mapping) else pairs)]
    return Model(copy_parameters(ir_of(model), [(str(a), str(b)) for a, b in listed]))


def _pair(value: object, expected: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise OptionError(f"expected {expected}, but got {value!r:.60}")
    return value[0], value[1]
