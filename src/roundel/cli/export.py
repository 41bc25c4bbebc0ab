"""The `export` command writes a model as C, and reports its RAM, flash, instructions and cycles."""

from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import counted, progress, say, show_json, show_table

_BAR_WIDTH = 24
_OPERATORS_WIDTH = 44


def export(
    model: options.ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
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
            "--name",
            metavar="NAME",
            help="The prefix of the C names. Default: the model's file name.",
        ),
    ] = None,
    ram: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES", help="A RAM budget, such as 40000 or 64K, met at some cost in speed."
        ),
    ] = None,
    blob: Annotated[
        bool, typer.Option("--blob", help="Put the weights in a separate file that can be updated.")
    ] = False,
    relocatable: Annotated[
        bool,
        typer.Option(
            "--relocatable",
            help="Write an image of code and weights, which firmware can load without a rebuild.",
        ),
    ] = False,
    build_system: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="SYSTEM",
            help="Write a library for zephyr, esp-idf, arduino or platformio.",
        ),
    ] = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Also build a shared library for this machine.")
    ] = False,
    signature: options.Signature = None,
    input_shapes: options.InputShapes = None,
    max_shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--max-shapes",
            metavar="SHAPES",
            help='Maxima for dynamic axes, as "[1,128]" or "x=[1,128]". Each run is then given '
            "their lengths.",
        ),
    ] = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Build the C, run it (under QEMU for another CPU), and compare its results with "
            "the reference engine's on random inputs or on --data.",
        ),
    ] = False,
    data: options.DataPaths = None,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    classes: options.DataClasses = None,
    label_column: options.DataLabelColumn = None,
    compiler: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The C compiler: zig, gcc (the cross compiler, for a board), or a path.",
        ),
    ] = None,
    cflags: Annotated[
        str | None,
        typer.Option(
            metavar="FLAGS",
            help='Your compiler flags for --verify, --shared and --relocatable, as in "-Os".',
        ),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Export a training step, which can also run inference.")
    ] = False,
    last: options.Last = None,
    layer: options.Layers = None,
    batch_size: options.BatchSize = None,
    optimizer: options.Optimizer = None,
    momentum: options.Momentum = None,
    loss: options.Loss = None,
    class_axis: options.ClassAxis = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as plain C, for microcontrollers and more.

    Example: roundel export kws.tflite -o kws --target cortex-m4 --verify
    """
    from roundel.api.export import MismatchError, export

    settings = options.training_settings(
        train,
        layers=options.chosen_layers(last, layer),
        batch_size=batch_size,
        optimizer=optimizer,
        momentum=momentum,
        loss=loss,
        class_axis=class_axis or None,
    )
    samples = options.chosen_data(
        data,
        data_format,
        mean,
        deviation,
        resize,
        limit,
        classes=classes,
        label_column=label_column,
    )
    try:
        with progress("Exporting and verifying" if verify or data else "Exporting") as advance:
            report = export(
                model,
                output,
                target,
                name=name,
                ram=ram,
                blob=blob,
                relocatable=relocatable,
                build_system=build_system,
                shared=shared,
                signature=signature,
                input_shapes=options.joined(input_shapes),
                max_shapes=options.joined(max_shapes),
                verify=verify,
                data=samples,
                compiler=compiler,
                cflags=cflags,
                train=settings,
                progress=advance,
            )
    except MismatchError as error:
        _show(error.report, output, as_json)
        raise
    _show(report, output, as_json)


def _show(report: dict[str, Any], output: Path, as_json: bool) -> None:
    if as_json:
        show_json(report)
        return
    _show_steps(report)
    say()
    _show_totals(report)
    files = (Path(file).relative_to(output).as_posix() for file in report["files"])
    say(f"Wrote {', '.join(files)} in {output}")


def _show_steps(report: dict[str, Any]) -> None:
    from roundel.ir.dims import ceil_div

    titles = {"instructions": ">Instructions", "estimated_cycles": ">Est. cycles"}
    measures = [measure for measure in titles if any(step[measure] for step in report["steps"])]
    rows = []
    for number, step in enumerate(report["steps"]):
        operators = " + ".join(step["operators"])
        if len(operators) > _OPERATORS_WIDTH:
            operators = f"{step['operators'][0]} and {len(step['operators']) - 1} more"
        bar = "#" * ceil_div(step["ram_bytes"] * _BAR_WIDTH, report["arena_bytes"])
        counts = [f"{step[measure]:,}" for measure in measures]
        shape = "x".join(map(str, step["shape"]))
        rows.append([number, operators, shape, *counts, f"{step['ram_bytes']:,}", bar])
    count_header = [titles[measure] for measure in measures]
    show_table([">Step", "Operators", "Output", *count_header, ">RAM", ""], rows)


def _show_totals(report: dict[str, Any]) -> None:
    for note in report["notes"]:
        say(note)
    state = f", of which {report['state_bytes']:,} are state" if report["state_bytes"] else ""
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
    if (cycles := report["estimated_cycles"]) is not None:
        say(f"Cycles        {cycles:,}, an estimate for a Cortex-M4 without flash wait states")
    if report["exact"]:
        place = f"QEMU's {report['board']}" if report["board"] else "this machine"
        error = report["float_error"]
        within = f", floats to within {error:.1e} of the largest" if error else ""
        runs = counted(report["runs"], "run")
        say(
            f"Built by {report['compiler']}, it equals the reference in {runs} on {place}{within}.",
            "green",
        )
