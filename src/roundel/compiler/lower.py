"""Lowers each fused group to kernels, which make one step of the program.

IF, WHILE and CALL are inlined: they become branches and loops around their subgraphs' steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from roundel.compiler.fusion import Group, fuse
from roundel.compiler.memory.buffer_assignment import Placement, assign_buffers
from roundel.compiler.patterns.operator_graph import FusedOp
from roundel.compiler.program import Port, StepInfo
from roundel.ir import DType, Graph, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ir.dims import product, size_hint, symbols_in
from roundel.kernels.control import Branch, Failing, Part, ReadFlag, Tree, While
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.layout import FillBorder
from roundel.kernels.lowering import LoweringContext
from roundel.kernels.lowering.registry import expression_of, lower_operator
from roundel.kernels.map import Map
from roundel.kernels.view import NeedsStaticShapeError, View
from roundel.lang.targets import Target
from roundel.ops.control import control_flow
from roundel.ops.math.reduction import Reduction
from roundel.ops.math.top_k import ArgMinMax, TopK
from roundel.ops.nn.pooling import Pooling

_REDUCING = Pooling, Reduction, ArgMinMax, TopK
#: What a step costs however small it is, in the units of `StepInfo.work`.
_STEP_OVERHEAD = 64


@dataclass(frozen=True)
class LoweredStep:
    """The kernels of one fused group or chain, with any loops and branches around them."""

    info: StepInfo
    actions: Sequence[Nested]
    #: The tensor whose buffer the step fills, if it could take over that of an input.
    written: Tensor | None = None


Nested: TypeAlias = Tree[Kernel | Failing | Part | LoweredStep]


class Lowering:
    """Lowers one graph to steps. `outer` maps a subgraph's inputs to its caller's buffers."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        layouts: Placement | None = None,
        outer: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        graph = remove_dead_nodes(graph)
        input_symbols = symbols_in(dim for tensor in graph.inputs for dim in tensor.shape)
        used_symbols = symbols_in(d for n in graph.nodes for t in n.outputs for d in t.shape)
        if not used_symbols <= input_symbols:
            raise NeedsStaticShapeError
        self.graph, self.target = graph, target
        self.groups = fuse(graph, target)
        self.placement = assign_buffers(graph, self.groups, target, layouts, outer or {})
        self.steps = [step for group in self.groups if (step := self._lower(group))]

    @property
    def outputs(self) -> list[View]:
        return list(map(self.placement.view, self.graph.outputs))

    def _lower(self, group: Group) -> LoweredStep | None:
        if isinstance(group.main, control_flow.ControlFlow):
            return LoweredStep(_describe(group), self._control(group.main))
        return lower(group, self.placement, self.target)

    def _inner(self, graph: Graph, arguments: Sequence[Tensor]) -> Lowering:
        outer = dict(zip(graph.inputs, map(self.placement.storage_of, arguments), strict=True))
        return Lowering(graph, self.target, self.placement, outer)

    def _call(self, graph: Graph, op: control_flow.If | control_flow.CallGraph) -> list[Nested]:
        inner = self._inner(graph, op.arguments)
        return [*inner.steps, *_copies(inner.outputs, list(map(self.placement.view, op.outputs)))]

    def _control(self, op: control_flow.ControlFlow) -> list[Nested]:
        graphs, view = op.node.subgraphs, self.placement.view
        if isinstance(op, control_flow.CallGraph):
            return self._call(graphs[0], op)
        if isinstance(op, control_flow.If):
            return [Branch(ReadFlag(view(op.condition)), *(self._call(g, op) for g in graphs))]
        if isinstance(op, control_flow.While):
            return self._loop(op)
        assert isinstance(op, control_flow.CallOnce) and op.done
        first: list[Nested] = [*self._inner(graphs[0], ()).steps, Copy.filling(view(op.done), True)]
        return [Branch(ReadFlag(view(op.done)), [], first)]

    def _loop(self, op: control_flow.While) -> list[Nested]:
        """Lowers a WHILE, whose outputs hold the loop-carried values.

        A value that the body passes through unchanged is read where it is.
        """
        condition, body = op.node.subgraphs
        ends = zip(op.values, op.outputs, body.inputs, body.outputs, strict=True)
        current = [first if before is after else output for first, output, before, after in ends]
        test, iteration = self._inner(condition, current), self._inner(body, current)
        initial, outputs, carried = (
            list(map(self.placement.view, tensors)) for tensors in (op.values, op.outputs, current)
        )
        steps = *test.steps, *iteration.steps
        work = _STEP_OVERHEAD + sum(size_hint(step.info.work) + _STEP_OVERHEAD for step in steps)
        loop_body: list[Nested] = [*iteration.steps, *_copies(iteration.outputs, carried)]
        return [
            *_copies(initial, outputs),
            While(test.steps, ReadFlag(test.outputs[0]), loop_body, work),
        ]


