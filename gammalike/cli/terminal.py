"""Progress bars and printed tables."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from gammalike import progress


def show(*items: object) -> None:
    for item in items:
        typer.echo(str(item))


class _ToConsole(logging.Handler):
    def __init__(self, console: Any) -> None:
        super().__init__(logging.INFO)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def working(what: str) -> Iterator[None]:
    """Show the library's progress and notices on standard error. The bar appears only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, log = Console(stderr=True), logging.getLogger("gammalike")
    columns = (SpinnerColumn(), TextColumn(what), BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    handler = _ToConsole(console)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        # A total that is never reached keeps the clock running between steps.
        token = progress.listener.set(
            lambda label, done, total: bar.update(task, description=label, completed=done, total=total + 1e-3)
        )
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            yield
        finally:
            log.removeHandler(handler)
            progress.listener.reset(token)


def show_table(table: Any, title: str) -> None:
    """An astropy table, whole: on a narrow terminal lines wrap, and no digit is cut off."""
    typer.secho(f"\n{title}" if title else "", bold=True)
    if len(table):
        show(*table.pformat(max_lines=-1, max_width=-1, show_unit=False), "")


def show_sources(table: Any, title: str) -> None:
    """The main columns of a source table, numbered as in the plots, without those that hold nothing."""
    from gammalike.search.catalogue import SUMMARY_COLUMNS

    filled = [
        name
        for name in SUMMARY_COLUMNS
        if any(value != "" and not (isinstance(value, float) and math.isnan(value)) for value in table[name])
    ]
    shown = table[filled or ["name"]]
    shown.add_column(range(1, len(table) + 1), name="#", index=0)
    show_table(shown, title)


def show_side_by_side(name: str, chance: Any, evidence: Any, plr: Any) -> None:
    """The three statistics of one source, and then what each rests on."""
    from astropy.table import Table

    columns = {
        "TS": [f"{chance.ts:.2f}", f"{chance.scope} {chance.sigma:.2f}σ"],
        "ln B": [f"{evidence.log_bayes_factor:.2f} ± {evidence.error:.2f}", f"odds × {evidence.odds_text}"],
        f"PLR({plr.zeta:g})": [plr.probability_text, "null rejected" if plr.rejects() else "null not rejected"],
    }
    show_table(Table({f"   {title}   ": [f"  {cell}  " for cell in cells] for title, cells in columns.items()}), name)
    show(chance, "", evidence, "", *str(plr).splitlines()[:2], "")
