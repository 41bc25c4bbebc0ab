"""Builds IF and WHILE nodes by tracing Python functions.

A tensor that a body reads from outside becomes an argument (closure conversion). The shapes of a
loop's carried values are relaxed to a fixed point.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import arange_to, concat, fill, scalar
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.values import builder_of, producer_of, symbolic_elements
from roundel.ir import Dim, DType, Graph, Node, Tensor
from roundel.ir.analysis import live_nodes
from roundel.ir.dims import is_static, size_hint
from roundel.ops import OPERATORS, make_node
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.shape_values import is_shape_like
from roundel.ops.core.shapes import common_dims
from roundel.ops.core.value import Value, int32s, stack

#: The rows that a scan output starts with, if the loop's length is not known before it runs.
_FIRST_CAPACITY = 16
#: A loop copies each row of a scan output, which an unrolled one computes in its place. That is
#: worth so many nodes in all, if a row has so many elements.
_MAX_UNROLLED_NODES, _MIN_UNROLLED_ROW = 64, 4096


class RanksDifferError(UnsupportedError):
    """The branches of an If give values of different ranks."""

    def __init__(self, *, is_squeeze: bool = False) -> None:
        super().__init__("with a value whose rank is decided at run time")
        #: Whether the first branch does nothing but squeeze axes that the condition tests.
        self.is_squeeze = is_squeeze


class Iteration(NamedTuple):
    """The results of one iteration of a loop."""

    state: Sequence[Value]
    #: Values that are stacked along a new first axis.
    scan_outputs: Sequence[Value] = ()
    #: Whether there is to be another iteration, if the loop has a condition.
    keep_going: Value | None = None


class _Body(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Value]) -> "_Body":
        tensors = tuple(value.tensor for value in outputs)
        return cls(live_nodes(nodes, tensors), tensors)

    @property
    def free_variables(self) -> list[Tensor]:
        """The free variables: the tensors that the body reads but neither computes nor holds."""
        written = {tensor for node in self.nodes for tensor in node.outputs}
        read = [*(tensor for node in self.nodes for tensor in node.operands), *self.outputs]
        return [t for t in dict.fromkeys(read) if t not in written and t.data is None]

    def add_to(self, builder: OnnxBuilder, role: str, inputs: Sequence[Tensor]) -> int:
        """Returns the subgraph's number. LiteRT needs each new output written by a node."""
        nodes, outputs = list(self.nodes), list(self.outputs)
        written = {tensor for node in nodes for tensor in node.outputs}
        for position, tensor in enumerate(outputs):
            if tensor in written:
                written.remove(tensor)
            elif inputs[position : position + 1] != [tensor]:
                outputs[position] = replace(tensor, data=None)
                nodes.append(make_node("CAST", [tensor], outputs[position]))
        graph = Graph(tuple(inputs), tuple(outputs), tuple(nodes), builder.fresh_name(role))
        builder.subgraphs.append(graph)
        return len(builder.subgraphs)


def _common_shape(a: Value | Tensor, b: Value | Tensor) -> InferredShape:
    expect(a.dtype is b.dtype, f"a value is {a.dtype} in one subgraph and {b.dtype} in another")
    if a.rank != b.rank:
        raise UnsupportedError("with a value whose rank is decided at run time")
    return common_dims(a.shape, b.shape)


def _placeholder(builder: OnnxBuilder, dtype: DType, shape: InferredShape) -> Value:
    return Value(builder, builder.tensor(builder.fresh_name("carried"), dtype, shape))


