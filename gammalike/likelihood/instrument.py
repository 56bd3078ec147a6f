"""What a dataset's components have in common with any other counts from the same observation.

The energy bins of all components are numbered in one run, and called planes.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gammalike.likelihood.component import Component
from gammalike.likelihood.energy_rule import EnergyRule
from gammalike.likelihood.pixel_integrals import ELONGATION, MEAN_SHIFT, OUTLINE, Edges, pixel_geometry
from gammalike.likelihood.templates import template_images
from gammalike.models.shapes import Extended, Gaussian, Shape, Template
from gammalike.response.radial import Profiles, convolve, tabulate
from gammalike.sky.skymap import SkyMap
from gammalike.sky.values import Array

# Of extended sources: so many sizes are kept, within a limit on their rows.
_KEPT_PROFILES, _KEPT_ROWS = 32, 2000


class View:
    """One component's pixels, weights and exposure, arranged for the kernels."""

    def __init__(self, component: Component, planes: slice, rule: EnergyRule, number: int) -> None:
        self.grid = grid = component.grid
        self.planes = planes
        self.plane_count = count = planes.stop - planes.start
        self.energies, self.shares = rule.spans[number], rule.shares[number]

        self.exposure = component.exposure
        self.pixel_exposure = component.exposure.on(grid).astype(np.float32)
        typical = self.pixel_exposure.mean(axis=1, dtype=float)
        self.exposure_to_energies = component.exposure.energy_weights(rule.energies[self.energies], typical)
        self.typical_exposure = self.exposure_to_energies @ typical
        exposed = self.pixel_exposure > 0
        self.live = grid.on_sky[None] & exposed.any(axis=0)
        if (exposed != exposed[0]).any():
            draws_on = self.shares.T @ self.exposure_to_energies > 1e-3
            self.live = self.live & (draws_on @ exposed)

        weights = self.live.astype(float)
        for factor in (component.mask, component.weights):
            if factor is not None:
                weights = weights * factor.reshape(len(factor), -1)
        self.distinct_weights = weights[:1] if (weights == weights[0]).all() else weights
        self.weights = np.broadcast_to(self.distinct_weights, (count, grid.size))
        self.used: Array = np.asarray(self.distinct_weights.any(axis=0))
        self.areas = np.broadcast_to(self.distinct_weights @ grid.solid_angles, count).copy()

        clockwise = grid.signed_triangles.sum(axis=0) < 0
        self.corners = np.where(clockwise[:, None, None], grid.outlines[:, ::-1], grid.outlines)
        self.z_sorted = np.argsort(grid.z_order, kind="stable")
        self.geometry = pixel_geometry(grid.outlines, grid.signed_triangles)
        self.used_area = float(grid.solid_angles @ self.used)
        self.longest_side = math.sqrt(
            (6 * self.geometry[MEAN_SHIFT] + self.geometry[ELONGATION])[self.used].max(initial=0)
        )
        self.edges = self._find_edges(clockwise)
        self.backgrounds = {name: cube.data.reshape(count, -1) for name, cube in component.backgrounds.items()}
        self.background_totals = {
            name: np.einsum("kp,kp->k", cube, self.weights) for name, cube in self.backgrounds.items()
        }

    def _find_edges(self, clockwise: Array) -> Edges:
        grid = self.grid
        points = grid.outlines.shape[1]
        across = grid.neighbours[:, :4].repeat(points // 4, axis=1)
        across = np.where(grid.on_sky[across], across, -1)
        padded = np.pad(self.distinct_weights, ((0, 0), (0, 1)))
        # A side shared by two pixels belongs to the one with the higher number.
        owned = (across < np.arange(grid.size)[:, None]) & grid.on_sky[:, None]
        changes = np.logical_or.reduce([plane[:-1, None] != plane[across] for plane in padded])
        pixel, side = np.nonzero(owned & changes)
        ends = np.stack([grid.outlines[pixel, side], grid.outlines[pixel, (side + 1) % points]], axis=1)
        ends = np.where(clockwise[pixel, None, None], ends[:, ::-1], ends)
        # Sides on a pole have no length.
        real = np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1) > 1e-12
        inner, outer = (
            np.broadcast_to(padded[:, pixels[real]], (self.plane_count, real.sum())).T.copy()
            for pixels in (pixel, across[pixel, side])
        )
        return Edges(ends[real], inner, inner - outer)


