"""The `partition` command splits a model into parts for several backends."""

from pathlib import Path
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table


def partition(
    model: options.ModelPath,
    part: Annotated[
        Path, typer.Option(metavar="FILE", help="The .part file, which assigns nodes to backends.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="The folder to write to. Default: the model's."
        ),
    ] = None,
    backends: Annotated[
        str | None, typer.Option(metavar="A,B", help="Overrides the .part file's list of backends.")
    ] = None,
    default: Annotated[
        str | None, typer.Option(metavar="A", help="Overrides the .part file's default backend.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Split a model into parts for several backends.

    It also writes .conn.json and .conn.ini files, which say how the parts connect.

    Example: roundel partition kws.circle --part kws.part -o parts
    """
    from roundel.api.package import write_partition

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
