"""Splits a test source's image into a smooth part and a compact remainder."""

from typing import NamedTuple, Self

import numpy as np

from gammalike.response.radial import NODES, Profiles, as_lines, integrate
from gammalike.sky.values import Array


class Split(NamedTuple):
    """What the sum over near bins needs to know about each plane."""

    cut: Array
    """(planes,): the squared radius within which bins enter exactly."""
    cap: Array
    """(4, planes): the smooth part within the cut, as a cubic in 1 − x / cut."""
    averaged: Array
    """The image averaged over a square pixel of its component's mean area, for `line_at`."""
    pixel_area: Array
    """(planes,): that area."""
    remainder: Profiles
    """The image less its smooth part."""
    coupled: Array
    """(planes,): whether the far sums have the smooth part's products with the refitted parameters."""

    @classmethod
    def none(cls, image: Profiles, averaged: Array, pixel_area: Array) -> Self:
        """Every bin is near."""
        return cls(
            np.full(len(pixel_area), 5.0),
            np.zeros((4, len(pixel_area))),
            as_lines(averaged.T.copy()),
            pixel_area,
            image,
            np.ones(len(pixel_area), bool),
        )


def pixel_averaged(image: Profiles, pixel_area: Array) -> Array:
    """(planes, nodes): the image averaged over a square pixel, by the two-sample rule."""
    area = pixel_area[:, None]
    mean, spread = (
        NODES + area / 6 * (1 - NODES / 2),
        np.sqrt(NODES * (1 - NODES / 4).clip(0) * area / 3 + area**2 / 90),
    )
    low, high = (
        [np.interp(x, NODES, row) for x, row in zip(places, image.density.T, strict=True)]
        for places in (mean - spread, mean + spread)
    )
    return np.asarray(np.add(low, high) / 2)


def soften(density: Array, cut: float) -> tuple[Array, Array]:
    """(planes, nodes) profiles with their middles replaced by cubics that join on smoothly; and those cubics.

    The derivatives come from the King function that matches the profile at three points round
    the cut, since a table's own third differences are mostly noise.
    """
    step = 0.15
    samples = np.array([np.interp(cut * np.exp([-step, 0, step]), NODES, profile) for profile in density])
    inner_slope, outer_slope = np.clip(-np.diff(np.log(np.maximum(samples, 1e-300))).T / step, -5, 30)
    slope = (inner_slope + outer_slope) / 2
    bend = np.clip(1 - (outer_slope - inner_slope) / step / np.maximum(slope, 1e-3), 0, 2)
    second = slope * (slope + bend)
    cap = samples[:, 1] * np.array([np.ones_like(slope), slope, second / 2, second * (slope + 2 * bend) / 6])
    inside = int(np.searchsorted(NODES, cut))
    softened = density.copy()
    softened[:, :inside] = cap.T @ np.vander(1 - NODES[:inside] / cut, 4, increasing=True).T
    return softened, cap


def remainder(image: Profiles, smooth: Array, cut: Array) -> Profiles:
    """The image less its (planes, nodes) smooth part, within the cut and with the right integral."""
    density = np.where(NODES[:, None] < cut, image.density - smooth.T.copy(), 0.0)
    rings = np.pi * np.gradient(np.minimum(NODES, 4)) * np.r_[0.5, np.ones(len(NODES) - 1)]
    enclosed, wanted = integrate(density), image.enclosed[-1] - smooth @ rings
    scale = np.divide(wanted, enclosed[-1], out=np.zeros_like(wanted), where=enclosed[-1] != 0)
    return Profiles.of(density * scale, enclosed * scale, image.core, image.rim, 1)
