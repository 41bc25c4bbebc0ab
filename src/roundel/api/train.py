"""Implements `roundel.train`, from reading the data to running the training loop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from numbers import Real
from typing import Any, NamedTuple

from roundel.api.model import AnyModel, Model, as_path, inlined_ir_of
from roundel.data import Data, as_validation
from roundel.errors import OptionError, located
from roundel.files import PathLike
from roundel.options import real_number, whole_number
from roundel.training.examples import Examples
from roundel.training.fitting import Progress, TrainingLoop
from roundel.training.metrics import ACCURACY, METRICS
from roundel.training.new_head import fit_head, parse_head
from roundel.training.reading import read_examples
from roundel.training.settings import CROSS_ENTROPIES, Settings, choice
from roundel.training.targets import infer_objectives, prepare_targets
from roundel.training.trainer import Trainer


class Training(NamedTuple):
    """The result of `train`: the trained model, its history and the settings used."""

    model: Model
    #: For each epoch: `loss`, each metric, and the same again as `validation_loss` and so on.
    history: list[dict[str, float]]
    #: The resolved settings, with the names of the trained tensors as `layers`, and as `head`
    #: either "keep" or the number of classes of a new one.
    settings: dict[str, Any]

    def save(self, path: PathLike) -> None:
        """Writes `.circle`, `.tflite` or `.recipe`, each with the trained weights."""
        self.model.save(path, weights=True)


def train(
    model: AnyModel,
    data: object,
    targets: object = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    loss: str | Sequence[str] | None = None,
    layers: int | str | Iterable[str] | None = None,
    head: str | int = "auto",
    validation: object = None,
    metrics: str | Iterable[str] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: Callable[[Progress], object] | None = None,
    threads: int = 1,
    engine: str = "native",
    **more: Any,
) -> Training:
    """Trains a model's float weights. `docs/training.md` lists the settings, including `more`.

    `layers` is how many of the last layers to train, or their names. `validation` is more data, or
    the fraction of `data` to hold out. Training resumes from `checkpoint`, if that file exists.
    `head` is "keep", "new" or the number of classes of a new last layer. With "auto", the model
    gets a new one, and warns of it, only if its own cannot hold the data's classes.
    """
    original = inlined_ir_of(model)
    explicit = {
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "loss": loss,
        "layers": layers,
    }
    settings = Settings.of(original, {**explicit, **more})
    listed = [metrics] if isinstance(metrics, str) else metrics or ()
    names = list(dict.fromkeys(choice("metric", name, METRICS) for name in listed))
    if checkpoint_every is not None:
        whole_number("checkpoint_every", checkpoint_every, 1)
        if checkpoint is None:
            raise OptionError("checkpoint_every is given, but no checkpoint")
    data = data if isinstance(data, Data) else Data(data)
    network, examples, new_classes = fit_head(original, parse_head(head), settings, data, targets)
    settings = infer_objectives(examples, network, settings)
    examples = prepare_targets(examples, network, settings)
    held_out: Examples | None = None
    if isinstance(validation, Real):
        if fraction := real_number("the validation fraction", validation, 0, 1, below=True):
            examples, held_out = examples.split(fraction, settings.seed)
    elif validation is not None:
        with located("validation"):
            validation = as_validation(validation, data)
            held_out = prepare_targets(read_examples(network, validation), network, settings)
    if metrics is None and set(settings.losses(len(network.outputs))) & set(CROSS_ENTROPIES):
        names = [ACCURACY]
    trainer = Trainer(network, settings, threads=threads, engine=engine)
    loop = TrainingLoop(trainer, examples, held_out, names)
    if checkpoint is not None:
        loop.keep_checkpoints(as_path(checkpoint, "the path of a checkpoint"), checkpoint_every)
    loop.run(progress)
    resolved = asdict(settings) | {"layers": trainer.trained, "head": new_classes or "keep"}
    return Training(Model(trainer.model()), loop.position.history, resolved)
