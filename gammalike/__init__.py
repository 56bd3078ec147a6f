"""Fast likelihood searches for gamma-ray sources in Fermi-LAT data.

import gammalike as gl

data, model = gl.load("config.yaml")
found = gl.find_sources(data, model, min_ts=25)
print(found)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gammalike._version import __version__

if TYPE_CHECKING:
    from gammalike._public import *

__all__ = [
    "Absorbed",
    "Background", "BoxPrior", "BrokenPowerLaw", "Component", "ConstantSpectrum", "CutoffPowerLaw", "CutoffPowerLaw2",
    "CutoffPowerLaw3", "CutoffPowerLaw4", "Dataset", "DelayedCutoffPowerLaw", "Disk", "DiskPrior", "Dispersion",
    "Exposure", "FieldPrior", "Gaussian", "GaussianLine", "GaussianPSF", "GaussianPrior", "HealpixGrid", "InputError",
    "Joint", "KingPSF", "Likelihood", "LogParabola", "LogUniformPrior", "Model", "Parameter", "PieceError", "Point",
    "Population", "PowerLaw", "PowerLawPrior", "Report", "SkyMap", "SmoothBrokenPowerLaw", "Source", "TablePSF",
    "TableSpectrum", "Template", "UniformPrior", "WcsGrid", "__version__", "associate", "calibrate", "compare",
    "curvature", "data_folder", "demo_field", "detection_probability", "evidence", "evidence_map", "extension",
    "fetch", "find_sources", "fit", "goodness_of_fit", "light_curve", "likelihood_weights", "limit_map", "load",
    "load_sky", "localize", "photon_probabilities", "plr", "plr_map", "population_study", "posterior", "predict",
    "read", "read_xml", "search_sky", "sed", "sensitivity_map", "simulate", "simulate_fits", "simulate_sky",
    "source_significance", "to_4fgl", "ts_map", "upper_limit", "write_4fgl", "write_regions", "write_xml",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # The numerical libraries load on first use, so that the command line can answer --help at once.
    if name not in __all__:
        raise AttributeError(f"module 'gammalike' has no attribute {name!r}")
    return getattr(import_module("gammalike._public"), name)


def __dir__() -> list[str]:
    return __all__
