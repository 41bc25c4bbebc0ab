"""Prints the C library's speed beside Session's, its time and memory to a first result, and sizes.

Usage: python benchmarks/c_api.py CORPUS [--folder FOLDER] [--threads N ...] [--seconds S]
FOLDER keeps what is compiled. Exits with status 1 if a figure misses its goal.
"""

import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from common.command import corpus_parser, finish, models_in, unmet
from common.random_mobilenet import write_mobilenet

import roundel
from roundel.api.model import compiled_package, source_of
from roundel.compiler.memory.greedy import plan_arena
from roundel.compiler.pipeline import compile_declared
from roundel.deploy.platforms import platform_named
from roundel.deploy.sdk import SHARED, STATIC, write_sdk
from roundel.deploy.summary import describe
from roundel.runtime.host import choose_target
from roundel.runtime.lazy_graph import LazyGraph

MODELS = "kws_int8", "vww_int8", "mobilenet_v2_int8"
MAX_SLOWDOWN = 1.03
MAX_FIRST_MILLISECONDS = 10
MEGABYTE = 10**6
MAX_LIBRARY_BYTES = 200_000
SLICE_SECONDS = 0.03
#: Longer than a pool's workers spin, so that one engine's do not take a core from the other's.
PAUSE_SECONDS = 0.006


def build_timer(folder: Path) -> Path:
    timer, sdk = folder / "c_api", folder / "sdk"
    if not timer.exists():
        write_sdk(sdk, platform_named(None))
        source = Path(__file__).parent / "common" / "time_c_api.c"
        linking = [f"-L{sdk}/lib", "-lnnfw-dev", f"-Wl,-rpath,{sdk}/lib", "-o", str(timer)]
        subprocess.run(["cc", "-O2", f"-I{sdk}/include/nnfw", str(source), *linking], check=True)
    return timer


def compare(timer: Path, model: Path, package: Path, threads: int, seconds: float) -> list[float]:
    """Returns the microseconds of a run from C, and the median ratio of that to Session's."""
    session = roundel.Session(model, threads)
    (port,) = session.inputs
    x = np.empty([size if isinstance(size, int) else 1 for size in port.shape], port.dtype.numpy)
    x.view(np.uint8).fill(0x3E)

    def in_python(count: int) -> float:
        times, run = [], session.run
        for _ in range(count):
            start = time.perf_counter()
            run(x)
            times.append(time.perf_counter() - start)
        return 1e6 * median(times)

    count, pairs = int(1e6 * SLICE_SECONDS / in_python(5)) + 3, []
    command = [str(timer), str(package), str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as c:
        assert c.stdout
        c.stdout.readline()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(PAUSE_SECONDS)
            print(count, file=c.stdin, flush=True)
            from_c = float(c.stdout.readline())
            time.sleep(PAUSE_SECONDS)
            pairs.append((from_c, from_c / in_python(count)))
    return [median(column) for column in zip(*pairs, strict=True)]


def first_result(timer: Path, package: Path) -> tuple[float, float]:
    """Returns the milliseconds and the bytes that a new process takes, with the file cached."""
    runs = [subprocess.check_output([timer, package, "1"], input=b"").split() for _ in range(15)]
    microseconds, kilobytes = (median(map(float, column)) for column in zip(*runs, strict=True))
    return microseconds / 1000, kilobytes * 1024


def weights_and_arena(model: Path) -> int:
    graph = LazyGraph(source_of(model), float_io=False).graph
    program = compile_declared(graph, choose_target(None))
    assert program
    manifest = program.manifest
    arena = plan_arena(
        manifest.temporaries, dict.fromkeys(manifest.input_symbols, 1), parallel=False
    )
    return sum(size for _, size in manifest.constants) + arena[1]


def row(timer: Path, model: Path, threads: list[int], seconds: float) -> list[str]:
    """Prints a model's row, and returns the missed goals."""
    package = timer.with_name(f"{model.stem}.nnpkg")
    if not package.exists():
        roundel.compile(model, package, target="host")
    file = compiled_package(package)
    assert file
    size, model_size = describe(file)["file_bytes"], model.stat().st_size
    speeds = [compare(timer, model, package, count, seconds) for count in threads]
    (first, memory), needed = first_result(timer, package), weights_and_arena(model)
    cells = [f"{micros:,.1f} | {ratio:.3f}" for micros, ratio in speeds]
    cells += [f"{first:.1f}", *(f"{n / MEGABYTE:.2f}" for n in (memory, needed, size, model_size))]
    print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
    goals = {
        "speed": max(ratio for _, ratio in speeds) <= MAX_SLOWDOWN,
        "first result": first < MAX_FIRST_MILLISECONDS,
        "memory": memory <= needed + 5 * MEGABYTE,
        "size": "int8" not in model.stem or size <= 1.3 * model_size + MEGABYTE,
    }
    return [f"{model.stem} {goal}" for goal in unmet(goals)]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).absolute()
        timer, floats = build_timer(folder), folder / "mobilenet_v2_float.onnx"
        if not floats.exists():
            write_mobilenet(floats)
        shared, static = ((folder / "sdk/lib" / name).stat().st_size for name in (SHARED, STATIC))
        print(f"The library has {shared:,} bytes, or {static:,} as an archive.", end=" ")
        print(f"The packages are for `{choose_target(None).isa.name}`.\n")
        columns = [f"Threads {count}, µs | Over Session" for count in arguments.threads]
        columns += [
            "First result, ms | Memory, MB | Weights and arena, MB | Package, MB | Model, MB"
        ]
        header = f"| Model | {' | '.join(columns)} |"
        print(header, "|---|" + "--:|" * (header.count("|") - 2), sep="\n")
        missed = ["library size"] if max(shared, static) >= MAX_LIBRARY_BYTES else []
        for model in (*(models_in(arguments.corpus) / f"{name}.tflite" for name in MODELS), floats):
            missed += row(timer, model, arguments.threads, arguments.seconds)
    finish(missed)


if __name__ == "__main__":
    main()
