"""Compiles a model into a package: a program for each graph, instruction set and thread count."""

from collections.abc import Iterator, Sequence
from itertools import product

from roundel.compiler.program import Manifest as ProgramManifest
from roundel.deploy.machine_code import CrossCompiler
from roundel.deploy.platforms import Platform
from roundel.deploy.records import entry_point, stored_program, with_compiled_outputs
from roundel.deploy.training import TrainingPlan, stored_training
from roundel.deploy.variants import Variants
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.formats.content import Content
from roundel.formats.package.compiled import (
    BlobWriter,
    EntryPoint,
    Index,
    InstructionSet,
    ProgramLink,
    checksum,
    encode,
)
from roundel.formats.package.manifest import COMPILED_NAME, MANIFEST_PATH, Manifest
from roundel.formats.package.writer import write_folder
from roundel.formats.source import ModelFile
from roundel.ir import Model
from roundel.lang.targets import Target
from roundel.passes.surgery.custom_calls import all_outputs_follow_inputs, with_custom_calls
from roundel.passes.surgery.edit import with_input_shapes
from roundel.progress import Progress
from roundel.runtime.codegen.work_division import POOL_WORDS
from roundel.runtime.input_shapes import InputShapes
from roundel.runtime.lazy_graph import LazyGraph


def write_compiled(
    source: Model | ModelFile,
    folder: PathLike,
    platform: Platform,
    targets: Sequence[Target],
    threads: Sequence[int],
    also_shapes: Sequence[InputShapes] = (),
    progress: Progress | None = None,
    training: TrainingPlan | None = None,
) -> None:
    """Writes each program as it is compiled, so that only one set of weights is in memory."""
    model = source.model if isinstance(source, ModelFile) else source
    model, custom_calls = with_custom_calls(model) if platform.has_c_library else (model, [])
    entry_points, graphs = _entry_points(model)
    training_entries = []
    for graph, part in enumerate(
        (training.step, training.evaluation) if training else (), len(model.graphs)
    ):
        subject = LazyGraph(part, float_io=False)
        graphs[graph] = [Variants(subject)]
        names = [tensor.name for tensor in part.main.outputs]
        training_entries.append(entry_point("", graph, subject, names))
    graphs[0] = [*(_resized(model, shapes) for shapes in also_shapes), *graphs[0]]
    # The C library can tell that a package came from a model only if that is one whole file.
    is_one_file = isinstance(source, ModelFile) and source.size == len(source.content)
    content = source.content if isinstance(source, ModelFile) and is_one_file else b""

    def pieces() -> Iterator[Content]:
        writer = BlobWriter()
        manifests: dict[int, list[ProgramManifest]] = {graph: [] for graph in graphs}
        jobs, sets = list(product(threads, graphs)), list[InstructionSet]()
        for target in targets:
            compiler, links = CrossCompiler(target.isa, platform), []
            for done, (count, graph) in enumerate(jobs, 1):
                for link, compiled in _add_programs(
                    writer, graph, graphs[graph], target.with_options(threads=count), compiler
                ):
                    links.append(link)
                    manifests[graph].append(compiled)
                    yield from writer.drain()
                if progress:
                    progress((len(sets) + done / len(jobs)) / len(targets))
            support = writer.add(compiler.support_code())
            sets.append(InstructionSet(target.isa.name, target.isa.features, support, tuple(links)))
        origin = len(content), checksum(content) if content else 0
        entries = tuple(with_compiled_outputs(e, manifests[e.graph]) for e in entry_points)
        calls, record = tuple(map(writer.add, custom_calls)), b""
        if training:
            step, evaluation = training_entries
            record = encode(stored_training(training, step, evaluation, writer))
        pool_bytes, stored = 8 * POOL_WORDS, writer.add(record)
        writer.finish(
            Index(platform.name, *origin, pool_bytes, entries, tuple(sets), calls, stored)
        )
        yield from writer.drain()

    manifest = Manifest((COMPILED_NAME,)).to_json()
    write_folder({MANIFEST_PATH: [manifest], COMPILED_NAME: pieces()}, folder)


def _entry_points(model: Model) -> tuple[tuple[EntryPoint, ...], dict[int, list[Variants]]]:
    """Returns the main graph's entry point and the signatures', and the graphs that they run."""
    main = LazyGraph(model, float_io=False)
    graphs, entry_points = {0: [Variants(main)]}, []
    for signature in model.signatures:
        subject = LazyGraph(model, float_io=False, signature=signature.key)
        graphs.setdefault(signature.graph, [Variants(subject)])
        names = [tensor.name for tensor in subject.graph.outputs]
        entry_points.append(entry_point(signature.key, signature.graph, subject, names))
    named = next((entry.outputs for entry in entry_points if entry.graph == 0), None)
    names = [port.name for port in named or main.interface.outputs]
    return (entry_point("", 0, main, names), *entry_points), graphs


def _resized(model: Model, shapes: InputShapes) -> Variants:
    if not all_outputs_follow_inputs(model):
        raise OptionError(
            "the shapes that a custom operator gives for other inputs are not known",
            remedy="declare the dynamic axes of its outputs in the model",
        )
    subject = LazyGraph(with_input_shapes(model, shapes), float_io=False)
    ranks, declared_ranks = (
        [len(port.shape) for port in (*interface.inputs, *interface.outputs)]
        for interface in (subject.interface, LazyGraph(model, float_io=False).interface)
    )
    if ranks != declared_ranks:
        raise OptionError(
            f"the shapes {shapes} change the rank of an input or an output",
            remedy="make that model with roundel edit, and compile it",
        )
    return Variants(subject)


def _add_programs(
    writer: BlobWriter,
    graph: int,
    forms: Sequence[Variants],
    target: Target,
    compiler: CrossCompiler,
) -> Iterator[tuple[ProgramLink, ProgramManifest]]:
    """`forms` are the graph with each of the shapes that were asked for, and then as declared."""
    for number, form in enumerate(forms):
        is_compiled = False
        for program in form.programs(target):
            is_compiled = True
            record = stored_program(program, compiler.program_code(program), writer)
            link = ProgramLink(graph, target.options.threads, writer.add(encode(record)))
            yield link, program.manifest
        # The shapes that were asked for may stand in for those that the model declares.
        if not is_compiled and not 0 < number == len(forms) - 1:
            raise form.obstacle()