def _copies(sources: Sequence[View], destinations: Sequence[View]) -> list[Kernel]:
    """Returns a parallel copy: a source that is also a destination is saved first."""
    pairs = zip(sources, destinations, strict=True)
    moves = [(a, b) for a, b in pairs if a.buffer is not b.buffer and 0 not in b.shape]
    overwritten = {destination.buffer for _, destination in moves}
    saved = {a: View.scratch(a.dtype, a.shape) for a, _ in moves if a.buffer in overwritten}
    return [Copy.of(a, b) for a, b in (*saved.items(), *((saved.get(a, a), b) for a, b in moves))]


def lower(group: Group, placement: Placement, target: Target) -> LoweredStep | None:
    """Returns the step for a group, or None if its outputs are empty or only alias its input."""
    input_buffers = set(map(placement.storage_of, group.inputs))
    is_no_op = all(
        0 in t.shape or (placement.storage_of(t) in input_buffers and not group.tail)
        for t in group.outputs
    )
    if is_no_op and not any(t.is_variable and 0 not in t.shape for t in group.inputs):
        return None

    def view(tensor: Tensor) -> View:
        return placement.view(group.pad.x if group.pad and tensor is group.pad.output else tensor)

    def make_epilogue(expression: Expression) -> Epilogue:
        known = {group.main.output: expression} if group.main else {}
        for op in group.tail:
            operands = (known[t] if t in known else view(t) for t in op.node.operands)
            expression = known[op.output] = expression_of(op, target, *operands)
        return Epilogue.of(view(group.outputs[0]), expression)

    if group.main:
        context = LoweringContext(target, view, make_epilogue, group.padding)
        actions = list(lower_operator(group.main, context))
    else:
        mapped = Map.by_image_rows if target.options.minimize_ram else Map.in_full_vectors
        actions = [mapped(make_epilogue(view(group.outputs[0])))]
    actions += [FillBorder.of(v) for v in map(view, group.outputs) if not v.border.is_empty]
    written = placement.storage_of(group.outputs[0]) if len(group.outputs) == 1 else None
    return LoweredStep(
        _describe(group), actions, None if written and written.is_variable else written
    )


def _describe(group: Group) -> StepInfo:
    main = group.main or group.tail[0]
    label = str(main.anchor.node if isinstance(main, FusedOp) else main.node)
    shown = next(iter((*group.outputs, *group.inputs)), Tensor("", DType.BOOL, ()))
    names = tuple(op.name for op in group.operators)
    multiplied = next((t.dtype for t in main.node.operands if t.rank > 1), shown.dtype)
    reduced = product(main.x.shape) if isinstance(main, _REDUCING) else 0
    return StepInfo(
        label, main.node.origin, names, Port.of(shown), main.macs(), multiplied, reduced
    )


class LoweredGraph(NamedTuple):
    inputs: Sequence[Tensor]
    #: Each output has a buffer of its own.
    outputs: Sequence[Tensor]
    steps: Sequence[LoweredStep]
    placement: Placement


def lower_graph(graph: Graph, target: Target) -> LoweredGraph:
    lowering = Lowering(graph, target)
    steps, placement = lowering.steps, lowering.placement
    unclaimed = {tensor for group in lowering.groups for tensor in group.outputs}
    outputs: list[Tensor] = []
    for tensor in graph.outputs:
        outputs.append(tensor if tensor in unclaimed else replace(tensor, data=None))
        if tensor not in unclaimed and 0 not in tensor.shape:
            steps.append(_copy_out(tensor, outputs[-1], placement))
        unclaimed.discard(tensor)
    return LoweredGraph(graph.inputs, outputs, steps, placement)


def _copy_out(source: Tensor, output: Tensor, placement: Placement) -> LoweredStep:
    """Returns a copy for an output that is also an input, a constant or another output."""
    step = StepInfo(f"output {output.name!r}", None, ("copy",), Port.of(output), 0, output.dtype)
    return LoweredStep(step, [Copy.of(placement.view(source), View.dense(output))], output)
