from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli import options
from roundel.cli import train as training
from roundel.cli.console import progress, say, show_json, show_table

_BAR = 24
_MOST_OPERATORS = 44


def export(
    model: options.ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the files.")
    ],
    target: Annotated[
        str,
        typer.Option(
            "--target",
            metavar="NAME",
            help="portable, cortex-m0, cortex-m4, cortex-m55, rv32imc, host, or another CPU's "
            "target, such as neon-dot or avx2.",
        ),
    ] = "portable",
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Begins each C name. By default, the model file's."
        ),
    ] = None,
    ram: Annotated[
        str | None,
        typer.Option(metavar="BYTES", help="Trade time to fit this much RAM, as in 40000 or 64K."),
    ] = None,
    blob: Annotated[
        bool, typer.Option("--blob", help="Put the weights in a file that can be replaced.")
    ] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Also build a shared library for this machine.")
    ] = False,
    signature: Annotated[
        str | None, typer.Option(metavar="KEY", help="Export this one of the model's signatures.")
    ] = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Build it, run it under QEMU, and compare it with the reference on random inputs "
            "or on --data.",
        ),
    ] = False,
    data: options.DataPaths = None,
    compiler: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="zig, gcc (arm-none-eabi-gcc for Arm), or a path."),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Export a step of training, which can also predict.")
    ] = False,
    last: training.Last = None,
    layer: training.Layers = None,
    batch_size: training.BatchSize = None,
    optimizer: training.Optimizer = None,
    momentum: training.Momentum = None,
    loss: training.Loss = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as plain C, for a microcontroller or for running without Python.

    Example: roundel export kws.tflite -o kws --target cortex-m4 --verify
    """
    from roundel.api.exporting import expect_exact, write_export

    settings = {
        "layers": training.chosen_layers(last, layer),
        "batch_size": batch_size,
        "optimizer": optimizer,
        "momentum": momentum,
        "loss": loss,
    }
    if not train and any(value is not None for value in settings.values()):
        raise typer.BadParameter("the settings of training apply to --train, which is not given")
    with progress("Exporting and verifying" if verify or data else "Exporting") as advance:
        report = write_export(
            model,
            output,
            target,
            name=name,
            ram=ram,
            blob=blob,
            shared=shared,
            signature=signature,
            verify=verify,
            data=options.chosen_data(data),
            compiler=compiler,
            train=settings if train else False,
            progress=advance,
        )
    if as_json:
        show_json(report)
    else:
        _show_steps(report)
        say()
        _show_totals(report)
        say(f"Wrote {', '.join(Path(file).name for file in report['files'])} in {output}")
    expect_exact(report)


def _show_steps(report: dict[str, Any]) -> None:
    counted = report["instructions"] is not None
    rows = []
    for number, step in enumerate(report["steps"]):
        operators = " + ".join(step["operators"])
        if len(operators) > _MOST_OPERATORS:
            operators = f"{step['operators'][0]} and {len(step['operators']) - 1} more"
        bar = "#" * -(-step["ram_bytes"] * _BAR // report["arena_bytes"])
        counts = [f"{step['instructions']:,}"] if counted else []
        shape = "x".join(map(str, step["shape"]))
        rows.append([number, operators, shape, *counts, f"{step['ram_bytes']:,}", bar])
    show_table([">Step", "Operators", "Output", *[">Instructions"] * counted, ">RAM", ""], rows)


def _show_totals(report: dict[str, Any]) -> None:
    for note in report["notes"]:
        say(note)
    state = f", of which {report['state_bytes']:,} are state" * bool(report["state_bytes"])
    say(f"RAM           {report['arena_bytes']:,} bytes with the inputs and outputs{state}")
    constants = f"{report['constant_bytes']:,} bytes of constants"
    if report["flash_bytes"] is None:
        say(f"Flash         {constants}, and the code, which --verify measures")
    else:
        say(f"Flash         {report['flash_bytes']:,} bytes, with {constants}")
    if report["exact"] is None:
        return
    say(f"Stack         {report['stack_bytes']:,} bytes")
    if report["instructions"] is not None:
        say(f"Instructions  {report['instructions']:,}")
    if report["exact"]:
        place = f"QEMU's {report['board']}" if report["board"] else "this machine"
        error = report["float_error"]
        within = f", floats to within {error:.1e} of the largest" * bool(error)
        runs = f"{report['runs']} run{'s' * (report['runs'] > 1)}"
        say(
            f"Built by {report['compiler']}, it equals the reference in {runs} on {place}{within}.",
            "green",
        )
