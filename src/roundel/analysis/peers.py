"""Opens other engines for benchmarks, calling each as its own documentation shows."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from roundel.errors import OptionError, RoundelError, UnsupportedError
from roundel.extras import install_hint
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.passes.legalization import for_litert

Run = Callable[..., Sequence[Array]]


def _as_tflite(file: ModelFile) -> bytes:
    if file.dialect is Dialect.TFLITE:
        return bytes(file.content)
    return serialize(for_litert(file.model), Dialect.TFLITE)


def _litert(file: ModelFile, inputs: Sequence[Array], threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=_as_tflite(file), num_threads=threads)
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    input_indices = [detail["index"] for detail in details]
    output_indices = [detail["index"] for detail in interpreter.get_output_details()]

    def run_general(*arrays: Array) -> list[Array]:
        for index, array in zip(input_indices, arrays, strict=False):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    if len(input_indices) != 1 or len(output_indices) != 1:
        return run_general
    (input_index,), (output_index,) = input_indices, output_indices

    def run(array: Array) -> list[Array]:
        """Avoids the loops, whose cost would count against LiteRT on a small model."""
        interpreter.set_tensor(input_index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(output_index)]

    return run


def _onert(file: ModelFile, inputs: Sequence[Array], threads: int) -> Run:
    # onert takes its thread count only from here, and the format only from the file's name.
    os.environ["NUM_THREADS"] = str(threads)
    import onert

    with TemporaryDirectory() as folder:
        path = Path(folder, f"model.{file.format if file.dialect else 'circle'}")
        path.write_bytes(file.content if file.dialect else serialize(file.model, Dialect.CIRCLE))
        session = onert.infer.session(str(path), backends="cpu")
    return lambda *arrays: session.infer(list(arrays))


def _onnxruntime(file: ModelFile, inputs: Sequence[Array], threads: int) -> Run:
    twin = Path(file.name) if file.format == "onnx" else Path(file.name).with_suffix(".onnx")
    if not twin.is_file():
        raise OptionError(
            "onnxruntime reads only ONNX", remedy=f"put the same model's ONNX export at {twin}"
        )
    session = onnxruntime_session(twin, threads)
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def onnxruntime_session(path: Path, threads: int = 1) -> Any:
    """Opens a file in onnxruntime, on the CPU."""
    turn_off_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _openvino(file: ModelFile, inputs: Sequence[Array], threads: int) -> Run:
    if file.format == "onnx":
        return openvino_run(Path(file.name), inputs, threads)
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(_as_tflite(file))
        return openvino_run(path, inputs, threads)


def openvino_run(path: Path, inputs: Sequence[Array], threads: int = 1) -> Run:
    """Opens a file in OpenVINO, which is fastest if it is given the shapes of the `inputs`."""
    turn_off_telemetry()
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if inputs and model.is_dynamic():
        model.reshape({number: list(array.shape) for number, array in enumerate(inputs)})
    # It would otherwise round floats to 16 bits where the CPU has such arithmetic.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    if threads == 1:
        # Pinning moves the calling thread at each run, which is slow on a busy machine.
        settings["ENABLE_CPU_PINNING"] = False
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True).to_tuple()


_PEERS = {"litert": _litert, "onert": _onert, "onnxruntime": _onnxruntime, "openvino": _openvino}


def turn_off_telemetry() -> None:
    """Keeps onnxruntime and OpenVINO from reporting to their makers, as both do once imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # None makes the import fail, and OpenVINO then does without.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def open_peer(name: str, file: ModelFile, inputs: Sequence[Array], threads: int = 1) -> Run:
    """Returns a function like `Session.run`, which has already run once on the inputs."""
    turn_off_telemetry()
    with _captured_stderr() as logged:
        try:
            run = _PEERS[name](file, inputs, threads)
            run(*inputs)
        except ImportError as error:
            remedy = install_hint("ai_edge_litert" if name == "litert" else name)
            raise OptionError(f"{name} is not installed", remedy=remedy) from error
        except RoundelError:
            raise
        except Exception as error:
            reason = " ".join(f"{error} {logged()}".split())
            raise UnsupportedError(f"{name} cannot run {file.name}: {reason:.300}") from error
    return run


@contextmanager
def _captured_stderr() -> Iterator[Callable[[], str]]:
    """Captures what native code logs, since onert gives the reason for a failure only there."""
    sys.stderr.flush()
    original = os.dup(2)
    with TemporaryFile() as log:

        def logged() -> str:
            log.seek(0)
            return log.read().decode(errors="replace")

        os.dup2(log.fileno(), 2)
        try:
            yield logged
        finally:
            os.dup2(original, 2)
            os.close(original)
