"""Checks a node against another runtime: by its declaration's `Support`, then by finer checks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from roundel.errors import RoundelError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.schema import TYPE_CODES
from roundel.ir import DType, Node, Tensor
from roundel.ops import OPERATORS, Operator, bind, declaration_of
from roundel.ops.core.checks import has_scale
from roundel.ops.core.declaration import ShapeUndecidedError, types_of
from roundel.ops.core.traits import Support

_INDEX_TYPES = {DType.INT16, DType.INT32, DType.INT64}
#: Yields a phrase for each thing that the runtime lacks, to follow the operator's name.
Check: TypeAlias = Callable[[Operator], Iterator[str]]

#: The shorthands in `Support.types`.
_GROUPS = {
    "8": "qint8 int8",
    "u8": "quint8 uint8",
    "16": "qint16 int16",
    "numbers": "float32 8 u8 16 int32 int64",
    "any": "numbers float16 uint16 uint32 uint64 bool complex64",
}


@cache
def _type_names(names: str) -> frozenset[str]:
    """Expands the shorthands among names of types."""
    expanded: set[str] = set()
    for name in names.split():
        expanded |= _type_names(_GROUPS[name]) if name in _GROUPS else {name}
    return frozenset(expanded)


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


@cache
def _is_index(declaration: type[Operator], entry: int) -> bool:
    types = set(types_of(declaration.signatures[0], entry))
    return len(types) > 1 and types <= _INDEX_TYPES


def is_index_input(op: Operator, number: int) -> bool:
    """Checks whether the input holds indices, axes or sizes, which may be of several types."""
    kind: type = type(op)
    return _is_index(kind, min(number, len(op.declared_inputs) - 1))


def is_index_output(op: Operator, number: int) -> bool:
    kind: type = type(op)
    return _is_index(kind, len(op.declared_inputs) + number)


def data_inputs(op: Operator) -> list[Tensor]:
    """Returns the inputs that are neither indices nor a select's condition."""
    first = 1 if op.name.startswith("SELECT") else 0
    return [t for n, t in enumerate(op.inputs) if t and n >= first and not is_index_input(op, n)]


def data_outputs(op: Operator) -> list[Tensor]:
    return [tensor for n, tensor in enumerate(op.outputs) if not is_index_output(op, n)]


@dataclass(frozen=True, eq=False)
class Runtime:
    name: str
    #: Returns the trait of a declaration that describes this runtime.
    support: Callable[[type[Operator]], Support | None]
    #: Whether it is taken to have the builtin operators and types that Roundel does not know.
    has_every_builtin: bool
    checks: Sequence[Check]
    #: The checks that need shapes.
    shape_checks: Sequence[Check]
    #: The custom operators that it has and Roundel does not declare.
    other_custom_codes: Collection[str] = ()

    def lack(self, node: Node, *, shapes_known: bool = True) -> str | None:
        """Returns None if the runtime computes the node as Roundel does, but for rounding.

        Otherwise returns the phrase that follows the operator's name in a message, which is empty
        if the runtime has no kernel at all. `shapes_known` is about the inputs.
        """
        if node.kind not in OPERATORS and node.op != "CUSTOM" and self.has_every_builtin:
            return None
        stored = (tensor.file_dtype for tensor in node.operands)
        if dtype := next((t for t in stored if t not in TYPE_CODES[Dialect.TFLITE]), None):
            return f"on {dtype}"
        if node.op == "CUSTOM" and node.custom_code in self.other_custom_codes:
            return None
        declaration = declaration_of(node)
        if self.support(declaration) is None:
            return ""
        if declaration.subgraph_options:
            return None
        try:
            op = bind(node, shapes_known=False)
            return next(self._lacks(op, shapes_known), None)
        except (RoundelError, ShapeUndecidedError):
            # Only a file can have brought a form that Roundel cannot run, so its maker knows best.
            return None

    def _lacks(self, op: Operator, shapes_known: bool) -> Iterator[str]:
        data = data_inputs(op)
        if data and not self.takes_type(op, data[0]):
            yield f"on {'quantized ' if has_scale(data[0]) else ''}{data[0].dtype}"
        for number, tensor in enumerate(op.inputs):
            if tensor and is_index_input(op, number) and not self.takes_index(op, tensor.dtype):
                yield f"with {tensor.dtype} indices"
        for number, tensor in enumerate(op.outputs):
            allowed = self.output_index_types(op)
            if allowed and is_index_output(op, number) and tensor.dtype not in allowed:
                yield f"to {tensor.dtype}"
        for check in self.checks:
            yield from check(op)
        if shapes_known:
            if data and not self.takes_rank(op, data):
                yield f"of rank {max(tensor.rank for tensor in data)}"
            for check in self.shape_checks:
                yield from check(op)

    def _limits(self, op: Operator) -> Support:
        return self.support(type(op)) or Support()

    def takes_type(self, op: Operator, tensor: Tensor) -> bool:
        name = f"q{tensor.dtype}" if has_scale(tensor) else str(tensor.dtype)
        allowed = _type_names(self._limits(op).types)
        return not allowed or name in allowed

    def takes_index(self, op: Operator, dtype: DType) -> bool:
        allowed = self._limits(op).indices.split()
        return dtype is DType.INT32 or str(dtype) in allowed or op.node.op == "CUSTOM"

    def output_index_types(self, op: Operator) -> list[DType]:
        """Returns the types that an index output may have, or nothing if any will do."""
        return [DType(name) for name in self._limits(op).output_indices.split()]

    def takes_rank(self, op: Operator, data: Sequence[Tensor]) -> bool:
        rank = max(tensor.rank for tensor in data)
        least, most = self._limits(op).ranks or (rank, rank)
        return least <= rank <= most
