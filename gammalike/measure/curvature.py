"""Whether a source's spectrum departs from a power law."""

import math
from dataclasses import replace

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.allowance import allowing_for_errors
from gammalike.fitting.mapper import probe_spectrum
from gammalike.fitting.problem import Problem
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.prediction import generator, require_data_and_model
from gammalike.likelihood.sums import plane_totals
from gammalike.measure.target import Target, fitted
from gammalike.models.model import Model
from gammalike.models.spectra import LogParabola
from gammalike.parallel import serial_blas
from gammalike.significance.calibrating import MAX_SIMULATIONS
from gammalike.significance.comparison import likelihood_ratio_test
from gammalike.significance.result import Significance
from gammalike.sky.values import count

SIMULATIONS = 400
"""Enough to fix the height of a nested test's tail, whose slope is known."""


@serial_blas
def curvature(
    data: Dataset,
    model: Model,
    name: str,
    *,
    simulations: int = SIMULATIONS,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Significance:
    """The test of a log-parabola against a power law, by `compare`."""
    require_data_and_model(data, model)
    if len(np.unique(data.instrument.rule.centres.round(3))) < 3:
        raise InputError("A test of curvature needs at least three energy bins.")
    design, source = Design(data), model.source(name)
    start = probe_spectrum(
        data, float(np.clip(source.spectrum.typical_index, 1, 4)), source.spectrum.integral(*data.energy_range)
    )
    straight = model.without(name).with_sources(replace(source, spectrum=start)).freed(f"{name}.index")
    target = fitted(design, straight, name)
    if not target.ts:
        return Significance(0.0, 0.0, 0.0, "simulation", "The source has no flux, and so no spectrum to test.", "local")
    # Errors are learnt with the curved spectrum, or its misfit would pass for one.
    corrected = allowing_for_errors(data, _curved(target, target.model), systematics)
    if corrected.correction:
        target = fitted(design := Design(data := corrected), target.model, name)
    null = target.local_model()
    problem = Problem(data, target.refitter if null is target.model else Refitter(design, null))
    most = count(simulations, "simulations", MAX_SIMULATIONS)
    return likelihood_ratio_test(problem, null, _curved(target, null), "auto", 0.1, most, generator(seed))


def _curved(target: Target, model: Model) -> Model:
    """With a log-parabola that equals the target's power law."""
    photons, spectrum = plane_totals(target.design, [target.source]), target.source.spectrum
    # About the photons' mean energy the three parameters are nearly independent.
    pivot = math.exp(np.average(np.log(target.design.instrument.rule.centres), weights=photons + 1e-300))
    values = {"density": float(spectrum(pivot)), "index": spectrum.typical_index, "reference": pivot}
    return model.replaced(replace(target.source, spectrum=LogParabola(**values)))
