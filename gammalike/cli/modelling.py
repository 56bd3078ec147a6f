"""The commands that fit a model, simulate it, and fetch the files for it."""

from pathlib import Path
from typing import Annotated

import typer

import gammalike as gl
from gammalike.cli.options import Config, ModelFile, Output, Overwrite, Seed, WithSystematics
from gammalike.cli.outputs import Outputs
from gammalike.cli.scripting import announce
from gammalike.cli.terminal import show, show_sources, working
from gammalike.errors import InputError

app = typer.Typer()


@app.command()
def fit(
    config: Config,
    output: Output = Path("gammalike-fit"),
    systematics: WithSystematics = None,
    model_file: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit the model's free parameters."""
    outputs = Outputs(output, ["fit.fits"], overwrite)
    with working("Fitting"):
        result = gl.fit(*gl.load(config, model=model_file), systematics=systematics)
        outputs.save(result)
    show_sources(result.table, result.status)
    show(
        *result.model.backgrounds,
        *filter(None, [result.systematics]),
        *(f"Flag: {flag}" for flag in result.flags),
        outputs,
    )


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
    if (output / "config.yaml").resolve() == config.resolve():
        raise InputError(f"The results would replace {config} itself. Choose another folder with -o.")
    with working("Simulating"):
        data, model = gl.load(config, model=model_file)
        simulated = gl.simulate(data, model, seed=seed)
        text = f"# Simulated with seed {seed}.\ndata:\n  dataset: dataset.fits\nmodel:\n  saved: model.fits\n"
        outputs.save(simulated, model, text)
    show(simulated, outputs)


@app.command()
def fetch(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="irfs, diffuse, catalogs or examples; one response or catalogue; or a file. By default everything."
        ),
    ] = None,
) -> None:
    """Download instrument responses, diffuse models, catalogues and example data."""
    with working("Fetching"):
        folder = gl.fetch(*names or ())
    announce("folder", str(folder))
    show(f"The files are in {folder}")
