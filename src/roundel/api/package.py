"""Implements `roundel.pack`, which bundles models, and `roundel.partition`, which splits one."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from roundel.api.model import AnyModel, as_path, source_of
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.formats.package.manifest import Endpoint
from roundel.formats.package.writer import write_package
from roundel.formats.partition.connections import Connections
from roundel.formats.partition.table import read_table
from roundel.formats.partition.writer import write_parts
from roundel.formats.source import ModelFile
from roundel.passes.surgery.partition import Part, partitioned


def pack(
    models: AnyModel | Iterable[AnyModel],
    output: PathLike,
    *,
    connections: Iterable[tuple[str, str]] = (),
    pkg_inputs: Iterable[str] = (),
    pkg_outputs: Iterable[str] = (),
) -> None:
    """Writes an nnpackage: a zip archive if `output` ends in `.zip`, and otherwise a folder.

    A connection is an output and the input that it feeds, each as "MODEL:SUBGRAPH:POSITION".
    `pkg_inputs` and `pkg_outputs` default to the endpoints that are not connected.
    """
    is_one = isinstance(models, str | bytes | bytearray | memoryview)
    listed = models if isinstance(models, Iterable) and not is_one else [models]
    write_package(
        [source_of(model) for model in listed],
        as_path(output, "a path"),
        connections=[Endpoint.parse_pair(pair) for pair in connections],
        inputs=[Endpoint.parse(endpoint) for endpoint in pkg_inputs],
        outputs=[Endpoint.parse(endpoint) for endpoint in pkg_outputs],
    )


def partition(
    model: AnyModel,
    part: PathLike,
    output: PathLike | None = None,
    *,
    backends: str | Iterable[str] | None = None,
    default: str | None = None,
) -> Path:
    """Writes a model's parts and their connection files, by default beside the model.

    Returns the path of the `.conn.json` file, which loads as the parts joined. `backends` and
    `default` take the place of those in the `.part` file.
    """
    return write_partition(model, part, output, backends, default).path


class PartitionResult(NamedTuple):
    #: The path of the `.conn.json` file.
    path: Path
    connections: Connections
    parts: list[Part]


def write_partition(
    model: AnyModel,
    part: PathLike,
    output: PathLike | None,
    backends: str | Iterable[str] | None,
    default: str | None,
) -> PartitionResult:
    part_file = as_path(part, "the path of a .part file")
    folder = None if output is None else as_path(output, "a folder")
    source = source_of(model)
    listed = None if backends is None else _backend_names(backends)
    table = read_table(part_file, listed, default if default is None else str(default))
    if isinstance(source, ModelFile) and source.is_in_memory:
        source = source.model
    if isinstance(source, ModelFile):
        whole, origin = source.model, Path(source.name)
        name = origin.absolute().name
        destination = origin.parent if folder is None else Path(folder)
    elif folder is None:
        raise OptionError("the model has no file to put the parts beside", remedy="name a folder")
    else:
        whole, name, destination = source, "model.circle", Path(folder)
    graph, parts = partitioned(whole, table)
    return PartitionResult(*write_parts(graph, name, parts, destination), parts)


def _backend_names(backends: object) -> list[str]:
    if isinstance(backends, Iterable) and not isinstance(backends, str):
        return list(map(str, backends))
    return [str(backends)]
