import itertools
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import settings
from matplotlib import pyplot

import gammalike as gl
from gammalike import progress
from gammalike.lat.resources import data_folder
from tests import raw_files, whole_sky
from tests.products import write_products

_REAL_DATA = data_folder()
# Each worker has a core to itself.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("GAMMALIKE_THREADS", "1")
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public LAT data. Continuous integration must have it."""
    if Path(_REAL_DATA, "galactic-centre").is_dir():
        return Path(_REAL_DATA).resolve()
    reason = "needs real LAT data: run `gammalike fetch examples`, or set GAMMALIKE_DATA to its folder"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAMMALIKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("CALDB", "FERMI_DIFFUSE_DIR", "FERMI_DIR", "GAMMALIKE_MIRROR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def observation(tmp_path_factory):
    """Two days of pointings and their photons, with a data folder that holds the response."""
    folder, rows = tmp_path_factory.mktemp("observation"), raw_files.pointings(0, 6000)
    raw_files.write_response(folder / "data")
    return folder, rows, raw_files.draw_photons(rows, 2e-8)


@pytest.fixture
def raw(observation, tmp_path, monkeypatch):
    """The working folder, with generated raw files and a config.yaml."""
    folder, rows, photons = observation
    monkeypatch.setenv("GAMMALIKE_DATA", str(folder / "data"))
    monkeypatch.chdir(tmp_path)
    raw_files.write_spacecraft("spacecraft.fits", rows)
    raw_files.write_photons("photons.fits", photons, [(rows["START"][0], rows["STOP"][-1])])
    raw_files.write_cube("cube.fits")
    Path("config.yaml").write_text(raw_files.CONFIG)
    return tmp_path


@pytest.fixture(scope="session")
def written_sky(observation, tmp_path_factory):
    whole_sky.write_sky(folder := tmp_path_factory.mktemp("sky"), observation[1])
    return folder


@pytest.fixture
def sky_files(observation, written_sky, monkeypatch):
    """A folder of generated files of the whole sky, with a sky.yaml."""
    monkeypatch.setenv("GAMMALIKE_DATA", str(observation[0] / "data"))
    return written_sky


@pytest.fixture(scope="session")
def sky(observation, written_sky):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAMMALIKE_DATA", str(observation[0] / "data"))
        return gl.load_sky(written_sky / "sky.yaml")


@pytest.fixture(scope="session")
def catalogue(sky):
    return gl.search_sky(sky, workers=1, seed=1)


@pytest.fixture(scope="module")
def cluster():
    """The client of a Dask cluster on loopback, with two worker processes."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def kill_worker_during(cluster):
    @contextmanager
    def killing(step):
        victims = list(cluster.run(os.getpid).values())[:1]

        def listen(label, done, total):
            if (label, done) == (step, 2):
                os.kill(victims.pop(), signal.SIGKILL)

        token = progress.listener.set(listen)
        yield
        progress.listener.reset(token)
        assert not victims

    return killing


@pytest.fixture
def products(tmp_path):
    """A folder of generated Fermitools products with a config.yaml."""
    write_products(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """A call that is given no seed gets the next of a fixed series."""
    seeds, make = itertools.count(1000), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: make(next(seeds) if seed is None else seed))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")
