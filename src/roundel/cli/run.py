import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli.console import progress, say, show_json, show_table
from roundel.cli.options import (
    AsJson,
    Bfloat,
    DataDeviation,
    DataFormat,
    DataLimit,
    DataMean,
    DataPaths,
    DataResize,
    InputPaths,
    ModelPath,
    MoreInputPaths,
    TargetName,
    Threads,
    chosen_data,
    expect_npz,
    input_paths,
)
from roundel.errors import located

_VALUES_SHOWN = 12


class Engine(StrEnum):
    NATIVE = "native"
    REFERENCE = "reference"


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def run(
    model: ModelPath,
    more_inputs: MoreInputPaths = None,
    inputs: InputPaths = None,
    data: DataPaths = None,
    data_format: DataFormat = None,
    mean: DataMean = None,
    deviation: DataDeviation = None,
    resize: DataResize = None,
    limit: DataLimit = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .npz file for output_0, output_1 and so on."
        ),
    ] = None,
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="What runs the model.")
    ] = Engine.NATIVE,
    target: TargetName = "host",
    threads: Threads = 1,
    bf16: Bfloat = False,
    float_io: Annotated[
        bool, typer.Option("--float-io", help="Quantize float32 inputs and dequantize outputs.")
    ] = False,
    signature: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The signature to run, if not the first graph."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once, once for each file in a folder given to -i, or on each sample of --data.

    Example: roundel run kws.tflite -i clip.npy -o scores.npz
    """
    from roundel.analysis.input_files import find_samples
    from roundel.api import Session
    from roundel.data import open_data
    from roundel.formats.arrays import write_arrays
    from roundel.ir.dims import format_shape

    expect_npz(output, "outputs")
    paths = input_paths(inputs, more_inputs)
    source = chosen_data(data, data_format, mean, deviation, resize, limit)
    if source and paths:
        raise typer.BadParameter("give -i or --data, but not both")
    samples = find_samples(paths)
    report: list[dict[str, Any]] = []
    with progress("Running") as advance:
        session = Session(
            model,
            engine=engine.value,
            threads=threads,
            bf16=bf16,
            target=target,
            float_io=float_io,
            signature=signature,
        )

        def runs() -> Iterator[tuple[str, object, Sequence[Any]]]:
            """What each is called among the outputs and in an error, and its inputs."""
            if source is None:
                for done, files in enumerate(samples):
                    yield files.name, files, files.read(session.inputs)
                    advance((done + 1) / len(samples))
                return
            dataset = open_data(source, session.inputs)
            for done, sample in enumerate(dataset):
                yield str(done), sample.name, sample.arrays
                advance((done + 1) / (dataset.count or math.inf))

        def results() -> Iterator[tuple[str, Any]]:
            for name, place, arrays in runs():
                session.reset()
                with located(place):
                    outputs = session.run(*arrays)
                for number, (port, array) in enumerate(zip(session.outputs, outputs, strict=True)):
                    key = f"{name}.output_{number}".removeprefix(".")
                    first = array.reshape(-1)[:_VALUES_SHOWN]
                    report.append(
                        {
                            "key": key,
                            "sample": str(place) if name else None,
                            "name": port.name,
                            "dtype": array.dtype.name,
                            "shape": array.shape,
                            "argmax": int(array.argmax())
                            if array.size and array.dtype.kind in "biuf"
                            else None,
                            "first_values": list(map(_as_json, first.tolist())),
                        }
                    )
                    yield key, array

        if output:
            write_arrays(output, results())
        else:
            for _ in results():
                pass

    if as_json:
        show_json({"outputs": report})
        return
    show_table(
        ["Sample"] * bool(source) + ["Output", "Name", "Type", ">Argmax", "First values"],
        [
            [
                *[row["sample"]] * bool(source),
                row["key"],
                row["name"],
                row["dtype"] + format_shape(row["shape"]),
                row["argmax"],
                " ".join(
                    f"{v:.4g}" if isinstance(v, float) else str(v) for v in row["first_values"]
                ),
            ]
            for row in report
        ],
    )
    if output:
        say(f"Wrote {output}")
