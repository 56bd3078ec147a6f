import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings
from matplotlib import pyplot

from tests.products import write_products

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public LAT data. Continuous integration must have it."""
    folder = os.environ.get("GAMMALIKE_DATA")
    if folder and Path(folder, "galactic-centre").is_dir():
        return Path(folder).resolve()
    reason = "needs real LAT data: set GAMMALIKE_DATA to the folder that holds galactic-centre/"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


@pytest.fixture
def products(tmp_path):
    """A folder of generated Fermitools products with a config.yaml."""
    write_products(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")
