from pathlib import Path
from typing import Annotated

import typer

from roundel.cli.console import progress, say, show_json, show_table
from roundel.cli.options import AsJson, InputPaths, ModelPath, MoreInputPaths, input_paths


def _list_passes(wanted: bool) -> None:
    if wanted:
        from roundel.passes.catalogue import catalogue

        show_table(
            ["Pass", "Runs", "Changes", "Does"],
            [[*entry[:3], "; ".join(entry.summaries)] for entry in catalogue()],
        )
        raise typer.Exit


def _numbers(listed: str) -> list[int]:
    try:
        return [int(item) for item in listed.replace(",", " ").split()]
    except ValueError as error:
        raise typer.BadParameter(f"{listed!r} is not a list of whole numbers") from error


def optimize(
    model: ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Ends in .circle or .tflite.")
    ],
    more_inputs: MoreInputPaths = None,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            "--pass",
            metavar="NAME",
            help="Run just this pass; may be repeated. `default` stands for the usual ones.",
        ),
    ] = None,
    nhwc: Annotated[
        bool, typer.Option("--nhwc", help="Make NCHW inputs and outputs of rank 4 NHWC.")
    ] = False,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Compare results before and after, on -i or random inputs."),
    ] = False,
    inputs: InputPaths = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why each pass declined the nodes that it did.")
    ] = False,
    sparsify: Annotated[
        str | None,
        typer.Option("--sparsify-tensor", metavar="NAME", help="Store a constant sparse."),
    ] = None,
    formats: Annotated[
        str, typer.Option("--sparsify-format", metavar="d,s", help="Dense or sparse, by axis.")
    ] = "",
    order: Annotated[
        str,
        typer.Option("--sparsify-traversal-order", metavar="0,1", help="The order of the axes."),
    ] = "",
    block_size: Annotated[
        str, typer.Option("--sparsify-block-size", metavar="16,1", help="The size of dense blocks.")
    ] = "",
    block_map: Annotated[
        str, typer.Option("--sparsify-block-map", metavar="0,1", help="The axes that blocks cut.")
    ] = "",
    as_json: AsJson = False,
    _: Annotated[
        bool, typer.Option("--list", callback=_list_passes, is_eager=True, help="List the passes.")
    ] = False,
) -> None:
    """Rewrite a model into a faster one that gives the same results.

    Example: roundel optimize mobilenet.onnx -o mobilenet.tflite --verify
    """
    from roundel.analysis import optimization
    from roundel.analysis.input_files import find_samples
    from roundel.api import Model
    from roundel.formats.source import ModelFile
    from roundel.passes.pipeline import DEFAULT, NHWC_INTERFACE
    from roundel.passes.sparsify import sparsified

    names = [name for given in passes or [DEFAULT] for name in given.split(",") if name.strip()]
    paths = input_paths(inputs, more_inputs)
    with progress("Optimizing"):
        original = ModelFile(model).model
        samples = [sample.read(Model(original).inputs) for sample in find_samples(paths) if paths]
        result = optimization.optimize(
            original,
            [*names, *(NHWC_INTERFACE if nhwc else ())],
            verify=verify or bool(paths),
            samples=samples,
            explain=explain,
        )
        if sparsify is not None:
            sparse = sparsified(
                result.model,
                sparsify,
                formats=formats.lower().replace(",", " ").split(),
                traversal_order=_numbers(order),
                block_size=_numbers(block_size),
                block_map=_numbers(block_map),
            )
            result = result._replace(model=sparse)
        Model(result.model).save(output, weights=output.suffix.lower() == ".recipe")

    before, after = (optimization.count_operators(m).total() for m in (original, result.model))
    if as_json:
        report = result._asdict() | {"model": str(output), "verified": verify or bool(paths)}
        show_json(report | {"nodes": [before, after]})
        return
    if result.declined:
        show_table(["Pass", "Declined", "Because"], result.declined)
        say()
    if result.passes:
        show_table(["Pass", ">Rewrites"], result.passes.items())
        say()
        changes = [[kind, *counts] for kind, counts in result.operators.items()]
        show_table(["Operator", ">Before", ">After"], [*changes, ["all", before, after]])
        say()
    else:
        say("No pass found anything to change.")
    if verify or paths:
        say(f"The results are the same on {'the given' if paths else 'random'} inputs.")
    say(f"Wrote {output} ({output.stat().st_size:,} bytes)")
