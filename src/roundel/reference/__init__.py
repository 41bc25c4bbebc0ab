"""Implements the reference interpreter, which runs a linked graph by each operator's `evaluate`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from roundel.errors import located
from roundel.ir import Array, Graph, Node, Tensor
from roundel.ir.analysis import use_counts
from roundel.ir.state import State
from roundel.ops import Operator, bind
from roundel.ops.control.control_flow import Call, ControlFlow
from roundel.ops.core.node_shapes import output_shapes
from roundel.ops.core.user_defined import UserOperator
from roundel.reference.strict import strict_meaning


def run(graph: Graph, inputs: Sequence[Array], state: State | None = None) -> list[Array]:
    """Returns the graph's outputs, as new arrays."""
    wanted = set(graph.outputs)
    values = {tensor: value for tensor, value in trace(graph, inputs, state) if tensor in wanted}
    return [np.array(values.get(tensor, tensor.value), order="C") for tensor in graph.outputs]


def trace(
    graph: Graph, inputs: Sequence[Array], state: State | None = None
) -> Iterator[tuple[Tensor, Array]]:
    """Yields each input and each computed tensor with its value, in execution order."""
    state = state or State()
    readers = use_counts(graph.nodes)
    live: dict[Tensor, Tensor] = {}
    for tensor, value in zip(graph.inputs, inputs, strict=True):
        live[tensor] = with_value(tensor, value).decoded
        yield tensor, value
    for node in graph.nodes:
        bound = replace(node.rewired(live), outputs=node.outputs)
        results = evaluate(bound, state, partial(run, state=state))
        for tensor, value in zip(node.outputs, results, strict=True):
            live[tensor] = with_value(tensor, value).decoded
            yield tensor, value
        for tensor in node.operands:
            readers[tensor] -= 1
            if not readers[tensor]:
                live.pop(tensor, None)


def prepare(node: Node) -> Operator:
    """Checks a node whose inputs have values, and gives its outputs their shapes.

    A dimension that depends on the data gets its upper bound.
    """
    operator = bind(node)
    if not isinstance(operator, ControlFlow | UserOperator):
        shapes = [
            tuple(operator.capacity() if dim is None else dim for dim in shape)
            for shape in output_shapes(operator)
        ]
        operator.outputs = tuple(
            replace(tensor, shape=shape) for tensor, shape in zip(node.outputs, shapes, strict=True)
        )
        for tensor in operator.outputs:
            tensor.check_limits()
    return operator


def evaluate(node: Node, state: State | None = None, call: Call = run) -> list[Array]:
    """Returns the results of a node whose inputs all have values, checked on their true shapes."""
    with located(node), np.errstate(all="ignore"):
        operator = prepare(node)
        arguments: list[Any] = [tensor.value if tensor else None for tensor in operator.inputs]
        for number, name in enumerate(operator.declared_inputs):
            if name in operator.state_inputs and (tensor := operator.inputs[number]):
                arguments[number] = _updatable(tensor, state or State())
        if isinstance(operator, ControlFlow):
            arguments.insert(0, call)
        returned = (strict_meaning(operator) or operator.evaluate)(*arguments)
    results = [np.asarray(r) for r in ([returned] if operator.output_count == 1 else returned)]
    for result, tensor in zip(results, operator.outputs, strict=True):
        assert result.dtype == tensor.dtype.numpy, node
        shaped = not isinstance(operator, ControlFlow | UserOperator) and not operator.sized_by_data
        assert not shaped or result.shape == tensor.shape, node
    return results


def _updatable(tensor: Tensor, state: State) -> Array:
    if not tensor.is_variable:
        return np.array(tensor.value)
    stored = state.buffer(tensor.state_key, tensor.size_in_bytes, tensor.initial_bytes)
    return stored.view(tensor.dtype.numpy).reshape(tensor.static_shape)


def with_value(tensor: Tensor, value: Array) -> Tensor:
    return Tensor.constant(tensor.name, value, tensor.quantization)
