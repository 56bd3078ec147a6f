"""Integrates spectrum × exposure × dispersion × PSF over each plane."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from gammalike.response.dispersion import Dispersion
from gammalike.sky.values import Array

_WIDEST_SLICE = 0.4
_GAUSS_2 = np.array([-1, 1]) / math.sqrt(3)


class EnergyRule:
    """The true energies that reach a plane are cut into slices of ln E.

    In each the PSF is taken as linear in ln E through two Gauss nodes, so a source's image is a sum of fixed profiles
    whatever its spectrum. Their coefficients are linear in the counts at the rule's `energies`.
    """

    def __init__(self, edges: Sequence[Array], dispersions: Sequence[Dispersion | None]) -> None:
        """One of each for every component."""
        slices = math.ceil(max(np.diff(np.log(own)).max() for own in edges) / _WIDEST_SLICE)
        places = ((np.arange(slices)[:, None] + (_GAUSS_2 + 1) / 2).ravel() / slices) * 2 - 1
        energies, widths, psf_energies, self._matrices = [], [], [], []
        for own, dispersion in zip(edges, dispersions, strict=True):
            nodes, sizes, shares = dispersion.nodes() if dispersion else gauss_nodes(own, slices)
            middles, halves = (
                _spreads(nodes, sizes, shares)
                if dispersion
                else (np.log(own[1:] * own[:-1]) / 2, np.diff(np.log(own)) / 2)
            )
            along = (np.clip((np.log(nodes)[:, None] - middles) / halves, -1, 1 - 1e-12) + 1) / 2 * slices
            lagrange = (1 + (2 * (along % 1) - 1)[..., None] / _GAUSS_2) / 2
            in_slice = along.astype(int)[..., None] == np.arange(slices)
            self._matrices.append(
                (shares[..., None, None] * in_slice[..., None] * lagrange[:, :, None]).reshape(len(nodes), -1)
            )
            energies.append(nodes)
            widths.append(sizes)
            psf_energies.append(np.exp(middles[:, None] + halves[:, None] * places))
        self.centres = np.concatenate([np.sqrt(own[1:] * own[:-1]) for own in edges])
        self.energies, self.widths, self.psf_energies = map(np.concatenate, (energies, widths, psf_energies))
        self.spans = [slice(*ends) for ends in pairwise(accumulate(map(len, energies), initial=0))]
        """Each component's part of `energies`."""
        self.shares = [matrix.reshape(len(matrix), -1, 2 * slices).sum(axis=2) for matrix in self._matrices]
        """For each component, (its energies, its planes): where photons are counted."""

    def coefficients(self, counts: Array) -> Array:
        """(..., planes, profiles) from the counts at each of `energies`, along the last axis."""
        parts = [counts[..., span] @ matrix for span, matrix in zip(self.spans, self._matrices, strict=True)]
        return np.concatenate(parts, axis=-1).reshape(*counts.shape[:-1], *self.psf_energies.shape)

    def per_plane(self, counts: Array) -> Array:
        return np.asarray(self.coefficients(counts).sum(axis=-1))


def gauss_nodes(edges: Array, slices: int) -> tuple[Array, Array, Array]:
    """As `Dispersion.nodes` for exact energies: four Gauss points in each slice of each bin."""
    (nodes, weights), widths = np.polynomial.legendre.leggauss(4), np.diff(np.log(edges))
    places = (np.arange(slices)[:, None] + (nodes + 1) / 2).ravel() / slices
    energies = (edges[:-1, None] * np.exp(widths[:, None] * places)).ravel()
    sizes = energies * np.outer(widths / slices / 2, np.tile(weights, slices)).ravel()
    return energies, sizes, np.eye(len(widths)).repeat(len(places), axis=0)


def _spreads(energies: Array, widths: Array, shares: Array) -> tuple[Array, Array]:
    """The middle and half-width in ln E of an even spread like that of each plane's true energies, at index 2."""
    logs, weights = np.log(energies)[:, None], shares * (widths / energies**2)[:, None]
    middles = np.average(logs + 0 * weights, axis=0, weights=weights)
    return middles, np.sqrt(3 * np.average((logs - middles) ** 2, axis=0, weights=weights) + 1e-6)
