"""Converts the control flow operators If, Loop and Scan."""

from collections.abc import Sequence
from itertools import starmap

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import scalar
from roundel.formats.onnx.control.carrying import Loop, conditional
from roundel.formats.onnx.control.sequences import (
    Item,
    Listed,
    appended,
    as_sequence,
    as_stacked,
    as_tensor,
)
from roundel.formats.onnx.control.subgraphs import Iteration, repeat
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, int32s
from roundel.ops.numerics.fixed_point import INT32_MAX


@converts("If", takes_sequences=True)
def if_then_else(node: OnnxNode, given: Item) -> Sequence[Item]:
    then, otherwise, condition = node["then_branch"], node["else_branch"], as_tensor(given)
    if condition.number is not None:
        outputs: list[Item] = (then if condition.number else otherwise)([])
        return outputs
    return conditional(condition, lambda: then([]), lambda: otherwise([]))


@converts("Loop", widening={}, takes_sequences=True)
def loop(
    node: OnnxNode, count: Item | None = None, condition: Item | None = None, *state: Item
) -> list[Item]:
    """A scan output is a sequence that each iteration appends to."""
    expect(count or condition, "it has neither a count nor a condition, so never ends")
    true, carried = node.builder.value(np.array(True)), len(state)
    scanned = [Listed(())] * (node.output_count - carried)

    def step(index: Value, before: Sequence[Item]) -> tuple[list[Item], Value]:
        keep_going, *outputs = node["body"]([index.astype(DType.INT64), true, *before[:carried]])
        expect(len(outputs) >= len(before), "its body has too few outputs")
        pairs = zip(before[carried:], outputs[carried:], strict=False)
        return [*outputs[:carried], *starmap(appended, pairs)], as_tensor(keep_going)

    limit = scalar(as_tensor(count)).clip(0, INT32_MAX).astype(DType.INT32) if count else None
    first_test = as_tensor(condition) if condition else None
    final = Loop(node.builder, step, [*state, *scanned], limit, first_test).build()
    return [*final[:carried], *(as_stacked(as_sequence(x)).stacked() for x in final[carried:])]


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
        slices = [sequence.take(index) for sequence in sequences]
        outputs = list(map(as_tensor, node["body"]([*before, *slices])))
        return Iteration(outputs[: len(state)], outputs[len(state) :])

    final, stacks = repeat(iterate, state, node.builder.dim_value(sequences[0].shape[0]))
    return final + [
        directed(x, entry("scan_output_directions", n)).moveaxis(0, entry("scan_output_axes", n))
        for n, x in enumerate(stacks)
    ]
