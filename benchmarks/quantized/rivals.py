"""Quantizes an ONNX model by onnxruntime's tools and by NNCF, as their documentation advises."""

import logging
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from time import process_time
from types import SimpleNamespace
from typing import NamedTuple

from roundel.analysis.peers import (
    Run,
    onnxruntime_session,
    open_peer,
    openvino_run,
    turn_off_telemetry,
)
from roundel.formats.source import ModelFile
from roundel.ir import Array

Calibration = Sequence[Sequence[Array]]


class Quantized(NamedTuple):
    run: Run
    #: The CPU time that quantizing took.
    seconds: float


def _onnxruntime(original: Path, path: Path, samples: Calibration, is_transformer: bool) -> None:
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    if is_transformer:
        quantization.quantize_dynamic(
            original, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True
        )
        return
    # Scales for each channel need operator set 13.
    model = onnx.load(original)
    if model.opset_import[0].version < 13:
        onnx.save(onnx.version_converter.convert_version(model, 13), original := path)
    quantization.quant_pre_process(original, path, skip_symbolic_shape=True)
    names = [port.name for port in onnxruntime_session(path).get_inputs()]
    feeds = (dict(zip(names, inputs, strict=True)) for inputs in samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(
        path, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _nncf(original: Path, path: Path, samples: Calibration, is_transformer: bool) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = nncf.quantize(
        openvino.Core().read_model(original),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(model, path, compress_to_fp16=False)


_QUANTIZERS: dict[str, tuple[Callable[[Path, Path, Calibration, bool], None], str]] = {
    "onnxruntime": (_onnxruntime, ".onnx"),
    "OpenVINO": (_nncf, ".xml"),
}
RIVALS = tuple(_QUANTIZERS)


def quantized_by(
    rival: str,
    original: Path,
    samples: Calibration,
    *,
    is_transformer: bool,
    has_one_shape: bool = False,
) -> Quantized:
    """Returns the rival's model. It is kept beside the original, with the time that it took."""
    turn_off_telemetry()
    quantize, suffix = _QUANTIZERS[rival]
    path = original.parent / rival / original.with_suffix(suffix).name
    if not (timing := path.with_suffix(".seconds")).exists():
        path.parent.mkdir(exist_ok=True)
        start = process_time()
        with redirect_stdout(None):
            quantize(original, path, samples, is_transformer)
        timing.write_text(f"{process_time() - start:.2f}")
    if suffix == ".xml":
        run = openvino_run(path, samples[0] if has_one_shape else ())
    else:
        run = open_peer(rival, ModelFile(path), samples[0])
    return Quantized(run, float(timing.read_text()))
