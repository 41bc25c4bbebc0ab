"""Tells a compiled package, which is code, from a model, which is only data."""

from contextlib import suppress
from pathlib import Path

from roundel.formats.package.manifest import COMPILED_NAME, MANIFEST_PATH, MAX_MANIFEST_BYTES

#: Nothing that has such a name is ever executed, whatever it holds.
MODEL_SUFFIXES = (".circle", ".tflite", ".onnx", ".pt2", ".recipe")


def compiled_file_of(path: str) -> Path | None:
    """Returns the file of code, if both the path's name and any manifest say that it is one."""
    place = Path(path)
    if place.suffix.lower() in MODEL_SUFFIXES:
        return None
    with suppress(OSError):
        if place.suffix == Path(COMPILED_NAME).suffix and place.is_file():
            return place
        if (place / MANIFEST_PATH).is_file():
            with (place / MANIFEST_PATH).open("rb") as manifest:
                if f'"{COMPILED_NAME}"'.encode() in manifest.read(MAX_MANIFEST_BYTES):
                    return place / COMPILED_NAME
    return None
