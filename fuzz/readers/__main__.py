"""Mutates files at random, and reports whatever ends in neither success nor a RoundelError.

Example: python -m fuzz.readers onnx recipe --minutes 10
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from fuzz.readers.kinds import KINDS, seeds_of
from fuzz.readers.sandbox import results

#: Faults with the same line may still differ, so the files of a few are kept.
_KEPT_OF_EACH = 3


def search(kind: str, minutes: float, first: int, scratch: Path, kept: Path) -> int:
    """Tries at least one case. Returns the number of faults."""
    seeds, outcomes = seeds_of(kind, thorough=True), Counter[str]()
    deadline = time.monotonic() + 60 * minutes
    with closing(results(seeds, first, scratch)) as tried:
        for result in tried:
            outcomes[result.outcome] += 1
            if result.is_fault and outcomes[result.outcome] <= _KEPT_OF_EACH:
                folder = kept / f"{kind}-{result.number}"
                shutil.copytree(scratch, folder, dirs_exist_ok=True)
                print(f"{folder}: {result.outcome}\n{result.details}", flush=True)
            if time.monotonic() > deadline:
                break
    print(f"{kind}: {outcomes.total():,} cases from {first} in {minutes:g} minutes", flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:9,} {outcome}", flush=True)
    return outcomes.total() - outcomes["accepted"] - outcomes["refused"]


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz.readers", description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--minutes", type=float, default=1, help="for each kind; 0 tries one case")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    default = Path(tempfile.gettempdir(), "roundel-faults")
    parser.add_argument("--keep", type=Path, default=default, help="where faults' files go")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROUNDEL_CACHE_DIR"] = f"{folder}/cache"
        faults = sum(
            search(kind, options.minutes, options.first, Path(folder, "case"), options.keep)
            for kind in options.kinds
        )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
