"""Prints the latency of full-size float models from ONNX, beside onnxruntime, on one thread.

Usage: python benchmarks/large_models.py
ResNet-18 comes from the model hub. Exits with status 1 if a figure misses its goal.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from common.command import finish
from common.hub_resnet import write_resnet
from common.random_mobilenet import write_mobilenet

from roundel.analysis.bench import compare, random_inputs
from roundel.formats.source import ModelFile
from roundel.runtime.session import Session

MIN_RATIO = 1.15
SECONDS = 4


def main() -> None:
    print("| Model | Roundel, ms | onnxruntime, ms | Ratio | Ratio with `bf16` |")
    print("|---|--:|--:|--:|--:|")
    missed = []
    for name, write in (("ResNet-18", write_resnet), ("MobileNetV2", write_mobilenet)):
        with TemporaryDirectory() as folder:
            write(path := Path(folder, "model.onnx"))
            file = ModelFile(path)
            sessions = [Session(file, bf16=bf16) for bf16 in (False, True)]
            inputs = random_inputs(sessions[0].inputs)
            (ours, theirs), (_, rounded) = (
                compare(session, file, ["onnxruntime"], inputs, SECONDS) for session in sessions
            )
        times = f"{ours.latency.median / 1e3:.2f} | {theirs.latency.median / 1e3:.2f}"
        print(f"| {name} | {times} | {theirs.ratio:.2f}× | {rounded.ratio:.2f}× |", flush=True)
        if theirs.ratio < MIN_RATIO:
            missed.append(f"{name} {MIN_RATIO}×")
    finish(missed)


if __name__ == "__main__":
    main()
