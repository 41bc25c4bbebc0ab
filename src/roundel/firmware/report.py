"""Builds the JSON report of an export: sizes, offsets and what verification measured."""

from typing import Any

from roundel.firmware.blob import identity_of
from roundel.firmware.code import ExportedCode
from roundel.firmware.custom import function_names
from roundel.firmware.plan import ArenaPort, ExportPlan
from roundel.firmware.verify.compare import Verification
from roundel.firmware.verify.runner import VerificationRig
from roundel.ir.dims import shape_hint, size_hint

_MEASURES = (
    "exact",
    "instructions",
    "estimated_cycles",
    "stack_bytes",
    "flash_bytes",
    "float_error",
    "difference",
)


def report(
    code: ExportedCode, rig: VerificationRig | None, verification: Verification | None
) -> dict[str, Any]:
    """Returns the report. Its measurements are None without a verification."""
    plan = code.plan
    counts = verification.step_instructions if verification else None
    cycles = verification.step_cycles if verification else None
    steps = [
        {
            "node": step.node,
            "operators": list(step.operators),
            "output": step.output.name,
            "shape": list(shape_hint(step.output.shape)),
            "macs": size_hint(step.macs),
            "ram_bytes": usage.size + plan.state_bytes,
            "buffers": [{"name": name, "bytes": size} for name, size in usage.buffers],
            "instructions": counts[number] if counts else None,
            "estimated_cycles": cycles[number] if cycles else None,
        }
        for number, (step, usage) in enumerate(
            zip(plan.manifest.steps, plan.static.usage, strict=True)
        )
    ]
    return {
        "name": plan.name,
        "target": plan.target.isa.name,
        **{measure: getattr(verification, measure, None) for measure in _MEASURES},
        "arena_bytes": plan.ram_bytes,
        "state_bytes": plan.state_bytes,
        "constant_bytes": plan.constant_bytes,
        "weights_identity": identity_of(code.blob).hex() if code.blob else None,
        "runs": verification.compared if verification else 0,
        "compiler": rig.toolchain.name if rig else None,
        "cflags": list(rig.flags) if rig else None,
        "board": _emulated(rig, plan) if rig else None,
        "inputs": list(map(_port, plan.inputs)),
        "outputs": list(map(_port, plan.outputs)),
        "lengths": [{"name": n.name, "min": n.least, "max": n.greatest} for n in plan.lengths],
        "custom_functions": function_names(plan.name, plan.callees),
        "steps": steps,
        "buffers": _buffers(plan),
    }


def _emulated(rig: VerificationRig, plan: ExportPlan) -> str | None:
    if rig.board:
        return rig.board.name
    return plan.target.isa.architecture if rig.emulator else None


def _port(slot: ArenaPort) -> dict[str, Any]:
    name, dtype, _, scale, zero_point = slot.port
    quantization = {"scale": scale, "zero_point": None if scale is None else zero_point}
    place = {"offset": slot.offset, "bytes": slot.size}
    return {"name": name, "type": str(dtype), "shape": list(slot.shape), **quantization, **place}


def _buffers(plan: ExportPlan) -> list[dict[str, Any]]:
    manifest, offsets = plan.manifest, plan.static.offsets
    first = manifest.first_symbol_slot - len(manifest.temporaries)
    sizes = {first + n: size_hint(t.size) for n, t in enumerate(manifest.temporaries)}
    return [
        {
            "name": tensor.name,
            "offset": offsets[word],
            "bytes": sizes.get(word, tensor.size_in_bytes),
        }
        for tensor, word in plan.static.program.slots.items()
        if word in offsets
    ]
