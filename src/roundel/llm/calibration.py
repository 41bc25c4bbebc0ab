"""Makes calibration samples for a language model, and shortens its KV caches to fit them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from roundel.data import Data, Dataset, Sample, open_data
from roundel.errors import RoundelError
from roundel.evaluation.probe import ActivationProbe
from roundel.formats.arrays import SUFFIXES
from roundel.ir import Array, Model, Tensor
from roundel.llm.chat import render_chat
from roundel.llm.kv_cache import has_int8_cache
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.text import model_inputs, text_windows
from roundel.llm.tokenizer import Tokenizer
from roundel.passes.engine.build_helpers import int32

WINDOW = 256
_WINDOWS, _SYNTHETIC_WINDOWS = 24, 8
#: The start of a text is held out to evaluate the result, if the rest is enough to calibrate on.
EVALUATION_WINDOWS = 4
#: One window in so many opens as a chat does, so that the template's tokens are met.
_CHAT_EVERY = 4
#: Tokenizers number their pieces from common to rare, but for about so many single characters.
_ZIPF_OFFSET = 300


def text_files(data: Data) -> list[Path]:
    """Returns the text files that the data names, or an empty list if it holds arrays."""
    listed: Sequence[Any] = data.source if isinstance(data.source, list | tuple) else [data.source]
    if data.format or not all(isinstance(entry, str | os.PathLike) for entry in listed):
        return []
    paths = [Path(os.fsdecode(entry)) for entry in listed]
    holds_arrays = any(path.suffix.lower() in (*SUFFIXES, ".h5", ".hdf5") for path in paths)
    return [] if holds_arrays or any(map(os.path.isdir, paths)) else paths


class TextCalibration:
    """Windows of text as samples, and a copy of the model whose context is one window."""

    def __init__(self, model: Model) -> None:
        vocabulary_size = model.main.outputs[0].static_shape[-1]
        self._language = language = LanguageMetadata.read(model.metadata)
        self._tokenizer = Tokenizer(language.tokenizer_json())
        self._length = min(WINDOW, language.context)
        self.model = _with_context(model, language.context, self._length)
        frequencies = 1 / (np.arange(vocabulary_size) + _ZIPF_OFFSET)
        frequencies[[t for t in language.stop_tokens if t < vocabulary_size]] = 10 / _ZIPF_OFFSET
        #: Roughly how often each token is to be expected, by Zipf's law.
        self.token_frequencies: Array = frequencies / frequencies.sum()

    def samples(self, data: Data) -> Dataset:
        count = data.limit or _WINDOWS
        if not (paths := text_files(data)):
            dataset = open_data(data, ActivationProbe(self.model).inputs).spread(count)
            return self._dataset(sample.arrays[0].ravel().tolist() for sample in dataset)
        windows = [w for path in paths for w in text_windows(self._tokenizer, path, self._length)]
        if len(windows) >= count + EVALUATION_WINDOWS:
            windows = windows[EVALUATION_WINDOWS:]
        count = min(count, len(windows))
        chosen = [windows[number * len(windows) // count].tokens for number in range(count)]
        return self._dataset(chosen)

    def synthetic_samples(self) -> Dataset:
        shape = _SYNTHETIC_WINDOWS, self._length
        drawn = np.random.default_rng(0).choice(
            len(self.token_frequencies), shape, p=self.token_frequencies
        )
        return self._dataset([*self._tokenizer.start_tokens, *row] for row in drawn.tolist())

    def _dataset(self, windows: Iterable[Sequence[int]]) -> Dataset:
        chat, samples = self._chat_opening(), []
        for number, window in enumerate(windows, 1):
            prefix = chat if number % _CHAT_EVERY == 0 else []
            tokens = [*prefix, *window][: self._length]
            # The output head is the costliest layer, and every other token is enough for it.
            wanted = range(len(tokens) - 1, -1, -2)
            samples.append(Sample(f"window {number}", tuple(model_inputs(tokens, 0, wanted))))
        return Dataset(lambda: iter(samples), len(samples))

    def _chat_opening(self) -> list[int]:
        if self._language.chat_template:
            with suppress(RoundelError):
                text = render_chat(self._language, [{"role": "user", "content": "Go on."}])
                return self._tokenizer.encode(text, add_special_tokens=False)[: self._length // 4]
        return []


def _with_context(model: Model, old: int, new: int) -> Model:
    """Resizes the KV caches and causal mask of a graph in the form that `llm.graph` builds."""
    if has_int8_cache(model):
        return model
    changed: dict[Tensor, Tensor] = {}
    caches: set[Tensor] = set()
    for node in model.main.nodes:
        if node.op == "READ_VARIABLE" and (cache := node.outputs[0]).shape[2:3] == (old,):
            changed[cache] = replace(cache, shape=(*cache.shape[:2], new, *cache.shape[3:]))
            caches.add(cache)
        elif node.op == "DYNAMIC_UPDATE_SLICE" and node.operands[0] in caches:
            caches.update(node.outputs)
        elif node.op == "RESHAPE" and node.operands[0] in caches:
            shape = np.array(node.operands[1].value)
            shape[-2] = new
            changed[node.operands[1]] = Tensor.constant("", shape)
        elif node.op == "LESS_EQUAL" and (rows := node.operands[0]).shape == (old,):
            changed[rows] = Tensor.constant(rows.name, int32(range(new)))
    return model.rewired(changed)
