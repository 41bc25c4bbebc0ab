"""Defines the session for a model that is made only to be measured, and then thrown away."""

from roundel.runtime.host import LazyTarget
from roundel.runtime.session import Session


class ProbeSession(Session):
    """Leaves large weights out of the code cache, where they would push out useful programs."""

    def _new_target(self, name: str | None, threads: int, **precision: bool) -> LazyTarget:
        return LazyTarget(name, threads, **precision, caches_weights=False)


class BriefSession(Session):
    """Skips LLVM's optimizations too. It compiles in half the time, and runs far slower."""

    def _new_target(self, name: str | None, threads: int, **precision: bool) -> LazyTarget:
        return LazyTarget(name, threads, **precision, caches_weights=False, optimizes=False)
