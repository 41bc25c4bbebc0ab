"""Compares Roundel with PyTorch on small configurations of many architectures, by both exporters.

    python scripts/check_architectures.py FOLDER [--only TEXT]... [--no-export]

It needs torch, torchvision, timm, transformers, onnxscript and onnxruntime. The exports take about
ten minutes and are kept in FOLDER, so a later run goes on where this one stopped. With
--no-export it compares what is there, and needs only onnxruntime.

Each model runs at two sizes. Wherever onnxruntime runs it, Roundel must match PyTorch or, if the
export itself is wrong, onnxruntime.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

import roundel
from roundel.analysis.peers import onnxruntime_session
from roundel.ir import Array

#: Of each output's largest magnitude.
TOLERANCE = 1e-4
Run = Callable[[dict[str, Array]], Sequence[Array]]


def trials(path: Path) -> list[tuple[dict[str, Array], list[Array]]]:
    """Returns the inputs and PyTorch's outputs, for each of the two sizes."""
    with np.load(path) as arrays:

        def group(prefix: str) -> dict[str, Array]:
            return {
                key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)
            }

        return [(group(f"{n}/input/"), list(group(f"{n}/output/").values())) for n in (0, 1)]


def relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return float("inf")
    errors = [
        np.abs(a.astype(float) - e).max() / (np.abs(e).max() or 1)
        for a, e in zip(actual, expected, strict=True)
        if e.size
    ]
    return float(np.max(errors, initial=0))


def open_onnxruntime(path: Path) -> Run:
    session = onnxruntime_session(path)
    return lambda inputs: session.run(None, {p.name: inputs[p.name] for p in session.get_inputs()})


def open_roundel(path: Path) -> Run:
    session = roundel.Session(path)
    return lambda inputs: session.run(*(inputs[port.name] for port in session.inputs))


def compare(path: Path) -> tuple[str, str]:
    """Returns the verdict on one export, and its details."""
    cases = trials(path.with_suffix("").with_suffix(".npz"))
    if not all(output.any() for output in cases[0][1]):
        return "FAILS", "an output is empty or all zeros, so it proves nothing"
    opened = cache(lambda open_engine: open_engine(path))
    errors, notes = [], []
    for number, (inputs, expected) in enumerate(cases, 1):
        try:
            peer = opened(open_onnxruntime)(inputs)
        except Exception as error:
            notes.append(f"not onnxruntime at size {number}: {' '.join(str(error).split()):.120}")
            continue
        try:
            actual = opened(open_roundel)(inputs)
        except Exception as error:
            return "FAILS", f"size {number}: {type(error).__name__}: {error!s:.400}"
        errors.append(relative_error(actual, expected))
        if errors[-1] > TOLERANCE and relative_error(peer, expected) > TOLERANCE:
            errors[-1] = relative_error(actual, peer)
            notes.append(f"compared with onnxruntime at size {number}, as PyTorch differs from it")
    if not errors:
        return "onnxruntime fails", notes[0]
    verdict = "matches" if all(error <= TOLERANCE for error in errors) else "FAILS"
    return verdict, "  ".join([*(f"{error:.0e}" for error in errors), *notes])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", help="Take the names that contain this.")
    parser.add_argument("--no-export", action="store_true")
    arguments = parser.parse_args()
    patterns = arguments.only or [""]
    if not arguments.no_export:
        from architectures.exporting import export_all

        export_all(arguments.folder, patterns)
    verdicts, matching = Counter[str](), set()
    for path in sorted(arguments.folder.glob("*.*.*.*")):
        if any(pattern in path.name for pattern in patterns):
            is_exported = path.suffix == ".onnx"
            verdict, details = compare(path) if is_exported else ("not exported", "")
            details = details or " ".join(path.read_text().split())[:120]
            print(f"{path.stem:62} {verdict:18} {details}", flush=True)
            verdicts[verdict] += 1
            matching |= {Path(path.stem).stem} if verdict == "matches" else set()
    print(f"{len(matching)} architectures match. Exports: {dict(verdicts)}")
    return int("FAILS" in verdicts or not matching)


if __name__ == "__main__":
    sys.exit(main())
