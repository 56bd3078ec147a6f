"""The posterior distribution of the likelihood ratio (Dempster 1974; Aitkin 1997)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table
from scipy.special import logsumexp

from gammalike.errors import InputError, unknown
from gammalike.fitting.problem import Hypothesis, Problem
from gammalike.fitting.statistic import ZETA
from gammalike.likelihood.prediction import generator
from gammalike.models.model import Model
from gammalike.models.parameter import Parameter
from gammalike.models.position_priors import FieldPrior
from gammalike.models.priors import Prior
from gammalike.parallel import serial_blas
from gammalike.significance.bayes.density import Density, require_known, with_source_defaults
from gammalike.significance.bayes.records import Priors, describe
from gammalike.significance.bayes.samplers import (
    MAX_STEPS,
    USUAL_STEPS,
    choose_method,
    draw,
    log_evidence,
    log_part_below,
)
from gammalike.significance.bayes.tested_source import (
    EVIDENCE,
    POSTERIOR,
    TestedSource,
    collect_priors,
    hypotheses,
    problem_for,
)
from gammalike.sky.values import Array, count, in_unit, number, positive, probability, read_only
from gammalike.storage import Saved

_CURVE_POINTS, _PROFILED = 2000, 500
_NUISANCES = ("integrated", "fixed", "free")


@dataclass(frozen=True, eq=False, repr=False)
class PLR(Saved, kind="plr"):
    """The result of `plr`. LR is the null's likelihood over the alternative's, so small values reject the null.

    Attributes
    ----------
    log_ratios, cumulative
        The curve: the posterior probability that ln LR is at most each value.
    log_glr
        ln of the generalised likelihood ratio, −TS/2. With fixed nuisance parameters no LR is lower.
    zeta, log_complement
        ln(1 − PLR(zeta)). By quadrature it stays finite long after the PLR has rounded to 1. From a chain it
        goes no lower than one independent sample.
    log_mean, log_std
        The posterior mean and standard deviation of ln LR.
    effective_size
        How many independent samples would be as precise.
    """

    log_ratios: Array
    cumulative: Array
    log_glr: float
    zeta: float
    log_complement: float
    log_mean: float
    log_std: float
    effective_size: float
    method: str
    nuisance: str
    priors: Priors
    flags: tuple[str, ...] = ()
    _log_moment: Callable[[float], float] | None = field(default=None, kw_only=True)

    extensions: ClassVar = {"table": "PLR"}
    unsaved: ClassVar = ("_log_moment",)

    def probability(self, zeta: Any = None) -> Any:
        """PLR(zeta), the posterior probability that LR ≤ zeta, for one value or several."""
        zetas = in_unit(self.zeta if zeta is None else zeta, "", "zeta")
        if not (zetas > 0).all():
            raise InputError(f"zeta must be above zero, not {zeta}.")
        curve = np.interp(np.log(zetas), self.log_ratios, self.cumulative, left=0.0, right=1.0)
        chances = np.where(zetas == self.zeta, 0.0 - math.expm1(self.log_complement), curve)
        return chances if chances.ndim else float(chances)

    def error(self, zeta: Any = None) -> Any:
        """The Monte Carlo or quadrature error of `probability`."""
        chance, floor = self.probability(zeta), (self.method == "emcee") / self.effective_size
        return np.sqrt((chance * (1 - chance) + floor) / self.effective_size)

    def rejects(self, zeta: float | None = None, p: float = 0.8) -> bool:
        """The (ζ, p) decision: whether the null is less than `zeta` times as likely, with a probability above `p`."""
        return bool(self.probability(zeta) > probability(p, "p"))

    @property
    def glr(self) -> float:
        return math.exp(min(self.log_glr, 700))

    def moment(self, order: float = 1.0) -> float:
        """The posterior mean of LR^order, up to order 1.

        With proper priors and a simple null, that of order 1 is Z₀/Z₁. Order 1 − b gives the fractional Bayes factor.
        """
        if not 0 < (order := number(order, "", "order")) <= 1:
            raise InputError(f"order must be above 0 and at most 1, not {order}.")
        if self._log_moment is None:
            raise InputError(
                "Moments of LR are integrals over the prior, which need the data and a null that is fixed."
            )
        with np.errstate(over="ignore"):
            return float(np.exp(self._log_moment(order)))

    @property
    def table(self) -> Table:
        errors = np.sqrt(self.cumulative * (1 - self.cumulative) / self.effective_size)
        return Table({"log_ratio": self.log_ratios, "plr": self.cumulative, "error": errors})

    def plot(self, ax: Any = None, *, p: float = 0.8) -> Any:
        """Draw the histogram and cumulative curve of LR, with (ζ, p), the GLR and the mean marked. Returns the axes."""
        from gammalike.plots.bayes import draw_plr

        marks = {"generalised LR": self.log_glr, "mean of ln LR": self.log_mean}
        errors = np.array(self.table["error"])
        return draw_plr(self.log_ratios, self.cumulative, errors, marks, self.zeta, probability(p, "p"), ax)

    @property
    def probability_text(self) -> str:
        """PLR(zeta) in print, however near to 1."""
        if -math.inf < self.log_complement < -9:
            return f"1 − 10^{self.log_complement / math.log(10):.1f}"
        return f"{self.probability():.4f} ± {self.error():.4f}"

    def __repr__(self) -> str:
        verdict = "rejected" if self.rejects() else "not rejected"
        lines = [
            f"PLR({self.zeta:g}) = {self.probability_text}, by {self.method}. At p = 0.8 the null is {verdict}.",
            f"ln LR = {self.log_mean:.2f} ± {self.log_std:.2f}, and ln GLR = {self.log_glr:.2f}. "
            f"Nuisance parameters are {self.nuisance}.",
        ]
        return "\n".join(lines + describe(self.priors, self.flags))


@serial_blas
def plr(
    data: Any,
    model: Hypothesis,
    name: str | Hypothesis,
    *,
    flux: Any = None,
    radius: Any = None,
    index: Any = None,
    priors: Mapping[str, Any] | None = None,
    zeta: float = ZETA,
    nuisance: str | None = None,
    method: str = "auto",
    steps: int = USUAL_STEPS,
    seed: int | None = None,
    systematics: bool | None = None,
) -> PLR:
    """The posterior distribution of the likelihood ratio between a model without a named source and with it.

    In place of the name, give an alternative hypothesis, and `model` is the null. The priors are as in `evidence`, but
    may be improper if the posterior is not.

    Parameters
    ----------
    zeta
        The ratio at which the result is summarised.
    nuisance
        What becomes of the parameters that both hypotheses leave free. They are "integrated" out of each likelihood,
        the default for a named source; or "fixed" at the null's fit, the default otherwise. With "free", each draw of
        them serves both likelihoods, and the ratio loses its ties to the GLR, the Bayes factor and the p-value.
    method, steps
        As in `posterior`.
    systematics
        As in `fit`.
    """
    model, name = hypotheses(data, model, name)
    given = collect_priors(model, name, priors, flux=flux, radius=radius, index=index)
    nuisance = nuisance or ("integrated" if isinstance(name, str) else "fixed")
    if nuisance not in _NUISANCES:
        raise unknown("nuisance option", nuisance, _NUISANCES)
    problem, zeta, random = problem_for(data, model, name, systematics), positive(zeta, "", "zeta"), generator(seed)
    steps = count(steps, "steps", MAX_STEPS)
    if not isinstance(name, str):
        return _of_hypotheses(problem, model, name, given, zeta, nuisance, method, steps, random)

    tested = TestedSource(problem, model, name, given, estimating=False)
    null, recorded = tested.null.model, tested.priors.named | tested.other_priors
    if nuisance != "free" and tested.other_priors:
        raise InputError('Priors on other parameters than the source\'s have an effect only with nuisance="free".')
    if tested.null.log_likelihood == -math.inf:
        ends = np.array([-math.inf, -math.inf]), np.array([0.0, 1.0])
        return PLR(*ends, -math.inf, zeta, -math.inf, -math.inf, 0.0, math.inf, "quadrature", nuisance, recorded)
    drawn = nuisance == "free" and bool(null.free_parameters)
    if tested.method(method, "emcee") != "kernels" or drawn:
        if isinstance(tested.priors.position, FieldPrior):
            raise InputError('nuisance="free" cannot search a whole field. Give the position a radius or a prior.')
        arguments = zeta, nuisance, method, steps, random
        found = _of_hypotheses(problem, null, tested.alternative(null), tested.all_priors, *arguments)
        return replace(found, priors=recorded | dict(found.priors), flags=tested.flags())

    marginal = nuisance == "integrated"
    integral = tested.integral(POSTERIOR, marginal=marginal, level=-math.log(zeta))
    heights, log_weights, size = integral.log_ratios(random)
    top = max(part.trials.top(part.source, part.area) for part, _ in integral.parts)

    @serial_blas
    def log_moment(order: float) -> float:
        if order < 1:
            return (
                tested.integral(EVIDENCE, marginal=marginal, level=-math.log(zeta), power=1 - order).log_whole
                - integral.log_whole
            )
        return -integral.log_whole if tested.priors.flux.proper else math.inf

    summary = _summarise(-heights, log_weights, -max(top, heights.max()), zeta)
    summary.update(log_complement=integral.log_complement, log_glr=-top if marginal else summary["log_glr"])
    return PLR(
        **summary,
        effective_size=size,
        method="quadrature",
        nuisance=nuisance,
        priors=recorded,
        flags=tested.flags(integral),
        _log_moment=log_moment,
    )


def _of_hypotheses(
    problem: Problem,
    null: Hypothesis,
    alternative: Hypothesis,
    given: Mapping[str, Any],
    zeta: float,
    nuisance: str,
    method: str,
    steps: int,
    random: np.random.Generator,
) -> PLR:
    fitted = problem.peak(null)
    if fitted.log_likelihood == -math.inf:
        raise InputError("The null gives no finite log-likelihood at its starting values.")
    shared = [name for name in alternative.free_parameters if name in null.free_parameters]
    if nuisance == "fixed":
        require_known(given, null, alternative)
        alternative = alternative.fixed_at({name: fitted.model.parameters[name].value for name in shared})
    else:
        require_known(given, alternative)
    given, held = with_source_defaults(problem, null, alternative, given), []
    if nuisance == "fixed" and isinstance(null, Model):
        held = [source for source in fitted.model.sources if source.norm_name in shared]
    density = Density(problem, alternative, given, held=held)
    method = choose_method(method, len(density.axes), "emcee")
    draws, simple = draw(density, method, steps, random), nuisance == "fixed" or not shared
    kept = draws.log_weights > draws.log_weights.max() - 700
    if simple:
        log_ratios = fitted.log_likelihood - draws.log_likelihoods[kept]
        least = min(fitted.log_likelihood - density.highest_likelihood, log_ratios.min())
    elif nuisance == "integrated":
        # A fit at each of a few hundred draws stands for the integral, with the volume of the best fit's.
        weights = np.exp(draws.log_weights - logsumexp(draws.log_weights)).cumsum()
        kept = np.searchsorted(weights, (np.arange(_PROFILED) + 0.5) / _PROFILED)
        named = (density.parameters(row) for row in density.values(draws.points[kept]))
        held_at = (
            alternative.with_parameters({key: Parameter(one[key], False) for key in one.keys() - shared})
            for one in named
        )
        log_ratios = fitted.log_likelihood - np.array([problem.peak(one).log_likelihood for one in held_at])
        log_ratios += _log_volume(problem, fitted.model, shared) - _log_volume(
            problem, problem.peak(alternative).model, shared
        )
        least = fitted.log_likelihood - density.highest_likelihood
        draws = draws._replace(log_weights=0 * draws.log_weights, effective_size=min(draws.effective_size, _PROFILED))
    else:
        others = [name for name in null.free_parameters if name not in shared]
        partner = Density(problem, fitted.model.frozen(*others) if others else fitted.model, {})
        named = (density.parameters(row) for row in density.values(draws.points[kept]))
        log_ratios = np.array([partner.log_likelihood_at(values) for values in named]) - draws.log_likelihoods[kept]
        least = fitted.log_likelihood - density.highest_likelihood

    @serial_blas
    def log_moment(order: float) -> float:
        way = choose_method("auto", len(density.axes), "nested")
        if order == 1 and not all(prior.proper for prior in density.priors.values() if isinstance(prior, Prior)):
            return math.inf
        part = log_evidence(Density(problem, alternative, given, 1 - order, held), way, random)[0] if order < 1 else 0.0
        return order * fitted.log_likelihood + part - log_evidence(density, way, random)[0]

    summary = _summarise(log_ratios, draws.log_weights[kept], least if simple else log_ratios.min(), zeta)
    summary["log_glr"] = least
    if summary["log_complement"] < -7 and method == "quadrature" and simple:
        below = log_part_below(density, fitted.log_likelihood - math.log(zeta))
        summary["log_complement"] = below - float(logsumexp(draws.log_weights))
    elif method == "emcee":
        summary["log_complement"] = max(summary["log_complement"], -math.log(draws.effective_size))
    return PLR(
        **summary,
        effective_size=draws.effective_size,
        method=method,
        nuisance=nuisance,
        priors=density.priors,
        _log_moment=log_moment if simple else None,
    )


def _log_volume(problem: Problem, model: Hypothesis, names: list[str]) -> float:
    """What integrating over these parameters adds to ln L at a fit, by Laplace's method and but for a constant."""
    objective = problem.objective(model)
    objective.measure_scales(objective.start)
    chosen = np.isin(objective.names, names) & ~objective.dormant(objective.start)
    return -float(np.linalg.slogdet(objective.hessian(objective.start)[np.ix_(chosen, chosen)])[1]) / 2


def _summarise(log_ratios: Array, log_weights: Array, least: float, zeta: float) -> dict[str, Any]:
    order = np.argsort(log_ratios := np.maximum(log_ratios, -1e300))
    values, logs = log_ratios[order], log_weights[order] - logsumexp(log_weights)
    weights = np.exp(logs)
    mean, cumulative = weights @ values, weights.cumsum() - weights / 2
    # Even in the odds, so that both tails are resolved.
    shares = 1 / (1 + np.exp(-np.sinh(np.linspace(-3.3, 3.3, _CURVE_POINTS))))
    ratios = np.r_[least, np.interp(shares, np.r_[0, cumulative], np.r_[least, values])]
    curve = float(np.interp(math.log(zeta), ratios, np.r_[0, shares], left=0.0, right=1.0))
    return {
        "log_ratios": read_only(ratios),
        "cumulative": read_only(np.r_[0, shares]),
        "log_glr": least,
        "zeta": zeta,
        "log_complement": math.log1p(-curve)
        if curve < 0.999
        else float(logsumexp(np.r_[-np.inf, logs[values > math.log(zeta)]])),
        "log_mean": float(mean),
        "log_std": math.sqrt(weights @ np.minimum(np.abs(values - mean), 1e100) ** 2),
    }
