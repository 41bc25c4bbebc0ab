"""Times every operator alone, beside onnxruntime or LiteRT, at sizes drawn from a seed.

Usage: python benchmarks/operator_sweep.py [--seed N] [--only PATTERN ...] [--worst COUNT]
A case's name is its operator, variant and size, as in MaxPool/few_channels/odd. ONNX's operators
run beside onnxruntime, and TFLite's, whose names are in capitals, beside LiteRT. Both engines run
on one thread, in turns, and are timed by that thread's CPU time. Exits with status 1 if a result
differs, a case is under 0.8x, or an operator has neither a case nor a reason.
"""

import argparse
import os
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from common.command import finish
from operators.catalog import CASES, SIZES, draw_case
from operators.coverage import NO_REASON, operators_without_cases
from operators.measure import LEAST_RATIO, Timing, measure
from tqdm import tqdm

from roundel.errors import RoundelError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and attributes")
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="such as MaxPool or '*/odd'")
    parser.add_argument("--worst", type=int, default=10, help="how many cases to list")
    parser.add_argument("--missing", action="store_true", help="list operators that have no case")
    return parser.parse_args()


def print_missing() -> None:
    by_reason = defaultdict(list)
    for operator, reason in operators_without_cases().items():
        by_reason[reason].append(operator)
    for reason, operators in by_reason.items():
        print(f"{reason}: {', '.join(operators)}.\n")


def print_summary(timings: dict[str, Timing], worst: int) -> None:
    """Gives a geometric mean for each size, since small cases mostly time the call."""
    sizes = " | ".join(f"Mean, {size}" for size in SIZES)
    print(f"| Beside | Operators | Cases | {sizes} | Under 1× | Under 0.8× |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for peer in sorted({timing.peer for timing in timings.values()}, reverse=True):
        ratios = {name: timing.ratio for name, timing in timings.items() if timing.peer == peer}
        operators = {name.partition("/")[0] for name in ratios}
        slower, slow = (sum(ratio < bar for ratio in ratios.values()) for bar in (1, LEAST_RATIO))
        by_size = ([r for name, r in ratios.items() if name.endswith(size)] for size in SIZES)
        means = " | ".join(f"{geometric_mean(some):.2f}×" if some else "" for some in by_size)
        print(f"| {peer} | {len(operators)} | {len(ratios)} | {means} | {slower} | {slow} |")
    print("\n| Worst cases | Operands | Roundel, µs | Peer, µs | Ratio |\n|---|---|--:|--:|--:|")
    for name, timing in sorted(timings.items(), key=lambda item: item[1].ratio)[:worst]:
        times = f"{1e6 * timing.ours:,.1f} | {1e6 * timing.theirs:,.1f}"
        print(f"| {name} | {timing.operands} | {times} | {timing.ratio:.2f}× |")


def main() -> None:
    arguments = parse_arguments()
    if arguments.missing:
        print_missing()
        return
    names = [f"{kind}/{size}" for kind in CASES for size in SIZES]
    if patterns := arguments.only:
        patterns += [f"{pattern}/*" for pattern in patterns]
        names = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
    if not names:
        sys.exit("no case matches; the names are like MaxPool/few_channels/odd")
    timings, missed = {}, []
    with TemporaryDirectory() as folder:
        os.environ.setdefault("ROUNDEL_CACHE_DIR", folder)
        for name in tqdm(names, leave=False, disable=None):
            try:
                timings[name] = measure(draw_case(name, arguments.seed), Path(folder))
            except RoundelError as error:
                missed.append(f"a result from {name} ({error})")
    print_summary(timings, arguments.worst)
    missed += [f"the same result from {name}" for name, t in timings.items() if not t.agrees]
    if slow := sum(timing.ratio < LEAST_RATIO for timing in timings.values()):
        missed.append(f"{LEAST_RATIO}× in {slow} cases")
    missed += [
        f"a case of {op}" for op, why in operators_without_cases().items() if why == NO_REASON
    ]
    finish(missed)


if __name__ == "__main__":
    main()
