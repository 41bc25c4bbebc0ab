"""The `bench` command measures latency, profiles layers and times other engines."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import (
    duration,
    progress,
    say,
    show_json,
    show_table,
)
from roundel.cli.destinations import expect_destination
from roundel.errors import located

if TYPE_CHECKING:
    from roundel.analysis.bench import EngineResult
    from roundel.analysis.profile import Profile


class Peer(StrEnum):
    LITERT = "litert"
    ONERT = "onert"
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"


def bench(
    model: options.ModelPath,
    more_inputs: options.MoreInputPaths = None,
    against: Annotated[
        list[Peer] | None,
        typer.Option(
            case_sensitive=False,
            help="Time another engine too; may be repeated. onnxruntime runs the .onnx file "
            "that has MODEL's name.",
        ),
    ] = None,
    profile: Annotated[
        bool,
        typer.Option(
            "--profile", help="Show each layer's time, and its throughput against the CPU's peak."
        ),
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the layers' times as a Chrome trace (JSON)."),
    ] = None,
    inputs: options.InputPaths = None,
    input_shapes: options.InputShapes = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, help="How long to measure, in seconds.")
    ] = 2.0,
    target: options.TargetName = "host",
    threads: options.Threads = 1,
    bf16: options.Bfloat = False,
    fp16: options.Float16 = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model's latency.

    The inputs are random unless some are given. Random ones need a size for each dynamic axis
    other than the batch.

    Example: roundel bench vww.tflite --against litert --profile

    Example: roundel bench ocr.onnx --input-shapes "[1,3,48,320]"
    """
    paths = options.input_paths(inputs, more_inputs)
    expect_destination(trace, "trace", keep=[model, *paths])
    from roundel.analysis import profile as profiling
    from roundel.analysis.bench import compare, cpu_name, random_inputs
    from roundel.analysis.timeline import write_trace
    from roundel.api.model import model_file
    from roundel.data import Description
    from roundel.data.input_files import find_samples
    from roundel.runtime.host import session_target
    from roundel.runtime.input_shapes import static_ports, with_given_shapes
    from roundel.runtime.lazy_graph import LazyGraph
    from roundel.runtime.session import Session

    sample = find_samples(paths)[0]
    file = model_file(model)
    graph = LazyGraph(file, float_io=False)
    with progress("Reading"):
        interface = graph.interface
    ports = with_given_shapes(interface.inputs, options.joined(input_shapes), interface.aliases)
    arrays = (
        sample.read(ports, Description(model))
        if sample.files
        else random_inputs(static_ports(ports, "real inputs with -i"))
    )
    used_ports = [p._replace(shape=array.shape) for p, array in zip(ports, arrays, strict=True)]
    with progress("Compiling"):
        session = Session(file, target=target, threads=threads, bf16=bf16, fp16=fp16)
    with located(sample if sample.files else "random inputs"):
        session.run(*arrays)
    with progress("Measuring") as advance:
        peers = [peer.value for peer in against or ()]
        results = compare(session, file, peers, arrays, seconds, advance)
    layers = None
    if profile or trace:
        with progress("Profiling"):
            layers = profiling.profile(
                graph, session_target(target, threads, bf16=bf16, fp16=fp16), arrays, seconds
            )
        if trace:
            write_trace(layers, file.name, trace)

    if as_json:
        report: dict[str, Any] = {"model": file.name, "cpu": cpu_name(), "target": session.target}
        report["threads"] = session.threads
        report["inputs"] = [{"name": port.name, "shape": port.shape} for port in used_ports]
        report["engines"] = {result.name: _describe(result) for result in results}
        if layers and profile:
            report |= layers._asdict() | {"layers": [layer._asdict() for layer in layers.layers]}
        show_json(report)
        return
    used = "one thread" if session.threads == 1 else f"{session.threads} threads"
    say(f"{file.name} on {used} of {cpu_name()}, target {session.target}", "bold")
    if fp16 and not session.fp16:
        say(options.NO_FLOAT16)
    if used_ports:
        say(f"{'Inputs' if sample.files else 'Random inputs'}: {', '.join(map(str, used_ports))}")
    _show_engines(results)
    if layers and profile:
        _show_profile(layers)
    if trace:
        say(f"Wrote {trace}, which Perfetto or chrome://tracing opens.")


def _describe(result: EngineResult) -> dict[str, object]:
    median, low, high, runs = result.latency
    return {
        "median_us": median,
        "p10_us": low,
        "p90_us": high,
        "runs": runs,
        "ratio": result.ratio,
        "max_difference": result.difference,
    }


def _show_engines(results: list[EngineResult]) -> None:
    show_table(
        ["Engine", ">Median", ">10th percentile", ">90th", ">Runs"],
        [[name, *map(duration, latency[:3]), f"{latency.runs:,}"] for name, latency, *_ in results],
    )
    for name, _, ratio, difference in results[1:]:
        agreement = "are equal" if difference == 0 else "cannot be compared"
        if difference:
            agreement = f"differ by up to {difference:.3g}"
        say(f"Roundel is {ratio:.2f}× as fast as {name}; their outputs {agreement}.")


def _show_profile(profile: Profile) -> None:
    say()
    show_table(
        [">Node", "Operators", "Output", ">MACs", ">Time", ">Of total", ">Of peak"],
        [
            [
                "" if layer.node is None else layer.node,
                "+".join(layer.operators),
                "×".join(map(str, layer.output_shape)),
                f"{layer.macs:,}" if layer.macs else "",
                f"{layer.microseconds:.2f} µs",
                f"{layer.share_of_time:.1%}",
                "" if layer.share_of_peak is None else f"{layer.share_of_peak:.0%}",
            ]
            for layer in profile.layers
        ],
    )
    for dtype, peak in profile.peak_gmacs_per_second.items():
        say(f"The measured peak in {dtype} is {peak:.0f} GMAC/s.")
