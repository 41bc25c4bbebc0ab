"""The `demo` command runs, quantizes, compares and exports a built-in model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundel.cli import options
from roundel.cli.console import duration, progress, say, show_json

if TYPE_CHECKING:
    from roundel.demo import Demonstration, Evaluation

_SHOWN = 6
_SHADES = " .:*#"
_CELL = 13


def demo(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Save the int8 model and its C code in this folder.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Try the whole workflow on a built-in model.

    It runs, quantizes, compares and exports a classifier of handwritten digits.

    Example: roundel demo
    """
    from roundel.demo import DEVICE, FLOAT_MODEL, MODEL, demonstrate

    with progress("Running, quantizing, comparing and exporting"):
        result = demonstrate(output)
    images, (scores,), exported = len(result.labels), result.comparison.outputs, result.exported
    if as_json:
        show_json(
            {
                "float_model": str(FLOAT_MODEL),
                "float_accuracy": result.original.correct / images,
                "model": str(output / MODEL.name if output else MODEL),
                "model_bytes": result.quantized.model_bytes,
                "target": result.target,
                "images": images,
                "accuracy": result.quantized.correct / images,
                "equals_reference": result.equals_reference,
                "median_us": result.quantized.latency.median,
                "sqnr": scores.sqnr,
                "top1_match": scores.top1_match,
                "export": {
                    key: exported[key] for key in ("target", "arena_bytes", "constant_bytes")
                },
            }
        )
        return

    def summary(evaluation: "Evaluation") -> str:
        speed = f"{duration(evaluation.latency.median)} an image"
        return (
            f"{evaluation.model_bytes:,} bytes, accuracy {evaluation.correct / images:.1%}, {speed}"
        )

    say("A convolutional network that Roundel trained reads handwritten digits.", "bold")
    say()
    _show_digits(result)
    say()
    say(f"Run       float32: {summary(result.original)}")
    say(f"          on {images} held-out images, compiled for {result.target}")
    say(f"Quantize  int8: {summary(result.quantized)}")
    verdict = (
        "equals the reference in every bit"
        if result.equals_reference
        else "DIFFERS from the reference"
    )
    say(f"          calibrated on {result.calibration_images} other images; it {verdict}")
    say(f"Compare   they agree on {scores.top1_match:.1%} of them; SQNR {scores.sqnr:.0f} dB")
    sizes = f"{exported['arena_bytes']:,} bytes of RAM, {exported['constant_bytes']:,} of constants"
    say(f"Export    plain C for {DEVICE}: {sizes}")
    say(f"          in {output}" if output else "          `roundel demo -o DIR` keeps the files")
    say()
    say(f'Next: roundel bench "{output / MODEL.name if output else MODEL}" --profile')


def _show_digits(result: "Demonstration") -> None:
    from roundel.demo import FULL_INK

    def show_row(cells: list[str]) -> None:
        say("".join(cell.ljust(_CELL) for cell in cells).rstrip())

    shades = (result.images[:_SHOWN].astype(int) * (len(_SHADES) - 1) + FULL_INK // 2) // FULL_INK
    for rows in shades.transpose(1, 0, 2):
        show_row(["".join(_SHADES[shade] for shade in row) for row in rows])
    show_row([f"says {p.argmax()} {p.max():.0%}" for p in result.quantized.probabilities[:_SHOWN]])
    show_row([f"  is {label}" for label in result.labels[:_SHOWN]])