def branch(
    condition: Value, *arms: Callable[[], Sequence[Value]], any_ranks: bool = False
) -> list[Value]:
    """Adds an IF. With `any_ranks`, an output whose rank varies declares the first arm's."""
    builder, bodies = builder_of(condition), []
    for arm in arms:
        with builder.nested() as nodes:
            bodies.append(_Body.of(nodes, arm()))
    then, otherwise = bodies
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    if not any_ranks and any(a.rank != b.rank for a, b in pairs):
        raise RanksDifferError(is_squeeze=_is_optional_squeeze(condition, then, otherwise))
    arguments = list(dict.fromkeys([*then.free_variables, *otherwise.free_variables]))
    outputs = [
        _placeholder(builder, a.dtype, _common_shape(a, b) if a.rank == b.rank else [None] * a.rank)
        for a, b in pairs
    ]
    builder.nodes.append(
        make_node(
            "IF",
            [condition.tensor, *arguments],
            *(value.tensor for value in outputs),
            then_subgraph_index=then.add_to(builder, "then", arguments),
            else_subgraph_index=otherwise.add_to(builder, "else", arguments),
        )
    )
    return outputs


def _is_optional_squeeze(condition: Value, then: _Body, otherwise: _Body) -> bool:
    """Recognizes `if x.shape[axis] == 1: x = squeeze(x, axis)`, as PyTorch exports `squeeze`."""
    test = producer_of(condition)
    if [node.op for node in then.nodes] != ["SQUEEZE"] or not test or test.op != "EQUAL":
        return False
    squeeze = then.nodes[0]
    x = squeeze.operands[0]
    if then.outputs != squeeze.outputs or otherwise.outputs != (x,):
        return False
    if not all(map(is_shape_like, test.operands)):
        return False
    compared = {
        dim for t in test.operands for dim in symbolic_elements(Value(condition.builder, t))
    }
    assert squeeze.options is not None
    return compared == {1, *(x.shape[axis] for axis in squeeze.options.fields["squeeze_dims"])}


def repeat(
    iterate: Callable[[Value, Sequence[Value]], Iteration],
    state: Sequence[Value],
    count: Value,
    condition: Value | None = None,
) -> tuple[list[Value], list[Value]]:
    """Adds a loop of `count` iterations, an int32 scalar, or fewer if a condition ends it.

    `iterate` gets the index and the state. Returns the last state, and the scan outputs. Each
    iteration writes one row of these, which an engine can do in place.
    """
    builder = builder_of(count)
    initial = [
        count.coerce(0),
        scalar(condition) if condition else count.coerce(np.array(True)),
        *state,
    ]
    shapes: list[InferredShape] = [value.shape for value in initial]
    (trip_count,) = symbolic_elements(count)
    if condition is None and trip_count is None:
        count = count.maximum(0)
        (trip_count,) = arange_to(count).shape
    while True:
        with builder.nested() as nodes:
            carried = [
                _placeholder(builder, v.dtype, s) for v, s in zip(initial, shapes, strict=True)
            ]
            index, keep_going, *before = carried
            step = iterate(index, before)
            after = [index, scalar(step.keep_going or keep_going), *step.state]
            relaxed = [
                common_dims(shape, _common_shape(a, b))
                for shape, a, b in zip(shapes, carried, after, strict=True)
            ]
            has_converged = shapes == relaxed
            for value in step.scan_outputs if has_converged else ():
                stack_before, stack_after = _stacked(
                    value, index, None if condition else trip_count
                )
                carried.append(stack_before)
                after.append(stack_after)
            # Once nothing else needs the index, it can be incremented in place.
            body = _Body.of(nodes, [index + 1, *after[1:]])
        if has_converged:
            break
        shapes = list(relaxed)
    if (
        condition is None
        and isinstance(trip_count, int)
        and _is_worth_unrolling(body, step, trip_count)
    ):
        return unroll(builder, iterate, state, trip_count)
    rows: Dim = _FIRST_CAPACITY // 2 if condition or trip_count is None else trip_count
    first_stack = len(initial)
    initial += [fill(value.coerce(0), [rows, *value.shape]) for value in step.scan_outputs]
    shapes += [[None if condition else rows, *value.shape] for value in step.scan_outputs]
    if condition and step.scan_outputs:
        results = _add_growing_while(body, carried, initial, shapes, count, first_stack)
    else:
        results = _add_while(body, carried, initial, shapes, count)
    return results[2:first_stack], results[first_stack:]


