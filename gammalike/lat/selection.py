"""Cuts on photons: those that are asked for, and those that a file has had already."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from gammalike.errors import InputError
from gammalike.lat.filters import Filter
from gammalike.likelihood.component import ENERGY_TOLERANCE

CLASSES = {2: "TRANSIENT100E", 4: "TRANSIENT100", 8: "TRANSIENT020E", 16: "TRANSIENT020", 32: "TRANSIENT010E"}
CLASSES |= {64: "TRANSIENT010", 128: "SOURCE", 256: "CLEAN", 512: "ULTRACLEAN", 1024: "ULTRACLEANVETO"}
CLASSES |= {2048: "SOURCEVETO", 32768: "TRANSIENT100S", 65536: "TRANSIENT015S"}
# The next looser classes, which hold every photon of each. SOURCEVETO lacks some ULTRACLEANVETO photons.
_PARENTS = {2: [1], 4: [2], 8: [2], 16: [4, 8], 32: [8], 64: [16, 32], 128: [64], 256: [128], 512: [256], 1024: [512]}
_PARENTS |= {2048: [128], 65536: [32768]}
TYPES = {1: "FRONT", 2: "BACK"} | {4 << k: f"PSF{k}" for k in range(4)} | {64 << k: f"EDISP{k}" for k in range(4)}
PARTITIONS = {3: "FB", 60: "PSF", 960: "EDISP"}
_VERSIONS = {"P8R2": "V6", "P8R3": "V3"}


@dataclass(frozen=True)
class Selection:
    """None is no cut. A range keeps its upper end and not its lower, as gtselect does."""

    emin: float | None = None
    emax: float | None = None
    tmin: float | None = None
    tmax: float | None = None
    zmax: float | None = None
    evclass: int | None = None
    evtype: int | None = None
    cone: tuple[float, float, float] | None = None
    """ra, dec and radius."""
    phases: tuple[float, float] | None = None
    filter: Filter | None = None
    roicut: bool = False
    release: str | None = None
    """Of the photons, such as "P8R3"."""

    def or_recorded(self, cuts: Sequence[Self]) -> Self:
        """With what is unset taken from the tightest of these cuts."""
        tightest: dict[str, Any] = {
            "emin": max,
            "emax": min,
            "zmax": min,
            "evclass": _cleanest,
            "evtype": _narrowest,
            "phases": _shortest,
            "release": min,
        }
        unset = [key for key in tightest if getattr(self, key) is None]
        found = {key: [value for cut in cuts if (value := getattr(cut, key)) is not None] for key in unset}
        return replace(self, **{key: tightest[key](values) for key, values in found.items() if values})

    def within(self, files: Sequence[tuple[Path, Sequence[Self]]]) -> Self:
        """With what is unset taken from the files' own cuts. It is refused if it needs photons that they have lost."""
        own = self.or_recorded([cut for _, cuts in files for cut in cuts])
        # A mask such as the data server's 65544 is a union of classes, and there is no response for it.
        if self.evclass is None and own.evclass not in CLASSES:
            own = replace(own, evclass=128)
        own = replace(own, evtype=own.evtype or 3)
        if own.evclass not in CLASSES:
            raise InputError(f"selection.evclass is {own.evclass}, but must be one of {', '.join(map(str, CLASSES))}.")
        if not own.partition:
            raise InputError(
                f"selection.evtype is {own.evtype}, but must add up types of one kind: 1 and 2, 4 to 32, or 64 to 512."
            )
        for path, its_cuts in files:
            for cut in its_cuts:
                if loss := own._lost_to(cut):
                    raise InputError(f"{path} has only {loss}. The missing photons would bias every flux.")
        return own

    def _lost_to(self, cut: Self) -> str | None:
        assert self.evclass and self.evtype
        if cut.release and cut.release != self.release:
            return f"{cut.release} photons, unlike another file"
        if cut.emin and self.emin < cut.emin * (1 - ENERGY_TOLERANCE):  # type: ignore[operator]
            return f"energies above {cut.emin:g} MeV, but selection.emin is {self.emin:g}"
        if cut.emax and self.emax > cut.emax * (1 + ENERGY_TOLERANCE):  # type: ignore[operator]
            return f"energies below {cut.emax:g} MeV, but selection.emax is {self.emax:g}"
        if cut.zmax and self.zmax > cut.zmax + 1e-6 and cut.zmax < 180:  # type: ignore[operator]
            return f"zenith angles below {cut.zmax:g}°, but selection.zmax is {self.zmax:g}"
        if cut.evclass and not _is_within(self.evclass, cut.evclass):
            return f"event class {cut.evclass}, which does not hold all of selection.evclass {self.evclass}"
        if cut.evtype and cut.evtype not in PARTITIONS and self.evtype & ~cut.evtype:
            return f"event type {cut.evtype}, but selection.evtype is {self.evtype}"
        if (
            cut.phases
            and self.phases
            and (self.phases[0] - cut.phases[0]) % 1 + self.phase_share > cut.phase_share + 1e-9
        ):
            return (
                f"phases {cut.phases[0]:g} to {cut.phases[1]:g}, but the selection has {self.phases[0]:g} "
                f"to {self.phases[1]:g}"
            )
        return None

    @property
    def partition(self) -> str | None:
        """The kind of event type that it uses, if it keeps to one."""
        return next((name for whole, name in PARTITIONS.items() if not (self.evtype or 3) & ~whole), None)

    @property
    def types(self) -> list[str]:
        return [name for bit, name in TYPES.items() if bit & (self.evtype or 3)]

    @property
    def phase_share(self) -> float:
        return 1.0 if self.phases is None else (self.phases[1] - self.phases[0]) % 1 or 1.0

    def irfs(self, given: str | None) -> str:
        """The name of the response: the given one if it fits these photons, or else the one that does."""
        wanted, release = CLASSES[self.evclass or 128], self.release or "P8R3"
        usual = f"{release}_{wanted}_{_VERSIONS.get(release, 'V3')}"
        if not given or given.upper() == "CALDB":
            return usual
        parts = re.fullmatch(r"(P8R\d)_([A-Z0-9]+)_V\d+", given.strip().upper())
        if not parts or parts[2] != wanted or parts[1] != (self.release or parts[1]):
            raise InputError(
                f"gtlike.irfs is {given}, but these photons need {usual}: they are {release}, of "
                f"event class {self.evclass}. Leave gtlike.irfs out to get it."
            )
        return parts[0]

    @property
    def time_range(self) -> tuple[float, float]:
        return self.tmin or -math.inf, self.tmax or math.inf


def _is_within(tight: int, loose: int) -> bool:
    return bool(tight & loose) or any(_is_within(parent, loose) for parent in _PARENTS.get(tight, ()))


def _cleanest(classes: list[int]) -> int:
    return next((one for one in classes if all(_is_within(one, other) for other in classes)), max(classes))


def _shortest(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    return min(ranges, key=lambda phases: (phases[1] - phases[0]) % 1)


def _narrowest(masks: list[int]) -> int:
    return min(masks, key=lambda mask: (mask in PARTITIONS, mask.bit_count()))
