"""The `train` command trains or fine-tunes a model's float weights."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table
from roundel.cli.data_report import classes_json, show_classes
from roundel.cli.destinations import MODEL, expect_destination
from roundel.cli.options import option
from roundel.errors import OptionError

if TYPE_CHECKING:
    from roundel.training.fitting import Progress


def train(
    model: options.ModelPath,
    output: Annotated[
        Path | None,
        option("--output -o", "FILE", "The trained model: .circle, .tflite or .recipe."),
    ] = None,
    data: options.DataPaths = None,
    targets: Annotated[
        list[Path] | None,
        option("--targets", "FILE", "A .npy file for each output, if the data has no `y`."),
    ] = None,
    validation: Annotated[
        str | None,
        option(
            "--validation",
            "PATH|FRACTION",
            "Validation data, or the fraction of --data to hold out, such as 0.2.",
        ),
    ] = None,
    epochs: Annotated[int | None, option("--epochs", "N", "Passes over the data.", min=1)] = None,
    batch_size: options.BatchSize = None,
    optimizer: options.Optimizer = None,
    learning_rate: Annotated[
        float | None, option("--learning-rate --lr", "RATE", "The learning rate. Default: 0.001.")
    ] = None,
    schedule: Annotated[
        str | None, option("--schedule", "NAME", "The learning rate schedule: constant or cosine.")
    ] = None,
    momentum: options.Momentum = None,
    loss: options.Loss = None,
    class_axis: options.ClassAxis = None,
    last: options.Last = None,
    layer: options.Layers = None,
    head: Annotated[
        str,
        option(
            "--head",
            "auto|keep|new|N",
            "Keep the last layer, or replace it for the data's classes or for N classes. "
            "auto replaces it only if the data's classes do not fit it.",
        ),
    ] = "auto",
    metric: Annotated[
        list[str] | None,
        option("--metric", "NAME", "accuracy, mse, mae or categorical. May be repeated."),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        option("--checkpoint", "FILE", "Save checkpoints here, and resume if the file exists."),
    ] = None,
    checkpoint_every: Annotated[
        int | None, option("--checkpoint-every", "N", "The steps between checkpoints.", min=1)
    ] = None,
    shuffle: Annotated[bool, typer.Option(help="Shuffle the samples in each epoch.")] = True,
    seed: Annotated[int, option("--seed", "N", "Seed for shuffling.", min=0)] = 0,
    threads: options.Threads = 1,
    engine: options.EngineName = options.Engine.NATIVE,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    classes: options.DataClasses = None,
    label_column: options.DataLabelColumn = None,
    list_layers: Annotated[
        bool, typer.Option("--list", help="Only show the layers that can be trained.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train all or some of a model's float weights.

    Settings that are not given come from the model's CIRCLE_TRAINING metadata, if it has that.

    Example: roundel train model.tflite --data samples.npz --epochs 10 --last 1 -o tuned.tflite
    """
    import roundel

    if list_layers:
        _show_layers(model, as_json)
        return
    if output is None or not data:
        raise typer.BadParameter("give --data and --output, or --list")
    expect_destination(output, "model", *MODEL, keep=data)
    if checkpoint and os.path.realpath(checkpoint) == os.path.realpath(output):
        raise OptionError("the checkpoint and the output are the same file")
    if head == "auto" and os.path.realpath(model) == os.path.realpath(output):
        # The file may hold the only copy of the old head.
        head = "keep"
    open_samples = partial(options.chosen_data, classes=classes, label_column=label_column)
    samples = open_samples(data, data_format, mean, deviation, resize, limit)
    held_out: object = None
    if validation is not None:
        try:
            held_out = float(validation)
        except ValueError:
            held_out = open_samples([Path(validation)], data_format, mean, deviation, resize)
    with progress("Training") as advance:

        def report(state: "Progress") -> None:
            advance((state.epoch - 1 + state.step / state.steps) / state.epochs)
            if state.step == state.steps and not as_json:
                measures = (f"{name} {value:.4g}" for name, value in state.measures.items())
                say("  ".join([f"epoch {state.epoch}/{state.epochs}", *measures]))

        result = roundel.train(
            model,
            samples,
            targets or None,
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            learning_rate=learning_rate,
            schedule=schedule,
            momentum=momentum,
            loss=loss,
            class_axis=class_axis or None,
            layers=options.chosen_layers(last, layer),
            head=head,
            validation=held_out,
            metrics=metric or None,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            shuffle=shuffle,
            seed=seed,
            threads=threads,
            engine=engine.value,
            progress=report,
        )
    result.save(output)
    settings = result.settings
    if as_json:
        summary = {"output": str(output), "settings": settings, "history": result.history}
        show_json(summary | classes_json(samples))
    else:
        show_classes(samples)
        how = f"by {settings['optimizer']} on {settings['loss']}"
        if settings["head"] != "keep":
            how += f", with a new head of {settings['head']} classes"
        say(f"Wrote {output}: {len(settings['layers'])} tensors trained {how}")


def _show_layers(model: Path, as_json: bool) -> None:
    from roundel.api.model import inlined_ir_of
    from roundel.training.weights.parameters import ModelWeights

    layers = ModelWeights(inlined_ir_of(model)).layers
    reports: list[dict[str, Any]] = [
        {
            "name": layer.name,
            "last": len(layers) - number,
            "weights": sum(parameter.value.size for parameter in layer.parameters),
            "tensors": [parameter.name for parameter in layer.parameters],
        }
        for number, layer in enumerate(layers)
    ]
    if as_json:
        show_json({"layers": reports})
    elif not reports:
        say("The model has no float weights to train.")
    else:
        rows = (
            (r["last"], r["name"], f"{r['weights']:,}", ", ".join(r["tensors"])) for r in reports
        )
        show_table([">--last", "Layer", ">Weights", "Tensors"], rows)