def _is_worth_unrolling(body: _Body, step: Iteration, steps: int) -> bool:
    """Checks for a few short iterations that stack large rows, and are pure and static."""
    if not 0 < steps * len(body.nodes) <= _MAX_UNROLLED_NODES:
        return False
    kinds = [OPERATORS.get(node.kind) for node in body.nodes]
    is_pure = all(kind and not (kind.state_inputs or kind.subgraph_options) for kind in kinds)
    is_fixed = all(is_static(t.shape) for node in body.nodes for t in node.outputs)
    rows = (size_hint(value.tensor.size) for value in step.scan_outputs)
    return is_pure and is_fixed and any(size >= _MIN_UNROLLED_ROW for size in rows)


def unroll(
    builder: OnnxBuilder,
    iterate: Callable[[Value, Sequence[Value]], Iteration],
    state: Sequence[Value],
    steps: int,
) -> tuple[list[Value], list[Value]]:
    """Does what `repeat` does, by adding the nodes of each of one or more iterations."""
    rows = []
    for index in range(steps):
        state, scan_outputs, _ = iterate(builder.value(index, DType.INT32), state)
        rows.append(scan_outputs)
    return list(state), [stack(values, 0) for values in zip(*rows, strict=True)]


def _stacked(value: Value, index: Value, rows: Dim | None) -> tuple[Value, Value]:
    """Returns a stack before and after an iteration."""
    before = _placeholder(builder_of(value), value.dtype, [rows, *value.shape])
    if rows == 0:
        return before, before
    corner = index * int32s([1, *[0] * value.rank])
    return before, before.apply("DYNAMIC_UPDATE_SLICE", value.expand_dims(0), corner)


def _add_growing_while(
    body: _Body,
    carried: Sequence[Value],
    initial: Sequence[Value],
    shapes: Sequence[InferredShape],
    count: Value,
    first_stack: int,
) -> list[Value]:
    """Adds a loop that may end at any time, so that its stacks have to grow as it runs.

    An outer loop doubles them, and an inner one runs the body until they are full. That copies
    each row a constant number of times on average.
    """
    builder = builder_of(count)
    with builder.nested() as nodes:
        outer = [_placeholder(builder, v.dtype, s) for v, s in zip(initial, shapes, strict=True)]
        doubled = [concat([rows, rows], 0) for rows in outer[first_stack:]]
        limit = count.minimum(doubled[0].runtime_shape().take(0))
        filled = _add_while(body, carried, [*outer[:first_stack], *doubled], shapes, limit)
        outer_body = _Body.of(nodes, filled)
    results = _add_while(outer_body, outer, initial, shapes, count)
    stacks = [_first_rows(rows, results[0]) for rows in results[first_stack:]]
    return [*results[:first_stack], *stacks]


def _first_rows(x: Value, count: Value) -> Value:
    sizes = concat([count.reshape([1]), count.coerce(int32s([-1] * (x.rank - 1)))], 0)
    return x.apply("SLICE", int32s([0] * x.rank), sizes, shape=[None, *x.shape[1:]])


def _add_while(
    body: _Body,
    carried: Sequence[Value],
    initial: Sequence[Value],
    shapes: Sequence[InferredShape],
    count: Value,
) -> list[Value]:
    builder = builder_of(count)
    with builder.nested() as nodes:
        test = _Body.of(nodes, [(carried[0] < count) & carried[1]])
    loop_variables = [value.tensor for value in carried]
    outer = [
        tensor
        for tensor in dict.fromkeys([*test.free_variables, *body.free_variables])
        if tensor not in loop_variables
    ]
    body = body._replace(outputs=(*body.outputs, *outer))
    results = [
        _placeholder(builder, t.dtype, shape)
        for t, shape in zip(loop_variables, shapes, strict=True)
    ]
    builder.nodes.append(
        make_node(
            "WHILE",
            [*(value.tensor for value in initial), *outer],
            *(value.tensor for value in results),
            *(replace(tensor, name=builder.fresh_name("unchanged")) for tensor in outer),
            cond_subgraph_index=test.add_to(builder, "condition", [*loop_variables, *outer]),
            body_subgraph_index=body.add_to(builder, "body", [*loop_variables, *outer]),
        )
    )
    return results
