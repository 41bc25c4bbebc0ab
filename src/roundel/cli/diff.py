"""The `diff` command compares two models' outputs and layers."""

from math import isinf, isnan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundel.cli import diff_text, options
from roundel.cli.console import counted, progress, say, short_name, show_json, show_table
from roundel.cli.data_report import classes_json, show_classes
from roundel.cli.destinations import PAGE, expect_destination
from roundel.cli.part_report import show_parts

if TYPE_CHECKING:
    from roundel.api.diff import Comparison, Difference

_WORST_SHOWN = 5
_METRICS = ("SQNR", "Cosine", "MAE", "MAPE", "MPEIR", "MSE", "Top-1", "Top-5")


def diff(
    first: Annotated[
        Path, typer.Argument(metavar="A", help="The reference, such as the float model.")
    ],
    second: Annotated[Path, typer.Argument(metavar="B", help="The model to compare with it.")],
    data: options.DataPaths = None,
    second_data: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Separate data for B, if its inputs differ from A's."),
    ] = None,
    second_mean: Annotated[
        str | None, options.option("--second-mean", "M[,M,M]", "Like --mean, for --second-data.")
    ] = None,
    second_deviation: Annotated[
        str | None,
        options.option(
            "--second-deviation --second-std", "D[,D,D]", "Like --std, for --second-data."
        ),
    ] = None,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    classes: options.DataClasses = None,
    label_column: options.DataLabelColumn = None,
    random: options.RandomSamples = None,
    input_shapes: options.InputShapes = None,
    layers: Annotated[
        bool | None,
        typer.Option(
            "--layers/--no-layers",
            help="List every layer, or compare the outputs alone. By default, list the worst.",
            show_default=False,
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="DB",
            help="The signal-to-noise ratio (SQNR) below which a layer counts as diverged. "
            "Default: 20, or 60 between float models.",
        ),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare two language models on a UTF-8 text file."),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Tokens in each window of --text. Default: 512."),
    ] = None,
    html: options.HtmlPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare two models' outputs and layers.

    Example: roundel diff float.tflite int8.tflite --data held_out.npz --html report.html

    Example: roundel diff smol.circle smol-q4_0.circle --text prose.txt
    """
    if not second_data and (second_mean or second_deviation):
        raise typer.BadParameter("--second-mean and --second-std apply to --second-data")
    if text_file := text or diff_text.text_in_data(first, data):
        unused: dict[str, object] = {"--data": text and data, "--second-data": second_data}
        unused |= {"--data-format": data_format, "--mean": mean, "--deviation": deviation}
        unused |= {"--resize": resize, "--layers": layers or None, "--threshold": threshold}
        unused |= {"--classes": classes, "--label-column": label_column}
        unused |= {"--input-shapes": input_shapes}
        diff_text.refuse_unused(unused | {"--random": random, "--html": html})
        diff_text.diff_text(first, second, text_file, window, limit, as_json)
        return
    if window:
        raise typer.BadParameter("--window applies to --text, which is not given")
    from roundel.api.diff import diff as diff_models
    from roundel.data.tables import is_table

    expect_destination(html, "page", *PAGE)
    samples = options.chosen_data(
        data,
        data_format,
        mean,
        deviation,
        resize,
        limit,
        random,
        input_shapes=input_shapes,
        classes=classes,
        label_column=label_column,
    )
    second_samples = None
    if second_data:
        second_samples = options.chosen_data(
            second_data,
            data_format,
            second_mean,
            second_deviation,
            resize,
            limit,
            classes=classes,
            label_column=label_column if any(map(is_table, second_data)) else None,
        )
    with progress("Comparing") as advance:
        comparison = diff_models(
            first,
            second,
            samples,
            second_data=second_samples,
            layers=layers is not False,
            threshold=threshold,
            progress=advance,
        )
        if html:
            comparison.save_html(html)
    if as_json:
        show_json(comparison.to_json() | classes_json(samples))
        return
    say(f"{second} against {first}, on {counted(comparison.samples, 'sample')}", "bold")
    say()
    _show_outputs(comparison)
    show_classes(samples)
    if comparison.layers:
        say()
        _show_layers(comparison, every=bool(layers))
    if html:
        say(f"Wrote {html}")


def _show_outputs(comparison: "Comparison") -> None:
    show_table(
        ["Output", ">Error", *(f">{name}" for name in _METRICS)],
        [
            [
                short_name(output.name),
                _format_metric(output.error, ".2%"),
                _decibels(output.sqnr),
                _format_metric(output.cosine, ".5f"),
                _format_metric(output.mae),
                _format_metric(output.mape, ".3g", "%"),
                _format_metric(output.mpeir),
                _format_metric(output.mse),
                _format_metric(output.top1_match, ".1%"),
                _format_metric(output.top5_match, ".1%"),
            ]
            for output in comparison.outputs
        ],
    )
    show_parts(comparison.outputs)
    if comparison.accuracy:
        before, after = comparison.accuracy
        say()
        points = 100 * (after - before)
        say(f"Accuracy goes from {before:.2%} to {after:.2%} ({points:+.2f} points).")


def _show_layers(comparison: "Comparison", *, every: bool) -> None:
    layers = comparison.layers
    if not every:
        differing = (layer for layer in layers if not layer.identical)
        layers = tuple(sorted(differing, key=_worst_first)[:_WORST_SHOWN])
    if layers:
        show_table(
            ["Layer" if every else "Worst layers", "Operator", ">SQNR", ">Cosine", ">Max error"],
            [
                [
                    short_name(layer.name),
                    layer.operator,
                    _decibels(layer.sqnr),
                    _format_metric(layer.cosine, ".5f"),
                    _format_metric(layer.max_error),
                ]
                for layer in layers
            ],
        )
        say()
    count, threshold = len(comparison.layers), f"{comparison.threshold:g} dB"
    if diverged := comparison.first_divergence:
        say(
            f"The first layer that diverges, below {threshold}, is {diverged.operator} "
            f"{short_name(diverged.name)!r}: {_decibels(diverged.sqnr)}.",
            "bold",
        )
    elif all(layer.identical for layer in comparison.layers):
        say(f"All {count:,} layers are identical.")
    else:
        say(f"No layer diverges: all {count:,} are above {threshold}.")
    if comparison.unmatched:
        say(f"Layers of B with no match in A: {len(comparison.unmatched):,}.")


def _worst_first(layer: "Difference") -> tuple[bool, float]:
    return not isnan(layer.sqnr), layer.sqnr


def _decibels(sqnr: float) -> str:
    if isnan(sqnr):
        return "not a number"
    return "exact" if isinf(sqnr) and sqnr > 0 else f"{sqnr:.1f} dB"


def _format_metric(value: float | None, form: str = ".3g", unit: str = "") -> str:
    return "-" if value is None or isnan(value) or isinf(value) else f"{value:{form}}{unit}"
