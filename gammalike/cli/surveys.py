"""The commands for the whole sky."""

from pathlib import Path
from typing import Annotated

import typer

import gammalike as gl
from gammalike.cli.options import Config, Counterparts, Output, Overwrite, Scheduler, Seed, WithReport
from gammalike.cli.outputs import Outputs, SearchOutputs
from gammalike.cli.terminal import show, show_sources, working

app = typer.Typer()

_PIECES = ".pieces"
_SHOWN = 20

FalseDiscovery = Annotated[float | None, typer.Option(help="The expected share of false sources.  [default: 0.01]")]
MinTS = Annotated[float | None, typer.Option(help="In its place: the lowest ts_search to keep.")]
TestIndices = Annotated[
    list[float] | None, typer.Option("--index", help="A test index; repeat it for several.  [default: by the energies]")
]
PSFTypes = Annotated[bool, typer.Option(help="Give each photon the PSF of its own type.")]
Workers = Annotated[int | None, typer.Option(help="Local processes.  [default: one for each core]")]


@app.command()
def allsky(
    config: Config,
    output: Output = Path("gammalike-allsky"),
    false_discovery: FalseDiscovery = None,
    min_ts: MinTS = None,
    indices: TestIndices = None,
    psf_types: PSFTypes = True,
    tile_nside: Annotated[int | None, typer.Option(help="Of the tiles.  [default: by the number of photons]")] = None,
    tile_frame: Annotated[str, typer.Option(metavar="galactic|icrs", help="Of the tiles.")] = "galactic",
    counterparts: Counterparts = None,
    report: WithReport = True,
    scheduler: Scheduler = None,
    workers: Workers = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Make a catalogue of the whole sky. Run it again after a break, and it goes on."""
    outputs = SearchOutputs(output, overwrite, report=report)
    with working("Searching the sky"):
        sky = gl.load_sky(config, psf_types=psf_types)
        found = gl.search_sky(
            sky,
            false_discovery=false_discovery,
            min_ts=min_ts,
            index=indices or None,
            tile_nside=tile_nside,
            tile_frame=tile_frame,
            counterparts=counterparts or None,
            scheduler=scheduler,
            workers=workers,
            resume=output / _PIECES,
            seed=seed,
        )
        outputs.save_search(found, None, config)
    _finish(output)
    show(sky)
    show_sources(found.table[:_SHOWN], found.status + f". The first {_SHOWN}:" * (len(found.table) > _SHOWN))
    show(*(f"Flag: {flag}" for flag in found.flags), outputs)


@app.command()
def population(
    config: Config,
    fluxes: Annotated[list[float], typer.Option("--flux", help="A node of the logN-logS; give at least two.")],
    counts: Annotated[list[float], typer.Option("--count", help="The sky's sources above each of those fluxes.")],
    mean_index: Annotated[float, typer.Option(help="Of the sources that are drawn.")],
    index_spread: Annotated[float, typer.Option(help="The sigma of their indices.")] = 0.0,
    output: Output = Path("gammalike-population"),
    skies: Annotated[int, typer.Option(help="How many to simulate.")] = 10,
    false_discovery: FalseDiscovery = None,
    min_ts: MinTS = None,
    indices: TestIndices = None,
    psf_types: PSFTypes = True,
    scheduler: Scheduler = None,
    workers: Workers = None,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Simulate skies with a population of sources, and measure what allsky makes of them."""
    outputs = Outputs(output, ["population.fits", "population.png"], overwrite)
    with working("Simulating and searching"):
        drawn = gl.Population(fluxes, counts, index=mean_index, index_spread=index_spread)
        study = gl.population_study(
            gl.load_sky(config, psf_types=psf_types),
            drawn,
            skies=skies,
            false_discovery=false_discovery,
            min_ts=min_ts,
            index=indices or None,
            scheduler=scheduler,
            workers=workers,
            resume=output / _PIECES,
            seed=seed,
        )
        outputs.save(study, study.plot)
    _finish(output)
    show(study, outputs)


def _finish(output: Path) -> None:
    from gammalike.search.sky.pieces import discard_pieces

    discard_pieces(output / _PIECES)
