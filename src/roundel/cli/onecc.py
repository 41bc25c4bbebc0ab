"""The `onecc` command runs ONE's configuration files, workflows and tools."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from roundel import __version__
from roundel.cli.console import progress, say, show_error

#: What follows a command's name is that command's own, `--` and `--help` included.
SETTINGS = {"allow_interspersed_args": False}


def onecc(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="COMMAND",
            help="import tflite|onnx|pytorch|tf|bcq, optimize, quantize, pack, partition, "
            "codegen, profile, infer or create-quant-dataset. Each has its own --help.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-C", metavar="FILE", help="Run the steps of a .cfg file."),
    ] = None,
    workflow: Annotated[
        Path | None,
        typer.Option("--workflow", "-W", metavar="FILE", help="Run a workflow's JSON file."),
    ] = None,
    preset: Annotated[
        str | None, typer.Option("-O", metavar="NAME", help="A preset of passes, as in -O1.")
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option("--backend", "-b", metavar="NAME", help="Run only this backend."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--target", "-T", metavar="NAME", help="The target to pass to the backends."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-V", help="Show the logs.")] = False,
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
) -> None:
    """Run ONE's configuration files, workflows and commands.

    Example: roundel onecc -C model.cfg -O1
    """
    if version:
        say(f"roundel {__version__}")
        return
    if sum(map(bool, (arguments, config, workflow))) != 1:
        raise typer.BadParameter("give one of -C FILE, -W FILE and a command")
    from roundel.compat.onecc.arguments import UsageError, plan_command
    from roundel.compat.onecc.launchers import Launcher
    from roundel.compat.onecc.plan import Overrides, plan_configuration
    from roundel.compat.onecc.workflow import plan_workflows

    overrides = Overrides(None if preset is None else f"O{preset}", backend, target, verbose)
    if config:
        steps = plan_configuration(config, overrides)
    elif workflow:
        steps = plan_workflows(workflow, overrides)
    else:
        try:
            steps = [plan_command(arguments or (), overrides)]
        except UsageError as error:
            show_error(error)
            raise typer.Exit(2) from error
    for step in steps:
        # A vendor's program has the terminal to itself.
        quiet = nullcontext(lambda done: None)
        with quiet if isinstance(step.tool, Launcher) else progress(step.tool.name) as advance:
            lines = step.run(advance)
        for line in lines:
            say(line)
