"""Reads a Hugging Face checkpoint's safetensors files, a range of rows at a time."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import FileError, UnsupportedError
from roundel.ir import Tensor
from roundel.llm.checkpoint import Checkpoint
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.models.family import HEAD, TensorNames
from roundel.llm.models.table import family_of
from roundel.llm.tokenizer_files import read_language

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
#: Buffers that older releases of `transformers` saved, and the parts of a model that read images.
_IGNORED = re.compile(
    r"\.(inv_freq|attn\.bias|attn\.masked_bias)$|(^|\.)(vision_tower|multi_modal_projector)\."
)


class _Stored(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]


class HuggingFaceSource:
    """A `Source` for a checkpoint's folder, or for its name on the hub."""

    def __init__(self, location: str) -> None:
        self._checkpoint = Checkpoint(location)
        self.config = self._checkpoint.settings("config.json")
        self._family, _ = family_of(self.config)

    def language(self, context: int) -> LanguageMetadata:
        return read_language(self._checkpoint, self.config, context)

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {
            name: stored.shape[::-1] if self._is_transposed(name) else stored.shape
            for name, stored in self._tensors.items()
        }

    def read(self, name: str, start: int, stop: int) -> Tensor:
        # Teaches NumPy bfloat16.
        import ml_dtypes  # noqa: F401

        stored = self._tensors[name]
        if stored.dtype not in _FLOAT_TYPES:
            raise UnsupportedError(
                f"tensor {stored.name!r} is {stored.dtype}, not one of {', '.join(_FLOAT_TYPES)}"
            )
        # Closing the file after each read releases the pages that were mapped for it.
        with self._opened(stored.file) as file:
            whole = file.get_slice(stored.name)
            rows = whole[:, start:stop].T if self._is_transposed(name) else whole[start:stop]
        values = np.asarray(rows, np.float32)
        if self._family.stores_norms_minus_one and name.endswith("norm.weight"):
            values = values + 1
        return Tensor.constant(name, values)

    def _is_transposed(self, name: str) -> bool:
        family = self._family
        in_layer = name.startswith(f"{family.names.prefix}{family.names.layers}.")
        return family.stores_transposed and in_layer and len(self._tensors[name].shape) == 2

    @cached_property
    def _tensors(self) -> dict[str, _Stored]:
        found = {}
        for file_name in self._checkpoint.weight_files():
            with self._opened(file_name) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    shape = tuple(header.get_shape())
                    found[name] = _Stored(file_name, name, header.get_dtype(), shape)
        kept = {name: stored for name, stored in found.items() if not _IGNORED.search(name)}
        return _by_family_names(kept, self._family.names)

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        if not self._checkpoint.has(name):
            raise FileError(f"the checkpoint has no {name}", remedy="only safetensors are read")
        try:
            with safe_open(self._checkpoint.folder / name, framework="numpy") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise FileError(f"cannot read {name}: {error}") from error


def _by_family_names(tensors: Mapping[str, _Stored], names: TensorNames) -> dict[str, _Stored]:
    """Replaces the checkpoint's prefix, which depends on the class that saved it, by the usual."""
    table = f"{names.embedding}.weight"
    prefixes = (name.removesuffix(table) for name in tensors if f".{name}".endswith(f".{table}"))
    prefix = next(prefixes, names.prefix)
    renamed: dict[str, _Stored] = {}
    for name, stored in tensors.items():
        usual = names.prefix + name.removeprefix(prefix) if name.startswith(prefix) else name
        if f".{name}".endswith(f".{HEAD}"):
            usual = HEAD
        if renamed.setdefault(usual, stored) is not stored:
            raise UnsupportedError(
                f"the tensors {renamed[usual].name!r:.80} and {name!r:.80} are for the same place"
            )
    return renamed
