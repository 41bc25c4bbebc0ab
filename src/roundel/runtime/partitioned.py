"""Runs a graph that cannot be one program, as compiled parts with host steps between them.

The host, which is Python, works out shapes that depend on data, drives loops and branches whose
shapes change, and calls operators that have no kernel: those on strings, and users' own. WHERE and
UNIQUE write into room for the largest possible result, and report its size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from roundel import reference
from roundel.compiler.pipeline import has_kernel
from roundel.errors import located
from roundel.ir import Array, DType, Graph, Node, Tensor
from roundel.ir.state import State
from roundel.kernels.lowering import RULES
from roundel.ops import OPERATORS
from roundel.passes.simplify import simplify
from roundel.runtime.shape_guards import Shapes

Run = Callable[[Sequence[Array]], list[Array]]
#: Makes the native engine for a graph.
EngineFactory = Callable[[Graph], Run]

#: For how many values of its shape inputs a node caches its shapes and code.
_VALUES_KEPT = 64


class Stage(NamedTuple):
    graph: Graph
    run: Run
    #: The values that nothing needs afterwards.
    dead: list[Tensor]


class PartitionedGraph:
    """A graph as a sequence of stages, each a compiled part or one node on the host."""

    def __init__(self, graph: Graph, engine: EngineFactory, state: State) -> None:
        self.graph = graph = simplify(graph, [None] * len(graph.inputs)).graph
        hosted = set(filter(needs_host, graph.nodes))
        parts = _split(graph, hosted)
        needed = set(graph.outputs)
        self.stages: list[Stage] = []
        for part in reversed(parts):
            first = part.nodes[0]
            if first not in hosted or (first.subgraphs and len(parts) > 1):
                run = engine(part)
            elif first.subgraphs or not has_kernel(first):
                run = _ReferenceNode(part, engine, state).run
            else:
                run = _HostShapedNode(part, engine).run
            self.stages.append(Stage(part, run, [t for t in part.inputs if t not in needed]))
            needed.update(part.inputs)
        self.stages.reverse()

    def run(
        self, arrays: Sequence[Array], after_stage: Callable[[], None] = lambda: None
    ) -> list[Array]:
        values = dict(zip(self.graph.inputs, arrays, strict=True))
        for part, run, dead in self.stages:
            results = run([values[tensor] for tensor in part.inputs])
            values.update(zip(part.outputs, results, strict=True))
            for tensor in dead:
                del values[tensor]
            after_stage()
        return [np.array(values.get(tensor, tensor.value)) for tensor in self.graph.outputs]


def partition(graph: Graph) -> list[Graph]:
    """Returns the parts in which a graph runs when it cannot be one program."""
    graph = simplify(graph, [None] * len(graph.inputs)).graph
    return _split(graph, set(filter(needs_host, graph.nodes)))


def _split(graph: Graph, hosted: set[Node]) -> list[Graph]:
    """Returns a part for each hosted node, and one for each run of other nodes, in order."""
    needed = set(graph.outputs)
    parts = []
    for nodes in reversed(list(_groups(graph.nodes, hosted))):
        written = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
        read = dict.fromkeys(t for node in nodes for t in node.operands if _is_computed(t))
        inputs = tuple(tensor for tensor in read if tensor not in written)
        outputs = tuple(tensor for tensor in written if nodes[0] in hosted or tensor in needed)
        parts.append(Graph(inputs, outputs, nodes))
        needed.update(inputs)
    return parts[::-1]


def needs_host(node: Node) -> bool:
    """Returns whether a node is a stage by itself.

    Control flow is, but is still compiled if its shapes turn out to allow that.
    """
    if node.subgraphs or not has_kernel(node):
        return True
    operator = OPERATORS[node.kind](node)
    return operator.sized_by_data or bool(operator.unknown_shape_inputs)


def _groups(nodes: Sequence[Node], hosted: set[Node]) -> Iterator[tuple[Node, ...]]:
    for alone, run in groupby(nodes, hosted.__contains__):
        together = tuple(run)
        yield from ((node,) for node in together) if alone else [together]


def _is_computed(tensor: Tensor) -> bool:
    return tensor.data is None and not tensor.is_variable


def _with_values(node: Node, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> Node:
    return node.rewired(
        {t: reference.with_value(t, a) for t, a in zip(tensors, arrays, strict=True)}
    )


class _ReferenceNode:
    """Runs a node by its reference implementation. Any subgraphs are still compiled."""

    def __init__(self, part: Graph, engine: EngineFactory, state: State) -> None:
        self.part, self.engine, self.state = part, cache(engine), state

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        node = _with_values(self.part.nodes[0], self.part.inputs, arrays)
        results = reference.evaluate(
            node, self.state, lambda g, given: self.engine(g)(_contiguous(given))
        )
        return _contiguous(results)


def _contiguous(arrays: Sequence[Array]) -> list[Array]:
    """Compiled code knows a type by its identity, which an unpickled array's does not have."""
    return [np.require(a, requirements=["C", "A"]).view(np.dtype(a.dtype.name)) for a in arrays]


