"""Implements `one-quantize`, with ONE's defaults and without Roundel's own refinements."""
# ruff: noqa: RUF009 (`key` makes a field)

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from roundel.api.model import Model as PublicModel
from roundel.compat.onecc.documents import JsonObject
from roundel.compat.onecc.keys import key
from roundel.compat.onecc.origins import with_origins
from roundel.compat.onecc.tool import Conversion, Tool, warn, write_circle
from roundel.data import Data, Dataset, Description, for_model, open_data
from roundel.data.hdf5 import pack_list
from roundel.errors import FileError, OptionError, located
from roundel.evaluation.comparison import compare
from roundel.files import replacing
from roundel.formats.source import ModelFile
from roundel.ir import Model
from roundel.progress import Progress
from roundel.quantization.calibration.collect import Calibration, calibrate
from roundel.quantization.calibration.ranges import Ranges, with_recorded_ranges
from roundel.quantization.floats import to_float
from roundel.quantization.mixed_precision.bisection import bisect, check_bisection
from roundel.quantization.mixed_precision.configuration import configuration_of
from roundel.quantization.mixed_precision.patterns import with_patterns
from roundel.quantization.mixed_precision.precisions import named_layers
from roundel.quantization.one.fake_quant import fake_quantize
from roundel.quantization.one.requantize import copy_parameters, force_parameters, requantize
from roundel.quantization.ptq.convert import apply
from roundel.quantization.ptq.weights import quantize_dequantize_weights
from roundel.quantization.scheme import Scheme

_Format = Literal["h5", "hdf5", "list", "filelist", "dir", "directory"]
_Source = Literal["float32", "int8"]

#: The modes in order of precedence, with the keys that each needs.
_MODES = {
    "ampq": (),
    "force_quantparam": ("tensor_name", "scale", "zero_point"),
    "copy_quantparam": ("src_tensor_name", "dst_tensor_name"),
    "fake_quantize": (),
    "requantize": (),
}
#: The metrics as ONE's report names them, for the scripts that read it.
_METRICS = {
    "mae": "MAE",
    "mape": "MAPE",
    "mpeir": "MPEIR",
    "mse": "MSE",
    "top1_match": "Mean Top-1 match ratio",
    "top5_match": "Mean Top-5 match ratio",
}


