"""Reads a Circle or TFLite file, trusting none of its offsets, indices or sizes."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from circle_schema import circle
from flatbuffers import number_types

from roundel.errors import FileError, UnsupportedError
from roundel.formats.content import Content
from roundel.formats.flatbuffer import schema
from roundel.formats.flatbuffer.attachments import read_attachments
from roundel.formats.flatbuffer.blockwise import with_blocks
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.ggml_types import with_ggml_types
from roundel.formats.flatbuffer.tables import checked, field_slot
from roundel.formats.flatbuffer.tensors import quantization_from, symbol_prefixes, validated_tensor
from roundel.formats.flatbuffer.versions import as_stated
from roundel.ir import Array, Graph, Model, Node, Quantization, Record, Signature, Tensor
from roundel.ir.mapping import drop_pages

_Item = TypeVar("_Item")
_LARGE_BUFFER = 64 << 10


def read_model(content: Content, dialect: Dialect) -> Model:
    with _reporting_bad_offsets(content):
        return with_ggml_types(with_blocks(_Reader(content, dialect).model()))


def read_metadata(content: Content, dialect: Dialect) -> tuple[tuple[str | None, bytes], ...]:
    with _reporting_bad_offsets(content):
        return _Reader(content, dialect).entries()


@contextmanager
def _reporting_bad_offsets(content: Content) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, TypeError) as error:
        # These are how the FlatBuffers library reports an offset that leads outside the file.
        raise _damaged(f"it refers to data outside its {len(content)} bytes") from error


def has_external_buffers(content: Content) -> bool:
    """Whether any constant lies after the FlatBuffer. `read_model` must have accepted it."""
    root = circle.Model.Model.GetRootAs(content, 0)
    for index in range(root.BuffersLength()):
        if root.Buffers(index).Offset() > 1:
            return True
        drop_pages(content)
    return False


def _damaged(evidence: str) -> FileError:
    return FileError(f"the file is truncated or damaged: {evidence}")


def _item_at(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise _damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


class _Reader:
    def __init__(self, content: Content, dialect: Dialect) -> None:
        self.content = content
        self.dialect = dialect
        self.types = {code: dtype for dtype, code in schema.TYPE_CODES[dialect].items()}
        # Many offsets may lead to one table, so a small file could describe a huge model.
        # Everything read is charged against the file's size.
        self.budget = 2 * len(content)
        self.root = checked(circle.Model.Model.GetRootAs(content, 0))
        self.buffers = [self.buffer(table) for table in self.tables(self.root, "Buffers")]
        self.codes = [self.code(table) for table in self.tables(self.root, "OperatorCodes")]

    def charge(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise _damaged("it describes more than its size can hold")

    def tables(self, owner: Any, field: str) -> Iterator[Any]:
        count = getattr(owner, f"{field}Length")()
        self.charge(4 * count)
        return map(checked, map(getattr(owner, field), range(count)))

    def vector(self, owner: Any, field: str) -> Array | None:
        if not getattr(owner, f"{field}Length")():
            return None
        values: Array = getattr(owner, f"{field}AsNumpy")()
        self.charge(values.size)
        return values

    def numbers(self, owner: Any, field: str) -> list[int]:
        values = self.vector(owner, field)
        return [] if values is None else values.tolist()

    def text(self, owner: Any, field: str) -> str:
        stored: bytes | None = getattr(owner, field)()
        self.charge(len(stored or b""))
        return (stored or b"").decode(errors="backslashreplace")

    def record(self, name: str, table: Any) -> Record:
        self.refuse_newer_field(name, table)
        record: Record = schema.to_record(
            schema.object_class(name).InitFromBuf(table.Bytes, table.Pos)
        )
        self.charge(
            sum(len(value) for value in record.fields.values() if hasattr(value, "__len__"))
        )
        return record

    def refuse_newer_field(self, name: str, table: Any) -> None:
        if self.dialect is Dialect.TFLITE and name in schema.NEWER_TFLITE_FIELDS:
            number, field = schema.NEWER_TFLITE_FIELDS[name]
            if table.Offset(field_slot(number)):
                raise UnsupportedError(f"it uses {name}.{field}, from a newer TFLite schema")

    def external(self, offset: int, size: int) -> Array:
        if offset + size > len(self.content):
            raise _damaged(
                f"it has data up to byte {offset + size}, but ends at {len(self.content)}"
            )
        return np.frombuffer(self.content, np.uint8, size, offset)

    def buffer(self, table: Any) -> Array | None:
        if table.Offset() > 1:
            return self.external(table.Offset(), table.Size())
        data: Array | None = table.DataAsNumpy() if table.DataLength() else None
        if data is not None and data.size >= _LARGE_BUFFER:
            # Reading its length may have mapped megabytes around it.
            drop_pages(data)
        return data

    def code(self, table: Any) -> tuple[str, int, str | None]:
        narrow, wide = table.DeprecatedBuiltinCode(), table.BuiltinCode()
        # Old files set only the byte, and some writers set only the wider field.
        code = wide if narrow in (0, schema.WIDE_OPERATOR_CODE) else narrow
        name = schema.OPERATOR_NAMES.get(code, f"BUILTIN_{code}")
        return name, table.Version(), self.text(table, "CustomCode") or None

    def model(self) -> Model:
        graphs = tuple(map(self.graph, self.tables(self.root, "Subgraphs")))
        if not graphs:
            raise _damaged("it holds no graph")
        return Model(
            graphs,
            self.text(self.root, "Description"),
            tuple(self.signature(s, graphs) for s in self.tables(self.root, "SignatureDefs")),
            self.entries(),
            read_attachments(self.content),
        )

    def entries(self) -> tuple[tuple[str | None, bytes], ...]:
        entries: list[tuple[str | None, int]] = [
            (self.text(entry, "Name"), entry.Buffer())
            for entry in self.tables(self.root, "Metadata")
        ]
        entries += [(None, index) for index in self.numbers(self.root, "MetadataBuffer")]
        return tuple((name, self.metadata(index)) for name, index in entries)

    def metadata(self, index: int) -> bytes:
        data = _item_at(self.buffers, index, "buffer")
        self.charge(0 if data is None else data.size)
        return b"" if data is None else data.tobytes()

    def signature(self, table: Any, graphs: Sequence[Graph]) -> Signature:
        tensors = _item_at(graphs, table.SubgraphIndex(), "graph").listed_tensors
        inputs, outputs = (
            tuple(
                (self.text(entry, "Name"), _item_at(tensors, entry.TensorIndex(), "tensor"))
                for entry in self.tables(table, side)
            )
            for side in ("Inputs", "Outputs")
        )
        return Signature(self.text(table, "SignatureKey"), table.SubgraphIndex(), inputs, outputs)

    def graph(self, table: Any) -> Graph:
        operators = list(self.tables(table, "Operators"))
        inputs = self.numbers(table, "Inputs")
        listed = list(self.tables(table, "Tensors"))
        prefixes = symbol_prefixes(len(listed), inputs)
        written = {*inputs, *(i for op in operators for i in self.numbers(op, "Outputs"))}
        tensors = tuple(
            self.tensor(stored, prefixes[index], index in written)
            for index, stored in enumerate(listed)
        )

        def tensor_at(index: int) -> Tensor:
            return _item_at(tensors, index, "tensor")

        slot = field_slot(schema.DEBUG_METADATA_FIELD[self.dialect])
        return Graph(
            tuple(map(tensor_at, inputs)),
            tuple(map(tensor_at, self.numbers(table, "Outputs"))),
            tuple(self.node(op, position, tensor_at) for position, op in enumerate(operators)),
            self.text(table, "Name"),
            tensors,
            table._tab.GetSlot(slot, -1, number_types.Int32Flags),
        )

    def tensor(self, table: Any, symbol_prefix: str, written: bool) -> Tensor:
        self.refuse_newer_field("Tensor", table._tab)
        name = self.text(table, "Name")
        if table.Type() not in self.types:
            raise UnsupportedError(f"tensor {name!r} has the unknown type code {table.Type()}")
        dtype = self.types[table.Type()]
        # Some writers leave stale bytes in tensors that get their value at run time.
        data = None if written else _item_at(self.buffers or [None], table.Buffer(), "buffer")
        dims = tuple(self.numbers(table, "Shape"))
        quantization = self.quantization(table.Quantization())
        extras = self.tensor_extras(table)
        stored = Tensor(name, dtype, dims, quantization, data, table.IsVariable(), extras)
        signature = self.numbers(table, "ShapeSignature")
        return validated_tensor(stored, signature, symbol_prefix, written=written)

    def tensor_extras(self, table: Any) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if (sparsity := table.Sparsity()) is not None:
            self.charge(4 * sparsity.DimMetadataLength())
            extras["sparsity"] = self.record("SparsityParameters", sparsity._tab)
        if table.VariantTensorsLength():
            variants = self.tables(table, "VariantTensors")
            extras["variant_tensors"] = tuple(
                self.record("VariantSubType", v._tab) for v in variants
            )
        if table.HasRank():
            extras["has_rank"] = True
        if table.CompressionType():
            extras["compression_type"] = table.CompressionType()
        return extras

    def quantization(self, table: Any) -> Quantization | None:
        if table is None:
            return None
        table, details = checked(table), None
        if table.DetailsType() and table.Details() is not None:
            names = {code: n for n, code in schema.QUANTIZATION_DETAIL_CODES[self.dialect].items()}
            if table.DetailsType() not in names:
                raise UnsupportedError(f"it uses the unknown quantization {table.DetailsType()}")
            details = self.record(names[table.DetailsType()], table.Details())
        fields = [self.vector(table, field) for field in ("Scale", "ZeroPoint", "Min", "Max")]
        return quantization_from(fields, table.QuantizedDimension(), details)

    def node(self, table: Any, position: int, tensor_at: Callable[[int], Tensor]) -> Node:
        op, version, custom_code = _item_at(self.codes, table.OpcodeIndex(), "operator code")
        node = Node(
            op,
            tuple(None if i == -1 else tensor_at(i) for i in self.numbers(table, "Inputs")),
            tuple(map(tensor_at, self.numbers(table, "Outputs"))),
            self.options(table, op),
            position,
            version,
            custom_code,
            tuple(map(tensor_at, self.numbers(table, "Intermediates"))),
            self.node_extras(table),
        )
        return as_stated(node)

    def options(self, table: Any, op: str) -> Record | None:
        for union in schema.OPTION_UNIONS:
            code, stored = getattr(table, f"{union}Type")(), getattr(table, union)()
            if code and stored is not None:
                if code not in schema.OPTION_TABLES[union]:
                    raise UnsupportedError(f"{op} has options of the unknown type {code}")
                return self.record(schema.OPTION_TABLES[union][code], stored)
        return None

    def node_extras(self, table: Any) -> dict[str, Any]:
        extras = {
            "custom_options": self.vector(table, "CustomOptions"),
            "custom_options_format": table.CustomOptionsFormat() or None,
            "mutating_variable_inputs": self.vector(table, "MutatingVariableInputs"),
        }
        if (offset := table.LargeCustomOptionsOffset()) > 1:
            extras["custom_options"] = self.external(offset, table.LargeCustomOptionsSize())
        if table.DebugMetadataIndex() != -1:
            extras["debug_metadata_index"] = table.DebugMetadataIndex()
        return {name: value for name, value in extras.items() if value is not None}
