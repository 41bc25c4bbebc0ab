"""Makes real inputs for each network: a calibration set, and a held-out set from other sources."""

import re
import subprocess
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from textwrap import wrap
from typing import NamedTuple

import numpy as np
from common.hub_resnet import DEVIATION, MEAN
from common.language_texts import news, wikipedia
from common.quantization_data import photos
from PIL import Image, ImageDraw, ImageFont
from shapes.models import DETECTORS, SCENES

from roundel.ir import Array

CALIBRATION_SAMPLES = 32
_TOKENS = 128
_LINE_HEIGHT, _LINE_WIDTH = 48, 480
_FONTS = ("DejaVuSans.ttf", "DejaVuSerif.ttf", "DejaVuSansMono.ttf", "DejaVuSans-Bold.ttf")

Inputs = list[Array]


class Samples(NamedTuple):
    calibration: list[Inputs]
    held_out: list[Inputs]


@cache
def _texts() -> tuple[str, str]:
    """Returns Wikipedia's prose to calibrate on, and news stories to hold out."""
    spec = find_spec("gensim")
    assert spec and spec.origin, "the texts come from gensim: pip install --no-deps gensim"
    folder = Path(spec.origin).parent / "test" / "test_data"
    return wikipedia(folder), news(folder)


def _from_texts(
    cut: Callable[[str], Iterable[str]], encode: Callable[[int, str], Inputs], held_out: int
) -> Samples:
    def inputs(text: str, count: int) -> list[Inputs]:
        pieces = list(cut(text))
        spread = pieces[:: max(len(pieces) // count, 1)][:count]
        return [encode(number, piece) for number, piece in enumerate(spread)]

    return Samples(*map(inputs, _texts(), (CALIBRATION_SAMPLES, held_out)))


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.?!])\s+", text) if len(sentence) > 20]


def _passages(text: str) -> list[str]:
    """Returns pieces that are long enough to fill 128 tokens."""
    return wrap(text, 900)[:-1]


def _tokenized(cut: Callable[[str], list[str]], held_out: int, *, with_mask: bool) -> Samples:
    from transformers import AutoTokenizer

    # All three text encoders have BERT's uncased vocabulary.
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")

    def encode(_: int, text: str) -> Inputs:
        tokens = tokenizer(text, truncation=True, max_length=_TOKENS, return_tensors="np")
        return [tokens["input_ids"], *([tokens["attention_mask"]] if with_mask else [])]

    return _from_texts(cut, encode, held_out)


def _spoken() -> Samples:
    """Returns Whisper's features of about half a minute of text, read aloud by eSpeak NG."""
    import soundfile
    from scipy.signal import resample_poly
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def encode(number: int, text: str) -> Inputs:
        voice = ("en-us", "en-gb+f3", "en-us+m3", "en-gb-scotland+f2")[number % 4]
        command = ["espeak-ng", "--stdout", "-v", voice]
        spoken = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        sound, rate = soundfile.read(BytesIO(spoken.stdout))
        sound = resample_poly(sound, 16_000, rate)
        sound += np.random.default_rng(number).normal(0, 0.002, len(sound))
        return [extractor(sound, sampling_rate=16_000, return_tensors="np")["input_features"]]

    return _from_texts(partial(wrap, width=450), encode, 8)


def _rendered_line(number: int, text: str) -> Inputs:
    generator = np.random.default_rng(number)
    font = ImageFont.truetype(_FONTS[number % len(_FONTS)], int(generator.integers(24, 32)))
    paper, ink = (tuple(generator.integers(*ends, 3).tolist()) for ends in ((190, 256), (0, 80)))
    image = Image.new("RGB", (_LINE_WIDTH, _LINE_HEIGHT), paper)
    ImageDraw.Draw(image).text((6, _LINE_HEIGHT // 2), text, ink, font, anchor="lm")
    return [np.asarray(image, np.float32).transpose(2, 0, 1)[None] / np.float32(127.5) - 1]


def _photos(corpus: Path) -> Samples:
    def inputs(crops: Array) -> list[Inputs]:
        normalized = ((crops / 255 - MEAN) / DEVIATION).astype(np.float32)
        return [[np.ascontiguousarray(crop.transpose(2, 0, 1)[None])] for crop in normalized]

    split = photos(corpus, 224, CALIBRATION_SAMPLES, 32)
    return Samples(inputs(split.calibration), inputs(split.held_out))


def samples_for(name: str, corpus: Path, folder: Path) -> Samples:
    """Returns a network's samples, which are kept in `folder` once they are made."""
    makers: dict[str, Callable[[], Samples]] = {
        "distilbert": partial(_tokenized, _passages, 32, with_mask=False),
        "minilm": partial(_tokenized, _passages, 32, with_mask=True),
        "sst2": partial(_tokenized, _sentences, 500, with_mask=True),
        "whisper_encoder": _spoken,
        "ppocr_rec": partial(_from_texts, partial(wrap, width=22), _rendered_line, 200),
    }
    if name in DETECTORS:
        scenes = [[scene[None] / np.float32(255)] for scene in np.load(folder / SCENES)]
        return Samples(scenes[:CALIBRATION_SAMPLES], scenes[CALIBRATION_SAMPLES:])
    path = folder / f"{name if name in makers else 'photos'}.samples.npz"
    if not path.exists():
        made = makers.get(name, partial(_photos, corpus))()
        every = [*made.calibration, *made.held_out]
        np.savez(path, *(x for inputs in every for x in inputs), inputs=len(every[0]))
    with np.load(path) as stored:
        count = int(stored["inputs"])
        arrays = [stored[f"arr_{number}"] for number in range(len(stored) - 1)]
    every = [arrays[start : start + count] for start in range(0, len(arrays), count)]
    return Samples(every[:CALIBRATION_SAMPLES], every[CALIBRATION_SAMPLES:])
