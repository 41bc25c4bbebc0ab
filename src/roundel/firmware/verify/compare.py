"""Runs exported code, measures it, and compares its outputs with the reference's."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from roundel import reference
from roundel.errors import InputError, ModelError
from roundel.firmware.plan import ArenaPort, ExportPlan, Status
from roundel.firmware.verify.boards import Board
from roundel.firmware.verify.cycles import MAX_TRACED_INSTRUCTIONS
from roundel.firmware.verify.protocol import Reply, RunResult, VerificationJob
from roundel.firmware.verify.runner import HarnessProgram, VerificationRig, scratch_folder
from roundel.ir import Array, DType, Graph, Node
from roundel.ir.state import State
from roundel.progress import Progress

#: The allowed error, relative to a float output's largest magnitude.
TOLERANCE = 1e-4
#: In a hybrid model, a float's last bit can round a layer's input to the next quantized value.
HYBRID_TOLERANCE = 1e-2
#: Rounding errors add up over training steps. This is relative to a magnitude of at least 1,
#: since a loss near zero is the difference of much larger numbers.
TRAINING_TOLERANCE = 1e-3


class Verification(NamedTuple):
    """The result of verifying one model. Each count is the maximum over its runs."""

    #: Whether every integer was equal, and every float within the tolerance.
    exact: bool
    #: A description of the first difference found.
    difference: str
    #: The largest error in any float output, relative to that output's largest magnitude.
    float_error: float
    #: The runs that gave outputs to compare, and why the reference refused the first other one.
    compared: int
    refusal: str
    runs: list[RunResult]
    instructions: int | None
    step_instructions: list[int] | None
    #: Estimates for the same run, on a Cortex-M4.
    step_cycles: list[int] | None
    stack_bytes: int
    flash_bytes: int | None

    @property
    def estimated_cycles(self) -> int | None:
        return None if self.step_cycles is None else sum(self.step_cycles)


class _Profile(NamedTuple):
    """The instructions and the estimated cycles of each step of a job's longest run."""

    instructions: list[int] | None = None
    cycles: list[int] | None = None


def verify(
    rig: VerificationRig,
    jobs: Sequence[VerificationJob],
    *,
    steps: bool = False,
    flash: bool = False,
    trains: bool = False,
    progress: Progress = lambda _: None,
) -> list[Verification]:
    """Builds and runs the jobs. `steps` times each step in a second, instrumented build."""
    expectations = list(map(_expected, jobs))
    progress(0.1)
    with scratch_folder() as folder:
        program = HarnessProgram(rig, jobs, folder)
        program.build()
        program.check_reserved_register()
        progress(0.4)
        replies = program.run()
        sizes = [program.flash_bytes(job.code.plan) if flash else None for job in jobs]
        profiled = [_Profile()] * len(jobs)
        if steps and rig.board:
            progress(0.7)
            program.build(marks_steps=True)
            profiled = [
                _profile(program, rig.board, jobs, number, reply)
                for number, reply in enumerate(replies)
            ]
    return list(
        map(partial(_check_runs, trains=trains), jobs, expectations, replies, profiled, sizes)
    )


def _longest(runs: Sequence[RunResult]) -> int:
    return max(range(len(runs)), key=lambda n: (not runs[n].status, runs[n].instructions or 0))


def _profile(
    program: HarnessProgram,
    board: Board,
    jobs: Sequence[VerificationJob],
    number: int,
    reply: Reply,
) -> _Profile:
    """Repeats one job's longest run, after the earlier ones if it has state."""
    job, longest = jobs[number], _longest(reply.runs)
    samples = job.samples[0 if job.code.plan.state else longest : longest + 1]
    program.set_jobs([j._replace(samples=samples if j is job else []) for j in jobs])
    run = program.run()[number].runs[-1]
    is_too_long = (run.instructions or 0) * len(samples) > MAX_TRACED_INSTRUCTIONS
    if not board.has_timings or run.status or is_too_long:
        return _Profile(run.step_instructions)
    cycles = program.step_cycles()
    return _Profile(run.step_instructions, cycles[len(cycles) - len(run.step_instructions) :])


def _expected(job: VerificationJob) -> list[list[Array] | str]:
    """Returns, for each run, the reference's outputs or why it refuses the inputs."""
    state = State()
    results: list[list[Array] | str] = []
    for sample in job.samples:
        try:
            results.append(reference.run(job.code.graph, sample, state))
        except (InputError, ModelError) as error:
            results.append(str(error))
    return results


