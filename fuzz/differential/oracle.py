"""Runs a graph by the reference, and carries each element's slack along with it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuzz.differential.case import Case
from fuzz.differential.estimate import Estimate
from fuzz.differential.slack import slack_of
from roundel import reference
from roundel.ir import Array, Graph, Node
from roundel.ir.state import State
from roundel.ops.core.linking import link

#: For each run and output.
Expectations = list[list[Estimate]]


class OpenCourseError(Exception):
    """Rounding may decide a branch or a shape, so that nothing after it can be judged."""


class Oracle:
    """It keeps the variables from run to run."""

    def __init__(self) -> None:
        self._state = State()
        self._slack_of_variables: dict[str, Array] = {}

    def run(self, graph: Graph, inputs: Sequence[Estimate]) -> list[Estimate]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for tensor in graph.tensors:
            if tensor.value is not None:
                known[tensor] = Estimate.exactly(tensor.value)
        for node in graph.nodes:
            given = [known.get(tensor) if tensor else None for tensor in node.inputs]
            step = self._followed if node.subgraphs else self._evaluated
            known.update(zip(node.outputs, step(node, given), strict=True))
        return [known[tensor] for tensor in graph.outputs]

    def _followed(self, node: Node, given: Sequence[Estimate | None]) -> list[Estimate]:
        values, graphs = [estimate for estimate in given if estimate], node.subgraphs
        if node.op == "IF":
            return self.run(graphs[0 if _holds(values[0]) else 1], values[1:])
        if node.op == "WHILE":
            while _holds(self.run(graphs[0], values)[0]):
                values = self.run(graphs[1], values)
            return values
        return self.run(graphs[0], values)

    def _evaluated(self, node: Node, given: Sequence[Estimate | None]) -> list[Estimate]:
        inputs = (
            reference.with_value(tensor, estimate.value) if tensor and estimate else tensor
            for tensor, estimate in zip(node.inputs, given, strict=True)
        )
        bound = replace(node, inputs=tuple(inputs))
        values = reference.evaluate(bound, self._state)
        keys = [tensor.state_key for tensor in node.operands if tensor.is_variable]
        slacks = self._slack_of_variables
        if node.op == "ASSIGN_VARIABLE" and given[1]:
            slacks[keys[0]] = given[1].slack
            return []
        if node.op == "READ_VARIABLE":
            return [Estimate(values[0], slacks.get(keys[0], np.zeros(values[0].shape)))]
        operator = reference.prepare(bound)
        if operator.sized_by_data and not all(x.is_exact for x in given if x):
            raise OpenCourseError
        results = list(map(Estimate, values, slack_of(operator, given, values)))
        if any(key in slacks for key in keys) or (keys and any(r.is_open.any() for r in results)):
            slacks.update(dict.fromkeys(keys, np.array(np.inf)))
            return [Estimate(value, np.full(value.shape, np.inf)) for value in values]
        return results


def _holds(condition: Estimate) -> bool:
    if not condition.is_exact:
        raise OpenCourseError
    return bool(condition.value.item())


def expectations(case: Case) -> Expectations:
    graph, oracle = link(case.model), Oracle()
    return [oracle.run(graph, list(map(Estimate.exactly, sample))) for sample in case.samples]
