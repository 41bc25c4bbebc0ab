"""Reads and writes `model.roundel`, the file of machine code and weights in a compiled package.

The records below are the format, field by field; `docs/packages.md` describes it, and the C library
reads it too. Nothing here executes code.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from xxhash import xxh3_128_digest, xxh64_intdigest

from roundel.errors import FileError, UnsupportedError, located
from roundel.files import reading
from roundel.formats.content import Content
from roundel.formats.recognition import COMPILED_MAGIC

VERSION = 1
_ALIGNMENT = 64
#: Keeps a vector load that begins in the last constant inside the file.
_PADDING_BYTES = 4096
_HEADER = struct.Struct("<8sq")
_TRAILER = struct.Struct("<3q8s")
_NUMBERS: dict[object, struct.Struct] = {int: struct.Struct("<q"), float: struct.Struct("<d")}

_Record = TypeVar("_Record")


class Blob(NamedTuple):
    """A range of the file."""

    offset: int
    size: int
    checksum: int


class Axis(NamedTuple):
    #: -1 if it is dynamic, and then it has a name or a formula.
    size: int
    name: str


class StoredPort(NamedTuple):
    name: str
    #: Its other name: its tensor's, or its signature's.
    alias: str
    dtype: str
    item_bytes: int
    #: 0 unless it is quantized.
    scale: float
    zero_point: int
    axes: tuple[Axis, ...]


class EntryPoint(NamedTuple):
    """The main graph, which comes first and has no key, or a signature."""

    key: str
    graph: int
    inputs: tuple[StoredPort, ...]
    outputs: tuple[StoredPort, ...]


class ProgramLink(NamedTuple):
    """One of a graph's programs. A run takes the first that accepts its inputs' shapes."""

    graph: int
    #: The most threads that it can use.
    threads: int
    #: Holds a `StoredProgram`.
    program: Blob


class InstructionSet(NamedTuple):
    name: str
    #: The CPU's extensions that it needs, by LLVM's names.
    features: tuple[str, ...]
    #: The code of the thread pool, and of the conversions to and from float32.
    support: Blob
    programs: tuple[ProgramLink, ...]


class CustomCall(NamedTuple):
    """A call of a custom operator's function, which the application registers."""

    code: str
    options: bytes
    #: An input that is left out has an empty type.
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]


class Index(NamedTuple):
    platform: str
    #: These describe the file that was compiled, and are 0 unless the model was one whole file.
    source_size: int
    source_checksum: int
    pool_bytes: int
    entry_points: tuple[EntryPoint, ...]
    #: The fastest comes first.
    instruction_sets: tuple[InstructionSet, ...]
    #: Each holds a `CustomCall`. A program that makes the call has that blob among its constants.
    custom_calls: tuple[Blob, ...]
    #: Holds a `StoredTraining`, or is empty.
    training: Blob


class StoredVariable(NamedTuple):
    key: str
    size: int
    #: The byte that fills it at first, if `initial` is empty.
    fill: int
    initial: Blob


class StoredProgram(NamedTuple):
    """A program's code, and the layout of its table, as `Manifest` describes it."""

    code: Blob
    table_slots: int
    first_fault_slot: int
    first_input_dim_slot: int
    total_work_slot: int
    host_slot: int
    block_count: int
    #: 0 if it has no parallel calls.
    first_pool_slot: int
    #: If the host puts an address here, a run stores the time there before each step and after all.
    trace_slot: int
    #: For each output, 1 if its shape depends on data, so that the program allocates it.
    data_sized_outputs: tuple[int, ...]
    constants: tuple[Blob, ...]
    variables: tuple[StoredVariable, ...]
    #: Why shapes are refused, by the number in the first fault slot.
    refusals: tuple[str, ...]
    #: Why a run fails, by its status less 1. {0}, {1} and {2} stand for the fault slots.
    faults: tuple[str, ...]
    steps: tuple[str, ...]


#: The sources of a `Piece` besides the variables, which are numbered from 0.
FIXED, LEARNING_RATE, REDUCTION = -1, -2, -3


class Piece(NamedTuple):
    """A part of a file that training writes: `content`, or the present value of `source`."""

    source: int
    content: Blob


class CheckpointArray(NamedTuple):
    variable: int
    #: Its entry among the `variables` of the checkpoint's header, as JSON.
    entry: str
    npy_header: bytes


class StoredTraining(NamedTuple):
    """The graphs that train a model, their settings, and the makings of the files that they write.

    The evaluation takes the inputs, the targets and a weight for each sample, and gives the losses
    and then the outputs. The step takes the learning rate too, and updates the variables.
    """

    step: EntryPoint
    evaluation: EntryPoint
    optimizer: str
    loss: str
    reduction: str
    learning_rate: float
    batch_size: int
    operators: int
    #: Training so many operators from the end trains these weights. Both are 0 if no number does.
    fewest_trained: int
    most_trained: int
    #: For each target, the number of classes if it holds class numbers, and otherwise 0.
    classes: tuple[int, ...]
    variables: tuple[StoredVariable, ...]
    circle: tuple[Piece, ...]
    #: The model with CIRCLE_TRAINING metadata. It is empty if that cannot express the settings.
    circle_plus: tuple[Piece, ...]
    model_digest: str
    #: The whole of `header.npy`.
    checkpoint_header: bytes
    checkpoint_arrays: tuple[CheckpointArray, ...]


