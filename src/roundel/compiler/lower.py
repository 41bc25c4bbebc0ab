"""Lowers each fused group to kernels, which make one step of the program.

IF, WHILE and CALL are inlined: they become branches and loops around their subgraphs' steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from roundel.compiler.fusion import Group, fuse
from roundel.compiler.memory.buffer_assignment import Placement, assign_buffers
from roundel.compiler.patterns.operator_graph import FusedOp
from roundel.compiler.program import Port, StepInfo
from roundel.compiler.shape_actions import Bind, Check, Load, Reserve, ShapeAction
from roundel.ir import Dim, DType, Graph, Symbol, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ir.dims import as_symbol, free_symbols, is_static, product, size_hint
from roundel.ir.guards import Guard
from roundel.kernels.control import Branch, Failing, Part, ReadFlag, Tree, While, leaves
from roundel.kernels.copy import Copy
from roundel.kernels.creation import WriteShape
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.layout import FillBorder
from roundel.kernels.lowering import RULES, LoweringContext
from roundel.kernels.lowering.registry import expression_of, lower_operator
from roundel.kernels.map import Map
from roundel.kernels.recurrent.state_product import flip_parity
from roundel.kernels.view import NeedsStaticShapeError, View
from roundel.lang.targets import Target
from roundel.ops import Operator
from roundel.ops.control import control_flow
from roundel.ops.control.dimensions import ReadDims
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


Nested: TypeAlias = Tree[Kernel | Failing | Part | ShapeAction | LoweredStep]


class Lowering:
    """Lowers one graph to steps.

    `known` has the symbols that have values on entry. `outer` maps a subgraph's inputs to its
    caller's buffers. The body of a loop gets `parity`, which alternates between 0 and 1.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        known: Iterable[Symbol],
        caller: Placement | None = None,
        outer: Mapping[Tensor, Tensor] | None = None,
        parity: View | None = None,
        *,
        in_slices: bool = False,
    ) -> None:
        self.graph = graph = remove_dead_nodes(graph)
        self.target, self._parity = target, parity
        self.groups = fuse(graph, target)
        self.placement = assign_buffers(
            graph,
            self.groups,
            target,
            caller,
            outer or {},
            is_loop_body=parity is not None,
            in_slices=in_slices,
        )
        #: The symbols that this graph and its subgraphs give values.
        self.bound_symbols: list[Symbol] = []
        self._known, self._unchecked = set(known), list(graph.guards)
        #: The buffers of the inputs are the caller's to fill.
        self._written = set(map(self.placement.storage_of, graph.inputs))
        self.steps = self._checks()
        for group in self.groups:
            self.steps += self._lower(group)
        self.steps += self._write_dims(self.outputs)

    @property
    def outputs(self) -> list[View]:
        return list(map(self.placement.view, self.graph.outputs))

    def _lower(self, group: Group) -> list[LoweredStep]:
        main = group.main
        bound = [binding.symbol for binding in main.node.binds] if main else []
        self.bound_symbols += bound
        self._require_known((dim for tensor in group.outputs for dim in tensor.shape), bound)
        step: LoweredStep | None
        if isinstance(main, control_flow.ControlFlow):
            step = LoweredStep(_describe(group), self._control(main))
        elif isinstance(main, ReadDims):
            elements = self.placement.view(main.x).reshaped([main.x.size])
            loads = [Load(s, elements.at(position)) for s, _, position in main.node.binds]
            step = LoweredStep(_describe(group), loads)
        else:
            step = lower(group, self.placement, self.target, self._parity)
        steps = [step] if step else []
        arguments = list(map(self.placement.storage_of, group.inputs))
        if any(tensor.symbolic_value is not None for tensor in arguments):
            steps = [
                *self._write_dims(v for v in _views_of(steps) if v.buffer in arguments),
                *steps,
            ]
        self._known.update(bound)
        return [*steps, *(self._checks() if bound else [])]

    def _checks(self) -> list[LoweredStep]:
        """Returns a step for the guards that can now be checked, before anything relies on them."""
        ready = [guard for guard in self._unchecked if free_symbols(guard.operands) <= self._known]
        if not ready:
            return []
        self._unchecked = [guard for guard in self._unchecked if guard not in ready]
        info = StepInfo("guards", None, ("guards",), Port("", DType.BOOL, ()), 0, DType.BOOL)
        return [LoweredStep(info, list(map(Check, ready)))]

    def _write_dims(self, views: Iterable[View]) -> list[LoweredStep]:
        """Returns steps that fill the symbolic tensors among these, which have no producer.

        Most only give shapes, and so are never read.
        """
        steps = []
        for tensor in dict.fromkeys(view.buffer for view in views):
            assert isinstance(tensor, Tensor)
            if tensor.symbolic_value is not None and tensor not in self._written:
                self._require_known(tensor.symbolic_value)
                self._written.add(tensor)
                info = StepInfo(str(tensor), None, ("SHAPE",), Port.of(tensor), 0, tensor.dtype)
                kernel = WriteShape(tensor.symbolic_value, View.dense(tensor))
                steps.append(LoweredStep(info, [kernel]))
        return steps

    def _require_known(self, dims: Iterable[Dim], binding: Iterable[Symbol] = ()) -> None:
        if free_symbols(dims).difference(self._known, binding):
            raise NeedsStaticShapeError

    def _lower_subgraph(
        self,
        graph: Graph,
        arguments: Sequence[Tensor],
        known: Iterable[Symbol] = (),
        parity: View | None = None,
        destinations: Mapping[Tensor, Tensor] | None = None,
    ) -> Lowering:
        outer = dict(zip(graph.inputs, map(self.placement.storage_of, arguments), strict=True))
        outer |= destinations or {}
        inner = Lowering(
            graph, self.target, self._known.union(known), self.placement, outer, parity
        )
        self.bound_symbols += inner.bound_symbols
        return inner

    def _destinations(self, graph: Graph, op: Operator) -> dict[Tensor, Tensor]:
        """Returns the caller's buffer for each result that a subgraph can compute straight into."""
        plain = (node for node in graph.nodes if not (node.subgraphs or node.touches_state))
        computed = {tensor for node in plain for tensor in node.outputs}
        return {
            result: self.placement.storage_of(output)
            for result, output in zip(graph.outputs, op.outputs, strict=True)
            if result in computed and result.shape == output.shape and is_static(output.shape)
            if not self.target.options.minimize_ram
        }

    def _call(self, graph: Graph, op: control_flow.If | control_flow.CallGraph) -> list[Nested]:
        inner = self._lower_subgraph(
            graph, op.arguments, destinations=self._destinations(graph, op)
        )
        results = inner.outputs
        sizes = [(symbol, results[output].shape[axis]) for symbol, output, axis in op.node.binds]
        copies = _copies(results, list(map(self.placement.view, op.outputs)))
        return [*inner.steps, *copies, *_bind(sizes)]

    def _control(self, op: control_flow.ControlFlow) -> list[Nested]:
        graphs, view = op.node.subgraphs, self.placement.view
        if isinstance(op, control_flow.CallGraph):
            return self._call(graphs[0], op)
        if isinstance(op, control_flow.If):
            return [Branch(ReadFlag(view(op.condition)), *(self._call(g, op) for g in graphs))]
        if isinstance(op, control_flow.While):
            return self._loop(op)
        assert isinstance(op, control_flow.CallOnce) and op.done
        first: list[Nested] = [
            *self._lower_subgraph(graphs[0], ()).steps,
            Copy.filling(view(op.done), True),
        ]
        return [Branch(ReadFlag(view(op.done)), [], first)]

    def _loop(self, op: control_flow.While) -> list[Nested]:
        """Lowers a WHILE, whose outputs hold the loop-carried values.

        A value that the body passes through unchanged is read where it is. A size that changes is
        a symbol in the subgraphs' inputs, which each iteration binds anew.
        """
        condition, body = op.node.subgraphs
        changing = {
            symbol: (output, axis)
            for _, output, axis in op.node.binds
            if (symbol := as_symbol(body.inputs[output].shape[axis]))
        }
        self.bound_symbols += changing

        def carry(sources: Sequence[View], destinations: Sequence[View]) -> list[Nested]:
            sizes = [(s, sources[output].shape[axis]) for s, (output, axis) in changing.items()]
            return [*_copies(sources, destinations), *_bind(sizes)]

        ends = zip(op.values, op.outputs, body.inputs, body.outputs, strict=True)
        current = [first if before is after else output for first, output, before, after in ends]
        test = self._lower_subgraph(condition, current, changing)
        parity = View.scratch(DType.INT32, ())
        iteration = self._lower_subgraph(body, current, changing, parity)
        initial, outputs, carried = (
            list(map(self.placement.view, tensors)) for tensors in (op.values, op.outputs, current)
        )
        steps = *test.steps, *iteration.steps
        work = _STEP_OVERHEAD + sum(size_hint(step.info.work) + _STEP_OVERHEAD for step in steps)
        loop_body: list[Nested] = [*iteration.steps, *carry(iteration.outputs, carried)]
        final = [
            (symbol, body.inputs[output].shape[axis]) for symbol, output, axis in op.node.binds
        ]
        setup = carry(initial, outputs)
        if parity in _views_of(iteration.steps):
            setup.append(Copy.filling(parity, 0))
            loop_body += flip_parity(parity)
        return [
            *setup,
            While(test.steps, ReadFlag(test.outputs[0]), loop_body, work),
            *_bind(final),
        ]


