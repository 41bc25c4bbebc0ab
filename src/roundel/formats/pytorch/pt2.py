"""Loads a `.pt2` file without running its code.

`torch.export.load` unpickles a file's sample inputs and loads its compiled libraries. So PyTorch
gets a new archive instead, which holds only the sanitized program and the raw bytes of tensors.
"""

import json
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from math import prod
from typing import Any

from roundel.errors import FileError
from roundel.formats.archives import Archive, opened_archive
from roundel.formats.content import Content, as_stream
from roundel.formats.package.members import MAX_EXPANSION, UNPACKED_ALLOWANCE
from roundel.formats.pytorch.exporter import convert_torch, using_torch
from roundel.formats.pytorch.sanitizing import sanitized_program, sanitized_table, untrusted
from roundel.ir import Model

_PROGRAM = "models/model.json"
#: The table of each folder of tensors, and how the names of its raw files begin.
_TENSOR_FOLDERS = {
    "data/weights": ("model_weights_config.json", "weight_"),
    "data/constants": ("model_constants_config.json", "tensor_"),
}
#: Where PyTorch kept the weights before 2.9.
_PICKLED_WEIGHTS = ("serialized_state_dict.pt", "data/weights/model.pt")


def read_pt2(
    content: Content, unrolled: Collection[str] = (), *, trust_code: bool = False
) -> Model:
    return convert_torch(load_program(content, trust_code=trust_code), unrolled=unrolled)


def load_program(content: Content, *, trust_code: bool = False) -> Any:
    """Returns the file's `ExportedProgram`."""
    with using_torch("the .pt2 file is damaged, or from a newer PyTorch", FileError):
        import torch
        from torch.export.pt2_archive._package import load_pt2

        if trust_code:
            return torch.export.load(as_stream(content))
        with tempfile.TemporaryFile() as file:
            with opened_archive(content, "the .pt2 file") as old, zipfile.ZipFile(file, "w") as new:
                for name, entry in _safe_entries(old, len(content)):
                    new.writestr(f"archive/{name}", entry)
            file.seek(0)
            # Unlike `torch.export.load`, this keeps the cause of a failure.
            return load_pt2(file).exported_programs["model"]


def _safe_entries(archive: Archive, size: int) -> Iterator[tuple[str, Content | str]]:
    limit = UNPACKED_ALLOWANCE + MAX_EXPANSION * size
    if sum(entry.file_size for entry in archive.entries) > limit:
        raise FileError(f"it unpacks to over {limit:,} bytes, the limit for an archive of its size")
    entries = {entry.filename.split("/", 1)[-1]: entry for entry in archive.entries}

    def find(name: str) -> zipfile.ZipInfo:
        if name not in entries:
            raise FileError(f"it lacks {name}", remedy="write it with torch.export.save")
        return entries[name]

    def read(name: str) -> Content:
        return archive.read(find(name))

    if not entries.keys().isdisjoint(_PICKLED_WEIGHTS):
        raise untrusted("it is from a PyTorch before 2.9, which pickled the weights")
    yield _PROGRAM, json.dumps(sanitized_program(json.loads(bytes(read(_PROGRAM)))))
    for name in ("archive_format", "archive_version", "byteorder", ".data/version"):
        yield name, read(name)
    yield "data/sample_inputs/model.pt", b""
    for folder, (table_name, prefix) in _TENSOR_FOLDERS.items():
        table = sanitized_table(json.loads(bytes(read(f"{folder}/{table_name}")))["config"])
        for name, tensor in table.items():
            if tensor["use_pickle"] or not tensor["path_name"].startswith(prefix):
                raise untrusted(f"{name!r:.80} is a pickled object")
            # PyTorch would take an empty file for zeros, and a stride of 0 for any number of them.
            count = prod(int(size["as_int"]) for size in tensor["tensor_meta"]["sizes"])
            if count > limit or (count and not find(f"{folder}/{tensor['path_name']}").file_size):
                raise FileError(f"it lacks the {count:,} values of {name!r:.80}")
        yield f"{folder}/{table_name}", json.dumps({"config": table})
        for name in sorted({tensor["path_name"] for tensor in table.values()}):
            yield f"{folder}/{name}", read(f"{folder}/{name}")
