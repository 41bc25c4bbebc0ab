"""Computes the version of each operator in a file, as LiteRT's `op_version.cc` defines it.

A runtime refuses a version that is newer than its kernel, which would otherwise misread the node.
A version that depends only on the first input's type is in the declaration's `tflite_versions`.
The rules here are those that also look at options, ranks or scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from roundel.formats.flatbuffer.dialect import Dialect
from roundel.ir import DType, Node, Tensor
from roundel.ops import declaration_of

F16, F32, F64 = DType.FLOAT16, DType.FLOAT32, DType.FLOAT64
I4, I8, I16, I32, I64 = DType.INT4, DType.INT8, DType.INT16, DType.INT32, DType.INT64
U8, U16, U32 = DType.UINT8, DType.UINT16, DType.UINT32
BOOL, STRING = DType.BOOL, DType.STRING

_ABSENT = Tensor("", DType.VARIANT, ())


class _Signature:
    """Exposes what a version depends on. The node need not be valid, so nothing here raises."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.options: Mapping[str, Any] = node.options.fields if node.options else {}
        self.x = self.input(0)
        self.output = node.outputs[0] if node.outputs else _ABSENT

    def input(self, number: int) -> Tensor:
        inputs = self.node.inputs
        return (inputs[number] if number < len(inputs) else None) or _ABSENT

    def type(self, number: int) -> DType:
        tensor = self.input(number)
        return tensor.file_dtype

    def has(self, option: str) -> bool:
        return bool(self.options.get(option))

    def is_layer(self, x: DType, weights: DType, weights_at: int = 1) -> bool:
        return (self.type(0), self.type(weights_at), self.output.dtype) == (x, weights, x)

    def has_channel_scales(self, axis: int) -> bool:
        weights = self.input(1)
        return weights.is_quantized and weights.shape[axis:][:1] == (weights.scales.size,)

    @property
    def broadcasts_over_four_axes(self) -> bool:
        other = self.input(1)
        return self.x.shape != other.shape and max(self.x.rank, other.rank) > 4

    def casts(self, *dtypes: DType) -> bool:
        return self.type(0) in dtypes or self.output.dtype in dtypes


def _has_many_scales(tensor: Tensor) -> bool:
    return tensor.is_quantized and tensor.scales.size > 1


def _is_grouped(s: _Signature) -> bool:
    return s.x.rank == s.input(1).rank == 4 and s.x.static_shape[3] != s.input(1).static_shape[3]


