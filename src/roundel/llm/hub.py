"""Fetches files from the Hugging Face hub into its client's own cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from roundel.errors import FileError
from roundel.extras import require

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (
    *(".circle", ".tflite", ".onnx", ".recipe", ".zip"),
    *(".json", ".ini", ".safetensors", ".gguf"),
)


def is_name(source: str) -> bool:
    """Whether the source is OWNER/MODEL, and neither a local path nor like a mistyped one."""
    return (
        bool(_NAME.fullmatch(source))
        and not source.lower().endswith(_FILE_SUFFIXES)
        and not os.path.lexists(source)
    )


def fetch_some(name: str, files: list[str]) -> Path:
    """Downloads whichever of these small files the model has, and returns their folder."""
    require("downloading a model", "huggingface_hub")
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class NoBar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _failing_as("there is no such file or folder, and the hub does not give it"):
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=NoBar))


def fetch_beside(name: str, folder: Path, files: list[str]) -> None:
    """Adds large files, of the same revision, to a folder from `fetch_some`."""
    from huggingface_hub import hf_hub_download

    for file in files:
        with _failing_as(f"the hub does not give its {file}"):
            hf_hub_download(name, file, revision=folder.name)


def fetch_file(name: str, file: str) -> Path:
    """Downloads one of a repository's files, unless the cache has it, and returns its path."""
    require("downloading a model", "huggingface_hub")
    from huggingface_hub import hf_hub_download

    with _failing_as(f"there is no file {name}/{file}, and the hub does not give it"):
        return Path(hf_hub_download(name, file))


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    # The hub's errors share no base with those of the HTTP library under it.
    except Exception as error:
        raise FileError(f"{problem}: {' '.join(str(error).split()):.300}") from error
