"""Builds relocatable images, and runs them under QEMU in firmware that knows no model."""

import io
import re
import struct
import subprocess
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from roundel.firmware.relocatable.image import TYPES, loader_files
from roundel.firmware.verify.boards import CLOCK_SHIFT
from roundel.firmware.verify.runner import _harness
from roundel.ir import DType
from tests.support.sketch import Sketch

Method = IntEnum("Method", "WHERE_IT_LIES IN_ITS_OWN_MEMORY INTO_A_BUFFER BUILT_IN")
_HEADER = loader_files()["roundel_image.h"].decode()
#: The statuses' names, as the loader's header gives them.
STATUSES = {int(n): name for name, n in re.findall(r"IMAGE_(\w+) = (\d+)", _HEADER.split("};")[0])}


class Load(NamedTuple):
    file: bytes
    inputs: list = ()
    method: Method = Method.IN_ITS_OWN_MEMORY
    #: From an aligned address.
    offset: int = 1
    runs: int = 1
    buffer_lacks: int = 0
    arena_lacks: int = 0
    state_lacks: int = 0

    def encoded(self):
        data = b"".join(array.tobytes() for array in self.inputs)
        numbers = self.method, self.offset, len(self.file), len(data), *self[4:]
        return struct.pack("<8I", *numbers) + self.file + data


class Firmware:
    """`built_in` is the folder of a relocatable export, whose array is then linked in."""

    def __init__(self, rig, folder, built_in=None):
        self.board, self.folder = rig.board, folder
        harness = _harness(rig.toolchain, rig.board, rig.harness_flags)
        own = {"firmware.c": Path(__file__).with_name("firmware.c").read_bytes()}
        if built_in:
            own |= {name: (built_in / name).read_bytes() for name in ("model.c", "model.h")}
        for name, content in (harness | loader_files() | own).items():
            (folder / name).write_bytes(content)
        sources = ["roundel_image.c", *(name for name in own if name.endswith(".c"))]
        rig.toolchain.compile(folder, sources, rig.flags)
        objects = ["board.o", "library.o", *(f"{name[:-1]}o" for name in sources)]
        options = "-T", "layout.ld", "-Wl,--gc-sections", "-Wl,--entry=board_reset"
        rig.toolchain.link(folder, "firmware", [*options, *objects], rig.flags)

    def run(self, loads):
        """Returns a result for each load, all from one start of the board."""
        (self.folder / "request").write_bytes(b"".join(map(Load.encoded, loads)) + bytes(32))
        command = [*self.board.command, "-icount", f"shift={CLOCK_SHIFT}", "-kernel", "firmware"]
        subprocess.run(
            command, cwd=self.folder, check=True, timeout=100, input=b"", capture_output=True
        )
        self._reply = io.BytesIO((self.folder / "reply").read_bytes())
        instructions, ticks = self._numbers("II")
        return [self._result(instructions / ticks) for _ in loads]

    def _numbers(self, form):
        return struct.unpack(f"<{form}", self._reply.read(4 * len(form)))

    def _text(self):
        return b"".join(iter(lambda: self._reply.read(1).strip(b"\0"), b"")).decode()

    def _port(self):
        name = self._text()
        type, elements, scale, zero_point, rank = self._numbers("IIfiI")
        shape = list(self._numbers("I" * rank))
        assert elements == np.prod(shape)
        quantization = {"scale": scale or None, "zero_point": zero_point if scale else None}
        return {"name": name, "type": TYPES[type - 1], "shape": shape, **quantization}

    def _result(self, instructions_per_tick):
        result = SimpleNamespace()
        (status,) = self._numbers("i")
        if not status:
            result.name, result.release, result.model_hash = (self._text() for _ in range(3))
            result.arena_bytes, result.state_bytes, *counts = self._numbers("IIII")
            result.inputs, result.outputs = ([self._port() for _ in range(n)] for n in counts)
            status, ticks = self._numbers("iI")
            result.instructions = round(ticks * instructions_per_tick)
        if not status:
            result.arrays = list(map(self._array, result.outputs))
        result.status = STATUSES.get(status, status)
        return result

    def _array(self, port):
        array = np.empty(port["shape"], DType(port["type"]).numpy)
        self._reply.readinto(array.reshape(-1).view(np.uint8))
        return array


def keyword_spotter(channels=16):
    """A depthwise-separable CNN over MFCCs."""
    s = Sketch()
    x = s.weighted(
        "CONV_2D", s.operand([1, 24, 10, 1]), [channels, 5, 4, 1], stride_h=2, stride_w=2
    )
    x = s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, channels])
    x = s.weighted("CONV_2D", x, [channels, 1, 1, channels])
    x = s.add("RESHAPE", x, np.int32([1, -1]))
    return s.case(s.weighted("FULLY_CONNECTED", x, [12, 60 * channels]))


def u_net(side=8, channels=8):
    s = Sketch()
    skip = s.weighted("CONV_2D", s.operand([1, side, side, 1]), [channels, 3, 3, 1])
    x = s.add("MAX_POOL_2D", skip, filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    x = s.weighted("CONV_2D", x, [channels, 3, 3, channels])
    x = s.add("RESIZE_NEAREST_NEIGHBOR", x, np.int32([side, side]))
    x = s.add("QUANTIZE", x, dtype=x.dtype, quantization=skip.quantization)
    x = s.add("CONCATENATION", skip, x, axis=3, quantization=skip.quantization)
    return s.case(s.weighted("CONV_2D", x, [2, 3, 3, 2 * channels]))
