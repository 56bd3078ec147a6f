"""The names that `gammalike` exports."""

from typing import Any

from gammalike.config.loader import load as load
from gammalike.config.whole_sky import load_sky as load_sky
from gammalike.errors import InputError as InputError
from gammalike.errors import PieceError as PieceError
from gammalike.fitting.best_fit import fit as fit
from gammalike.fitting.maps import ts_map as ts_map
from gammalike.fitting.position import localize as localize
from gammalike.fitting.statistic_map import evidence_map as evidence_map
from gammalike.fitting.statistic_map import plr_map as plr_map
from gammalike.lat.downloads import fetch as fetch
from gammalike.lat.gammapy_files import read_any
from gammalike.lat.resources import data_folder as data_folder
from gammalike.lat.xml_reader import read_xml as read_xml
from gammalike.lat.xml_writer import write_xml as write_xml
from gammalike.likelihood.component import Component as Component
from gammalike.likelihood.dataset import Dataset as Dataset
from gammalike.likelihood.joint import Joint as Joint
from gammalike.likelihood.prediction import predict as predict
from gammalike.likelihood.prediction import simulate as simulate
from gammalike.likelihood.protocol import Likelihood as Likelihood
from gammalike.likelihood.sparse.simulation import simulate_sky as simulate_sky
from gammalike.measure.curvature import curvature as curvature
from gammalike.measure.flux_points import sed as sed
from gammalike.measure.goodness import goodness_of_fit as goodness_of_fit
from gammalike.measure.limit_maps import limit_map as limit_map
from gammalike.measure.limit_maps import sensitivity_map as sensitivity_map
from gammalike.measure.limits import upper_limit as upper_limit
from gammalike.measure.photon_list import photon_probabilities as photon_probabilities
from gammalike.measure.size import extension as extension
from gammalike.measure.variability import light_curve as light_curve
from gammalike.measure.weights import likelihood_weights as likelihood_weights
from gammalike.models.model import Model as Model
from gammalike.models.more_spectra import BrokenPowerLaw as BrokenPowerLaw
from gammalike.models.more_spectra import ConstantSpectrum as ConstantSpectrum
from gammalike.models.more_spectra import CutoffPowerLaw2 as CutoffPowerLaw2
from gammalike.models.more_spectra import CutoffPowerLaw3 as CutoffPowerLaw3
from gammalike.models.more_spectra import CutoffPowerLaw4 as CutoffPowerLaw4
from gammalike.models.more_spectra import DelayedCutoffPowerLaw as DelayedCutoffPowerLaw
from gammalike.models.more_spectra import GaussianLine as GaussianLine
from gammalike.models.more_spectra import SmoothBrokenPowerLaw as SmoothBrokenPowerLaw
from gammalike.models.more_spectra import TableSpectrum as TableSpectrum
from gammalike.models.parameter import Parameter as Parameter
from gammalike.models.position_priors import BoxPrior as BoxPrior
from gammalike.models.position_priors import DiskPrior as DiskPrior
from gammalike.models.position_priors import FieldPrior as FieldPrior
from gammalike.models.priors import GaussianPrior as GaussianPrior
from gammalike.models.priors import LogUniformPrior as LogUniformPrior
from gammalike.models.priors import PowerLawPrior as PowerLawPrior
from gammalike.models.priors import UniformPrior as UniformPrior
from gammalike.models.shapes import Disk as Disk
from gammalike.models.shapes import Gaussian as Gaussian
from gammalike.models.shapes import Point as Point
from gammalike.models.shapes import Template as Template
from gammalike.models.sources import Background as Background
from gammalike.models.sources import Source as Source
from gammalike.models.spectra import Absorbed as Absorbed
from gammalike.models.spectra import CutoffPowerLaw as CutoffPowerLaw
from gammalike.models.spectra import LogParabola as LogParabola
from gammalike.models.spectra import PowerLaw as PowerLaw
from gammalike.report.exchange import to_4fgl as to_4fgl
from gammalike.report.exchange import write_4fgl as write_4fgl
from gammalike.report.exchange import write_regions as write_regions
from gammalike.report.page import Report as Report
from gammalike.response.dispersion import Dispersion as Dispersion
from gammalike.response.exposure import Exposure as Exposure
from gammalike.response.psf import GaussianPSF as GaussianPSF
from gammalike.response.psf import KingPSF as KingPSF
from gammalike.response.psf import TablePSF as TablePSF
from gammalike.search.association import associate as associate
from gammalike.search.catalogue import find_sources as find_sources
from gammalike.search.demo import demo_field as demo_field
from gammalike.search.sky.population import Population as Population
from gammalike.search.sky.study import population_study as population_study
from gammalike.search.sky.survey import search_sky as search_sky
from gammalike.significance.bayes.likelihood_ratio import plr as plr
from gammalike.significance.bayes.odds import evidence as evidence
from gammalike.significance.bayes.posteriors import posterior as posterior
from gammalike.significance.calibrating import calibrate as calibrate
from gammalike.significance.comparison import compare as compare
from gammalike.significance.ensembles import detection_probability as detection_probability
from gammalike.significance.ensembles import simulate_fits as simulate_fits
from gammalike.significance.source import source_significance as source_significance
from gammalike.sky.healpix_grid import HealpixGrid as HealpixGrid
from gammalike.sky.skymap import SkyMap as SkyMap
from gammalike.sky.wcs_grid import WcsGrid as WcsGrid
from gammalike.storage import PathLike


def read(path: PathLike) -> Any:
    """Reopen any result, dataset, model or map that was saved with its `write` method; or a gammapy dataset."""
    return read_any(path)
