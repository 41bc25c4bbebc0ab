"""Runs exported code, measures it, and compares what it gives with the reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from roundel import reference
from roundel.errors import InputError, ModelError
from roundel.firmware.plan import Plan, Slot, Status
from roundel.firmware.protocol import Job, Reply, Run
from roundel.firmware.running import Program, Rig, scratch_folder
from roundel.ir import Array
from roundel.ir.state import State

#: Of a float output's largest magnitude.
TOLERANCE = 1e-4


class Verification(NamedTuple):
    """The counts are the most that any run took."""

    #: Whether every integer was equal, and every float within the tolerance.
    exact: bool
    #: The first that was found, in words.
    difference: str
    #: The largest in any float output, as a share of that output's largest magnitude.
    float_error: float
    runs: list[Run]
    instructions: int | None
    step_instructions: list[int] | None
    stack_bytes: int
    flash_bytes: int | None


def verify(
    rig: Rig,
    jobs: Sequence[Job],
    *,
    steps: bool = False,
    flash: bool = False,
    progress: Callable[[float], None] = lambda _: None,
) -> list[Verification]:
    """`steps` costs a second build, so that marking them changes no other figure."""
    expectations = list(map(_expected, jobs))
    progress(0.1)
    with scratch_folder() as folder:
        program = Program(rig, jobs, folder)
        program.build()
        progress(0.4)
        replies = program.run()
        sizes = [program.flash_bytes(job.code.plan) if flash else None for job in jobs]
        marked: Sequence[Reply | None] = [None] * len(jobs)
        if steps and rig.board:
            progress(0.7)
            program.build(marks_steps=True)
            marked = program.run()
    return list(map(_judged, jobs, expectations, replies, marked, sizes))


def _expected(job: Job) -> list[list[Array] | str]:
    """For each run, the outputs or why the reference refuses its inputs."""
    state = State()
    results: list[list[Array] | str] = []
    for sample in job.samples:
        try:
            results.append(reference.run(job.code.graph, sample, state))
        except (InputError, ModelError) as error:
            results.append(str(error))
    return results


def _judged(
    job: Job,
    expectations: Sequence[list[Array] | str],
    reply: Reply,
    marked: Reply | None,
    flash_bytes: int | None,
) -> Verification:
    plan, runs = job.code.plan, reply.runs
    differences = [f"loading gave the status {reply.load_status}"] * bool(reply.load_status)
    errors = [0.0]
    for number, (run, expected) in enumerate(zip(runs, expectations, strict=True)):
        if difference := _difference(plan, run, expected, errors):
            differences.append(f"in run {number}, {difference}")
    longest = max(range(len(runs)), key=lambda number: runs[number].instructions or 0)
    return Verification(
        not differences,
        next(iter(differences), ""),
        max(errors),
        runs,
        runs[longest].instructions,
        marked.runs[longest].step_instructions if marked else None,
        max(run.stack_bytes for run in runs),
        None if flash_bytes is None else flash_bytes + len(job.code.blob or b""),
    )


def _difference(plan: Plan, run: Run, expected: list[Array] | str, errors: list[float]) -> str:
    if not run.stayed_inside:
        return "the code wrote outside its arena"
    is_refused = run.status >= Status.FAULT
    if isinstance(expected, str):
        return "" if is_refused else f"the code took inputs that the reference refuses ({expected})"
    if any(slot.shape != array.shape for slot, array in zip(plan.outputs, expected, strict=True)):
        return "" if is_refused else "the reference gives outputs of other shapes"
    if run.status:
        return f"the code gave the status {run.status}"
    found = [
        _output_difference(*o, errors)
        for o in zip(plan.outputs, run.outputs, expected, strict=True)
    ]
    return next(filter(None, found), "")


def _output_difference(slot: Slot, got: Array, expected: Array, errors: list[float]) -> str:
    if expected.dtype.kind in "fc":
        finite = np.isfinite(expected)
        largest = float(np.abs(expected[finite]).max(initial=0))
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
            gaps = np.abs(got - expected)[finite & np.isfinite(got)]
        errors.append(min(float(gaps.max(initial=0)) / largest, 1e30) if largest else 0.0)
    else:
        wrong = np.asarray(got != expected)
    if not wrong.any():
        return ""
    return (
        f"output {slot.port.name!r} differs in {wrong.sum():,} of {wrong.size:,} elements, the "
        f"first being {got[wrong][0]!s} for the reference's {expected[wrong][0]!s}"
    )
