"""Extends `GraphBuilder` for ONNX, folding constants and shape arithmetic as nodes are added."""

from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import replace

from roundel import reference
from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Graph, Node, Quantization, Symbol, Tensor
from roundel.ir.dims import size_hint
from roundel.ops import OPERATORS
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError
from roundel.ops.core.shape_values import ShapeValues
from roundel.ops.math.conversion import gives_bfloat16

#: A constant may grow to this many elements by folding. Beyond, computing it takes less room.
_SMALL_CONSTANT = 1 << 16
_MIN_VIEWED_ELEMENTS = 1 << 14


class OnnxBuilder(GraphBuilder):
    """Gives every tensor a known rank, and each unknown dimension a symbol of its own."""

    # ONNX's integer tensors have no scales, except where `integer` attaches them.
    inherits_quantization = False
    folds_constants = True

    def __init__(
        self, file_size: int, unrolled: Collection[str] = (), *, strided: bool = False
    ) -> None:
        """If `strided`, transposed weights stay views of the file's, for the compiler to pack."""
        super().__init__("")
        self._file_size, self._strided = file_size, strided
        #: The recurrent operators that are unrolled, instead of becoming a WHILE.
        self.unrolled = unrolled
        self.subgraphs: list[Graph] = []
        self.shape_values = ShapeValues()
        #: The node that computed each tensor, even if it was folded away.
        self.producers: dict[Tensor, Node] = {}
        #: For the result of a decomposed operator, such as QuantizeLinear, one node for it all.
        self.composites: dict[Tensor, Node] = {}
        #: The bits of the constants that the file has in fewer than eight.
        self.narrow_bits: MutableMapping[Tensor, int] = {}
        #: The float32 tensors that are float64 in the file.
        self.narrowed_doubles: set[Tensor] = set()
        #: The names that the file has for tensors.
        self.names: dict[Tensor, str] = {}

    def tensor(
        self,
        name: str,
        dtype: DType,
        shape: InferredShape,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Returns a tensor that has a fresh symbol for each None in `shape`."""
        dims = [Symbol(self.fresh_name("dim")).dim if dim is None else dim for dim in shape]
        tensor = Tensor(name, dtype, tuple(dims), quantization)
        tensor.check_limits()
        self.note_symbols(tensor)
        return tensor

    def check(self, node: Node, shapes: Sequence[InferredShape] | None) -> Node:
        try:
            return self.infer(node, shapes)
        except ShapeUndecidedError:
            raise UnsupportedError("with these dimensions dynamic") from None
        except UnsupportedError as error:
            raise UnsupportedError(f"as {node.kind} {error.problem}") from None

    def shaped_outputs(self, node: Node, shapes: Sequence[InferredShape]) -> tuple[Tensor, ...]:
        return tuple(
            self.tensor(output.name, output.dtype, shape, output.quantization)
            for output, shape in zip(node.outputs, shapes, strict=True)
        )

    def append(self, node: Node) -> tuple[Tensor, ...]:
        outputs = self._fold(node) or super().append(node)
        self.producers.update(dict.fromkeys(outputs, node))
        if node.op != "CAST" and node.operands and (bits := self.narrow_bits.get(node.operands[0])):
            moved = (tensor for tensor in outputs if tensor.dtype is node.operands[0].dtype)
            self.narrow_bits.update(dict.fromkeys(moved, bits))
        return outputs

    def _fold(self, node: Node) -> tuple[Tensor, ...] | None:
        """Returns constants for the node's outputs, if their values are known already."""
        if _is_worth_folding(node, self._file_size):
            values = reference.evaluate(node)
            if self._strided and node.op == "TRANSPOSE" and _is_worth_viewing(values[0]):
                (output,) = node.outputs
                return (Tensor.strided_constant(output.name, values[0], output.quantization),)
            return tuple(map(reference.with_value, node.outputs, values))
        constants = self.shape_values.propagate(OPERATORS[node.kind](node), node.outputs)
        if constants is None:
            return None
        pairs = zip(node.outputs, constants, strict=True)
        return tuple(replace(output, data=constant.data) for output, constant in pairs)


def _is_worth_viewing(value: Array) -> bool:
    return value.size >= _MIN_VIEWED_ELEMENTS and not value.flags.c_contiguous


def _is_worth_folding(node: Node, file_size: int) -> bool:
    is_constant = all(tensor.data is not None and not tensor.blocks for tensor in node.operands)
    if OPERATORS[node.kind].state_inputs or not is_constant or gives_bfloat16(node):
        return False
    before, after = (sum(size_hint(t.size) for t in side) for side in (node.operands, node.outputs))
    # Concatenating a constant with itself again and again would otherwise double it each time.
    return after <= max(min(before, file_size), _SMALL_CONSTANT)