@dataclass(frozen=True, kw_only=True)
class Quantize(Conversion):
    """Quantize a float model as ONE does, or change one that is quantized."""

    name = "one-quantize"
    example = "-i kws.circle -d clips.h5 -o kws.q8.circle --granularity channel"

    input_data: Path | None = key("The calibration data. Default: random samples.", None, short="d")
    input_data_format: _Format | None = key("By default the format is detected.", None, short="f")
    mean: str | None = key("Subtracted from the samples, as in 127.5 or 124,116,104.", None)
    std: str | None = key("Divides the samples after that. Images need mean or std.", None)
    input_model_dtype: _Source | None = key("float32, or int8 to requantize.", None)
    input_dtype: _Source | None = key("The earlier name of input_model_dtype.", None)
    quantized_dtype: Literal["uint8", "int16", "int8"] | None = key(
        "The type. Default: uint8.", None
    )
    granularity: Literal["layer", "channel"] | None = key(
        "Scales per layer or per channel. Default for uint8: layer.", None
    )
    input_type: str | None = key("One type for all inputs, or a comma-separated list.", None)
    output_type: str | None = key("One type for all outputs, or a comma-separated list.", None)
    quant_config: Path | None = key("A JSON file of types for some layers.", None)
    mode: Literal["percentile", "moving_average"] = key("How to calibrate.", "percentile")
    min_percentile: float = key("The percentile of the samples' minima to use.", 1.0)
    max_percentile: float = key("The percentile of the samples' maxima to use.", 99.0)
    moving_avg_batch: int = key("Samples per batch, for moving_average.", 16)
    moving_avg_const: float = key("The weight of each new batch, for moving_average.", 0.1)
    tf_style_maxpool: bool = key(
        "Give max pooling's output its input's scale.", False, spelling="TF-style_maxpool"
    )
    save_min_max: bool = key("Keep the ranges in the model.", False)
    save_intermediate: bool = key("Keep each stage's model, beside the output.", False)
    generate_profile_data: bool = key("Record where each operator came from.", False, short="p")

    evaluate_result: bool = key("Compare the float model with the fake-quantized result.", False)
    test_data: Path | None = key("The data for evaluate_result. Default: random samples.", None)
    print_mae: bool = key("Show the mean absolute error.", False)
    print_mape: bool = key("Show the mean absolute percentage error.", False)
    print_mpeir: bool = key("Show the mean ratio of peak error to interval.", False)
    print_mse: bool = key("Show the mean squared error.", False)
    print_top1_match: bool = key("Show the top-1 match ratio.", False)
    print_top5_match: bool = key("Show the top-5 match ratio.", False)

    ampq: bool = key("Automatic mixed precision: keep some layers in int16.", False)
    ampq_algorithm: Literal["bisection", "pattern"] = key("How ampq chooses layers.", "bisection")
    ampq_qerror_ratio: float = key("The error to reach: 0 is int16's and 1 is uint8's.", 0.5)
    bisection_type: Literal["auto", "i16_front", "i16_back"] = key(
        "Which end of the network to keep in int16.", "auto"
    )
    ampq_bisection_visq: Path | None = key("Per-layer errors from visq, for auto.", None)
    u8_layernorm_with_s16_variance: bool = key("Keep a layer norm's variance in int16.", False)
    u8_softmax_with_s16_sub_exp: bool = key("Keep a softmax's SUB and EXP in int16.", False)

    force_quantparam: bool = key("Overwrite the parameters of tensors.", False)
    tensor_name: tuple[str, ...] = key("A tensor to overwrite. May be repeated.", ())
    scale: tuple[float, ...] = key("The new scale, for each tensor_name.", ())
    zero_point: tuple[int, ...] = key("The new zero point, for each tensor_name.", ())
    copy_quantparam: bool = key("Copy parameters from tensor to tensor.", False)
    src_tensor_name: tuple[str, ...] = key("A tensor to copy from. May be repeated.", ())
    dst_tensor_name: tuple[str, ...] = key("The tensor to copy to.", ())
    fake_quantize: bool = key("Make a float model that rounds as the quantized one does.", False)
    requantize: bool = key("Convert an int8 model to uint8.", False)

    def __post_init__(self) -> None:
        mode, *overruled = [name for name in _MODES if getattr(self, name)] or [""]
        for name in overruled:
            warn(f"{name} has no effect beside {mode}")
        needed = _MODES.get(mode, ())
        counts = {len(getattr(self, name)) for name in needed}
        if len(counts) > 1 or 0 in counts:
            raise OptionError(f"{mode} needs {', '.join(needed)}, and as many of each")
        source = self.input_model_dtype or self.input_dtype
        if mode == "requantize" and (source, self.quantized_dtype) != ("int8", "uint8"):
            raise OptionError("requantize needs input_model_dtype=int8 and quantized_dtype=uint8")
        if mode in ("", "ampq") and source == "int8":
            raise OptionError("input_model_dtype is int8", remedy="add requantize=True")
        if self._requested_metrics and not self.evaluate_result:
            warn(f"print_{self._requested_metrics[0]} has no effect without evaluate_result")
        self._calibration()

    @property
    def _requested_metrics(self) -> list[str]:
        return [metric for metric in _METRICS if getattr(self, f"print_{metric}")]

    def _calibration(self) -> Calibration:
        percentiles = self.min_percentile, self.max_percentile
        return Calibration(self.mode, *percentiles, self.moving_avg_batch, self.moving_avg_const)

    def run(self, progress: Progress) -> Iterator[str]:
        source = ModelFile(self.input_path).model
        changed = None if self.ampq else self._transform_quantized(source)
        result = changed or (yield from self._quantized(source, progress))
        result = with_origins(result, source if self.generate_profile_data else None)
        # Whatever is wrong with the test data shows before the output is replaced.
        findings = list(self._evaluate(source, result)) if self.evaluate_result else []
        yield write_circle(result, self.output_path)
        yield from findings

    def _transform_quantized(self, model: Model) -> Model | None:
        """Applies the mode that starts from a quantized model, or returns None if none is on."""
        if self.force_quantparam:
            parameters = zip(self.scale, self.zero_point, strict=True)
            return force_parameters(model, dict(zip(self.tensor_name, parameters, strict=True)))
        if self.copy_quantparam:
            pairs = zip(self.src_tensor_name, self.dst_tensor_name, strict=True)
            return copy_parameters(model, list(pairs))
        if self.fake_quantize:
            return fake_quantize(model)
        return requantize(model) if self.requantize else None

    def _quantized(self, source: Model, progress: Progress) -> Generator[str, None, Model]:
        scheme = Scheme.of(
            self.quantized_dtype,
            granularity=self.granularity or ("channel" if self.ampq else None),
            input_type=self.input_type,
            output_type=self.output_type,
            config=self.quant_config,
            tf_style_maxpool=self.tf_style_maxpool,
            save_min_max=self.save_min_max,
            default="uint8",
        )
        model = to_float(source)
        named_layers(model, scheme)
        data = self._data("input_data", self.input_data, model)
        if not self.ampq:
            model = quantize_dequantize_weights(model, scheme)
            yield from self._save_intermediate(model, ".weights_fake_quant.circle")
        elif self.ampq_algorithm == "bisection":
            check_bisection(scheme, self.ampq_qerror_ratio, self._side)
        ranges = calibrate(model, data, self._calibration(), progress=progress)
        yield from self._save_intermediate(
            with_recorded_ranges(model, ranges), ".minmax_recorded.circle"
        )
        if self.ampq:
            scheme = self._mixed_precision(model, ranges, data, scheme)
            if self.save_intermediate:
                with replacing(self.output_path.parent / "FinalConfiguration.mpq.json") as file:
                    file.write(json.dumps(configuration_of(scheme), indent=2).encode())
        quantized = apply(model, ranges, scheme)
        for node, reason in quantized.left_float.items():
            warn(f"{node} stays float: {reason}")
        return quantized.model

    @property
    def _side(self) -> str:
        return self.bisection_type.removeprefix("i16_")

    def _mixed_precision(
        self, model: Model, ranges: Ranges, data: Dataset, scheme: Scheme
    ) -> Scheme:
        if self.ampq_algorithm == "pattern":
            norm, softmax = self.u8_layernorm_with_s16_variance, self.u8_softmax_with_s16_sub_exp
            return with_patterns(model, scheme, layer_norm=norm, softmax=softmax)
        errors = _layer_errors(self.ampq_bisection_visq) if self.ampq_bisection_visq else None
        ratio = self.ampq_qerror_ratio
        return bisect(
            model, ranges, data, scheme, ratio=ratio, side=self._side, layer_errors=errors
        )

    def _data(self, name: str, path: Path | None, model: Model) -> Dataset:
        if path is None:
            warn(f"no {name} is given, so the samples are random and say nothing of real ones")
            request = Data.random()
        else:
            request = Data(path, format=self.input_data_format, mean=self.mean, deviation=self.std)
        request = for_model(request, Description(model), "unused")
        return open_data(request, PublicModel(model).inputs)

    def _save_intermediate(self, model: Model, suffix: str) -> Iterator[str]:
        if self.save_intermediate:
            yield write_circle(model, self.intermediate(self.input_path, suffix))

    def _evaluate(self, source: Model, result: Model) -> Iterator[str]:
        faked = result if self.fake_quantize else fake_quantize(result)
        yield from self._save_intermediate(faked, ".fake_quant.circle")
        data = self._data("test_data", self.test_data, source)
        outputs = compare(source, faked, data, layers=False).outputs
        for metric in self._requested_metrics or ["mae"]:
            for output in outputs:
                if (value := getattr(output, metric)) is not None:
                    unit = "%" if metric == "mape" else ""
                    yield f"{_METRICS[metric]} for {output.first_name} is {value:.6g}{unit}"


def _layer_errors(path: Path) -> dict[str, float]:
    document = JsonObject.read(path)
    with located(path):
        match document["error"]:
            case [dict(errors), *_] if all(isinstance(e, int | float) for e in errors.values()):
                return errors
        raise FileError("`error` should list an object with a number for each layer")


@dataclass(frozen=True, kw_only=True)
class CreateQuantDataset(Tool):
    """Gather the files that a list names in one HDF5 file."""

    name = "one-create-quant-dataset"
    example = "-i numpy -l clips.txt -p clips.h5"

    input_data_format: Literal["rawdata", "numpy"] = key("What the files hold.", short="i")
    data_list: Path = key("A line for each sample, with a file for each input.", short="l")
    output_path: Path = key("Where to write.", short="p")

    def run(self, progress: Progress) -> Iterator[str]:
        count = pack_list(self.data_list, self.output_path, raw=self.input_data_format == "rawdata")
        yield f"Wrote {self.output_path} ({count} {'sample' if count == 1 else 'samples'})"
