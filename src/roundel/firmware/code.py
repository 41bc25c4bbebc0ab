"""Generates the files of a C export: compiles for a static arena, then prints each file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from roundel.compiler.static_program import compile_static
from roundel.errors import UnsupportedError
from roundel.firmware.bounded import with_padded_nms
from roundel.firmware.custom import function_names, with_user_calls
from roundel.firmware.ethos_u import NPU_ALIGNMENT, with_npu_calls
from roundel.firmware.graph import static_graph
from roundel.firmware.header import print_header
from roundel.firmware.lengths import Length, compile_for_lengths
from roundel.firmware.operands import OperandGuard
from roundel.firmware.plan import UNKNOWN_PROVENANCE, ExportPlan, Provenance
from roundel.firmware.project import print_cmake, print_example
from roundel.firmware.source import print_source
from roundel.firmware.verify.samples import random_samples, samples_of_several_lengths
from roundel.ir import Array, DType, Graph, Model, Shape
from roundel.ir.dims import is_static
from roundel.lang.targets import DEVICES, TARGETS, Target
from roundel.options import one_of
from roundel.passes.surgery.tensor_lists import with_list_updates
from roundel.runtime.host import choose_target
from roundel.runtime.lazy_graph import LazyGraph

#: The limit for constants and for RAM, under which all offsets and differences fit 32 bits.
_MAX_BYTES = 1 << 30
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
#: Cores that run another's code.
_CORE_ALIASES = {
    **dict.fromkeys(["cortex-m0+", "cortex-m0plus", "cortex-m3", "cortex-m23"], "cortex-m0"),
    **dict.fromkeys(["cortex-m4f", "cortex-m7", "cortex-m33"], "cortex-m4"),
    "cortex-m85": "cortex-m55",
}


class ExportedCode(NamedTuple):
    plan: ExportPlan
    files: dict[str, bytes]
    #: The model as written, for the reference to run.
    graph: Graph
    notes: Sequence[str]
    uses_floats: bool
    uses_libm: bool

    @property
    def blob(self) -> bytes | None:
        return self.files.get(f"{self.plan.name}.weights")

    def advice(self) -> list[str]:
        target = self.plan.target.isa.name
        if target not in DEVICES.keys() - {"portable"}:
            return []
        layers = [node for node in self.graph.nodes if node.op in _WEIGHTED]
        if any(node.outputs[0].dtype is DType.FLOAT32 for node in layers):
            return [
                f"Layers compute in floats, which are large and slow on {target}: "
                "`roundel quantize` makes an int8 model."
            ]
        if any(node.operands[1].dtype is DType.INT16 for node in layers):
            return [
                f"Layers have int16 weights, which are large and slow on {target}: "
                "`roundel quantize --to w8a16` makes int8 ones, for the same activations."
            ]
        return []

    def random_samples(self) -> list[list[Array]]:
        if self.plan.lengths:
            return samples_of_several_lengths(self.graph.inputs, self.plan)
        fixed = {g.input: g.example for g in self.plan.guards if g.input is not None}
        pairs = zip(self.graph.inputs, self.plan.inputs, strict=True)
        return random_samples([replace(t, shape=slot.shape) for t, slot in pairs], fixed)


def target_named(name: object) -> Target:
    """Looks up a target by its name or a core's. `host` is the best that this CPU has."""
    known = TARGETS | DEVICES
    name = _CORE_ALIASES.get(str(name).strip().lower().replace("_", "-"), name)
    # What an instruction set lacks is made up for only in machine code.
    in_c = [known_name for known_name, target in TARGETS.items() if not target.isa.expansions]
    if isinstance(name, str) and name in TARGETS.keys() - in_c:
        raise UnsupportedError(
            f"the target {name} is not exported as C",
            remedy="make a package with roundel compile --platform, or use the target portable",
        )
    chosen = one_of("the target", name, [*DEVICES, "host", *in_c])
    return choose_target("host") if chosen == "host" else known[chosen]


