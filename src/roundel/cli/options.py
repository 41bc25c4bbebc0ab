"""Defines the arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from roundel.data import Data


def option(flags: str, metavar: str | None, help: str, **more: Any) -> Any:
    """Returns an option that does not print its default, so that `help` can explain it."""
    return typer.Option(*flags.split(), metavar=metavar, help=help, show_default=False, **more)


class Engine(StrEnum):
    NATIVE = "native"
    REFERENCE = "reference"


MODEL_HELP = "A .tflite, .circle, .onnx or .gguf file, a recipe or an nnpackage."
OUTPUT_HELP = "The model to write: .circle, .tflite or .recipe."
ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help=MODEL_HELP),
]
OutputModel = Annotated[Path, option("--output -o", "FILE", OUTPUT_HELP)]
EngineName = Annotated[
    Engine,
    typer.Option(case_sensitive=False, help="Compiled code (native) or the NumPy interpreter."),
]
Signature = Annotated[
    str | None, option("--signature", "KEY", "The model's signature to use. Default: its first.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
HtmlPath = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Also write an interactive HTML page of the graph."
    ),
]
Threads = Annotated[int, typer.Option(min=1, metavar="N", help="The maximum number of threads.")]
Bfloat = Annotated[
    bool,
    typer.Option("--bf16", help="Multiply matrices in bfloat16, if this CPU is faster that way."),
]
Float16 = Annotated[
    bool,
    typer.Option("--fp16", help="Compute float layers in float16, on Arm CPUs that have it."),
]
NO_FLOAT16 = "--fp16 had no effect: it needs an Armv8.2 CPU, and the target neon-dot or neon-i8mm."
TargetName = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="NAME",
        help="The instruction set: host (the best for this CPU), avx512-zen5, avx512-vbmi, "
        "avx512-vnni, avx512, avx2-vnni, avx2, neon-i8mm, neon-dot, neon or portable.",
    ),
]
InputPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="A .npy file for each input, by name or in order, or one .npz file with them all.",
    ),
]
#: Lets one -i be followed by several files.
MoreInputPaths = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FILE")]

DataPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        "-d",
        metavar="PATH",
        help="Samples: .npy, .npz, CSV, HDF5, a list file, or a folder of arrays, images, WAV "
        "or raw files. May be repeated, as with a .npy file for each input.",
    ),
]
DataFormat = Annotated[
    str | None,
    typer.Option(
        "--data-format",
        metavar="NAME",
        help="arrays, hdf5, list, directory, images, csv or wav, if the content does not show it.",
    ),
]
DataMean = Annotated[
    str | None,
    typer.Option(
        "--mean",
        metavar="M[,M,M]",
        help="The mean to subtract from the data. Images need --mean or --std, unless the "
        "model states them.",
    ),
]
DataDeviation = Annotated[
    str | None,
    typer.Option(
        "--deviation",
        "--std",
        metavar="D[,D,D]",
        help="Divides the data, after --mean is subtracted.",
    ),
]
DataResize = Annotated[
    str | None,
    typer.Option(
        "--resize",
        metavar="HOW",
        help="stretch (the default), crop, or a size such as 256 or 240x320 to crop from. "
        "Makes arrays of uint8 pixels count as images. With crop, recordings are cut or padded.",
    ),
]
DataClasses = Annotated[
    str | None,
    option(
        "--classes",
        "NAMES",
        "Numbers the class folders or text labels: a,b,c in the model's order, a=0,c=2, a file "
        "of names, sorted (as torchvision does), numbers or none.",
    ),
]
DataLabelColumn = Annotated[
    str | None,
    option("--label-column", "NAME", "The CSV column of labels: a name, a number, first or last."),
]
DataLimit = Annotated[
    int | None, typer.Option("--limit", metavar="N", min=1, help="Use the first N samples only.")
]
RandomSamples = Annotated[
    int | None,
    typer.Option("--random", metavar="N", min=1, help="Use N random samples in place of data."),
]
InputShapes = Annotated[
    list[str] | None,
    option(
        "--input-shapes",
        "SHAPES",
        'Sizes for dynamic axes: "[1,2],[3,4]" for all inputs, or "x=[1,2]". Only a batch axis '
        "defaults to 1.",
    ),
]


BatchSize = Annotated[int | None, option("--batch-size", "N", "Samples per training step.", min=1)]
Optimizer = Annotated[str | None, option("--optimizer", "NAME", "adam (the default) or sgd.")]
Momentum = Annotated[float | None, option("--momentum", "M", "The momentum of sgd, such as 0.9.")]
ClassAxis = Annotated[
    list[int] | None,
    option(
        "--class-axis",
        "N",
        "The output's class axis, such as 1 for NCHW. By default it is inferred from the model or "
        "the targets. May be repeated, once for each output.",
    ),
]
Loss = Annotated[
    str | None,
    option(
        "--loss",
        "NAME",
        "mse, mae, or cross-entropy: categorical, sparse or binary. By default it is inferred.",
    ),
]
Last = Annotated[int | None, option("--last", "N", "Train only the last N layers.", min=1)]
Layers = Annotated[
    list[str] | None,
    option("--layer", "NAME", "Train only this layer or tensor; * is a wildcard. May be repeated."),
]


def training_settings(train: bool, **settings: object) -> dict[str, object] | bool:
    """Returns the argument `train` of `export` or `compile`, from --train and its settings."""
    if not train and any(value is not None for value in settings.values()):
        raise typer.BadParameter("the settings of training apply to --train, which is not given")
    return settings if train else False


def chosen_layers(last: int | None, names: list[str] | None) -> int | list[str] | None:
    if last and names:
        raise typer.BadParameter("give --last or --layer, but not both")
    return last or names or None


def chosen_data(
    paths: list[Path] | None,
    format: str | None = None,
    mean: str | None = None,
    deviation: str | None = None,
    resize: str | None = None,
    limit: int | None = None,
    random: int | None = None,
    *,
    classes: str | None = None,
    label_column: str | None = None,
    input_shapes: list[str] | None = None,
) -> "Data | None":
    from roundel.data import Data

    if paths and random:
        raise typer.BadParameter("give --data or --random, but not both")
    if input_shapes and not random:
        raise typer.BadParameter("--input-shapes applies to --random, which is not given")
    if not paths:
        flags: dict[str, object] = {"--data-format": format, "--mean": mean, "--limit": limit}
        flags |= {"--deviation": deviation, "--resize": resize, "--classes": classes}
        for flag, value in (flags | {"--label-column": label_column}).items():
            if value is not None:
                raise typer.BadParameter(f"{flag} applies to --data, which is not given")
        return Data.random(random, input_shapes=joined(input_shapes)) if random else None
    return Data(
        paths,
        format=format,
        mean=None if mean is None else numbers("--mean", mean, float),
        deviation=None if deviation is None else numbers("--deviation", deviation, float),
        resize=resize,
        limit=limit,
        classes=classes,
        label_column=label_column,
    )


def joined(input_shapes: list[str] | None) -> str | None:
    return ",".join(input_shapes) if input_shapes else None


def numbers(flag: str, listed: str, kind: type[int] | type[float]) -> list[Any]:
    try:
        return [kind(item) for item in listed.strip("[]()").replace(",", " ").split()]
    except ValueError as error:
        expected = "whole numbers" if kind is int else "numbers"
        raise typer.BadParameter(f"{flag} is {listed!r}, not a list of {expected}") from error


def input_paths(after_flag: list[Path] | None, following: list[Path] | None) -> list[Path]:
    if following and not after_flag:
        raise typer.BadParameter(f"{following[0]}: put -i before an input, or -o before an output")
    if following and len(after_flag or ()) != 1:
        raise typer.BadParameter(
            f"{following[0]}: give one -i before all the files, or one before each"
        )
    return [*(after_flag or ()), *(following or ())]
