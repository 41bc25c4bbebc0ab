import json
import os
from collections import Counter
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options as shared
from roundel.cli.console import progress, say, show_json, show_table
from roundel.errors import FileError, OptionError

if TYPE_CHECKING:
    from roundel.api import Model
    from roundel.quantization.outcome import Outcome

_MOST_LAYERS_SHOWN = 20


def _option(flags: str, metavar: str | None, help: str) -> Any:
    return typer.Option(*flags.split(), metavar=metavar, help=help, show_default=False)


def _switch(name: str, help: str) -> Any:
    return _option(f"--{name}/--no-{name}", None, help)


_KINDS = "int8 (the default), uint8, int16, w4, w8, w16, q4_0, q8_0, or bcq1 to bcq4."
_TYPES = "float32, int8, uint8 or int16; one for all, or one for each."


def quantize(
    context: typer.Context,
    model: shared.ModelPath,
    output: Annotated[Path, _option("--output -o", "FILE", "Ends in .tflite or .circle.")],
    to: Annotated[str | None, _option("--to", "KIND", _KINDS)] = None,
    data: shared.DataPaths = None,
    data_format: shared.DataFormat = None,
    mean: shared.DataMean = None,
    deviation: shared.DataDeviation = None,
    resize: shared.DataResize = None,
    limit: shared.DataLimit = None,
    random: shared.RandomSamples = None,
    granularity: Annotated[
        str | None, _option("--granularity", "HOW", "A weight scale for each channel, or layer.")
    ] = None,
    input_type: Annotated[str | None, _option("--input-type", "TYPES", _TYPES)] = None,
    output_type: Annotated[str | None, _option("--output-type", "TYPES", _TYPES)] = None,
    config: Annotated[
        Path | None, _option("--config", "FILE", "Types for single layers, in ONE's JSON.")
    ] = None,
    method: Annotated[
        str,
        _option(
            "--method",
            "NAME",
            "histogram (the default), minmax, or for ONE's results percentile or moving_average.",
        ),
    ] = "histogram",
    percentiles: Annotated[
        tuple[float, float], _option("--percentiles", "LOW HIGH", "By default 1 and 99.")
    ] = (1, 99),
    moving_average: Annotated[
        tuple[int, float], _option("--moving-average", "BATCH WEIGHT", "By default 16 and 0.1.")
    ] = (16, 0.1),
    optimize: Annotated[bool | None, _switch("optimize", "Optimize the float model first.")] = None,
    equalize: Annotated[bool | None, _switch("equalize", "Even out channels' ranges.")] = None,
    compensate: Annotated[
        bool | None, _switch("compensate", "Round weights so that their errors cancel.")
    ] = None,
    correct_bias: Annotated[
        bool | None, _switch("correct-bias", "Take each layer's mean error out of its bias.")
    ] = None,
    budget: Annotated[
        float | None,
        _option("--budget", "ERROR", "Widen the fewest layers for at most this error, as 0.02."),
    ] = None,
    widen_to: Annotated[
        str | None, _option("--widen-to", "TYPE", "By default the narrowest that meets the budget.")
    ] = None,
    error_ratio: Annotated[
        float | None,
        _option("--error-ratio", "R", "Bisect as ONE does: 0 is int16's error, 1 is 8 bits'."),
    ] = None,
    side: Annotated[str, _option("--side", "SIDE", "That in int16: auto, front or back.")] = "auto",
    patterns: Annotated[
        list[str] | None,
        _option("--pattern", "NAME", "Keep the weak part of a layer_norm or softmax in int16."),
    ] = None,
    bits: Annotated[
        float | None, _option("--bits", "MEAN", "Of binary codes: from 1 to 8, as in 3.5.")
    ] = None,
    head_bits: Annotated[
        float | None, _option("--head-bits", "MEAN", "The same for a language model's head.")
    ] = None,
    group: Annotated[
        int | None, _option("--group", "N", "Of binary codes: the most columns that share scales.")
    ] = None,
    save_config: Annotated[
        Path | None, _option("--save-config", "FILE", "Write the layers' types, for --config.")
    ] = None,
    record_ranges: Annotated[
        bool, _option("--record-ranges", None, "Only store the ranges in the float model.")
    ] = False,
    requantize: Annotated[bool, _option("--requantize", None, "Turn int8 into uint8.")] = False,
    fake_quantize: Annotated[
        bool, _option("--fake-quantize", None, "Turn a quantized model into floats that round.")
    ] = False,
    onnx_pairs: Annotated[
        bool, _option("--onnx-pairs", None, "Take the scales from ONNXQuantizeLinear operators.")
    ] = False,
    force: Annotated[
        list[str] | None,
        _option("--force", "NAME=SCALE,ZERO", "Set a quantized tensor's parameters."),
    ] = None,
    copy: Annotated[
        list[str] | None, _option("--copy", "FROM=TO", "Copy a quantized tensor's parameters.")
    ] = None,
    as_json: shared.AsJson = False,
) -> None:
    """Quantize a model, and show what that costs in error.

    Example: roundel quantize model.onnx -o model.tflite --data photos/ --mean 127.5 --std 127.5
    """
    from roundel.api import Model, load
    from roundel.api.model import ir_of
    from roundel.quantization import pipeline
    from roundel.quantization.calibration import Calibration
    from roundel.quantization.codes.pipeline import encode
    from roundel.quantization.codes.request import Request
    from roundel.quantization.options import Options, patterns_in
    from roundel.quantization.outcome import Outcome
    from roundel.quantization.scheme import Scheme

    mode = _mode(context)
    _check_destinations(output, save_config)
    samples = shared.chosen_data(data, data_format, mean, deviation, resize, limit, random)
    calibration = Calibration.of(method, percentiles, moving_average)
    with progress("Calibrating" if record_ranges else "Quantizing") as report:
        original = load(model)
        if record_ranges:
            recorded = pipeline.record_ranges(ir_of(original), samples, calibration, None, report)
            outcome = Outcome(recorded)
        elif mode:
            changed = _changed(original, mode, to, force or copy or [])
            outcome = Outcome(ir_of(changed))
        else:
            types: dict[str, Any] = {
                "granularity": granularity,
                "input_type": input_type,
                "output_type": output_type,
                "config": config,
            }
            options = Options(
                calibration,
                optimize=optimize,
                equalize=equalize,
                compensate=compensate,
                correct_bias=correct_bias,
                budget=budget,
                widen_to=widen_to,
                error_ratio=error_ratio,
                side=side,
                patterns=patterns_in(patterns or ()),
            )
            others = types | {"save_config": save_config}
            request = Request.of(to, options, others, bits=bits, head_bits=head_bits, group=group)
            if request:
                request.check_destination(output)
                outcome = encode(ir_of(original), samples, request, None, report)
            else:
                scheme = Scheme.of(to, **types)
                outcome = pipeline.quantize(ir_of(original), samples, scheme, options, None, report)
        # The output may take the input's place.
        size = model.stat().st_size if model.is_file() and not _is_recipe(model) else None
        Model(outcome.model).save(output, weights=_is_recipe(output))
    if save_config:
        _save_configuration(outcome, save_config)
    sizes = size, output.stat().st_size
    if as_json:
        show_json({"model": str(output), "bytes": sizes} | outcome.to_json())
    else:
        _show(outcome, output, *sizes, is_random=bool(random))