class Instrument:
    """The response of all of a dataset's components."""

    def __init__(self, components: Sequence[Component], like: Instrument | None = None) -> None:
        """It shares the profiles of one that it is `like`, which has the same bin sizes, PSFs and dispersions."""
        edges = [component.energy_edges for component in components]
        self.rule: EnergyRule = (
            like.rule if like else EnergyRule(edges, [component.dispersion for component in components])
        )
        starts = np.cumsum([0] + [len(e) - 1 for e in edges]).tolist()
        self.plane_count = starts[-1]
        self.views = [
            View(component, slice(*starts[number : number + 2]), self.rule, number)
            for number, component in enumerate(components)
        ]
        self._join_pixels()
        psfs = [component.psf for component in components for _ in component.energy_edges[1:]]
        self.psf: Profiles = like.psf if like else tabulate(psfs, self.rule.psf_energies)
        self.typical_exposure = np.concatenate([view.typical_exposure for view in self.views])
        shares = np.concatenate([one.sum(axis=1) for one in self.rule.shares])
        self.photons_per_density = self.typical_exposure * self.rule.widths * shares
        """At the typical exposure: the photons that dN/dE gives at each of the rule's energies."""
        self.pixel_areas: Array = (
            like.pixel_areas
            if like
            else np.concatenate([np.full(v.plane_count, math.radians(v.grid.pixel_size) ** 2) for v in self.views])
        )
        self._spread: dict[tuple[type, float, float], Profiles] = like._spread if like else {}
        self._templates: dict[SkyMap, list[Array]] = {}

    def _join_pixels(self) -> None:
        """One list of all the components' pixels, in which those on the same grid stand once."""
        distinct: list[View] = []
        self.first_pixels = []
        for view in self.views:
            twin = next((n for n, other in enumerate(distinct) if other.grid == view.grid), len(distinct))
            self.first_pixels.append(sum(other.grid.size for other in distinct[:twin]))
            if twin == len(distinct):
                distinct.append(view)
            view.geometry, view.corners = distinct[twin].geometry, distinct[twin].corners
        self.geometry, self.corners = distinct[0].geometry, distinct[0].corners
        if len(distinct) > 1:
            most = max(view.corners.shape[1] for view in distinct)
            self.corners = np.vstack([view.corners.repeat(most // view.corners.shape[1], axis=1) for view in distinct])
            self.geometry = np.hstack([view.geometry for view in distinct])
            self.geometry[OUTLINE] = np.arange(len(self.corners))

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """For each plane: its energy, the PSF's width, the exposure and the weighted solid angle."""
        exposure = self.rule.per_plane(self.typical_exposure) / self.rule.per_plane(np.ones(len(self.rule.energies)))
        areas = [view.areas for view in self.views]
        return tuple(np.concatenate([self.rule.centres, self.psf.core, exposure, *areas]).tolist())

    def exposure_at(self, vectors: Array) -> Array:
        """(directions, energies of the rule), in cm² s."""
        grids = {id(view.exposure.grid): view.exposure.grid for view in self.views}
        readings = {key: grid.interpolation(vectors) for key, grid in grids.items()}
        return np.vstack(
            [view.exposure_to_energies @ view.exposure.read(*readings[id(view.exposure.grid)]) for view in self.views]
        ).T

    def photons(self, spectrum: Array) -> Array:
        """In each plane at the typical exposure, from dN/dE at the rule's energies."""
        return self.rule.per_plane(spectrum * self.typical_exposure * self.rule.widths)

    def images(self, template: Template) -> list[Array]:
        """`template_images` for each component."""
        if template.image not in self._templates:
            made = [template_images(template, view.grid, view.exposure, self.psf, view.planes) for view in self.views]
            self._templates[template.image] = [
                images * view.live[:, None] for images, view in zip(made, self.views, strict=True)
            ]
        return self._templates[template.image]

    def profiles(self, shape: Shape, size: float | None = None, growth: float = 1.0) -> Profiles:
        """The image of a shape in each plane. `size`, in degrees, replaces the shape's own.

        The image is smooth in `growth`, a factor on the size.

        A template gets that of a Gaussian of its size, which serves for widths and for null distributions.
        """
        if isinstance(shape, Template):
            shape = Gaussian(0, 0, sigma=shape.spread)
        if not isinstance(shape, Extended):
            return self.psf
        key = type(shape), size or shape.size or 0.0, growth
        profiles = self._spread.get(key)
        if profiles is None:
            angle = math.radians(key[1])
            reach = min(angle * shape.reach, math.pi)
            profiles = convolve(self.psf, partial(shape.ring_mean, growth * angle), reach, shape.sharp_edge, growth)
        # The last in the dictionary are the last used.
        self._spread.pop(key, None)
        self._spread[key] = profiles
        for old in list(self._spread)[: -min(_KEPT_PROFILES, _KEPT_ROWS // profiles.density.shape[1] + 2)]:
            self._spread.pop(old, None)
        return profiles
