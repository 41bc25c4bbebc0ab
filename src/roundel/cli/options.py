"""Arguments that mean the same in every command that takes them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundel.errors import FileError, OptionError

if TYPE_CHECKING:
    from roundel.data import Data

ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A .tflite or .circle file, a recipe or an nnpackage."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
HtmlPath = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write a page with the graph, to explore."),
]
Threads = Annotated[
    int, typer.Option(min=1, metavar="N", help="The most threads that a run may use.")
]
Bfloat = Annotated[
    bool,
    typer.Option("--bf16", help="Round floats to bfloat16 in products, if that is faster here."),
]
TargetName = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="NAME",
        help="host (the best here), avx512-vnni, avx512, avx2-vnni, avx2, neon-i8mm, neon-dot, "
        "neon or portable.",
    ),
]
InputPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="A .npy file for each input in order, or one .npz file with them all.",
    ),
]
#: Lets one -i be followed by several files.
MoreInputPaths = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")]

DataPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        "-d",
        metavar="PATH",
        help="Samples: .npy, .npz, HDF5, a list file, or a folder of arrays, images or raw files. "
        "May be repeated, as with a .npy file for each input.",
    ),
]
DataFormat = Annotated[
    str | None,
    typer.Option(
        "--data-format",
        metavar="NAME",
        help="arrays, hdf5, list, directory or images, if the content does not show it.",
    ),
]
DataMean = Annotated[
    str | None,
    typer.Option("--mean", metavar="M[,M,M]", help="Subtracted from the data, such as pixels."),
]
DataDeviation = Annotated[
    str | None,
    typer.Option("--deviation", "--std", metavar="D[,D,D]", help="Then divides the data."),
]
DataResize = Annotated[
    str | None,
    typer.Option(
        "--resize",
        metavar="HOW",
        help="stretch (the default), crop, or a size such as 256 or 240x320 to crop from. "
        "Makes arrays of uint8 pixels count as images.",
    ),
]
DataLimit = Annotated[
    int | None, typer.Option("--limit", metavar="N", min=1, help="Use the first N samples only.")
]
RandomSamples = Annotated[
    int | None,
    typer.Option("--random", metavar="N", min=1, help="Use N random samples in place of data."),
]


def expect_html(path: Path | None) -> None:
    """So that a slip of the arguments cannot put the page in a model's place."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"cannot write the page to {path}", remedy="end its name in .html")
    # Before the long work, not after it.
    if path and not os.path.isdir(path.parent):  # noqa: PTH112 (Path raises for too long a name)
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")


def expect_npz(path: Path | None, content: str) -> None:
    if path and path.suffix.lower() != ".npz":
        raise OptionError(f"cannot write the {content} to {path}", remedy="end its name in .npz")


def chosen_data(
    paths: list[Path] | None,
    format: str | None = None,
    mean: str | None = None,
    deviation: str | None = None,
    resize: str | None = None,
    limit: int | None = None,
    random: int | None = None,
) -> "Data | None":
    from roundel.data import Data

    if paths and random:
        raise typer.BadParameter("give --data or --random, but not both")
    if not paths:
        flags = ("--data-format", "--mean", "--deviation", "--resize", "--limit")
        for flag, value in zip(flags, (format, mean, deviation, resize, limit), strict=True):
            if value is not None:
                raise typer.BadParameter(f"{flag} applies to --data, which is not given")
        return Data.random(random) if random else None
    return Data(
        paths,
        format=format,
        mean=_decimals("--mean", mean),
        deviation=_decimals("--deviation", deviation),
        resize=resize,
        limit=limit,
    )


def _decimals(flag: str, listed: str | None) -> list[float] | None:
    if listed is None:
        return None
    try:
        return [float(item) for item in listed.strip("[]()").replace(",", " ").split()]
    except ValueError as error:
        raise typer.BadParameter(f"{listed!r} is not a list of numbers", param_hint=flag) from error


def input_paths(flagged: list[Path] | None, following: list[Path] | None) -> list[Path]:
    if following and len(flagged or ()) != 1:
        raise typer.BadParameter(
            f"{following[0]}: give one -i before all the files, or one before each"
        )
    return [*(flagged or ()), *(following or ())]
