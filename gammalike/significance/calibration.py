"""How high noise alone gets in a search: the whole curve of global p against its statistic."""

import logging
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError
from gammalike.fitting.maps import TSMap
from gammalike.fitting.statistic import LABELS
from gammalike.fitting.statistic_map import StatisticMap
from gammalike.significance.result import Significance
from gammalike.significance.settings import Settings
from gammalike.significance.sigma import from_sigma, log_chi2_tail, log_half_chi2_tail
from gammalike.significance.tail import Tail, tail_codec
from gammalike.sky.values import in_unit, positive, probability
from gammalike.storage import Saved

log = logging.getLogger("gammalike")


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Saved, kind="calibration"):
    """The result of `calibrate`.

    Attributes
    ----------
    method
        "importance" or "plain".
    settings
        The search that was simulated; None for a user's own statistic.
    mean_weight
        Of the importance samples. It should be 1 within a few per cent.
    """

    tail: Annotated[Tail, tail_codec("p")]
    method: str
    simulations: int
    settings: Settings | None
    mean_weight: float = 1.0

    pictured: ClassVar = True
    extensions: ClassVar = {"tail": "CALIBRATION"}

    @property
    def statistic(self) -> str | None:
        """One of "ts", "evidence" or "plr"; None for a user's own."""
        return self.settings.statistic if self.settings else None

    def p_value(self, ts: float | TSMap | StatisticMap) -> Significance:
        """The chance that noise gives a value this high. Given a map with the same settings, that of its peak."""
        if isinstance(ts, TSMap | StatisticMap):
            self.require_settings(Settings.of_map(ts))
            ts = np.nanmax(ts.heights().data)
        value = in_unit(ts, "", "ts")
        if value.ndim or np.isnan(value) or (self.statistic in ("ts", "plr") and value < 0):
            raise InputError(f"ts must be one number that is not negative, or a map, not {ts}.")
        log_p, error, flags = self.tail.chance(float(value))
        scope = "global" if self.settings is None or self.settings.positions > 1 else "local"
        reason = f"It is the chance that noise gives this much in {self.settings or 'the given statistic'}."
        found = float(value), log_p, float(error), "simulation", reason, scope, flags, self.simulations
        return Significance(*found, statistic=self.statistic or "ts")

    def threshold(self, *, sigma: float | None = None, false_alarm: float | None = None) -> float:
        """The value that noise exceeds anywhere with a given chance, or with that of a one-sided sigma."""
        if (sigma is None) == (false_alarm is None):
            raise InputError("Give either sigma or false_alarm.")
        log_p = (
            math.log(probability(false_alarm, "false_alarm"))
            if sigma is None
            else from_sigma(positive(sigma, "", "sigma"))
        )
        threshold = self.tail.threshold(log_p)
        if threshold > self.tail.levels[-1]:
            log.warning("A threshold of %.1f is beyond the simulated range, so it is extrapolated.", threshold)
        return threshold

    def require_settings(self, settings: Settings) -> None:
        if self.settings is None:
            raise InputError("This calibration is of another statistic, not of a TS map.")
        self.settings.require_same(settings)

    @property
    def table(self) -> Table:
        """The curve: `p` and its `error` apply from each `ts`, which is the calibrated statistic, up to the next."""
        return Table({"ts": self.tail.levels, "p": self.tail.p, "error": self.tail.error})

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve beside those of Wilks and Chernoff for one position. Returns the axes."""
        from gammalike.plots.curves import draw_calibration

        shown, others = np.isfinite(self.tail.levels), {}
        if self.settings:
            end = self.tail.levels[-1] if self.tail.power is None else self.tail.threshold(math.log(1e-10))
            levels = np.linspace(0.01, max(end, 30), 200)
            forms = {"Wilks": log_chi2_tail, "Chernoff": log_half_chi2_tail} if self.statistic == "ts" else {}
            for label, form in forms.items():
                others[f"{label}, one position"] = levels, np.exp([form(ts, 1) for ts in levels])
            if end > self.tail.levels[-1]:
                levels = np.linspace(self.tail.levels[-1], end, 50)
                others["extrapolated"] = levels, np.exp([self.tail.chance(ts).log_p for ts in levels])
            shown &= (self.tail.levels <= max(end, 30)) & (self.tail.levels > -3)
        measured = self.tail.levels[shown], self.tail.p[shown], self.tail.error[shown]
        sigmas = {sigma: math.exp(from_sigma(sigma)) for sigma in range(1, 7)}
        title, label = (
            f"Noise in {self.settings or 'the given statistic'}",
            LABELS.get(self.statistic or "", "Statistic"),
        )
        return draw_calibration(title, label, measured, others, sigmas, ax)

    def __repr__(self) -> str:
        lines = [
            f"Calibration of {self.settings or 'a given statistic'}, from {self.simulations} {self.method} simulations"
        ]
        for label, log_p in {
            "5%": math.log(0.05),
            "1%": math.log(0.01),
            "3σ": from_sigma(3),
            "5σ": from_sigma(5),
        }.items():
            if self.tail.power is not None or math.log(self.tail.p[-1]) <= log_p:
                level = self.tail.threshold(log_p)
                _, error, flags = self.tail.chance(level)
                lines.append(
                    f"{label} threshold: {level:.4g} (p known to {error:.0%}{''.join(f', {f}' for f in flags)})"
                )
        return "\n".join(lines)


def require_calibration(given: Any) -> None:
    if given is not None and not isinstance(given, Calibration):
        raise InputError(
            f"calibration must be a result of calibrate, not a {type(given).__name__}. "
            "Open a file with gammalike.read; a search has its own as .calibration."
        )