class _HostShapedNode:
    """Infers a node's output shapes on the host, and then runs its kernels."""

    def __init__(self, part: Graph, engine: EngineFactory) -> None:
        (self.node,) = part.nodes
        self.part, self.engine = part, engine
        operator = OPERATORS[self.node.kind](self.node)
        self.sized_by_data = operator.sized_by_data
        self.shape_inputs = list(dict.fromkeys(operator.unknown_shape_inputs))
        rule = RULES[self.node.kind]
        needed = [getattr(operator, name) for name in rule.needs_values]
        self.specialized = [t for t in self.shape_inputs if t in needed or not rule.shape_generic]
        self.passed = tuple(tensor for tensor in part.inputs if tensor not in self.specialized)
        self.engine_for = lru_cache(_VALUES_KEPT)(self._engine_for)
        self.plan_for = lru_cache(_VALUES_KEPT)(self._plan_for)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(self.part.inputs, arrays, strict=True))
        shapes = tuple(array.shape for array in arrays)
        run, output_shape_hints = self.plan_for(
            shapes, *(values[t].tobytes() for t in self.shape_inputs)
        )
        results = run([*(values[tensor] for tensor in self.passed), *output_shape_hints])
        if self.sized_by_data:
            length = int(results.pop())
            results[0] = results[0][:length]
        return results

    def _plan_for(self, shapes: Shapes, *stored: bytes) -> tuple[Run, list[Array]]:
        """Returns the code for these inputs, and empty arrays that carry the output shapes."""
        sized = {t: replace(t, shape=s) for t, s in zip(self.part.inputs, shapes, strict=True)}
        data = dict(zip(self.shape_inputs, stored, strict=True))
        sized.update({t: _constant_from_bytes(t, sized[t].static_shape, data[t]) for t in data})
        with located(self.node):
            outputs = reference.prepare(self.node.rewired(sized)).outputs
        output_shapes = [tensor.static_shape for tensor in outputs]
        if self.sized_by_data:
            output_shapes.append(())
        run = self.engine_for(*((sized[t].static_shape, data[t]) for t in self.specialized))
        return run, [np.empty((0, *shape), bool) for shape in output_shapes]

    def _engine_for(self, *stored: tuple[tuple[int, ...], bytes]) -> Run:
        constants = {
            t: _constant_from_bytes(t, *value)
            for t, value in zip(self.specialized, stored, strict=True)
        }
        outputs = self.node.outputs
        if self.sized_by_data:
            outputs += (Tensor("length", DType.INT64, ()),)
        output_shape_hints = tuple(Tensor("template", DType.BOOL, (0,)) for _ in outputs)
        node = replace(
            self.node.rewired(constants), outputs=outputs, output_shape_hints=output_shape_hints
        )
        return self.engine(Graph((*self.passed, *output_shape_hints), outputs, (node,)))


def _constant_from_bytes(tensor: Tensor, shape: tuple[int, ...], data: bytes) -> Tensor:
    return reference.with_value(tensor, np.frombuffer(data, tensor.dtype.numpy).reshape(shape))
