"""The `optimize` command runs graph passes, and reports what they changed."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table, show_written
from roundel.cli.destinations import MODEL, expect_destination

if TYPE_CHECKING:
    from roundel.evaluation.verified_optimization import Optimization


def optimize(
    model: Annotated[Path | None, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)] = None,
    more_inputs: options.MoreInputPaths = None,
    output: Annotated[
        Path | None, options.option("--output -o", "FILE", options.OUTPUT_HELP)
    ] = None,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            "--pass",
            metavar="NAME",
            help="Run only this pass; may be repeated. `default` is the default pipeline.",
        ),
    ] = None,
    nhwc: Annotated[
        bool, typer.Option("--nhwc", help="Convert rank-4 inputs and outputs from NCHW to NHWC.")
    ] = False,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Compare results before and after, on -i or random inputs."),
    ] = False,
    inputs: options.InputPaths = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Explain why passes left nodes unchanged.")
    ] = False,
    sparsify: Annotated[
        str | None,
        typer.Option(
            "--sparsify-tensor", metavar="NAME", help="Store this constant in a sparse format."
        ),
    ] = None,
    formats: Annotated[
        str,
        typer.Option(
            "--sparsify-format", metavar="d,s", help="Dense (d) or sparse (s), for each axis."
        ),
    ] = "",
    order: Annotated[
        str,
        typer.Option(
            "--sparsify-traversal-order",
            metavar="0,1",
            help="The order in which the axes are stored.",
        ),
    ] = "",
    block_size: Annotated[
        str, typer.Option("--sparsify-block-size", metavar="16,1", help="The size of dense blocks.")
    ] = "",
    block_map: Annotated[
        str,
        typer.Option(
            "--sparsify-block-map", metavar="0,1", help="The axes that are split into blocks."
        ),
    ] = "",
    as_json: options.AsJson = False,
    list_passes: Annotated[bool, typer.Option("--list", help="Only list the passes.")] = False,
) -> None:
    """Rewrite a model into a faster one with the same results.

    Example: roundel optimize mobilenet.onnx -o mobilenet.tflite --verify
    """
    if list_passes:
        _list_passes(as_json)
        return
    paths = options.input_paths(inputs, more_inputs)
    if model is None or output is None:
        raise typer.BadParameter("give MODEL and --output, or --list")
    expect_destination(output, "model", *MODEL)
    from roundel.api.model import Model, ir_of, load
    from roundel.api.optimize import optimize_with_report
    from roundel.data import Description
    from roundel.data.input_files import find_samples
    from roundel.evaluation.verified_optimization import count_operators
    from roundel.passes.surgery.sparsify import sparsified

    names = passes and [name for entry in passes for name in entry.split(",") if name.strip()]
    with progress("Optimizing"):
        original = load(model)
        description = Description(ir_of(original))
        samples = [
            sample.read(original.inputs, description) for sample in find_samples(paths) if paths
        ]
        result = optimize_with_report(
            original, names, nhwc=nhwc, verify=samples or verify, explain=explain
        )
        if sparsify is not None:
            sparse = sparsified(
                result.model,
                sparsify,
                formats=formats.lower().replace(",", " ").split(),
                traversal_order=options.numbers("--sparsify-traversal-order", order, int),
                block_size=options.numbers("--sparsify-block-size", block_size, int),
                block_map=options.numbers("--sparsify-block-map", block_map, int),
            )
            result = result._replace(model=sparse)
        Model(result.model).save(output, weights=True)

    nodes = [count_operators(version).total() for version in (ir_of(original), result.model)]
    if as_json:
        report = {name: value for name, value in result._asdict().items() if name != "model"}
        report |= {"verified": verify or bool(paths), "nodes": nodes}
        show_json({"output": str(output)} | report)
        return
    _show(result, nodes)
    if verify or paths:
        say(f"The results are the same on {'the given' if paths else 'random'} inputs.")
    show_written(output, as_json)


def _list_passes(as_json: bool) -> None:
    from roundel.passes.engine.catalogue import catalogue

    if as_json:
        show_json({"passes": [entry._asdict() for entry in catalogue()]})
    else:
        rows = ([*entry[:3], "; ".join(entry.summaries)] for entry in catalogue())
        show_table(["Pass", "Runs", "Changes", "Does"], rows)


def _show(result: "Optimization", nodes: list[int]) -> None:
    if result.declined:
        show_table(["Pass", "Declined", "Because"], result.declined)
        say()
    if result.passes:
        show_table(["Pass", ">Rewrites"], result.passes.items())
        say()
        changes = [[kind, *counts] for kind, counts in result.operators.items()]
        show_table(["Operator", ">Before", ">After"], [*changes, ["all", *nodes]])
        say()
    else:
        say("No pass found anything to change.")