def _check_runs(
    job: VerificationJob,
    expectations: Sequence[list[Array] | str],
    reply: Reply,
    profile: _Profile,
    flash_bytes: int | None,
    trains: bool,
) -> Verification:
    plan, runs = job.code.plan, reply.runs
    plain = TRAINING_TOLERANCE if trains else TOLERANCE
    checker = _OutputChecker(
        plan, HYBRID_TOLERANCE if _is_hybrid(job.code.graph) else plain, float(trains)
    )
    differences = [f"loading gave the status {reply.load_status}"] if reply.load_status else []
    for number, (run, expected) in enumerate(zip(runs, expectations, strict=True)):
        if difference := checker.difference(run, expected):
            differences.append(f"in run {number}, {difference}")
        # Nothing says how much of the state a run that fails has changed.
        if run.status and plan.state:
            break
    longest = _longest(runs)
    return Verification(
        exact=not differences,
        difference=next(iter(differences), ""),
        float_error=checker.float_error,
        compared=checker.compared,
        refusal=next((expected for expected in expectations if isinstance(expected, str)), ""),
        runs=runs,
        instructions=runs[longest].instructions,
        step_instructions=profile.instructions,
        step_cycles=profile.cycles,
        stack_bytes=max(run.stack_bytes for run in runs),
        flash_bytes=None if flash_bytes is None else flash_bytes + len(job.code.blob or b""),
    )


def _is_hybrid(graph: Graph) -> bool:
    """Whether some layer quantizes its float inputs, for weights that are integers."""

    def quantizes(node: Node) -> bool:
        integers = (t for t in node.operands if t.is_quantized and t.dtype.numpy.kind in "iu")
        has_floats = any(t.dtype is DType.FLOAT32 and t.data is None for t in node.operands)
        has_blocks = any(
            t.block_type or (t.blocks and not t.blocks.is_dequantized) for t in node.operands[1:]
        )
        return has_floats and (has_blocks or any(tensor.rank > 1 for tensor in integers))

    return any(quantizes(node) or any(map(_is_hybrid, node.subgraphs)) for node in graph.nodes)


class _OutputChecker:
    def __init__(self, plan: ExportPlan, tolerance: float, least_magnitude: float) -> None:
        self._plan, self._tolerance, self._least = plan, tolerance, least_magnitude
        self.float_error = 0.0
        self.compared = 0

    def difference(self, run: RunResult, expected: list[Array] | str) -> str:
        if not run.stayed_inside:
            return "the code wrote outside its arena"
        is_refused, slots = run.status >= Status.FAULT, self._plan.outputs
        if isinstance(expected, str):
            return "" if is_refused else f"the code took what the reference refuses ({expected})"
        if [array.shape for array in run.outputs] != [array.shape for array in expected]:
            return "" if is_refused else "the reference gives outputs of other shapes"
        if is_refused:
            fault = run.status - Status.FAULT
            # The reference does not mind an operand that sets other shapes than the file's.
            is_guard = fault >= len(self._plan.faults) - len(self._plan.guards)
            return "" if is_guard else f"the code failed at {self._plan.faults[fault]}"
        if run.status:
            return f"the code gave the status {run.status}"
        self.compared += 1
        found = list(map(self._in_output, slots, run.outputs, expected))
        return next(filter(None, found), "")

    def _in_output(self, slot: ArenaPort, got: Array, expected: Array) -> str:
        if expected.dtype.name == "bfloat16":
            got, expected = got.astype(np.float32), expected.astype(np.float32)
        if expected.dtype.kind in "fc":
            finite = np.isfinite(expected)
            largest = float(np.abs(expected[finite]).max(initial=self._least))
            actual, wanted = (a.astype(np.result_type(a, np.float64)) for a in (got, expected))
            wrong = ~np.isclose(
                actual, wanted, rtol=0, atol=self._tolerance * largest, equal_nan=True
            )
            both = finite & np.isfinite(got)
            gaps = np.abs(actual[both] - wanted[both])
            self.float_error = max(self.float_error, float(gaps.max(initial=0)) / (largest or 1))
        else:
            wrong = np.asarray(got != expected)
        if not wrong.any():
            return ""
        return (
            f"output {slot.port.name!r} differs in {wrong.sum():,} of {wrong.size:,} elements, "
            f"the first being {got[wrong][0]!s} for the reference's {expected[wrong][0]!s}"
        )
