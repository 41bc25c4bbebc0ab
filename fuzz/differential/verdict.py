"""Runs a case in one engine, in a child process, and compares the outputs with the oracle's."""

from functools import partial
from typing import NamedTuple

from fuzz.differential.case import Case, DeclinedError
from fuzz.differential.engines import Engine
from fuzz.differential.isolation import ChildError, isolated
from fuzz.differential.oracle import Expectations, UndeterminedFlowError, expectations


class Verdict(NamedTuple):
    #: Empty if all is well.
    fault: str = ""
    #: The elements that were compared, and those that were undetermined.
    compared: int = 0
    undetermined: int = 0
    #: As in `Trial`.
    serving: str = ""
    refusals: int = 0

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
    except (DeclinedError, UndeterminedFlowError):
        return Verdict()
    producers = {t: node.kind for node in trial.case.model.main.nodes for t in node.outputs}
    for number, run in enumerate(zip(expected, trial.outputs, strict=True)):
        for tensor, estimate, got in zip(trial.case.model.main.outputs, *run, strict=True):
            if difference := estimate.difference(got):
                producer = producers.get(tensor, "the inputs")
                return Verdict(f"in run {number}, {tensor.name} of {producer} {difference}")
    masks = [estimate.is_undetermined for run in expected for estimate in run]
    undetermined = sum(int(mask.sum()) for mask in masks)
    compared = sum(mask.size for mask in masks) - undetermined
    return Verdict("", compared, undetermined, trial.serving, trial.refusals)
