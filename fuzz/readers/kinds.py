"""Maps the command's names for the readers to their seed files."""

import tempfile
from collections.abc import Callable
from contextlib import chdir

from fuzz.readers import model_files, other_files
from fuzz.readers.case import Seed

#: Each is called in an empty folder, and is told whether to be thorough.
KINDS: dict[str, Callable[[bool], list[Seed]]] = {
    "flatbuffer": model_files.flatbuffer_models,
    "onnx": model_files.onnx_models,
    "recipe": model_files.recipes,
    "package": model_files.packages,
    "arrays": other_files.arrays,
    "images": other_files.images,
    "settings": other_files.settings,
    "training": other_files.training,
    "language": other_files.language_models,
}


def seeds_of(kind: str, *, thorough: bool) -> list[Seed]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return KINDS[kind](thorough)