#: Each mode other than quantizing, with the options that it reads.
_READING = {"data", "data_format", "mean", "deviation", "resize", "limit", "random"}
_MODES = {
    "record_ranges": _READING | {"method", "percentiles", "moving_average"},
    "requantize": {"to"},
    "fake_quantize": set(),
    "onnx_pairs": set(),
    "force": set(),
    "copy": set(),
}


def _mode(context: typer.Context) -> str | None:
    """Refuses options that would have no effect."""
    given = {
        name: parameter.opts[0]
        for parameter in context.command.params
        if (name := parameter.name) and name not in ("model", "output", "as_json")
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    mode = next((name for name in _MODES if name in given), None)
    for name, flag in given.items():
        if mode and name != mode and name not in _MODES[mode]:
            raise typer.BadParameter(f"{flag} does not go with {given[mode]}")
    return mode


def _check_destinations(output: Path, configuration: Path | None) -> None:
    """Before the long work, not after it."""
    if output.suffix.lower() not in (".tflite", ".circle", ".recipe"):
        raise OptionError(
            f"cannot tell which format to write from the name {output}",
            remedy="end it in .tflite or .circle",
        )
    if configuration and configuration.suffix.lower() != ".json":
        raise OptionError(
            f"cannot write the configuration to {configuration}", remedy="end its name in .json"
        )
    for path in filter(None, (output, configuration)):
        if not os.path.isdir(path.parent):  # noqa: PTH112 (Path raises for a name that is too long)
            raise FileError(f"cannot write {path}: there is no folder {path.parent}")


def _changed(model: "Model", mode: str, to: str | None, entries: list[str]) -> "Model":
    from roundel.api import Model, requantizing
    from roundel.api.model import ir_of
    from roundel.quantization.onnx_pairs import quantize_onnx_fq_model

    if mode == "requantize":
        return requantizing.requantize(model, to or "uint8")
    if mode == "fake_quantize":
        return requantizing.fake_quantize(model)
    if mode == "onnx_pairs":
        return Model(quantize_onnx_fq_model(ir_of(model)))
    if mode == "force":
        return requantizing.force_quantization(model, dict(map(_forced, entries)))
    return requantizing.copy_quantization(model, list(map(_copied, entries)))


def _forced(entry: str) -> tuple[str, tuple[float, int]]:
    try:
        name, numbers = entry.rsplit("=", 1)
        scale, zero_point = numbers.split(",")
        return name, (float(scale), int(zero_point))
    except ValueError as error:
        raise typer.BadParameter(f"{entry!r} is not NAME=SCALE,ZERO_POINT") from error


def _copied(entry: str) -> tuple[str, str]:
    source, sign, destination = entry.partition("=")
    if not sign:
        raise typer.BadParameter(f"{entry!r} is not FROM=TO")
    return source, destination


def _is_recipe(path: Path) -> bool:
    return path.suffix.lower() == ".recipe"


def _save_configuration(outcome: "Outcome", path: Path) -> None:
    from roundel.files import replacing
    from roundel.quantization.configuration import configuration_of

    assert outcome.scheme is not None
    with replacing(path) as file:
        file.write(json.dumps(configuration_of(outcome.scheme), indent=2).encode() + b"\n")


def _show_layers(heading: str, rows: list[dict[str, str]], last: str) -> None:
    if len(rows) > _MOST_LAYERS_SHOWN:
        counts = Counter((row["operator"], row[last]) for row in rows).most_common()
        shown = [[count, *kind] for kind, count in counts[:_MOST_LAYERS_SHOWN]]
        show_table([f">{heading}", "Operator", last.title()], shown)
        say(f"--json lists all {len(rows)}.")
    elif rows:
        show_table([heading, "Operator", last.title()], [row.values() for row in rows])
    if rows:
        say()


def _show(
    outcome: "Outcome", output: Path, before: int | None, after: int, *, is_random: bool
) -> None:
    from roundel.quantization.outcome import relative_error

    report = outcome.to_json()
    _show_layers("Of another type", report["layers"], "type")
    _show_layers("Left in float", report["left_float"], "reason")
    ratio = f", {after / before:.0%} of the original's {before:,}" if before else ""
    say(f"Wrote {output} ({after:,} bytes{ratio})")
    if bits := report.get("bits_per_weight"):
        say(f"The encoded matrices take {bits:.2f} bits for each weight, scales included.")
    if text := report.get("text"):
        say(
            "On the text's first {tokens:,} tokens, perplexity goes from {:.2f} to {:.2f}, and the "
            "likeliest token is the same for {top1_match:.1%}.".format(
                *(inf if each is None else each for each in text["perplexity"]), **text
            )
        )
        return
    if not (comparison := outcome.comparison):
        if report["to"]:
            say("The error was not measured, since that takes --data and an output of numbers.")
        return
    kind = "random samples, which say little about real ones" if is_random else "samples"
    say(f"Against the original, on {comparison.samples} {kind}:")
    rows = [
        [
            found.name,
            f"{relative_error(found):.2%}",
            f"{found.sqnr:.1f} dB",
            f"{found.max_error:.3g}",
            "" if found.top1_match is None else f"{found.top1_match:.1%}",
        ]
        for found in comparison.outputs
    ]
    show_table(["Output", ">Error", ">SQNR", ">Largest error", ">Same top-1"], rows)
    if comparison.accuracy:
        say("Accuracy goes from {:.1%} to {:.1%}.".format(*comparison.accuracy))
