"""The same data and models as gammapy objects, set up as favourably for gammapy as we know how."""

import astropy.units as u
import numpy as np
from astropy.coordinates import SkyCoord
from gammapy.datasets import Datasets, MapDataset
from gammapy.estimators import ExcessMapEstimator, FluxPointsEstimator, TSMapEstimator
from gammapy.irf import EDispKernelMap, PSFMap
from gammapy.maps import Map, MapAxis, RegionGeom, WcsGeom
from gammapy.modeling import Fit, Sampler, models

import gammalike as gl


def dataset(data, fixed=None):
    """The first component. Exposure is interpolated onto the counts' bins; `fixed` is folded into the background."""
    component = data.components[0]
    energy = MapAxis.from_edges(component.energy_edges, unit="MeV", name="energy", interp="log")
    true_energy, (rows, columns) = energy.copy(name="energy_true"), component.grid.shape
    wcs = component.counts.wcs
    geom = WcsGeom(wcs, npix=(columns, rows), cdelt=tuple(np.abs(wcs.wcs.cdelt)), axes=[energy])
    centres = energy.center.to_value("MeV")
    planes = np.log(component.exposure.on(component.grid))
    hats = [np.interp(np.log(centres), np.log(component.exposure.energies), hat) for hat in np.eye(len(planes))]
    exposure = np.exp(np.transpose(hats) @ planes).reshape(geom.data_shape)

    reach = min(getattr(component.psf, "angles", [30.0])[-1], 30.0)
    angle = MapAxis.from_edges(reach * np.linspace(0, 1, 301) ** 2, unit="deg", name="rad", interp="sqrt")
    table = np.array([component.psf.density(centre, angle.center.to_value("deg")) for centre in centres])
    psf_geom = RegionGeom.create(None, axes=[angle, true_energy])
    background = gl.predict(data, fixed or gl.Model([gl.Background()]))[0].data
    return MapDataset(
        name="field",
        counts=Map.from_geom(geom, data=component.counts.data.astype(float)),
        background=Map.from_geom(geom, data=background.copy()),
        exposure=Map.from_geom(geom.as_energy_true, data=exposure, unit="cm2 s"),
        psf=PSFMap(Map.from_geom(psf_geom, data=table[:, :, None, None], unit="sr-1")),
        edisp=EDispKernelMap.from_diagonal_response(energy, true_energy),
        mask_safe=Map.from_geom(geom, data=np.ones(geom.data_shape, bool)),
    )


def estimator(kernel_width, n_jobs, extras=()):
    spectrum = models.PowerLawSpectralModel(index=2, amplitude="1e-12 cm-2 s-1 MeV-1", reference="1 GeV")
    source = models.SkyModel(spectrum, models.PointSpatialModel())
    return TSMapEstimator(
        source,
        kernel_width=kernel_width * u.deg,
        sum_over_energy_groups=False,
        selection_optional=list(extras),
        n_jobs=n_jobs,
    )


def sky_model(source, frame):
    shape, spectrum = source.shape, source.spectrum
    # In the map's own frame gammapy has no coordinates to convert.
    position = source.position.transform_to(frame).spherical
    place = {"lon_0": position.lon.deg * u.deg, "lat_0": position.lat.deg * u.deg, "frame": frame}
    if isinstance(shape, gl.Disk):
        # With its default, sharper edge gammapy's likelihood is rough in the radius, and Minuit fails.
        spatial = models.DiskSpatialModel(r_0=shape.radius.value * u.deg, edge_width=0.1, **place)
    else:
        spatial = models.PointSpatialModel(**place)
    spatial.freeze()
    spatial.lon_0.frozen = spatial.lat_0.frozen = not shape.ra.free
    if isinstance(shape, gl.Disk) and shape.radius.free:
        spatial.r_0.frozen, spatial.r_0.min, spatial.r_0.max, spatial.r_0.error = False, 0.01, 2, 0.05 * u.deg
    # A reference near the pivot energy decorrelates the parameters, which helps Minuit most.
    pivot = 2 * spectrum.emin
    amplitude = float(spectrum(pivot)) * u.Unit("cm-2 s-1 MeV-1")
    spectral = models.PowerLawSpectralModel(index=spectrum.index.value, amplitude=amplitude, reference=pivot * u.MeV)
    # Minuit takes the errors as its first step sizes.
    spectral.amplitude.min, spectral.amplitude.error = 0, 0.2 * amplitude
    spectral.index.min, spectral.index.max, spectral.index.error = 0, 10, 0.3
    spatial.lon_0.error = spatial.lat_0.error = 0.02 * u.deg
    return models.SkyModel(spectral, spatial, name=source.name)


def nested_evidence(data, centre, width, fluxes):
    """ln B and its error by UltraNest, for a source of index 2 in a square, on a cut-out round it."""
    position = SkyCoord(*centre, unit="deg").galactic
    field = dataset(data).cutout(position, width=3 * u.deg, name="field")
    emin, emax = data.energy_range * u.MeV
    spectrum = models.PowerLaw2SpectralModel(index=2, amplitude="1e-11 cm-2 s-1", emin=emin, emax=emax)
    spectrum.index.frozen = True
    spectrum.amplitude.prior = models.LogUniformPrior(min=fluxes[0], max=fluxes[1])
    spatial = models.PointSpatialModel(lon_0=position.l, lat_0=position.b, frame="galactic")
    for parameter, half in ((spatial.lon_0, width / 2 / np.cos(position.b.rad)), (spatial.lat_0, width / 2)):
        parameter.prior = models.UniformPrior(min=parameter.value - half, max=parameter.value + half)
    null = -field.stat_sum() / 2
    field.models = [models.SkyModel(spectrum, spatial, name="source")]
    # The sampler leaves the priors out of the likelihood, as the null does.
    found = Sampler(backend="ultranest", run_opts={"show_status": False, "viz_callback": None}).run(Datasets([field]))
    return found.sampler_results["logz"] - null, found.sampler_results["logzerr"]


def flux_points(field, source, edges):
    """With limits and asymmetric errors, and the rest of the model in the field's background."""
    field.models = [sky_model(source, field.counts.geom.frame)]
    options = {"selection_optional": ["ul", "errn-errp"], "n_sigma_ul": 1.645}
    return FluxPointsEstimator(energy_edges=edges * u.MeV, source=source.name, **options).run([field])


def fit(field, model):
    """Fit the model's free sources and background, with errors. The rest must be in the field's background."""
    parts = [sky_model(source, field.counts.geom.frame) for source in model.sources if source.spectrum.index.free]
    if "background.norm" in model.free_parameters:
        background = models.FoVBackgroundModel(dataset_name=field.name)
        background.spectral_model.reference.quantity = 2 * field.counts.geom.axes[0].edges[0]
        background.spectral_model.tilt.frozen = "background.tilt" not in model.free_parameters
        parts.append(background)
    field.models = parts
    return Fit().run([field])


def fake(field, model):
    field.models = [sky_model(source, field.counts.geom.frame) for source in model.sources]
    field.fake(random_state=1)


def residuals(field):
    return ExcessMapEstimator("0.1 deg").run(field)


def fitted(field, model):
    """The field, and the amplitude of its first source."""
    fit(field, model)
    return [field], field.models[0].spectral_model.amplitude


def minos(fields, amplitude):
    return Fit().confidence(Datasets(fields), amplitude)


def profile(fields, amplitude):
    amplitude.scan_n_values = 31
    return Fit().stat_profile(Datasets(fields), amplitude, reoptimize=True)
