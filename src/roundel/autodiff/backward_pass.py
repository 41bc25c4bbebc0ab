"""Computes the gradients of a model's activations in NumPy, from the values of a forward pass.

The backward graph comes from `reverse_mode.gradients`. It is traced once with symbolic shapes, so
that it serves samples of any length. Where a rule needs static shapes, it is traced for each
sample's own. It is interpreted rather than compiled, since it runs only a few hundred times and
compiling would pack a second copy of the weights.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from roundel import reference
from roundel.autodiff.reverse_mode import gradients
from roundel.errors import RoundelError
from roundel.ir import Array, Model, Node, Tensor
from roundel.ir.analysis import UseDef, has_side_effects, live_nodes
from roundel.ops import declaration_of
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.fused_activation import Activated
from roundel.ops.core.linking import link
from roundel.ops.core.value import Value, clip_vjp
from roundel.passes.simplify import infer_computed_shapes

#: An integer vector of at most this size may be a shape or axes, which a rule needs as a constant.
_MAX_SHAPE_OPERAND = 8
_MAX_STATIC_TRACES = 64


class BackwardPass:
    """Gives the gradients of some of the main graph's nodes, before their fused activations.

    `recorded` are the tensors whose values `run` will get: all that those nodes, and the nodes
    after them, read and write. `seeded` are the outputs from which the gradients start. The
    gradients of any further `tensors` are given too, as far as they can be.
    """

    def __init__(
        self,
        model: Model,
        nodes: Iterable[Node],
        recorded: Sequence[Tensor],
        seeded: Sequence[Tensor],
        tensors: Iterable[Tensor] = (),
    ) -> None:
        self._tensors = list(tensors)
        self._graph, self._recorded, self._seeded = link(model), recorded, seeded
        producers = UseDef.of(self._graph).producers
        #: The linked node for each one's output. Linking makes a fused TANH a node of its own.
        self._layers: dict[Tensor, Node] = {}
        for node in nodes:
            if linked := producers.get(node.outputs[0]):
                is_split = linked.op != node.op
                self._layers[node.outputs[0]] = (
                    producers[linked.operands[0]] if is_split else linked
                )
        self._symbolic_trace = self._trace_symbolically()
        self._static_traces: dict[object, _BackwardGraph] = {}

    def run(
        self, values: Mapping[Tensor, Array], seeds: Mapping[Tensor, Array]
    ) -> tuple[dict[Tensor, Array], list[str]]:
        """Returns gradients by the nodes' outputs, and a message for each place that blocks one."""
        trace = self._symbolic_trace
        # A RESHAPE cannot infer a symbolic dimension from an empty tensor.
        if trace is None or any(value.size == 0 for value in values.values()):
            trace = self._trace_for(values)
        return trace.run(values, seeds), trace.blocked

    def _trace_symbolically(self) -> "_BackwardGraph | None":
        with suppress(RoundelError, ShapeUndecidedError):
            shaped = infer_computed_shapes(self._graph, None).tensors
            if all(tensor in shaped or tensor in self._graph.inputs for tensor in self._recorded):
                trace = self._trace(shaped)
                return None if trace.blocked else trace
        return None

    def _trace_for(self, values: Mapping[Tensor, Array]) -> "_BackwardGraph":
        def is_shape_operand(value: Array) -> bool:
            return value.dtype.kind == "i" and value.ndim <= 1 and value.size <= _MAX_SHAPE_OPERAND

        key = tuple((v.shape, v.tobytes() if is_shape_operand(v) else b"") for v in values.values())
        if trace := self._static_traces.get(key):
            return trace
        shaped = {
            tensor: reference.with_value(tensor, value.copy())
            if is_shape_operand(value)
            else replace(tensor, shape=value.shape)
            for tensor, value in values.items()
        }
        for output, layer in self._layers.items():
            if output in shaped and layer.outputs[0] not in shaped:
                shaped[layer.outputs[0]] = replace(layer.outputs[0], shape=shaped[output].shape)
        trace = self._trace(shaped)
        if len(self._static_traces) < _MAX_STATIC_TRACES:
            self._static_traces[key] = trace
        return trace

    def _trace(self, shaped: Mapping[Tensor, Tensor]) -> "_BackwardGraph":
        """Builds the backward graph, with each tensor replaced by its copy in `shaped`."""
        builder = GraphBuilder("backward", require_shapes=True)
        forward = [node.rewired(shaped) for node in self._graph.nodes]
        inputs = {shaped.get(tensor, tensor): tensor for tensor in self._recorded}
        for tensor in inputs:
            builder.note_symbols(tensor)
        seeds = {t: replace(shaped.get(t, t), data=None) for t in self._seeded}
        layers = {
            shaped.get(layer.outputs[0], layer.outputs[0]): (output, layer)
            for output, layer in self._layers.items()
        }
        others = {shaped.get(tensor, tensor): tensor for tensor in self._tensors}
        blocked: list[str] = []
        results = {}
        for source, gradient in gradients(
            builder,
            {shaped.get(tensor, tensor): builder.value(seed) for tensor, seed in seeds.items()},
            list(others | layers),
            nodes=forward,
            on_blocked=lambda error: blocked.append(error.problem),
        ):
            if source in layers:
                output, layer = layers[source]
                results[output] = _before_activation(layer, builder.value(source), gradient).tensor
            else:
                results.setdefault(others[source], gradient.tensor)
        # A forward node runs again only if the backward graph needs a value that was not recorded.
        unrecorded = [
            node
            for node in forward
            if not has_side_effects(node)
            and not any(t in inputs or t.is_constant for t in node.outputs)
        ]
        return _BackwardGraph([*unrecorded, *builder.nodes], inputs, seeds, results, blocked)


