"""Registers the operators' declarations, and goes from nodes to declarations and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from roundel.errors import RoundelError, UnsupportedError
from roundel.ir import Node, Record, Tensor
from roundel.ops.core.custom_options import encode_custom_options
from roundel.ops.core.declaration import Operator

#: By `Node.kind`.
OPERATORS: dict[str, type[Operator]] = {}

_Declaration = TypeVar("_Declaration", bound=type[Operator])


def operator(name: str, options: str = "") -> Callable[[_Declaration], _Declaration]:
    """Registers a declaration under Circle's name for it, with its table of options."""

    def register(declaration: _Declaration) -> _Declaration:
        declaration.name = name
        declaration.options_table = options
        OPERATORS[name] = declaration
        return declaration

    return register


def custom_operator(code: str) -> Callable[[_Declaration], _Declaration]:
    return operator(Node("CUSTOM", (), (), custom_code=code).kind)


def declaration_of(node: Node) -> type[Operator]:
    """Returns the node's class, for its traits. An unknown operator has those of `Operator`."""
    return OPERATORS.get(node.kind, Operator)


def bind(node: Node, *, shapes_known: bool = True) -> Operator:
    """Returns the node's declaration, with its operands and options filled in and checked."""
    if node.kind not in OPERATORS:
        raise UnsupportedError("")
    bound = OPERATORS[node.kind](node)
    bound.check_types()
    if shapes_known:
        bound.check()
    return bound


def unchecked_producer(producers: Mapping[Tensor, Node], tensor: Tensor) -> Operator | None:
    """Returns the operator that computes a tensor, without checking its types or shapes."""
    node = producers.get(tensor)
    try:
        return OPERATORS[node.kind](node) if node and node.kind in OPERATORS else None
    except RoundelError:
        return None


def updated_inputs(node: Node) -> list[Tensor]:
    """Returns the node's `state_inputs`. The node need not be valid."""
    declaration = OPERATORS.get(node.kind)
    if declaration is None or not declaration.state_inputs:
        return []
    named = zip(declaration.declared_inputs, node.inputs, strict=False)
    return [tensor for name, tensor in named if tensor and name in declaration.state_inputs]


def make_node(name: str, inputs: Sequence[Tensor | None], *outputs: Tensor, **options: Any) -> Node:
    """Returns a node with every option stated, since a file's defaults differ from ours.

    A name that is not that of a builtin operator is the code of a custom one.
    """
    if name not in OPERATORS:
        extras = {"custom_options": encode_custom_options(options)}
        return Node("CUSTOM", tuple(inputs), outputs, custom_code=name, extras=extras)
    declaration = OPERATORS[name]
    defaults = {option: getattr(declaration, option) for option in declaration.declared_options}
    table = declaration.options_table
    return Node(name, tuple(inputs), outputs, Record(table, defaults | options) if table else None)