def checksum(content: Content) -> int:
    """Returns XXH64 as a signed number, like all those of the format."""
    return (xxh64_intdigest(content) + 2**63) % 2**64 - 2**63


def encode(item: Any) -> bytes:
    """A record is its fields in order. A list, a text or bytes follow their length."""
    if isinstance(item, str):
        item = item.replace("\0", "\ufffd").encode(errors="replace") + b"\0"
    if isinstance(item, bytes):
        return encode(len(item)) + item
    if isinstance(item, tuple):
        length = b"" if hasattr(item, "_fields") else encode(len(item))
        return length + b"".join(map(encode, item))
    return _NUMBERS[float if isinstance(item, float) else int].pack(item)


@cache
def _field_types(record: type) -> list[Any]:
    return list(get_type_hints(record).values())


class _Decoder:
    def __init__(self, content: memoryview) -> None:
        self._rest = content

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise _damaged("a record is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def read(self, kind: Any) -> Any:
        if number := _NUMBERS.get(kind):
            return number.unpack(self._take(number.size))[0]
        if kind is bytes:
            return bytes(self._take(self.read(int)))
        if kind is str:
            return str(self._take(self.read(int))[:-1], errors="replace")
        if arguments := get_args(kind):
            return tuple(self.read(arguments[0]) for _ in range(self.read(int)))
        return kind(*map(self.read, _field_types(kind)))


def _damaged(reason: str) -> FileError:
    return FileError(f"the package is damaged: {reason}", remedy="copy or compile it again")


class BlobWriter:
    """Lays the file out as a stream, and stores equal blobs once."""

    def __init__(self) -> None:
        self._pending: list[Content] = [_HEADER.pack(COMPILED_MAGIC, VERSION)]
        self._size = _HEADER.size
        self._known: dict[bytes, Blob] = {}

    def _append(self, content: Content) -> None:
        self._pending.append(content)
        self._size += len(content)

    def add(self, content: Content) -> Blob:
        key = xxh3_128_digest(content)
        if key not in self._known:
            self._append(bytes(-self._size % _ALIGNMENT))
            self._known[key] = Blob(self._size, len(content), checksum(content))
            self._append(content)
        return self._known[key]

    def finish(self, index: Index) -> None:
        blob = self.add(encode(index))
        self._append(bytes(_PADDING_BYTES) + _TRAILER.pack(*blob, COMPILED_MAGIC))

    def drain(self) -> Iterator[Content]:
        """Yields the pieces that have been added since the last call."""
        pieces, self._pending = self._pending, []
        yield from pieces


class CompiledFile:
    """A mapped `model.roundel`. Each blob's checksum is compared when it is first read."""

    def __init__(self, path: Path, name: str) -> None:
        """Errors call the package `name`."""
        self.path, self.name = path.absolute(), name
        self._verified: set[Blob] = set()
        with reading(path) as file, located(name):
            if os.fstat(file.fileno()).st_size < _HEADER.size + _TRAILER.size:
                raise _damaged("it is cut short")
            self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.content = memoryview(self.mapping)
            magic, version = _HEADER.unpack_from(self.content)
            if magic != COMPILED_MAGIC:
                raise _damaged(f"it starts with {magic!r}")
            if version != VERSION:
                raise UnsupportedError(
                    f"the package's format has version {version}, and this Roundel reads {VERSION}",
                    remedy="upgrade Roundel, or compile the model again",
                )
            *index, magic = _TRAILER.unpack(self.content[-_TRAILER.size :])
            if magic != COMPILED_MAGIC:
                raise _damaged("it is cut short")
            self.index = self.record(Blob(*index), Index)
            if not self.index.entry_points or not self.index.instruction_sets:
                raise _damaged("it has no code")

    def __reduce__(self) -> tuple[object, ...]:
        return CompiledFile, (self.path, self.name)

    def read(self, blob: Blob) -> memoryview:
        content = self.content[blob.offset : blob.offset + blob.size]
        if blob not in self._verified:
            if blob.offset < 0 or (len(content), checksum(content)) != blob[1:]:
                with located(self.name):
                    raise _damaged(f"the checksum at byte {blob.offset} is wrong")
            self._verified.add(blob)
        return content

    def record(self, blob: Blob, kind: type[_Record]) -> _Record:
        record: _Record = _Decoder(self.read(blob)).read(kind)
        return record

    @property
    def custom_operators(self) -> list[str]:
        """The codes of the operators whose functions the application must register."""
        return sorted({self.record(blob, CustomCall).code for blob in self.index.custom_calls})

    def program(self, link: ProgramLink) -> StoredProgram:
        """Returns a program, once the checksums of its code and its weights have been compared."""
        program = self.record(link.program, StoredProgram)
        for blob in (program.code, *program.constants, *(v.initial for v in program.variables)):
            self.read(blob)
        return program
