"""Cuts a model into parts, each for one backend, that connect by the names of their tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from roundel.errors import located
from roundel.formats.partition.connections import check_part_count
from roundel.formats.partition.table import PartitionTable
from roundel.formats.partition.writer import as_one_line
from roundel.ir import Graph, Model, Node, Tensor
from roundel.ops.core.inference import check_model
from roundel.passes.surgery.extraction import Extractor, unique_names, with_shapes
from roundel.passes.surgery.partition_groups import grouped
from roundel.passes.surgery.refresh_shapes import infer_declared_shapes


class Part(NamedTuple):
    backend: str
    model: Model


class Partition(NamedTuple):
    #: The main graph, with its tensors named as in the parts.
    source: Graph
    #: In an order in which they can run.
    parts: list[Part]


def partitioned(model: Model, table: PartitionTable) -> Partition:
    """Partitions a model. A node takes its subgraphs with it, and dead nodes are left out."""
    model = with_shapes(replace(model, attachments=()), infer_declared_shapes(model))
    main, extractor = model.main, Extractor(model)
    backends = table.backends_of(main.nodes)
    nodes = extractor.needed_for(main.outputs)
    tied = extractor.sharing_state.intersection(nodes)
    groups = grouped(nodes, backends, main.inputs, table.default, tied) or [[]]
    check_part_count(len(groups))
    interfaces = _interfaces(extractor, groups)
    renamed = _distinctly_named(main, [t for _, outputs in interfaces for t in outputs])
    parts = []
    for number, (group, interface) in enumerate(zip(groups, interfaces, strict=True), 1):
        part = extractor.extract(group, *interface, names=renamed)
        with located(f"part {number}"):
            check_model(part)
        parts.append(Part(backends[group[0]] if group else table.default, part))
    source = main.rewired({tensor: replace(tensor, name=name) for tensor, name in renamed.items()})
    return Partition(source, parts)


def _interfaces(
    extractor: Extractor, groups: Sequence[Sequence[Node]]
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Returns each group's inputs and outputs. The first group also takes unclaimed model ports."""
    main = extractor.model.main
    inputs = [extractor.inputs_of(group) for group in groups]
    read = {tensor for tensors in inputs for tensor in tensors}
    owners = {
        tensor: number
        for number, group in enumerate(groups)
        for node in group
        for tensor in (*node.outputs, *(t for t in node.operands if t.is_variable))
        if tensor.is_variable or tensor in node.outputs
    }
    model_inputs, model_outputs = set(main.inputs), set(main.outputs)
    outputs: list[list[Tensor]] = [[] for _ in groups]
    for tensor in dict.fromkeys([*main.outputs, *owners]):
        if tensor in model_outputs or (tensor in read and tensor not in model_inputs):
            outputs[owners.get(tensor, 0)].append(tensor)
    spare = (t for t in main.inputs if t not in read or (t in model_outputs and t not in owners))
    inputs[0] = list(dict.fromkeys([*inputs[0], *spare]))
    return list(zip(inputs, outputs, strict=True))


def _distinctly_named(graph: Graph, crossing: Sequence[Tensor]) -> dict[Tensor, str]:
    """Returns new names, so that each port's is unique and fits in an INI file."""
    ports = dict.fromkeys([*graph.inputs, *graph.outputs, *crossing])
    names = {tensor: as_one_line(tensor.name) or "tensor" for tensor in ports}
    taken = set(names.values())
    names |= {tensor: tensor.name for tensor in graph.tensors if tensor not in ports}
    unique = zip(names, unique_names(names.values()), strict=True)
    return {t: name for t, name in unique if name != t.name and names[t] in taken}
