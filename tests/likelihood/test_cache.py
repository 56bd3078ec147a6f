"""What a dataset keeps between its analyses."""

import numpy as np

from gammalike.likelihood.cache import Cache


def test_a_long_series_does_not_push_out_the_rest():
    cache = Cache(0)
    cache.get("footprint", lambda: np.zeros(10))
    for step in range(20):
        cache.get(step, lambda: np.zeros(1_000_000), "information")
    assert "footprint" in cache and 19 in cache and 10 not in cache
