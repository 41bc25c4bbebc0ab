"""Prints what relocatable images cost beside linked code, from one firmware for each core.

The firmware knows no model. It loads a keyword spotter and then a U-Net from odd addresses, and is
then given a damaged image, one for another core, and too small an arena.

Usage: python benchmarks/firmware/images.py CORPUS [--u-net MODEL] [--compiler gcc]
Exits with status 1 if a figure misses its goal.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.extend(map(str, Path(__file__).parents[1:3]))
from common.command import corpus_parser, finish, models_in, print_header, print_row

import roundel
from roundel import reference
from roundel.firmware.code import generate, target_named
from roundel.firmware.verify.boards import BOARDS
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.elf import flash_bytes
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.runner import VerificationRig
from tests.support.images import Firmware, Load, u_net

MAX_RATIO = 1.03
ODD_OFFSETS = 0x1233, 0x4567
REFUSALS = ["DAMAGED", "OTHER_CORE", "SMALL_ARENA"]


def image_of(model: roundel.Model, target: str, compiler: str | None) -> bytes:
    with TemporaryDirectory() as folder:
        roundel.export(model, folder, target, name="model", relocatable=True, compiler=compiler)
        return Path(folder, "model.image").read_bytes()


def print_rows(models: dict[str, roundel.Model], target: str, compiler: str | None) -> list[str]:
    """Prints a row for each model, and returns the goals that were missed."""
    rig = VerificationRig.of(target_named(target), compiler)
    codes = [generate(model._ir, target_named(target), name) for name, model in models.items()]
    jobs = [VerificationJob(code, code.random_samples()[:1]) for code in codes]
    loads = [
        Load(image_of(model, target, compiler), job.samples[0], offset=offset)
        for model, job, offset in zip(models.values(), jobs, ODD_OFFSETS, strict=True)
    ]
    damaged = bytearray(loads[0].file)
    damaged[len(damaged) // 2] ^= 1
    other_core = "cortex-m0" if target == "rv32imc" else "rv32imc"
    foreign = image_of(roundel.Model(u_net().model), other_core, None)
    refused = [Load(bytes(damaged)), Load(foreign), loads[0]._replace(arena_lacks=1)]
    with TemporaryDirectory() as folder:
        results = Firmware(rig, Path(folder)).run([*loads, *refused])
        loader_bytes = flash_bytes(Path(folder, "roundel_image.o"))
    missed = [] if [r.status for r in results[2:]] == REFUSALS else [f"{target} statuses"]
    for name, job, load, result, linked in zip(
        models, jobs, loads, results, verify(rig, jobs, flash=True), strict=False
    ):
        expected = reference.run(job.code.graph, job.samples[0])
        is_exact = result.status == "OK" and all(map(np.array_equal, result.arrays, expected))
        ratio = result.instructions / linked.instructions
        figures = linked.instructions, result.instructions, linked.flash_bytes, len(load.file)
        cells = [f"{figure:,}" for figure in (*figures, loader_bytes)]
        cells.insert(2, f"{ratio - 1:+.2%}")
        print_row(target, name, *cells)
        if not is_exact or ratio > MAX_RATIO:
            missed.append(f"{target} {name} {'instructions' if is_exact else 'outputs'}")
    return missed


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--u-net", type=Path, help="by default one with random weights")
    parser.add_argument("--compiler", help="by default the one in the ziglang wheel")
    arguments = parser.parse_args()
    segmenter = arguments.u_net
    models = {
        "kws": roundel.load(models_in(arguments.corpus) / "kws_int8.tflite"),
        "unet": roundel.load(segmenter) if segmenter else roundel.Model(u_net(32, 8).model),
    }
    counts = ["Instructions, linked", "As an image", "More by"]
    print_header(["Core", "Model"], [*counts, "Flash, linked", "Image", "Loader"])
    finish([miss for target in BOARDS for miss in print_rows(models, target, arguments.compiler)])


if __name__ == "__main__":
    main()
