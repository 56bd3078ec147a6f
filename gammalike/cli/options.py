"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path, typer.Argument(help="The configuration file.", show_default=False)]
Name = Annotated[str, typer.Argument(help="The source's name.", show_default=False)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in that folder.")]
ModelFile = Annotated[
    Path | None,
    typer.Option("--model", metavar="FILE", help="Start from an XML model, or the model in an earlier result."),
]
REFIT_HELP = "What is refitted at each position of a map."
Refit = Annotated[str, typer.Option(metavar="none|norms|all", help=REFIT_HELP)]
Indices = Annotated[
    list[float], typer.Option("--index", help="The test source's index. Repeat it for the best of several.")
]
SearchIndices = Annotated[
    list[float] | None,
    typer.Option("--index", help="A test index; repeat it for several.  [default: 1.5, 2.3 and 3.5]"),
]
CalibrationFile = Annotated[
    Path | None, typer.Option("--calibration", metavar="FILE", help="Reuse the calibration in an earlier result.")
]
Region = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="RA DEC RADIUS", help="Search only this circle, in degrees."),
]
StatisticName = Annotated[
    str | None, typer.Option(metavar="ts|evidence|plr", help="What the map shows.  [default: ts]")
]
Flux = Annotated[
    tuple[float, float] | None,
    typer.Option(
        metavar="LOW HIGH", help="The ends of the log-uniform prior on the flux.  [default: 1 to 1e7 photons]"
    ),
]
Counterparts = Annotated[
    list[str] | None,
    typer.Option(metavar="CATALOGUE", help="Where to look for counterparts.  [default: model.catalogs]"),
]
WithSystematics = Annotated[
    bool | None,
    typer.Option(
        "--systematics/--no-systematics",
        help="Learn the model's errors and allow for them, or take it as exact.  [default: model.systematics]",
        show_default=False,
    ),
]
WithReport = Annotated[bool, typer.Option("--report/--no-report", help="Write report.html.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the random numbers.")]
DiskRadius = Annotated[float | None, typer.Option("--disk", metavar="DEG", help="Test a disk of this radius.")]
GaussianSigma = Annotated[
    float | None, typer.Option("--gaussian", metavar="DEG", help="Test a Gaussian of this sigma.")
]
Confidence = Annotated[float, typer.Option(help="Of the upper limits.")]
AssumedIndex = Annotated[float | None, typer.Option(help="Assume a power law of this index.  [default: the model's]")]


def circle(region: tuple[float, float, float] | None) -> tuple[tuple[float, float], float] | None:
    return region and (region[:2], region[2])
