from pathlib import Path
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table


def partition(
    model: options.ModelPath,
    part: Annotated[
        Path, typer.Option(metavar="FILE", help="The .part file, which gives nodes to backends.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: the model's folder."),
    ] = None,
    backends: Annotated[
        str | None, typer.Option(metavar="A,B", help="In place of the file's list of backends.")
    ] = None,
    default: Annotated[
        str | None, typer.Option(metavar="A", help="In place of the file's default backend.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Cut a model into parts for several backends.

    Two more files say how the parts connect.

    Example: roundel partition kws.circle --part kws.part -o parts
    """
    from roundel.api.packaging import write_partition

    with progress("Partitioning"):
        written = write_partition(model, part, output, backends, default)
    parts = [
        {**entry._asdict(), "backend": backend, "nodes": len(piece.main.nodes)}
        for entry, (backend, piece) in zip(written.connections.parts, written.parts, strict=True)
    ]
    if as_json:
        source = written.connections.source._asdict()
        show_json({"connections": str(written.path), "source": source, "parts": parts})
        return
    rows = [[entry["file"], entry["backend"], entry["nodes"]] for entry in parts]
    show_table(["Part", "Backend", ">Nodes"], rows)
    say(f"Wrote these, {written.path} and {written.path.with_suffix('.ini')}")
