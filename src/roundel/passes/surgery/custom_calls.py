"""Replaces the custom operators that Roundel lacks by calls of the application's functions.

Such a function cannot tell the compiler its outputs' shapes, so they come from the model's file.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from roundel.errors import UnsupportedError, located
from roundel.formats.package.compiled import CustomCall, encode
from roundel.ir import DType, Model, Node, Tensor
from roundel.ir.dims import is_static
from roundel.ops import OPERATORS
from roundel.ops.control.custom_call import CALLEE, SIZE_RULES, CallCustom, SizeRule
from roundel.ops.control.ethos_u import is_ethos_u
from roundel.ops.core.user_defined import UserOperator
from roundel.passes.engine.decompose import with_nodes_replaced

#: The most axes that `nnfw_tensorinfo` holds.
MAX_RANK = 6


def with_custom_calls(model: Model) -> tuple[Model, list[bytes]]:
    """Returns the model, and the encoded `CustomCall` that is the handle of each distinct call."""
    records: dict[CustomCall, bytes] = {}
    model = with_calls(model, lambda call: (records.setdefault(call, encode(call)), None))
    return model, list(records.values())


def with_calls(model: Model, describe: Callable[[CustomCall], tuple[bytes, Hashable]]) -> Model:
    """Replaces the operators, given a function that returns each call's handle and `CALLEE`."""
    handles: dict[bytes, Tensor] = {}

    def lowered(node: Node) -> Node:
        declaration = OPERATORS.get(node.kind, UserOperator)
        if node.op != "CUSTOM" or not issubclass(declaration, UserOperator) or is_ethos_u(node):
            return node
        with located(node):
            stored, callee = describe(_describe(node))
            rules = tuple(_size_rules(output, node.operands) for output in node.outputs)
        handle = handles.setdefault(stored, Tensor.constant("", np.frombuffer(stored, np.uint8)))
        return call_node(node, handle, node.operands, node.outputs, rules, callee)

    return with_nodes_replaced(model, lambda node: [lowered(node)])


def call_node(
    original: Node,
    handle: Tensor,
    arguments: Sequence[Tensor],
    outputs: Sequence[Tensor],
    rules: Sequence[tuple[SizeRule, ...]],
    callee: Hashable,
) -> Node:
    inputs, extras = (handle, *arguments), {SIZE_RULES: rules, CALLEE: callee}
    return Node(CallCustom.name, inputs, tuple(outputs), origin=original.origin, extras=extras)


def all_outputs_follow_inputs(model: Model) -> bool:
    """Whether no size of a custom operator's output is a number, which resizing might outdate."""
    outputs = (rules for node in model.all_nodes for rules in node.extras.get(SIZE_RULES, ()))
    return not any(isinstance(rule, int) for rules in outputs for rule in rules)


def _describe(node: Node) -> CustomCall:
    for tensor in (*node.operands, *node.outputs):
        if tensor.dtype is DType.STRING or tensor.rank > MAX_RANK:
            raise UnsupportedError(
                f"a function in C cannot be given {tensor}, but only numbers in {MAX_RANK} axes",
                remedy="use Session",
            )
    options = node.extras.get("custom_options")
    return CustomCall(
        node.custom_code or "",
        b"" if options is None else bytes(options),
        tuple(tensor.dtype.value if tensor else "" for tensor in node.inputs),
        tuple(tensor.dtype.value for tensor in node.outputs),
    )


def _size_rules(output: Tensor, arguments: tuple[Tensor, ...]) -> tuple[SizeRule, ...]:
    """An output that is declared like a computed input keeps that input's shape.

    Otherwise a dynamic axis follows an input's axis of the same name, or else of the same position.
    """
    computed = [(number, t) for number, t in enumerate(arguments) if not t.is_constant]
    for number, tensor in computed:
        if tensor.shape == output.shape:
            return tuple((number, axis) for axis in range(output.rank))
    dynamic = {
        (number, axis): dim
        for number, tensor in computed
        for axis, dim in enumerate(tensor.shape)
        if not is_static((dim,))
    }
    rules: list[SizeRule] = []
    for axis, dim in enumerate(output.shape):
        if isinstance(dim, int):
            rules.append(dim)
            continue
        sources = [place for place in dynamic if dynamic[place] == dim]
        sources += [place for place in dynamic if place[1] == axis]
        if not sources:
            raise UnsupportedError(
                f"no input gives the size of axis {axis} of its output {output}",
                remedy="declare that size in the model, or use Session",
            )
        rules.append(sources[0])
    return tuple(rules)