def _before_activation(layer: Node, output: Value, gradient: Value) -> Value:
    operator = declaration_of(layer)(layer)
    if isinstance(operator, Activated):
        return clip_vjp(gradient, output, *operator.bounds)
    return gradient


class _BackwardGraph:
    """The live nodes of one trace, with an interpreter that frees each value at its last use."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Mapping[Tensor, Tensor],
        seeds: Mapping[Tensor, Tensor],
        results: Mapping[Tensor, Tensor],
        blocked: list[str],
    ) -> None:
        """`inputs` maps traced tensors to the model's. `seeds` and `results` map the other way."""
        self._inputs, self._seeds, self.blocked = inputs, seeds, blocked
        nodes = live_nodes(nodes, results.values())
        self._constants = {t: t.value for node in nodes for t in node.operands if t.is_constant}
        available = {*inputs, *seeds.values(), *self._constants}
        for node in nodes:
            if available.issuperset(node.operands):
                available.update(node.outputs)
        self._results = {output: t for output, t in results.items() if t in available}
        for output in results.keys() - self._results.keys():
            blocked.append(f"the gradient of tensor {output.name!r} depends on a variable's state")
        nodes = live_nodes(nodes, self._results.values())
        last_use = {tensor: node for node in nodes for tensor in node.operands}
        for tensor in self._results.values():
            last_use.pop(tensor, None)
        self._steps = [
            (node, _float32_kernel(node), {t for t in node.operands if last_use.get(t) is node})
            for node in nodes
        ]

    def run(
        self, values: Mapping[Tensor, Array], seeds: Mapping[Tensor, Array]
    ) -> dict[Tensor, Array]:
        live: dict[Tensor, Any] = {traced: values[own] for traced, own in self._inputs.items()}
        live |= {traced: seeds[own] for own, traced in self._seeds.items()} | self._constants
        for node, kernel, last_used in self._steps:
            if kernel:
                live[node.outputs[0]] = kernel(*[live[tensor] for tensor in node.operands])
            else:
                bound = {t: reference.with_value(t, np.asarray(live[t])) for t in node.operands}
                outputs = reference.evaluate(node.rewired(bound))
                live.update(zip(node.outputs, outputs, strict=True))
            for tensor in last_used:
                del live[tensor]
        return {output: np.asarray(live[tensor]) for output, tensor in self._results.items()}


def _float32_kernel(node: Node) -> Callable[..., Any] | None:
    """Returns a NumPy function for the operators that make up most of a backward graph.

    The reference interpreter runs all others. It would give the same values for these, but it
    checks the node again on each call and works in float64, which is several times slower.
    """
    options = node.options.fields if node.options else {}
    if options.get("fused_activation_function") or any(t.is_quantized for t in node.operands):
        return None
    if node.op == "BATCH_MATMUL":
        return partial(_matmul, options["adjoint_lhs"], options["adjoint_rhs"])
    if node.op == "SUM":
        return partial(_reduce, np.sum, options["keep_dims"])
    if node.op == "MEAN":
        return partial(_reduce, np.mean, options["keep_dims"])
    if node.op == "DIV" and node.outputs[0].dtype.numpy.kind != "f":
        return None
    return _NUMPY_FUNCTIONS.get(node.op) if node.op != "RESHAPE" or node.operands[1:] else None


def _matmul(transpose_a: bool, transpose_b: bool, a: Array, b: Array) -> Any:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _reduce(function: Callable[..., Any], keepdims: bool, x: Array, axes: Array) -> Any:
    return function(x, tuple({axis % x.ndim for axis in axes.flat}), x.dtype, keepdims=keepdims)


def _flip(x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(axes.flat))


_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "NEG": np.negative,
    "EXP": np.exp,
    "LESS": np.less,
    "GREATER": np.greater,
    "SELECT_V2": np.where,
    "RESHAPE": np.reshape,
    "TRANSPOSE": np.transpose,
    "BROADCAST_TO": np.broadcast_to,
    "REVERSE_V2": _flip,
}
