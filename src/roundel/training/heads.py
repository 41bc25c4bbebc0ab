"""Finds the final activation and the channel axis of each of a model's outputs.

Both are found by forward dataflow analysis. Axes count from the end here, so that they hold with
or without a batch axis.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from roundel.ir import Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import Operator, bind
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.traits import ActivationKind
from roundel.ops.math.elementwise import Add, Broadcasting, Mul
from roundel.ops.math.logic import Maximum, SelectV2
from roundel.ops.math.reduction import Reduction, Sum
from roundel.ops.nn.matmul import MatrixProduct
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.concat import ConcatBase
from roundel.ops.tensor.gather import EmbeddingLookup, Gather
from roundel.ops.tensor.reshape import Reshaping, Transpose

#: A sentinel axis: the layer has one channel, which needs no axis of its own.
_ONE_CHANNEL = 0
#: A cubic resize adds so many taps to its first.
_MAX_ADDED_TAPS = 3


_NEVER_NEGATIVE = (ActivationKind.SOFTMAX, ActivationKind.LOGISTIC, ActivationKind.RECTIFIER)


class Head(NamedTuple):
    """One output of a model."""

    name: str
    #: The shape of one sample.
    shape: tuple[int, ...]
    #: The rank of the output as the model has it, with any batch axis.
    rank: int
    activation: ActivationKind
    #: The axis of the last softmax or of the last layer's channels, if it can be followed.
    channel_axis: int | None
    has_one_channel: bool

    @property
    def long_axes(self) -> list[int]:
        """The axes longer than 1, which could hold classes."""
        return [axis for axis in range(-len(self.shape), 0) if self.shape[axis] > 1]

    @property
    def is_normalized(self) -> bool:
        return self.activation in (ActivationKind.SOFTMAX, ActivationKind.LOG_SOFTMAX)


def find_heads(graph: Graph, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[Head]:
    """Analyzes a straight-line graph, given the name and sample shape of each output."""
    producers = UseDef.of(graph).producers
    # Only tensors that depend on the inputs have entries.
    activations = dict.fromkeys(graph.inputs, ActivationKind.LINEAR)
    axes: dict[Tensor, int | None] = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if not activations.keys().isdisjoint(node.operands):
            op = bind(node)
            for output in node.outputs:
                activations[output] = _final_activation(op, activations, producers)
                axes[output] = _channel_axis(op, output, axes)
    heads = []
    for output, name, shape in zip(graph.outputs, names, shapes, strict=True):
        axis = axes.get(output)
        within_sample = axis if axis and -axis <= len(shape) else None
        activation = activations.get(output, ActivationKind.LINEAR)
        heads.append(
            Head(name, shape, output.rank, activation, within_sample, axis == _ONE_CHANNEL)
        )
    return heads


def _final_activation(
    op: Operator, activations: Mapping[Tensor, ActivationKind], producers: Mapping[Tensor, Node]
) -> ActivationKind:
    if op.activation_kind:
        return op.activation_kind
    if isinstance(op, Activated) and op.fused_activation_function:
        is_signed = op.fused_activation_function in (Activation.TANH, Activation.RELU_N1_TO_1)
        return ActivationKind.TANH if is_signed else ActivationKind.RECTIFIER
    operands = op.node.operands
    sources = op.sources if isinstance(op, DataMovement) else operands
    if interpolated := _interpolated(op, producers):
        return activations.get(interpolated, ActivationKind.LINEAR)
    found = {activations[t] for t in sources if t in activations} or {ActivationKind.LINEAR}
    if len(found) > 1:
        is_mixed = isinstance(op, ConcatBase) and not found.isdisjoint(_NEVER_NEGATIVE)
        return ActivationKind.RECTIFIER if is_mixed else ActivationKind.LINEAR
    (activation,) = found
    scalars = [t.value.item() for t in operands if t.size == 1 and t.value is not None]
    if (
        isinstance(op, Maximum)
        and activation is ActivationKind.LINEAR
        and scalars
        and scalars[0] >= 0
    ):
        return ActivationKind.RECTIFIER
    if isinstance(op, Mul) and activation in _NEVER_NEGATIVE and scalars and scalars[0] > 0:
        return activation if scalars[0] == 1 else ActivationKind.RECTIFIER
    return activation if op.keeps_range else ActivationKind.LINEAR


def _interpolated(op: Operator, producers: Mapping[Tensor, Node]) -> Tensor | None:
    """Returns what is resized, if the operator sums the weighted taps of a decomposed resize."""
    if isinstance(op, Sum):
        return _tap_source(op.x, producers)
    taps: list[Tensor] = []
    rest = op.outputs[0]
    while rest in producers and producers[rest].op == Add.name and len(taps) < _MAX_ADDED_TAPS:
        rest, tap = producers[rest].operands
        taps.append(tap)
    sources = {_tap_source(tap, producers) for tap in (*taps, rest)}
    return sources.pop() if taps and len(sources) == 1 else None


def _tap_source(weighted: Tensor, producers: Mapping[Tensor, Node]) -> Tensor | None:
    """Returns x, if the tensor is a GATHER of x times constants."""
    tensor = weighted
    for kind in (SelectV2, Mul):
        if tensor in producers and producers[tensor].op == kind.name:
            computed = [t for t in producers[tensor].operands if t in producers]
            tensor = computed[0] if len(computed) == 1 else tensor
    is_gathered = tensor in producers and producers[tensor].op == Gather.name
    return producers[tensor].operands[0] if is_gathered and tensor is not weighted else None


def _channel_axis(op: Operator, output: Tensor, axes: Mapping[Tensor, int | None]) -> int | None:
    axis = _new_channel_axis(op, axes)
    if axis is not None and -axis <= output.rank:
        return axis if output.static_shape[axis] > 1 else _ONE_CHANNEL
    if isinstance(op, MatrixProduct):
        return None
    known = {t: axis for t in op.node.operands if (axis := axes.get(t)) is not None}
    found = {moved_axis(op, t, axis, output) for t, axis in known.items() if axis != _ONE_CHANNEL}
    if found:
        return found.pop() if len(found) == 1 else None
    # Single channels that are joined or broadcast may have become several.
    grows = isinstance(op, ConcatBase | Broadcasting) and not any(
        t.size == output.size for t in known
    )
    return _ONE_CHANNEL if known and not grows else None


def _new_channel_axis(op: Operator, axes: Mapping[Tensor, int | None]) -> int | None:
    """Returns the channel axis that a layer creates. A matrix product's is that of its weights."""
    if isinstance(op, MatrixProduct):
        return -1 if op.rhs not in axes else -2 if op.lhs not in axes else None
    is_embedding = isinstance(op, Gather | EmbeddingLookup) and op.params not in axes
    return -1 if is_embedding or op.defines_channels else None


def moved_axis(op: Operator, source: Tensor, axis: int, output: Tensor) -> int | None:
    """Maps an operand's axis to the output's, or to None if it is merged, split or reduced."""
    before, after, index = source.static_shape, output.static_shape, source.rank + axis
    if isinstance(op, Transpose):
        return op.order.index(index) - output.rank
    if isinstance(op, Reduction):
        if index in op.reduced_axes:
            return None
        dropped = sum(reduced > index for reduced in op.reduced_axes)
        return axis if output.rank == source.rank else axis + dropped
    if isinstance(op, Gather) and source is op.params and index != op.indexed_axes.start:
        return axis if index > op.indexed_axes.start else index - output.rank
    same_size = [a for a in range(-output.rank, 0) if after[a] == before[axis]]
    if isinstance(op, Reshaping):
        return next((a for a in same_size if prod(after[a:]) == prod(before[axis:])), None)
    if isinstance(op, Broadcasting) or output.rank == source.rank:
        return axis if after[axis] > 1 else None
    return same_size[0] if len(same_size) == 1 else None
