"""Generated observations with an analytic response, and a slow plain implementation to check them against."""

from dataclasses import dataclass
from functools import cached_property

import astropy.units as u
import healpy
import numpy as np
from astropy.coordinates import SkyCoord

import gammalike as gl


def vectors(coordinates):
    return np.moveaxis(coordinates.icrs.cartesian.xyz.value, 0, -1)


def offset(centre, east, north):
    return centre.icrs.spherical_offsets_by(east * u.deg, north * u.deg)


@dataclass
class Field:
    """A King PSF that narrows with energy, and an exposure that rises with energy and varies over the sky."""

    grid: object
    edges: np.ndarray
    photons: float
    sigma_at_1_gev: float = 0.3
    mask: object = None
    weights: object = None

    @cached_property
    def centre(self):
        return SkyCoord(*healpy.vec2ang(np.nanmean(self.grid.centres, axis=0), lonlat=True), unit="deg")[0]

    def sigma(self, energy):
        return self.sigma_at_1_gev * np.hypot((energy / 1e3) ** -0.8, 0.1)

    def exposure(self, directions, energy):
        tilt = (directions - vectors(self.centre)) @ [1.0, -2.0, 1.5]
        return 1e11 * (energy / 1e3) ** 0.15 * (1 + 0.3 * np.tanh(2 * tilt))

    @cached_property
    def background(self):
        across = np.nan_to_num(self.grid.centres - vectors(self.centre)) @ [0.3, 0.5, -0.8]
        ridge = (1 + 2 * np.exp(-0.5 * (across / (0.7 * across.std())) ** 2)) * self.grid.solid_angles
        cube = np.outer(-np.diff(self.edges**-1.3), ridge)
        return (cube * self.photons / cube.sum()).reshape(-1, *self.grid.shape)

    @cached_property
    def component(self):
        energies = np.geomspace(self.edges[0], self.edges[-1], 200)
        exposure = [
            self.exposure(np.nan_to_num(self.grid.centres), edge).reshape(self.grid.shape) for edge in self.edges
        ]
        return gl.Component(
            gl.SkyMap(np.zeros(self.background.shape, int), self.grid, self.edges),
            exposure=exposure,
            psf=gl.KingPSF(self.sigma(energies), 2.2, energies=energies),
            background=self.background,
            mask=self.mask,
            weights=self.weights,
        )

    @cached_property
    def empty(self):
        return gl.Dataset(self.component)

    @property
    def bin_weights(self):
        return (
            np.ones(self.background.shape)
            * (1 if self.mask is None else self.mask)
            * (1 if self.weights is None else self.weights)
        )

    def source(self, name, east, north, photons, index=2.0):
        """A point source that gives about so many photons, at an offset in degrees from the centre."""
        spectrum = gl.PowerLaw(flux=photons / 1e11, index=index, emin=self.edges[0], emax=self.edges[-1])
        return gl.Source(name, gl.Point(offset(self.centre, east, north)), spectrum)

    def observe(self, *sources, seed=0):
        model = gl.Model([gl.Background(), *sources])
        return gl.simulate(self.empty, model, seed=seed), model

    @cached_property
    def _coarse(self):
        return self.samples(np.arange(self.grid.size), 4)

    def samples(self, pixels, side):
        """Directions and solid angles of side × side samples in each pixel."""
        grid = self.grid
        if isinstance(grid, gl.HealpixGrid):
            side *= 2
            nested = grid.pixels[pixels] if grid.nested else healpy.ring2nest(grid.nside, grid.pixels[pixels])
            children = nested[:, None] * side**2 + np.arange(side**2)
            lon, lat = healpy.pix2ang(grid.nside * side, children, nest=True, lonlat=True)
            areas = np.full(children.shape, healpy.nside2pixarea(grid.nside * side))
            return vectors(SkyCoord(lon, lat, unit="deg", frame=grid.frame)), areas
        nodes, weights = np.polynomial.legendre.leggauss(side)
        row, column = np.unravel_index(pixels, grid.shape)
        x, y = column[:, None] + np.tile(nodes, side) / 2, row[:, None] + np.repeat(nodes, side) / 2
        here, right, up = (
            vectors(grid.wcs.pixel_to_world(x + dx, y + dy)) for dx, dy in ((0, 0), (1e-4, 0), (0, 1e-4))
        )
        return here, np.linalg.norm(np.cross(right - here, up - here), axis=-1) * 1e8 * np.outer(
            weights, weights
        ).ravel() / 4

    def plain_counts(self, position, spectrum):
        """A point source's counts in every bin, by brute force. `spectrum` is dN/dE as a function of energy."""
        direction = vectors(position)
        near = np.flatnonzero(
            np.degrees(np.linalg.norm(self.grid.centres - direction, axis=1)) < 4 * self.grid.pixel_size
        )
        parts = [(slice(None), *self._coarse)] + ([(near, *self.samples(near, 16))] if len(near) else [])
        parts = [
            (pixels, 2 * np.arcsin(np.linalg.norm(samples - direction, axis=-1) / 2), areas)
            for pixels, samples, areas in parts
        ]
        counts = np.zeros((len(self.edges) - 1, self.grid.size))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        angles = np.geomspace(1e-7, np.pi, 4000)
        for plane, (low, high) in enumerate(zip(self.edges[:-1], self.edges[1:], strict=True)):
            profile = np.zeros(len(angles))
            for node, weight in zip(nodes, weights, strict=True):
                energy = low * (high / low) ** ((node + 1) / 2)
                king = (1 + angles**2 / (2 * 2.2 * np.radians(self.sigma(energy)) ** 2)) ** -2.2
                photons = spectrum(energy) * self.exposure(direction, energy) * energy * np.log(high / low) * weight / 2
                profile += photons * king / np.trapezoid(2 * np.pi * np.sin(angles) * king, angles)
            for pixels, distances, areas in parts:
                counts[plane, pixels] = (np.interp(distances, angles, profile) * areas).sum(axis=1)
        return counts.reshape(self.background.shape)

    def unit_source(self, position, index):
        """`plain_counts` of a power law with a flux of 1 over the field's energies."""
        integral = (self.edges[-1] ** (1 - index) - self.edges[0] ** (1 - index)) / (1 - index)
        return self.plain_counts(position, lambda energy: energy**-index / integral)


