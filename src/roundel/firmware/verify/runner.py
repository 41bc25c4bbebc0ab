"""Links exported models with the test driver, and runs the program in QEMU or on the host."""

import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer
from typing import NamedTuple

from roundel.errors import FileError, OptionError, UnsupportedError, VerificationError
from roundel.firmware.header import prototypes
from roundel.firmware.plan import ExportPlan
from roundel.firmware.verify.boards import BOARDS, CLOCK_SHIFT, STACK_BYTES, Board
from roundel.firmware.verify.cycles import CycleEstimator
from roundel.firmware.verify.elf import flash_bytes
from roundel.firmware.verify.faults import describe_fault
from roundel.firmware.verify.flags import for_harness, reserves_r9
from roundel.firmware.verify.platform_register import first_write_to_r9
from roundel.firmware.verify.protocol import (
    Reply,
    ReplyReader,
    VerificationJob,
    print_table,
    request,
)
from roundel.firmware.verify.toolchains import (
    Toolchain,
    cross_toolchain,
    linux_toolchain,
    native_toolchain,
)
from roundel.ir.dims import size_hint
from roundel.lang.targets import Target
from roundel.runtime.host import architecture, runs_here

#: QEMU does some ten times as much on a busy machine, even with floats in software.
_WORK_PER_SECOND = 100_000
_LEAST_SECONDS = 60
#: The memory that is set aside for the harness and the kernels.
_SPARE_BYTES = 512 << 10
_NOT_EMULATED = "avx512f", "avxvnni"
#: Windows needs the suffix, and no other system minds it.
_PROGRAM = "harness-program.exe"


class VerificationRig(NamedTuple):
    """The toolchain and the board for one target. Without a board, code runs on this machine."""

    toolchain: Toolchain
    board: Board | None
    #: For the models' own files.
    flags: tuple[str, ...]
    #: The command that emulates a Linux program whose instructions this CPU lacks.
    emulator: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, target: Target, compiler: str | None = None, cflags: Sequence[str] = ()
    ) -> "VerificationRig":
        """Finds the tools, or raises. With `cflags`, no C standard is imposed."""
        flags = ("-O2", *cflags) if cflags else ("-O2", "-std=c99")
        board = BOARDS.get(target.isa.name)
        if board is None:
            is_foreign = target.isa.architecture not in ("", architecture())
            emulator = () if runs_here(target) else _user_emulator(target)
            toolchain = (linux_toolchain if is_foreign else native_toolchain)(target, compiler)
            return cls(toolchain, None, flags, emulator)
        if not shutil.which(board.emulator):
            raise UnsupportedError(
                f"verifying for {target.isa.name} needs {board.emulator}, which is not on the PATH",
                remedy=f"install QEMU, as with: apt install {board.package}",
            )
        return cls(cross_toolchain(board, compiler, flags), board, flags)

    @property
    def harness_flags(self) -> tuple[str, ...]:
        is_sanitized = not self.board and any(f.startswith("-fsanitize=") for f in self.flags)
        defines = ["-DHARNESS_SANITIZED"] if is_sanitized else []
        return "-O2", *for_harness(self.flags), *defines


def _user_emulator(target: Target) -> tuple[str, ...]:
    name = f"qemu-{target.isa.architecture}"
    if lacking := [feature for feature in target.isa.features if feature in _NOT_EMULATED]:
        raise OptionError(
            f"neither this CPU nor QEMU can run {target.isa.name}, which needs {lacking[0]}",
            remedy="verify on a CPU that has it, or for the target avx2",
        )
    if not shutil.which(name):
        raise UnsupportedError(
            f"verifying for {target.isa.name} on this CPU needs {name}, which is not on the PATH",
            remedy="install QEMU on Linux, as with: apt install qemu-user",
        )
    return name, "-cpu", "max"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with TemporaryDirectory(prefix="roundel-") as folder:
            yield Path(folder)
    except OSError as error:
        raise FileError(
            f"cannot build in a temporary folder: {error.strerror}",
            remedy="set TMPDIR to a folder with more room",
        ) from error


