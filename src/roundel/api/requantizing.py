"""The public functions that change a model which is quantized already."""

from collections.abc import Iterable, Mapping
from typing import Any

from roundel.api.model import Model, ir_of
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.options import one_of


def requantize(model: Model | PathLike, to: str = "uint8") -> Model:
    """An int8 model as uint8, with the same scales: values and zero points grow by 128."""
    from roundel.quantization.one import requantize as requantizing

    one_of("the type to requantize to", to, ["uint8"])
    return Model(requantizing.requantize(ir_of(model)))


def fake_quantize(model: Model | PathLike) -> Model:
    """A float model that rounds its weights and activations as the quantized one does."""
    from roundel.quantization.one import fake_quant

    return Model(fake_quant.fake_quantize(ir_of(model)))


def force_quantization(
    model: Model | PathLike, parameters: Mapping[str, tuple[float, int]]
) -> Model:
    """Gives tensors, by name, a (scale, zero point). Stored values and biases stay as they are."""
    from roundel.quantization.one.requantize import force_parameters

    wanted = "a mapping from names to (scale, zero point)"
    if not isinstance(parameters, Mapping):
        raise OptionError(f"expected {wanted}, but got {parameters!r:.60}")
    pairs = {str(name): _pair(pair, wanted) for name, pair in parameters.items()}
    return Model(force_parameters(ir_of(model), pairs))


def copy_quantization(
    model: Model | PathLike, pairs: Mapping[str, str] | Iterable[tuple[str, str]]
) -> Model:
    """For each (source, destination) in turn, gives the second the parameters of the first."""
    from roundel.quantization.one.requantize import copy_parameters

    wanted = "pairs of names, as (source, destination)"
    if not isinstance(pairs, Iterable):
        raise OptionError(f"expected {wanted}, but got {pairs!r:.60}")
    listed = [_pair(p, wanted) for p in (pairs.items() if isinstance(pairs, Mapping) else pairs)]
    return Model(copy_parameters(ir_of(model), [(str(a), str(b)) for a, b in listed]))


def _pair(given: object, wanted: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise OptionError(f"expected {wanted}, but got {given!r:.60}")
    return given[0], given[1]
