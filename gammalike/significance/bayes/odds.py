"""Bayes factors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table
from scipy.special import expit, logit

from gammalike.errors import InputError
from gammalike.fitting.problem import Hypothesis, Problem
from gammalike.fitting.statistic import require_proper
from gammalike.likelihood.prediction import generator
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.priors import Prior
from gammalike.parallel import serial_blas
from gammalike.progress import track
from gammalike.significance.bayes.density import Density, require_known, with_source_defaults
from gammalike.significance.bayes.records import Priors, describe
from gammalike.significance.bayes.samplers import choose_method, log_evidence
from gammalike.significance.bayes.tested_source import EVIDENCE, TestedSource, collect_priors, hypotheses, problem_for
from gammalike.sky.values import positive, probability
from gammalike.storage import Saved

_WORST_ERROR = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Saved, kind="evidence"):
    """The result of `evidence`.

    Attributes
    ----------
    log_bayes_factor, error
        ln(Z₁ / Z₀), which is positive for the source or the alternative, and its numerical error.
    method
        "quadrature" or "nested".
    priors
        By the names of the parameters. Any other free parameter has the same flat prior in both hypotheses.
    fraction
        The b of a fractional Bayes factor, or None.
    """

    log_bayes_factor: float
    error: float
    method: str
    priors: Priors
    fraction: float | None = None
    flags: tuple[str, ...] = ()
    _redo: Callable[[Mapping[str, Any]], Evidence] | None = field(default=None, kw_only=True)

    extensions: ClassVar = {"_row": "EVIDENCE"}
    unsaved: ClassVar = ("_redo",)

    @property
    def bayes_factor(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_bayes_factor))

    @property
    def odds_text(self) -> str:
        """The Bayes factor in print, however large."""
        huge = 700 < abs(self.log_bayes_factor) < math.inf
        return f"10^{self.log_bayes_factor / math.log(10):.0f}" if huge else f"{self.bayes_factor:.3g}"

    def posterior_odds(self, prior_odds: float = 1.0) -> float:
        return self.bayes_factor * positive(prior_odds, "", "prior_odds")

    def posterior_probability(self, prior_probability: float = 0.5) -> float:
        """Of the alternative, if it and the null are the only possibilities."""
        return float(expit(self.log_bayes_factor + logit(probability(prior_probability, "prior_probability"))))

    def sensitivity(self, changes: Sequence[Mapping[str, Any]] | None = None) -> Table:
        """ln B with other priors. Each of `changes` replaces some; by default each is narrowed and widened in turn."""
        if self._redo is None:
            raise InputError("A reopened result has no data. Call evidence again with other priors.")
        if changes is None:
            varied = {name: prior.variations() for name, prior in self.priors.items() if hasattr(prior, "variations")}
            changes = [{name: other} for name, others in varied.items() for other in others]
        rows, seen = [("as recorded", self.log_bayes_factor, self.error)], [dict(self.priors)]
        alone = len({owner_of(name) for name in self.priors}) == 1
        for change in track(changes, "Other priors", len(changes)):
            result = self._redo(change)
            different = {name: prior for name, prior in result.priors.items() if prior != self.priors.get(name)}
            if result.priors not in seen:
                short = {name.rpartition(".")[2] if alone else name: prior for name, prior in different.items()}
                label = "; ".join(line.removeprefix("Prior on ").partition(" on ra ")[0] for line in describe(short))
                rows.append((label, result.log_bayes_factor, result.error))
                seen.append(dict(result.priors))
        table = Table(rows=rows, names=("priors", "log_bayes_factor", "error"))
        table["priors"].format, table["log_bayes_factor"].format, table["error"].format = "<", "{:.2f}", "{:.2f}"
        return table

    def __repr__(self) -> str:
        kind = "ln B" if self.fraction is None else f"Fractional ln B (b = {self.fraction:g})"
        headline = f"{kind} = {self.log_bayes_factor:.2f} ± {max(self.error, 0.005):.2f}, by {self.method}"
        return "\n".join([headline + " sampling" * (self.method == "nested"), *describe(self.priors, self.flags)])

    @property
    def _row(self) -> Table:
        row = {key: getattr(self, key) for key in ("log_bayes_factor", "error", "method")}
        return Table(rows=[row | {"flags": ",".join(self.flags)}])


@serial_blas
def evidence(
    data: Any,
    model: Hypothesis,
    name: str | Hypothesis,
    *,
    flux: Any = None,
    radius: Any = None,
    index: Any = None,
    priors: Mapping[str, Any] | None = None,
    fraction: float | None = None,
    method: str = "auto",
    seed: int | None = None,
    systematics: bool | None = None,
) -> Evidence:
    """The Bayes factor of a model with a named source against the same model without it.

    In place of the name, give an alternative hypothesis, and `model` is the null. Both are then sky models or both
    `Likelihood` objects.

    Parameters
    ----------
    flux
        The prior on the source's photon flux over the analysed energies, or the ends of a log-uniform one.
    radius
        Its position is uniform within this distance of where the model has it.
    index
        A prior, the ends of a uniform one, or a number to fix it at.
    priors
        By the names of parameters, such as "Crab.position". The manual gives the defaults.
    fraction
        b, between 0 and 1, for O'Hagan's fractional Bayes factor, which allows improper priors.
    method
        "quadrature" or "nested"; by default the first where it applies. `seed` is for the second.
    systematics
        As in `fit`.
    """
    model, name = hypotheses(data, model, name)
    given = collect_priors(model, name, priors, flux=flux, radius=radius, index=index)
    fraction, problem = (
        None if fraction is None else probability(fraction, "fraction"),
        problem_for(data, model, name, systematics),
    )

    @serial_blas
    def redo(changes: Mapping[str, Any]) -> Evidence:
        short = {key: changes[key] for key in ("flux", "radius", "index") if key in changes and isinstance(name, str)}
        merged = given | collect_priors(
            model, name, {key: one for key, one in changes.items() if key not in short}, **short
        )
        found = _of_source if isinstance(name, str) else _of_hypotheses
        return Evidence(*found(problem, model, name, merged, fraction, method, generator(seed)), _redo=redo)

    return redo({})


def _of_source(
    problem: Problem,
    model: Model,
    name: str,
    given: Mapping[str, Any],
    fraction: float | None,
    method: str,
    random: np.random.Generator,
) -> tuple[float, float, str, dict[str, Any], float | None, tuple[str, ...]]:
    tested = TestedSource(problem, model, name, given, estimating=False)
    if fraction is None:
        require_proper(tested.priors.flux, "the flux")
    chosen, priors = tested.method(method, "nested"), tested.priors.named
    if tested.null.log_likelihood == -math.inf:
        return math.inf, 0.0, "quadrature", priors, fraction, tested.flags()
    if chosen != "kernels":
        null = tested.null.model
        general = _of_hypotheses(problem, null, tested.alternative(null), tested.all_priors, fraction, method, random)
        value, error, chosen, used = general[:4]
        return (
            value,
            error,
            chosen,
            priors | {key: used[key] for key in tested.other_priors},
            fraction,
            tested.flags(),
        )
    whole = tested.integral(EVIDENCE)
    value, error, flags = whole.log_whole, whole.error, tested.flags(whole)
    if fraction is not None:
        part = tested.integral(EVIDENCE, power=fraction)
        value, error = value - part.log_whole, math.hypot(error, part.error)
    if not error < _WORST_ERROR:
        raise InputError(f'The quadrature for {name!r} did not converge. Narrow the priors, or use method="nested".')
    return value, error, "quadrature", priors, fraction, flags


def _of_hypotheses(
    problem: Problem,
    null: Hypothesis,
    alternative: Hypothesis,
    given: Mapping[str, Any],
    fraction: float | None,
    method: str,
    random: np.random.Generator,
) -> tuple[float, float, str, dict[str, Any], float | None, tuple[str, ...]]:
    require_known(given, null, alternative)
    given = with_source_defaults(problem, null, alternative, given)
    densities = [Density(problem, model, given) for model in (alternative, null)]
    own, other = (density.priors for density in densities)
    for name, prior in (own | other).items() if fraction is None else ():
        # A constant that both hypotheses share cancels.
        if own.get(name) != other.get(name):
            for one in (own.get(name), other.get(name)):
                if isinstance(one, Prior):
                    require_proper(one, name)
            if not isinstance(prior, Prior) and name not in given:
                raise InputError(f"{name} is free in only one hypothesis, so it needs a DiskPrior or a BoxPrior.")
    method, signs = choose_method(method, max(len(density.axes) for density in densities), "nested"), [1, -1]
    if fraction is not None:
        densities += [Density(problem, model, given, fraction) for model in (alternative, null)]
        signs += [-1, 1]
    values, errors = np.array([log_evidence(density, method, random) for density in densities]).T
    if np.isinf(values[:2]).all():
        raise InputError("Both hypotheses forbid these data.")
    finite = np.isfinite(values)
    value = float(values @ signs) if finite.all() else float(values[0] - values[1])
    return value, float(np.linalg.norm(errors[finite])), method, other | own, fraction, ()
