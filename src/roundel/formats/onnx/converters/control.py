"""Converts the control flow operators If, Loop and Scan."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import scalar
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.subgraphs import Iteration, branch, repeat
from roundel.ir import DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, int32s
from roundel.ops.numerics.fixed_point import INT32_MAX


@converts("If")
def conditional(node: OnnxNode, condition: Value) -> Sequence[Value]:
    then, otherwise = node["then_branch"], node["else_branch"]
    if condition.number is not None:
        outputs: list[Value] = (then if condition.number else otherwise)([])
        return outputs
    return branch(condition, lambda: then([]), lambda: otherwise([]))


class _EndsEarlyError(Exception):
    """A loop that was taken for a counted one has a body that may end it."""


@converts("Loop", widening={})
def loop(
    node: OnnxNode, count: Value | None = None, condition: Value | None = None, *state: Value
) -> list[Value]:
    expect(count or condition, "it has neither a count nor a condition, so never ends")
    true = node.builder.value(np.array(True))
    trip_count = (
        scalar(count).clip(0, INT32_MAX).astype(DType.INT32)
        if count
        else true.coerce(int32s(INT32_MAX))
    )

    def iterate(index: Value, before: Sequence[Value], *, is_counted: bool) -> Iteration:
        keep_going, *outputs = node["body"]([index.astype(DType.INT64), true, *before])
        if is_counted and condition and not keep_going.number:
            raise _EndsEarlyError
        return Iteration(
            outputs[: len(state)], outputs[len(state) :], None if is_counted else keep_going
        )

    # Exporters write a `for` with a condition that always holds. Its stacks need not grow.
    if count and (condition is None or condition.number):
        subgraphs = len(node.builder.subgraphs)
        try:
            final, stacks = repeat(partial(iterate, is_counted=True), state, trip_count)
            return [*final, *stacks]
        except _EndsEarlyError:
            del node.builder.subgraphs[subgraphs:]
    final, stacks = repeat(partial(iterate, is_counted=False), state, trip_count, condition)
    return [*final, *stacks]


@converts("Scan", widening={})
def scan(node: OnnxNode, *inputs: Value) -> list[Value]:
    if node.opset < 9:
        raise UnsupportedError(f"of opset {node.opset}")
    scanned = node["num_scan_inputs"]
    expect(0 < scanned <= len(inputs), f"it cannot scan {scanned} of {len(inputs)} inputs")
    state = inputs[:-scanned]

    def entry(name: str, number: int) -> int:
        return int(node[name][number]) if node.get(name) else 0

    def directed(x: Value, is_reversed: int) -> Value:
        return x.apply("REVERSE_V2", int32s([0])) if is_reversed else x

    sequences = [
        directed(x.moveaxis(entry("scan_input_axes", n), 0), entry("scan_input_directions", n))
        for n, x in enumerate(inputs[-scanned:])
    ]

    def iterate(index: Value, before: Sequence[Value]) -> Iteration:
        outputs = node["body"]([*before, *(sequence.take(index) for sequence in sequences)])
        return Iteration(outputs[: len(state)], outputs[len(state) :])

    final, stacks = repeat(iterate, state, node.builder.dim_value(sequences[0].shape[0]))
    return final + [
        directed(x, entry("scan_output_directions", n)).moveaxis(0, entry("scan_output_axes", n))
        for n, x in enumerate(stacks)
    ]
