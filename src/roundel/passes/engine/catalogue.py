"""Lists the passes as the manual and `roundel optimize --list` show them."""

from typing import NamedTuple

from roundel.passes.engine.registry import REWRITES, Effect, Use
from roundel.passes.pipeline import choose

_RUNS = {Use.NEVER: "if asked", Use.DEFAULT: "by default", Use.ALWAYS: "always"}
_CHANGES = {
    Effect.SAME: "",
    Effect.ROUNDING: "float rounding",
    Effect.RESULTS: "results",
    Effect.INTERFACE: "the interface",
}


class Entry(NamedTuple):
    name: str
    runs: str
    changes: str
    summaries: list[str]


def catalogue() -> list[Entry]:
    entries = []
    for name in sorted({name for rewrite in REWRITES for name in rewrite.names}):
        rewrites = choose([name])
        use, effect = max(r.use for r in rewrites), max(r.effect for r in rewrites)
        summaries = list(dict.fromkeys(rewrite.summary for rewrite in rewrites))
        entries.append(Entry(name, _RUNS[use], _CHANGES[effect], summaries))
    return entries
