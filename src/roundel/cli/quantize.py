import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import progress, show_json
from roundel.cli.data_report import classes_json, show_classes
from roundel.cli.destinations import MODEL, expect_destination
from roundel.cli.options import option
from roundel.errors import OptionError

if TYPE_CHECKING:
    from roundel.api.model import Model
    from roundel.quantization.result import QuantizationResult


def _switch(name: str, help: str) -> Any:
    return option(f"--{name}/--no-{name}", None, help)


_KINDS = "int8 (the default), uint8, int16, w4, w8, w16, q4_0, q8_0, or bcq1 to bcq4."
_TYPES = "float32, int8, uint8 or int16; one for all, or one for each."


def quantize(
    context: typer.Context,
    model: options.ModelPath,
    output: options.OutputModel,
    to: Annotated[str | None, option("--to", "KIND", _KINDS)] = None,
    data: options.DataPaths = None,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    classes: options.DataClasses = None,
    label_column: options.DataLabelColumn = None,
    random: options.RandomSamples = None,
    granularity: Annotated[
        str | None, option("--granularity", "HOW", "A weight scale for each channel, or layer.")
    ] = None,
    input_type: Annotated[str | None, option("--input-type", "TYPES", _TYPES)] = None,
    output_type: Annotated[str | None, option("--output-type", "TYPES", _TYPES)] = None,
    config: Annotated[
        Path | None, option("--config", "FILE", "Types for single layers, in ONE's JSON.")
    ] = None,
    method: Annotated[
        str,
        option(
            "--method",
            "NAME",
            "histogram (the default), minmax, or for ONE's results percentile or moving_average.",
        ),
    ] = "histogram",
    percentiles: Annotated[
        tuple[float, float], option("--percentiles", "LOW HIGH", "By default 1 and 99.")
    ] = (1, 99),
    moving_average: Annotated[
        tuple[int, float], option("--moving-average", "BATCH WEIGHT", "By default 16 and 0.1.")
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
        option("--budget", "ERROR", "Widen the fewest layers for at most this error, as 0.02."),
    ] = None,
    widen_to: Annotated[
        str | None, option("--widen-to", "TYPE", "By default the narrowest that meets the budget.")
    ] = None,
    error_ratio: Annotated[
        float | None,
        option("--error-ratio", "R", "Bisect as ONE does: 0 is int16's error, 1 is 8 bits'."),
    ] = None,
    side: Annotated[str, option("--side", "SIDE", "That in int16: auto, front or back.")] = "auto",
    patterns: Annotated[
        list[str] | None,
        option("--pattern", "NAME", "Keep the weak part of a layer_norm or softmax in int16."),
    ] = None,
    bits: Annotated[
        float | None, option("--bits", "MEAN", "Of binary codes: from 1 to 8, as in 3.5.")
    ] = None,
    head_bits: Annotated[
        float | None, option("--head-bits", "MEAN", "The same for a language model's head.")
    ] = None,
    group: Annotated[
        int | None, option("--group", "N", "Of binary codes: the most columns that share scales.")
    ] = None,
    save_config: Annotated[
        Path | None, option("--save-config", "FILE", "Write the layers' types, for --config.")
    ] = None,
    record_ranges: Annotated[
        bool, option("--record-ranges", None, "Only store the ranges in the float model.")
    ] = False,
    requantize: Annotated[bool, option("--requantize", None, "Turn int8 into uint8.")] = False,
    fake_quantize: Annotated[
        bool, option("--fake-quantize", None, "Turn a quantized model into floats that round.")
    ] = False,
    onnx_pairs: Annotated[
        bool, option("--onnx-pairs", None, "Take the scales from ONNXQuantizeLinear operators.")
    ] = False,
    force: Annotated[
        list[str] | None,
        option("--force", "NAME=SCALE,ZERO", "Set a quantized tensor's parameters."),
    ] = None,
    copy: Annotated[
        list[str] | None, option("--copy", "FROM=TO", "Copy a quantized tensor's parameters.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Quantize a model, and show what that costs in error.

    Example: roundel quantize model.onnx -o model.tflite --data photos/ --mean 127.5 --std 127.5

    Example: roundel quantize smol.circle -o smol-q4_0.circle --to q4_0
    """
    mode = _mode(context)
    # The float model cannot be had back from a quantized one.
    inputs = [None if mode else model, *(data or ())]
    expect_destination(output, "model", *MODEL, keep=inputs)
    expect_destination(save_config, "configuration", ".json")
    samples = options.chosen_data(
        data,
        data_format,
        mean,
        deviation,
        resize,
        limit,
        random,
        classes=classes,
        label_column=label_column,
    )
    from roundel.api import quantizing
    from roundel.api.model import Model
    from roundel.cli.quantize_report import show_outcome
    from roundel.formats.source import ModelFile

    _check_codes(to, output, save_config)
    with progress("Calibrating" if record_ranges else "Quantizing") as advance:
        file = ModelFile(model)
        size = None if file.format == "recipe" else file.size
        calibration: dict[str, Any] = {
            "method": method,
            "percentiles": percentiles,
            "moving_average": moving_average,
            "progress": advance,
        }
        if record_ranges:
            result = quantizing.calibrate(Model(file), samples, **calibration)
        elif mode:
            result = _changed(Model(file), mode, to, force or copy or [])
        else:
            result = quantizing.quantize(
                Model(file),
                samples,
                to,
                granularity=granularity,
                input_type=input_type,
                output_type=output_type,
                config=config,
                optimize=optimize,
                equalize=equalize,
                compensate=compensate,
                correct_bias=correct_bias,
                budget=budget,
                widen_to=widen_to,
                error_ratio=error_ratio,
                side=side,
                patterns=patterns or (),
                bits=bits,
                head_bits=head_bits,
                group=group,
                **calibration,
            )
        result.save(output, weights=True)
    outcome = quantizing.outcome_of(result)
    if save_config:
        _save_configuration(outcome, save_config)
    sizes = size, output.stat().st_size
    if as_json:
        show_json(
            {"output": str(output), "bytes": sizes} | outcome.to_json() | classes_json(samples)
        )
    else:
        show_outcome(outcome, output, *sizes, has_data=bool(samples), is_random=bool(random))
        show_classes(samples)


#: Each mode other than quantizing, with the options that it reads.
_READING = {"data", "data_format", "mean", "deviation", "resize", "limit", "random"}
_READING |= {"classes", "label_column"}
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


def _check_codes(to: str | None, output: Path, configuration: Path | None) -> None:
    from roundel.quantization.weight_only.request import KINDS

    if (kind := str(to).strip().lower().replace("-", "_")) not in KINDS:
        return
    if output.suffix.lower() == ".tflite":
        raise OptionError(f"TFLite has no {kind}", remedy="end the output's name in .circle")
    if configuration:
        raise OptionError(f"the option `save config` does not go with {kind}")


def _changed(model: "Model", mode: str, to: str | None, entries: list[str]) -> "Model":
    from roundel.api import requantizing
    from roundel.api.model import Model, ir_of
    from roundel.quantization.one.onnx_pairs import quantize_onnx_fq_model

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


def _save_configuration(outcome: "QuantizationResult", path: Path) -> None:
    from roundel.files import replacing
    from roundel.quantization.mixed_precision.configuration import configuration_of

    assert outcome.scheme is not None
    with replacing(path) as file:
        file.write(json.dumps(configuration_of(outcome.scheme), indent=2).encode() + b"\n")
