"""The source that a peak of a map stands for."""

from gammalike.likelihood.design import Design
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Point
from gammalike.models.sources import Source
from gammalike.models.spectra import PowerLaw
from gammalike.sky.directions import to_lonlat
from gammalike.sky.values import Array


def trial_source(design: Design, name: str, vector: Array, flux: float, index: float) -> Source:
    """A point whose position, flux and index are free."""
    emin, emax = design.data.energy_range
    shape = Point(*(Parameter(float(angle)) for angle in to_lonlat(vector)))
    return Source(name, shape, PowerLaw(flux=flux, index=index, emin=emin, emax=emax))
