"""Writes a model as a Circle or TFLite file, keeping the order of its tensors and nodes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import flatbuffers
import numpy as np
from circle_schema import circle

from roundel.errors import UnsupportedError
from roundel.formats.content import Content
from roundel.formats.flatbuffer import schema
from roundel.formats.flatbuffer.attachments import attached_archive
from roundel.formats.flatbuffer.blockwise import with_block_records
from roundel.formats.flatbuffer.buffer_layout import Buffer, lay_out
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.ggml_types import with_ggml_labels
from roundel.formats.flatbuffer.schema import build_object
from roundel.formats.flatbuffer.tensors import shape_signature
from roundel.formats.flatbuffer.versions import version_to_write
from roundel.ir import Array, Graph, Model, Node, Quantization, Signature, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops.core.value import int32s

_VERSIONS = {Dialect.CIRCLE: 0, Dialect.TFLITE: 3}


def serialize(model: Model, dialect: Dialect) -> bytes:
    return b"".join(file_pieces(model, dialect))


def file_pieces(model: Model, dialect: Dialect, *, external_buffers: bool = False) -> list[Content]:
    """Returns the file's bytes as consecutive pieces, in which constants are views, not copies.

    Constants are external if that is asked for, or if a FlatBuffer cannot hold them.
    """
    if dialect is Dialect.TFLITE and (features := sorted(set(circle_only_features(model)))):
        raise UnsupportedError(
            f"TFLite has no {', '.join(features)}", remedy="save the model as .circle"
        )
    model = with_block_records(with_ggml_labels(model))
    for external in (True,) if external_buffers else (False, True):
        writer, builder = _Writer(dialect, external), _SharingBuilder()
        with suppress(flatbuffers.builder.BuilderSizeError):
            builder.Finish(writer.model(model).Pack(builder), dialect.value)
            if pieces := lay_out(builder.Output(), writer.buffers):
                return [*pieces, attached_archive(model.attachments, sum(map(len, pieces)))]
    raise UnsupportedError("the model passes 2 GiB even without its constants, so cannot be saved")


def _operator_code(op: str) -> int:
    codes = schema.enum_codes("BuiltinOperator")
    return codes[op] if op in codes else int(op.removeprefix("BUILTIN_"))


def circle_only_features(model: Model) -> Iterable[str]:
    for graph in model.graphs:
        for node in graph.nodes:
            if _operator_code(node.op) < 0:
                yield node.op
            if node.options and node.options.fields.get("weights_format", 0) > 1:
                yield "SHUFFLED16x1FLOAT32 weights"
        for tensor in graph.tensors:
            if tensor.dtype not in schema.TYPE_CODES[Dialect.TFLITE]:
                yield f"{tensor.dtype} tensors"
            if "compression_type" in tensor.extras:
                yield "compressed tensors"
            details = tensor.quantization and tensor.quantization.details
            if details and details.table not in schema.QUANTIZATION_DETAIL_CODES[Dialect.TFLITE]:
                yield details.table


class _SharingBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Writes equal vectors of scales or zero points once. The latter take 8 bytes a channel."""

    def __init__(self) -> None:
        super().__init__(1 << 16)
        self._offsets: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: Array) -> Any:  # noqa: N802
        if x.dtype not in (np.int64, np.float32):
            return super().CreateNumpyVector(x)
        if (key := (x.dtype.str, x.tobytes())) not in self._offsets:
            self._offsets[key] = super().CreateNumpyVector(x)
        return self._offsets[key]


class _SubGraph:
    """Replaces the generated class, since the dialects number one of its fields differently."""

    def __init__(self, graph: Graph, dialect: Dialect, **vectors: Any) -> None:
        self.graph = graph
        self.dialect = dialect
        self.vectors = vectors

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        def vector(items: Any) -> Any:
            if isinstance(items, np.ndarray):
                return builder.CreateNumpyVector(items)
            offsets = [item.Pack(builder) for item in items]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()

        fields = {name.title(): vector(items) for name, items in self.vectors.items()}
        fields["Name"] = builder.CreateString(self.graph.name)
        circle.SubGraph.SubGraphStart(builder)
        for name, offset in fields.items():
            getattr(circle.SubGraph, f"SubGraphAdd{name}")(builder, offset)
        field = schema.DEBUG_METADATA_FIELD[self.dialect]
        builder.PrependInt32Slot(field, self.graph.debug_metadata_index, -1)
        return circle.SubGraph.SubGraphEnd(builder)


