"""Times quantizing to int8 on 32 samples beside NNCF, each in a new process on one core.

Usage: python benchmarks/quantizing_time.py --peer-python PYTHON [--folder FOLDER] [--models ...]
The time runs from the ONNX file to the quantized model, with a cold code cache and without imports.
The peer's interpreter needs NNCF and OpenVINO, and PyTorch to export a model that is missing.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common.command import add_folder_option, finish
from shapes.models import model_path

MODELS = ("mobilenet_v3_large", "efficientnet_b0", "resnet50", "convnext_tiny", "deit_tiny")
MAX_RATIO = 1.5
_SCRIPT = """
import os, sys, time
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
import numpy as np
{imports}
path, samples = sys.argv[1], np.random.default_rng(0).standard_normal((32, 3, 224, 224), "float32")
start = time.process_time()
{call}
print("\\n", time.process_time() - start)
"""
_ROUNDEL = _SCRIPT.format(
    imports="from roundel import quantize", call="quantize(path, samples, 'int8')"
)
_NNCF = _SCRIPT.format(
    # NNCF imports much as it goes, so it first quantizes a tiny model.
    imports="sys.modules['openvino_telemetry'] = None\n"
    "import nncf, openvino, openvino.opset13 as ops\n"
    "x, ones = ops.parameter([4, 4], np.float32), np.ones((4, 4), np.float32)\n"
    "tiny = openvino.Model(ops.matmul(x, ones, False, True), [x])\n"
    "nncf.quantize(tiny, nncf.Dataset([ones]), subset_size=1)",
    call="kind = nncf.ModelType.TRANSFORMER if 'deit' in os.path.basename(path) else None\n"
    "model, data = openvino.Core().read_model(path), nncf.Dataset(samples[:, None])\n"
    "nncf.quantize(model, data, subset_size=32, model_type=kind)",
)


def seconds(python: str, script: str, model: Path) -> float:
    with TemporaryDirectory() as cache:
        environment = os.environ | {"ROUNDEL_CACHE_DIR": cache}
        command = [python, "-W", "ignore", "-c", script, str(model)]
        return float(subprocess.check_output(command, env=environment).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    add_folder_option(parser)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has NNCF")
    arguments = parser.parse_args()
    print("| Model | Roundel, s | NNCF, s | Ratio |\n|---|--:|--:|--:|")
    missed = []
    for name in arguments.models:
        path = model_path(name, arguments.folder, arguments.peer_python)
        ours = seconds(sys.executable, _ROUNDEL, path)
        theirs = seconds(arguments.peer_python, _NNCF, path)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}× |", flush=True)
        if ours > MAX_RATIO * theirs:
            missed.append(f"{name} in {MAX_RATIO}× NNCF's time")
    finish(missed)


if __name__ == "__main__":
    main()
