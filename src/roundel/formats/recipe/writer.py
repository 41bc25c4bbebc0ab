"""Writes a model as a recipe: its structure in ONE's language, or all of it with `weights`."""

from typing import BinaryIO

from roundel.errors import UnsupportedError, located
from roundel.formats.flatbuffer.blockwise import with_block_records
from roundel.formats.flatbuffer.ggml_types import with_ggml_labels
from roundel.formats.flatbuffer.versions import version_to_write
from roundel.formats.flatbuffer.writer import circle_only_features
from roundel.formats.recipe import fillers, language
from roundel.formats.recipe.grammar import Message, new_recipe, print_recipe
from roundel.formats.recipe.operands import element_count, write_operand
from roundel.formats.recipe.operations import write_extras, write_options
from roundel.formats.recipe.reader import highest_versions
from roundel.formats.recipe.retention import kept_constants
from roundel.ir import Array, DType, Graph, Model, Node, Signature, Tensor

#: With weights, longer constants go as base64, which is far quicker to read.
_MAX_EXPLICIT_ELEMENTS = 64
_RANDOM_ARGUMENTS = ("0.0", "0.1")
#: The types for which ONE has a gaussian filler.
_RANDOM_TYPES = (
    DType.FLOAT32,
    DType.FLOAT16,
    DType.INT32,
    DType.INT16,
    DType.INT8,
    DType.UINT8,
    DType.UINT4,
)


def write_recipe(
    file: BinaryIO, model: Model, *, weights: bool, external_buffers: bool = False
) -> None:
    if not model.main.tensors:
        raise UnsupportedError("a recipe cannot describe a model that has no tensors")
    recipe = _Writer(with_block_records(with_ggml_labels(model)), lossless=weights).recipe()
    if external_buffers:
        recipe.ext_offset = True
    file.write(print_recipe(recipe, compact=weights))


def _unique_names(graph: Graph) -> dict[Tensor, str]:
    """Names every tensor uniquely, since operations refer to names and "" means no input."""
    taken = {tensor.name for tensor in graph.tensors}
    used, names = {""}, {}
    for index, tensor in enumerate(graph.tensors):
        name = tensor.name
        if name in used:
            name = f"{name or 'tensor'}_{index}"
            while name in taken:
                name += "_"
            taken.add(name)
        used.add(name)
        names[tensor] = name
    return names


def _needs_circlechef(model: Model) -> bool:
    """Whether the model is beyond tflchef, which lacks Circle's additions and also UINT4."""
    types = {tensor.dtype for tensor in model.all_tensors}
    return DType.UINT4 in types or any(circle_only_features(model))


class _Writer:
    def __init__(self, model: Model, *, lossless: bool) -> None:
        self.model = model
        self.lossless = lossless
        self.tflchef = not _needs_circlechef(model)
        self.names = [_unique_names(graph) for graph in model.graphs]
        self.versions = highest_versions(model.graphs, version_to_write)
        self.kept = set() if lossless else kept_constants(model)
        #: For bytes that are written already, the graph and the operand that have them.
        self.owners: dict[tuple[int, int], tuple[str, str]] = {}

    def recipe(self) -> Message:
        recipe = new_recipe()
        for number, graph in enumerate(self.model.graphs):
            self.graph(number, graph, recipe.graph.add() if number else recipe)
        for signature in self.model.signatures:
            self.signature(signature, recipe.signature_def.add())
        if self.lossless:
            if self.model.description != recipe.description:
                recipe.description = self.model.description
            for name, content in self.model.metadata:
                recipe.metadata.add(name=name, base64=fillers.to_base64(content))
            for name, content in self.model.attachments:
                recipe.attachment.add(name=name, base64=fillers.to_base64(content))
        return recipe

    def graph(self, number: int, graph: Graph, message: Message) -> None:
        names = self.names[number]
        for tensor, name in names.items():
            operand = message.operand.add(name=name)
            with located(f"tensor {tensor}"):
                write_operand(tensor, operand, lossless=self.lossless)
            if tensor.data is not None:
                operand.filler.tag, args = self.filler(tensor, tensor.data, (str(number), name))
                operand.filler.arg.extend(args)
        for node in graph.nodes:
            with located(node):
                self.node(node, names, message.operation.add())
        message.input.extend(names[tensor] for tensor in graph.inputs)
        message.output.extend(names[tensor] for tensor in graph.outputs)
        if graph.name != language.default_graph_name(number):
            message.name = graph.name
        if self.lossless and graph.debug_metadata_index != -1:
            message.debug_metadata_index = graph.debug_metadata_index

    def filler(self, tensor: Tensor, data: Array, owner: tuple[str, str]) -> tuple[str, list[str]]:
        count = element_count(tensor)
        if not data.size:
            return ("base64" if count or tensor.dtype.bytes_for(0) is None else "explicit"), []
        if self.lossless:
            first = self.owners.setdefault((data.ctypes.data, data.size), owner)
            if first != owner:
                return fillers.SHARED, list(first)
        elif tensor not in self.kept and "compression_type" not in tensor.extras:
            if tensor.dtype in _RANDOM_TYPES:
                return "gaussian", list(_RANDOM_ARGUMENTS)
            return "explicit", []
        listable = not self.lossless or count <= _MAX_EXPLICIT_ELEMENTS
        if listable and (args := fillers.explicit_arguments(data, tensor.dtype, count)):
            return "explicit", args
        return "base64", fillers.to_base64(data)

    def node(self, node: Node, names: dict[Tensor, str], operation: Message) -> None:
        operation.type = language.syntax_of(node.op).type
        operation.input.extend(names[tensor] if tensor else "" for tensor in node.inputs)
        operation.output.extend(names[tensor] for tensor in node.outputs)
        operation.intermediate.extend(names[tensor] for tensor in node.intermediates)
        highest = self.versions[node.kind]
        if highest != operation.version:
            operation.version = highest
        if self.lossless and (version := version_to_write(node)) != highest:
            operation.exact_version = version
        if node.custom_code:
            operation.custom_code = node.custom_code
        write_options(node, operation, lossless=self.lossless, tflchef=self.tflchef)
        write_extras(node, operation, lossless=self.lossless)

    def signature(self, signature: Signature, message: Message) -> None:
        names = self.names[signature.graph]
        for name, tensor in signature.inputs:
            message.inputs.add(name=name, tensor=names[tensor])
        for name, tensor in signature.outputs:
            message.outputs.add(name=name, tensor=names[tensor])
        message.signature_key = signature.key
        message.subgraph_index = signature.graph
