"""Prints the latency of packages for wasm32 in Node, beside TFLite's WebAssembly build.

Usage: python benchmarks/web.py CORPUS [--folder FOLDER]
It needs `node` and `npm`, which fetches the peer into the folder once. The engines take turns on
one thread. Exits with status 1 if a figure misses its goal.
"""

import json
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common.command import add_folder_option, corpus_parser, finish, models_in
from common.random_mobilenet import write_mobilenet

import roundel
from roundel.deploy.platforms import PLATFORMS
from roundel.deploy.sdk import write_sdk

PEER = "@tensorflow/tfjs-tflite@0.0.1-alpha.10"
DRIVER = Path(__file__).parent / "peers" / "tflite_web.mjs"
CORPUS_MODELS = ("mobilenet_v2_int8", "vww_int8", "vww_float", "resnet8_int8", "resnet8_float")
MIN_RATIO = 1.3
SECONDS = 3


def peer_folder(folder: Path) -> Path:
    """Returns the folder of the peer's .wasm files."""
    unpacked = folder / "tfjs-tflite"
    if not unpacked.exists():
        folder.mkdir(parents=True, exist_ok=True)
        name = subprocess.check_output(["npm", "pack", "--silent", PEER], cwd=folder, text=True)
        with tarfile.open(folder / name.strip()) as archive:
            archive.extractall(unpacked, filter="data")
    return unpacked / "package" / "wasm"


def main() -> None:
    parser = corpus_parser(__doc__)
    add_folder_option(parser)
    arguments = parser.parse_args()
    corpus, peer, missed = models_in(arguments.corpus), peer_folder(arguments.folder), []
    print("| Model | Roundel, ms | TFLite, ms | Ratio | Load to first result, ms | TFLite's, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_sdk(sdk := scratch / "sdk", PLATFORMS["wasm32"])
        write_mobilenet(source := scratch / "mobilenet.onnx")
        roundel.optimize(source, nhwc=True).save(floats := scratch / "mobilenet_v2_float.tflite")
        for model in (floats, *(corpus / f"{stem}.tflite" for stem in CORPUS_MODELS)):
            package = roundel.compile(model, scratch / model.stem, platform="wasm32")
            command = ["node", *map(str, (DRIVER, sdk, package, peer, model, SECONDS))]
            figures = json.loads(subprocess.check_output(command))
            # TFLite rounds integers differently, by a few steps.
            tolerance = 17 if "int8" in model.stem else 1e-4
            got, expected = figures["outputs"]
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
            (ours, theirs), starts = figures["medians"], figures["starts"]
            times = f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}×"
            print(f"| {model.stem} | {times} | {starts[0]:.0f} | {starts[1]:.0f} |", flush=True)
            if model.stem.startswith("mobilenet_v2") and theirs < MIN_RATIO * ours:
                missed.append(f"{model.stem} {MIN_RATIO}×")
    finish(missed)


if __name__ == "__main__":
    main()
