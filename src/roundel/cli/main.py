"""Defines the `roundel` command, and turns errors into one line and an exit status."""

import io
import sys
import warnings
from collections.abc import Callable
from inspect import cleandoc
from typing import Annotated

import typer

from roundel import __version__
from roundel.cli import (
    bench,
    convert,
    demo,
    deploy,
    diff,
    edit,
    export,
    inspect,
    onecc,
    optimize,
    pack,
    partition,
    quantize,
    run,
    train,
)
from roundel.cli.console import show_error, warn
from roundel.cli.language import chat, generate
from roundel.errors import RoundelError

_FAILURE = 1


def _help(command: Callable[..., None]) -> str:
    """Returns a command's help, with its examples marked as not to be wrapped."""
    return cleandoc(command.__doc__ or "").replace("\nExample:", "\n\b\nExample:")


def _show_version(requested: bool) -> None:
    if requested:
        print(f"roundel {__version__}")
        raise typer.Exit


def roundel(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile, quantize, run and export TFLite, Circle and ONNX models.

    Example: roundel bench model.tflite --against litert
    """


app = typer.Typer(
    callback=roundel,
    help=_help(roundel),
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
for command in (
    demo.demo,
    inspect.inspect,
    run.run,
    generate.generate,
    chat.chat,
    bench.bench,
    convert.convert,
    optimize.optimize,
    quantize.quantize,
    diff.diff,
    train.train,
    deploy.compile,
    deploy.sdk,
    export.export,
    edit.edit,
    partition.partition,
    pack.pack,
):
    app.command(help=_help(command))(command)
app.command(help=_help(onecc.onecc), context_settings=onecc.SETTINGS)(onecc.onecc)


def _usage_problem(error: typer.TyperException) -> str:
    problem = error.format_message().removeprefix("Invalid value: ").rstrip(".")
    if problem.startswith("Got unexpected extra argument"):
        problem += "; put quotes round text, and commas between numbers"
    if problem.endswith("?"):
        return problem
    context = getattr(error, "ctx", None)
    return f"{problem}; see {context.command_path if context else 'roundel'} --help"


def _run(arguments: list[str]) -> int:
    try:
        # Given explicit arguments, Typer leaves a * or a % in a prompt alone on Windows too.
        status = app(arguments or ["--help"], prog_name="roundel", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except typer.TyperException as error:
        show_error(_usage_problem(error))
        return error.exit_code
    except RoundelError as error:
        show_error(error)
    except MemoryError:
        show_error("there is not enough free memory for this model and its data")
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            show_error(f"{error.filename or 'cannot write'}: {error.strerror or error}")
        # Python would try again at exit to write what standard output has refused.
        sys.stdout = io.StringIO()
    return _FAILURE


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: warn(message)
    # It is None if it was closed, or under pythonw.
    sys.stdout = sys.stdout or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_run(sys.argv[1:]))
