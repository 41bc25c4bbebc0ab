"""Lists the engines that can run a case, and the share of the models that each gets."""

import pkgutil
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import roundel
from fuzz.differential.case import Case, DeclinedError, Trial
from fuzz.differential.litert import litert
from fuzz.differential.shapes import at_every_shape
from roundel.compiler.pipeline import compile_graph
from roundel.errors import OptionError, UnsupportedError
from roundel.firmware.code import ExportedCode, generate, target_named
from roundel.firmware.verify.boards import BOARDS
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.runner import HarnessProgram, scratch_folder
from roundel.lang.targets import TARGETS, CompileOptions, Target
from roundel.ops.core.linking import link
from roundel.passes.engine.registry import FOR_LITERT, REWRITES, Effect
from roundel.passes.pipeline import DEFAULT
from tests.support.engines import HOST_TARGETS
from tests.support.firmware import rig_for
from tests.support.sketch import Sketch
from tests.support.standalone import ARM_CPUS, ARMV7, run_on_emulated_arm

#: With so little cache, small layers are fused by rows and copied in bands, as large ones are.
_CRAMPED_CACHE_BYTES = 1024


class Engine(NamedTuple):
    run: Callable[[Case], Trial]
    #: The fraction of the models that it runs. Slow engines get few.
    share: float


def _in_session(case: Case, model: roundel.Model | None = None, **options: Any) -> Trial:
    session = roundel.Session(model or roundel.Model(case.model), **options)
    return Trial(case, [session.run(*sample) for sample in case.samples])


def _cramped(case: Case, target: str) -> Trial:
    name = f"{target}-cramped"
    TARGETS[name] = Target(
        replace(TARGETS[target].isa, name=name), CompileOptions(cache_bytes=_CRAMPED_CACHE_BYTES)
    )
    return _in_session(case, target=name)


def _saved(case: Case, suffix: str, passes: Sequence[str] = (), engine: str = "reference") -> Trial:
    model = roundel.Model(case.model)
    model = roundel.optimize(model, passes) if passes else model
    with TemporaryDirectory() as folder:
        path = Path(folder, f"model{suffix}")
        model.save(path, weights=suffix == ".recipe")
        return _in_session(case, roundel.load(path), engine=engine)


def _after_some_passes(case: Case) -> Trial:
    """Applies a random set of result-preserving passes, which stays the same under shrinking."""
    names = {name for rewrite in REWRITES for name in rewrite.names}
    names -= {name for r in REWRITES if r.effect > Effect.ROUNDING for name in r.names}
    # These decompose quantized operators through floats, or reset a layer's state on each run.
    names -= {FOR_LITERT, "unroll_unidirseqlstm"}
    rng = np.random.default_rng(list(case.model.main.name.encode()))
    share = rng.choice([0.2, 0.6, 0.95])
    chosen = {name for name in sorted(names) if rng.random() < share}
    chosen -= {name for r in REWRITES if chosen.intersection(r.names) for name in r.undoes.split()}
    return _saved(case, ".circle", sorted(chosen))


def _on_arm(case: Case, target: str) -> Trial:
    """Runs the last sample as AArch64 code under QEMU."""
    case = replace(case, samples=case.samples[-1:])
    (sample,) = case.samples
    if not compile_graph(link(case.model), TARGETS[target], [x.shape for x in sample]):
        raise DeclinedError
    return Trial(case, [run_on_emulated_arm(case.model, sample, target, "llvm")])


def _in_least_ram(build: Callable[..., ExportedCode]) -> ExportedCode:
    try:
        return build(ram=0)
    except OptionError as error:
        least = re.search(r"the least is ([\d,]+\d|\d)", str(error))
        assert least, error
        ram = int(least[1].replace(",", ""))
    code = build(ram=ram)
    assert code.plan.ram_bytes <= ram, f"asked for {ram} bytes, it takes {code.plan.ram_bytes}"
    return code


