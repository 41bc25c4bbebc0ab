"""Reads and assigns a training step's resource variables: its weights and optimizer state."""

from collections.abc import Iterable, Mapping

from roundel.ir import Array, DType, Node, Tensor
from roundel.ir.state import State
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import Value

#: The container of the weights. Every other container holds optimizer state.
WEIGHTS = "weights"

#: A container, and a name within it.
VariableKey = tuple[str, str]


def state_key(key: VariableKey) -> str:
    """Returns the name that linking gives the variable."""
    return repr(key)


def variable_view(state: State, key: VariableKey, shape: tuple[int, ...]) -> Array:
    """Returns a writable view of the variable's memory."""
    size = Tensor("", DType.FLOAT32, shape).size_in_bytes
    return state.buffer(state_key(key), size, 0).view(DType.FLOAT32.numpy).reshape(shape)


class Variables:
    """Records reads and assignments. Each gets a handle of its own, so it may move to any graph."""

    def __init__(self, tape: GraphBuilder) -> None:
        self._tape = tape
        self.shapes: dict[VariableKey, tuple[int, ...]] = {}

    def read(self, key: VariableKey, shape: tuple[int, ...]) -> Value:
        value = Tensor("/".join(key), DType.FLOAT32, shape)
        self._tape.nodes += reads({key: value})
        return self._tape.value(value)

    def assign(self, key: VariableKey, value: Value) -> None:
        self.shapes[key] = value.static_shape
        self._tape.nodes += assignments({key: value.tensor})


def _handle(key: VariableKey) -> Node:
    handle = Tensor(f"{'/'.join(key)}/handle", DType.RESOURCE, ())
    return make_node("VAR_HANDLE", [], handle, container=key[0], shared_name=key[1])


def reads(values: Mapping[VariableKey, Tensor]) -> Iterable[Node]:
    for key, value in values.items():
        yield (handle := _handle(key))
        yield make_node("READ_VARIABLE", handle.outputs, value)


def assignments(values: Mapping[VariableKey, Tensor]) -> Iterable[Node]:
    for key, value in values.items():
        yield (handle := _handle(key))
        yield make_node("ASSIGN_VARIABLE", [*handle.outputs, value])
