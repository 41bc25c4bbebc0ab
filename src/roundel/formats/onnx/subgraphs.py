"""Builds IF and WHILE nodes by tracing Python functions.

A tensor that a body reads from outside becomes an argument (closure conversion). The shapes of a
loop's carried values are relaxed to a fixed point.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import arange_to, concat, fill, scalar, strided_slice
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.values import builder_of, symbolic_elements
from roundel.ir import Dim, DType, Graph, Node, Tensor
from roundel.ir.analysis import live_nodes
from roundel.ops import make_node
from roundel.ops.core.builder import Value, int32s
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import InferredShape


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
    return [
        a_dim if a_dim == b_dim else None for a_dim, b_dim in zip(a.shape, b.shape, strict=True)
    ]


def _placeholder(builder: OnnxBuilder, dtype: DType, shape: InferredShape) -> Value:
    return Value(builder, builder.tensor(builder.fresh_name("carried"), dtype, shape))


def branch(condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
    builder, bodies = builder_of(condition), []
    for arm in arms:
        with builder.nested() as nodes:
            bodies.append(_Body.of(nodes, arm()))
    then, otherwise = bodies
    arguments = list(dict.fromkeys([*then.free_variables, *otherwise.free_variables]))
    outputs = [
        _placeholder(builder, a.dtype, _common_shape(a, b))
        for a, b in zip(then.outputs, otherwise.outputs, strict=True)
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


def repeat(
    iterate: Callable[[Value, Sequence[Value]], Iteration],
    state: Sequence[Value],
    count: Value,
    condition: Value | None = None,
) -> tuple[list[Value], list[Value]]:
    """Adds a loop of `count` iterations, an int32 scalar, or fewer if a condition ends it.

    `iterate` gets the index and the state. Returns the last state, and the stacks.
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
            after = [index + 1, scalar(step.keep_going or keep_going), *step.state]
            relaxed = [
                [
                    None if None in pair else pair[0]
                    for pair in zip(shape, _common_shape(a, b), strict=True)
                ]
                for shape, a, b in zip(shapes, carried, after, strict=True)
            ]
            has_converged = list(map(list, shapes)) == relaxed
            for value in step.scan_outputs if has_converged else ():
                stack, grown = _stacked(value, index, None if condition else trip_count)
                carried.append(stack)
                after.append(grown)
            body = _Body.of(nodes, after)
        if has_converged:
            break
        shapes = list(relaxed)
    # LiteRT cannot pass an empty constant in, so a stack that grows starts with a row to spare.
    rows: Dim = 1 if condition or trip_count is None else trip_count
    initial += [fill(value.coerce(0), [rows, *value.shape]) for value in step.scan_outputs]
    shapes += [[None if condition else rows, *value.shape] for value in step.scan_outputs]
    results = _add_while(body, carried, initial, shapes, count)
    final, stacks = results[2 : 2 + len(state)], results[2 + len(state) :]
    return final, [
        strided_slice(stack, {0: slice(1, None)}) if condition else stack for stack in stacks
    ]


def _stacked(value: Value, index: Value, trip_count: Dim | None) -> tuple[Value, Value]:
    """Returns a stack before and after an iteration. One of known size is written in place."""
    stack = _placeholder(builder_of(value), value.dtype, [trip_count, *value.shape])
    if trip_count is None:
        return stack, concat([stack, value.expand_dims(0)], 0)
    corner = index * int32s([1, *[0] * value.rank])
    if trip_count == 0:
        return stack, stack
    return stack, stack.apply("DYNAMIC_UPDATE_SLICE", value.expand_dims(0), corner)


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
