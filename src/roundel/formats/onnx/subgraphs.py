"""IF and WHILE from Python functions. What those read from outside becomes an argument."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import concat, count_to, cut, fill, scalar
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.values import builder_of, symbolic_elements
from roundel.ir import Dim, DType, Graph, Node, Tensor
from roundel.ir.analysis import live_nodes
from roundel.ops import make_node
from roundel.ops.core.builder import Value, int32s
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import InferredShape


class Step(NamedTuple):
    """What one turn of a loop gives."""

    state: Sequence[Value]
    #: Values that are stacked along a new first axis.
    emitted: Sequence[Value] = ()
    #: Whether there is to be another turn, if the loop has a condition.
    goes_on: Value | None = None


class _Body(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Value]) -> "_Body":
        tensors = tuple(value.tensor for value in outputs)
        return cls(live_nodes(nodes, tensors), tensors)

    @property
    def reads(self) -> list[Tensor]:
        """The tensors that it neither writes nor holds."""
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
    return [mine if mine == theirs else None for mine, theirs in zip(a.shape, b.shape, strict=True)]


def _placeholder(builder: OnnxBuilder, dtype: DType, shape: InferredShape) -> Value:
    return Value(builder, builder.tensor(builder.fresh_name("carried"), dtype, shape))


def branch(condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
    builder, bodies = builder_of(condition), []
    for arm in arms:
        with builder.nested() as nodes:
            bodies.append(_Body.of(nodes, arm()))
    then, otherwise = bodies
    arguments = list(dict.fromkeys([*then.reads, *otherwise.reads]))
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
    turn: Callable[[Value, Sequence[Value]], Step],
    state: Sequence[Value],
    count: Value,
    condition: Value | None = None,
) -> tuple[list[Value], list[Value]]:
    """Takes `count` turns, an int32 scalar, or fewer if a condition ends them.

    A turn gets its number and the state. Returns the last state, and the stacks.
    """
    builder = builder_of(count)
    started = [
        count.coerce(0),
        scalar(condition) if condition else count.coerce(np.array(True)),
        *state,
    ]
    shapes: list[InferredShape] = [value.shape for value in started]
    (turns,) = symbolic_elements(count)
    if condition is None and turns is None:
        count = count.maximum(0)
        (turns,) = count_to(count).shape
    while True:
        with builder.nested() as nodes:
            carried = [
                _placeholder(builder, v.dtype, s) for v, s in zip(started, shapes, strict=True)
            ]
            index, goes_on, *before = carried
            step = turn(index, before)
            after = [index + 1, scalar(step.goes_on or goes_on), *step.state]
            relaxed = [
                [
                    None if None in pair else pair[0]
                    for pair in zip(shape, _common_shape(a, b), strict=True)
                ]
                for shape, a, b in zip(shapes, carried, after, strict=True)
            ]
            is_settled = list(map(list, shapes)) == relaxed
            for value in step.emitted if is_settled else ():
                stack, grown = _stacked(value, index, None if condition else turns)
                carried.append(stack)
                after.append(grown)
            body = _Body.of(nodes, after)
        if is_settled:
            break
        shapes = list(relaxed)
    # LiteRT cannot pass an empty constant in, so a stack that grows starts with a row to spare.
    rows: Dim = 1 if condition or turns is None else turns
    started += [fill(value.coerce(0), [rows, *value.shape]) for value in step.emitted]
    shapes += [[None if condition else rows, *value.shape] for value in step.emitted]
    results = _add_while(body, carried, started, shapes, count)
    final, stacks = results[2 : 2 + len(state)], results[2 + len(state) :]
    return final, [cut(stack, {0: slice(1, None)}) if condition else stack for stack in stacks]


def _stacked(value: Value, index: Value, turns: Dim | None) -> tuple[Value, Value]:
    """A stack before and after a turn. One whose final length is known is written in place."""
    stack = _placeholder(builder_of(value), value.dtype, [turns, *value.shape])
    if turns is None:
        return stack, concat([stack, value.expand_dims(0)], 0)
    corner = index * int32s([1, *[0] * value.rank])
    if turns == 0:
        return stack, stack
    return stack, stack.apply("DYNAMIC_UPDATE_SLICE", value.expand_dims(0), corner)


def _add_while(
    body: _Body,
    carried: Sequence[Value],
    started: Sequence[Value],
    shapes: Sequence[InferredShape],
    count: Value,
) -> list[Value]:
    builder = builder_of(count)
    with builder.nested() as nodes:
        test = _Body.of(nodes, [(carried[0] < count) & carried[1]])
    own = [value.tensor for value in carried]
    outer = [tensor for tensor in dict.fromkeys([*test.reads, *body.reads]) if tensor not in own]
    body = body._replace(outputs=(*body.outputs, *outer))
    results = [_placeholder(builder, t.dtype, shape) for t, shape in zip(own, shapes, strict=True)]
    builder.nodes.append(
        make_node(
            "WHILE",
            [*(value.tensor for value in started), *outer],
            *(value.tensor for value in results),
            *(replace(tensor, name=builder.fresh_name("unchanged")) for tensor in outer),
            cond_subgraph_index=test.add_to(builder, "condition", [*own, *outer]),
            body_subgraph_index=body.add_to(builder, "body", [*own, *outer]),
        )
    )
    return results
