"""Reads the parts of a connection file as one model."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from roundel.errors import ModelError
from roundel.formats.package.joining import join
from roundel.formats.package.manifest import Endpoint, Manifest
from roundel.formats.package.reader import read_member
from roundel.formats.package.wiring import ModelConnections
from roundel.formats.partition.connections import PartEntry, PartitionFiles
from roundel.ir import Graph, Model


def read_connected(connected: PartitionFiles) -> Model:
    """Checks each part alone, so that an error names its file, and merges them unchecked."""
    source, entries = connected.connections
    files = [entry.file for entry in entries]
    parts = list(map(read_member, files, connected.parts[1:]))
    for entry, part in zip(entries, parts, strict=True):
        _check_ports(entry, part.main)
    models = [_distributor(source, parts), *parts]
    graphs = [model.main for model in models]
    manifest = _manifest(source, (source.file, *files), graphs)
    joined = join(models, ModelConnections(manifest, graphs), manifest.models)
    return replace(joined, description=f"Joined from the parts of {source.file!a}")


def _check_ports(entry: PartEntry, graph: Graph) -> None:
    for side, listed, tensors in (
        ("input", entry.inputs, graph.inputs),
        ("output", entry.outputs, graph.outputs),
    ):
        for name in sorted({*listed} ^ {tensor.name for tensor in tensors}):
            problem = "lacks the listed" if name in listed else "has the unlisted"
            raise ModelError(f"{entry.file!r} {problem} {side} {name!r:.200}")


def _distributor(source: PartEntry, parts: Sequence[Model]) -> Model:
    """Returns an identity model of the source's inputs, since each may feed several parts."""
    wanted = {tensor.name: tensor for part in reversed(parts) for tensor in part.main.inputs}
    if len(set(source.inputs)) < len(source.inputs):
        raise ModelError("two inputs of the source have one name")
    for name in source.inputs:
        if name not in wanted:
            warnings.warn(f"no part reads the input {name!r}, so it is left out", stacklevel=1)
    inputs = tuple(replace(wanted[name]) for name in source.inputs if name in wanted)
    return Model((Graph(inputs, inputs, ()),))


def _manifest(source: PartEntry, files: tuple[str, ...], graphs: Sequence[Graph]) -> Manifest:
    """Turns connections by name into connections by position. The first graph is the source's."""
    producers: dict[str, Endpoint] = {}
    for number, graph in enumerate(graphs):
        passed_through = set(graph.inputs) if number else set()
        for position, tensor in enumerate(graph.outputs):
            if tensor in passed_through:
                continue
            earlier = producers.setdefault(tensor.name, Endpoint(number, position))
            if graphs[earlier.model].outputs[earlier.position] is not tensor:
                both = f"{files[earlier.model]!r} and {files[number]!r}"
                raise ModelError(f"both {both} give {tensor.name!r}")

    def producer(name: str, number: int) -> Endpoint:
        if name not in producers:
            raise ModelError(f"nothing gives {name!r:.200}, which {files[number]!r} needs")
        return producers[name]

    connections = tuple(
        (producer(tensor.name, number), Endpoint(number, position))
        for number, graph in enumerate(graphs[1:], 1)
        for position, tensor in enumerate(graph.inputs)
    )
    if not source.outputs:
        raise ModelError("it lists no outputs of the source")
    inputs = tuple(Endpoint(0, position) for position in range(len(graphs[0].inputs)))
    return Manifest(files, inputs, tuple(producer(name, 0) for name in source.outputs), connections)
