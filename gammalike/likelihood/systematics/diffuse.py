"""The error of the backgrounds, as modes that multiply their counts."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from scipy.linalg import solve_triangular

from gammalike.likelihood.bins import Bins, Rows
from gammalike.likelihood.instrument import Instrument, View
from gammalike.likelihood.systematics.basis import Basis
from gammalike.likelihood.systematics.prior import ErrorPrior
from gammalike.models.sources import Background
from gammalike.response.radial import Profiles
from gammalike.sky.values import Array

# A mode whose prior variance is below this share of its noise is left out.
_LEAST_SIGNAL = 0.06


class DiffuseModes:
    """On some rows. Until it is given a prior, each mode has a coefficient of 1."""

    def __init__(self, bins: Bins, backgrounds: Sequence[Background], *, flat: bool = False) -> None:
        """The modes multiply these `backgrounds` as they are, whatever a later fit makes of their parameters.

        Missing emission does not follow the model's, so `flat` modes multiply its geometric mean with its plane's mean.
        """
        self.instrument: Instrument = bins.instrument
        self.basis: Basis = bins.cache.get(Basis, lambda: Basis(bins))
        self.backgrounds = tuple(backgrounds)
        self.prior: ErrorPrior | None = None
        self.amplitudes = np.ones(self.basis.size)
        self._levels: Array | None = None
        if flat:
            pairs = zip(self.instrument.views, self._cubes(), strict=True)
            self._levels = np.concatenate([cube @ view.used / max(view.used.sum(), 1) for view, cube in pairs])
        cubes = zip(self.instrument.views, self._cubes(), strict=True)
        self.totals = self.basis.project(np.sum([self._summed(view, cube * view.weights) for view, cube in cubes], 0))
        """Of each mode's weighted counts over all bins."""
        self.counts, self._sites = self.listed(bins), self.basis.sites(bins)
        """The backgrounds' counts in the rows."""

    def _factors(self, background: Background) -> Array:
        norm, tilt = (parameter.value for parameter in background.parameters.values())
        return np.asarray(norm * background.form(self.instrument.rule.centres, [tilt])[0])

    def listed(self, bins: Bins) -> Array:
        """The backgrounds' counts in these bins."""
        parts = (self._factors(one)[bins.plane] * bins.background(one.name)[0] for one in self.backgrounds)
        return self._flattened(sum(parts, np.zeros(bins.size)), bins.plane)

    def _flattened(self, counts: Array, planes: Any) -> Array:
        return counts if self._levels is None else np.sqrt(counts * self._levels[planes])

    def relative(self, shifts: Array, view: View) -> Array:
        """At one component's pixels: the error at the photons' typical energy, as a share of the backgrounds."""
        values = self.basis.unsmoothed(shifts * self.amplitudes, view.geometry[:3])
        if self._levels is None:
            return values
        flat = list(self._cubes())[self.instrument.views.index(view)]
        whole = flat**2 / self._levels[view.planes, None].clip(1e-300)
        return np.asarray(values * flat.sum(axis=0) / whole.sum(axis=0).clip(1e-300))

    def _cubes(self) -> Iterator[Array]:
        for view in self.instrument.views:
            own = [one for one in self.backgrounds if one.name in view.backgrounds]
            parts = (self._factors(one)[view.planes, None] * view.backgrounds[one.name] for one in own)
            yield self._flattened(sum(parts, np.zeros(view.weights.shape)), np.s_[view.planes, None])

    def _summed(self, view: View, cube: Array) -> Array:
        return self.basis.summed(view.planes, view.geometry[:3], cube)

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def recipe(self) -> tuple:
        """What `counts` depend on."""
        return self._levels is None, *(one.fingerprint for one in self.backgrounds)

    @property
    def fingerprint(self) -> tuple:
        return self.prior, self.size, self.recipe

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + self._sites.nbytes

    def with_prior(self, prior: ErrorPrior, information: Array) -> Self:
        """`information` is each mode's own."""
        variances, scaled = self.basis.variances(prior), copy.copy(self)
        signals = variances * information
        chosen = np.flatnonzero(signals >= min(_LEAST_SIGNAL, signals.max()))
        scaled.prior, scaled.basis, scaled.amplitudes = prior, self.basis.subset(chosen), np.sqrt(variances[chosen])
        scaled.totals = self.totals[chosen] * scaled.amplitudes
        return scaled

    def on(self, rows: Rows, counts: Array | None = None) -> Self:
        """On other rows of the same observation, where the backgrounds have these counts. `Bins` know their own."""
        moved = copy.copy(self)
        moved.counts = self.listed(rows) if isinstance(rows, Bins) else np.asarray(counts)
        moved._sites = self.basis.sites(rows)
        return moved

    def add(self, shifts: Array, rows: Array) -> None:
        """Add the counts of so much of each mode."""
        rows += self.basis.field(shifts * self.amplitudes).take(self._sites) * self.counts

    def _on_sites(self, values: Array) -> Array:
        return np.bincount(self._sites, values, self.basis.site_count)

    def project(self, values: Array) -> Array:
        """Each mode's product with these values in the rows."""
        return np.asarray(self.basis.project(self._on_sites(values * self.counts)) * self.amplitudes)

    def gram(self, weights: Array) -> Array:
        matrix = self.basis.gram(self._on_sites(weights * self.counts**2))
        matrix *= self.amplitudes
        matrix *= self.amplitudes[:, None]
        return matrix

    def matrix(self) -> Array:
        """(modes, rows), in single precision."""
        matrix = self.basis.matrix(self._sites)
        matrix *= self.amplitudes[:, None].astype(np.float32)
        matrix *= self.counts.astype(np.float32)
        return matrix

    def add_to_cubes(self, shifts: Array, cubes: Sequence[Array]) -> None:
        """As `add`, to each component's (planes, pixels) counts."""
        images = self.basis.field(shifts * self.amplitudes).reshape(-1, self.basis.shape.prod())
        for view, background, cube in zip(self.instrument.views, self._cubes(), cubes, strict=True):
            cube += background * images[self.basis.band[view.planes]][:, self.basis.nodes(view.geometry[:3])]

    def coverage(self, counts: Array, inverse: Array) -> Array:
        """On the sites: the weighted square degrees, times the backgrounds' share of a model with this 1 / λ."""
        basis, views = self.basis, self.instrument.views
        areas = sum(self._summed(view, view.weights * view.grid.solid_angles) for view in views)
        planes = np.bincount(basis.band).repeat(basis.shape.prod())
        shares = (self._on_sites(counts * self.counts * inverse) + 1e-9) / (self._on_sites(counts) + 1e-9)
        return np.asarray(areas / planes * np.degrees(1) ** 2 * shares)

    def absorbed(self, coverage: Array, factor: Array, profiles: Profiles, photons: Array) -> Array:
        """Over the box: the information on a source's amplitude that the modes take, if it has these photons by plane.

        `factor` is the lower Cholesky factor of their curvature.
        """
        series = self.basis.overlaps(coverage, profiles, photons)
        cross = (series.coefficients.reshape(self.size, -1) * self.amplitudes[:, None]).astype(np.float32)
        whitened = solve_triangular(factor.astype(np.float32), cross, lower=True, check_finite=False)
        return series._replace(coefficients=whitened.reshape(series.coefficients.shape)).sum_of_squares()
