"""Components that are fitted together."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from gammalike.errors import InputError
from gammalike.likelihood.bins import Bins
from gammalike.likelihood.component import Component
from gammalike.likelihood.component_hdus import Components
from gammalike.likelihood.instrument import Instrument
from gammalike.parallel import serial_blas
from gammalike.storage import Saved


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Dataset(Saved, kind="dataset"):
    """One `Component` or several, each with its own grid, energy bins and response.

    `catalogues` names those in which a search of it looks for counterparts. `load` sets `recipes`, by which light
    curves find the photons again; they are not saved. With `systematics` false, its analyses take the model as exact
    unless they are told otherwise.
    """

    components: Components
    instrument: Instrument
    catalogues: tuple[str, ...]
    recipes: tuple[Any, ...]
    systematics: bool

    # An analysis sets this on its own copy, to the `Correction` that it has learnt.
    correction: ClassVar[Any] = None
    extensions: ClassVar = {"components": ""}
    unsaved: ClassVar = ("instrument", "recipes")

    @serial_blas
    def __init__(
        self,
        components: Component | Iterable[Component],
        *,
        catalogues: Sequence[str] = (),
        recipes: Sequence[Any] = (),
        systematics: bool = True,
    ) -> None:
        listed = tuple(components) if isinstance(components, Iterable) else (components,)
        if not listed or not all(isinstance(component, Component) for component in listed):
            raise InputError("A Dataset needs a Component, or a list of them.")
        vars(self).update(
            components=listed, instrument=Instrument(listed), catalogues=tuple(catalogues), recipes=tuple(recipes)
        )
        vars(self)["systematics"] = bool(systematics)
        if not any(view.areas.any() for view in self.instrument.views):
            cause = "mask and weights leave" if any(v.live.any() for v in self.instrument.views) else "exposure leaves"
            raise InputError(f"The {cause} no bin to analyse.")
        self.bins  # noqa: B018  (listing the bins checks them)

    @cached_property
    def bins(self) -> Bins:
        return Bins(self.components, self.instrument)

    @property
    def energy_range(self) -> tuple[float, float]:
        """The lowest and highest energy of any component, in MeV. Fluxes are quoted over this range."""
        edges = [component.energy_edges for component in self.components]
        return float(min(e[0] for e in edges)), float(max(e[-1] for e in edges))

    @property
    def background_names(self) -> list[str]:
        return list(dict.fromkeys(name for component in self.components for name in component.backgrounds))

    def with_counts(self, counts: Sequence[Any]) -> Self:
        """The same observation with other counts: one array or map for each component."""
        if len(counts) != len(self.components):
            raise InputError(f"Give one cube of counts for each of the {len(self.components)} components.")
        changed = copy.copy(self)
        vars(changed).pop("bins", None)
        vars(changed).update(
            components=tuple(map(Component.with_counts, self.components, counts, strict=True)),
            recipes=(),
            correction=None,
        )
        return changed

    def _corrected(self, correction: Any) -> Self:
        """The same bins, on which every likelihood has this correction, or none."""
        if correction is self.correction:
            return self
        changed = copy.copy(self)
        vars(changed).update(bins=self.bins, correction=correction)
        return changed

    def __repr__(self) -> str:
        return "\n  ".join(["Dataset", *map(repr, self.components)])