class _Writer:
    def __init__(self, dialect: Dialect, external_buffers: bool) -> None:
        self.dialect = dialect
        self.external_buffers = external_buffers
        self.buffers = [Buffer(None)]
        self.buffer_numbers: dict[tuple[int, int], int] = {}
        self.codes: dict[tuple[str, int, str | None], int] = {}
        self.numbers: list[dict[Tensor, int]] = []

    def model(self, model: Model) -> Any:
        subgraphs = [self.graph(graph) for graph in model.graphs]
        # Runtimes look for metadata only inside the FlatBuffer.
        entries = [(name, self.buffer(np.frombuffer(d, np.uint8))) for name, d in model.metadata]
        named = [
            build_object("Metadata", name=n, buffer=index) for n, index in entries if n is not None
        ]
        return build_object(
            "Model",
            version=_VERSIONS[self.dialect],
            description=model.description,
            subgraphs=subgraphs,
            operator_codes=[self.code(*key) for key in self.codes],
            buffers=self.buffers,
            metadata=named or None,
            metadata_buffer=[index for name, index in entries if name is None] or None,
            signature_defs=[self.signature(signature) for signature in model.signatures] or None,
        )

    def buffer(self, data: Array | None, *, external: bool = False) -> int:
        """Returns the data's buffer index. Tensors that share memory share a buffer in the file."""
        if data is None or not data.size:
            return 0
        key = (data.ctypes.data, data.size)
        if key not in self.buffer_numbers:
            self.buffer_numbers[key] = len(self.buffers)
            self.buffers.append(Buffer(np.ascontiguousarray(data), external=external))
        return self.buffer_numbers[key]

    def code(self, op: str, version: int, custom_code: str | None) -> Any:
        code = _operator_code(op)
        return build_object(
            "OperatorCode",
            deprecated_builtin_code=code if -128 <= code < 127 else schema.WIDE_OPERATOR_CODE,
            builtin_code=code,
            version=version,
            custom_code=custom_code,
        )

    def signature(self, signature: Signature) -> Any:
        def entries(named: Sequence[tuple[str, Tensor]]) -> list[Any]:
            numbers = self.numbers[signature.graph]
            return [build_object("TensorMap", name=n, tensor_index=numbers[t]) for n, t in named]

        return build_object(
            "SignatureDef",
            signature_key=signature.key,
            subgraph_index=signature.graph,
            inputs=entries(signature.inputs),
            outputs=entries(signature.outputs),
        )

    def indices(self, tensors: Iterable[Tensor | None]) -> Any:
        return int32s([-1 if tensor is None else self.numbers[-1][tensor] for tensor in tensors])

    def graph(self, graph: Graph) -> _SubGraph:
        self.numbers.append({tensor: number for number, tensor in enumerate(graph.tensors)})
        return _SubGraph(
            graph,
            self.dialect,
            tensors=[self.tensor(tensor) for tensor in self.numbers[-1]],
            inputs=self.indices(graph.inputs),
            outputs=self.indices(graph.outputs),
            operators=[self.node(node) for node in graph.nodes],
        )

    def tensor(self, tensor: Tensor) -> Any:
        signature = shape_signature(tensor)
        return build_object(
            "Tensor",
            name=tensor.name,
            type=schema.TYPE_CODES[self.dialect][tensor.dtype],
            shape=int32s(shape_hint(tensor.shape)),
            shape_signature=int32s(signature) if signature else None,
            buffer=self.buffer(tensor.data, external=self.external_buffers),
            quantization=tensor.quantization and self.quantization(tensor.quantization),
            is_variable=tensor.is_variable,
            **tensor.extras,
        )

    def quantization(self, quantization: Quantization) -> Any:
        def typed(values: Array | None, dtype: type) -> Array | None:
            return values.astype(dtype) if values is not None and values.size else None

        details = quantization.details
        codes = schema.QUANTIZATION_DETAIL_CODES[self.dialect]
        return build_object(
            "QuantizationParameters",
            scale=typed(quantization.scales, np.float32),
            zero_point=typed(quantization.zero_points, np.int64),
            min=typed(quantization.minimum, np.float32),
            max=typed(quantization.maximum, np.float32),
            quantized_dimension=quantization.axis,
            details=details,
            details_type=codes[details.table] if details else 0,
        )

    def node(self, node: Node) -> Any:
        options: dict[str, Any] = {}
        for union, field in schema.OPTION_UNIONS.items():
            if node.options and (code := schema.enum_codes(union).get(node.options.table)):
                options = {field: node.options, f"{field}_type": code}
        key = (node.op, version_to_write(node, self.dialect), node.custom_code)
        return build_object(
            "Operator",
            opcode_index=self.codes.setdefault(key, len(self.codes)),
            inputs=self.indices(node.inputs),
            outputs=self.indices(node.outputs),
            intermediates=self.indices(node.intermediates) if node.intermediates else None,
            **options,
            **node.extras,
        )
