"""Reads WAV files with libsndfile, and shapes and scales the waveform for a model's input."""

from pathlib import Path

import numpy as np

from roundel.compiler.program import Port
from roundel.data.request import Data, context_of
from roundel.data.values import takes_reals
from roundel.errors import FileError, InputError, OptionError, located
from roundel.extras import require
from roundel.files import reading
from roundel.ir import Array, DType

_PCM16 = 32768
#: A quantized input whose range goes beyond this was not made for a waveform from -1 to 1.
_WIDEST_WAVEFORM = 16


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in (".wav", ".wave")


def read_recording(path: Path, port: Port, data: Data, number: int) -> Array:
    """Returns values from -1 to 1 for input `number`, or 16-bit PCM if it is plain int16."""
    require("reading WAV files", "soundfile")
    import soundfile

    with reading(path) as file:
        try:
            frames, rate = soundfile.read(file.fileno(), always_2d=True, closefd=False)
        except (soundfile.SoundFileError, ValueError, MemoryError) as error:
            raise FileError(f"{path} is not a whole WAV file of a known kind") from error
    with located(path):
        if not len(frames):
            raise InputError("it has no sound")
        _check_rate(rate, data, number)
        return _scale_waveform(_reshape_waveform(frames, rate, port, data), port, data)


def _check_rate(rate: int, data: Data, number: int) -> None:
    expected = {
        "the model's metadata asks for": context_of(data).model.input(number).sample_rate,
        "the training data has": context_of(data).training_findings.sample_rate,
        "earlier recordings have": context_of(data).findings.sample_rate,
    }
    for source, other in expected.items():
        if other and other != rate:
            raise InputError(
                f"its sample rate is {rate} Hz, but {source} {other} Hz",
                remedy="resample the recordings to the rate that the model was trained at",
            )
    context_of(data).findings.sample_rate = rate


def _reshape_waveform(frames: Array, rate: int, port: Port, data: Data) -> Array:
    """Converts a [time, channels] array to the input's shape, with a batch of one."""
    if data.resize not in (None, "crop"):
        raise OptionError("recordings are not stretched or scaled", remedy="give --resize crop")
    shape = list(port.shape)
    is_time_first = shape[1:] == [1] and not isinstance(shape[0], int)
    if len(shape) > 1 and not is_time_first and (len(shape) > 2 or not isinstance(shape[0], int)):
        shape[0] = 1
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    dims = [n if isinstance(n := shape[axis], int) else np.inf for axis in axes]
    if len(axes) == 1:
        frames = frames.mean(axis=1, keepdims=True)
    elif len(axes) != 2 or min(dims) != frames.shape[1]:
        raise InputError(
            f"input {port} does not take a waveform of {frames.shape[1]} "
            f"channel{'' if frames.shape[1] == 1 else 's'}",
            remedy="if it takes features such as MFCCs, compute them as in training, "
            "and give them as arrays",
        )
    time = axes[int(np.argmax(dims))]
    if isinstance(wanted := shape[time], int) and wanted != len(frames):
        if not data.resize:
            raise InputError(
                f"it has {len(frames):,} samples at {rate} Hz, but input {port} takes {wanted:,}",
                remedy="if that is the model's rate, --resize crop cuts each recording's end "
                "or pads it with silence",
            )
        frames = np.pad(frames[:wanted], ((0, max(wanted - len(frames), 0)), (0, 0)))
    shape[time] = len(frames)
    return np.reshape(frames if time == axes[0] else frames.T, np.array(shape, int))


def _scale_waveform(frames: Array, port: Port, data: Data) -> Array:
    if not takes_reals(port):
        if port.dtype is not DType.INT16:
            raise InputError(f"input {port} takes neither real values nor 16-bit PCM")
        return np.asarray(np.rint(frames.clip(-1, 1) * _PCM16).clip(*port.dtype.limits))
    maximum = port.scale * (port.dtype.limits[1] - port.zero_point) if port.scale else 1
    if maximum > _WIDEST_WAVEFORM and not data.is_scaled:
        raise InputError(
            f"input {port} reaches {maximum:.5g}, but a waveform runs from -1 to 1",
            remedy=f"give --std {1 / _PCM16} for the values of 16-bit PCM, or --std 1",
        )
    return frames
