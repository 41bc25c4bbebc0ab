"""Runs a graph on the reference interpreter, propagating an error bound for each element."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.case import Case
from fuzz.differential.error_bounds import error_bounds_of
from roundel import reference
from roundel.ir import Array, Graph, Node
from roundel.ir.state import State
from roundel.ops.core.linking import link
from roundel.ops.core.registry import declaration_of

#: The expected value of each output in each run.
Expectations = list[list[BoundedValue]]


class UndeterminedFlowError(Exception):
    """Rounding may decide a branch or a shape, so nothing after it can be compared."""


class Oracle:
    """Computes expected values and their error bounds, keeping variables from run to run."""

    def __init__(self) -> None:
        self._state = State()
        self._variable_bounds: dict[str, Array] = {}

    def run(self, graph: Graph, inputs: Sequence[BoundedValue]) -> list[BoundedValue]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for tensor in graph.tensors:
            if tensor.value is not None:
                known[tensor] = BoundedValue.exactly(tensor.value)
        for node in graph.nodes:
            arguments = [known.get(tensor) if tensor else None for tensor in node.inputs]
            step = self._run_control_flow if node.subgraphs else self._run_operator
            known.update(zip(node.outputs, step(node, arguments), strict=True))
        return [known[tensor] for tensor in graph.outputs]

    def _run_control_flow(
        self, node: Node, arguments: Sequence[BoundedValue | None]
    ) -> list[BoundedValue]:
        values, graphs = [estimate for estimate in arguments if estimate], node.subgraphs
        if node.op == "IF":
            return self.run(graphs[0 if _holds(values[0]) else 1], values[1:])
        if node.op == "WHILE":
            while _holds(self.run(graphs[0], values)[0]):
                values = self.run(graphs[1], values)
            return values
        return self.run(graphs[0], values)

    def _run_operator(
        self, node: Node, arguments: Sequence[BoundedValue | None]
    ) -> list[BoundedValue]:
        inputs = (
            # Weights in GGML's blocks must stay so, since their layer quantizes its input.
            reference.with_value(tensor, estimate.value)
            if tensor and estimate and not tensor.block_type
            else tensor
            for tensor, estimate in zip(node.inputs, arguments, strict=True)
        )
        concrete = replace(node, inputs=tuple(inputs))
        declared = declaration_of(node)
        named = dict(zip(declared.declared_inputs, arguments, strict=False))
        if not all(x.is_exact for x in map(named.get, declared.shape_inputs) if x):
            raise UndeterminedFlowError
        values = reference.evaluate(concrete, self._state)
        keys = [tensor.state_key for tensor in node.operands if tensor.is_variable]
        bounds = self._variable_bounds
        if node.op == "ASSIGN_VARIABLE" and arguments[1]:
            bounds[keys[0]] = arguments[1].bound
            return []
        if node.op == "READ_VARIABLE":
            return [BoundedValue(values[0], bounds.get(keys[0], np.zeros(values[0].shape)))]
        operator = reference.prepare(concrete)
        if operator.sized_by_data and not all(x.is_exact for x in arguments if x):
            raise UndeterminedFlowError
        results = list(map(BoundedValue, values, error_bounds_of(operator, arguments, values)))
        if any(key in bounds for key in keys) or (
            keys and any(r.is_undetermined.any() for r in results)
        ):
            bounds.update(dict.fromkeys(keys, np.array(np.inf)))
            return [BoundedValue(value, np.full(value.shape, np.inf)) for value in values]
        return results


def _holds(condition: BoundedValue) -> bool:
    if not condition.is_exact:
        raise UndeterminedFlowError
    return bool(condition.value.item())


def expectations(case: Case) -> Expectations:
    graph, oracle = link(case.model), Oracle()
    return [oracle.run(graph, list(map(BoundedValue.exactly, sample))) for sample in case.samples]
