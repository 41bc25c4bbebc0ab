"""The `run` command runs a model on input files or a data set."""

import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import counted, progress, say, show_json, show_table
from roundel.cli.data_report import classes_json, show_classes
from roundel.cli.destinations import expect_destination

_VALUES_SHOWN = 12


def run(
    model: options.ModelPath,
    more_inputs: options.MoreInputPaths = None,
    inputs: options.InputPaths = None,
    data: options.DataPaths = None,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    classes: options.DataClasses = None,
    label_column: options.DataLabelColumn = None,
    random: options.RandomSamples = None,
    input_shapes: options.InputShapes = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .npz file for output_0, output_1 and so on."
        ),
    ] = None,
    engine: options.EngineName = options.Engine.NATIVE,
    target: options.TargetName = "host",
    threads: options.Threads = 1,
    bf16: options.Bfloat = False,
    fp16: options.Float16 = False,
    float_io: Annotated[
        bool, typer.Option("--float-io", help="Quantize float32 inputs and dequantize outputs.")
    ] = False,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on arrays, images or a data set.

    -i passes arrays, or a folder of them, to the model unchanged. --data converts its samples to
    the model's inputs, and reports the accuracy if they have labels.

    Example: roundel run kws.tflite -i clip.npy -o scores.npz

    Example: roundel run resnet.tflite --data cat.jpg --mean 127.5 --std 127.5
    """
    paths = options.input_paths(inputs, more_inputs)
    expect_destination(output, "outputs", ".npz", keep=[*paths, *(data or ())])
    source = options.chosen_data(
        data,
        data_format,
        mean,
        deviation,
        resize,
        limit,
        random,
        input_shapes=input_shapes,
        classes=classes,
        label_column=label_column,
    )
    if source and paths:
        raise typer.BadParameter(f"give -i or {'--data' if data else '--random'}, but not both")
    from roundel.api.run import SampleRunner
    from roundel.api.session import Session
    from roundel.data import Description
    from roundel.formats.arrays import write_arrays

    rows: list[dict[str, Any]] = []
    with progress("Running") as advance:
        session = Session(
            model,
            threads,
            engine=engine.value,
            target=target,
            float_io=float_io,
            signature=signature,
            bf16=bf16,
            fp16=fp16,
        )
        runner = SampleRunner(session, paths, source, Description(model, signature))

        def results() -> Iterator[tuple[str, Any]]:
            for key, sample, name, array in runner.outputs(advance):
                rows.append({"key": key, "sample": sample, "name": name} | _summarize(array))
                yield key, array

        if output:
            write_arrays(output, results())
        else:
            deque(results(), maxlen=0)
    counts = runner.counts
    if as_json:
        show_json({"outputs": rows, "accuracy": counts.accuracy} | classes_json(source))
        return
    if fp16 and not session.fp16:
        say(options.NO_FLOAT16)
    _show(rows, with_samples=bool(data))
    show_classes(source)
    if (accuracy := counts.accuracy) is not None:
        say(f"Accuracy is {accuracy:.2%}: {counts.right:,} of {counted(counts.labels, 'label')}.")
    elif counts.unknown_labels:
        say(
            f"There is no accuracy, since the model has no class for "
            f"{counts.unknown_labels:,} labels."
        )
    if output:
        say(f"Wrote {output}")


def _summarize(array: Any) -> dict[str, object]:
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "argmax": int(array.argmax()) if array.size and array.dtype.kind in "biuf" else None,
        "first_values": list(map(_as_json, array.reshape(-1)[:_VALUES_SHOWN].tolist())),
    }


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def _show(rows: list[dict[str, Any]], *, with_samples: bool) -> None:
    from roundel.ir.dims import format_shape

    show_table(
        (["Sample"] if with_samples else [])
        + ["Output", "Name", "Type", ">Argmax", "First values"],
        [
            [
                *([row["sample"]] if with_samples else []),
                row["key"],
                row["name"],
                row["dtype"] + format_shape(row["shape"]),
                row["argmax"],
                " ".join(
                    f"{v:.4g}" if isinstance(v, float) else str(v) for v in row["first_values"]
                ),
            ]
            for row in rows
        ],
    )
