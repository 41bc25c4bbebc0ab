"""python -m fuzz.differential --minutes 30 --seed 0"""

import argparse
import gc
import os
import sys
import time
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from fuzz.differential.campaign import Campaign
from fuzz.differential.case import Case
from fuzz.differential.engines import available_engines, warm_up
from fuzz.differential.oracle import expectations

_PROGRESS_SECONDS = 60


def main() -> int:
    engines = available_engines()
    parser = argparse.ArgumentParser("python -m fuzz.differential", epilog=f"example: {__doc__}")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0, help="the first model's seed")
    parser.add_argument("--models", type=int, help="stop after this many models")
    parser.add_argument("--replay", type=Path, help="run the saved case in this folder instead")
    parser.add_argument(
        "--engine",
        action="append",
        choices=[*engines, "all"],
        help="run every model in this engine",
    )
    parser.add_argument(
        "--dynamic", type=float, default=0.4, help="the share of models with dynamic inputs"
    )
    parser.add_argument("--shrink", type=float, default=30, help="seconds to shrink a failure")
    parser.add_argument("--output", type=Path, default=Path("fuzz-failures"))
    options = parser.parse_args()
    if options.engine and "all" not in options.engine:
        engines = {name: engines[name] for name in options.engine}
    exhaustive = bool(options.engine or options.replay)
    campaign = Campaign(engines, options.output, exhaustive, options.shrink, options.dynamic)
    with TemporaryDirectory() as cache, suppress(KeyboardInterrupt):
        os.environ["ROUNDEL_CACHE_DIR"] = cache
        warm_up()
        # A child's collector would otherwise touch, and so copy, every page of this process.
        gc.freeze()
        if options.replay:
            case = Case.load(options.replay)
            campaign.try_case(case, expectations(case), options.replay.name)
        else:
            _search(campaign, options.seed, options.models, options.minutes)
    print(campaign.summary())
    return 1 if campaign.faults else 0


def _search(campaign: Campaign, first: int, models: int | None, minutes: float) -> None:
    start = last_report = time.monotonic()
    for seed in islice(count(first), models):
        campaign.try_seed(seed)
        if (now := time.monotonic()) - last_report > _PROGRESS_SECONDS:
            last_report = now
            print(f"at seed {seed}, after {(now - start) / 60:.0f} min", flush=True)
        if now - start > 60 * minutes:
            break


if __name__ == "__main__":
    sys.exit(main())
