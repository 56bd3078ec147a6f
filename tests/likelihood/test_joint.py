import numpy as np
import pytest

import gammalike as gl
from gammalike.likelihood.state import State
from tests import fields


def two_observations():
    field = fields.sparse()
    source = field.source("s", 0.2, 0.1, 200)
    (first, model), (second, _) = field.observe(source, seed=1), field.observe(source, seed=2)
    return first, second, model.freed("s.position")


def test_a_joint_of_sky_models_is_the_fit_of_both_datasets_at_the_cost_of_its_parts(monkeypatch):
    first, second, model = two_observations()
    calls, start = [], State.__init__
    monkeypatch.setattr(State, "__init__", lambda *arguments: calls.append(1) or start(*arguments))
    together = gl.fit(gl.Dataset(first.components + second.components), model)
    single = len(calls)
    joint = gl.fit([first, second], gl.Joint([model, model]))
    assert joint.valid and joint.log_likelihood == pytest.approx(together.log_likelihood, abs=2e-3)
    assert len(calls) - single < 4 * single
    for name in model.free_parameters:
        assert abs(joint.values[name] - together.values[name]) < 0.05 * together.errors[name]
        assert joint.errors[name] == pytest.approx(together.errors[name], rel=0.03, abs=0)


class KnownIndex(gl.Likelihood):
    parameters = {"s.index": gl.Parameter(2.0)}  # noqa: RUF012

    def log_likelihood(self, values, data):
        return -0.5 * ((values["s.index"] - data) / 0.05) ** 2


def test_a_user_s_likelihood_is_a_penalty_on_a_sky_model():
    data, _, model = two_observations()
    alone = gl.fit(data, model)
    wanted = alone.values["s.index"] + 0.05
    both = gl.fit([data, wanted], gl.Joint([model, KnownIndex()]))
    weights = np.array([alone.errors["s.index"], 0.05]) ** -2
    assert both.valid and both.errors["s.index"] == pytest.approx(weights.sum() ** -0.5, rel=0.03)
    assert both.values["s.index"] == pytest.approx(
        np.average([alone.values["s.index"], wanted], weights=weights), abs=2e-3
    )
