"""Prints the report of `roundel quantize`: the layers' types, the size and the error."""

from collections import Counter
from math import inf
from pathlib import Path

from roundel.cli.console import say, show_table
from roundel.cli.part_report import show_parts
from roundel.quantization.result import QuantizationResult, relative_error

_MAX_LAYERS_SHOWN = 20


def _show_layers(heading: str, rows: list[dict[str, str]], last: str) -> None:
    if len(rows) > _MAX_LAYERS_SHOWN:
        counts = Counter((row["operator"], row[last]) for row in rows).most_common()
        shown = [[count, *kind] for kind, count in counts[:_MAX_LAYERS_SHOWN]]
        show_table([f">{heading}", "Operator", last.title()], shown)
        say(f"--json lists all {len(rows)}.")
    elif rows:
        show_table([heading, "Operator", last.title()], [row.values() for row in rows])
    if rows:
        say()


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
    _show_layers("Of another type", report["layers"], "type")
    _show_layers("Left in float", report["left_float"], "reason")
    ratio = f", {after / before:.0%} of the original's {before:,}" if before else ""
    say(f"Wrote {output} ({after:,} bytes{ratio})")
    if result.int8_accuracy_warning:
        say(
            f"It is {report['to']}, with float inputs and outputs, because in int8 "
            f"{result.int8_accuracy_warning}. For an integer model, use --budget or --to int8."
        )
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
    kind = "random samples, which say little about real ones" if is_random else "samples"
    say(f"Against the original, on {comparison.samples} {kind}:")
    rows = [
        [
            difference.name,
            f"{relative_error(difference):.2%}",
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
