"""One emitter's counts and their derivatives, as a function of its own parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gammalike.likelihood.component import scales_of
from gammalike.likelihood.design import Design
from gammalike.likelihood.footprints import Footprint
from gammalike.likelihood.jacobian import Part
from gammalike.models.shapes import Extended
from gammalike.models.sources import Background, Emitter, Source
from gammalike.sky.directions import axes_at, local_axes
from gammalike.sky.values import Array

Rows = Sequence[tuple[int, int]]
"""Pairs of a parameter's place among the emitter's own, and its row in a Jacobian."""


class Term(ABC):
    """Its values are in the order of the emitter's parameters, so the first is the normalisation."""

    design: Design
    emitter: Emitter
    spectral: int
    """How many of the values belong to the spectrum."""

    @abstractmethod
    def coefficients(self, values: Sequence[float]) -> Array:
        """For a normalisation of 1: the value, then the derivative with each other spectral parameter."""

    @abstractmethod
    def _footprint(self, values: Sequence[float]) -> Footprint: ...

    @abstractmethod
    def yield_and_slopes(self, values: Sequence[float]) -> Array:
        """Roughly the photons that a normalisation of 1 gives, and the derivatives with the spectral shape."""

    def counts(self, values: Sequence[float]) -> Part:
        return Part(0, self._footprint(values), 0, values[0] * self.coefficients(values)[0])

    def on(self, design: Design) -> Term:
        """The same function in another design."""
        return fixed_term(design, self.emitter)

    def slopes(self, values: Sequence[float], rows: Rows) -> list[Part]:
        """The derivatives of the counts, as parts of a `Jacobian`."""
        footprint, coefficients = self._footprint(values), self.coefficients(values)
        spectral = ((place, row) for place, row in rows if place < self.spectral)
        return [Part(row, footprint, 0, coefficients[place] * (values[0] if place else 1.0)) for place, row in spectral]


class BackgroundTerm(Term):
    def __init__(self, design: Design, background: Background) -> None:
        self.design, self.background, self.spectral = design, background, 2
        self.emitter = background
        self.footprint = design.background(background.name)

    def coefficients(self, values: Sequence[float]) -> Array:
        form, slopes = self.background.form(self.design.instrument.rule.centres, values[1:])
        return np.array([form, form * slopes[0]])[:, :, None]

    def _footprint(self, values: Sequence[float]) -> Footprint:
        return self.footprint

    def yield_and_slopes(self, values: Sequence[float]) -> Array:
        return self.coefficients(values)[:, :, 0] @ self.footprint.totals[0, :, 0]


class SourceTerm(Term):
    """After the spectrum's values come a longitude and a latitude in `chart`, and then any size."""

    def __init__(self, design: Design, source: Source, chart: Array | None, moves: bool) -> None:
        self.design, self.source, self.chart, self.moves = design, source, chart, moves
        self.emitter = source
        self.spectral = len(source.spectrum.parameters)
        self._placed: tuple[Sequence[float], Footprint] | None = None
        self._spectrum: tuple[Sequence[float], Array] | None = None
        self._coefficients: tuple[Sequence[float], Array] | None = None

    def on(self, design: Design) -> Term:
        return self if design is self.design else SourceTerm(design, self.source, self.chart, False)

    def axes(self, values: Sequence[float]) -> Array:
        axes = local_axes(values[self.spectral], values[self.spectral + 1])
        return axes if self.chart is None else axes @ self.chart

    def _size(self, values: Sequence[float]) -> float | None:
        return values[-1] if len(values) > self.spectral + 2 else None

    def _footprint(self, values: Sequence[float]) -> Footprint:
        place = values[self.spectral :]
        if self._placed is None or self._placed[0] != place:
            self._placed = (
                place,
                self.design.source(self.source.shape, self._size(values), self.axes(values)[0], self.moves),
            )
        return self._placed[1]

    def _forms(self, values: Sequence[float]) -> Array:
        shape = values[1 : self.spectral]
        if self._spectrum is None or self._spectrum[0] != shape:
            form, slopes = self.source.spectrum.form(self.design.instrument.rule.energies, shape)
            form = form * scales_of(self.source.name, self.design.data.components, self.design.instrument.rule.spans)
            self._spectrum = shape, np.array([form, *(form * slope for slope in slopes)])
        return self._spectrum[1]

    def coefficients(self, values: Sequence[float]) -> Array:
        if self._coefficients is None or self._coefficients[0] != values[1:]:
            counts = self._forms(values) * self._footprint(values).exposure[0]
            self._coefficients = values[1:], self.design.instrument.rule.coefficients(counts)
        return self._coefficients[1]

    def slopes(self, values: Sequence[float], rows: Rows) -> list[Part]:
        parts = super().slopes(values, rows)
        spatial = [(place - self.spectral + 1, row) for place, row in rows if place >= self.spectral]
        if not spatial:
            return parts
        design, footprint, axes = self.design, self._footprint(values), self.axes(values)
        turn = axes[1:] @ axes_at(axes[0])[1:].T
        coefficients = design.instrument.rule.coefficients(values[0] * self._forms(values)[0] * footprint.exposure)
        for order, row in spatial:
            if order == 3 and isinstance(self.source.shape, Extended):
                slope = design.size_slope(self.source.shape, values[-1], axes[0])
                parts.append(Part(row, slope, 0, coefficients[0]))
                continue
            per_degree = math.radians(math.cos(math.radians(values[self.spectral + 1])) if order == 1 else 1)
            shares = per_degree * turn[order - 1]
            parts.append(Part(row, footprint, 0, shares[0] * coefficients[1] + shares[1] * coefficients[2]))
            for compass, share in enumerate(shares.tolist(), start=1):
                # Away from the poles a chart's axes stay within a hair of east and north.
                if abs(share) > 1e-4 * per_degree:
                    parts.append(Part(row, footprint, compass, share * coefficients[0]))
        return parts

    def yield_and_slopes(self, values: Sequence[float]) -> Array:
        return np.asarray(self._forms(values) @ self.design.instrument.photons_per_density)


def fixed_term(design: Design, emitter: Emitter) -> Term:
    return SourceTerm(design, emitter, None, False) if isinstance(emitter, Source) else BackgroundTerm(design, emitter)
