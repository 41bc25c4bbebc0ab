"""The `compile` and `sdk` commands make a package of machine code, and the library that runs it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table

PlatformName = Annotated[
    str | None,
    typer.Option(
        "--platform",
        metavar="NAME",
        help="x86_64-linux, aarch64-linux, armv7-linux, aarch64-android or wasm32. "
        "Default: this machine's.",
    ),
]


def compile(
    model: options.ModelPath,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FOLDER", help="The package to write. Default: MODEL.nnpkg."
        ),
    ] = None,
    platform: PlatformName = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Keep only this instruction set. May be repeated. Default: all."
        ),
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Tune code for so many threads, besides 1. May be repeated. Default: 2 and 4.",
        ),
    ] = None,
    also_shapes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPES",
            help='Add code for inputs of these shapes, as in "[-1,96,96,3]". May be repeated.',
        ),
    ] = None,
    fp16: options.Float16 = False,
    train: Annotated[
        bool, typer.Option("--train", help="Add a training step, for the C library's nnfw_train.")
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
    """Compile a model into a package of machine code.

    The package has code for each instruction set of the platform, and the device picks one.
    Session and the C library both run it, and for wasm32 a JavaScript module does.

    Example: roundel compile kws.tflite -o kws --platform aarch64-linux
    """
    from roundel.api import deploy

    settings = options.training_settings(
        train,
        layers=options.chosen_layers(last, layer),
        batch_size=batch_size,
        optimizer=optimizer,
        momentum=momentum,
        loss=loss,
        class_axis=class_axis or None,
    )
    with progress("Compiling") as advance:
        folder = deploy.compile(
            model,
            output,
            platform=platform,
            target=[name for names in target or () for name in names.split(",")],
            threads=threads or (),
            also_shapes=also_shapes or (),
            fp16=fp16,
            train=settings,
            progress=advance,
        )
    show_package(str(folder), as_json)
    if not as_json:
        say(f"Wrote {folder}")


def sdk(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write in.")
    ],
    platform: PlatformName = None,
    float_abi: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For armv7-linux: hard, or softfp as on Tizen. Default: hard."
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Build the C library that runs compiled packages.

    It has ONE's nnfw API, and comes with headers, CMake and pkg-config files and an example.
    For wasm32 this writes a JavaScript module instead, for Node and browsers.

    Example: roundel sdk -o sdk --platform aarch64-linux
    """
    from roundel.deploy.platforms import platform_named
    from roundel.deploy.sdk import write_sdk

    chosen = platform_named(platform).with_float_abi(float_abi)
    with progress("Building"):
        files = write_sdk(output, chosen)
    if as_json:
        show_json({"output": str(output), "platform": chosen.name, "files": files})
    elif chosen.has_c_library:
        say(f"Wrote the C library for {chosen.name}, its headers and an example in {output}")
    else:
        say(f"Wrote the JavaScript module in {output}; import {output / 'roundel.js'}")


def show_package(path: str, as_json: bool) -> None:
    """Describes a compiled package, and executes none of it."""
    from roundel.api.model import compiled_package
    from roundel.deploy.summary import describe

    file = compiled_package(path)
    assert file
    report = describe(file)
    if as_json:
        show_json(report)
        return
    say(path, "bold")
    say(f"Machine code for {report['platform']}, {report['file_bytes']:,} bytes")
    if report["signatures"]:
        say(f"Signatures: {', '.join(report['signatures'])}")
    if report["custom_operators"]:
        say(f"Custom operators to register: {', '.join(report['custom_operators'])}")
    if report["training"]:
        say(
            "Trains by {optimizer} on {loss}, in batches of {batch_size}".format(
                **report["training"]
            )
        )
    say()
    ports = [(role, port) for role in ("input", "output") for port in report[f"{role}s"]]
    show_table(
        ["", "Name", "Type", "Shape", ">Scale", ">Zero point"],
        [[role, *_port_row(port)] for role, port in ports],
    )
    say()
    show_table(
        ["Target", "Threads", ">Programs", ">Code", ">Weights"],
        [
            [
                *(target["name"], ", ".join(map(str, target["threads"])), target["programs"]),
                *(f"{target[key]:,}" for key in ("code_bytes", "weight_bytes")),
            ]
            for target in report["targets"]
        ],
    )


def _port_row(port: dict[str, Any]) -> list[object]:
    axes = zip(port["axis_names"], port["shape"], strict=True)
    shape = f"[{', '.join(name or str(size) for name, size in axes)}]"
    quantization = [f"{port['scale']:.6g}", port["zero_point"]] if port["scale"] else ["", ""]
    return [port["name"], port["dtype"], shape, *quantization]
