"""The methods that a user can ask for, and the closed forms among them."""

from gammalike.errors import unknown
from gammalike.significance.regularity import Choice
from gammalike.significance.result import Significance
from gammalike.significance.sigma import log_chi2_tail, log_half_chi2_tail

METHODS = ("auto", "wilks", "chernoff", "simulation", "catalog")

# Fits do not resolve a TS smaller than this from none.
ZERO_TS = 1e-4


def check_method(method: str) -> str:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    return method


def settle(method: str, choice: Choice) -> Choice:
    """The method to use: the valid one, or the user's, flagged if it does not hold."""
    if method in ("auto", choice.method):
        return choice
    if method == "simulation":
        return Choice(method, f"It was asked for. {choice.reason}")
    if method == "catalog":
        reason = "It was asked for: half the tail of χ² with 4 degrees of freedom, as the LAT catalogues quote."
        return Choice(method, f"{reason} It takes no account of the area searched.", ("invalid_method",))
    return Choice(
        method, f"It was asked for, but the valid method is {choice.method}. {choice.reason}", ("invalid_method",)
    )


def closed_form(ts: float, choice: Choice, dof: int) -> Significance:
    """A closed form counts no trials, so it is always local."""
    if choice.method == "wilks":
        log_p = log_chi2_tail(ts, max(dof, 1))
    else:
        log_p = log_half_chi2_tail(ts, 4 if choice.method == "catalog" else 1)
    return Significance(ts, log_p, 0.0, choice.method, choice.reason, "local", choice.flags)