def _is_dilated(s: _Signature) -> bool:
    return any(s.options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw")


def _is_sparse(tensor: Tensor) -> bool:
    return bool(tensor.extras.get("sparsity") or tensor.stored_sparsity)


def _product_grows(s: _Signature) -> bool:
    a, b, output = s.x, s.input(1), s.output
    return all(t.is_quantized for t in (a, b, output)) and a.scale * b.scale >= output.scale > 0


def _has_general_int16_scales(s: _Signature) -> bool:
    return s.type(0) is I16 and not s.options.get("pot_scale_int16", True)


#: A type stands for the test that the first input has it.
_Test: TypeAlias = DType | Callable[[_Signature], bool]
_Rules: TypeAlias = tuple[tuple[_Test, int], ...]


def _input_is(number: int, *dtypes: DType) -> _Test:
    return lambda s: s.type(number) in dtypes


def _layer(x: DType, weights: DType, option: str = "", weights_at: int = 1) -> _Test:
    return lambda s: s.is_layer(x, weights, weights_at) and (not option or s.has(option))


def _option(*names: str) -> _Test:
    return lambda s: any(map(s.has, names))


def _rank_over(rank: int) -> _Test:
    return lambda s: s.x.rank > rank


_ASYMMETRIC = "asymmetric_quantize_inputs"
_WIDE_BROADCAST: _Test = lambda s: s.broadcasts_over_four_axes  # noqa: E731

#: The first test that holds gives the version. If none does, it is 1.
_RULES_BY_GROUP: dict[str, _Rules] = {
    "CONV_2D": (
        (_layer(I16, I8, "quantized_bias_type"), 8),
        # LiteRT gives these two no version, and TensorFlow Lite 2.14 reads their weights as int8.
        (_layer(F32, I4), 8),
        (_layer(I16, I4), 8),
        (_is_grouped, 6),
        (_layer(I16, I16), 4),
        (_layer(I8, I8), 3),
        (_layer(I8, I4), 7),
        (lambda s: s.is_layer(F32, I8) and s.has_channel_scales(0), 5),
        (_layer(F32, I8), 2),
    ),
    "DEPTHWISE_CONV_2D": (
        (_layer(I16, I16), 5),
        (lambda s: s.is_layer(F32, I8) and s.has_channel_scales(3), 6),
        (_layer(F32, I8), 4),
        (_layer(I8, I8), 3),
        (_layer(I8, I4), 7),
        (_is_dilated, 2),
    ),
    "FULLY_CONNECTED": (
        (_layer(I16, I4), 13),
        (lambda s: s.is_layer(F32, I8) and s.has_channel_scales(0), 12),
        # LiteRT omits this case, though it needs the same per-channel kernel.
        (lambda s: s.is_layer(F32, I4) and _has_many_scales(s.input(1)), 12),
        (_layer(I16, I8, "quantized_bias_type"), 11),
        (lambda s: _is_sparse(s.input(1)), 8),
        (_layer(I16, I16), 7),
        (lambda s: len(s.node.inputs) == 2, 6),
        (_option("keep_num_dims"), 5),
        (_layer(I8, I8), 4),
        (_layer(I8, I4), 10),
        (_layer(F32, I8, _ASYMMETRIC), 9),
        (_layer(F32, I8), 3),
        (lambda s: s.options.get("weights_format") == 1, 2),
    ),
    "TRANSPOSE_CONV": (
        (lambda s: (s.type(2), s.type(1)) == (I16, I8) and s.has("quantized_bias_type"), 5),
        (_option("fused_activation_function"), 4),
        (lambda s: s.input(3) is not _ABSENT, 3),
        (_input_is(1, I8), 2),
    ),
    "BATCH_MATMUL": ((I16, 3), (I8, 2), (_layer(F32, I8, _ASYMMETRIC), 4)),
    "SVDF": ((I8, 3), (_layer(F32, I8, _ASYMMETRIC), 4), (_layer(F32, I8), 2)),
    "LSTM": (
        (_option("kernel_type"), 2),
        (_layer(I16, I8, weights_at=2), 5),
        (_layer(F32, I8, _ASYMMETRIC, weights_at=2), 4),
        (_layer(F32, I8, weights_at=2), 3),
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        (_layer(I16, I8, weights_at=2), 5),
        (_option("diagonal_recurrent_tensors"), 4),
        (_layer(F32, I8, _ASYMMETRIC, weights_at=2), 3),
        (_layer(F32, I8, weights_at=2), 2),
    ),
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM": (
        (_layer(F32, I8, _ASYMMETRIC), 3),
        (_layer(F32, I8), 2),
    ),
    "ADD": (
        (lambda s: s.type(0) is I16 and not s.x.is_quantized, 5),
        (I64, 4),
        (_has_general_int16_scales, 3),
        (I8, 2),
    ),
    "SUB": ((_has_general_int16_scales, 5), (I64, 4), (_WIDE_BROADCAST, 3), (I8, 2)),
    "MUL": (
        (lambda s: s.type(0) is I16 and not s.x.is_quantized, 7),
        (U32, 7),
        (DType.COMPLEX64, 6),
        (I64, 5),
        (I16, 4),
        (_product_grows, 3),
        (I8, 2),
    ),
    "DIV": ((_WIDE_BROADCAST, 2),),
    "MAXIMUM MINIMUM": ((I16, 4), (_WIDE_BROADCAST, 3), (I8, 2)),
    "ABS": (
        (I32, 5),
        (lambda s: s.type(0) is I16 and s.x.is_quantized, 3),
        (I16, 4),
        (I8, 2),
        (U8, 2),
    ),
    "TOPK_V2": (
        (lambda s: I16 in (t.dtype for t in (*s.node.operands, *s.node.outputs)), 3),
        (I8, 2),
    ),
    "QUANTIZE": (
        (lambda s: s.casts(I4), 4),
        (lambda s: _has_many_scales(s.output), 3),
        (lambda s: s.output.dtype is I16, 2),
    ),
    "DEQUANTIZE": (
        (I4, 6),
        (I16, 3),
        (F16, 3),
        (lambda s: s.type(0) is I8 and _has_many_scales(s.x), 5),
        (I8, 2),
    ),
    "FAKE_QUANT": ((_option("narrow_range"), 2),),
    "CAST": (
        (lambda s: s.casts(DType.BFLOAT16), 7),
        (lambda s: (s.type(0), s.output.dtype) == (I4, F32), 6),
        (lambda s: s.casts(F64, F16), 5),
        (lambda s: s.casts(U16), 4),
        (lambda s: s.casts(I8), 3),
        (lambda s: s.casts(U32), 2),
    ),
    "GATHER": (
        (I4, 7),
        (_input_is(1, I16), 6),
        (_option("batch_dims"), 5),
        (I16, 4),
        (BOOL, 3),
        (I8, 2),
    ),
    "GATHER_ND": ((BOOL, 5), (_input_is(1, I16), 4), (I16, 3), (STRING, 2)),
    "EMBEDDING_LOOKUP": ((_input_is(1, I4), 4), (lambda s: _has_many_scales(s.input(1)), 4)),
    "TRANSPOSE": ((I4, 7), (_rank_over(5), 6), (I16, 5), (_rank_over(4), 4), (BOOL, 3), (I8, 2)),
    "SLICE": ((I4, 7), (U32, 6), (_rank_over(4), 5), (I16, 4), (STRING, 3), (I8, 2)),
    "STRIDED_SLICE": (
        (_option("offset"), 8),
        (U32, 7),
        (_option("ellipsis_mask", "new_axis_mask"), 6),
        (STRING, 5),
        (_rank_over(4), 4),
        (BOOL, 3),
        (I8, 2),
    ),
    "DYNAMIC_UPDATE_SLICE": ((I16, 4), (F16, 3), (_input_is(2, I64), 2)),
    "SPLIT": ((_input_is(1, I16), 4), (_input_is(1, I32), 3), (_input_is(1, I8), 2)),
    "PAD PADV2": ((BOOL, 5), (_rank_over(4), 4), (I16, 3), (I8, 2)),
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": ((I16, 4), (lambda s: s.x.rank == 3, 3), (I8, 2)),
    # LiteRT withdrew version 1, and registers no kernel for it.
    "BROADCAST_TO": ((I8, 3), (I16, 3), (lambda _: True, 2)),
    "RESIZE_BILINEAR": ((I16, 4), (_option("half_pixel_centers"), 3), (I8, 2)),
    "RESIZE_NEAREST_NEIGHBOR": (
        (I16, 4),
        (_option("half_pixel_centers", "align_corners"), 3),
        (I8, 2),
    ),
    "FILL": ((_input_is(1, F16), 4), (_input_is(1, I8, I16), 3), (_input_is(1, BOOL, STRING), 2)),
    "SPARSE_TO_DENSE": ((_input_is(2, I8, U8), 3), (_input_is(2, I64), 2)),
    # LiteRT's rules for the selects also test the first input's type, which is always bool.
    "SELECT": ((lambda s: any(t.rank == 5 for t in s.node.operands), 3),),
    "WHERE": ((lambda s: s.type(0) is not BOOL, 2),),
}
_RULES = {op: rules for group, rules in _RULES_BY_GROUP.items() for op in group.split()}
_LAYERS = {
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
    "BATCH_MATMUL",
    "SVDF",
}
_LAYERS |= {op for op in _RULES if op.endswith(("LSTM", "RNN"))}


