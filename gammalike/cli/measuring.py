"""The commands that measure what a search has found."""

from pathlib import Path
from typing import Annotated

import typer

import gammalike as gl
from gammalike.cli.options import (
    AssumedIndex,
    Confidence,
    Config,
    ModelFile,
    Name,
    Output,
    Overwrite,
    Region,
    Scheduler,
    Seed,
    WithSystematics,
    circle,
)
from gammalike.cli.outputs import Outputs
from gammalike.cli.terminal import show, show_table, working
from gammalike.errors import InputError

app = typer.Typer()

TestIndex = Annotated[float, typer.Option(help="The test source's index.")]
Norms = Annotated[str, typer.Option(metavar="norms|none", help="What is refitted along with the source.")]


@app.command()
def limit(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-limit"),
    confidence: Confidence = 0.95,
    index: AssumedIndex = None,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a source's flux with asymmetric errors, and its upper limit."""
    outputs = Outputs(output, ["limit.fits", "limit.png"], overwrite)
    with working("Profiling"):
        result = gl.upper_limit(
            *gl.load(config, model=model_file), name, confidence=confidence, index=index, systematics=systematics
        )
        outputs.save(result, result.plot)
    show(result, outputs)


@app.command()
def limitmap(
    config: Config,
    output: Output = Path("gammalike-limitmap"),
    confidence: Confidence = 0.95,
    min_ts: Annotated[float, typer.Option(help="The TS that counts as a detection.")] = 25.0,
    index: TestIndex = 2.0,
    refit: Norms = "norms",
    region: Region = None,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Map the upper limit on one more point source, and the flux that would be detected."""
    outputs = Outputs(output, ["limits.fits", "limits.png", "sensitivity.fits", "sensitivity.png"], overwrite)
    with working("Mapping"):
        field = gl.load(config, model=model_file)
        limits = gl.limit_map(
            *field, confidence=confidence, index=index, refit=refit, region=circle(region), systematics=systematics
        )
        sensitivity = gl.sensitivity_map(
            *field, ts=min_ts, index=index, refit=refit, region=circle(region), systematics=systematics
        )
        outputs.save(limits, limits.plot, sensitivity, sensitivity.plot)
    show(limits, sensitivity, outputs)


@app.command()
def sed(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-sed"),
    edges: Annotated[
        list[float] | None, typer.Option("--edge", metavar="MEV", help="A band's edge; repeat it.")
    ] = None,
    per_decade: Annotated[float, typer.Option(help="Or about how many bands to a decade.")] = 2.0,
    index: AssumedIndex = None,
    refit: Norms = "norms",
    confidence: Confidence = 0.95,
    curvature: Annotated[bool, typer.Option(help="Test a log-parabola against a power law.")] = True,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Measure a source's flux in bands of energy, and test its spectrum for curvature."""
    outputs = Outputs(output, ["sed.fits", "sed.png", *["curvature.fits"] * curvature], overwrite)
    with working("Measuring the spectrum"):
        field = *gl.load(config, model=model_file), name
        result = gl.sed(
            *field,
            edges=edges or None,
            per_decade=per_decade,
            index=index,
            refit=refit,
            confidence=confidence,
            systematics=systematics,
        )
        tests = [gl.curvature(*field, seed=seed, systematics=systematics)] if curvature else []
        outputs.save(result, result.plot, *tests)
    show(result, *(f"Curvature: {test}" for test in tests), outputs)


@app.command()
def extension(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-extension"),
    shape: Annotated[str, typer.Option(metavar="disk|gaussian", help="The extended source's shape.")] = "disk",
    max_radius: Annotated[float | None, typer.Option(metavar="DEG", help="The largest radius or sigma.")] = None,
    confidence: Confidence = 0.95,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Test whether a source is extended, and measure or limit its size."""
    outputs = Outputs(output, ["extension.fits", "extension.png"], overwrite)
    with working("Measuring the size"):
        field = gl.load(config, model=model_file)
        result = gl.extension(
            *field, name, shape=shape, max_radius=max_radius, confidence=confidence, seed=seed, systematics=systematics
        )
        outputs.save(result, result.plot)
    show(result, outputs)


@app.command()
def lightcurve(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-lightcurve"),
    days: Annotated[float | None, typer.Option(help="The length of each time bin.")] = None,
    bins: Annotated[int | None, typer.Option(help="Or their number.  [default: 20]")] = None,
    edges: Annotated[
        list[str] | None, typer.Option("--edge", metavar="TIME", help="Or an edge as MET, MJD or ISO date; repeat it.")
    ] = None,
    index: AssumedIndex = None,
    refit: Annotated[
        str, typer.Option(metavar="norms|sources|none", help="Which other normalisations are refitted in each bin.")
    ] = "norms",
    confidence: Confidence = 0.95,
    scheduler: Scheduler = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Measure a source's flux in bins of time, test for variability and search for a flare."""
    if (days is not None) + (bins is not None) + bool(edges) > 1:
        raise InputError("Give only one of --days, --bins and --edge.")
    outputs = Outputs(output, ["lightcurve.fits", "lightcurve.png"], overwrite)
    with working("Making the light curve"):
        field, step = gl.load(config, model=model_file), None if days is None else 86400 * days
        result = gl.light_curve(
            *field,
            name,
            step=step,
            bins=edges or bins,
            index=index,
            refit=refit,
            confidence=confidence,
            scheduler=scheduler,
            seed=seed,
        )
        outputs.save(result, result.plot)
    show(result, outputs)


@app.command()
def residuals(
    config: Config,
    output: Output = Path("gammalike-residuals"),
    index: TestIndex = 2.0,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Fit the model, and compare it with the counts in energy and on the sky."""
    outputs = Outputs(output, ["residuals.fits", "residuals.png", "counts.png"], overwrite)
    with working("Comparing"):
        result = gl.goodness_of_fit(*gl.load(config, model=model_file), index=index, seed=seed)
        outputs.save(result, result.plot, result.plot_spectrum)
    show(result)
    show_table(result.peaks()[:10], "The largest excesses and deficits beyond 3σ")
    show(outputs)


@app.command()
def weights(
    config: Config,
    output: Output = Path("gammalike-weights"),
    systematic: Annotated[float, typer.Option(help="The relative error of the diffuse model.")] = 0.03,
    overwrite: Overwrite = False,
) -> None:
    """Compute likelihood weights. To analyse with them, set gtlike.systematic."""
    outputs = Outputs(output, ["weights.fits", "weights.png"], overwrite)
    with working("Weighting"):
        result = gl.likelihood_weights(gl.load(config)[0], systematic)
        outputs.save(result, result.plot)
    show(result, outputs)


@app.command()
def photons(
    config: Config,
    names: Annotated[list[str] | None, typer.Argument(help="The sources; by default all.", show_default=False)] = None,
    output: Output = Path("gammalike-photons"),
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Give each photon its chance of coming from each source."""
    outputs = Outputs(output, ["photons.fits", "photons.png"], overwrite)
    with working("Sharing out the photons"):
        result = gl.photon_probabilities(*gl.load(config, model=model_file), *names or ())
        outputs.save(result, result.plot)
    show(result, outputs)
