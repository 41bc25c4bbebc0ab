"""Runs LiteRT's AArch64 build under QEMU, and counts the instructions of one inference.

XNNPACK picks microkernels by the hardware capabilities, which QEMU emulates, and by the core's name
in /proc/cpuinfo, which it does not. So each CPU gets a root folder with files that describe it.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np

from arm.counts import HERE, InstructionRange, counting_options, last_counts
from roundel.ir import Array

VERSION = "2.4.1"
#: How many times fewer instructions Roundel is to take, as a geometric mean.
GOAL = 1.2
#: The delegate's flags for int8, for uint8, and for float16 arithmetic.
_FORCE_FP16 = "flags = 7\n"
_CROSS_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")


class Core(NamedTuple):
    name: str
    #: QEMU's -cpu option.
    emulated: str
    #: The part number in /proc/cpuinfo.
    part: int


A72, A76 = Core("Cortex-A72", "cortex-a72", 0xD08), Core("Cortex-A76", "cortex-a76", 0xD0B)
A710 = Core("Cortex-A710", "max,sve=off,sme=off", 0xD47)


class PeerRun(NamedTuple):
    #: The bytes of all the outputs.
    outputs: bytes
    spans: list[InstructionRange]

    def arrays_like(self, expected: Sequence[Array]) -> list[Array]:
        """Returns the outputs with the types and shapes of `expected`."""
        starts = accumulate((array.nbytes for array in expected), initial=0)
        return [
            np.ndarray(array.shape, array.dtype, self.outputs, start)
            for array, start in zip(expected, starts, strict=False)
        ]


def run_litert(
    model: Path, inputs: Sequence[Array], core: Core, folder: Path, *, fp16: bool = False
) -> PeerRun:
    """Runs a model, unless the folder has the result already."""
    folder = folder.resolve() / f"litert-{VERSION}-aarch64"
    saved = folder / core.name / f"{model.stem}{'-fp16' if fp16 else ''}.json"
    if not saved.exists():
        emulator = ["qemu-aarch64", "-cpu", core.emulated, "-L", str(_root(folder, core))]
        arguments = [str(model.resolve()), *([_FORCE_FP16] if fp16 else [])]
        done = subprocess.run(
            [*emulator, *counting_options("counted_run"), _driver(folder), *arguments],
            input=b"".join(np.ascontiguousarray(array).tobytes() for array in inputs),
            capture_output=True,
        )
        if done.returncode:
            sys.exit(f"LiteRT failed on {model.name}:\n{done.stderr.decode()}")
        saved.write_text(json.dumps([done.stdout.hex(), last_counts()]))
    outputs, spans = json.loads(saved.read_text())
    return PeerRun(bytes.fromhex(outputs), [InstructionRange(*span) for span in spans])


@cache
def _driver(folder: Path) -> Path:
    library, driver = folder / "ai_edge_litert" / "libLiteRt.so", folder / "driver"
    if not library.exists():
        wheel = ["--platform=manylinux_2_27_aarch64", "--python-version=3.12", "--no-deps"]
        download = [sys.executable, "-m", "pip", "download", "--quiet", *wheel, f"--dest={folder}"]
        subprocess.run([*download, f"ai-edge-litert=={VERSION}"], check=True, stdout=sys.stderr)
        with ZipFile(next(folder.glob("*.whl"))) as archive:
            archive.extract(library.relative_to(folder).as_posix(), folder)
    # Without optimization, `counted_run` stays a function.
    flags = ["-O0", "-no-pie", f"-Wl,-rpath,{library.parent}", f"-L{library.parent}", "-lLiteRt"]
    source = HERE / "litert_driver.c"
    subprocess.run(["aarch64-linux-gnu-gcc", source, *flags, "-o", driver], check=True)
    return driver


@cache
def _root(folder: Path, core: Core) -> Path:
    """Returns a folder whose files QEMU shows in place of the host's."""
    root = folder / core.name / "root"
    description = (
        "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x1\nCPU part\t: {core.part:#x}\nCPU revision\t: 0\n\n"
    )
    files = {f"sys/devices/system/cpu/{n}": "0\n" for n in ("possible", "present", "kernel_max")}
    for name, text in (files | {"proc/cpuinfo": description}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if not (root / "lib").exists():
        (root / "lib").symlink_to(_CROSS_LIBRARIES)
    return root
