"""The `inspect` command describes a model, or one stage of compiling it."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table
from roundel.cli.deploy import show_package
from roundel.cli.destinations import PAGE, expect_destination
from roundel.errors import OptionError

if TYPE_CHECKING:
    from roundel.analysis.summary import Summary


_LONGEST_FORMULA = 48


class Stage(StrEnum):
    GRAPH = "graph"
    GROUPS = "groups"
    MEMORY = "memory"
    LLVM = "llvm"
    ASM = "asm"


def inspect(
    model: options.ModelPath,
    nodes: Annotated[
        bool, typer.Option("--nodes", help="List each node, with its operands and options.")
    ] = False,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List each tensor, with its shape and quantization.")
    ] = False,
    constants: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the constants to a .npz file.")
    ] = None,
    html: options.HtmlPath = None,
    dump: Annotated[
        Stage | None,
        typer.Option(
            metavar="STAGE",
            case_sensitive=False,
            help="Show a stage of compiling instead: graph (optimized), groups (fused, with "
            "their kernels), memory (the arena plan), llvm or asm.",
        ),
    ] = None,
    target: options.TargetName = "host",
    signature: options.Signature = None,
    input_shapes: options.InputShapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, operators and size.

    It also says which engines run the model, and what LiteRT and tflite-micro lack. With --dump
    it shows what the compiler makes of the model, for any --target, even one that this CPU lacks.

    Example: roundel inspect kws.tflite --html kws.html

    Example: roundel inspect kws.tflite --dump asm --target neon-dot
    """
    shapes = options.joined(input_shapes)
    if dump:
        if nodes or tensors or constants or html:
            raise OptionError(
                "--dump cannot be combined with --nodes, --tensors, --constants or --html",
                remedy="run the command once for each",
            )
        _dump(model, dump, target, signature, shapes, as_json)
        return
    if target != "host" or signature is not None:
        raise OptionError(
            "--target and --signature apply only to --dump", remedy="add --dump STAGE"
        )

    from roundel.formats.package.detection import compiled_file_of

    if compiled_file_of(str(model)) and not (nodes or tensors or constants or html or shapes):
        show_package(str(model), as_json)
        return

    from roundel.analysis import contents
    from roundel.analysis.summary import summarize
    from roundel.api.model import model_file
    from roundel.formats.arrays import write_arrays
    from roundel.ops.core.shapes import with_minus_ones
    from roundel.passes.surgery.edit import with_input_shapes

    expect_destination(html, "page", *PAGE)
    expect_destination(constants, "constants", ".npz")
    with progress("Reading"):
        file = model_file(model)
        summary = summarize(file, shapes)
        shown = file.model
        if shapes and (tensors or html):
            shown = with_input_shapes(shown, [with_minus_ones(p.shape) for p in summary.inputs])
    lists = {"nodes": contents.list_nodes(file.model)} if nodes else {}
    lists |= {"tensors": contents.list_tensors(shown)} if tensors else {}
    if constants:
        write_arrays(constants, contents.constants(file.model))
    if html:
        from roundel.evaluation.page import write_page
        from roundel.evaluation.page.content import page_content

        write_page(html, page_content(shown, file.name))
    if as_json:
        show_json(summary.to_json() | lists)
        return
    _show_summary(summary)
    if nodes:
        _show_nodes(lists["nodes"])
    if tensors:
        _show_tensors(lists["tensors"])
    for path in filter(None, (constants, html)):
        say(f"Wrote {path}")


def _dump(
    model: Path, stage: Stage, target: str, signature: str | None, shapes: str | None, as_json: bool
) -> None:
    from roundel.analysis.dump import dump_stage
    from roundel.analysis.summary import sized_inference
    from roundel.api.model import model_file
    from roundel.cli.inspect_dump import show_dump
    from roundel.ops.core.inference import infer
    from roundel.runtime.input_shapes import with_given_shapes
    from roundel.runtime.lazy_graph import LazyGraph

    with progress("Compiling"):
        lazy = LazyGraph(model_file(model), float_io=False, signature=signature)
        ports = with_given_shapes(lazy.interface.inputs, shapes, lazy.interface.aliases)
        graph = sized_inference(infer(lazy.graph), ports).graph
        report = dump_stage(graph, stage.value, target)
    if as_json:
        show_json(report)
    else:
        show_dump(report)


