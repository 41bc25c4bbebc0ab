"""The `convert` command writes a model, or a language model's checkpoint, in another format."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, show_written
from roundel.cli.destinations import MODEL, expect_destination


def convert(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model file, or a language model: its folder, or its name on Hugging Face.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Argument(metavar="OUTPUT", help=options.OUTPUT_HELP)
    ] = None,
    output_option: Annotated[
        Path | None, options.option("--output -o", "FILE", "Another way to give OUTPUT.")
    ] = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Include the weights when writing a .recipe.")
    ] = False,
    seed: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Seed for the constants that a recipe fills at random."
        ),
    ] = 0,
    context: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="A language model's context length in tokens. Default: its own, up to 8192.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        options.option("--to", "TYPE", "Quantize a language model as it is read: q4_0 or q8_0."),
    ] = None,
    kv_cache: Annotated[
        str | None,
        options.option("--kv-cache", "TYPE", "For a quantized one: int8 (the default) or float32."),
    ] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let a .pt2 file run any code that it holds.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a model in another format.

    Example: roundel convert kws.tflite kws.circle

    Example: roundel convert HuggingFaceTB/SmolLM2-135M-Instruct smol.circle --to q4_0
    """
    if output and output_option:
        raise typer.BadParameter("give OUTPUT or -o, but not both")
    if not (output := output or output_option):
        raise typer.BadParameter("give OUTPUT, the file to write")
    loses_weights = output.suffix.lower() == ".recipe" and not weights
    expect_destination(output, "model", *MODEL, keep=[Path(model)] if loses_weights else [])
    import roundel
    from roundel.llm import hub

    with ExitStack() as shown:
        bar = cache(lambda: shown.enter_context(progress("Converting")))
        # A download shows a bar of its own, so this one then waits for the first report.
        if not hub.is_name(model):
            bar()
        converted = roundel.convert(
            model,
            context=context,
            seed=seed,
            to=to,
            kv_cache=kv_cache,
            trust_code=trust_code,
            progress=lambda done: bar()(done),
        )
    with progress("Writing"):
        converted.save(output, weights=weights)
    show_written(output, as_json)
