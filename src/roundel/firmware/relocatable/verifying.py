"""Presents an image to the test driver, which runs it through the loader from an odd address.

The driver reads a weights blob at run time, so the image travels as one. The firmware holds only
the loader and a few lines that call it, and none of the model's code.
"""

from dataclasses import replace

from roundel.firmware.code import ExportedCode
from roundel.firmware.header import print_header, prototypes
from roundel.firmware.plan import ArenaPort, ExportPlan
from roundel.firmware.relocatable.image import LOADER, loader_files

#: The driver's memory is aligned, so the file starts at an odd address.
_LEAD = 3
#: QEMU is slow to write to a page that holds code, and the arena comes next.
_TRAIL = 4096
_FUNCTIONS = "load", "load_into", "reset", "run"


def through_loader(code: ExportedCode, image: bytes) -> ExportedCode:
    plan = replace(code.plan, has_blob=True)
    header, source = (content.decode() for content in loader_files().values())
    # The models of one firmware share one copy of the loader.
    weak = "".join(f"#pragma weak {LOADER}_{function}\n" for function in _FUNCTIONS)
    loader = source.replace(f'#include "{LOADER}.h"', header + weak)
    files = {
        f"{plan.name}.h": print_header(plan, [], {}).encode(),
        f"{plan.name}.c": (loader + _calls(plan)).encode(),
        f"{plan.name}.weights": bytes(_LEAD) + image + bytes(_TRAIL),
    }
    return code._replace(plan=plan, files=files)


def _calls(plan: ExportPlan) -> str:
    macro, declared = plan.macro, prototypes(plan)
    model = "(const roundel_image *)(const void *)weights->bytes"
    state = f"state, {macro}_STATE_BYTES" if plan.state else "NULL, 0"
    agreements = "".join(map(_agreement, (*plan.inputs, *plan.outputs)))
    reset = declared.get("reset")
    return f"""
#include "{plan.name}.h"

{declared["load"]} {{
  unsigned char *file = (unsigned char *)(uintptr_t)blob + {_LEAD};
  const roundel_image *model;
#if defined(__thumb2__)
  /* The driver's MPU keeps code from running in RAM. */
  *(volatile uint32_t *)0xE000ED94u = 0;
#endif
  size -= {_LEAD + _TRAIL};
  int status = roundel_image_load_into(&model, file, size, file, size);
  weights->bytes = (const unsigned char *)model;
  if (status) return status;
{agreements}  return ROUNDEL_IMAGE_OK;
}}

{f"{reset} {{ return roundel_image_reset({model}, {state}); }}" if reset else ""}

{declared["run"]} {{
  return roundel_image_run({model}, arena, {macro}_ARENA_BYTES, {state});
}}
"""


def _agreement(slot: ArenaPort) -> str:
    """Checks that the image puts the port where the driver takes it to be."""
    side = slot.label.rstrip("0123456789")
    port = f"roundel_image_{side}(model, {slot.label.removeprefix(side)})"
    return f"  if ({port}->offset != {slot.offset} || {port}->bytes != {slot.size}) return -1;\n"
