"""The `roundel` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

from roundel import __version__
from roundel.cli import (
    bench,
    convert,
    demo,
    diff,
    edit,
    export,
    generate,
    inspect,
    onecc,
    optimize,
    pack,
    partition,
    quantize,
    run,
    train,
)
from roundel.cli.console import complain, warn
from roundel.errors import RoundelError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    inspect.inspect,
    run.run,
    generate.generate,
    bench.bench,
    convert.convert,
    optimize.optimize,
    quantize.quantize,
    diff.diff,
    train.train,
    export.export,
    edit.edit,
    partition.partition,
    pack.pack,
):
    app.command()(command)
app.command(context_settings=onecc.SETTINGS)(onecc.onecc)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"roundel {__version__}")
        raise typer.Exit


@app.callback()
def roundel(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile and run TFLite and Circle models.

    Example: roundel bench model.tflite --against litert
    """


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: warn(message)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="roundel")
    except RoundelError as error:
        complain(error)
        sys.exit(1)
    except MemoryError:
        complain("there is not enough free memory for this model and its data")
        sys.exit(1)