class HarnessProgram:
    """The models of some jobs, linked with the driver in `folder`. Their names must differ."""

    def __init__(self, rig: VerificationRig, jobs: Sequence[VerificationJob], folder: Path) -> None:
        self._rig, self._jobs, self._folder = rig, jobs, folder
        if rig.board:
            _check_room(rig.board, jobs)
        plans = [job.code.plan for job in jobs]
        for code, _ in jobs:
            for name in (f"{code.plan.name}.c", f"{code.plan.name}.h"):
                (folder / name).write_bytes(code.files[name])
        # No model's name has a hyphen.
        harness = _harness(rig.toolchain, rig.board, rig.harness_flags)
        for name, content in harness.items():
            (folder / f"harness-{name}").write_bytes(content)
        table = f'#include "harness-harness.h"\n{print_table(plans)}'
        (folder / "harness-table.c").write_text(table)
        rig.toolchain.compile(folder, ["harness-table.c"], rig.harness_flags)
        self._objects = [f"harness-{name}" for name in (*harness, "table.o") if name[-2:] == ".o"]
        self._objects += [f"{plan.name}.o" for plan in plans]
        self.set_jobs(jobs)

    def set_jobs(self, jobs: Sequence[VerificationJob]) -> None:
        """Sets the samples of the next run. The jobs' models must be those that were linked."""
        self._jobs = jobs
        with (self._folder / "request").open("wb") as file:
            file.writelines(request(jobs))

    def build(self, *, marks_steps: bool = False) -> None:
        rig = self._rig
        sources = [f"{job.code.plan.name}.c" for job in self._jobs]
        flags = [*rig.flags, "-DROUNDEL_PROFILE"] if marks_steps else rig.flags
        rig.toolchain.compile(self._folder, sources, flags)
        options = self._board_options("board_reset") if rig.board else []
        rig.toolchain.link(self._folder, _PROGRAM, [*options, *self._objects], rig.flags)

    def check_reserved_register(self) -> None:
        """Raises if the flags reserve r9, and an instruction of a model writes it."""
        rig = self._rig
        for plan in (job.code.plan for job in self._jobs):
            if plan.target.isa.architecture != "thumb" or not reserves_r9(rig.flags):
                continue
            listing = rig.toolchain.listing(self._folder / f"{plan.name}.c", rig.flags)
            if found := first_write_to_r9(listing):
                function, instruction = found
                raise VerificationError(
                    f"the flags reserve r9, but {function} in {plan.name}.c writes it: "
                    f"{instruction}"
                )

    def _board_options(self, *roots: str) -> list[str]:
        kept = [f"-Wl,-u,{root}" for root in roots[1:]]
        return ["-T", "harness-layout.ld", "-Wl,--gc-sections", f"-Wl,--entry={roots[0]}", *kept]

    def flash_bytes(self, plan: ExportPlan) -> int | None:
        """Returns the size of a model's code and constants, on a board with its library code."""
        if not self._rig.board:
            return flash_bytes(self._folder / f"{plan.name}.o")
        roots = [f"{plan.name}_{function}" for function in prototypes(plan)]
        objects = f"{plan.name}.o", "harness-library.o", "harness-hooks.o"
        arguments = [*self._board_options(*roots), *objects]
        alone = self._rig.toolchain.link(self._folder, "harness-alone", arguments, self._rig.flags)
        return flash_bytes(alone)

    @property
    def _time_limit(self) -> float:
        return _LEAST_SECONDS + sum(map(_work, self._jobs)) / _WORK_PER_SECOND

    def step_cycles(self) -> list[int]:
        """Traces a build that marks its steps, and estimates the cycles between the marks."""
        board, program = self._rig.board, self._folder / _PROGRAM
        assert board is not None
        estimator = CycleEstimator(program)
        # Counting instructions would make QEMU cut blocks short and run some twice.
        command = [*board.command, *estimator.qemu_options, "-kernel", str(program)]
        nowhere = subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=self._folder, stdin=nowhere, stdout=nowhere, stderr=subprocess.PIPE
        ) as qemu:
            assert qemu.stderr is not None
            watchdog = Timer(self._time_limit, qemu.kill)
            watchdog.start()
            try:
                cycles = estimator.step_cycles(qemu.stderr)
                status = qemu.wait()
            finally:
                watchdog.cancel()
                qemu.kill()
        if status:
            raise VerificationError(f"tracing on QEMU's {board.name} ended with status {status}")
        return cycles

    def run(self, seconds: float | None = None) -> list[Reply]:
        board, program = self._rig.board, str(self._folder / _PROGRAM)
        emulator = self._rig.emulator
        if board:
            emulator = *board.command, "-icount", f"shift={CLOCK_SHIFT}", "-kernel"
        command = [*emulator, program]
        seconds = seconds or self._time_limit
        reply = self._folder / "reply"
        reply.write_bytes(b"")
        failure, stderr = _run_program(command, self._folder, seconds)
        replies: list[Reply] = []
        culprit = "the test program"
        with suppress(EOFError):
            reader = ReplyReader(reply.read_bytes(), board)
            for job in self._jobs:
                culprit = job.code.plan.name
                replies.append(reader.reply(job))
            if not failure:
                return replies
        place = f"QEMU's {board.name}" if board else emulator[0] if emulator else "this machine"
        error = VerificationError(f"{culprit} failed on {place}: {failure or 'it stopped early'}")
        error.add_note(stderr[:8000])
        raise error


