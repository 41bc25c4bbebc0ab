"""The `quantize` command quantizes a float model, or changes a quantized one."""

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


_KINDS = (
    "int8, uint8, int16, dynamic, w8a16 (TFLite's 16x8), w4a8, w4, w8, w16, q4_0, q8_0, or bcq1 to "
    "bcq4. By default int8, or the fastest mix of types that keeps the model's accuracy."
)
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
    input_shapes: options.InputShapes = None,
    granularity: Annotated[
        str | None, option("--granularity", "HOW", "One weight scale per `channel` or per `layer`.")
    ] = None,
    input_type: Annotated[str | None, option("--input-type", "TYPES", _TYPES)] = None,
    output_type: Annotated[str | None, option("--output-type", "TYPES", _TYPES)] = None,
    config: Annotated[
        Path | None, option("--config", "FILE", "Per-layer types, in ONE's JSON format.")
    ] = None,
    method: Annotated[
        str,
        option(
            "--method",
            "NAME",
            "The calibration method: histogram (the default), minmax, or ONE's percentile or "
            "moving_average.",
        ),
    ] = "histogram",
    percentiles: Annotated[
        tuple[float, float],
        option("--percentiles", "LOW HIGH", "For --method percentile. Default: 1 99."),
    ] = (1, 99),
    moving_average: Annotated[
        tuple[int, float],
        option("--moving-average", "BATCH WEIGHT", "For --method moving_average. Default: 16 0.1."),
    ] = (16, 0.1),
    optimize: Annotated[bool | None, _switch("optimize", "Optimize the float model first.")] = None,
    equalize: Annotated[bool | None, _switch("equalize", "Apply cross-layer equalization.")] = None,
    compensate: Annotated[
        bool | None, _switch("compensate", "Round weights so that their errors cancel (GPTQ).")
    ] = None,
    correct_bias: Annotated[
        bool | None, _switch("correct-bias", "Subtract each layer's mean error from its bias.")
    ] = None,
    budget: Annotated[
        float | None,
        option(
            "--budget",
            "ERROR",
            "Keep the output error below this, such as 0.02, with the fastest mix of types.",
        ),
    ] = None,
    widen_to: Annotated[
        str | None,
        option(
            "--widen-to",
            "TYPE",
            "The wider type for --budget. Default: the narrowest that meets it.",
        ),
    ] = None,
    error_ratio: Annotated[
        float | None,
        option(
            "--error-ratio",
            "R",
            "Mixed precision by ONE's bisection: the error to reach, from 0 (that of int16) "
            "to 1 (that of 8 bits).",
        ),
    ] = None,
    side: Annotated[
        str,
        option(
            "--side",
            "SIDE",
            "Which end of the network --error-ratio keeps in int16: front, back or auto.",
        ),
    ] = "auto",
    patterns: Annotated[
        list[str] | None,
        option(
            "--pattern", "NAME", "Keep the sensitive operators of a layer_norm or softmax in int16."
        ),
    ] = None,
    bits: Annotated[
        float | None,
        option("--bits", "MEAN", "For BCQ: mean bits per weight, from 1 to 8, such as 3.5."),
    ] = None,
    head_bits: Annotated[
        float | None, option("--head-bits", "MEAN", "Like --bits, for a language model's head.")
    ] = None,
    group: Annotated[
        int | None,
        option("--group", "N", "For BCQ: the maximum number of columns that share scales."),
    ] = None,
    kv_cache: Annotated[
        str | None,
        option("--kv-cache", "TYPE", "For a language model: int8 (the default) or float32."),
    ] = None,
    save_config: Annotated[
        Path | None, option("--save-config", "FILE", "Write the layers' types, for --config.")
    ] = None,
    record_ranges: Annotated[
        bool,
        option("--record-ranges", None, "Only calibrate, and store the ranges in the float model."),
    ] = False,
    requantize: Annotated[
        bool, option("--requantize", None, "Convert an int8 model to uint8.")
    ] = False,
    fake_quantize: Annotated[
        bool,
        option(
            "--fake-quantize",
            None,
            "Convert a quantized model to a float one that simulates its rounding.",
        ),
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
    """Quantize a model, and show its new size and its error.

    Example: roundel quantize model.onnx -o model.tflite --data photos/ --mean 127.5 --std 127.5

    Example: roundel quantize two.tflite -o q.tflite --data encode=a.npz --data decode=b.npz

    Example: roundel quantize smol.circle -o smol-q4_0.circle --to q4_0
    """
    mode = _mode(context)
    # The float model cannot be recovered from a quantized one.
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
        input_shapes=input_shapes,
        classes=classes,
        label_column=label_column,
    )
    from roundel.api import quantize as api
    from roundel.api.model import Model, model_file
    from roundel.cli.quantize_report import show_result

    _check_weight_only(to, output, save_config)
    with progress("Calibrating" if record_ranges else "Quantizing") as advance:
        file = model_file(model)
        size = None if file.format == "recipe" else file.size
        calibration: dict[str, Any] = {
            "method": method,
            "percentiles": percentiles,
            "moving_average": moving_average,
            "progress": advance,
        }
        if record_ranges:
            quantized = api.calibrate(Model(file), samples, **calibration)
        elif mode:
            quantized = _transform_quantized(Model(file), mode, to, force or copy or [])
        else:
            quantized = api.quantize(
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
                kv_cache=kv_cache,
                **calibration,
            )
        quantized.save(output, weights=True)
    result = api.quantization_result(quantized)
    if save_config:
        _save_configuration(result, save_config)
    sizes = size, output.stat().st_size
    if as_json:
        show_json(
            {"output": str(output), "bytes": sizes} | result.to_json() | classes_json(samples)
        )
    else:
        show_result(result, output, *sizes, has_data=bool(samples), is_random=bool(random))
        show_classes(samples)