def _bind(values: Sequence[tuple[Symbol, Dim]]) -> list[Bind]:
    return [Bind(tuple(values))] if values else []


def _views_of(actions: Sequence[Nested]) -> Iterator[View]:
    for leaf in leaves(actions):
        yield from _views_of(leaf.actions) if isinstance(leaf, LoweredStep) else views_in(leaf)


def _copies(sources: Sequence[View], destinations: Sequence[View]) -> list[Nested]:
    """Returns a parallel copy: a source that is also a destination is saved first.

    A destination whose size depends on data takes the shape of its source.
    """
    pairs = zip(sources, destinations, strict=True)
    moves = [(a, b) for a, b in pairs if a.buffer is not b.buffer and 0 not in b.shape]
    overwritten = {destination.buffer for _, destination in moves}
    saved = {
        a: View.scratch(a.dtype, a.shape)
        for a, _ in moves
        if a.buffer in overwritten and 0 not in a.shape
    }
    actions: list[Nested] = [Copy.of(source, copy) for source, copy in saved.items()]
    for source, destination in moves:
        if not is_static(destination.shape):
            dense = View.scratch(destination.dtype, source.shape)
            destination = replace(dense, buffer=destination.buffer)
            actions.append(Reserve(destination, product(source.shape) * destination.element.bytes))
        if 0 not in source.shape:
            actions.append(Copy.of(saved.get(source, source), destination))
    return actions


