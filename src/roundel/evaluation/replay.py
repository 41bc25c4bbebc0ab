"""Observes the tensors inside subgraphs, by running loops and branches again a step at a time.

A compiled graph gives the operands of its control-flow nodes as extra outputs. Each subgraph is
compiled alone with its tensors as outputs, and Python drives it from those operands. The values go
into reservoirs of a fixed size, so memory does not grow with the steps.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from roundel.evaluation.subgraphs import (
    activations,
    arguments_of,
    callees,
    is_replayable,
)
from roundel.formats.flatbuffer.calls import called_graphs
from roundel.ir import Array, Dim, Model, Node, Shape, Signature, Symbol, Tensor
from roundel.ir.analysis import downstream
from roundel.ir.state import State
from roundel.ops import declaration_of
from roundel.ops.control.control_flow import If, While
from roundel.ops.core.traits import ValueFlow
from roundel.runtime.probe_session import ProbeSession
from roundel.runtime.session import Session

_RESERVOIR_BYTES = 256 << 10
#: About what an array costs besides its elements.
_ARRAY_BYTES = 128


class Reservoir:
    """Keeps evenly spaced values of a tensor that is computed many times, and its extremes."""

    def __init__(self) -> None:
        self._kept: list[Array] = []
        self._pending: list[Array] = []
        self._pending_bytes = self._seen = 0
        self._stride = 1
        self._extremes: list[Array] = []

    def add(self, value: Array) -> None:
        if value.size:
            self._pending.append(value)
            self._pending_bytes += value.nbytes + _ARRAY_BYTES
            if self._pending_bytes > _RESERVOIR_BYTES:
                self._thin_out()

    def _thin_out(self) -> None:
        flat = np.concatenate([*self._pending, *self._extremes], axis=None)
        self._extremes = [flat.min(), flat.max()]
        self._kept += self._pending[-self._seen % self._stride :: self._stride]
        self._seen += len(self._pending)
        self._pending, self._pending_bytes = [], 0
        while sum(value.nbytes + _ARRAY_BYTES for value in self._kept[1:]) > _RESERVOIR_BYTES:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def values(self, tensor: Tensor) -> Array:
        """Returns the values joined on their first axis, with the true extremes among them."""
        if not self._kept and len(self._pending) <= 1:
            return self._pending[0] if self._pending else np.empty(0, tensor.dtype.numpy)
        self._thin_out()
        shape = self._kept[-1].shape[1:]
        joined = np.concatenate([np.atleast_1d(v) for v in self._kept if v.shape[1:] == shape])
        flat = joined.reshape(-1)
        flat[[flat.argmin(), flat.argmax()]] = self._extremes
        return np.asarray(flat.reshape(joined.shape))


Reservoirs = Mapping[Tensor, Reservoir]


class GraphRunner:
    """Runs one of a model's graphs, and records the `wanted` tensors in it and in its subgraphs.

    `results` are the tensors whose values the caller needs, and `hidden` those that the caller
    records itself. An entry point has a `state`, and a subgraph has none.
    """

    def __init__(
        self,
        model: Model,
        index: int,
        wanted: Collection[Tensor],
        results: Sequence[Tensor],
        state: State | None = None,
        hidden: Collection[Tensor] = (),
        session_type: type[Session] = ProbeSession,
    ) -> None:
        self._session_type = session_type
        self._model, self._index, self._state = model, index, state
        self.graph = graph = model.graphs[index]
        self._recorded = [t for t in activations(graph) if t in wanted and t not in hidden]
        self._replays = [
            _Replay(model, node, wanted)
            for node in graph.nodes
            if wanted and is_replayable(model, node) and _holds_any(model, node, wanted)
        ]
        ports = (t for replay in self._replays for t in (*replay.node.operands, *replay.results))
        needed = dict.fromkeys([*results, *self._recorded, *ports])
        # A subgraph runs at every step, so it does not copy its inputs out.
        given = set(() if state else graph.inputs)
        self._computed = tuple(tensor for tensor in needed if tensor not in given)
        self._sessions: dict[tuple[Shape, ...], Session] = {}
        self._latest: tuple[list[tuple[int, ...]], Session] | None = None

    @property
    def records(self) -> bool:
        return bool(self._recorded or self._replays)

    def compile(self) -> None:
        """Compiles an entry point now, so that no sample is blamed for a fault of the model."""
        self._compiled(tuple(tensor.shape for tensor in self.graph.inputs))

    def run(self, inputs: Sequence[Array], reservoirs: Reservoirs) -> dict[Tensor, Array]:
        """Returns values by their tensors, among which are the `results`."""
        values = dict(zip(self.graph.inputs, inputs, strict=False))
        values.update(zip(self._computed, self._session(inputs).run(*inputs), strict=True))
        for tensor in self._recorded:
            reservoirs[tensor].add(values[tensor])
        for replay in self._replays:
            replay.run(values, reservoirs)
        return values

    def _session(self, inputs: Sequence[Array]) -> Session:
        actual = [array.shape for array in inputs]
        if (latest := self._latest) and latest[0] == actual:
            return latest[1]
        declared = tuple(tensor.shape for tensor in self.graph.inputs)
        shapes = declared if self._state else _admitting(declared, actual)
        session = self._compiled(shapes)
        self._latest = actual, session
        return session

    def _compiled(self, shapes: tuple[Shape, ...]) -> Session:
        if shapes not in self._sessions:
            graph = replace(self.graph, outputs=self._computed)
            pairs = zip(graph.inputs, shapes, strict=True)
            graph = graph.rewired({t: replace(t, shape=s) for t, s in pairs if s != t.shape})
            graphs = list(self._model.graphs)
            graphs[self._index] = graph
            entry = Signature("probe", self._index, (), ())
            self._sessions[shapes] = self._session_type(
                Model(tuple(graphs), signatures=(entry,) if self._index else ()),
                signature=entry.key if self._index else None,
                state=self._state,
            )
        return self._sessions[shapes]


def _admitting(declared: Sequence[Shape], actual: Sequence[tuple[int, ...]]) -> tuple[Shape, ...]:
    """Returns input shapes that admit the actual ones, since a subgraph's own need not be true."""
    symbols: dict[object, Dim] = {}

    def admitting(dim: Dim | None, length: int, place: tuple[int, int]) -> Dim:
        if isinstance(dim, int) and dim == length:
            return dim
        key = place if dim is None or isinstance(dim, int) else (dim, length)
        return symbols.setdefault(key, Symbol(f"carried{len(symbols)}").dim)

    return tuple(
        tuple(
            admitting(shape[axis] if len(shape) == len(lengths) else None, length, (number, axis))
            for axis, length in enumerate(lengths)
        )
        for number, (shape, lengths) in enumerate(zip(declared, actual, strict=True))
    )


