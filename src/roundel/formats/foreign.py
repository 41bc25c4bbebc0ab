"""Suggests a remedy when a path is not a model that Roundel reads, such as a PyTorch file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roundel.errors import FileError

_KINDS = {
    ".pt .pth .ckpt .mar": "import a PyTorch model with roundel onecc import pytorch, or save it "
    "with torch.export.save or torch.onnx.export",
    ".pb .keras": "import a TensorFlow model with roundel onecc import tf",
    ".h5 .hdf5": "give data with --data, and a Keras model to roundel onecc import tf",
    ".gguf": "a GGUF file starts with those four letters, so download this one again",
    ".safetensors": "give roundel convert a language model's folder or its name on the hub",
    ".npy .npz": "arrays go after -i or --data",
    ".cfg": "run ONE's configuration with roundel onecc -C",
}
_BY_SUFFIX = {suffix: remedy for suffixes, remedy in _KINDS.items() for suffix in suffixes.split()}
# A Path drops one of the two slashes.
_HUB_NAME = re.compile(r"(?:https:/+huggingface\.co/)?((\w[\w.-]*)/\w[\w.-]*)")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+$")


@contextmanager
def suggesting_remedy(path: str) -> Iterator[None]:
    """Adds to any FileError a remedy that suits what the path seems to be."""
    try:
        yield
    except FileError as error:
        error.remedy = _remedy(path) or error.remedy
        raise


def _remedy(path: str) -> str:
    first = "make a model of it first, with: roundel convert {} model.circle"
    if os.path.lexists(Path(path, "config.json")):
        return first.format(path)
    if os.path.lexists(path):
        return _BY_SUFFIX.get(Path(path).suffix.lower(), "")
    name = _HUB_NAME.fullmatch(path.replace(os.sep, "/"))
    if name and not os.path.lexists(name[2]) and not _FILE_SUFFIX.search(path):
        return f"if it is a language model on the hub, {first.format(name[1])}"
    return ""
