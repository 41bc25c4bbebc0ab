"""Opens a model file lazily, so that the code cache can hash it without parsing it."""

import os
import re
import stat
from collections.abc import Collection
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from blake3 import blake3

from roundel.errors import FileError, located
from roundel.files import PathLike, failing_as, inner_path, reading
from roundel.formats.content import Content, read_whole_file
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.foreign import suggesting_remedy
from roundel.formats.identity import FileIdentity, reliable_identity
from roundel.formats.recognition import HEADER_BYTES, Format, recognize
from roundel.ir import Model
from roundel.ir.locks import compiling, importing
from roundel.ir.mapping import drop_pages
from roundel.options import whole_number

if TYPE_CHECKING:
    from roundel.formats.onnx.document import Document
    from roundel.formats.package.members import Package
    from roundel.formats.partition.connections import PartitionFiles

_HASHED_AT_ONCE = 16 << 20
# The key under which a tensor names its file. Without it, the digest needs no parsing.
_ONNX_LOCATION = re.compile(rb"location")


class ModelFile:
    """A stored model. Its imports are deferred, since a cached model opens without them."""

    #: Whether the axes of ONNX inputs that have one name are one dimension.
    _named_axes = True
    #: Whether it was given as bytes, so that `name` is no path and no files lie beside it.
    is_in_memory = False

    def __init__(
        self, path: PathLike, *, seed: int = 0, unrolled: Collection[str] = (), mapped: bool = False
    ) -> None:
        """`unrolled` names the recurrent ONNX operators whose steps are to be unrolled.

        A file that is `mapped` takes next to no memory, however small it is.
        """
        self.name = os.fspath(path)
        self._seed, self._unrolled = whole_number("seed", seed, 0), sorted(unrolled)
        self._folder: Package | None = None
        #: The file's bytes. A folder has none.
        self.content: Content = b""
        #: None unless the content is a FlatBuffer.
        self.dialect: Dialect | None = None
        self.format: Format = "nnpackage"
        #: What a later status can be compared with, to see that the file still holds this model.
        self.identity: FileIdentity | None = None
        #: The same for ONNX's external data, by its path from the model's folder.
        self.external_identities: dict[str, FileIdentity | None] = {}
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if the path may not be read)
            with importing():
                from roundel.formats.package.members import open_folder

            with suggesting_remedy(self.name), located(self.name):
                self._folder = open_folder(Path(path))
            return
        with suggesting_remedy(self.name), reading(path) as file:
            status = os.fstat(file.fileno())
            identity = reliable_identity(status) if stat.S_ISREG(status.st_mode) else None
            header = file.read(HEADER_BYTES)
            self.dialect = Dialect.of(header)
            self.format = recognize(self.name, header)
            self.content = read_whole_file(file, header, mapped=mapped)
        if self.format != "connections" and not self._seed and not self._unrolled:
            self.identity = identity

    @classmethod
    def restored(
        cls, name: str, format: Format, digest: str, content: Content, external: dict[str, Content]
    ) -> Self:
        """Returns a model that was read from `name` before, from copies of its bytes."""
        file = cls.__new__(cls)
        file.name, file.format = name, format
        file._seed, file._unrolled, file._folder = 0, [], None
        file.identity, file.external_identities = None, {}
        file.dialect, file.digest = Dialect.of(content), digest
        file.use_copies(content, external)
        return file

    @classmethod
    def of_bytes(cls, content: bytes, *, seed: int = 0, format: Format | None = None) -> Self:
        """Returns the model that a file with this content would hold."""
        name = "<memory>"
        format = format or recognize(name, content[:HEADER_BYTES])
        if format == "connections":
            raise FileError("a connection file needs its folder", remedy="pass its path instead")
        file = cls.restored(name, format, "", content, {})
        file._seed, file.is_in_memory = whole_number("seed", seed, 0), True
        del file.digest, file.external_files
        return file

    def without_axis_names(self) -> Self:
        """Returns the ONNX model with a dimension of its own for each dynamic axis of an input."""
        file = copy(self)
        file._named_axes, file.digest = False, f"{self.digest} without axis names"
        vars(file).pop("_parsed", None)
        return file

    def use_copies(self, content: Content, external: dict[str, Content]) -> None:
        """Lets go of the bytes that were read, for equal ones that cost less to keep."""
        self.content, self.external_files = content, external
        vars(self).pop("_onnx", None)

    @cached_property
    def external_files(self) -> dict[str, Content]:
        """An ONNX model's external data, by the location that the model gives."""
        if self.format != "onnx" or not _ONNX_LOCATION.search(self.content):
            return {}
        with located(self.name):
            return self._onnx.external_files

    @property
    def _parts(self) -> list[Content]:
        if self.format == "connections":
            with located(self.name):
                return self._connected.parts
        return self._folder.parts if self._folder else [self.content, *self.external_files.values()]

    @cached_property
    def _onnx(self) -> "Document":
        with importing():
            from roundel.formats.onnx.document import Document

        document = Document(self.content, None if self.is_in_memory else self.name)
        if vars(self).get("external_files"):
            document.external_files = self.external_files
        else:
            for location, path in document.external_paths.items():
                with failing_as(f"cannot read {path}"):
                    identity = reliable_identity(path.stat())
                self.external_identities[str(inner_path(location))] = identity
        return document

    @property
    def size(self) -> int:
        """The size in bytes, with external data. For a folder, that of its manifest and models."""
        return sum(map(len, self._parts))

    @cached_property
    def digest(self) -> str:
        """A hash of everything that determines the model."""
        digest = blake3(f"{self._seed:x}".encode() if self.format == "recipe" else b"")
        digest.update(" ".join(self._unrolled).encode())
        for part in self._parts:
            digest.update(b",%d:" % len(part))
            for first in range(0, len(part), _HASHED_AT_ONCE):
                digest.update(memoryview(part)[first : first + _HASHED_AT_ONCE])
                drop_pages(part)
        return digest.hexdigest()

    @cached_property
    def _connected(self) -> "PartitionFiles":
        with importing():
            from roundel.formats.partition.connections import open_connected

        return open_connected(self.content, Path(self.name).parent)

    @property
    def model(self) -> Model:
        """The parsed and checked model."""
        with compiling():
            return self._parsed[0]

    def model_for_compiler(self) -> Model:
        """Returns a model that this file does not keep alive, unless it has parsed one already.

        Its weights may be strided views of the file's, which only the compiler takes.
        """
        with compiling():
            return self.model if "_parsed" in vars(self) else self._parse(strided=True)[0]

    @property
    def metadata(self) -> tuple[tuple[str | None, bytes], ...]:
        """The model's metadata, which is read from a FlatBuffer without parsing the graphs."""
        if not self.dialect:
            return self.model.metadata
        with importing():
            from roundel.formats.flatbuffer.reader import read_metadata

        with located(self.name):
            return read_metadata(self.content, self.dialect)

    @property
    def external_buffers(self) -> bool:
        """Whether the file keeps its constants after the FlatBuffer, or asks for that."""
        return self._parsed[1]

    @cached_property
    def _parsed(self) -> tuple[Model, bool]:
        return self._parse(strided=False)

    def _parse(self, *, strided: bool) -> tuple[Model, bool]:
        with importing():
            from roundel.ops.core.inference import check_model

        with located(self.name):
            model, external_buffers = self._read(strided=strided)
            check_model(model)
        return model, external_buffers

    def _read(self, *, strided: bool) -> tuple[Model, bool]:
        if self.dialect:
            with importing():
                from roundel.formats.flatbuffer.reader import has_external_buffers, read_model

            return read_model(self.content, self.dialect), has_external_buffers(self.content)
        if self.format == "onnx":
            with importing():
                from roundel.formats.onnx.reader import read_onnx

            named = self._named_axes
            return read_onnx(self._onnx, self._unrolled, strided=strided, named_axes=named), False
        if self.format == "pt2":
            with importing():
                from roundel.formats.pytorch.pt2 import read_pt2

            return read_pt2(self.content, self._unrolled), False
        if self.format == "recipe":
            with importing():
                from roundel.formats.recipe.grammar import parse_recipe
                from roundel.formats.recipe.reader import build_model

            recipe = parse_recipe(self.content)
            return build_model(recipe, self._seed), recipe.ext_offset
        if self.format == "connections":
            with importing():
                from roundel.formats.partition.reader import read_connected

            return read_connected(self._connected), False
        with importing():
            from roundel.formats.package.members import open_zip
            from roundel.formats.package.reader import read_package

        with suggesting_remedy(self.name):
            package = self._folder or open_zip(self.content)
        return read_package(package), False
