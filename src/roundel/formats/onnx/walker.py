"""Visits the nodes of an ONNX graph, calling converters and inlining functions."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from roundel.errors import ModelError, UnsupportedError, located
from roundel.formats.onnx import schemas
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.contrib import CONTRIB
from roundel.formats.onnx.control.sequences import Item, as_tensor
from roundel.formats.onnx.control.subgraphs import RanksDifferError
from roundel.formats.onnx.control.tail_duplication import duplicate_tail, fixes_dynamic_axis
from roundel.formats.onnx.converters import CONVERTERS
from roundel.formats.onnx.document import Document, text
from roundel.formats.onnx.float_types import narrowed
from roundel.formats.onnx.messages import attribute_value, protos
from roundel.formats.onnx.operands import convert, plain
from roundel.formats.onnx.registry import Converter, OnnxNode
from roundel.formats.onnx.unknown_operators import add_custom_node, custom_code, has_declared_shape
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value

#: Of subgraphs and functions together.
MAX_DEPTH = 32
#: Functions that call each other twice would let a small file expand exponentially.
MAX_EXPANDED_NODES = 200_000
#: Each If in a duplicated tail doubles it. Past this many nodes, no more tails are duplicated.
_MAX_DUPLICATED_NODES = 5_000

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
    values: ChainMap[str, Item | None]
    opsets: Mapping[str, int]
    #: Inside a function, the attributes of the node that calls it.
    attributes: Mapping[str, protos.AttributeProto]
    #: Inside the body of a standard operator, how to cite the node that the user wrote.
    caller: tuple[str, str] | None = None
    #: Whether the names are the model's own, and not a function's.
    is_named: bool = True
    #: The types that the file declares for names.
    declared_types: Mapping[str, protos.TypeProto] = field(default_factory=dict)
    #: Whether the nodes are a duplicated tail, and whether their outputs are the whole model's.
    is_tail: bool = False
    ends_model: bool = False

    def read(self, name: str) -> Item:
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
        #: The unknown operators whose output shapes had to be assumed.
        self.assumed_shapes: dict[str, None] = {}
        self._depth = 0
        self._expanded = 0
        self._duplicated = 0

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
        declared = _types_of([*graph.value_info, *graph.output])
        outputs = [port.name for port in graph.output]
        self._nodes(list(graph.node), replace(scope, declared_types=declared), outputs)

    def _nodes(
        self,
        nodes: Sequence[protos.NodeProto],
        scope: Scope,
        outputs: Collection[str],
        first: int = 0,
    ) -> None:
        """Converts the nodes from position `first`. Only `outputs` are sure to reach the scope."""
        position = first
        while position < len(nodes):
            try:
                self._visit(position, nodes[position], scope)
                position += 1
            except RanksDifferError as error:
                position += self._split_by_rank(nodes, position, scope, outputs, error)

    def _visit(self, position: int, node: protos.NodeProto, scope: Scope) -> None:
        label, place, name = _citation(position, node, scope)
        outputs: list[Item | None] = [None] * len(node.output)
        try:
            with nullcontext() if scope.caller else located(f"node {position} {label} {name!r}"):
                outputs[:] = self._node(node, scope, (label, place))
        except RanksDifferError:
            raise
        except UnsupportedError as error:
            self._refuse_node(position, node, scope, error)
        except _BlockedError:
            pass
        self._define(dict(zip(node.output, outputs, strict=False)), scope)

    def _refuse_node(
        self, position: int, node: protos.NodeProto, scope: Scope, error: UnsupportedError
    ) -> None:
        label, place, _ = _citation(position, node, scope)
        needs = f"by way of {text(node.op_type)}" if scope.caller else ""
        self.refuse(" ".join(filter(None, [label, needs, error.problem])), place)

    def _define(self, items: Mapping[str, Item | None], scope: Scope) -> None:
        for name, item in items.items():
            if name:
                scope.values[name] = item
                if isinstance(item, Value) and scope.is_named:
                    self.builder.names.setdefault(item.tensor, text(name))

    def _split_by_rank(
        self,
        nodes: Sequence[protos.NodeProto],
        position: int,
        scope: Scope,
        outputs: Collection[str],
        error: RanksDifferError,
    ) -> int:
        """Converts an If whose branches differ in rank. Returns the number of nodes it took."""
        node, obstacles = nodes[position], self.obstacles
        condition, subgraphs = as_tensor(scope.read(node.input[0])), len(self.builder.subgraphs)

        def assuming(truth: bool) -> Scope:
            known = condition.coerce(np.full([1] * condition.rank, truth))
            return replace(scope, values=scope.values.new_child({node.input[0]: known}))

        def convert_arm(truth: bool, count: int, names: Sequence[str]) -> list[Item]:
            self._duplicated += count
            if self._duplicated > _MAX_DUPLICATED_NODES:
                raise _BlockedError
            ends_model = scope.ends_model and position + count == len(nodes)
            inner = replace(assuming(truth), is_tail=True, ends_model=ends_model)
            with self._nesting(count):
                self._nodes(nodes[: position + count], inner, names, position)
            if self.obstacles or (error.is_squeeze and fixes_dynamic_axis(self.builder.nodes)):
                raise _BlockedError
            return [plain(inner.read(name)) for name in names]

        self.obstacles = {}
        try:
            count, items = duplicate_tail(
                condition, nodes[position:], outputs, convert_arm, ends_model=scope.ends_model
            )
        except (ModelError, UnsupportedError, _BlockedError) as failure:
            if scope.is_tail and isinstance(failure, RanksDifferError):
                # A longer tail of the enclosing If may have room for this one's.
                raise
        else:
            self._define(items, scope)
            return count
        finally:
            self.obstacles = obstacles
        del self.builder.subgraphs[subgraphs:]
        if error.is_squeeze:
            # The SQUEEZE stands alone, and refuses any size but 1.
            self._visit(position, node, squeezed := assuming(True))
            self._define({name: squeezed.values.get(name) for name in node.output}, scope)
        else:
            self._refuse_node(position, node, scope, error)
            self._define(dict.fromkeys(node.output), scope)
        return 1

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
    ) -> Sequence[Item]:
        domain, op = schemas.domain_of(node.domain), text(node.op_type)
        function, schema = (
            self._functions.get((domain, op, node.overload)),
            self._schema(node, scope),
        )
        if not function and not schema and scope.caller:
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
        if schema is None:
            return self._custom(node, inputs, attributes, scope)
        opset, converter = scope.opsets.get(domain, 1), _converter(schema)
        schemas.check_version(schema, opset)
        attributes = schemas.checked_attributes(schema, node, attributes)
        try:
            if converter is None:
                tensors = [narrowed(as_tensor(x)) if x else None for x in inputs]
                body = schemas.function_body(schema, node, attributes, tensors, opset)
                return self._call(body, node, tensors, attributes, replace(scope, caller=citation))
            wanted = max((n + 1 for n, name in enumerate(node.output) if name), default=0)
            decoded = {name: self._decoded(value, scope) for name, value in attributes.items()}
            with np.errstate(all="ignore"):
                converted = OnnxNode(self.builder, op, opset, decoded, wanted)
                return convert(converter, converted, inputs)
        except _INCONSISTENCY_ERRORS as error:
            given = ", ".join(str(value.tensor) for value in inputs[:8] if isinstance(value, Value))
            raise ModelError(f"its attributes and inputs do not fit together: {given}") from error

    def _custom(
        self,
        node: protos.NodeProto,
        inputs: Sequence[Item | None],
        attributes: Mapping[str, protos.AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        if any(item and not isinstance(item, Value) for item in inputs):
            raise UnsupportedError("with a sequence or an empty optional as an input")
        code = custom_code(schemas.domain_of(node.domain), text(node.op_type))
        expect(node.op_type and node.output, "it lacks its operator or its outputs")
        types = [scope.declared_types.get(name) for name in node.output]
        if not all(map(has_declared_shape, types)):
            self.assumed_shapes[code] = None
        tensors = [as_tensor(plain(item)) if item else None for item in inputs]
        decoded = {name: self._decoded(value, scope) for name, value in attributes.items()}
        return add_custom_node(self.builder, code, tensors, decoded, types)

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
        self, graph: protos.GraphProto, outer: Scope, inputs: Sequence[Item]
    ) -> list[Item]:
        expect(
            len(graph.input) == len(inputs),
            f"subgraph {graph.name!r} takes {len(graph.input)} inputs, but gets {len(inputs)}",
        )
        given = {port.name: value for port, value in zip(graph.input, inputs, strict=True)}
        values = outer.values.new_child(dict(given))
        scope = replace(outer, values=values, is_tail=False, ends_model=False)
        with self._nesting(len(graph.node)):
            self.walk(graph, scope)
        return [plain(scope.read(port.name)) for port in graph.output]

    def _call(
        self,
        function: protos.FunctionProto,
        node: protos.NodeProto,
        inputs: Sequence[Item | None],
        attributes: Mapping[str, protos.AttributeProto],
        outer: Scope,
    ) -> list[Item]:
        expect(len(node.output) <= len(function.output), "has more outputs than its function")
        given = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        absent = set(function.input) - given.keys()
        scope = Scope(
            ChainMap(dict(given)),
            {**outer.opsets, **schemas.opsets_of(function.opset_import)},
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            outer.caller,
            is_named=False,
            declared_types=_types_of(function.value_info),
        )
        with self._nesting(len(function.node)):
            self._nodes(
                [_without(absent, inner) for inner in function.node], scope, function.output
            )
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


def _citation(position: int, node: protos.NodeProto, scope: Scope) -> tuple[str, str, str]:
    """Returns the operator and the place that a message gives for a node, and the node's name."""
    domain, op = schemas.domain_of(node.domain), text(node.op_type)
    label = f"{domain}.{op}" if domain else op
    label = label if label.isprintable() else repr(label)
    name = text(node.name or next(iter(node.output), ""))
    return *(scope.caller or (label, f"node {position} {name!r}")), name


def _types_of(infos: Iterable[protos.ValueInfoProto]) -> dict[str, protos.TypeProto]:
    return {info.name: info.type for info in infos}
