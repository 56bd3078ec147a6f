"""The `log_bayes_factor` and `plr` columns of a source table, with the default priors."""

import math
from typing import Any

from gammalike.fitting.integrals.area import MOST_DIMENSIONS, Precision
from gammalike.fitting.integrals.plateau import Plateau
from gammalike.fitting.integrals.source import SourceIntegral, coupled_emitters
from gammalike.fitting.integrals.source_priors import SourcePriors
from gammalike.fitting.refit import Outcome
from gammalike.fitting.statistic import ZETA, flux_prior, flux_rule
from gammalike.fitting.testable import fits_kernels, is_seen
from gammalike.likelihood.folding import Folder
from gammalike.likelihood.poisson import image_width
from gammalike.likelihood.sparse.region import Region
from gammalike.models.model import Model
from gammalike.models.position_priors import DiskPrior, FieldPrior
from gammalike.models.shapes import Extended

_PRECISION = Precision(0.15, at_peak=True)
# Above this ln B, the PLR is 1 to every digit of a table.
_CERTAIN = 25.0
# In widths of a source's image.
_NEAR = 4.0


class BayesColumns:
    def __init__(self, folder: Folder, model: Model) -> None:
        """`model` is the fitted one with all its sources. Away from each, one map of it serves for them all."""
        self.folder, self.model = folder, model
        data: Any = getattr(folder.data, "sky", folder.data)
        self._flux = flux_prior(data, None)
        self._rule = flux_rule(data, self._flux)
        self._plateaus: dict[tuple, Plateau] = {}

    def fill(self, row: dict[str, Any], null: Outcome) -> dict[str, Any]:
        """A source's row with the columns added, where they apply. `null` is the refit without that source."""
        folder, source = self.folder, self.model.source(row["name"])
        given: dict[str, Any] = {}
        share = 0.0
        if isinstance(folder.data, Region):
            if isinstance(source.shape, Extended):
                return row
            # The prior spans the whole sky, and what is asked is whether a source lies in this part of it.
            disk = DiskPrior((source.shape.ra.value, source.shape.dec.value), _NEAR * image_width(folder, source))
            given, share = {"position": disk, "flux": self._flux}, math.log(disk.solid_angle / 4 / math.pi)
        priors = SourcePriors.of(folder, source, given)
        if not fits_kernels(self.model, source) or not is_seen(folder, source) or priors.dimensions > MOST_DIMENSIONS:
            return row
        if null.log_likelihood == -math.inf:
            return row | {"log_bayes_factor": math.inf, "plr": 1.0}
        levelled, plateau, rest = self._rule._replace(level=-math.log(ZETA)), None, null.model
        if isinstance(priors.position, FieldPrior):
            sizes = [one.value for one in list(source.shape.parameters.values())[2:]]
            key = (
                priors.position,
                priors.shape.get("index") or source.spectrum.typical_index,
                type(source.shape),
                *sizes,
            )
            if key not in self._plateaus:
                self._plateaus[key] = Plateau.of(folder, self.model, priors, levelled, marginal=True)
            plateau = self._plateaus[key]
        coupled = coupled_emitters(folder, rest, priors, null.responding)
        marginal, plr = SourceIntegral(folder, rest, priors, coupled, self._rule, _PRECISION, plateau, self.model), 1.0
        if marginal.log_whole < _CERTAIN or len(coupled) > len(rest.backgrounds):
            plr = 0.0 - math.expm1(
                SourceIntegral(folder, rest, priors, [], levelled, _PRECISION, plateau).log_complement
            )
        flags = ",".join(filter(None, [row["flags"], "evidence_rough" * marginal.tangled]))
        return row | {"log_bayes_factor": marginal.log_whole + share, "plr": plr, "flags": flags}
