"""What a calibration is valid for."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gammalike.errors import InputError
from gammalike.fitting.maps import TSMap
from gammalike.fitting.statistic import LABELS, Statistic
from gammalike.fitting.statistic_map import StatisticMap
from gammalike.likelihood.dataset import Dataset
from gammalike.likelihood.maps.targets import Targets

_PHOTON_RATIO = 2.0


@dataclass(frozen=True)
class Settings:
    """A search's settings, and enough about its data to notice other data."""

    indices: tuple[float, ...]
    refit: str
    positions: int
    place: tuple[float, ...]
    """The mean and the spread of the positions' unit vectors."""
    response: tuple[float, ...]
    """`Instrument.fingerprint`."""
    photons: float | None = None
    """The weighted total of the null model, or of the data that it is to serve."""
    statistic: str = "ts"
    assumptions: str = ""
    """`Statistic.assumptions`."""
    shape: str = ""
    """That of an extended test source."""

    @classmethod
    def of(cls, data: Dataset, targets: Targets, indices: tuple[float, ...], refit: str, statistic: Statistic) -> Self:
        settings = cls._of(targets.vectors, indices, refit, data.instrument.fingerprint)
        named = replace(settings, statistic=statistic.name, assumptions=statistic.assumptions)
        return named.with_photons(data.bins.counts.sum())

    @classmethod
    def of_map(cls, made: TSMap | StatisticMap) -> Self:
        image = made.heights()
        vectors = image.grid.centres[~np.isnan(image.data.ravel())]
        settings = cls._of(vectors, made.indices, made.refit, made.response).with_photons(made.photons)
        return (
            replace(settings, shape=made.shape)
            if isinstance(made, TSMap)
            else replace(settings, statistic=made.statistic, assumptions=made.assumptions)
        )

    @classmethod
    def _of(cls, vectors: Any, indices: tuple[float, ...], refit: str, response: tuple[float, ...]) -> Self:
        place = np.concatenate([vectors.mean(axis=0), vectors.std(axis=0)])
        return cls(tuple(sorted(indices)), refit, len(vectors), tuple(place.tolist()), response)

    def with_photons(self, photons: float) -> Self:
        return replace(self, photons=float(photons))

    def require_same(self, other: Self) -> None:
        if str(self) != str(other) or self.indices != other.indices:
            difference = f"is of {self}, not of {other}"
        elif not np.allclose(self.place, other.place, rtol=0, atol=1e-6):
            difference = "is of another part of the sky"
        elif len(self.response) != len(other.response) or not np.allclose(
            self.response, other.response, rtol=1e-3, atol=0
        ):
            difference = "is of data with other energy bins, PSF, exposure, mask or weights"
        elif (
            self.photons
            and other.photons is not None
            and abs(np.log((other.photons + 30) / (self.photons + 30))) > np.log(_PHOTON_RATIO)
        ):
            difference = f"is of a null with {self.photons:.0f} photons, but the data have {other.photons:.0f}"
        else:
            return
        raise InputError(f"The calibration {difference}. Calibrate again with the same data and settings.")

    def __str__(self) -> str:
        indices = ", ".join(f"{index:g}" for index in self.indices)
        label = "indices" if len(self.indices) > 1 else "index"
        kind, assumed = (
            ("", "") if self.statistic == "ts" else (f" of {LABELS[self.statistic]}", f"; {self.assumptions}")
        )
        assumed += f"; {self.shape}" * bool(self.shape)
        return f'a map{kind} of {self.positions} pixels ({label} {indices}; refit "{self.refit}"{assumed})'
