"""Prints the files that go with an image: the loader, the image as an array, and an example."""

from roundel.firmware.code import ExportedCode
from roundel.firmware.plan import ExportPlan, Status
from roundel.firmware.project import DESKTOP, Platform, print_cmake
from roundel.firmware.provenance import banner, print_provenance
from roundel.firmware.relocatable.image import LOADER, loader_files
from roundel.firmware.sections import placement, print_placements
from roundel.firmware.text import byte_rows, comment, sealed


def image_files(code: ExportedCode, image: bytes) -> dict[str, bytes]:
    """Returns the files of a relocatable export, which stand in for those of the C."""
    plan = code.plan
    texts = {
        f"{plan.name}.h": _header(code, image),
        f"{plan.name}.c": _array(plan, image),
        "main.c": print_image_example(plan),
        "CMakeLists.txt": print_cmake(plan, uses_libm=False, other_sources=[f"{LOADER}.c"]),
    }
    sources = {file: text.encode("ascii") for file, text in texts.items()}
    return {f"{plan.name}.image": image, **loader_files(), **sources}


def _header(code: ExportedCode, image: bytes) -> str:
    plan, macro = code.plan, code.plan.macro
    faults = (
        f"{comment(f'{problem[:600]}.')}\n#define {macro}_FAULT_{number} {Status.FAULT + number}"
        for number, problem in enumerate(plan.faults)
    )
    about = comment(
        f"A copy of {plan.name}.image, as the model that the firmware starts with. The loader "
        f"needs neither this file nor {plan.name}.c."
    )
    sections = [
        banner(plan, *code.notes),
        f"#ifndef ROUNDEL_{macro}_H\n#define ROUNDEL_{macro}_H",
        f'#include "{LOADER}.h"',
        print_provenance(plan),
        print_placements(plan),
        comment("What this image needs. Leave room for those that will replace it.")
        + f"\n#define {macro}_ARENA_BYTES {plan.arena_bytes}"
        + f"\n#define {macro}_STATE_BYTES {plan.state_bytes}"
        + f"\n#define {macro}_IMAGE_BYTES {len(image)}",
        *faults,
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        f"{about}\nextern const unsigned char {plan.name}_image[{macro}_IMAGE_BYTES];",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _array(plan: ExportPlan, image: bytes) -> str:
    name, macro = plan.name, plan.macro
    return f"""\
{banner(plan)}

#include "{name}.h"

/* The array holds code as well as weights, so by default it goes among the code. */
#if defined({macro}_WEIGHTS_SECTION) || !defined(__ELF__)
{placement(plan, "WEIGHTS")}
#else
__attribute__((section(".text.{name}_image")))
#endif
ROUNDEL_IMAGE_ALIGNED const unsigned char {name}_image[{macro}_IMAGE_BYTES] = {{
{byte_rows(image)}}};
"""


def print_image_example(plan: ExportPlan, platform: Platform = DESKTOP) -> str:
    name, macro, show = plan.name, plan.macro, platform.show
    buffer = f"ROUNDEL_IMAGE_ALIGNED {placement(plan, 'ARENA')} static unsigned char"
    about = comment(
        "Loads an image, runs it once on zeros, and prints the first outputs. Only the sizes of "
        "the buffers and the choice of the file depend on the model."
    )
    failure = show(f"%s gave the status %d, which {LOADER}.h explains\\n", "what", "status")
    end_line = show("\\n")
    text = f"""\
{about}

{platform.includes}

#include "{name}.h"

{buffer} arena[{macro}_ARENA_BYTES];
{buffer} state[{macro}_STATE_BYTES + 1];

static int failed(const char *what, int status) {{
  {failure}
  return 1;
}}

{platform.opening} {{
  const roundel_image *model;
  /* Pass the address of a newer image in flash instead, or use roundel_image_load_into. */
  int status = roundel_image_load(&model, {name}_image, sizeof {name}_image);
  if (status != ROUNDEL_IMAGE_OK) return failed("Loading", status);
  status = roundel_image_reset(model, state, sizeof state);
  if (status != ROUNDEL_IMAGE_OK) return failed("Resetting", status);

  /* Write the inputs anew before each run. roundel_image_set stores real numbers. */
  for (uint32_t number = 0; number < model->inputs; number++) {{
    const roundel_image_port *input = roundel_image_input(model, number);
    void *data = roundel_image_data(model, input, arena, sizeof arena);
    if (data) memset(data, 0, input->bytes);
  }}
  status = roundel_image_run(model, arena, sizeof arena, state, sizeof state);
  if (status != ROUNDEL_IMAGE_OK) return failed("Running", status);

  for (uint32_t number = 0; number < model->outputs; number++) {{
    const roundel_image_port *output = roundel_image_output(model, number);
    const void *data = roundel_image_data(model, output, arena, sizeof arena);
    float real;
    {show("%s:", "roundel_image_text(model, output->name)")}
    for (uint32_t i = 0; i < output->elements && i < 16; i++) {{
      if (!roundel_image_get(output, data, i, &real)) break;
      {show(" %g", "(double)real")}
    }}
    {end_line}
  }}
  return 0;
}}
{platform.ending}"""
    return sealed(text, "/* {} */")
