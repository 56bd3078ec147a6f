"""The flux integral of one source at many positions and spectra."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.newton import climb
from gammalike.likelihood.flux.integral import FluxRule
from gammalike.likelihood.flux.patch import HEIGHT, MOST_NODES, Patch, Rest, floored_height
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter, owner_of
from gammalike.models.position_priors import AreaPrior
from gammalike.models.sources import Source
from gammalike.models.spectra import flux_nodes
from gammalike.parallel import thread_map
from gammalike.sky.directions import to_lonlat
from gammalike.sky.values import Array

# Below this ln(L / L₀), the rest of the model is linear enough about its null fit.
_SLIGHT_GAIN = 12.0
_MOST_MARGINALISED = 16
_TANGLED = 0.04
_ROWS_AT_ONCE = 256


class Summit(NamedTuple):
    """An exact fit of the source with the rest of the model."""

    source: Source
    rest: Model
    gain: float


class Trials:
    """The parameters of `coupled` emitters are marginalised, and all others stay as `null` has them."""

    def __init__(
        self,
        folder: Folder,
        null: Model,
        priors: SourcePriors,
        coupled: Sequence[str],
        rule: FluxRule,
        fitted: Model | None,
    ) -> None:
        """A model that was `fitted` with the source gives the first fit a closer start."""
        self.folder, self.null, self.priors, self.rule = folder, null, priors, rule
        self.coupled = coupled
        self._free = [name for owner in coupled for name in null.free_parameters if owner_of(name) == owner]
        likelihood = SkyLikelihood(folder, null, self._free)
        self._null_height, errors = floored_height(likelihood.at(likelihood.start)), _linear_errors(likelihood)
        self._yielded = fitted and null.with_values({name: fitted.parameters[name].value for name in self._free})
        """The rest of the model where it has made way for the source, once that is known."""
        summit = self.fit(priors.source, priors.shape)
        # A shape that the data hardly fix is far from linear, and its volume is the same with and without the source.
        # A neighbour that only stood in for the source loses its flux, and with that its shape, once the source is in.
        beside = SkyLikelihood(folder, summit.rest.with_sources(summit.source), self._free)
        measured = np.flatnonzero(np.isfinite(errors + _linear_errors(beside)))
        for owner in coupled:
            pair = [row for row in measured if self._free[row] in (f"{owner}.ra", f"{owner}.dec")]
            measured = measured if len(pair) != 1 else np.setdiff1d(measured, pair)
        kept = measured[:_MOST_MARGINALISED]
        self._marginalised, self._scales = [self._free[row] for row in kept], errors[kept]
        self._at_null = self._linearised(null)
        self._null_volume = self._at_null.log_volume(folder.bins.counts)
        self.impossible = likelihood.log_likelihood(likelihood.start) == -math.inf
        """Whether the null forbids the data, so that ratios to it are only relative."""
        self.expand_about(summit)

    def _linearised(self, model: Model) -> Rest:
        return Rest.of(SkyLikelihood(self.folder, model, self._marginalised), self._scales)

    def fit(self, source: Source, loose: Collection[str] = ()) -> Summit:
        """With its flux and the `loose` keys free within their priors."""
        changes = {
            key: Parameter(
                source.parameters[key].value, min=self.priors.shape[key].low, max=self.priors.shape[key].high
            )
            for key in loose
        }
        key, norm = next(iter(source.parameters.items()))
        low, high = np.exp([self.rule.low, self.rule.high]) / self._flux_per_norm(source)
        changes[key] = Parameter(min(max(norm.value, low), high), min=low, max=high)
        fixed = {key: Parameter(parameter.value, False) for key, parameter in source.parameters.items()}
        return self.climb(source.with_parameters(fixed | changes))

    def top(self, source: Source, area: AreaPrior | None) -> float:
        """The highest ln(L / L₀) within the priors, from a source that is near it."""
        summit = self.fit(source, self.priors.shape)
        if area is None:
            return summit.gain
        place = {
            key: Parameter(source.parameters[key].value, True, *source.rules[key].possible) for key in ("ra", "dec")
        }
        vector = self.climb(summit.source.with_parameters(place)).source.shape.vector
        ra, dec = map(float, to_lonlat(area.vectors(*area.coordinates(vector))))
        moved = summit.source.with_parameters({"ra": Parameter(ra, False), "dec": Parameter(dec, False)})
        return max(summit.gain, self.fit(moved, self.priors.shape).gain)

    def climb(self, source: Source) -> Summit:
        """With the source's own free parameters and limits."""
        own = [f"{source.name}.{key}" for key, parameter in source.parameters.items() if parameter.free]
        rests = [self.null, self._yielded] if self._free and self._yielded else [self.null]
        starts = (SkyLikelihood(self.folder, rest.with_sources(source), self._free + own) for rest in rests)
        likelihood = max(starts, key=lambda one: one.log_likelihood(one.start))
        summit = climb(likelihood, tolerance=2e-3)
        model = likelihood.model_at(summit.values)
        gain = summit.log_likelihood - self._null_height
        return Summit(model.source(source.name), model.without(source.name), gain)

    def overlap(self, summit: Summit) -> tuple[float, bool]:
        """The most that a free neighbour's image resembles the source's, from 0 to 1; and whether they are tangled.

        They are if the source could take much of the flux of a neighbour whose shape is free, since that shape then
        comes loose and Laplace's method fails.
        """
        neighbours = [one for one in summit.rest.sources if one.norm_name in self._free]
        if not neighbours:
            return 0.0, False
        norms = [summit.source.norm_name, *(one.norm_name for one in neighbours)]
        likelihood = SkyLikelihood(self.folder, summit.rest.with_sources(summit.source), norms)
        information, most, tangled = likelihood.at(likelihood.start).rough_information, 0.0, False
        for row, neighbour in enumerate(neighbours, start=1):
            if not (product := information[0, 0] * information[row, row]) > 0:
                continue
            shared, flux = min(information[0, row] ** 2 / product, 1 - 1e-9), likelihood.start[row]
            doubt = max(
                (information[row, row] * (1 - shared)) ** -0.5, abs(flux - self.null.parameters[norms[row]].value) / 2
            )
            loose = sum(owner_of(name) == neighbour.name for name in self._free) > 1
            most, tangled = max(most, shared), tangled or bool(loose and shared > _TANGLED and doubt > 0.15 * flux)
        return most, tangled

    def _flux_per_norm(self, source: Source) -> float:
        return float(source.spectrum.integral_gradient(*self.folder.data.energy_range)[0])

    def expand_about(self, summit: Summit, *, closely: bool = False) -> None:
        """Make the approximations for a source like this one."""
        self.summit, self.about_null = summit, not self._free or (summit.gain < _SLIGHT_GAIN and not closely)
        self._yielded = summit.rest
        self._rest = self._at_null if self.about_null else self._linearised(summit.rest)
        self._offset = self._rest.log_likelihood - self._at_null.log_likelihood
        self._photons = self.folder.instrument.photons(summit.source.spectrum(self.folder.instrument.rule.energies))
        # The moments' error in the flux, over its statistical error, goes as load² · √TS.
        self._load = 0.15 * min(25 / max(summit.gain, 1), 1) ** 0.25
        self.width = image_width(self.folder, summit.source)
        self._patches: dict[tuple, Patch] = {}

    def source_at(self, vector: Array, values: Array, flux: float) -> Source:
        """With `values` for the keys of `priors.shape`."""
        place = dict(zip(("ra", "dec"), map(float, to_lonlat(vector)), strict=True))
        settings = place | dict(zip(self.priors.shape, values.tolist(), strict=True))
        source = self.priors.source.with_parameters({key: Parameter(value, False) for key, value in settings.items()})
        key, norm = next(iter(source.parameters.items()))
        return source.with_parameters({key: replace(norm, value=flux / self._flux_per_norm(source))})

    def _forms(self, values: Array) -> tuple[Array, Array]:
        """For rows of `values`: the spectrum times the rule's widths for about one photon, and the flux of that."""
        rule, spectrum, keys = self.folder.instrument.rule, self.priors.source.spectrum, list(self.priors.shape)
        distinct, rows = np.unique(values, axis=0, return_inverse=True)
        nodes, weights = flux_nodes(*self.folder.data.energy_range)
        own, energies = (
            {key: one.value for key, one in list(spectrum.parameters.items())[1:]},
            np.r_[rule.energies, nodes],
        )
        settings = (own | dict(zip(keys, row, strict=True)) for row in distinct.tolist())
        forms, fluxes = np.hsplit(
            np.array([spectrum.form(energies, [one[key] for key in own])[0] for one in settings]), [len(rule.energies)]
        )
        photons = np.maximum(forms @ (rule.widths * self.folder.instrument.typical_exposure), 1e-300)
        return (forms * rule.widths / photons[:, None])[rows.ravel()], np.maximum(fluxes @ weights / photons, 1e-200)[
            rows.ravel()
        ]

    def integrate(
        self, vectors: Array, values: Array, patches: Array, rule: FluxRule, *, with_nodes: bool = False
    ) -> tuple[Array, Array, Array]:
        """The columns of `Patch.integrate` for each row; then any flux nodes, and the rows that they belong to.

        `patches` gives each row the centre (three columns) and the half-width of a patch that holds it.
        """
        shape, instrument = self.priors.source.shape, self.folder.instrument
        sized = list(shape.parameters)[-1] in self.priors.shape
        keys = np.column_stack([patches, values[:, -1] if sized else np.zeros(len(values)), vectors])
        order = np.lexsort(keys.T[::-1])
        keys, (forms, units) = keys[order], self._forms(values[order])
        changes = np.diff(keys, axis=0, prepend=np.inf) != 0
        starts = np.flatnonzero(changes.any(axis=1))
        exposure = instrument.exposure_at(keys[starts, -3:])
        cuts = np.flatnonzero(changes[starts, :-3].any(axis=1) | (np.diff(starts // _ROWS_AT_ONCE, prepend=0) > 0))
        starts, origin = np.append(starts, len(keys)), self._null_volume - rule.power * self._offset
        pieces = list(zip(cuts, [*cuts[1:], len(exposure)], strict=True))
        wanted = [tuple(keys[starts[first], :-3]) for first, _ in pieces]

        def make(key: tuple) -> Patch:
            image = instrument.profiles(shape, key[4] or None)
            return Patch(self.folder, self._rest, image, np.array(key[:3]), key[3], self._photons, self._load)

        missing = list(dict.fromkeys(key for key in wanted if key not in self._patches))
        self._patches.update(zip(missing, thread_map(make, missing), strict=True))

        def work(number: int) -> tuple[Array, Array, Array]:
            first, last = pieces[number]
            bounds, rows = starts[first : last + 1], slice(starts[first], starts[last])
            coefficients = instrument.rule.coefficients(
                forms[rows] * exposure[first:last].repeat(np.diff(bounds), axis=0)
            )
            nodes = np.empty((len(coefficients), MOST_NODES * with_nodes, 4))
            results, used = self._patches[wanted[number]].integrate(
                keys[bounds[:-1], -3:].copy(), bounds - bounds[0], coefficients, units[rows], origin, rule, nodes
            )
            return results, nodes[np.arange(nodes.shape[1]) < used[:, None]], order[rows].repeat(used)

        found, nodes, owners = map(np.concatenate, zip(*thread_map(work, range(len(pieces))), strict=True))
        results = np.empty_like(found)
        results[order] = found
        results[:, HEIGHT] += self._offset
        return results, nodes, owners


def _linear_errors(likelihood: SkyLikelihood) -> Array:
    """Of each parameter with the others held; infinite where that is beyond its linear range."""
    errors = np.maximum(np.diag(likelihood.at(likelihood.start).rough_information), 1e-300) ** -0.5
    return np.where(errors < np.minimum(0.7 * likelihood.strides(likelihood.start), 1e140), errors, math.inf)
