"""Posterior distributions of a model's parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table

from gammalike.errors import InputError, unknown
from gammalike.fitting.integrals.source import SourceIntegral
from gammalike.fitting.problem import Hypothesis, check_hypothesis
from gammalike.fitting.table import summary
from gammalike.likelihood.prediction import generator
from gammalike.models.model import Model
from gammalike.models.position_priors import FieldPrior
from gammalike.parallel import serial_blas
from gammalike.significance.bayes.density import Density, position_columns, require_known
from gammalike.significance.bayes.position_map import PositionMap
from gammalike.significance.bayes.records import Priors, describe
from gammalike.significance.bayes.samplers import MAX_STEPS, USUAL_STEPS, choose_method, draw, spread
from gammalike.significance.bayes.tested_source import POSTERIOR, TestedSource, collect_priors, hypotheses, problem_for
from gammalike.sky.directions import to_vector
from gammalike.sky.values import Array, count, probability, read_only
from gammalike.storage import Saved

ONE_SIGMA = math.erf(0.5**0.5)


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Saved, kind="posterior"):
    """The result of `posterior`. A parameter's name may leave out the source, if that leaves no doubt.

    Attributes
    ----------
    samples
        Equally weighted, with a column for each of `names`. A source's "flux" is over the analysed energies.
    method
        "quadrature", whose grid they are drawn from, or "emcee".
    effective_size
        How many independent samples they are worth.
    """

    names: tuple[str, ...]
    samples: Array
    method: str
    effective_size: float
    priors: Priors
    flags: tuple[str, ...] = ()
    source: str | None = None
    """The one that was named, whose parameters go first among those with a short name."""

    extensions: ClassVar = {"table": "PARAMETERS", "samples": "SAMPLES"}

    def __getitem__(self, name: str) -> Array:
        """One parameter's samples."""
        name = f"{self.source}.{name}" if f"{self.source}.{name}" in self.names else name
        matches = [name] if name in self.names else [full for full in self.names if full.rpartition(".")[2] == name]
        if len(matches) != 1:
            raise unknown("parameter", name, self.names)
        return self.samples[:, self.names.index(matches[0])]

    def interval(self, name: str, level: float = ONE_SIGMA, *, shortest: bool = False) -> tuple[float, float]:
        """The credible interval with equal tails, or the `shortest` one, which can start at a limit."""
        outside = 1 - probability(level, "level")
        starts = np.linspace(0, outside, 201) if shortest else np.array([outside / 2])
        lows, highs = np.quantile(self[name], np.clip([starts, starts + 1 - outside], 0, 1))
        best = np.argmin(highs - lows)
        return float(lows[best]), float(highs[best])

    def upper_limit(self, name: str = "flux", confidence: float = 0.95) -> float:
        return float(np.quantile(self[name], probability(confidence, "confidence")))

    def position_map(self, name: str | None = None) -> PositionMap:
        """The posterior of a source's position, with its credible regions. A lone one need not be named."""
        moving = [full[:-3] for full in self.names if full.endswith(".ra") and f"{full[:-3]}.dec" in self.names]
        name = name or (self.source if self.source in moving else None)
        if name is None and len(moving) != 1:
            raise InputError(
                f"This posterior has {len(moving)} sources whose position varies, so name one or give it a prior."
            )
        if (name := name or moving[0]) not in moving:
            raise unknown("source whose position varies", name, moving)
        return PositionMap.of(name, to_vector(self[f"{name}.ra"], self[f"{name}.dec"]), self.effective_size)

    @property
    def table(self) -> Table:
        """For each parameter: its mean, standard deviation and median, and the ends of its 68% and 95% intervals."""
        shares = {
            "median": 0.5,
            "low_68": (1 - ONE_SIGMA) / 2,
            "high_68": (1 + ONE_SIGMA) / 2,
            "low_95": 0.025,
            "high_95": 0.975,
        }
        columns = {"mean": self.samples.mean(axis=0), "std": self.samples.std(axis=0)}
        columns |= dict(zip(shares, np.quantile(self.samples, list(shares.values()), axis=0), strict=True))
        table = Table({"name": self.names} | columns)
        for name in columns:
            table[name].format = "{:.3g}" if name == "std" else "{:.7g}"
        return table

    def plot(self, figure: Any = None, *, names: list[str] | None = None) -> Any:
        """Draw a corner plot of some or all parameters, with 68% and 95% contours. Returns the figure."""
        from gammalike.plots.bayes import draw_corner

        return draw_corner({name: self[name] for name in names or self.names}, figure)

    def __repr__(self) -> str:
        headline = f"Posterior by {self.method}, worth {self.effective_size:.0f} independent samples"
        shown = summary(self.table, ["name", "median", "std", "low_68", "high_68"])
        return "\n".join([headline, shown, *describe(self.priors, self.flags)])