def sparse(centre=(266.4, -29.0), shape=(48, 56), **grid_options):
    """Above 5 GeV, with well under one photon per pixel."""
    return Field(
        gl.WcsGrid.around(centre, shape, 0.05, **grid_options), np.geomspace(5e3, 5e5, 9), 0.6 * np.prod(shape)
    )


def dense(shape=(44, 40)):
    """From 100 MeV, where the PSF is as wide as the map and every bin is occupied."""
    return Field(gl.WcsGrid.around((83.6, 22.0), shape, 0.2), np.geomspace(100, 1e5, 13), 200 * np.prod(shape), 0.35)


HIGH = np.geomspace(3e3, 3e5, 9)


def weighted():
    field = dense()
    x = np.arange(field.grid.shape[1])
    field.weights = 1 / (1 + 3 * field.background / field.background.max()) * (1 + 0.1 * np.sin(x / 3))
    return field


def masked():
    field = sparse()
    y, x = np.indices(field.grid.shape)
    field.mask = (np.hypot(x - 33, y - 21) > 4) & ((y < 40) | (np.arange(8)[:, None, None] > 1))
    return field


# Each with the photons of a faint source, and the offset in degrees that sets the sources apart.
FIELDS = {
    "sparse": (sparse, 15, 0.5),
    "dense": (dense, 700, 1.5),
    "masked": (masked, 15, 0.5),
    "weighted": (weighted, 900, 1.5),
    "coarse pixels": (lambda: Field(gl.WcsGrid.around((10, 5), 40, 0.3), HIGH, 2000), 15, 2.0),
    "wide high-latitude CAR": (lambda: Field(high_latitude_car(), np.geomspace(300, 3e4, 9), 2e4, 0.5), 120, 4.0),
    "pole": (lambda: Field(gl.WcsGrid.around((0, 90), 44, 0.06, projection="TAN"), HIGH, 1500), 15, 0.5),
    "HEALPix": (lambda: Field(gl.HealpixGrid.around((90, 42), 2.6, 512, frame="galactic"), HIGH / 3, 6000), 40, 1.0),
    "HEALPix pole": (lambda: Field(gl.HealpixGrid.around((0, 89), 5, 256, nested=True), HIGH / 20, 2e5), 600, 2.0),
}


def high_latitude_car():
    """Plain longitude and latitude from 52° to 76°, so that pixels narrow to a quarter."""
    wcs = gl.WcsGrid.around((0, 0), (48, 120), 0.5, frame="galactic", projection="CAR").wcs
    wcs.wcs.crpix[1] -= 128
    return gl.WcsGrid(wcs, (48, 120))


def assert_same_table(first, second):
    """A kernel just compiled and the same one read from the cache can round differently."""
    assert first.colnames == second.colnames
    for name in first.colnames:
        if first[name].dtype.kind == "f":
            np.testing.assert_allclose(first[name], second[name], rtol=1e-7, err_msg=name)
        else:
            np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def crowded(sources=24, seed=1):
    """A small dense field in which every source overlaps many others, and some are too faint to detect."""
    field, random = dense((24, 24)), np.random.default_rng(seed)
    places, photons = random.uniform(-1.2, 1.2, (sources, 2)), np.geomspace(30, 5000, sources)
    data, model = field.observe(*(field.source(f"s{n}", *places[n], photons[n]) for n in range(sources)), seed=seed)
    return data, gl.fit(data, model).model
