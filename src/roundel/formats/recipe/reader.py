"""Builds the model that a recipe describes."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from roundel.errors import ModelError, located
from roundel.formats.flatbuffer.attachments import check_attached_size
from roundel.formats.flatbuffer.blockwise import with_blocks
from roundel.formats.flatbuffer.ggml_types import with_ggml_types
from roundel.formats.flatbuffer.tensors import symbol_prefixes, validated_tensor
from roundel.formats.flatbuffer.versions import as_stated
from roundel.formats.recipe import fillers, language
from roundel.formats.recipe.grammar import Message
from roundel.formats.recipe.operands import element_count, read_operand
from roundel.formats.recipe.operations import read_extras, read_options
from roundel.formats.recipe.sparsity import sparsify
from roundel.ir import Array, Graph, Model, Node, Signature, Tensor

#: A few lines can ask for any amount, so the fillers of one recipe may make no more than this.
MAX_FILLED_BYTES = 8 << 30
_MAX_ZIP_NAME_BYTES = 0xFFFF


def build_model(recipe: Message, seed: int = 0) -> Model:
    """Builds the model without checking its operators."""
    if not recipe.operand:
        raise ModelError("the recipe has no `operand`")
    return with_ggml_types(with_blocks(_RecipeReader(recipe, seed).model()))


def _in_graph(number: int) -> AbstractContextManager[None]:
    return located(f"graph {number}") if number else nullcontext()


def _at_operand(operand: Message) -> AbstractContextManager[None]:
    return located(f"operand {operand.name!r:.200}")


def _has_data(operand: Message) -> bool:
    return bool(operand.HasField("filler"))


class _RecipeReader:
    def __init__(self, recipe: Message, seed: int) -> None:
        self.recipe = recipe
        self.seed = seed
        self.graphs = [recipe, *recipe.graph]
        # Where a name is declared twice, ONE takes the later.
        self.indices = [{o.name: i for i, o in enumerate(g.operand)} for g in self.graphs]
        self.tensors: list[list[Tensor]] = []
        self.data: dict[tuple[str, str], Array | None] = {}

    def model(self) -> Model:
        self.check_sizes()
        graphs = []
        for number, graph in enumerate(self.graphs):
            with _in_graph(number):
                graphs.append(self.graph(number, graph))
        return Model(
            self.with_common_versions(graphs),
            self.recipe.description,
            tuple(map(self.signature, self.recipe.signature_def)),
            tuple(map(_metadata, self.recipe.metadata)),
            _attachments(self.recipe.attachment),
        )

    def check_sizes(self) -> None:
        """Checks the constants' total size before any filler runs, so that refusal is quick."""
        total = 0
        for number, graph in enumerate(self.graphs):
            for operand in filter(_has_data, graph.operand):
                with _in_graph(number), _at_operand(operand):
                    tensor = read_operand(operand)
                    tensor.check_limits()
                if operand.filler.tag.lower() != fillers.SHARED or operand.make_sparse:
                    count = element_count(tensor)
                    total += tensor.dtype.bytes_for(count) or 4 * count
        if total > MAX_FILLED_BYTES:
            raise ModelError(
                f"its fillers ask for {total:,} bytes; the limit is {MAX_FILLED_BYTES >> 30} GiB"
            )

    def index(self, number: int, name: str) -> int:
        if name not in self.indices[number]:
            raise ModelError(f"there is no operand {name!r:.200}")
        return self.indices[number][name]

    def named(self, number: int, names: Iterable[str]) -> tuple[Tensor, ...]:
        return tuple(self.tensors[number][self.index(number, name)] for name in names)

    def graph(self, number: int, graph: Message) -> Graph:
        with located("`input`"):
            inputs = [self.index(number, name) for name in graph.input]
        results = (name for operation in graph.operation for name in operation.output)
        written = {*inputs, *map(self.indices[number].get, results)}
        prefixes = symbol_prefixes(len(graph.operand), inputs)
        self.tensors.append([])
        for index, operand in enumerate(graph.operand):
            with _at_operand(operand):
                tensor = self.tensor(number, operand, prefixes[index], written=index in written)
            self.tensors[number].append(tensor)
        nodes = tuple(self.node(number, *numbered) for numbered in enumerate(graph.operation))
        with located("`output`"):
            outputs = self.named(number, graph.output)
        return Graph(
            self.named(number, graph.input),
            outputs,
            nodes,
            graph.name if graph.HasField("name") else language.default_graph_name(number),
            tuple(self.tensors[number]),
            graph.debug_metadata_index,
        )

    def tensor(self, number: int, operand: Message, prefix: str, *, written: bool) -> Tensor:
        tensor = read_operand(operand)
        # As in a model file, data is ignored on a tensor that gets its value at run time.
        if _has_data(operand) and not written:
            tensor = replace(tensor, data=self.run_filler(number, operand, tensor))
        tensor = validated_tensor(tensor, operand.shape_signature.dim, prefix, written=written)
        if operand.make_sparse:
            data, sparsity = sparsify(tensor)
            tensor = replace(tensor, data=data, extras={**tensor.extras, "sparsity": sparsity})
        if tensor.data is not None:
            tensor.data.flags.writeable = False
        self.data[str(number), operand.name] = tensor.data
        return tensor

    def run_filler(self, number: int, operand: Message, tensor: Tensor) -> Array:
        tag, args = operand.filler.tag, list(operand.filler.arg)
        if tag.lower() == fillers.SHARED:
            data = self.data.get((args[0], args[1])) if len(args) == 2 else None
            if data is None:
                raise ModelError(
                    "the shared filler takes the graph number and the name of an earlier constant"
                )
            return data
        # Seeding by name keeps an operand's values when others are added or moved.
        seed = [zlib.crc32(operand.name.encode()), number, self.seed]
        return fillers.fill(tag, args, tensor.dtype, element_count(tensor), seed)

    def node(self, number: int, position: int, operation: Message) -> Node:
        with located(f"operation {position} {operation.type!r:.60}"):
            syntax = language.syntax_for_type(operation.type)
            return Node(
                syntax.op,
                tuple(self.named(number, [name])[0] if name else None for name in operation.input),
                self.named(number, operation.output),
                read_options(operation, syntax),
                position,
                operation.version,
                operation.custom_code or None,
                self.named(number, operation.intermediate),
                read_extras(operation, syntax.op),
            )

    def with_common_versions(self, graphs: Sequence[Graph]) -> tuple[Graph, ...]:
        highest = highest_versions(graphs, lambda node: node.version)

        def versioned(node: Node, operation: Message) -> Node:
            if operation.HasField("exact_version"):
                return as_stated(replace(node, version=operation.exact_version))
            return as_stated(replace(node, version=highest[node.kind]))

        return tuple(
            replace(graph, nodes=tuple(map(versioned, graph.nodes, message.operation)))
            for graph, message in zip(graphs, self.graphs, strict=True)
        )

    def signature(self, message: Message) -> Signature:
        number = message.subgraph_index

        def entry(mapped: Message) -> tuple[str, Tensor]:
            if mapped.HasField("tensor"):
                return mapped.name, self.named(number, [mapped.tensor])[0]
            if not mapped.HasField("tensor_index"):
                raise ModelError(f"{mapped.name!r:.200} has neither `tensor` nor `tensor_index`")
            if mapped.tensor_index >= len(self.tensors[number]):
                raise ModelError(f"there is no operand number {mapped.tensor_index}")
            return mapped.name, self.tensors[number][mapped.tensor_index]

        with located(f"signature {message.signature_key!r:.200}"):
            if number >= len(self.graphs):
                raise ModelError(f"there is no graph {number}")
            inputs, outputs = tuple(map(entry, message.inputs)), tuple(map(entry, message.outputs))
        return Signature(message.signature_key, number, inputs, outputs)


def highest_versions(graphs: Iterable[Graph], version_of: Callable[[Node], int]) -> dict[str, int]:
    """Returns each operator's highest stated version, which a recipe gives to all its uses."""
    highest: dict[str, int] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        version = version_of(node)
        highest[node.kind] = max(version, highest.get(node.kind, version))
    return highest


def _metadata(entry: Message) -> tuple[str | None, bytes]:
    with located(f"metadata {entry.name!r:.200}"):
        return entry.name if entry.HasField("name") else None, fillers.from_base64(entry.base64)


def _attachments(entries: Iterable[Message]) -> tuple[tuple[str, bytes], ...]:
    attachments = []
    for entry in entries:
        with located(f"attachment {entry.name!r:.200}"):
            if not 0 < len(entry.name.encode()) <= _MAX_ZIP_NAME_BYTES or "\0" in entry.name:
                raise ModelError("a zip archive cannot hold that name")
            attachments.append((entry.name, fillers.from_base64(entry.base64)))
    check_attached_size(sum(len(content) for _, content in attachments))
    return tuple(attachments)
