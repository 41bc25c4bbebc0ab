"""Carries a gradient back through a graph that has run, to learn which errors matter.

It only weighs errors, so it may be rough: slopes are differences, and it stops at an operator
that has no rule. Training's exact derivatives would not serve: they are compiled for each shape
of input and refuse variables, while samples here have any length and language models keep caches.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roundel import reference
from roundel.ir import Array, DType, Graph, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.core.fused_activation import Activation, real_bounds
from roundel.ops.math.elementwise import Broadcasting
from roundel.ops.math.unary import Function
from roundel.ops.tensor.reshape_pad import Reshaping
from roundel.quantization.editing import option
from roundel.quantization.node_traits import computes_values

#: Of a value's magnitude: how far to either side its slope is taken.
_NUDGE = np.float32(0.01)


@dataclass(frozen=True)
class _Step:
    """One output of a node that has run, and that output's gradient."""

    node: Node
    inputs: list[Any]
    number: int
    output: Array
    gradient: Array

    def option(self, name: str) -> Any:
        return option(self.node, name)

    def evaluated(self, changed: Mapping[int, Array]) -> Array:
        """The output, with other values for the inputs at some places."""
        inputs = tuple(
            tensor and reference.with_value(tensor, np.asarray(changed.get(place, value)))
            for place, (tensor, value) in enumerate(zip(self.node.inputs, self.inputs, strict=True))
        )
        return reference.evaluate(replace(self.node, inputs=inputs))[self.number]


#: Gives the gradient of the input at a place, perhaps as it is broadcast, or None.
_Rule = Callable[[_Step, int], Array | None]


def gradients(
    graph: Graph, values: Mapping[Tensor, Array], seeds: Mapping[Tensor, Array]
) -> Iterator[tuple[Node, Array]]:
    """Each node that the seeds depend on, last first, with the gradient before its activation.

    `values` holds the inputs and all that is computed from them.
    """
    waiting = dict(seeds)
    for node in reversed(graph.nodes):
        for number, output in enumerate(node.outputs):
            if (gradient := waiting.pop(output, None)) is None:
                continue
            gradient = _before_activation(node, values[output], gradient)
            yield node, gradient
            inputs = [tensor and values.get(tensor, tensor.value) for tensor in node.inputs]
            is_known = sum(value is not None for value in inputs) == len(node.operands)
            if not (is_known and gradient.size and (rule := _rule_for(node))):
                continue
            step = _Step(node, inputs, number, values[output], gradient)
            for place, tensor in enumerate(node.inputs):
                if tensor is None or tensor not in values or tensor.dtype is not DType.FLOAT32:
                    continue
                if (found := rule(step, place)) is not None:
                    found = _summed_to(found, values[tensor].shape)
                    waiting[tensor] = waiting[tensor] + found if tensor in waiting else found


def _before_activation(node: Node, output: Array, gradient: Array) -> Array:
    activation = Activation(option(node, "fused_activation_function") or 0)
    if activation is Activation.TANH:
        return np.asarray(gradient * (1 - np.square(output)))
    if activation in (Activation.NONE, Activation.SIGN_BIT):
        return gradient
    low, high = real_bounds(activation)
    return np.asarray(gradient * ((low < output) & (output < high)))


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != gradient.shape[axis])
    return np.asarray(gradient.sum(axis=axes) if axes else gradient).reshape(shape)


def _rule_for(node: Node) -> _Rule | None:
    declaration = declaration_of(node)
    if node.op in _RULES:
        return _RULES[node.op]
    if issubclass(declaration, Reshaping):
        return lambda step, place: step.gradient.reshape(step.inputs[place].shape)
    if not computes_values(node):
        return _moved
    return _by_difference if issubclass(declaration, Function | Broadcasting) else None


def _by_difference(step: _Step, place: int) -> Array:
    x = step.inputs[place]
    nudge = _NUDGE * np.abs(x) + np.float32(1e-20)
    rise = step.evaluated({place: x + nudge}) - step.evaluated({place: x - nudge})
    return np.asarray(step.gradient * np.where(np.isfinite(rise), rise, 0) / (2 * nudge))


def _moved(step: _Step, place: int) -> Array | None:
    """Moves the elements' numbers as the node moves the elements."""
    x = step.inputs[place]
    if x.size >= 1 << 24:
        return None
    floats = {n: v for n, v in enumerate(step.inputs) if v is not None and v.dtype == np.float32}
    numbers = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    sources = step.evaluated({n: np.zeros_like(v) for n, v in floats.items()} | {place: numbers})
    sums = np.bincount(sources.astype(np.intp).ravel(), step.gradient.ravel(), x.size + 1)
    return sums[1:].astype(np.float32).reshape(x.shape)


def _fully_connected(step: _Step, place: int) -> Array | None:
    x, weights = step.inputs[:2]
    rows = step.gradient.reshape(-1, len(weights))
    return None if place else np.asarray(rows @ weights).reshape(x.shape)


def _batch_matmul(step: _Step, place: int) -> Array:
    flips = step.option("adjoint_lhs"), step.option("adjoint_rhs")
    lhs, rhs = (x.mT if flip else x for x, flip in zip(step.inputs, flips, strict=True))
    found: Array = lhs.mT @ step.gradient if place else step.gradient @ rhs.mT
    return found.mT if flips[place] else found


def _softmax(step: _Step, _: int) -> Array:
    mean = np.vecdot(step.gradient, step.output)[..., np.newaxis]
    return np.asarray((step.gradient - mean) * step.output * np.float32(step.option("beta")))


def _rms_norm(step: _Step, place: int) -> Array | None:
    x, gamma = step.inputs
    squares = np.square(x).mean(axis=-1, keepdims=True) + np.float32(step.option("epsilon"))
    scaled = step.gradient * gamma.reshape(-1)
    along = (scaled * x).mean(axis=-1, keepdims=True)
    return None if place else np.asarray((scaled - x * (along / squares)) / np.sqrt(squares))


def _rope(step: _Step, place: int) -> Array | None:
    """A rotation's transpose turns the other way."""
    return None if place else step.evaluated({0: step.gradient, 1: -step.inputs[1]})


def _sum(step: _Step, _: int) -> Array:
    x, axes = step.inputs
    summed = {axis % x.ndim for axis in axes.ravel().tolist()}
    kept = [1 if axis in summed else length for axis, length in enumerate(x.shape)]
    return np.broadcast_to(step.gradient.reshape(kept), x.shape)


def _select(step: _Step, place: int) -> Array:
    return np.asarray(step.gradient * (step.inputs[0] == (place == 1)))


_RULES: dict[str, _Rule] = {
    "ADD": lambda step, _: step.gradient,
    "SUB": lambda step, place: -step.gradient if place else step.gradient,
    "MUL": lambda step, place: step.gradient * step.inputs[1 - place],
    "DIV": lambda step, place: step.gradient / step.inputs[1] * (-step.output if place else 1),
    "LOGISTIC": lambda step, _: step.gradient * step.output * (1 - step.output),
    "TRANSPOSE": lambda step, _: step.gradient.transpose(
        np.argsort(step.inputs[1] % step.output.ndim)
    ),
    "SUM": _sum,
    "MEAN": lambda step, _: _sum(step, 0) * (step.output.size / max(step.inputs[0].size, 1)),
    "SELECT_V2": _select,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "SOFTMAX": _softmax,
    "RMS_NORM": _rms_norm,
    "ROPE": _rope,
}