def _show_nodes(nodes: list[dict[str, Any]]) -> None:
    say()
    show_table(
        [">Graph", ">Node", "Operator", ">Version", "Inputs", "Outputs", "Options"],
        [
            [
                *(node[key] for key in ("graph", "position", "operator", "version")),
                *(", ".join(name or "-" for name in node[key]) for key in ("inputs", "outputs")),
                " ".join(f"{name}={value}" for name, value in node["options"].items()),
            ]
            for node in nodes
        ],
    )


def _show_tensors(tensors: list[dict[str, Any]]) -> None:
    from roundel.ir.dims import format_shape

    def format_range(values: list[float | None] | None) -> str:
        numbers = [value for value in values or () if value is not None]
        if len(numbers) < 2:
            return "".join(f"{number:.6g}" for number in numbers)
        return f"{len(numbers)} in [{min(numbers):.6g}, {max(numbers):.6g}]"

    say()
    show_table(
        [">Graph", "Tensor", "Type", "Shape", "Constant", ">Scale", ">Zero point", ">Min", ">Max"],
        [
            [
                *(tensor[key] for key in ("graph", "name", "dtype")),
                format_shape(tensor["shape"]),
                "yes" if tensor["constant"] else "",
                *(
                    format_range(tensor[key])
                    for key in ("scales", "zero_points", "minimum", "maximum")
                ),
            ]
            for tensor in tensors
        ],
    )


def _show_summary(summary: "Summary") -> None:
    from roundel.ir.dims import format_shape
    from roundel.runtime.input_shapes import has_static_shapes, input_shapes_flag

    def count(macs: object) -> str:
        if isinstance(macs, int):
            return f"{macs:,}"
        return "?" if macs is None or len(str(macs)) > _LONGEST_FORMULA else str(macs)

    say(summary.path, "bold")
    say(f"{summary.format}, {summary.file_bytes:,} bytes, {summary.constant_bytes:,} in constants")
    if summary.signatures:
        say(f"Signatures: {', '.join(summary.signatures)}")
    say()
    show_table(
        ["", "Name", "Type", "Shape", ">Scale", ">Zero point"],
        [
            [role, port.name, port.dtype, format_shape(port.shape)]
            + (["", ""] if port.scale is None else [f"{port.scale:.6g}", port.zero_point])
            for role, ports in (("input", summary.inputs), ("output", summary.outputs))
            for port in ports
        ],
    )
    say()
    total = ["all", sum(use.nodes for use in summary.operators), count(summary.macs)]
    rows = [[use.name, use.nodes, count(use.macs)] for use in summary.operators]
    show_table(["Operator", ">Nodes", ">MACs"], [*rows, total])
    if not has_static_shapes(summary.sized_inputs):
        flag = input_shapes_flag(summary.sized_inputs)
        say(f"The MACs depend on dynamic axes. For numbers, fill in {flag}.")
    elif summary.macs is None:
        say("The MACs marked ? depend on the data, or on an operator that Roundel does not know.")
    if len(summary.signatures) > 1:
        say("The MACs are for one run of the main graph.")
    pairs = zip(summary.inputs, summary.sized_inputs, strict=True)
    if assumed := [str(sized) for port, sized in pairs if port.shape != sized.shape]:
        say(f"The MACs are for {', '.join(assumed)}.")
    say()
    for engine, lacks in summary.obstacles.items():
        say(f"The {engine} engine {'lacks ' + ', '.join(lacks) if lacks else 'runs it'}.")
    if summary.fallbacks:
        say(f"The native engine falls back to the reference for: {', '.join(summary.fallbacks)}.")
    for support in summary.runtimes.values():
        unsupported, saved = support.unsupported, support.unsupported_when_saved
        line = (
            f"{support.name} lacks {', '.join(unsupported)}."
            if unsupported
            else f"{support.name} has all its operators."
        )
        if saved != unsupported:
            line += f" Once Roundel saves it as .tflite, it lacks {', '.join(saved) or 'nothing'}."
        say(line)
