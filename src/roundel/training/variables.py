"""The resource variables of a training step: its weights, and what its optimizer remembers."""

from collections.abc import Iterable, Mapping

from roundel.ir import Array, DType, Node, Tensor
from roundel.ir.state import State
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder, Value

#: Containers. Any other is the optimizer's.
WEIGHTS = "weights"

#: A container, and a name within it.
Key = tuple[str, str]


def state_key(key: Key) -> str:
    """What linking calls the variable."""
    return repr(key)


def stored(state: State, key: Key, shape: tuple[int, ...]) -> Array:
    """The variable itself, to read and to write."""
    size = Tensor("", DType.FLOAT32, shape).size_in_bytes
    return state.buffer(state_key(key), size, 0).view(DType.FLOAT32.numpy).reshape(shape)


class Variables:
    """Records reads and assignments. Each gets a handle of its own, so it may move to any graph."""

    def __init__(self, tape: GraphBuilder) -> None:
        self._tape = tape
        self.shapes: dict[Key, tuple[int, ...]] = {}

    def read(self, key: Key, shape: tuple[int, ...]) -> Value:
        value = Tensor("/".join(key), DType.FLOAT32, shape)
        self._tape.nodes += reads({key: value})
        return self._tape.value(value)

    def assign(self, key: Key, value: Value) -> None:
        self.shapes[key] = value.static_shape
        self._tape.nodes += assignments({key: value.tensor})


def _handle(key: Key) -> Node:
    handle = Tensor(f"{'/'.join(key)}/handle", DType.RESOURCE, ())
    return make_node("VAR_HANDLE", [], handle, container=key[0], shared_name=key[1])


def reads(values: Mapping[Key, Tensor]) -> Iterable[Node]:
    for key, value in values.items():
        yield (handle := _handle(key))
        yield make_node("READ_VARIABLE", handle.outputs, value)


def assignments(values: Mapping[Key, Tensor]) -> Iterable[Node]:
    for key, value in values.items():
        yield (handle := _handle(key))
        yield make_node("ASSIGN_VARIABLE", [*handle.outputs, value])
