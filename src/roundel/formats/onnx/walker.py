"""Visits the nodes of an ONNX graph, calling converters and inlining functions."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from roundel.errors import ModelError, UnsupportedError, located
from roundel.formats.onnx import schemas
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.contrib import CONTRIB
from roundel.formats.onnx.converters import CONVERTERS
from roundel.formats.onnx.document import Document, text
from roundel.formats.onnx.messages import attribute_value, protos
from roundel.formats.onnx.quantized_values import with_scales
from roundel.formats.onnx.registry import Converter, OnnxNode
from roundel.ir import DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

#: Of subgraphs and functions together.
MAX_DEPTH = 32
#: Functions that call each other twice would let a small file expand exponentially.
MAX_EXPANDED_NODES = 200_000

#: What a converter runs into when the numbers that it is given make no sense together.
_INCONSISTENCY_ERRORS = (
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    MemoryError,
)


class _BlockedError(Exception):
    """A value is missing because of an obstacle that has been noted already."""


@dataclass(frozen=True)
class Scope:
    #: None stands for the output of a node that could not be converted.
    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    #: Inside a function, the attributes of the node that calls it.
    attributes: Mapping[str, protos.AttributeProto]
    #: Inside the body of a standard operator, how to cite the node that the user wrote.
    caller: tuple[str, str] | None = None
    #: Whether the names are the model's own, and not a function's.
    is_named: bool = True

    def read(self, name: str) -> Value:
        expect(name in self.values, f"reads {name!r}, which nothing has written yet")
        if (value := self.values[name]) is None:
            raise _BlockedError
        return value


class Walker:
    def __init__(self, document: Document, builder: OnnxBuilder) -> None:
        self.document = document
        self.builder = builder
        builder.narrow_bits = document.narrow_bits
        #: For each thing that is unsupported, the places that have it.
        self.obstacles: dict[str, dict[str, None]] = {}
        self._functions = {
            (schemas.domain_of(f.domain), f.name, f.overload): f for f in document.model.functions
        }
        self._depth = 0
        self._expanded = 0

    def refuse(self, what: str, place: str) -> None:
        self.obstacles.setdefault(what.strip(), {})[place] = None

    def walk(self, graph: protos.GraphProto, scope: Scope) -> None:
        """Adds the graph's constants and what its nodes write to the scope."""
        stored = [(t.name, partial(self.document.constant, t)) for t in graph.initializer]
        for sparse in graph.sparse_initializer:
            stored.append((sparse.values.name, partial(self.document.dense_constant, sparse)))
        for name, read in stored:
            try:
                scope.values[name] = Value(self.builder, read())
            except UnsupportedError as error:
                self.refuse(f"a constant {error.problem}", repr(name))
                scope.values[name] = None
        self._nodes(graph.node, scope)

    def _nodes(self, nodes: Iterable[protos.NodeProto], scope: Scope) -> None:
        for position, node in enumerate(nodes):
            domain, op = schemas.domain_of(node.domain), text(node.op_type)
            label = f"{domain}.{op}" if domain else op
            label = label if label.isprintable() else repr(label)
            name = text(node.name or next(iter(node.output), ""))
            label, place = scope.caller or (label, f"node {position} {name!r}")
            outputs: list[Value | None] = [None] * len(node.output)
            try:
                if scope.caller:
                    outputs[:] = self._node(node, scope, scope.caller)
                else:
                    with located(f"node {position} {label} {name!r}"):
                        outputs[:] = self._node(node, scope, (label, place))
            except UnsupportedError as error:
                needs = f"by way of {op}" if scope.caller else ""
                self.refuse(" ".join(filter(None, [label, needs, error.problem])), place)
            except _BlockedError:
                self._note_unknown_operators(node, scope, place)
            for name, value in zip(node.output, outputs, strict=False):
                if name:
                    scope.values[name] = value
                    if value and scope.is_named:
                        self.builder.names.setdefault(value.tensor, text(name))

    def _note_unknown_operators(self, node: protos.NodeProto, scope: Scope, place: str) -> None:
        """Notes the unknown operators in the subgraphs of a node that cannot be converted."""
        for inner in (n for attribute in node.attribute for n in attribute.g.node):
            domain, op = schemas.domain_of(inner.domain), text(inner.op_type)
            if (domain, op, inner.overload) not in self._functions and not self._schema(
                inner, scope
            ):
                self.refuse(f"{domain}.{op}" if domain else op, f"within {place}")
            self._note_unknown_operators(inner, scope, place)

    def _schema(self, node: protos.NodeProto, scope: Scope) -> schemas.Schema | None:
        """Returns the schema of an operator that can be converted or expanded."""
        domain, op = schemas.domain_of(node.domain), text(node.op_type)
        contrib = CONTRIB.get((domain, op))
        schema = None if contrib and domain else schemas.find_schema(domain, op, scope.opsets)
        if contrib and not schema:
            return contrib.schema
        is_usable = schema and ((not domain and op in CONVERTERS) or schema.has_body)
        return schema if is_usable else None

    def _node(
        self, node: protos.NodeProto, scope: Scope, citation: tuple[str, str]
    ) -> Sequence[Value]:
        domain, op = schemas.domain_of(node.domain), text(node.op_type)
        function, schema = (
            self._functions.get((domain, op, node.overload)),
            self._schema(node, scope),
        )
        if not function and not schema:
            raise UnsupportedError("")
        attributes = {
            text(a.name): scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        inputs = [scope.read(name) if name else None for name in node.input]
        if scope.is_named:
            self.builder.prefix = text(next(iter(node.output), ""))
        if function:
            return self._call(function, node, inputs, attributes, scope)
        assert schema is not None
        opset, converter = scope.opsets.get(domain, 1), _converter(schema)
        schemas.check_version(schema, opset)
        attributes = schemas.checked_attributes(schema, node, attributes)
        try:
            if converter is None:
                body = schemas.function_body(schema, node, attributes, inputs, opset)
                return self._call(body, node, inputs, attributes, replace(scope, caller=citation))
            wanted = max((n + 1 for n, name in enumerate(node.output) if name), default=0)
            decoded = {name: self._decoded(value, scope) for name, value in attributes.items()}
            with np.errstate(all="ignore"):
                converted = OnnxNode(self.builder, op, opset, decoded, wanted)
                return _convert(converter, converted, inputs)
        except _INCONSISTENCY_ERRORS as error:
            given = ", ".join(str(value.tensor) for value in inputs[:8] if value)
            raise ModelError(f"its attributes and inputs do not fit together: {given}") from error

    def _decoded(self, attribute: protos.AttributeProto, scope: Scope) -> Any:
        match value := attribute_value(attribute):
            case protos.TensorProto():
                return self.document.array(value)
            case protos.SparseTensorProto():
                return self.document.dense_array(value)
            case protos.GraphProto():
                return partial(self._subgraph, value, scope)
            case list():
                return [text(entry) if isinstance(entry, bytes) else entry for entry in value]
            case bytes():
                return text(value)
        return value

    @contextmanager
    def _nesting(self, nodes: int) -> Iterator[None]:
        self._expanded += nodes + 1
        expect(self._depth < MAX_DEPTH, f"it nests deeper than the limit of {MAX_DEPTH}")
        expect(
            self._expanded <= MAX_EXPANDED_NODES,
            f"subgraphs and functions come to more than the limit of {MAX_EXPANDED_NODES:,} nodes",
        )
        self._depth += 1
        stem = self.builder.prefix
        try:
            yield
        finally:
            self._depth -= 1
            self.builder.prefix = stem

    def _subgraph(
        self, graph: protos.GraphProto, outer: Scope, inputs: Sequence[Value]
    ) -> list[Value]:
        expect(
            len(graph.input) == len(inputs),
            f"subgraph {graph.name!r} takes {len(graph.input)} inputs, but gets {len(inputs)}",
        )
        given = {port.name: value for port, value in zip(graph.input, inputs, strict=True)}
        scope = replace(outer, values=outer.values.new_child(dict(given)))
        with self._nesting(len(graph.node)):
            self.walk(graph, scope)
        return [with_scales(scope.read(port.name), None) for port in graph.output]

    def _call(
        self,
        function: protos.FunctionProto,
        node: protos.NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, protos.AttributeProto],
        outer: Scope,
    ) -> list[Value]:
        expect(len(node.output) <= len(function.output), "has more outputs than its function")
        given = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        absent = set(function.input) - given.keys()
        scope = Scope(
            ChainMap(dict(given)),
            {**outer.opsets, **schemas.opsets_of(function.opset_import)},
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            outer.caller,
            is_named=False,
        )
        with self._nesting(len(function.node)):
            self._nodes((_without(absent, inner) for inner in function.node), scope)
        # An output that is not asked for may be left unwritten, and any value can stand in.
        wanted = [inner for inner, name in zip(function.output, node.output, strict=False) if name]
        results = {name: scope.read(name) for name in wanted}
        return [results.get(name) or results[wanted[0]] for name in function.output if wanted]


