"""Writes the weights blob and the C that validates it. docs/firmware-projects.md has the format."""

import struct
import zlib

import numpy as np

from roundel.compiler.memory.greedy import aligned
from roundel.firmware.plan import ALIGNMENT, ArenaPort, ExportPlan

MAGIC = b"RNDW"
VERSION = 1
IDENTITY_BYTES = 16
#: The magic, the version, the size, and the CRC-32 of all that follows.
_HEAD = struct.Struct("<4sIII")
_QUANTIZATION = struct.Struct("<fi")
#: The header is followed by the scale and zero point of each quantized input and output.
_HEAD_BYTES = _HEAD.size + IDENTITY_BYTES


class BlobLayout:
    """The offset of each constant in the blob, after its header."""

    def __init__(self, plan: ExportPlan) -> None:
        self.plan = plan
        self.quantized = quantized_slots(plan)
        self.size = _HEAD_BYTES + _QUANTIZATION.size * len(self.quantized)
        self.offsets: dict[str, int] = {}
        for constant in plan.arrays:
            self.offsets[constant.name] = aligned(self.size, plan.target.options.alignment)
            self.size = self.offsets[constant.name] + constant.value.nbytes

    def content(self, identity: bytes) -> bytes:
        blob = bytearray(_HEAD.size) + identity
        for slot in self.quantized:
            blob += _QUANTIZATION.pack(slot.port.scale, slot.port.zero_point)
        for constant in self.plan.arrays:
            blob += bytes(self.offsets[constant.name] - len(blob))
            blob += np.ascontiguousarray(constant.value).tobytes()
        _HEAD.pack_into(blob, 0, MAGIC, VERSION, self.size, zlib.crc32(blob[_HEAD.size :]))
        return bytes(blob)

    def loader(self, identity: bytes) -> str:
        name, macro = self.plan.name, self.plan.macro
        damaged, foreign = f"{macro}_DAMAGED_WEIGHTS", f"{macro}_FOREIGN_WEIGHTS"
        copies = ""
        for number, slot in enumerate(self.quantized):
            offset = _HEAD_BYTES + _QUANTIZATION.size * number
            copies += f"  memcpy(&weights->{slot.label}_scale, bytes + {offset}, 4);\n"
            copies += f"  memcpy(&weights->{slot.label}_zero_point, bytes + {offset + 4}, 4);\n"
        expected = ", ".join(f"0x{word:08x}u" for word in struct.unpack("<4I", identity))
        return f"""\
static uint32_t word_at(const unsigned char *bytes) {{
  return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}}

/* CRC-32 as zlib has it, four bits at a time. */
static uint32_t checksum(const unsigned char *bytes, size_t size) {{
  static const uint32_t remainders[16] = {{
      {crc_remainders()}}};
  uint32_t crc = 0xffffffffu;
  for (size_t i = 0; i < size; i++) {{
    crc ^= bytes[i];
    crc = (crc >> 4) ^ remainders[crc & 15];
    crc = (crc >> 4) ^ remainders[crc & 15];
  }}
  return ~crc;
}}

int {name}_load({name}_weights *weights, const void *blob, size_t size) {{
  /* A hash of the code in this file, less its names and comments. */
  static const uint32_t identity[4] = {{{expected}}};
  const unsigned char *bytes = blob;
  if (!weights) return {macro}_BAD_POINTER;
  weights->bytes = NULL;
  if (!blob || (uintptr_t)blob % {ALIGNMENT}) return {macro}_BAD_POINTER;
  if (size < {_HEAD_BYTES} || word_at(bytes) != 0x{MAGIC[::-1].hex()}u) return {damaged};
  if (word_at(bytes + 4) != {VERSION}) return {foreign};
  uint32_t stated = word_at(bytes + 8);
  if (stated < {_HEAD_BYTES} || stated > size) return {damaged};
  uint32_t crc = checksum(bytes + {_HEAD.size}, stated - {_HEAD.size});
  if (word_at(bytes + 12) != crc) return {damaged};
  if (stated != {macro}_WEIGHTS_BYTES) return {foreign};
  for (int i = 0; i < 4; i++) {{
    if (word_at(bytes + {_HEAD.size} + 4 * i) != identity[i]) return {foreign};
  }}
{copies}  weights->bytes = bytes;
  return {macro}_OK;
}}
"""


def is_intact(blob: bytes) -> bool:
    return blob[: _HEAD.size] == _HEAD.pack(
        MAGIC, VERSION, len(blob), zlib.crc32(blob[_HEAD.size :])
    )


def identity_of(blob: bytes) -> bytes:
    return blob[_HEAD.size : _HEAD_BYTES]


def quantized_slots(plan: ExportPlan) -> list[ArenaPort]:
    return [slot for slot in (*plan.inputs, *plan.outputs) if slot.port.scale is not None]


def crc_remainders() -> str:
    """Returns the initializer of the table for CRC-32, four bits at a time."""

    def remainder(crc: int) -> int:
        for _ in range(4):
            crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
        return crc

    words = [f"0x{remainder(nibble):08x}u" for nibble in range(16)]
    return ",\n      ".join(", ".join(words[first : first + 4]) for first in range(0, 16, 4))
