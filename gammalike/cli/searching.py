"""The commands that find sources and test them. Each imports what it needs as it runs, so --help is instant."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import gammalike as gl
from gammalike.cli.options import (
    REFIT_HELP,
    CalibrationFile,
    Config,
    Counterparts,
    DiskRadius,
    Flux,
    GaussianSigma,
    Indices,
    ModelFile,
    Name,
    Output,
    Overwrite,
    Refit,
    Region,
    Scheduler,
    SearchIndices,
    Seed,
    StatisticName,
    WithReport,
    WithSystematics,
    circle,
)
from gammalike.cli.outputs import Outputs, SearchOutputs
from gammalike.cli.terminal import show, show_side_by_side, show_sources, show_table, working
from gammalike.errors import InputError

app = typer.Typer()


@app.command()
def demo(
    output: Output = Path("gammalike-demo"), report: WithReport = True, seed: Seed = 1, overwrite: Overwrite = False
) -> None:
    """Simulate a field, search it, and compare with what was put in."""
    outputs = SearchOutputs(output, overwrite, report=report)
    with working("Simulating and searching a field on the Galactic ridge"):
        from gammalike.search.demo import compare_with_truth

        data, model, truth = gl.demo_field(seed)
        found = gl.find_sources(data, model, seed=seed)
        outputs.save_search(found, data, None)
    show(data.components[0])
    show_sources(found.table, found.status)
    show_table(compare_with_truth(found.table, truth), "What was put in, and what was found")
    show(outputs)


@app.command()
def find(
    config: Config,
    output: Output = Path("gammalike-find"),
    min_ts: Annotated[float | None, typer.Option(help="The lowest TS to keep.  [default: 25]")] = None,
    false_alarm: Annotated[
        float | None, typer.Option(help="In place of --min-ts: the chance of any source in a field that has none.")
    ] = None,
    indices: SearchIndices = None,
    refit: Annotated[str | None, typer.Option(metavar="none|norms|all", help=f"{REFIT_HELP}  [default: norms]")] = None,
    region: Region = None,
    statistic: StatisticName = None,
    flux: Flux = None,
    calibration_file: CalibrationFile = None,
    significance: Annotated[bool, typer.Option(help="Give each source its global p-value, evidence and PLR.")] = True,
    counterparts: Counterparts = None,
    report: WithReport = True,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Search for the sources that the model lacks."""
    outputs = SearchOutputs(output, overwrite, report=report)
    with working("Searching"):
        data, model = gl.load(config, model=model_file)
        found = gl.find_sources(
            data,
            model,
            min_ts=min_ts,
            false_alarm=false_alarm,
            index=indices or None,
            refit=refit,
            region=circle(region),
            statistic=statistic,
            flux=flux,
            calibration=_calibration(calibration_file),
            significance=significance,
            counterparts=counterparts or None,
            seed=seed,
            systematics=systematics,
        )
        outputs.save_search(found, data, config)
    show_sources(found.table, found.status)
    show(*found.notes, *(f"Flag: {flag}" for flag in found.flags), outputs)


@app.command()
def significance(
    config: Config,
    name: Name,
    output: Output = Path("gammalike-significance"),
    method: Annotated[
        str, typer.Option(metavar="auto|wilks|chernoff|simulation|catalog", help="Force a method.")
    ] = "auto",
    precision: Annotated[float, typer.Option(help="The relative error of a simulated p-value.")] = 0.1,
    flux: Flux = None,
    radius: Annotated[
        float | None, typer.Option(help="For the evidence and the PLR, the position is uniform within so many degrees.")
    ] = None,
    calibration_file: CalibrationFile = None,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Give a source's TS with a p-value that is valid for it, its evidence and its PLR."""
    outputs = Outputs(output, ["significance.fits", "evidence.fits", "plr.fits", "plr.png"], overwrite)
    with working("Testing"):
        calibration, (data, model) = _calibration(calibration_file), gl.load(config, model=model_file)
        evidence = gl.evidence(data, model, name, flux=flux, radius=radius, seed=seed, systematics=systematics)
        result = gl.source_significance(
            data,
            model,
            name,
            method=method,
            precision=precision,
            calibration=calibration,
            seed=seed,
            systematics=systematics,
        )
        plr = gl.plr(data, model, name, flux=flux, radius=radius, seed=seed, systematics=systematics)
        outputs.save(result, evidence, plr, plr.plot)
    show_side_by_side(name, result, evidence, plr)
    show(outputs)


@app.command()
def calibrate(
    config: Config,
    output: Output = Path("gammalike-calibrate"),
    indices: SearchIndices = None,
    refit: Refit = "norms",
    region: Region = None,
    disk: DiskRadius = None,
    gaussian: GaussianSigma = None,
    statistic: StatisticName = None,
    flux: Flux = None,
    method: Annotated[str, typer.Option(metavar="importance|plain", help="How to simulate.")] = "importance",
    precision: Annotated[float | None, typer.Option(help="Stop at this relative error in p.  [default: 0.1]")] = None,
    simulations: Annotated[int | None, typer.Option(help="How many to run, or with --precision the most.")] = None,
    scheduler: Scheduler = None,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Simulate how high noise alone gets in the search that `find` makes."""
    outputs = Outputs(output, ["calibration.fits", "calibration.png"], overwrite)
    with working("Calibrating"):
        from gammalike.models.sources import SEARCH_INDICES

        result = gl.calibrate(
            *gl.load(config, model=model_file),
            index=indices or SEARCH_INDICES,
            refit=refit,
            region=circle(region),
            disk=disk,
            gaussian=gaussian,
            statistic=statistic or "ts",
            flux=flux,
            method=method,
            precision=precision,
            simulations=simulations,
            scheduler=scheduler,
            seed=seed,
            systematics=systematics,
        )
        outputs.save(result, result.plot)
    show(result, outputs)


@app.command()
def tsmap(
    config: Config,
    output: Output = Path("gammalike-tsmap"),
    indices: Indices = [2.0],  # noqa: B006
    refit: Refit = "norms",
    region: Region = None,
    disk: DiskRadius = None,
    gaussian: GaussianSigma = None,
    statistic: StatisticName = None,
    flux: Flux = None,
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Map the TS, the evidence or the PLR of one more source."""
    outputs = Outputs(output, ["tsmap.fits", "tsmap.png"], overwrite)
    with working("Mapping"):
        from gammalike.fitting.statistic import Statistic

        data, model = gl.load(config, model=model_file)
        name = Statistic.of(data, statistic or "ts", flux).name
        if name != "ts" and (disk, gaussian) != (None, None):
            raise InputError("--disk and --gaussian are for TS maps only.")
        mapper: Any = (
            partial(gl.ts_map, disk=disk, gaussian=gaussian)
            if name == "ts"
            else partial(getattr(gl, f"{name}_map"), flux=flux)
        )
        result = mapper(data, model, index=indices, refit=refit, region=circle(region), systematics=systematics)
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
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a source's best position and its error ellipses."""
    outputs = Outputs(output, ["localization.fits", "localization.png"], overwrite)
    with working("Localising"):
        result = gl.localize(
            *gl.load(config, model=model_file), name, radius=radius, systematic=systematic, systematics=systematics
        )
        outputs.save(result, result.plot)
    show_sources(result.table, "")
    show(result, outputs)


def _calibration(file: Path | None) -> Any:
    if file is None:
        return None
    saved = gl.read(file)
    if getattr(calibration := getattr(saved, "calibration", saved), "kind", None) != "calibration":
        raise InputError(f"{file} holds a {saved.kind} with no calibration.")
    return calibration
