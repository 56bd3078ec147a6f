"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

import gammalike as gl
from gammalike.cli.outputs import Outputs
from gammalike.cli.terminal import show, show_sources, show_table, working
from gammalike.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Config = Annotated[Path, typer.Argument(help="The configuration file.", show_default=False)]
Name = Annotated[str, typer.Argument(help="The source's name.", show_default=False)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in that folder.")]
ModelFile = Annotated[
    Path | None,
    typer.Option("--model", metavar="FILE", help="Start from the model in an earlier result, such as sources.fits."),
]
Refit = Annotated[str, typer.Option(metavar="none|norms|all", help="What is refitted at each position of a map.")]
Indices = Annotated[
    list[float], typer.Option("--index", help="The test source's index. Repeat it for the best of several.")
]
Region = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="RA DEC RADIUS", help="Search only this circle, in degrees."),
]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the random numbers.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"gammalike {gl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find gamma-ray sources in Fermi-LAT data."""


@app.command()
def demo(output: Output = Path("gammalike-demo"), seed: Seed = 1, overwrite: Overwrite = False) -> None:
    """Simulate a field, search it, and compare with what was put in."""
    outputs = Outputs(output, _SEARCH_FILES, overwrite)
    with working("Simulating and searching a field on the Galactic ridge"):
        from gammalike.search.demo import compare_with_truth

        data, model, truth = gl.demo_field(seed)
        found = gl.find_sources(data, model, seed=seed)
        outputs.save(found, found.ts_map, found.plot)
    show(data.components[0])
    show_sources(found.table, f"{len(found.table)} sources with TS above {found.min_ts:g}")
    show_table(compare_with_truth(found.table, truth), "What was put in, and what was found")
    show(outputs)


@app.command()
def find(
    config: Config,
    output: Output = Path("gammalike-find"),
    min_ts: Annotated[float, typer.Option(help="The lowest TS to keep.")] = 25.0,
    indices: Indices = [1.5, 2.3, 3.5],  # noqa: B006
    refit: Refit = "norms",
    region: Region = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Search for the point sources that the model lacks."""
    outputs = Outputs(output, _SEARCH_FILES, overwrite)
    with working("Searching"):
        data, model = _load(config, model_file)
        found = gl.find_sources(
            data, model, min_ts=min_ts, index=indices, refit=refit, region=_circle(region), seed=seed
        )
        outputs.save(found, found.ts_map, found.plot)
    show_sources(found.table, f"{len(found.table)} new sources with TS above {min_ts:g}")
    show(*(f"Flag: {flag}" for flag in found.flags), outputs)


@app.command()
def fit(
    config: Config, output: Output = Path("gammalike-fit"), model_file: ModelFile = None, overwrite: Overwrite = False
) -> None:
    """Fit the model's free parameters."""
    outputs = Outputs(output, ["fit.fits"], overwrite)
    with working("Fitting"):
        result = gl.fit(*_load(config, model_file))
        outputs.save(result)
    show_sources(result.table, result.status)
    show(*result.model.backgrounds, *(f"Flag: {flag}" for flag in result.flags), outputs)


@app.command()
def tsmap(
    config: Config,
    output: Output = Path("gammalike-tsmap"),
    indices: Indices = [2.0],  # noqa: B006
    refit: Refit = "norms",
    region: Region = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Map the TS of one more point source."""
    outputs = Outputs(output, ["tsmap.fits", "tsmap.png"], overwrite)
    with working("Mapping"):
        result = gl.ts_map(*_load(config, model_file), index=indices, refit=refit, region=_circle(region))
        outputs.save(result, result.plot)
    show(result)
    show_table(result.peaks()[:10], "The highest peaks")
    show(outputs)


@app.command()
def localize(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-localize"),
    radius: Annotated[float | None, typer.Option(help="How far to look, in degrees.  [default: 0.5 or more]")] = None,
    systematic: Annotated[float, typer.Option(help="A 95% radius to add in quadrature, in degrees.")] = 0.0,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a source's best position and its error ellipses."""
    outputs = Outputs(output, ["localization.fits", "localization.png"], overwrite)
    with working("Localising"):
        result = gl.localize(*_load(config, model_file), name, radius=radius, systematic=systematic)
        outputs.save(result, result.plot)
    show_sources(result.table, "")
    show(result, outputs)


@app.command()
def simulate(
    config: Config,
    output: Output = Path("gammalike-simulate"),
    seed: Seed = 1,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw counts from the model, and write a configuration that analyses them."""
    outputs = Outputs(output, ["dataset.fits", "model.fits", "config.yaml"], overwrite)
    with working("Simulating"):
        data, model = _load(config, model_file)
        simulated = gl.simulate(data, model, seed=seed)
        text = f"# Simulated with seed {seed}. To start from the true model, add --model model.fits.\n"
        text += "data:\n  dataset: dataset.fits\n"
        outputs.save(simulated, model, text)
    show(simulated, outputs)


_SEARCH_FILES = ["sources.fits", "tsmap.fits", "tsmap.png"]


def _load(config: Path, model_file: Path | None) -> "tuple[gl.Dataset, gl.Model]":
    data, model = gl.load(config)
    if model_file is None:
        return data, model
    saved = gl.read(model_file)
    if not isinstance(model := getattr(saved, "model", saved), gl.Model):
        raise InputError(f"{model_file} holds a {saved.kind}, which has no model.")
    return data, model


def _circle(region: tuple[float, float, float] | None) -> tuple[tuple[float, float], float] | None:
    return region and (region[:2], region[2])


def main() -> None:
    """Exit codes: 0 done, 2 bad input, 1 anything else."""
    # Importing the numerical libraries makes many objects and no garbage; collecting less saves a tenth of a run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="gammalike")
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