def lower(
    group: Group, placement: Placement, target: Target, parity: View | None = None
) -> LoweredStep | None:
    """Returns the step for a group, or None if its outputs are empty or only alias its input."""
    input_buffers = set(map(placement.storage_of, group.inputs))
    is_in_place = not placement.overwriting.isdisjoint(group.outputs)
    is_no_op = all(
        0 in t.shape
        or (placement.storage_of(t) in input_buffers and not (group.tail or is_in_place))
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
        _require_constants(group.main)
        context = LoweringContext(target, view, make_epilogue, group.padding, parity)
        actions = list(lower_operator(group.main, context))
    else:
        mapped = Map.by_image_rows if target.options.minimize_ram else Map.in_full_vectors
        actions = [mapped(make_epilogue(view(group.outputs[0])))]
    actions += map(FillBorder.of, placement.bordered_images(group.outputs))
    if not actions and placement.slices:
        return None
    written = placement.storage_of(group.outputs[0]) if len(group.outputs) == 1 else None
    if written and (
        is_in_place or written.is_variable or placement.is_written_in_parts(group.outputs[0])
    ):
        written = None
    return LoweredStep(_describe(group), actions, written)


def _require_constants(op: Operator) -> None:
    """Raises if the operator's kernels need the value of an input that is symbolic."""
    rule = RULES[op.name]
    needed = [getattr(op, name) for name in rule.needs_values]
    unknown = [t for t in op.unknown_shape_inputs if t.symbolic_value is None or t in needed]
    if any(tensor in needed or not rule.shape_generic for tensor in unknown):
        raise NeedsStaticShapeError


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
    """A graph as a sequence of steps, with the buffers that their kernels touch."""

    inputs: Sequence[Tensor]
    #: Each output has a buffer of its own.
    outputs: Sequence[Tensor]
    steps: Sequence[LoweredStep]
    placement: Placement
    #: The guards that the inputs' shapes decide. The steps check the others.
    guards: tuple[Guard, ...] = ()
    #: The symbols that get their values in the run.
    bound_symbols: tuple[Symbol, ...] = ()


def lower_graph(
    graph: Graph, target: Target, input_symbols: Iterable[Symbol] = (), *, in_slices: bool = False
) -> LoweredGraph:
    """Lowers a model's main graph, and gives each of its outputs a buffer of its own.

    With `in_slices`, tensors may be stored as parts of others, which saves time but not RAM.
    """
    input_dims = (dim for tensor in graph.inputs for dim in tensor.shape)
    known = free_symbols(input_dims).union(input_symbols)
    guards = tuple(guard for guard in graph.guards if free_symbols(guard.operands) <= known)
    later = tuple(guard for guard in graph.guards if not free_symbols(guard.operands) <= known)
    lowering = Lowering(replace(graph, guards=later), target, known, in_slices=in_slices)
    steps, placement = lowering.steps, lowering.placement
    unclaimed = {tensor for group in lowering.groups for tensor in group.outputs}
    outputs: list[Tensor] = []
    for tensor in graph.outputs:
        if tensor in unclaimed:
            unclaimed.remove(tensor)
            outputs.append(tensor)
            continue
        outputs.append(replace(tensor, data=None, symbolic_value=None))
        if 0 not in tensor.shape:
            steps.append(_copy_out(tensor, outputs[-1], placement))
    bound = tuple(dict.fromkeys(lowering.bound_symbols))
    return LoweredGraph(graph.inputs, outputs, steps, placement, guards, bound)


def _copy_out(source: Tensor, output: Tensor, placement: Placement) -> LoweredStep:
    """Returns a copy for an output that is also an input, a constant or another output."""
    step = StepInfo(f"output {output.name!r}", None, ("copy",), Port.of(output), 0, output.dtype)
    return LoweredStep(step, [Copy.of(placement.view(source), View.dense(output))], output)