def _converter(schema: schemas.Schema) -> Converter | None:
    contrib = CONTRIB.get((schema.domain, schema.name))
    if contrib and contrib.schema is schema:
        return contrib.converter
    return None if schema.domain else CONVERTERS.get(schema.name)


def _without(absent: set[str], node: protos.NodeProto) -> protos.NodeProto:
    """Leaves out the inputs that the caller of a function has left out."""
    if absent.isdisjoint(node.input):
        return node
    copy = protos.NodeProto()
    copy.CopyFrom(node)
    for number, name in enumerate(node.input):
        if name in absent:
            copy.input[number] = ""
    return copy


def _convert(
    converter: Converter, node: OnnxNode, inputs: Sequence[Value | None]
) -> Sequence[Value]:
    def prepared(value: Value) -> Value:
        if value.dtype in converter.widening:
            return value.astype(converter.widening[value.dtype])
        return value if converter.takes_scales else with_scales(value, None)

    returned = converter.convert(node, *(value and prepared(value) for value in inputs))
    outputs = [returned] if isinstance(returned, Value) else returned
    expect(len(outputs) >= node.output_count, f"has more than its {len(outputs)} outputs")
    if any(value.dtype is DType.FLOAT64 and value.array is None for value in outputs):
        raise UnsupportedError("of type float64")
    narrow = inputs[0].dtype if inputs and inputs[0] else None
    if narrow is None or narrow not in converter.widening:
        return outputs
    wide = converter.widening[narrow]
    return [value.astype(narrow) if value.dtype is wide else value for value in outputs]