def _holds_any(model: Model, node: Node, wanted: Collection[Tensor]) -> bool:
    graphs = (model.graphs[index] for index in called_graphs(model, [node]))
    return any(tensor in wanted for graph in graphs for tensor in graph.tensors)


class _Replay:
    """Runs a control-flow node's subgraphs again, from its operands."""

    def __init__(self, model: Model, node: Node, wanted: Collection[Tensor]) -> None:
        self.node, numbers = node, callees(node)
        #: For the tensors that are not read at every step, the node's results that stand for them.
        self._stand_ins: dict[Tensor, Tensor] = {}
        #: The loop variables that the steps need, by position.
        self._carried: dict[int, Tensor] = {}
        results: list[Sequence[Tensor]] = [() for _ in numbers]
        if node.op == While.name:
            self._divide_loop_variables(model, wanted)
            results = [model.graphs[numbers[0]].outputs, list(self._carried.values())]
        self.results = list(dict.fromkeys(self._stand_ins.values()))
        self._runners = [
            GraphRunner(model, number, wanted, needed, hidden=self._stand_ins)
            for number, needed in zip(numbers, results, strict=True)
        ]

    def _divide_loop_variables(self, model: Model, wanted: Collection[Tensor]) -> None:
        """Leaves out invariants and stacks of outputs, whose copies would take quadratic time."""
        condition, body = (model.graphs[number] for number in callees(self.node))
        tested = {*condition.outputs, *(t for node in condition.nodes for t in node.operands)}
        for place, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True)):
            reached = downstream(body, [before]) if before is not after else {before}
            only_collects = (
                condition.inputs[place] not in tested
                and after in reached
                and sum(tensor in reached for tensor in body.outputs) == 1
                and all(
                    declaration_of(node).value_flow is not ValueFlow.COMPUTED
                    for node in body.nodes
                    if not reached.isdisjoint(node.outputs)
                )
            )
            if before is after or only_collects:
                hidden = filter(wanted.__contains__, [*reached, condition.inputs[place]])
                self._stand_ins |= dict.fromkeys(hidden, self.node.outputs[place])
            else:
                self._carried[place] = after

    def run(self, values: Mapping[Tensor, Array], reservoirs: Reservoirs) -> None:
        arguments = [values[tensor] for tensor in arguments_of(self.node)]
        if self.node.op != While.name:
            is_second = self.node.op == If.name and not values[self.node.operands[0]].item()
            if self._runners[is_second].records:
                self._runners[is_second].run(arguments, reservoirs)
            return
        condition, body = self._runners
        while condition.run(arguments, reservoirs)[condition.graph.outputs[0]].item():
            after = body.run(arguments, reservoirs)
            for place, tensor in self._carried.items():
                arguments[place] = after[tensor]
        for tensor, result in self._stand_ins.items():
            reservoirs[tensor].add(values[result])