def generate(
    model: Model,
    target: Target,
    name: str = "model",
    *,
    ram: int | None = None,
    blob: bool = False,
    signature: str | None = None,
    input_shapes: Sequence[Shape] | None = None,
    about: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    provenance: Provenance = UNKNOWN_PROVENANCE,
) -> ExportedCode:
    """Compiles the model and prints its files.

    Without `input_shapes`, dynamic axes take their hints. A symbol among them, which comes from
    `length_symbol`, is a length that each run is given.
    `about` adds notes to the header, which also gives the offsets of `variables`, a mapping from
    each variable's key to its description.
    """
    entry = next((s.graph for s in model.signatures if s.key == signature), 0)
    model, region = with_npu_calls(model, entry)
    graph = LazyGraph(with_user_calls(model), float_io=False, signature=signature).graph
    shapes = list(input_shapes or [tensor.static_shape for tensor in graph.inputs])
    if region:
        shapes = [graph.inputs[n].shape if n in region.ports else s for n, s in enumerate(shapes)]
        alignment = max(target.options.alignment, NPU_ALIGNMENT)
        target = replace(target, options=replace(target.options, alignment=alignment))
        ram = region.remaining_of(ram)
    guards: list[OperandGuard] = []
    lengths: list[Length] = []
    if all(map(is_static, shapes)):
        graph, padded = with_padded_nms(graph, shapes)
        static, guards, notes = static_graph(with_list_updates(graph), shapes)
        notes += padded
        program = compile_static(static, target, ram=ram, any_weights=blob)
    else:
        program, lengths = compile_for_lengths(
            with_list_updates(graph), shapes, target, ram=ram, any_weights=blob
        )
        notes = [f"Each run takes a {n.name} from {n.least} to {n.greatest}." for n in lengths]
    program = region.reserved_in(program) if region else program
    plan = ExportPlan(name, target, program, blob, guards, provenance, lengths)
    notes += [*_what_to_link(plan), *about]
    if max(sizes := (plan.constant_bytes, plan.ram_bytes)) > _MAX_BYTES:
        raise UnsupportedError(
            "cannot export a model with {:,} bytes of constants and {:,} of RAM: ".format(*sizes)
            + "the limit for each is 1 GiB",
            remedy="quantize it, or cut it with roundel edit",
        )
    source = print_source(plan)
    if source.float_steps and not _has_floats(graph):
        names = dict.fromkeys(plan.manifest.steps[n].operators[0] for n in source.float_steps)
        notes.append(
            f"Floating point is linked for {', '.join(names)}, as it is defined in floats."
        )
    texts = {
        f"{name}.h": print_header(plan, notes, variables or {}),
        f"{name}.c": source.text,
        "main.c": print_example(plan),
        "CMakeLists.txt": print_cmake(plan, uses_libm=source.uses_libm),
    }
    files = {file: text.encode("ascii") for file, text in texts.items()}
    if source.blob is not None:
        files[f"{name}.weights"] = source.blob
    return ExportedCode(plan, files, graph, notes, bool(source.float_steps), source.uses_libm)


def _what_to_link(plan: ExportPlan) -> list[str]:
    notes = [
        f"Your firmware must define {function}, for the custom operator {code[:80]!r}."
        for code, function in function_names(plan.name, plan.callees).items()
    ]
    if plan.uses_npu:
        notes.append("Your firmware must link Arm's Ethos-U core driver, and initialize it.")
    return notes


def with_firmware_calls(model: Model) -> Model:
    """Returns the model with calls for the operators that firmware supplies, so that it links."""
    return with_user_calls(with_npu_calls(model)[0])


def _has_floats(graph: Graph) -> bool:
    inner = (subgraph for node in graph.nodes for subgraph in node.subgraphs)
    return any(t.dtype.numpy.kind in "fc" for t in graph.tensors) or any(map(_has_floats, inner))
