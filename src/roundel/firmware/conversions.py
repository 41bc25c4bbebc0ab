"""Prints the header's helpers that quantize an input and dequantize an output."""

from collections.abc import Iterator

from roundel.firmware.plan import ArenaPort, ExportPlan
from roundel.firmware.text import c_type, comment
from roundel.ops.core.checks import QUANTIZED_TYPES

#: Every header has it, so that each stands alone.
QUANTIZE = """\
#ifndef ROUNDEL_QUANTIZE_DEFINED
#define ROUNDEL_QUANTIZE_DEFINED
/* real / scale with ties away from zero, plus the zero point, saturated. NaN counts as zero. */
static inline int32_t roundel_quantize(float real, float scale, int32_t zero_point, int32_t least,
                                       int32_t greatest) {
  /* Volatile, so that no compiler flag makes the division a product or keeps extra precision. */
  volatile float stored = scale;
  stored = real / stored;
  float steps = stored;
  int32_t whole = 0;
  if (steps >= (float)(greatest - zero_point)) return greatest;
  if (steps <= (float)(least - zero_point)) return least;
  if (steps >= 0.5f || steps <= -0.5f) {
    whole = (int32_t)steps;
    whole += (steps - (float)whole >= 0.5f) - (steps - (float)whole <= -0.5f);
  }
  return whole + zero_point;
}
#endif"""


def convertible_ports(plan: ExportPlan) -> list[ArenaPort]:
    """Returns the ports that `float_io` converts, but for those with a scale for each channel."""
    slots = plan.static.program.slots.items()
    per_channel = {slot for t, slot in slots if t.is_quantized and t.scales.size > 1}
    return [
        slot
        for number, slot in enumerate((*plan.inputs, *plan.outputs))
        if slot.port.scale is not None
        and slot.port.dtype in QUANTIZED_TYPES
        and number not in per_channel
    ]


def print_conversions(plan: ExportPlan) -> Iterator[str]:
    if ports := convertible_ports(plan):
        yield QUANTIZE
        about = comment(
            "These convert one element, and round as Session does with float_io. They link "
            "floating point only if they are called."
        )
        yield "\n".join([about, *(_conversion(plan, slot) for slot in ports)])


def _conversion(plan: ExportPlan, slot: ArenaPort) -> str:
    name, label, stored = plan.name, slot.label, c_type(slot.port.dtype)
    if plan.has_blob:
        weights = f", const {name}_weights *weights"
        scale, zero_point = f"weights->{label}_scale", f"weights->{label}_zero_point"
    else:
        weights, prefix = "", f"{plan.macro}_{label.upper()}"
        scale, zero_point = f"{prefix}_SCALE", f"{prefix}_ZERO_POINT"
    if label.startswith("output"):
        return (
            f"static inline float {name}_dequantize_{label}({stored} stored{weights}) {{\n"
            f"  return (float)(stored - {zero_point}) * {scale};\n}}"
        )
    least, greatest = slot.port.dtype.limits
    return (
        f"static inline {stored} {name}_quantize_{label}(float real{weights}) {{\n"
        f"  return ({stored})roundel_quantize(real, {scale}, {zero_point}, {least}, {greatest});"
        "\n}"
    )
