"""Prints how close Roundel's int8 models come to float, beside other quantizers' models.

Usage: python benchmarks/quantization.py CORPUS [--only tiny|keywords|resnet|speed] [--seconds S]
Exits with status 1 if a figure misses its goal.
"""

from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from common.command import corpus_parser, finish
from common.hub_resnet import DEVIATION, MEAN, REPOSITORY, write_resnet
from common.quantization_data import (
    Split,
    agreement,
    keywords,
    photos,
    real_outputs,
    rms_error,
    tiny_split,
)

import roundel
from roundel.analysis.bench import cpu_name, time_interleaved
from roundel.analysis.peers import onnxruntime_session, turn_off_telemetry
from roundel.data.values import as_stored
from roundel.ir import Array
from roundel.runtime.host import choose_target

MAX_ACCURACY_LOST = 0.01
MIN_SPEEDUP = 2.0


def micro_matches(path: Path, samples: Array) -> int:
    """Returns the number of samples on which tflite-micro gives the same bits."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    session, micro = roundel.Session(path), Interpreter.from_file(str(path), arena_size=1 << 22)
    (port,) = session.inputs
    matches = 0
    for sample in samples:
        x = as_stored(sample[None], port)
        micro.set_input(x, 0)
        micro.invoke()
        matches += np.array_equal(micro.get_output(0), session.run(x)[0])
    return matches


def tiny_table(corpus: Path, folder: Path) -> list[str]:
    """Prints the table, and returns the goals that were missed."""
    print("| Model | RMS error | MLPerf's | Same top-1 | MLPerf's | Same bits as tflite-micro |")
    print("|---|--:|--:|--:|--:|--:|")
    missed, path = [], folder / "tiny.tflite"
    for name in ("resnet8", "vww", "ad01"):
        original = corpus / f"models/{name}_float.tflite"
        calibration, held_out, _ = tiny_split(corpus, name)
        roundel.quantize(original, calibration).save(path)
        exact = real_outputs(original, held_out)
        outputs = [real_outputs(m, held_out) for m in (path, corpus / f"models/{name}_int8.tflite")]
        ours, theirs = (rms_error(output, exact) for output in outputs)
        top1 = " | ".join("" if name == "ad01" else f"{agreement(o, exact):.1%}" for o in outputs)
        matches = micro_matches(path, held_out)
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {top1} | {matches} of {len(held_out)} |")
        if ours > theirs:
            missed.append(f"{name} as close as MLPerf's")
        if matches < len(held_out):
            missed.append(f"{name} equal to tflite-micro")
    return missed


def keyword_table(corpus: Path) -> list[str]:
    calibration, held_out, labels = keywords(corpus)
    hybrid = corpus / "models/kws_hybrid.tflite"
    models: dict[str, roundel.Model | Path] = {
        "kws_hybrid": hybrid,
        "kws_hybrid to int8": roundel.quantize(hybrid, calibration),
        "kws_int8": corpus / "models/kws_int8.tflite",
    }
    print(f"| Model | Accuracy on {len(held_out)} clips |\n|---|--:|")
    accuracy = {}
    for name, model in models.items():
        accuracy[name] = np.mean(real_outputs(model, held_out).argmax(axis=1) == labels)
        print(f"| {name} | {accuracy[name]:.1%} |")
    lost = accuracy["kws_int8"] - accuracy["kws_hybrid to int8"]
    return ["kws within a point of kws_int8"] if lost > MAX_ACCURACY_LOST else []


def resnet_photos(corpus: Path, calibration: int = 128, held_out: int = 1000) -> Split:
    def normalized(pixels: Array) -> Array:
        return np.ascontiguousarray(((pixels / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2))

    return photos(corpus, 224, calibration, held_out).mapped(normalized)


def onnxruntime_outputs(original: Path, split: Split, method: str) -> Array:
    """Returns the outputs of the per-channel int8 model from onnxruntime's static quantizer."""
    turn_off_telemetry()
    from onnxruntime import quantization

    folded, quantized = original.with_stem("folded"), original.with_stem("theirs")
    feeds = ({"image": x[None]} for x in split.calibration)
    with redirect_stdout(None):
        quantization.quant_pre_process(original, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            quantized,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            calibrate_method=quantization.CalibrationMethod[method],
        )
    session = onnxruntime_session(quantized)
    return np.concatenate([session.run(None, {"image": x[None]})[0] for x in split.held_out])


def resnet_table(corpus: Path, folder: Path) -> list[str]:
    write_resnet(original := folder / "resnet18.onnx")
    split = resnet_photos(corpus)
    exact = real_outputs(original, split.held_out)
    print(f"| Quantizer of {REPOSITORY} | Same top-1 | RMS error |\n|---|--:|--:|")

    def report(name: str, outputs: Array) -> float:
        share = agreement(outputs, exact)
        print(f"| {name} | {share:.1%} | {rms_error(outputs, exact):.3g} |", flush=True)
        return share

    quantized = roundel.quantize(original, split.calibration)
    ours = report("Roundel", real_outputs(quantized, split.held_out))
    # With its default bins, Entropy gives what MinMax does.
    theirs = max(
        report(f"onnxruntime, {method}", onnxruntime_outputs(original, split, method))
        for method in ("MinMax", "Percentile")
    )
    return ["the ResNet's top-1 as often as onnxruntime's"] if ours < theirs else []


def speed_table(corpus: Path, folder: Path, seconds: float) -> list[str]:
    """Times float against int8. A few samples will do, since scales do not affect the time."""
    write_resnet(original := folder / "resnet18.onnx")
    samples = resnet_photos(corpus, 8, 1).calibration
    exact = roundel.Session(original)
    quantized = roundel.Session(roundel.quantize(original, samples))
    stored = as_stored(samples[:1], quantized.inputs[0])
    engines = {"float": lambda: exact.run(samples[:1]), "int8": lambda: quantized.run(stored)}
    slow, fast = (found.median / 1000 for found in time_interleaved(engines, [], seconds).values())
    print("| ResNet-18 in float, ms | In int8, ms | Ratio |\n|--:|--:|--:|")
    print(f"| {slow:.1f} | {fast:.1f} | {slow / fast:.2f}× |")
    return [f"int8 {MIN_SPEEDUP}× as fast as float"] if slow < MIN_SPEEDUP * fast else []


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--only", choices=["tiny", "keywords", "resnet", "speed"])
    parser.add_argument("--seconds", type=float, default=5, help="how long to time the ResNet")
    arguments = parser.parse_args()
    if not ((corpus := arguments.corpus) / "data").is_dir():
        parser.error(f"there is no folder {corpus / 'data'}")
    print(f"{cpu_name()}, target {choose_target(None).isa.name}, one thread.")
    missed = []
    with TemporaryDirectory() as folder:
        tables = {
            "tiny": partial(tiny_table, corpus, Path(folder)),
            "keywords": partial(keyword_table, corpus),
            "resnet": partial(resnet_table, corpus, Path(folder)),
            "speed": partial(speed_table, corpus, Path(folder), arguments.seconds),
        }
        for name in [arguments.only] if arguments.only else tables:
            print(flush=True)
            missed += tables[name]()
    finish(missed)


if __name__ == "__main__":
    main()
