"""Bins merged into cells, for local problems."""

import gammalike as gl
from gammalike.likelihood.cells import focus_on
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood
from tests.fields import dense


def test_a_source_far_from_the_fine_cells_still_costs_photons():
    field = dense((80, 80))
    near, far = field.source("near", -2.5, 0, 500), field.source("far", 2.5, 0, 5000, 1.0)
    data, _ = field.observe(near, far)
    design = Design(data)
    likelihood = SkyLikelihood(design, gl.Model([gl.Background(), near]))
    local, _ = likelihood.at(likelihood.start).near([focus_on(design, near.shape, 1.6)])
    assert local.bins.size < design.bins.size / 2
    assert (local.source(far.shape, None, far.shape.vector, False).totals[0] > 0).all()
