"""Calls a converter with its inputs in the types that it takes, and casts its results back."""

from collections.abc import Sequence

from roundel.formats.onnx.control.sequences import Item, as_tensor
from roundel.formats.onnx.float_types import as_double, folded_in_float64, is_double, narrowed
from roundel.formats.onnx.quantized_values import with_scales
from roundel.formats.onnx.registry import Converter, OnnxNode
from roundel.ir import DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

#: These take a float64 constant as it is, and decide for themselves what their result stands for.
_TAKES_FLOAT64 = ("BitCast", "Cast", "CastLike", "Identity")


def plain(item: Item) -> Item:
    """Returns an item as a subgraph or a custom operator takes it: without float64 or scales."""
    return with_scales(narrowed(item), None) if isinstance(item, Value) else item


def convert(converter: Converter, node: OnnxNode, inputs: Sequence[Item | None]) -> Sequence[Item]:
    def prepared(item: Item) -> Item:
        if converter.takes_sequences and not isinstance(item, Value):
            return item
        value = as_tensor(item) if node.op in _TAKES_FLOAT64 else narrowed(as_tensor(item))
        if value.dtype in converter.widening:
            return value.astype(converter.widening[value.dtype])
        return value if converter.takes_scales else with_scales(value, None)

    tensors = [item if isinstance(item, Value) else None for item in inputs]
    returned = folded_in_float64(node.op, tensors) or converter.convert(
        node, *(item and prepared(item) for item in inputs)
    )
    outputs = returned if isinstance(returned, Sequence) else [returned]
    expect(len(outputs) >= node.output_count, f"has more than its {len(outputs)} outputs")
    has_doubles = node.op not in _TAKES_FLOAT64 and any(map(is_double, filter(None, tensors)))
    narrow = tensors[0].dtype if tensors and tensors[0] else None

    def restored(value: Value) -> Value:
        if narrow and value.dtype is converter.widening.get(narrow):
            return value.astype(narrow)
        return as_double(value) if has_doubles and value.dtype is DType.FLOAT32 else value

    return [restored(item) if isinstance(item, Value) else item for item in outputs]
