"""Runs cases through the engines, keeps statistics, and saves the cases that fail."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fuzz.differential.case import Case
from fuzz.differential.engines import Engine
from fuzz.differential.isolation import ChildError, isolated
from fuzz.differential.models import random_case
from fuzz.differential.oracle import Expectations
from fuzz.differential.shrinking import shrink
from fuzz.differential.verdict import Verdict, judge


def _seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


@dataclass
class Campaign:
    engines: Mapping[str, Engine]
    folder: Path
    #: Whether each engine takes every model, or only its share.
    exhaustive: bool = False
    shrinking_seconds: float = 0
    #: The share of the models whose inputs have dynamic axes.
    dynamic_share: float = 0.4
    models: int = 0
    refusals: int = 0
    #: The names of the dynamic models, by how a session served their shapes.
    servings: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    operators: Counter[str] = field(default_factory=Counter)
    comparisons: Counter[str] = field(default_factory=Counter)
    declined: Counter[str] = field(default_factory=Counter)
    elements: Counter[str] = field(default_factory=Counter)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    faults: list[str] = field(default_factory=list)

    def try_seed(self, seed: int) -> None:
        try:
            # Hypothesis's draws depend on the imported modules, so a child keeps them unchanged.
            case, expected = isolated(partial(random_case, seed, self.dynamic_share))
        except ChildError as error:
            self._report(f"{seed}-reference", str(error))
            return
        self.try_case(case, expected, str(seed))

    def try_case(self, case: Case, expected: Expectations, name: str) -> None:
        if not case.samples:
            return
        self.models += 1
        self.operators.update(node.kind for graph in case.model.graphs for node in graph.nodes)
        for label, engine in self.engines.items():
            draw = np.random.default_rng(list(f"{name} {label}".encode())).random()
            if not self.exhaustive and draw >= engine.share:
                continue
            self.seconds[label] -= _seconds_of_children()
            verdict = judge(engine, case, expected)
            self.seconds[label] += _seconds_of_children()
            (self.comparisons if any(verdict) else self.declined)[label] += 1
            self.elements.update(compared=verdict.compared, undetermined=verdict.undetermined)
            self.refusals += verdict.refusals
            if verdict.serving:
                self.servings[verdict.serving].append(name)
            if verdict.fault:
                self._shrink_and_save(f"{name}-{label}", engine, case, verdict)
                return

    def _shrink_and_save(self, name: str, engine: Engine, case: Case, verdict: Verdict) -> None:
        verdicts = [verdict]

        def fails(smaller: Case) -> bool:
            found = judge(engine, smaller)
            is_alike = bool(found.fault) and found.is_difference == verdict.is_difference
            if is_alike:
                verdicts.append(found)
            return is_alike

        case = shrink(case, fails, self.shrinking_seconds)
        case.save(self.folder / name)
        self._report(name, verdicts[-1].fault, str(case))

    def _report(self, name: str, fault: str, listing: str = "") -> None:
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / name / "fault.txt").write_text(f"{fault}\n\n{listing}\n", encoding="utf-8")
        self.faults.append(name)
        print(f"{self.folder / name}: {fault.strip().splitlines()[-1]:.200}", flush=True)

    def _serving_summary(self) -> list[str]:
        if not (total := sum(map(len, self.servings.values()))):
            return []
        ranked = sorted(self.servings.items(), key=lambda item: -len(item[1]))
        return [
            f"{total:,} dynamic models refused {self.refusals:,} runs, as they should, and took:",
            *(
                f"{len(names):7,}{len(names) / total:7.1%}  {serving} (as {names[0]} did)"
                for serving, names in ranked
            ),
        ]

    def summary(self) -> str:
        rows = (
            f"{name:24}{self.comparisons[name]:9,}{self.declined[name]:9,}{self.seconds[name]:9.0f}"
            for name in self.engines
        )
        return "\n".join(
            [
                f"{'engine':24}{'compared':>9}{'declined':>9}{'CPU s':>9}",
                *rows,
                *self._serving_summary(),
                f"{self.models:,} models of {self.operators.total():,} nodes in "
                f"{len(self.operators)} kinds; {self.elements['compared']:,} elements compared, "
                f"{self.elements['undetermined']:,} undetermined; {len(self.faults)} failed",
            ]
        )
