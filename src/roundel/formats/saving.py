"""Saves a model in the format that a path's suffix names."""

from pathlib import PurePath

from roundel.errors import OptionError
from roundel.files import PathLike, replacing
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.ir import Model


def save_model(
    model: Model, path: PathLike, *, weights: bool = False, external_buffers: bool = False
) -> None:
    suffix = PurePath(path).suffix[1:].upper()
    if suffix != "RECIPE" and suffix not in Dialect.__members__:
        raise OptionError(
            f"cannot tell which format to write from the name {path}",
            remedy="end it in .circle, .tflite or .recipe",
        )
    with replacing(path) as file:
        if suffix == "RECIPE":
            # Imported here because nothing else needs protobuf.
            from roundel.formats.recipe.writer import write_recipe

            write_recipe(file, model, weights=weights, external_buffers=external_buffers)
        else:
            file.writelines(file_pieces(model, Dialect[suffix], external_buffers=external_buffers))
