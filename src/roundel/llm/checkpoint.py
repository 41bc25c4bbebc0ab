"""Reads the files of a Hugging Face checkpoint, from a folder or from the hub."""

import os
import re
from pathlib import Path

from roundel.errors import FileError
from roundel.extras import require
from roundel.files import reading
from roundel.llm import hub
from roundel.llm.gguf.location import names_gguf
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


def names_checkpoint(source: str) -> bool:
    """Whether this is a checkpoint's folder, a GGUF file or a name on the hub."""

    def holds(*names: str) -> bool:
        return any(os.path.lexists(Path(source, name)) for name in names)

    is_package = holds("metadata/MANIFEST")
    is_folder = holds("config.json", _WEIGHTS, _INDEX) and not is_package
    return is_folder or hub.is_name(source) or names_gguf(source)


class Checkpoint:
    """A checkpoint's files. From the hub, the weights are only fetched when they are asked for."""

    def __init__(self, source: str) -> None:
        require("converting a language model", "safetensors", "ml_dtypes")
        self._hub_name = source if hub.is_name(source) else None
        self.folder = (
            Path(source) if self._hub_name is None else hub.fetch_some(source, _SMALL_FILES)
        )

    def has(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def content(self, name: str) -> bytes:
        if not self.has(name):
            may_be_gguf = self._hub_name and name == "config.json"
            remedy = f"if it has GGUF files, name one: {self._hub_name}/FILE.gguf"
            raise FileError(f"the checkpoint has no {name}", remedy=remedy if may_be_gguf else "")
        with reading(self.folder / name) as file:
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

    def weight_files(self) -> list[str]:
        """Returns the names of the safetensors files, which it fetches if they are on the hub."""
        files = [_WEIGHTS]
        if self.has(_INDEX) and not self.has(_WEIGHTS):
            index = self.settings(_INDEX).section("weight_map")
            files = sorted({index.text(name) for name in index.entries})
        for name in files:
            if not re.fullmatch(r"[\w. -]+\.safetensors", name):
                raise FileError(f"{_INDEX} names {name!r:.80}, not a safetensors file beside it")
        if self._hub_name:
            hub.fetch_beside(self._hub_name, self.folder, files)
        return files
