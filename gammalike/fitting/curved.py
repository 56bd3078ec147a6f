"""Gives a source a curved spectrum where the data ask for one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gammalike.fitting.local import QUICK
from gammalike.fitting.newton import maximise
from gammalike.fitting.problem import Peak
from gammalike.fitting.refit import Refitter
from gammalike.fitting.testable import is_linked
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.likelihood.sums import plane_information, plane_totals
from gammalike.models.model import Model
from gammalike.models.sources import Source
from gammalike.models.spectra import CutoffPowerLaw, LogParabola, PowerLaw, Spectrum
from gammalike.parallel import thread_map

CURVED_TS = 16.0
"""What a curved spectrum must gain over a power law."""
# A source whose flux is known to fewer errors than this, with all else held, is too faint to show that.
_LEAST_SIGNAL = 6.0
# In TS: a cut-off is tried where a log-parabola gains this much.
_WORTH_A_CUTOFF = 6.0
_TOLERANCE = 0.05


def with_best_spectra(refitter: Refitter, names: Sequence[str]) -> Model:
    """Its model, with a power law, a log-parabola or a cut-off for each of these sources. It is not fitted again."""
    model, design, likelihood = refitter.model, refitter.design, refitter.likelihood
    if len(np.unique(design.instrument.rule.centres.round(3))) < 4:
        return model
    signals = likelihood.start * np.sqrt(np.diag(refitter.state.information))
    bright = set(np.compress(signals > _LEAST_SIGNAL, likelihood.names).tolist())
    sources = [one for one in map(model.source, names) if not is_linked(model, one)]
    tried = [one for one in sources if one.norm_name in bright or not isinstance(one.spectrum, PowerLaw)]
    chosen = thread_map(lambda source: _with_best_spectrum(refitter, source), tried)
    return model.replaced(
        *(new for new, old in zip(chosen, tried, strict=True) if type(new.spectrum) is not type(old.spectrum))
    )


def _with_best_spectrum(refitter: Refitter, source: Source) -> Source:
    design, model, _ = refitter.local([source], 1.5 * QUICK)
    places = [f"{one.name}.{key}" for one in model.sources for key in one.shape.parameters]
    model = model.frozen(*places)

    def fitted(spectrum: Spectrum) -> Peak:
        likelihood = SkyLikelihood(design, model.replaced(replace(model.source(source.name), spectrum=spectrum)))
        optimum = maximise(likelihood, tolerance=_TOLERANCE)
        return Peak(optimum.log_likelihood, likelihood.model_at(optimum.values).source(source.name).spectrum)

    pivot, (emin, emax) = _pivot(refitter.design, source), design.data.energy_range
    low, density, high = np.maximum(source.spectrum(pivot * np.exp([-0.01, 0, 0.01])), 1e-300).tolist()
    index = min(max(math.log(low / high) / 0.02, 0.0), 6.0)
    unit = PowerLaw(flux=1.0, index=index, emin=emin, emax=emax)
    straight = fitted(PowerLaw(flux=density / float(unit(pivot)), index=index, emin=emin, emax=emax))
    curved = [fitted(LogParabola(density=density, index=index, reference=pivot))]
    density, index, curvature = (one.value for one in curved[0].model.parameters.values())
    if curvature > 0 and 2 * (curved[0].log_likelihood - straight.log_likelihood) > _WORTH_A_CUTOFF:
        # This cut-off has the same value, slope and curvature at the pivot.
        depth = min(max(2 * curvature, pivot / 1e7), pivot / 20, max(index + 1.5, 0.1))
        start = {"density": density * math.exp(depth), "index": index - depth, "cutoff": pivot / depth}
        curved.append(fitted(CutoffPowerLaw(**start, reference=pivot)))
    best = max(curved, key=lambda peak: peak.log_likelihood)
    # Where every photon lies in one or two bins, a spectrum that turns up can fit any of them.
    falls = isinstance(best.model, CutoffPowerLaw) or curvature > -0.2
    needed = falls and 2 * (best.log_likelihood - straight.log_likelihood) > CURVED_TS
    return replace(source, spectrum=(best if needed else straight).model)


def _pivot(design: Design, source: Source) -> float:
    """The mean in ln E of the source's information, about which its parameters are nearly independent."""
    information = plane_information(design, plane_totals(design, [source]))
    return math.exp(np.average(np.log(design.instrument.rule.centres), weights=information + 1e-300))
