"""A p-value, with how it was obtained."""

import math
from dataclasses import dataclass
from typing import ClassVar

from astropy.table import Table

from gammalike.fitting.statistic import LABELS
from gammalike.significance.sigma import to_p, to_sigma
from gammalike.storage import Saved

FLAG_MEANINGS = {
    "invalid_method": "the method was forced and does not hold here, so this p-value is not a false-alarm probability",
    "extrapolated": "the value is beyond the simulated range, so the p-value is extrapolated",
    "upper_limit": "no simulation came this high, so the true p-value may be far smaller",
    "frozen_after_fit": "values that were fitted to data are held fixed, which overstates the significance",
    "unchecked": "the likelihood cannot simulate, so the asymptotic form could not be checked",
}


@dataclass(frozen=True, repr=False)
class Significance(Saved, kind="significance"):
    """The chance that noise alone gives a TS at least this high.

    Attributes
    ----------
    log_p
        The natural logarithm of `p`, which is finite however strong the signal.
    method
        "wilks", "chernoff", "simulation" or "catalog"; `reason` says why.
    scope
        "global" if the position was searched for and that search is counted, else "local".
    simulations
        How many were run; 0 for a closed form.
    statistic
        What `ts` is a value of. It is "evidence" or "plr" only from a calibration of that.
    """

    ts: float
    log_p: float
    relative_error: float
    method: str
    reason: str
    scope: str
    flags: tuple[str, ...] = ()
    simulations: int = 0
    statistic: str = "ts"

    extensions: ClassVar = {"_row": "SIGNIFICANCE"}

    @property
    def p(self) -> float:
        return to_p(self.log_p)

    @property
    def error(self) -> float:
        """The Monte Carlo error of `p`."""
        return self.p * self.relative_error

    @property
    def sigma(self) -> float:
        """One-sided."""
        return to_sigma(self.log_p)

    def __repr__(self) -> str:
        shown = (
            f"{self.p:.3g}" if self.log_p > -700 or math.isinf(self.log_p) else f"10^{self.log_p / math.log(10):.0f}"
        )
        shown = "0" if math.isinf(self.log_p) else shown
        relation, beyond = ("≤", "≥ ") if "upper_limit" in self.flags else ("=", "")
        spread = f" ± {self.relative_error:.0%}" if self.relative_error and not beyond else ""
        runs = f" ({self.simulations} simulations)" if self.simulations else ""
        value = f"{LABELS[self.statistic]} {self.ts:.2f}"
        lines = [f"{value}: {self.scope} p {relation} {shown}{spread}, {beyond}{self.sigma:.2f}σ"]
        lines.append(f"Method: {self.method}{runs}. {self.reason}")
        return "\n".join(lines + [f"Flag: {flag}: {FLAG_MEANINGS[flag]}" for flag in self.flags])

    @property
    def _row(self) -> Table:
        row = {key: getattr(self, key) for key in ("ts", "p", "error", "sigma", "method", "scope", "reason")}
        return Table(rows=[row | {"flags": ",".join(self.flags)}])
