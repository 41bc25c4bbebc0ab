"""The public names. `docs/api.md` lists them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from roundel import ir
from roundel.api.model import Model, as_path, ir_of, load, source_of
from roundel.files import PathLike
from roundel.runtime import session

__all__ = ["Model", "Session", "load", "optimize", "pack", "partition", "register_operator"]


def pack(
    models: Model | PathLike | Iterable[Model | PathLike],
    path: PathLike,
    *,
    connections: Iterable[tuple[str, str]] = (),
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
) -> None:
    """Writes an nnpackage: a zip archive if the path ends in `.zip`, and otherwise a folder.

    A connection is an output and the input that it feeds, each as "MODEL:SUBGRAPH:POSITION".
    `inputs` and `outputs` default to the ends that are not connected.
    """
    from roundel.formats.package.manifest import End
    from roundel.formats.package.writer import write_package

    listed = models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    write_package(
        [source_of(model) for model in listed],
        as_path(path, "a path"),
        connections=[End.parse_pair(pair) for pair in connections],
        inputs=[End.parse(end) for end in inputs],
        outputs=[End.parse(end) for end in outputs],
    )


def optimize(
    model: Model | PathLike,
    passes: Iterable[str] | None = None,
    *,
    verify: bool | Iterable[Sequence[ir.Array]] = False,
) -> Model:
    """A new model, rewritten by the named passes or by the default pipeline.

    `verify` is true to compare results on random inputs, or holds a list of inputs for each run.
    """
    from roundel.analysis import optimization

    original = ir_of(model)
    names = [passes] if isinstance(passes, str) else passes
    samples = () if isinstance(verify, bool) else verify
    result = optimization.optimize(original, names, verify=verify is not False, samples=samples)
    return Model(result.model)


def partition(
    model: Model | PathLike,
    part_file: PathLike,
    folder: PathLike | None = None,
    *,
    backends: str | Iterable[str] | None = None,
    default: str | None = None,
) -> Path:
    """Writes a model's parts and their connection files, by default beside the model.

    Returns the path of the `.conn.json` file, which loads as the parts joined. `backends` and
    `default` take the place of those in the `.part` file.
    """
    from roundel.api.partitioning import write_partition

    table = as_path(part_file, "the path of a .part file")
    folder = None if folder is None else as_path(folder, "a folder")
    return write_partition(source_of(model), table, folder, backends, default).path


class Session(session.Session):
    """A model made ready to run, by machine code compiled for it or by the reference."""

    def __init__(
        self,
        model: Model | PathLike,
        threads: int = 1,
        *,
        engine: str = "native",
        target: str | None = None,
        float_io: bool = False,
        signature: str | None = None,
        bf16: bool = False,
    ) -> None:
        super().__init__(
            source_of(model),
            threads=threads,
            engine=engine,
            target=target,
            float_io=float_io,
            signature=signature,
            bf16=bf16,
        )


def register_operator(code: str, function: Callable[..., Any], *, options: bool = True) -> None:
    """Defines a custom operator for every session in this process.

    The function takes an array for each input, then the custom options as keywords unless
    `options` is false. It returns an array, or a tuple of them.
    """
    from roundel.ops import user

    user.register(code, function, options=options)
