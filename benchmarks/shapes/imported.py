"""Lists the models of `imported_models.py`: where each comes from, and inputs of several sizes."""
# ruff: noqa: RUF001

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from shapes.inputs import Inputs
from shapes.models import model_path


class Imported(NamedTuple):
    #: Takes a folder for what it makes and an interpreter that has PyTorch, if one was given.
    fetch: Callable[[Path, str | None], Path]
    #: Returns the inputs of several runs, which differ in size.
    inputs: Callable[[], Sequence[Inputs]]
    #: The greatest difference from onnxruntime, as a share of a tensor's largest magnitude.
    tolerance: float = 1e-3
    #: Inner tensors after which the model magnifies rounding errors without bound. Each is compared
    #: as an output is, and onnxruntime then goes on from Roundel's value of it.
    checkpoints: tuple[str, ...] = ()
    #: Puts the outputs in an order that rounding errors do not change.
    arrange: Callable[[Inputs], Inputs] = list
    #: The operators whose first input is a checkpoint too, since they round it.
    checkpoints_before: tuple[str, ...] = ()


def from_hub(repository: str, file: str) -> Callable[[Path, str | None], Path]:
    return lambda *_: Path(hf_hub_download(repository, file))


#: Three sentences in the phonetic alphabet.
SENTENCES = (
    "həlˈoʊ wˈɜːld.",
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",
    "wˈɛn ðə sˈʌnlaɪt stɹˈaɪks ɹˈeɪndɹɑːps ɪnðɪ ˈɛɹ, ðeɪ ˈækt æz ɐ pɹˈɪzəm ænd fˈɔːɹm ɐ ɹˈeɪnboʊ.",
)
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def _json(repository: str, file: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, file)).read_text("utf-8"))


def _piper_inputs() -> list[Inputs]:
    """The scales turn the noise off, and leave the speed as it is."""
    ids = _json(PIPER[0], f"{PIPER[1]}.json")["phoneme_id_map"]
    texts = (f"^_{'_'.join(sentence)}_$" for sentence in SENTENCES)
    rows = (np.array([[ids[symbol][0] for symbol in text]]) for text in texts)
    return [[row, np.array([row.size]), np.array([0, 1, 0], np.float32)] for row in rows]


def _kokoro_inputs() -> list[Inputs]:
    """The voice is a random vector, which takes as long to speak in as a real one."""
    ids = _json(KOKORO, "tokenizer.json")["model"]["vocab"]
    voice = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    rows = (np.array([[0, *map(ids.get, sentence), 0]]) for sentence in SENTENCES)
    return [[row, voice, np.ones(1, np.float32)] for row in rows]


MINILM = "Xenova/all-MiniLM-L6-v2"


def _minilm_inputs() -> list[Inputs]:
    """Random words. In a batch, all sentences but the first end in padding."""
    rng, series = np.random.default_rng(0), []
    for batch, length in ((1, 8), (1, 37), (4, 64), (1, 128), (16, 23), (1, 384)):
        mask = np.ones((batch, length), np.int64)
        mask[1:, 3 * length // 4 :] = 0
        series.append([rng.integers(1000, 20_000, mask.shape), mask, np.zeros_like(mask)])
    return series


def _from_minilm(name: str, *arguments: str) -> Callable[[Path, str | None], Path]:
    """Returns the function that makes a form of MiniLM, by `peers/onnxruntime_tools.py`."""

    def fetch(folder: Path, peer_python: str | None) -> Path:
        if not (path := folder / f"{name}.onnx").exists():
            folder.mkdir(parents=True, exist_ok=True)
            script = Path(__file__).parents[1] / "peers" / "onnxruntime_tools.py"
            source, part = hf_hub_download(MINILM, "onnx/model.onnx"), path.with_suffix(".part")
            command = [peer_python or sys.executable, str(script), source, str(part), *arguments]
            subprocess.run(command, check=True)
            part.replace(path)
        return path

    return fetch


#: Kokoro sums its pitch into phases of 1e5 radians, and takes the phases of silent STFT bins.
_KOKORO_CHECKPOINTS = (
    "/encoder/F0_proj/Conv_output_0",
    "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
    "/decoder/decoder/generator/STFT_output_0",
)


def _scenes() -> list[Inputs]:
    """Returns images of coloured squares."""
    rng, sizes = np.random.default_rng(0), [(240, 320), (375, 500), (480, 640), (427, 301)]
    squares = (rng.random((3, 20, 20), np.float32).repeat(32, 1).repeat(32, 2) for _ in sizes)
    return [[image[:, :h, :w].copy()] for image, (h, w) in zip(squares, sizes, strict=True)]


def _by_class_and_place(detections: Inputs) -> Inputs:
    """Detections come best first, and two whose scores are almost equal may change places."""
    boxes, labels = detections[0], next(x for x in detections if x.dtype.kind == "i")
    order = np.lexsort([boxes @ [1, 2, 3, 5], labels])
    return [x[order] for x in detections]


MODELS = {
    **{
        name: Imported(partial(model_path, name), _scenes, arrange=_by_class_and_place)
        for name in ("ssdlite", "faster_rcnn", "mask_rcnn")
    },
    "piper": Imported(from_hub(*PIPER), _piper_inputs),
    "kokoro": Imported(
        from_hub(KOKORO, "onnx/model.onnx"), _kokoro_inputs, checkpoints=_KOKORO_CHECKPOINTS
    ),
    "kokoro_quantized": Imported(
        from_hub(KOKORO, "onnx/model_quantized.onnx"),
        _kokoro_inputs,
        # Its LSTMs round their state to 255 levels at each step, where no checkpoint can be.
        tolerance=2e-2,
        checkpoints=_KOKORO_CHECKPOINTS,
        checkpoints_before=("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round"),
    ),
    "minilm_quantized": Imported(
        from_hub(MINILM, "onnx/model_quantized.onnx"),
        _minilm_inputs,
        checkpoints_before=("DynamicQuantizeLinear",),
    ),
    "minilm_4bit": Imported(_from_minilm("minilm_4bit", "4bit"), _minilm_inputs),
    "minilm_4bit_int8": Imported(
        _from_minilm("minilm_4bit_int8", "4bit", "--accuracy-level", "4"),
        _minilm_inputs,
        checkpoints_before=("MatMulNBits",),
    ),
    "minilm_optimized": Imported(_from_minilm("minilm_optimized", "optimized"), _minilm_inputs),
}
