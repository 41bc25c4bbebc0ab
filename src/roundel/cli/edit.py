"""The `edit` command selects nodes, changes outputs and sets input shapes."""

from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_written
from roundel.cli.destinations import MODEL, expect_destination


def edit(
    model: options.ModelPath,
    output: options.OutputModel,
    by_id: Annotated[
        list[str] | None,
        typer.Option(metavar="1-3,5", help="Keep only the nodes at these positions, from 0."),
    ] = None,
    by_name: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Keep only the nodes that write these tensors."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Make these tensors the outputs.")
    ] = None,
    input_shapes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPES", help='"[1,2],[3,4]" for all inputs, or "x=[1,2]". -1 is dynamic.'
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Extract nodes, change the outputs or set input shapes.

    Several edits in one command are applied in that order.

    Example: roundel edit kws.tflite -o batch.tflite --input-shapes "[8,49,10,1]"
    """
    if not (by_id or by_name or outputs or input_shapes):
        raise typer.BadParameter("give --by-id, --by-name, --outputs or --input-shapes")
    expect_destination(output, "model", *MODEL)
    from roundel.api.model import load

    with progress("Editing"):
        edited = load(model)
        if by_id or by_name:
            edited = edited.select(",".join(by_id or ()), names=by_name or ())
        if outputs:
            edited = edited.with_outputs(outputs)
        if input_shapes:
            edited = edited.with_input_shapes(",".join(input_shapes))
        edited.save(output, weights=True)
    show_written(output, as_json)
    if as_json:
        return
    for role, ports in (("input ", edited.inputs), ("output", edited.outputs)):
        for port in ports:
            say(f"{role} {port}")
