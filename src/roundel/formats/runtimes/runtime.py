"""How a runtime's support is declared: tables of types and ranks, and checks for the rest."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias, TypeVar

from roundel.errors import RoundelError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.schema import TYPE_CODES
from roundel.ir import DType, Node, Tensor
from roundel.ops import OPERATORS, Operator, bind
from roundel.ops.core.checks import has_scale
from roundel.ops.core.declaration import ShapeUndecidedError, types_of

_T = TypeVar("_T")
_INDEX_TYPES = {DType.INT16, DType.INT32, DType.INT64}
#: Yields a phrase for each thing that the runtime lacks, to follow the operator's name.
Check: TypeAlias = Callable[[Operator], Iterator[str]]

#: In a table of types, `qint8` has a scale, and `int8` is a plain integer.
_GROUPS = {
    "8": "qint8 int8",
    "u8": "quint8 uint8",
    "16": "qint16 int16",
    "numbers": "float32 8 u8 16 int32 int64",
    "any": "numbers float16 uint16 uint32 uint64 bool complex64",
}


def by_operator(table: Mapping[str, _T]) -> dict[str, _T]:
    """Expands keys that list several operators."""
    return {op: value for ops, value in table.items() for op in ops.split()}


def type_table(table: Mapping[str, str]) -> dict[str, frozenset[str]]:
    def expanded(names: str) -> Iterator[str]:
        for name in names.split():
            yield from expanded(_GROUPS[name]) if name in _GROUPS else [name]

    return {op: frozenset(expanded(names)) for op, names in by_operator(table).items()}


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


@cache
def _is_index(declaration: type[Operator], entry: int) -> bool:
    types = set(types_of(declaration.signatures[0], entry))
    return len(types) > 1 and types <= _INDEX_TYPES


def is_index_input(op: Operator, number: int) -> bool:
    """Whether the input holds indices, axes or lengths, which may be of several integer types."""
    kind: type = type(op)
    return _is_index(kind, min(number, len(op.declared_inputs) - 1))


def is_index_output(op: Operator, number: int) -> bool:
    kind: type = type(op)
    return _is_index(kind, len(op.declared_inputs) + number)


def data_inputs(op: Operator) -> list[Tensor]:
    """The inputs that are neither indices nor a select's condition."""
    first = 1 if op.name.startswith("SELECT") else 0
    return [t for n, t in enumerate(op.inputs) if t and n >= first and not is_index_input(op, n)]


def data_outputs(op: Operator) -> list[Tensor]:
    return [tensor for n, tensor in enumerate(op.outputs) if not is_index_output(op, n)]


@dataclass(frozen=True, eq=False)
class Runtime:
    name: str
    #: For each operator, the types of its first data input. Custom ones go by their codes.
    types: Mapping[str, frozenset[str]]
    #: Operators whose types `checks` see to, or that have no limits.
    others: Collection[str]
    #: Whether it is taken to have the builtin operators and types that Roundel does not know.
    has_every_builtin: bool
    #: The types that an operator's index inputs may have besides int32.
    index_inputs: Mapping[str, Collection[DType]]
    #: The types of an operator's index output, if it cannot have them all.
    index_outputs: Mapping[str, Sequence[DType]]
    #: The least and greatest rank of the first data input.
    ranks: Mapping[str, tuple[int, int]]
    checks: Sequence[Check]
    #: Those that look at shapes.
    shape_checks: Sequence[Check]

    def lack(self, node: Node, *, shapes_known: bool = True) -> str | None:
        """None if the runtime computes the node as Roundel does, to within its own rounding.

        Otherwise the phrase that follows the operator's name, which is empty if it has no kernel.
        `shapes_known` is about the inputs.
        """
        if node.kind not in OPERATORS and node.op != "CUSTOM" and self.has_every_builtin:
            return None
        stored = (tensor.file_dtype for tensor in node.operands)
        if dtype := next((t for t in stored if t not in TYPE_CODES[Dialect.TFLITE]), None):
            return f"on {dtype}"
        name = node.custom_code if node.op == "CUSTOM" else node.op
        if name not in self.types and name not in self.others:
            return ""
        if node.kind not in OPERATORS or OPERATORS[node.kind].subgraph_options:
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
            allowed = self.index_outputs.get(op.name)
            if allowed and is_index_output(op, number) and tensor.dtype not in allowed:
                yield f"to {tensor.dtype}"
        for check in self.checks:
            yield from check(op)
        if shapes_known:
            if data and not self.takes_rank(op, data):
                yield f"of rank {max(tensor.rank for tensor in data)}"
            for check in self.shape_checks:
                yield from check(op)

    def takes_type(self, op: Operator, tensor: Tensor) -> bool:
        name = f"q{tensor.dtype}" if has_scale(tensor) else str(tensor.dtype)
        return op.name not in self.types or name in self.types[op.name]

    def takes_index(self, op: Operator, dtype: DType) -> bool:
        allowed = self.index_inputs.get(op.name, ())
        return dtype is DType.INT32 or dtype in allowed or op.node.op == "CUSTOM"

    def takes_rank(self, op: Operator, data: Sequence[Tensor]) -> bool:
        rank = max(tensor.rank for tensor in data)
        least, most = self.ranks.get(op.name, (rank, rank))
        return least <= rank <= most
