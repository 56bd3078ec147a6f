"""The program: its groups of commands, and its exit codes."""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer

import gammalike as gl
from gammalike.cli import measuring, modelling, searching, surveys
from gammalike.cli.scripting import offer_json
from gammalike.cli.terminal import show
from gammalike.errors import InputError, PieceError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for group in (searching.app, surveys.app, modelling.app, measuring.app):
    offer_json(group)
    app.add_typer(group)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"gammalike {gl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find gamma-ray sources in Fermi-LAT data."""


def main() -> None:
    """Exit codes: 0 done, 2 bad input, 1 anything else."""
    # Importing the numerical libraries makes many objects and no garbage; collecting less saves a tenth of a run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # A batch queue stops a job this way, and scratch files and workers should go with it.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="gammalike")
    except (InputError, OSError, PieceError, MemoryError) as error:
        typer.echo(f"Error: {str(error) or 'Out of memory.'}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