def _exported(case: Case, target: str, *, least: bool = False, blob: bool = False) -> Trial:
    """Runs exported C on a board or under the sanitizers, in exactly the stated arena."""
    case = case.at_declared_shapes()
    build = partial(generate, case.model, target_named(target), blob=blob)
    try:
        code = _in_least_ram(build) if least else build()
    except UnsupportedError as refusal:
        if "cannot export" in str(refusal):
            raise DeclinedError from refusal
        raise
    if not case.samples or code.plan.guards:
        raise DeclinedError
    with scratch_folder() as folder:
        rig = rig_for(target, level="-O2" if target in BOARDS else "-O1")
        program = HarnessProgram(rig, [VerificationJob(code, case.samples)], folder)
        program.build()
        (reply,) = program.run()
    for run in reply.runs:
        assert run.stayed_inside, "the code wrote outside its arena"
        assert not run.status, f"the code gave the status {run.status}"
    return Trial(case, [run.outputs for run in reply.runs])


def _has(programs: Sequence[str]) -> bool:
    return all(map(shutil.which, programs))


def available_engines() -> dict[str, Engine]:
    """Returns the engines whose tools are installed."""
    best, per_target = HOST_TARGETS[0], 1 / len(HOST_TARGETS)
    engines = {
        "circle": Engine(partial(_saved, suffix=".circle"), 1),
        "recipe": Engine(partial(_saved, suffix=".recipe"), 0.1),
        "optimized": Engine(partial(_saved, suffix=".circle", passes=[DEFAULT]), 1),
        "optimized-native": Engine(
            partial(_saved, suffix=".circle", passes=[DEFAULT], engine="native"), 0.1
        ),
        "passes": Engine(_after_some_passes, 1),
        "shapes": Engine(partial(at_every_shape, target=best), 1),
        "threads": Engine(partial(_in_session, target=best, threads=2), 0.25),
    }
    for target in HOST_TARGETS:
        engines[target] = Engine(partial(_in_session, target=target), 1.5 * per_target)
        engines[f"{target}-cramped"] = Engine(partial(_cramped, target=target), 0.4 * per_target)
    if _has(["qemu-aarch64", "aarch64-linux-gnu-gcc"]):
        for target in sorted(ARM_CPUS.keys() - HOST_TARGETS):
            engines[target] = Engine(partial(_on_arm, target=target), 0.08)
    if _has(["qemu-arm", "arm-linux-gnueabihf-gcc"]):
        engines[ARMV7] = Engine(partial(_on_arm, target=ARMV7), 0.08)
    if _has(["cc"]):
        engines["c"] = Engine(partial(_exported, target="portable"), 0.15)
        engines["c-least-ram"] = Engine(partial(_exported, target="portable", least=True), 0.3)
        engines["c-blob"] = Engine(partial(_exported, target="portable", blob=True), 0.03)
        engines["c-host"] = Engine(partial(_exported, target="host"), 0.02)
    for name, board in BOARDS.items():
        if _has([board.emulator]) and find_spec("ziglang"):
            share = 0.05 if name in ("cortex-m4", "cortex-m55") else 0.01
            engines[name] = Engine(partial(_exported, target=name), share)
            engines[f"{name}-least-ram"] = Engine(
                partial(_exported, target=name, least=True), share
            )
    if find_spec("ai_edge_litert"):
        engines["litert"] = Engine(litert, 0.7)
    return engines


def warm_up() -> None:
    """Imports and compiles once what every forked child would otherwise repeat."""
    for module in pkgutil.walk_packages(roundel.__path__, "roundel."):
        if module.name.split(".")[1] in ("runtime", "formats") and "onnx" not in module.name:
            import_module(module.name)
    if find_spec("ai_edge_litert"):
        import_module("ai_edge_litert.interpreter")
    sketch = Sketch()
    model = sketch.model(sketch.add("RELU", sketch.operand([1])))
    _saved(Case(model, [sketch.values]), ".circle", passes=[DEFAULT], engine="native")
    if _has(["cc"]):
        _exported(Case(model, [sketch.values]), "portable")
