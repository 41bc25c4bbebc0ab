"""The `pack` command bundles models into an nnpackage."""

from pathlib import Path
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json


def pack(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="The models, numbered from 0.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="A folder, or a .zip file.")
    ],
    connect: Annotated[
        list[str] | None,
        typer.Option(metavar="FROM=TO", help="Feed an output to an input. May be repeated."),
    ] = None,
    pkg_input: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENDPOINT", help="The package's next input. Default: all unconnected."
        ),
    ] = None,
    pkg_output: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENDPOINT", help="The package's next output. Default: all unconnected."
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Put models in an nnpackage.

    An endpoint (an input or output) is written MODEL:SUBGRAPH:POSITION, or MODEL:POSITION.

    Example: roundel pack front.circle back.circle --connect 0:0:0=1:0:0 -o both
    """
    from roundel.api import package

    connections = []
    for entry in connect or ():
        source, equals, targets = entry.partition("=")
        if not equals:
            raise typer.BadParameter(f"--connect {entry}: write FROM=TO, such as 0:0:0=1:0:0")
        connections += [(source, target) for target in targets.split(",")]
    with progress("Packing"):
        package.pack(
            models,
            output,
            connections=connections,
            pkg_inputs=pkg_input or (),
            pkg_outputs=pkg_output or (),
        )
    if as_json:
        show_json({"output": str(output)})
    else:
        say(f"Wrote {output}")