def _run_program(command: Sequence[str], folder: Path, seconds: float) -> tuple[str, str]:
    """Runs the command. Returns what went wrong, if anything, and its standard error."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return f"it had not finished after {seconds:.0f} s", ""
    except OSError as error:
        raise UnsupportedError(f"cannot start {command[0]}: {error.strerror}") from error
    if not done.returncode:
        return "", done.stderr
    if fault := describe_fault(done.returncode, done.stderr, folder / _PROGRAM):
        return fault, done.stderr
    lines = [line for line in done.stderr.splitlines() if any(map(str.isalpha, line))]
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else None
    return (lines[0][:300] if lines else ending or f"status {done.returncode}"), done.stderr


def _work(job: VerificationJob) -> int:
    return len(job.samples) * sum(size_hint(step.work) for step in job.code.plan.manifest.steps)


def _check_room(board: Board, jobs: Sequence[VerificationJob]) -> None:
    plans = [job.code.plan for job in jobs]
    constants = sum(plan.constant_bytes for plan in plans)
    ram = max(plan.ram_bytes for plan in plans)
    room = board.size - STACK_BYTES - _SPARE_BYTES
    if constants + ram > room:
        raise UnsupportedError(
            f"the model needs {constants:,} bytes for constants and {ram:,} of RAM, but QEMU's "
            f"{board.name} has room for {room:,} in all",
            remedy="quantize it, lower its RAM with --ram, or verify it for the target portable",
        )


@cache
def _harness(
    toolchain: Toolchain, board: Board | None, shared_flags: tuple[str, ...]
) -> dict[str, bytes]:
    """Builds the harness files that are the same for every model."""
    stems = ["driver", "hooks", *(["board", "library"] if board else ["desktop"])]
    # Without -fno-builtin, a compiler may turn the loop in memcpy into a call of memcpy.
    flags = [*shared_flags, *board.defines, "-fno-builtin"] if board else shared_flags
    with scratch_folder() as folder:
        for name in ("harness.h", *(f"{stem}.c" for stem in stems)):
            (folder / name).write_bytes((files("roundel.firmware") / "harness" / name).read_bytes())
        toolchain.compile(folder, [f"{stem}.c" for stem in stems], flags)
        names = ["harness.h", *(f"{stem}.o" for stem in stems)]
        layout = {"layout.ld": board.linker_script.encode()} if board else {}
        return {name: (folder / name).read_bytes() for name in names} | layout
