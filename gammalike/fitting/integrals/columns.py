"""The `log_bayes_factor` and `plr` columns of a source table, with the default priors."""

import math
from dataclasses import replace
from typing import Any

from gammalike.fitting.integrals.area import Precision
from gammalike.fitting.integrals.plateau import Plateau
from gammalike.fitting.integrals.source import SourceIntegral
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.refit import Refitter
from gammalike.fitting.statistic import ZETA, flux_prior, flux_rule
from gammalike.fitting.testable import fits_kernels, is_seen
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.sparse.region import Region
from gammalike.models.position_priors import DiskPrior, FieldPrior
from gammalike.models.shapes import Extended, Point

_PRECISION = Precision(0.07, at_peak=True)
# Above this ln B, the PLR is 1 to every digit of a table.
_CERTAIN = 15.0
# In widths of a source's image.
_NEAR = 4.0


class BayesColumns:
    def __init__(self, refitter: Refitter) -> None:
        """Its model is the fitted one with all its sources. Away from each, one map of it serves for them all."""
        self.refitter, self.design, self.model = refitter, refitter.design, refitter.model
        data: Any = getattr(self.design.data, "sky", self.design.data)
        self._flux = flux_prior(data, None)
        self._rule = flux_rule(data, self._flux)
        self._plateaus: dict[tuple, Plateau] = {}

    def of(self, name: str, null_height: float) -> dict[str, float]:
        """The columns, where they apply. `null_height` is ln L after a refit without that source."""
        design, source = self.design, self.model.source(name)
        given: dict[str, Any] = {}
        share = 0.0
        if isinstance(design.data, Region):
            if isinstance(source.shape, Extended):
                return {}
            # The prior spans the whole sky, and what is asked is whether a source lies in this part of it.
            disk = DiskPrior((source.shape.ra.value, source.shape.dec.value), _NEAR * image_width(design, source))
            given, share = {"position": disk, "flux": self._flux}, math.log(disk.solid_angle / 4 / math.pi)
        if not fits_kernels(self.model, source) or not is_seen(design, source):
            return {}
        if null_height == -math.inf:
            return {"log_bayes_factor": math.inf, "plr": 1.0}
        priors, plateau = SourcePriors.of(design, source, given), None
        levelled = self._rule._replace(level=-math.log(ZETA))
        if isinstance(priors.position, FieldPrior):
            index = priors.shape.get("index") or source.spectrum.typical_index
            # The rest of the field adds little, and much the same for any size, so a point stands for a disk there.
            key, point = (priors.position, index), replace(source, shape=Point(0, 0))
            if key not in self._plateaus:
                self._plateaus[key] = Plateau(design, self.model.frozen(), priors._replace(source=point), levelled)
            plateau = self._plateaus[key]
        certain = self.refitter.log_likelihood - null_height > 2 * _CERTAIN
        integral = SourceIntegral(
            self.refitter, null_height, priors, self._rule if certain else levelled, _PRECISION, plateau
        )
        plr = 0.0 - math.expm1(integral.log_complement)
        if not certain and integral.parts[0][0].blended:
            integral = integral.with_rule(self._rule)
        return {"log_bayes_factor": integral.log_whole + share, "plr": plr}
