"""The binned Poisson likelihood of a sky model."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gammalike.errors import InputError
from gammalike.likelihood.design import Counts, Design
from gammalike.likelihood.instrument import Instrument
from gammalike.likelihood.jacobian import Jacobian, Part
from gammalike.likelihood.objective import Objective
from gammalike.likelihood.state import Shared, State
from gammalike.likelihood.sums import counts_of
from gammalike.likelihood.terms import BackgroundTerm, Rows, SourceTerm, Term
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.shapes import Template
from gammalike.models.sources import Emitter, Source
from gammalike.parallel import thread_map
from gammalike.sky.directions import axes_at, local_axes, to_lonlat
from gammalike.sky.values import Array


class Varying(NamedTuple):
    emitter: Emitter
    term: Term
    start: list[float]
    rows: Rows
    sloped: Rows

    def values(self, free: list[float]) -> list[float]:
        values = self.start.copy()
        for place, row in self.rows:
            values[place] = free[row]
        return values


class SkyLikelihood(Objective):
    """ln L = Σ w·(n·ln λ − λ), as a function of a model's free parameters or of some of them.

    A position that is wholly free is measured in degrees east and north of where it starts,
    under the names of its ra and dec, so that the poles are like anywhere else.
    """

    has_information = True

    def __init__(
        self,
        design: Design,
        model: Model,
        free: Collection[str] | None = None,
        held: Collection[str] = (),
        *,
        plain: bool = False,
    ) -> None:
        """`held` names free parameters that only the caller will move, and that get no derivatives.

        With `plain`, positions are their ra and dec.
        """
        if not isinstance(model, Model):
            raise InputError(f"model must be a Model, not {type(model).__name__}.")
        design, self._plain = design.for_model(model), plain
        self.is_large = design.is_large or design.correction is not None
        """Whether its information costs as much as several evaluations."""
        self.design, self.model, self.counts = design, model, design.bins.counts
        everything = model.parameters
        self.names = model.free_parameters if free is None else list(free)
        self.parameters: dict[str, Parameter] = {name: everything[name] for name in self.names}
        row_of = {name: row for row, name in enumerate(self.names)}
        self._shared = {row_of[p.link] for p in everything.values() if p.link in row_of}
        self._held = {row_of[name] for name in held}
        self.varying: list[Varying] = []
        fixed = []
        self.is_norm = np.zeros(len(self.names), bool)
        self.is_spatial = np.zeros(len(self.names), bool)
        self.blocks = np.zeros(len(self.names), int)
        """For each parameter, the number of an emitter that has it."""
        self._trust_radii = np.full(len(self.names), math.inf)
        for emitter in model:
            owners = [p.link or f"{emitter.name}.{key}" for key, p in emitter.parameters.items()]
            rows = [(place, row_of[owner]) for place, owner in enumerate(owners) if owner in row_of]
            if rows:
                self.varying.append(self._prepare(emitter, rows))
            else:
                fixed.append(emitter)
        if design.rest is None:
            self._fixed = counts_of(design, fixed)
        else:
            self._fixed = (
                Counts(*map(np.add, design.rest, counts_of(design, fixed), strict=True)) if fixed else design.rest
            )
        self.start = np.array([parameter.value for parameter in self.parameters.values()], float)
        self.lower, self.upper = np.array([p.limits for p in self.parameters.values()]).reshape(-1, 2).T.copy()
        self._latest: State | None = None
        self._shared_by_states = Shared(self._key(fixed) if self.is_large and design.rest is None else None)

    def _key(self, fixed: list[Emitter]) -> tuple:
        """What its states depend on, besides their values."""
        varying = [
            (one.emitter.fingerprint[0], *one.values([0.0] * len(self.names)), *one.rows) for one in self.varying
        ]
        charts = [one.emitter.fingerprint for one in self.varying if getattr(one.term, "chart", None) is not None]
        errors = self.design.correction and self.design.correction.fingerprint
        return errors, *self.names, *sorted(self._held), *varying, *charts, *(one.fingerprint for one in fixed)

    def _prepare(self, emitter: Emitter, rows: Rows) -> Varying:
        keys, start = list(emitter.parameters), [p.value for p in emitter.parameters.values()]
        for place, row in rows:
            self.is_norm[row], self.blocks[row] = place == 0, len(self.varying)
            self._trust_radii[row] = emitter.rules[keys[place]].trust_radius
        sloped = [(place, row) for place, row in rows if row not in self._held]
        if not isinstance(emitter, Source):
            return Varying(emitter, BackgroundTerm(self.design, emitter), start, rows, sloped)
        first, shape = len(emitter.spectrum.parameters), emitter.shape
        position = [row for place, row in rows if place in (first, first + 1)]
        if position and isinstance(shape, Template):
            raise InputError(f"{emitter.name!r} has a template for its shape, so its position cannot vary.")
        unlimited = shape.ra.limits == (-math.inf, math.inf) and shape.dec.limits == (-90, 90)
        chart = None
        if len(position) == 2 and unlimited and not self._plain and not self._shared.intersection(position):
            chart = local_axes(shape.ra.value, shape.dec.value)
            for row in position:
                self.parameters[self.names[row]] = Parameter(0.0)
        if any(place >= first for place, _ in rows):
            width = image_width(self.design, emitter)
            for place, row in rows:
                if place >= first:
                    squeeze = (
                        max(math.cos(math.radians(shape.dec.value)), 0.01) if place == first and chart is None else 1
                    )
                    self._trust_radii[row], self.is_spatial[row] = width / squeeze, True
        return Varying(
            emitter, SourceTerm(self.design, emitter, chart, bool(set(position) - self._held)), start, rows, sloped
        )

    def at(self, values: Array) -> State:
        if self._latest is None or self._latest.values != values.tolist():
            free = values.tolist()
            # Folding is worth a thread of its own.
            folding = self.design.is_large and (self._latest is None or self.is_spatial.any())
            parts = list((thread_map if folding else map)(lambda one: one.term.counts(one.values(free)), self.varying))
            slopes = partial(_slopes, self.varying, free)
            self._latest = State(self.design, self._fixed, parts, free, slopes, self._shared_by_states)
        return self._latest

    def log_likelihood(self, values: Array) -> float:
        return self.at(values).log_likelihood

    def gradient(self, values: Array) -> Array:
        return self.at(values).gradient

    def hessian(self, values: Array) -> Array:
        """The second derivatives of −ln L.

        Beyond the Gauss-Newton matrix there is one small block for each emitter, from its own second
        derivatives. Those are differences of its analytic first derivatives.
        """
        hessian = self.at(values).information.copy()
        ratio, free = self.at(values).scores, values.tolist()
        with np.errstate(divide="ignore"):
            errors = np.minimum(np.diag(hessian) ** -0.5, self.trust_radii(values))
        for varying in self.varying:
            own = varying.values(free)
            places, rows = zip(*varying.rows, strict=True)
            if places == (0,):
                continue
            centre, block = self._pull(varying, own, ratio), np.zeros((len(rows), len(rows)))
            for i, (place, row) in enumerate(varying.rows):
                if place >= varying.term.spectral:
                    # A long step in space averages over the kinks of the tabulated PSF.
                    step = min(
                        0.7 * errors[row],
                        0.15 * self._trust_radii[row],
                        own[-1] / 2 if place > varying.term.spectral + 1 else 1,
                    )
                    ahead, behind = (self._pull(varying, own, ratio, place, change) for change in (step, -step))
                    block[i] = (ahead - behind) / (2 * step)
                elif place:
                    block[i] = (self._pull(varying, own, ratio, place, 1e-4 * errors[row]) - centre) / (
                        1e-4 * errors[row]
                    )
            if places[0] == 0:
                block[0] = block[:, 0]
            np.subtract.at(hessian, np.ix_(rows, rows), (block + block.T) / 2)
        return hessian

    def _pull(self, varying: Varying, own: list[float], ratio: Array, changed: int = 0, change: float = 0.0) -> Array:
        """One emitter's part of the gradient, with counts / expected held at `ratio` and one value changed."""
        own = [value + change * (place == changed) for place, value in enumerate(own)]
        rows = [(place, i) for i, (place, _) in enumerate(varying.rows)]
        jacobian = Jacobian(varying.term.slopes(own, rows), len(rows), self.design.lattice)
        return np.asarray(jacobian.dot(ratio) - jacobian.totals)

    def trust_radii(self, values: Array) -> Array:
        return np.where(np.isinf(self._trust_radii) & ~self.is_norm, 0.6 * np.abs(values), self._trust_radii)

    def sky_parts(self, state: State) -> list[tuple[SkyLikelihood, Array, State]]:
        """As for a `Sum`: each likelihood of a sky model, with the rows of its values and its state."""
        return [(self, np.arange(len(self.names)), state)]

    def is_shared(self, row: int) -> bool:
        """Whether other parameters are linked to this one."""
        return row in self._shared

    def rows(self, *names: str) -> list[int]:
        return [self.names.index(name) for name in names]

    def moved(self, values: Array, step: Array) -> Array:
        """`values + step`, bent so that each emitter gets the photons that the linear step promised.

        A normalisation quoted far from where the photons are follows a curved valley as the
        spectrum turns. This keeps Newton's method on its floor.
        """
        moved = np.clip(values + step, self.lower, self.upper)
        before, after = values.tolist(), moved.tolist()
        for varying in self.varying:
            (first, norm), *others = varying.rows
            if first or norm in self._shared or not others or not self.lower[norm] < moved[norm] < self.upper[norm]:
                continue
            old, new = varying.values(before), varying.values(after)
            photons, *slopes = varying.term.yield_and_slopes(old)
            turned = sum(slope * (new[place] - old[place]) for place, slope in enumerate(slopes, start=1))
            promised, given = new[0] * photons + old[0] * turned, varying.term.yield_and_slopes(new)[0]
            if promised > 0 and given > 0:
                moved[norm] = min(max(promised / given, self.lower[norm]), self.upper[norm])
        return moved

    def dormant(self, values: Array) -> Array:
        """Which parameters have no effect, because every emitter that uses them has zero flux."""
        dormant, free = ~self.is_norm, values.tolist()
        for varying in self.varying:
            if varying.values(free)[0] > 0:
                dormant[[row for _, row in varying.rows]] = False
        return dormant

    def require_possible(self, values: Array) -> None:
        """Refuse a photon where these values predict nothing."""
        impossible = (self.counts > 0) & (self.at(values).inverse == 0)
        if impossible.any():
            raise InputError(
                f"There is a photon in {self.design.data.bins.describe(int(impossible.argmax()))}, where the model "
                "predicts nothing. Add a background that covers that bin, or mask it."
            )

    def model_at(self, values: Array, errors: Array | None = None, only: Collection[str] | None = None) -> Model:
        """It may be `only` some of the emitters."""
        numbers = dict(zip(self.names, values.tolist(), strict=True))
        for name, axes, _ in self._charted(values):
            numbers[f"{name}.ra"], numbers[f"{name}.dec"] = map(float, to_lonlat(axes[0]))
        spreads = [math.nan] * len(values) if errors is None else errors.tolist()
        model = self.model if only is None else Model(self.model[name] for name in only)
        old = model.parameters
        return model.with_parameters(
            {
                name: replace(old[name], value=numbers[name], error=error, fitted=True)
                for name, error in zip(self.names, spreads, strict=True)
                if name in old
            }
        )

    def to_model_units(self, values: Array) -> Array:
        """The derivatives of the model's own parameters (ra and dec, not offsets) with these values."""
        derivatives = np.eye(len(values))
        for _, axes, rows in self._charted(values):
            turn = axes_at(axes[0])[1:] @ axes[1:].T * [math.cos(math.radians(values[rows[1]])), 1]
            derivatives[np.ix_(rows, rows)] = turn / [[max(math.hypot(*axes[0, :2]), 1e-12)], [1]]
        return derivatives

    def _charted(self, values: Array) -> list[tuple[str, Array, list[int]]]:
        """For each position that is measured as offsets: the source's name, its axes and the two rows."""
        return [
            (
                v.emitter.name,
                v.term.axes(v.values(values.tolist())),
                [row for place, row in v.rows if place >= v.term.spectral][:2],
            )
            for v in self.varying
            if isinstance(v.term, SourceTerm) and v.term.chart is not None
        ]


def _slopes(varying: list[Varying], values: list[float]) -> list[Part]:
    return [part for one in varying for part in one.term.slopes(one.values(values), one.sloped)]


def image_width(design: Design, source: Source) -> float:
    """Roughly the radius of the part of a source's image that locates it, in degrees."""
    return design.remembered(("width", source.fingerprint), lambda: _image_width(design.instrument, source))


def _image_width(instrument: Instrument, source: Source) -> float:
    profiles = instrument.profiles(source.shape)
    photons = instrument.photons(source.spectrum.unit_form(instrument.rule.energies)) + 1e-300
    squares = profiles.core + profiles.rim**2 / 4 + instrument.pixel_areas / 4
    return math.degrees(math.sqrt(photons.sum() / (photons @ (1 / squares))))
