"""Writes an image's file and its loader. docs/firmware-projects.md has the format."""

import struct
import zlib
from importlib.resources import files
from typing import NamedTuple

from roundel.compiler.memory.greedy import aligned
from roundel.errors import shortened
from roundel.firmware.blob import crc_remainders
from roundel.firmware.conversions import QUANTIZE, convertible_ports
from roundel.firmware.plan import ALIGNMENT, ExportPlan

MAGIC = b"RNDI"
VERSION = 1
#: The stem of the loader's files, and the prefix of its names.
LOADER = "roundel_image"
#: The magic, and the CRC-32 of the rest of the image.
_START = struct.Struct("<4sI")
#: These two follow the structures in roundel_image.h.
_HEADER = struct.Struct("<12I")
_PORT = struct.Struct("<5Ifi9I")
_MAX_RANK = 8
#: The element types, which are numbered from 1.
TYPES = (
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
)


class MachineCode(NamedTuple):
    """A model's code and constants, which run at any aligned address."""

    content: bytes
    #: The value of ROUNDEL_IMAGE_FEATURES in its build.
    features: int
    #: The offsets of its functions. Only a model with state can be reset.
    run: int
    reset: int | None


def image_file(plan: ExportPlan, code: MachineCode) -> bytes:
    slots, convertible = (*plan.inputs, *plan.outputs), convertible_ports(plan)
    first_text = _START.size + _HEADER.size + _PORT.size * len(slots)
    texts = bytearray()

    def stored(text: str) -> int:
        offset = first_text + len(texts)
        texts.extend(shortened(text, 200).replace("\0", " ").encode(errors="replace") + b"\0")
        return offset

    names = list(map(stored, (plan.name, *plan.provenance)))
    ports = bytearray()
    for slot in slots:
        port, shape = slot.port, (*slot.shape, *[0] * _MAX_RANK)[:_MAX_RANK]
        ports += _PORT.pack(
            *(stored(port.name), TYPES.index(port.dtype) + 1),
            *(slot.offset, slot.size, slot.elements),
            *((port.scale, port.zero_point) if slot in convertible else (0, 0)),
            *(len(slot.shape), *shape),
        )
    start = aligned(first_text + len(texts), ALIGNMENT)
    size = aligned(start + len(code.content), ALIGNMENT)
    header = _HEADER.pack(
        *(size + ALIGNMENT, VERSION, code.features, plan.arena_bytes, plan.state_bytes),
        *(len(plan.inputs), len(plan.outputs), *names),
        *(start + code.run, 0 if code.reset is None else start + code.reset),
    )
    description = (header + ports + texts).ljust(start - _START.size, b"\0")
    checked = (description + code.content).ljust(size - _START.size, b"\0")
    return _with_checksum(checked)


def is_intact(file: bytes) -> bool:
    return file == _with_checksum(file[_START.size : -ALIGNMENT])


def _with_checksum(checked: bytes) -> bytes:
    # The zeros at the end let a loader move the image to an aligned address within the file.
    return _START.pack(MAGIC, zlib.crc32(checked)) + checked + bytes(ALIGNMENT)


def loader_files() -> dict[str, bytes]:
    folder = files("roundel.firmware.relocatable")
    header, source = ((folder / f"{LOADER}.{suffix}").read_text() for suffix in "hc")
    return {
        f"{LOADER}.h": header.replace("/* QUANTIZE */", QUANTIZE).encode(),
        f"{LOADER}.c": source.replace("/* REMAINDERS */", crc_remainders()).encode(),
    }