def required_version(node: Node) -> int:
    """Returns the version that the node's types, options, ranks and quantization call for."""
    signature = _Signature(node)
    first_type = signature.type(0)
    for test, version in _RULES.get(node.op, ()):
        if test is first_type if isinstance(test, DType) else test(signature):
            return version
    return declaration_of(node).tflite_versions.get(first_type, 1)


def _has_versions(node: Node) -> bool:
    return node.op in _RULES or bool(declaration_of(node).tflite_versions)


class _StatedVersion(int):
    """A version from a file. It holds only while the node still requires what it did there."""

    required: int


def as_stated(node: Node) -> Node:
    """Marks the version of a node that has just been read as the file's own."""
    if not _has_versions(node):
        return node
    version = _StatedVersion(node.version)
    version.required = required_version(node)
    return replace(node, version=version)


def version_to_write(node: Node, dialect: Dialect = Dialect.CIRCLE) -> int:
    """A file's own version is kept, unless it would let a TFLite runtime misread the node."""
    if not _has_versions(node):
        return node.version
    stated, required = node.version, required_version(node)
    if isinstance(stated, _StatedVersion):
        if stated.required != required:
            return required
        if dialect is Dialect.CIRCLE or not _is_understated(node):
            return int(stated)
    return max(int(stated), required)


def _is_understated(node: Node) -> bool:
    """Whether a low version is a danger. A kernel refuses a type that is new to it in any case.

    It does not notice new ways of scaling weights, and some writers give version 1 throughout.
    """
    if node.op not in _LAYERS:
        return node.op == "BROADCAST_TO"
    return node.version == 1 or _Signature(node).output.dtype is F32
