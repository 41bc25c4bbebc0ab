"""Registers converters, and defines the view of an ONNX node that they get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from roundel.errors import UnsupportedError
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.control.sequences import Item
from roundel.ir import DType

#: The types that a converter gets in place of those that lack arithmetic.
Widening: TypeAlias = Mapping[DType, DType]

HALVES: Widening = {DType.FLOAT16: DType.FLOAT32}
NUMBERS: Widening = {
    **HALVES,
    **dict.fromkeys((DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), DType.INT32),
    DType.UINT32: DType.INT64,
}
#: For the operators whose results wrap, and so do not depend on whether integers are signed.
WRAPPING_NUMBERS: Widening = {**NUMBERS, DType.UINT64: DType.INT64}


@dataclass(frozen=True)
class OnnxNode:
    builder: OnnxBuilder
    op: str
    opset: int
    #: With the schema's defaults. A tensor is an array, and a graph is a function that
    #: converts it for a list of inputs and returns its outputs.
    attributes: Mapping[str, Any]
    #: The number of outputs, up to the last one that has a name.
    output_count: int = 1

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *supported: str) -> str:
        """Returns an attribute that names a mode. The first supported one is the default."""
        mode: str = self.get(name, supported[0])
        if mode not in supported:
            raise UnsupportedError(f"with {name}={mode!r:.40}")
        return mode


class Converter(NamedTuple):
    #: Takes the node, then a Value for each input, or None for one that is left out.
    convert: Callable[..., Item | Sequence[Item]]
    widening: Widening
    #: Whether integer inputs keep the scales that QuantizeLinear gave them.
    takes_scales: bool
    #: Whether it takes and gives sequences and empty optionals as well as tensors.
    takes_sequences: bool = False


CONVERTERS: dict[str, Converter] = {}

_Function = TypeVar("_Function", bound=Callable[..., Item | Sequence[Item]])


def converts(
    *ops: str,
    widening: Widening = HALVES,
    takes_scales: bool = False,
    takes_sequences: bool = False,
) -> Callable[[_Function], _Function]:
    """Registers a converter, whose inputs are cast by `widening` and outputs cast back.

    With an empty `widening`, the converter gets every type as it is.
    """

    def register(function: _Function) -> _Function:
        converter = Converter(function, widening, takes_scales, takes_sequences)
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return function

    return register
