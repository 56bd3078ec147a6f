"""What an analysis has learnt of its model's errors, as its result reports it."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.mapper import search_grid
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from gammalike.models.model import Model
from gammalike.sky.skymap import SkyMap


@dataclass(frozen=True, eq=False, repr=False)
class Systematics:
    """The errors of the model that a result allows for.

    Attributes
    ----------
    size
        The root mean square of the backgrounds' error, as a share of them, at the photons' typical energy. It is 0 if
        the data show none.
    scale
        In degrees, the distance over which that error stays alike.
    energy_size
        As `size`, for the further part that wanders with energy.
    correction
        The fitted error, before the PSF and at the photons' typical energy. 0.03 means 3% more than the model.
    images
        The bright sources whose images were allowed to change.
    """

    size: float = 0.0
    scale: float = math.nan
    energy_size: float = 0.0
    correction: SkyMap | None = None
    images: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset, model: Model) -> Self:
        """For data with or without a correction, at a fitted model."""
        if not (correction := data.correction):
            return cls()
        images, diffuse = tuple(one.source.name for one in correction.images), correction.diffuse
        solution = SkyLikelihood(Design(data), model, []).at(np.empty(0)).solution
        if not diffuse or not solution:
            return cls(images=images)
        grid = search_grid(data)
        values, places = np.full(grid.size, np.nan), np.nan_to_num(grid.centres, nan=1.0)
        for view in data.instrument.views:
            homes = view.grid.locate(places)
            inside = (homes >= 0) & view.used[homes] & grid.on_sky & np.isnan(values)
            if inside.any():
                values[inside] = diffuse.relative(solution.shifts[: diffuse.size], view)[homes[inside]]
        image = SkyMap(values.reshape(grid.shape), grid)
        prior = diffuse.prior
        return cls(math.hypot(prior.size, prior.hard_size), prior.scale, prior.energy_size, image, images)

    @property
    def headline(self) -> str:
        if not self.size:
            return "The backgrounds show no error"
        return (
            f"The backgrounds' error is {self.size:.1%} over {self.scale:.2g}°, and changes by {self.energy_size:.1%} "
            "with energy"
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the correction. Returns the axes."""
        from gammalike.plots.measurements import draw_correction

        if self.correction is None:
            raise InputError("The backgrounds show no error, so there is no correction to draw.")
        return draw_correction(self.correction, self.headline, ax)

    def __repr__(self) -> str:
        return self.headline + (f"; the image may change for {', '.join(self.images)}" if self.images else "")