_DATA_OPTIONS = {"data", "data_format", "mean", "deviation", "resize", "limit", "random"}
_DATA_OPTIONS |= {"classes", "label_column", "input_shapes"}
#: Each mode other than quantizing, with the options that it reads.
_MODES = {
    "record_ranges": _DATA_OPTIONS | {"method", "percentiles", "moving_average"},
    "requantize": {"to"},
    "fake_quantize": set(),
    "onnx_pairs": set(),
    "force": set(),
    "copy": set(),
}


def _mode(context: typer.Context) -> str | None:
    """Returns the mode that a flag selects, and refuses options that the mode would ignore."""
    flags = {
        name: parameter.opts[0]
        for parameter in context.command.params
        if (name := parameter.name) and name not in ("model", "output", "as_json")
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    mode = next((name for name in _MODES if name in flags), None)
    for name, flag in flags.items():
        if mode and name != mode and name not in _MODES[mode]:
            raise typer.BadParameter(f"{flag} does not go with {flags[mode]}")
    return mode


def _check_weight_only(to: str | None, output: Path, configuration: Path | None) -> None:
    from roundel.quantization.weight_only.request import KINDS

    if (kind := str(to).strip().lower().replace("-", "_")) not in KINDS:
        return
    if output.suffix.lower() == ".tflite":
        raise OptionError(f"TFLite has no {kind}", remedy="end the output's name in .circle")
    if configuration:
        raise OptionError(f"the option `save config` does not go with {kind}")


def _transform_quantized(model: "Model", mode: str, to: str | None, entries: list[str]) -> "Model":
    from roundel.api import requantize as api
    from roundel.api.model import Model, ir_of
    from roundel.quantization.one.onnx_pairs import quantize_onnx_fq_model

    if mode == "requantize":
        return api.requantize(model, to or "uint8")
    if mode == "fake_quantize":
        return api.fake_quantize(model)
    if mode == "onnx_pairs":
        return Model(quantize_onnx_fq_model(ir_of(model)))
    if mode == "force":
        return api.force_quantization(model, dict(map(_parse_force, entries)))
    return api.copy_quantization(model, list(map(_parse_copy, entries)))


def _parse_force(entry: str) -> tuple[str, tuple[float, int]]:
    try:
        name, numbers = entry.rsplit("=", 1)
        scale, zero_point = numbers.split(",")
        return name, (float(scale), int(zero_point))
    except ValueError as error:
        raise typer.BadParameter(f"{entry!r} is not NAME=SCALE,ZERO_POINT") from error


def _parse_copy(entry: str) -> tuple[str, str]:
    source, sign, destination = entry.partition("=")
    if not sign:
        raise typer.BadParameter(f"{entry!r} is not FROM=TO")
    return source, destination


def _save_configuration(result: "QuantizationResult", path: Path) -> None:
    from roundel.files import replacing
    from roundel.quantization.mixed_precision.configuration import configuration_of

    assert result.scheme is not None
    with replacing(path) as file:
        file.write(json.dumps(configuration_of(result.scheme), indent=2).encode() + b"\n")
