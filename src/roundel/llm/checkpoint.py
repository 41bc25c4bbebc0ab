"""Reads the files of a Hugging Face checkpoint, from a folder or from the hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from roundel.errors import FileError, ModelError, UnsupportedError
from roundel.extras import require
from roundel.files import reading
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.llm import hub
from roundel.llm.settings import JsonSettings

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    _INDEX,
]
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def names_checkpoint(source: str) -> bool:
    """Whether this is a checkpoint's folder or a name on the hub, rather than a model file."""

    def holds(*names: str) -> bool:
        return any(os.path.lexists(Path(source, name)) for name in names)

    is_package = holds("metadata/MANIFEST")
    return hub.is_name(source) or (holds("config.json", _WEIGHTS, _INDEX) and not is_package)


class Checkpoint:
    """A checkpoint's files. From the hub, the weights are only fetched when one is first read."""

    def __init__(self, source: str) -> None:
        require("converting a language model", "safetensors", "ml_dtypes")
        self._hub_name = source if hub.is_name(source) else None
        self._folder = (
            Path(source) if self._hub_name is None else hub.fetch_some(source, _SMALL_FILES)
        )
        self._taken: set[str] = set()

    def has(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def content(self, name: str) -> bytes:
        if not self.has(name):
            raise FileError(f"the checkpoint has no {name}")
        with reading(self._folder / name) as file:
            return file.read()

    def text(self, name: str) -> str:
        try:
            return self.content(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise FileError(f"{name} is not UTF-8 text") from error

    def settings(self, name: str, *, optional: bool = False) -> JsonSettings:
        if optional and not self.has(name):
            return JsonSettings(name, {})
        return JsonSettings.parse(name, self.content(name))

    def has_weight(self, name: str) -> bool:
        return name in self._shards

    def weight(self, name: str, shape: tuple[int, ...]) -> Array:
        """Returns a weight as float32, after checking its shape."""
        # Teaches NumPy bfloat16.
        import ml_dtypes  # noqa: F401

        if name not in self._shards:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        with self._opened(self._shards[name]) as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in _FLOAT_TYPES:
                raise UnsupportedError(
                    f"tensor {name!r} is {stored.get_dtype()}, not one of {', '.join(_FLOAT_TYPES)}"
                )
            if tuple(stored.get_shape()) != shape:
                raise ModelError(
                    f"tensor {name!r} has the shape {format_shape(stored.get_shape())}, "
                    f"but config.json implies {format_shape(shape)}"
                )
            self._taken.add(name)
            return np.asarray(file.get_tensor(name), np.float32)

    def expect_all_taken(self) -> None:
        """Refuses a tensor that the graph has not read, which is a sign of another architecture."""
        unread = [n for n in self._shards if n not in self._taken and not n.endswith(".inv_freq")]
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise UnsupportedError(
                f"the architecture in config.json has no place for tensor {unread[0]!r:.80}{more}"
            )

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file that holds each tensor."""
        files = [_WEIGHTS]
        if self.has(_INDEX) and not self.has(_WEIGHTS):
            index = self.settings(_INDEX).section("weight_map")
            files = sorted({index.text(name) for name in index.entries})
        for name in files:
            if not re.fullmatch(r"[\w. -]+\.safetensors", name):
                raise FileError(f"{_INDEX} names {name!r:.80}, not a safetensors file beside it")
        if self._hub_name:
            hub.fetch_beside(self._hub_name, self._folder, files)
        shards: dict[str, str] = {}
        for name in files:
            with self._opened(name) as file:
                shards |= dict.fromkeys(file.keys(), name)
        return shards

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        if not self.has(name):
            raise FileError(f"the checkpoint has no {name}", remedy="only safetensors are read")
        try:
            with safe_open(self._folder / name, framework="numpy") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise FileError(f"cannot read {name}: {error}") from error
