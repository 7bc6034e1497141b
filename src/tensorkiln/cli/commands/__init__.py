"""Gathers the commands into one application."""

from typing import Annotated

import typer

import tensorkiln
from tensorkiln.cli.commands import building, caching, exporting, generating, running, tuning
from tensorkiln.cli.terminal import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"tensorkiln {tensorkiln.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile ONNX models to fast native code, and run them."""


for _command in (
    building.compile,
    running.run,
    generating.generate,
    running.bench,
    running.profile,
    building.inspect,
    tuning.tune,
    tuning.validate,
    exporting.export,
    caching.cache,
):
    app.command()(_command)
