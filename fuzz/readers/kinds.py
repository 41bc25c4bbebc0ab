"""Maps the command's names for the readers to their seed files."""

import tempfile
from collections.abc import Callable
from contextlib import chdir

from fuzz.readers import language_files, model_files, other_files
from fuzz.readers.case import Seed

#: Each is called in an empty folder, and is told whether to be thorough.
KINDS: dict[str, Callable[[bool], list[Seed]]] = {
    "flatbuffer": model_files.flatbuffer_models,
    "onnx": model_files.onnx_models,
    "recipe": model_files.recipes,
    "package": model_files.packages,
    "compiled": model_files.compiled_packages,
    "pt2": model_files.exported_programs,
    "arrays": other_files.arrays,
    "images": other_files.images,
    "tables": other_files.tables,
    "sound": other_files.recordings,
    "metadata": other_files.descriptions,
    "settings": other_files.settings,
    "training": other_files.training,
    "language": language_files.checkpoints,
    "gguf": language_files.gguf_files,
    "chat": language_files.conversations,
}


def seeds_of(kind: str, *, thorough: bool) -> list[Seed]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return KINDS[kind](thorough)
