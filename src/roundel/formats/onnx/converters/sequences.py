"""Converts the operators on sequences and optionals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from roundel.formats.onnx.arrays import arange_to, concat, positions
from roundel.formats.onnx.control import sequences
from roundel.formats.onnx.control.carrying import Loop
from roundel.formats.onnx.control.sequences import (
    ABSENT,
    Item,
    Listed,
    Stacked,
    as_sequence,
    as_stacked,
    as_tensor,
)
from roundel.formats.onnx.converters.slicing import split
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import symbolic_elements
from roundel.ir import DType
from roundel.ir.dims import ceil_div, divide_exactly
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, int32s, where

#: A split into more pieces than this is only ever a stack.
_MAX_LISTED_PIECES = 256

_converts = partial(converts, widening={}, takes_sequences=True)


@_converts("SequenceEmpty", "SequenceConstruct")
def construct(node: OnnxNode, *elements: Item) -> Item:
    return Listed(tuple(map(as_tensor, elements)))


@_converts("SequenceInsert")
def insert(node: OnnxNode, sequence: Item, element: Item, position: Item | None = None) -> Item:
    if position is None:
        return sequences.appended(sequence, element)
    return sequences.inserted(as_sequence(sequence), as_tensor(element), as_tensor(position))


@_converts("SequenceErase")
def erase(node: OnnxNode, sequence: Item, position: Item | None = None) -> Item:
    at = as_tensor(position) if position else node.builder.value(int32s(-1))
    return sequences.erased(as_sequence(sequence), at)


@_converts("SequenceAt")
def element_at(node: OnnxNode, sequence: Item, position: Item) -> Value:
    return sequences.element_at(as_sequence(sequence), as_tensor(position))


@_converts("SequenceLength")
def length(node: OnnxNode, given: Item) -> Value:
    sequence = as_sequence(given)
    if isinstance(sequence, Listed):
        return node.builder.value(len(sequence.elements), DType.INT64)
    return sequence.length.astype(DType.INT64)


@_converts("ConcatFromSequence")
def concatenate(node: OnnxNode, given: Item) -> Value:
    sequence, axis = as_sequence(given), node["axis"]
    if isinstance(sequence, Listed) and sequence.elements:
        elements = sequence.elements
        return concat(
            [x.expand_dims(axis) for x in elements] if node["new_axis"] else elements, axis
        )
    whole = as_stacked(sequence)
    return whole.stacked().moveaxis(0, axis) if node["new_axis"] else whole.concatenated(axis)


@converts("SplitToSequence", widening={})
def split_to_sequence(node: OnnxNode, x: Value, sizes: Value | None = None) -> Item:
    axis = x.resolve_axis(node["axis"])
    if sizes and sizes.rank:
        return _pieces(node, x, axis, sizes.astype(DType.INT32))
    size = sizes.astype(DType.INT32) if sizes else x.coerce(int32s(1))
    (piece,), whole = symbolic_elements(size), x.shape[axis]
    expect(not isinstance(piece, int) or piece > 0, "the size of its pieces must be positive")
    count = divide_exactly(whole, piece) if isinstance(piece, int) else None
    if piece is None or count is None:
        total = node.builder.dim_value(whole)
        if isinstance(piece, int):
            numbers = positions(node.builder, ceil_div(whole, piece))
        else:
            numbers = arange_to((total + size - 1) / size)
        return _pieces(node, x, axis, (total - numbers * size).minimum(size))
    # PyTorch exports `unbind` with a size of 1, and onnxruntime then honours `keepdims`.
    drops_axis = piece == 1 and not node["keepdims"]
    grouped = x if drops_axis else x.reshape([*x.shape[:axis], count, piece, *x.shape[axis + 1 :]])
    stacked = Stacked.of(grouped.moveaxis(axis, 0))
    if not isinstance(count, int) or not 0 < count <= _MAX_LISTED_PIECES:
        return stacked
    return Listed(tuple(x.unstack(axis) if drops_axis else x.split(count, axis)), stacked)


def _pieces(node: OnnxNode, x: Value, axis: int, sizes: Value) -> Item:
    """Splits x into pieces of any sizes."""
    count = sizes.size
    if isinstance(count, int) and count <= _MAX_LISTED_PIECES:
        as_split = replace(node, attributes={"axis": axis, "num_outputs": count})
        return Listed(tuple(split(as_split, x, sizes) if count else ()))
    starts = sizes.apply("CUMSUM", int32s(0), exclusive=True).expand_dims(1)
    offsets, column = arange_to(sizes.reduce("REDUCE_MAX", 0).maximum(0)), sizes.expand_dims(1)
    padded = x.take(where(offsets < column, starts + offsets, 0), axis).moveaxis(axis, 0)
    is_split = x.coerce(np.arange(x.rank) == axis)
    element_shape = tuple(None if a == axis else dim for a, dim in enumerate(x.shape))
    return Stacked(
        padded, element_shape, where(is_split, column, node.builder.shape_value(x.shape))
    )


@_converts("SequenceMap")
def map_elements(node: OnnxNode, *inputs: Item) -> list[Item]:
    first, wanted = as_sequence(inputs[0]), node.output_count

    def step(index: Value, results: Sequence[Item]) -> tuple[list[Item], Value]:
        arguments = [
            x if isinstance(x, Value) else sequences.element_at(as_sequence(x), index)
            for x in inputs
        ]
        pairs = zip(results, node["body"](arguments)[:wanted], strict=True)
        return [sequences.appended(*pair) for pair in pairs], index.coerce(np.array(True))

    results: list[Item] = [Listed(())] * wanted
    if isinstance(first, Stacked):
        return Loop(node.builder, step, results, first.length).build()
    for index in range(len(first.elements)):
        results, _ = step(node.builder.value(int32s(index)), results)
    return results


@_converts("Optional")
def optional(node: OnnxNode, element: Item | None = None) -> Item:
    return element or ABSENT


@_converts("OptionalHasElement")
def has_element(node: OnnxNode, optional: Item | None = None) -> Value:
    return node.builder.value(np.array(optional not in (None, ABSENT)))


@_converts("OptionalGetElement")
def get_element(node: OnnxNode, optional: Item) -> Item:
    expect(optional is not ABSENT, "its optional is empty")
    return optional
