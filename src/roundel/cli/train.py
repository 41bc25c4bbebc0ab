import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundel.cli import options
from roundel.cli.console import progress, say, show_json, show_table
from roundel.errors import FileError, OptionError

if TYPE_CHECKING:
    from roundel.training.fitting import Progress


def _option(kind: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=kind, help=text, **more)


BatchSize = Annotated[int | None, _option("N", "The samples in a step.", "--batch-size", min=1)]
Optimizer = Annotated[str | None, _option("NAME", "adam (the default) or sgd.", "--optimizer")]
Momentum = Annotated[float | None, _option("M", "That of sgd, such as 0.9.", "--momentum")]
Loss = Annotated[
    str | None,
    _option(
        "NAME",
        "mse, mae, or cross-entropy: categorical, sparse or binary. By default, what suits. "
        "With commas, one for each output.",
        "--loss",
    ),
]
Last = Annotated[int | None, _option("N", "Train only the last N layers.", "--last", min=1)]
Layers = Annotated[
    list[str] | None,
    _option("NAME", "Train only this layer or tensor. May be repeated, and hold *.", "--layer"),
]


def chosen_layers(last: int | None, names: list[str] | None) -> int | list[str] | None:
    if last and names:
        raise typer.BadParameter("give --last or --layer, but not both")
    return last or names or None


def train(
    model: options.ModelPath,
    output: Annotated[
        Path | None, _option("FILE", "The trained model: .circle or .tflite.", "--output", "-o")
    ] = None,
    data: options.DataPaths = None,
    targets: Annotated[
        list[Path] | None,
        _option("FILE", "A .npy file for each output, if the data has no `y`.", "--targets"),
    ] = None,
    validation: Annotated[
        str | None,
        _option(
            "PATH|SHARE", "Data to judge each epoch by, or a share such as 0.2.", "--validation"
        ),
    ] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the data.", "--epochs", min=1)] = None,
    batch_size: BatchSize = None,
    optimizer: Optimizer = None,
    learning_rate: Annotated[
        float | None, _option("RATE", "0.001 by default.", "--learning-rate", "--lr")
    ] = None,
    schedule: Annotated[
        str | None, _option("NAME", "How the rate falls: constant or cosine.", "--schedule")
    ] = None,
    momentum: Momentum = None,
    loss: Loss = None,
    last: Last = None,
    layer: Layers = None,
    metric: Annotated[
        list[str] | None,
        _option("NAME", "accuracy, mse, mae or categorical. May be repeated.", "--metric"),
    ] = None,
    checkpoint: Annotated[
        Path | None, _option("FILE", "Keep the run here, and go on from it.", "--checkpoint")
    ] = None,
    checkpoint_every: Annotated[
        int | None, _option("N", "The steps between checkpoints.", "--checkpoint-every", min=1)
    ] = None,
    shuffle: Annotated[
        bool, typer.Option(help="Take the samples in a new order each epoch.")
    ] = True,
    seed: Annotated[int, _option("N", "Decides that order.", "--seed", min=0)] = 0,
    threads: Annotated[int, _option("N", "The most threads to use.", "--threads", min=1)] = 1,
    data_format: options.DataFormat = None,
    mean: options.DataMean = None,
    deviation: options.DataDeviation = None,
    resize: options.DataResize = None,
    limit: options.DataLimit = None,
    list_layers: Annotated[
        bool, typer.Option("--list", help="Only show the layers that can be trained.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a model's float weights, all or some.

    Settings that are not given come from the model's CIRCLE_TRAINING metadata, if it has that.

    Example: roundel train model.tflite --data samples.npz --epochs 10 --last 1 -o tuned.tflite
    """
    import roundel

    if list_layers:
        _show_layers(model, as_json)
        return
    if output is None or not data:
        raise typer.BadParameter("give --data and --output, or --list")
    _expect_writable(output, checkpoint)
    held_out: object = None
    if validation is not None:
        try:
            held_out = float(validation)
        except ValueError:
            held_out = options.chosen_data([Path(validation)], data_format, mean, deviation, resize)
    with progress("Training") as advance:

        def report(now: "Progress") -> None:
            advance((now.epoch - 1 + now.step / now.steps) / now.epochs)
            if now.step == now.steps and not as_json:
                measures = (f"{name} {value:.4g}" for name, value in now.measures.items())
                say("  ".join([f"epoch {now.epoch}/{now.epochs}", *measures]))

        result = roundel.train(
            model,
            options.chosen_data(data, data_format, mean, deviation, resize, limit),
            targets or None,
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            learning_rate=learning_rate,
            schedule=schedule,
            momentum=momentum,
            loss=loss,
            layers=chosen_layers(last, layer),
            validation=held_out,
            metrics=metric or None,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            shuffle=shuffle,
            seed=seed,
            threads=threads,
            progress=report,
        )
    result.save(output)
    settings = result.settings
    if as_json:
        show_json({"output": str(output), "settings": settings, "history": result.history})
    else:
        how = f"by {settings['optimizer']} on {settings['loss']}"
        say(f"Wrote {output}: {len(settings['layers'])} tensors trained {how}")


def _expect_writable(output: Path, checkpoint: Path | None) -> None:
    """Before the long work, not after it."""
    if output.suffix.lower() not in (".circle", ".tflite"):
        raise OptionError(
            f"cannot write the model to {output}", remedy="end its name in .circle or .tflite"
        )
    if not os.path.isdir(output.parent):  # noqa: PTH112 (Path raises for too long a name)
        raise FileError(f"cannot write {output}: there is no folder {output.parent}")
    if checkpoint and os.path.realpath(checkpoint) == os.path.realpath(output):
        raise OptionError("the checkpoint and the output are the same file")


def _show_layers(model: Path, as_json: bool) -> None:
    from roundel.api.model import ir_of
    from roundel.training.parameters import Weights

    layers = Weights(ir_of(model)).layers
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