@serial_blas
def posterior(
    data: Any,
    model: Hypothesis,
    name: str | None = None,
    *,
    flux: Any = None,
    radius: Any = None,
    index: Any = None,
    priors: Mapping[str, Any] | None = None,
    method: str = "auto",
    steps: int = USUAL_STEPS,
    seed: int | None = None,
    systematics: bool | None = None,
) -> Posterior:
    """The posterior of one named source, or of all free parameters of a sky model or a `Likelihood`.

    The priors are given as in `evidence`, and may be improper if the posterior is not. The source is taken as real, so
    by default its flux is flat, and a position that came from the data lies near where the model has it.

    Parameters
    ----------
    method
        "quadrature" or "emcee"; by default the first where it applies.
    steps
        The most that a chain may take. One that has not converged by then is refused.
    systematics
        As in `fit`.
    """
    given = collect_priors(model, name, priors, flux=flux, radius=radius, index=index)
    problem, steps, random = (
        problem_for(data, model, name if name is None or isinstance(model, Model) else None, systematics),
        count(steps, "steps", MAX_STEPS),
        generator(seed),
    )
    recorded: dict[str, Any] = {}
    if name is None:
        require_known(given, model := check_hypothesis(data, model))
    else:
        tested = TestedSource(problem, *hypotheses(data, model, str(name)), given, estimating=True)
        if isinstance(tested.priors.position, FieldPrior):
            raise InputError("A posterior needs a DiskPrior or a BoxPrior. For a whole field, make an evidence_map.")
        null = tested.null.model
        if tested.method(method, "emcee") == "kernels":
            return _of_source(tested, tested.integral(POSTERIOR), random)
        model, given, recorded = tested.alternative(null), tested.all_priors, tested.priors.named
    density = Density(problem, model, given)
    method = choose_method(method, len(density.axes), "emcee")
    draws = draw(density, method, steps, random)
    points = spread(*draws.boxes, draws.log_weights, random) if draws.boxes else draws.points
    size = min(draws.effective_size, len(points))
    return Posterior(
        tuple(density.names), read_only(density.values(points)), method, size, recorded | density.priors, source=name
    )


def _of_source(tested: TestedSource, integral: SourceIntegral, random: np.random.Generator) -> Posterior:
    priors, part = tested.priors, integral.parts[0][0]
    cloud = part.cloud()
    points = spread(cloud.corners, cloud.widths, cloud.log_masses, random)
    vectors, values = priors.places(points[:, :-1])
    columns = [np.exp(points[:, -1]).clip(priors.flux.low, priors.flux.high), values]
    keys = ["flux", *priors.shape]
    if part.area:
        columns, keys = [*columns, position_columns(part.area, vectors)], [*keys, "ra", "dec"]
    names = tuple(f"{priors.source.name}.{key}" for key in keys)
    flags = tuple(flag for flag in tested.flags(integral) if flag != "prior_centred_on_fit")
    return Posterior(
        names,
        read_only(np.column_stack(columns)),
        "quadrature",
        min(part.error**-2, len(points)),
        priors.named,
        flags,
        priors.source.name,
    )
