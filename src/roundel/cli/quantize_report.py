"""Prints the report of `roundel quantize`: the layers' types, the size and the error."""

from collections import Counter
from math import inf
from pathlib import Path
from typing import Any

from roundel.cli.console import say, short_name, show_table
from roundel.cli.part_report import show_parts
from roundel.quantization.result import QuantizationResult

_MAX_LAYERS_SHOWN = 20


def _show_layers(heading: str, rows: list[dict[str, str]]) -> None:
    if not rows:
        return
    columns = [key for key in ("operator", "type", "reason") if any(key in row for row in rows)]
    titles = [column.title() for column in columns]
    if len(rows) <= _MAX_LAYERS_SHOWN:
        shown = [
            [short_name(row["name"]), *(row.get(column, "") for column in columns)] for row in rows
        ]
        show_table([heading, *titles], shown)
    else:
        # Reasons that differ only in their figure count as one.
        kinds = (
            tuple(row.get(column, "").partition(": ")[0] for column in columns) for row in rows
        )
        counts = Counter(kinds).most_common(_MAX_LAYERS_SHOWN)
        show_table([f">{heading}", *titles], [[count, *kind] for kind, count in counts])
        say(f"--json lists all {len(rows)}.")
    say()


def _show_choice(result: QuantizationResult, report: dict[str, Any]) -> None:
    if result.int8_accuracy_warning:
        mixed = " and ".join(dict.fromkeys([report["to"], *result.layers.values()]))
        say(
            f"It is {mixed}, because in plain int8 {result.int8_accuracy_warning}. "
            "--budget sets the error to allow, and --to int8 insists on int8."
        )
    if result.transforms:
        counts = ", ".join(f"{count} {kind}" for kind, count in result.transforms.items())
        say(f"The dynamic layers' inputs: {counts}.")
    if result.scheme and result.scheme.is_automatic:
        for side in ("inputs", "outputs"):
            if names := [repr(port["name"]) for port in report[side] if port["type"] == "float32"]:
                say(f"These {side} stay float32, which int8 would not carry: {', '.join(names)}.")


def show_result(
    result: QuantizationResult,
    output: Path,
    before: int | None,
    after: int,
    *,
    has_data: bool,
    is_random: bool,
) -> None:
    report = result.to_json()
    _show_layers("Of another type", report["layers"])
    _show_layers("Left in float", report["left_float"])
    ratio = f", {after / before:.0%} of the original's {before:,}" if before else ""
    say(f"Wrote {output} ({after:,} bytes{ratio})")
    _show_choice(result, report)
    if bits := report.get("bits_per_weight"):
        say(f"The encoded matrices take {bits:.2f} bits for each weight, scales included.")
    if text := report.get("text"):
        say(
            "On the text's first {tokens:,} tokens, perplexity goes from {:.2f} to {:.2f}, and the "
            "likeliest token is the same for {top1_match:.1%}.".format(
                *(inf if value is None else value for value in text["perplexity"]), **text
            )
        )
        return
    if not (comparison := result.comparison):
        if report["to"]:
            lacking = "an output of numbers" if has_data else "--data"
            say(f"The error was not measured, since that takes {lacking}.")
        return
    kind = "samples that were held out from calibration" if result.is_held_out else "samples"
    kind = "random samples, which say little about real ones" if is_random else kind
    say(f"Against the original, on {comparison.samples} {kind}:")
    rows = [
        [
            difference.name,
            f"{difference.error:.2%}",
            f"{difference.sqnr:.1f} dB",
            f"{difference.max_error:.3g}",
            "" if difference.top1_match is None else f"{difference.top1_match:.1%}",
        ]
        for difference in comparison.outputs
    ]
    show_table(["Output", ">Error", ">SQNR", ">Largest error", ">Same top-1"], rows)
    show_parts(comparison.outputs)
    if comparison.accuracy:
        say("Accuracy goes from {:.1%} to {:.1%}.".format(*comparison.accuracy))
