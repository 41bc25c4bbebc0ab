"""Prints every corpus model's latency on one thread, beside LiteRT and onert.

Usage: python benchmarks/latency.py CORPUS [--seconds S] [--chart FILE.svg]
Exits with status 1 if a figure misses its goal.
"""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from common.chart import speed_chart
from common.command import corpus_parser, finish, models_in

from roundel.analysis.bench import EngineResult, compare, cpu_name, random_inputs
from roundel.errors import RoundelError
from roundel.formats.source import ModelFile
from roundel.ir import DType
from roundel.runtime.host import choose_target
from roundel.runtime.session import Session

HEADLINE = ("ad01_int8", "kws_int8", "resnet8_int8", "vww_int8", "mobilenet_v2_int8")
MIN_RATIO, MIN_HEADLINE_RATIO = 1.0, 1.4


class Goal(NamedTuple):
    label: str
    names: Iterable[str]
    least: float


def beside(path: Path, peer: str, seconds: float) -> list[EngineResult]:
    """Returns Roundel's result, and then the peer's if it runs the model."""
    file = ModelFile(path)
    session = Session(file)
    inputs = random_inputs(session.inputs)
    try:
        return compare(session, file, [peer], inputs, seconds)
    except RoundelError:
        return compare(session, file, [], inputs, seconds)


def beside_onert(path: Path, seconds: float) -> list[EngineResult]:
    """Times onert in a child process, since it aborts on some models."""
    with ProcessPoolExecutor(1) as executor:
        try:
            return executor.submit(beside, path, "onert", seconds).result()[1:]
        except BrokenExecutor:
            return []


def is_float(path: Path) -> bool:
    """Returns whether no tensor is quantized."""
    tensors = ModelFile(path).model.main.tensors
    return not any(t.is_quantized and t.dtype is not DType.FLOAT32 for t in tensors)


def rows(paths: Iterable[Path], seconds: float, ratios: dict[str, float]) -> Iterator[str]:
    yield "| Model | Roundel, µs | LiteRT, µs | Ratio | Ratio to onert |"
    yield "|---|--:|--:|--:|--:|"
    for path in paths:
        ours, *litert = beside(path, "litert", seconds)
        ratios.update((path.stem, peer.ratio) for peer in litert)
        against = next((f"{p.latency.median:,.1f} | {p.ratio:.2f}×" for p in litert), "— | —")
        onert = next((f"{peer.ratio:.1f}×" for peer in beside_onert(path, seconds / 4)), "—")
        yield f"| {path.stem} | {ours.latency.median:,.1f} | {against} | {onert} |"


def means(goals: Iterable[Goal], ratios: Mapping[str, float], missed: list[str]) -> Iterator[str]:
    for label, names, least in goals:
        mean = geometric_mean(ratios[name] for name in names)
        if mean < least:
            missed.append(f"{least}× over {label}")
        yield f"| **Geometric mean of {label}** | | | **{mean:.2f}×** | |"


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each model")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    arguments = parser.parse_args()
    models = models_in(arguments.corpus)
    first = [models / f"{name}.tflite" for name in HEADLINE]
    paths = [*first, *sorted(set(models.glob("*.tflite")) - set(first))]
    machine = f"{cpu_name()}, target `{choose_target(None).isa.name}`"
    print(f"{machine}, LiteRT {version('ai-edge-litert')}.\n")
    ratios: dict[str, float] = {}
    for line in rows(paths, arguments.seconds, ratios):
        print(line, flush=True)
    floats = {path.stem for path in paths if path.stem in ratios and is_float(path)}
    least = dict.fromkeys(ratios, MIN_RATIO) | dict.fromkeys(HEADLINE, MIN_HEADLINE_RATIO)
    missed = [f"{name} {least[name]}×" for name, ratio in ratios.items() if ratio < least[name]]
    goals = [
        Goal("the first five", HEADLINE, 2.35),
        Goal(f"the {len(floats)} in float", floats, 1.25),
        Goal(f"all {len(ratios)} that LiteRT runs", ratios, 1.5),
    ]
    print(*means(goals, ratios, missed), sep="\n")
    if arguments.chart:
        title = f"Roundel's speed over LiteRT's, on one thread of {cpu_name()}"
        arguments.chart.write_text(speed_chart(title, ratios, floats), "utf-8")
    finish(missed)


if __name__ == "__main__":
    main()
