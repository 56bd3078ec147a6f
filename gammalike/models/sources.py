"""The two kinds of emitter in a model: sources and backgrounds."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from astropy.coordinates import SkyCoord

from gammalike.errors import InputError
from gammalike.models.parameter import AMPLITUDE, Parameter, Parametrised, Rule
from gammalike.models.shapes import Shape
from gammalike.models.spectra import PowerLaw, Spectrum
from gammalike.sky.directions import as_radec
from gammalike.sky.values import Array, positive

SEARCH_INDICES = (1.5, 2.3, 3.5)


def _require_name(name: Any) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or name != name.strip():
        raise InputError(f"A name must be printable text that does not start or end with a space, not {name!r}.")


@dataclass(frozen=True)
class SearchRegion:
    """Where and how a source's position was looked for: in a circle, in some pixels, or else in the whole field."""

    ra: float | None = None
    dec: float | None = None
    radius: float | None = None
    indices: tuple[float, ...] = SEARCH_INDICES
    refit: str = "norms"
    runs: tuple[int, ...] = ()
    """The pixels of a boolean map, as the lengths of its alternating runs of false and true."""

    @classmethod
    def of(cls, region: Any, indices: tuple[float, ...], refit: str) -> Self:
        """From a valid `region` argument."""
        if region is None:
            return cls(indices=indices, refit=refit)
        if isinstance(region, tuple | list) and len(region) == 2:
            return cls(*as_radec(region[0]), positive(region[1], "deg", "radius"), indices, refit)
        chosen = np.asarray(getattr(region, "data", region)).astype(bool).ravel()
        runs = np.diff(np.flatnonzero(np.diff(chosen, prepend=False)), prepend=0, append=chosen.size)
        return cls(indices=indices, refit=refit, runs=tuple(runs.tolist()))

    def region(self, shape: tuple[int, ...]) -> Any:
        """The `region` argument again, for a grid of this shape. Pixels of another grid mean the whole field."""
        if self.runs and sum(self.runs) == np.prod(shape):
            return np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs).reshape(shape)
        return None if self.radius is None else ((self.ra, self.dec), self.radius)


@dataclass(frozen=True)
class Source:
    """A named shape with a spectrum.

    `searched` is set when the position came from the data. It outlives freezing the source,
    since such a position was never known in advance.
    """

    name: str
    shape: Shape
    spectrum: Spectrum
    _: KW_ONLY
    searched: SearchRegion | None = None

    def __post_init__(self) -> None:
        _require_name(self.name)
        if not isinstance(self.shape, Shape) or not isinstance(self.spectrum, Spectrum):
            raise InputError("A Source takes a name, a shape such as Point, then a spectrum such as PowerLaw.")

    @property
    def position(self) -> SkyCoord:
        return self.shape.position

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The spectrum's, starting with its normalisation, then the shape's."""
        return self.spectrum.parameters | self.shape.parameters

    @cached_property
    def fingerprint(self) -> tuple:
        """All that its counts depend on: its kinds and constants, then its parameters' values."""
        kinds = self.name, *((type(part), *part.constants.items()) for part in (self.shape, self.spectrum))
        return kinds, *(parameter.value for parameter in self.parameters.values())

    @cached_property
    def named_parameters(self) -> dict[str, Parameter]:
        """By their full names. The caller must not change it."""
        return {f"{self.name}.{key}": parameter for key, parameter in self.parameters.items()}

    @cached_property
    def has_links(self) -> bool:
        return any(parameter.link for parameter in self.parameters.values())

    @property
    def position_from_data(self) -> bool:
        """Whether its position was searched for, was fitted, or is free to be."""
        return self.searched is not None or any(one.free or one.fitted for one in (self.shape.ra, self.shape.dec))

    @property
    def norm_name(self) -> str:
        """The full name of its normalisation."""
        return f"{self.name}.{next(iter(self.spectrum.parameters))}"

    def search_indices(self) -> tuple[float, ...]:
        """The test indices that stand for its spectrum in a search: its own, if that is all it can be."""
        if not isinstance(self.spectrum, PowerLaw):
            return SEARCH_INDICES
        index = self.spectrum.parameters["index"]
        return SEARCH_INDICES if index.free or index.fitted else (index.value,)

    @property
    def rules(self) -> Mapping[str, Rule]:
        return {**self.spectrum.rules, **self.shape.rules}

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        shape, spectrum = self.shape.with_parameters(changes), self.spectrum.with_parameters(changes)
        return replace(self, shape=shape, spectrum=spectrum)

    def __repr__(self) -> str:
        return f"{self.name}: {self.shape}, {self.spectrum}"


@dataclass(frozen=True)
class Diffuse:
    """The emission that a background's cube is predicted from: a map cube's file, or else the whole sky evenly."""

    cube: str | None = None
    spectrum: Spectrum | None = None
    """It multiplies the map, or is the even intensity per steradian."""
    dispersed: bool = True
    extrapolated: bool = False
    """Whether the analysed energies go beyond those of its file."""


class Background(Parametrised):
    """The dataset's cube of predicted counts called `name`, times norm · (E / reference)^−tilt.

    E is each bin's geometric centre. Components that have no cube of this name get nothing.
    `diffuse` records what the cube was predicted from, if that is known.
    """

    rules: ClassVar = {"norm": AMPLITUDE, "tilt": Rule(free=False, usual=(-2, 2), possible=(-20, 20), trust_radius=0.5)}
    name: str
    reference: float
    diffuse: Diffuse | None

    def __init__(
        self,
        name: str = "background",
        *,
        norm: Any = 1.0,
        tilt: Any = 0.0,
        reference: Any = 1000.0,
        diffuse: Diffuse | None = None,
    ):
        _require_name(name)
        self._define(
            {"norm": norm, "tilt": tilt}, name=name, reference=positive(reference, "MeV", "reference"), diffuse=diffuse
        )

    @property
    def fingerprint(self) -> tuple:
        return (self.name, self.reference), *(parameter.value for parameter in self.parameters.values())

    @property
    def named_parameters(self) -> dict[str, Parameter]:
        return {f"{self.name}.{key}": parameter for key, parameter in self.parameters.items()}

    @property
    def has_links(self) -> bool:
        return any(parameter.link for parameter in self.parameters.values())

    def with_diffuse(self, diffuse: Diffuse) -> Background:
        return Background(self.name, reference=self.reference, diffuse=diffuse).with_parameters(self.parameters)

    def form(self, energy: Array, values: Sequence[float]) -> tuple[Array, list[Array]]:
        """As `Spectrum.form`."""
        log_energy = np.log(energy / self.reference)
        return np.exp(-values[0] * log_energy), [-log_energy]

    def __repr__(self) -> str:
        return f"{self.name}: " + ", ".join(f"{name}={value}" for name, value in self.parameters.items())


Emitter = Source | Background
