"""Runs a case in one engine, apart from this process, and says what came of it."""

from functools import partial
from typing import NamedTuple

from fuzz.differential.case import Case, DeclinedError
from fuzz.differential.engines import Engine
from fuzz.differential.isolation import ChildError, isolated
from fuzz.differential.oracle import Expectations, OpenCourseError, expectations


class Verdict(NamedTuple):
    #: Empty if all is well.
    fault: str = ""
    #: The elements that were compared, and those that were left open.
    compared: int = 0
    left_open: int = 0

    @property
    def is_difference(self) -> bool:
        return self.fault.startswith("in run")


def judge(engine: Engine, case: Case, expected: Expectations | None = None) -> Verdict:
    try:
        return isolated(partial(_verdict, engine, case, expected))
    except ChildError as error:
        return Verdict(str(error))


def _verdict(engine: Engine, case: Case, expected: Expectations | None) -> Verdict:
    try:
        trial = engine.run(case)
        if expected is None or trial.case is not case:
            expected = expectations(trial.case)
    except (DeclinedError, OpenCourseError):
        return Verdict()
    makers = {t: node.kind for node in trial.case.model.main.nodes for t in node.outputs}
    for number, run in enumerate(zip(expected, trial.outputs, strict=True)):
        for tensor, estimate, got in zip(trial.case.model.main.outputs, *run, strict=True):
            if difference := estimate.difference(got):
                maker = makers.get(tensor, "the inputs")
                return Verdict(f"in run {number}, {tensor.name} of {maker} {difference}")
    masks = [estimate.is_open for run in expected for estimate in run]
    left_open = sum(int(mask.sum()) for mask in masks)
    return Verdict("", sum(mask.size for mask in masks) - left_open, left_open)
