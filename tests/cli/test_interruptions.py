"""Commands as real processes that are killed, run out of disk or memory, or share a cache."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gammalike as gl
from gammalike.staging import staged
from tests.raw_files import CONFIG


def start(*arguments, **limits):
    def limit():
        # A test run that was started in the background ignores this signal, and so would its children.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for name, most in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (most, most))

    command = [sys.executable, "-m", "gammalike", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=limit)


def finish(process, seconds=300):
    errors = process.communicate(timeout=seconds)[1]
    return process.returncode, errors


def counts_in(folder):
    return gl.read(f"{folder}/dataset.fits").components[0].counts.data


@pytest.fixture
def cache(raw, monkeypatch):
    """An empty one. The kernels that `simulate` needs are compiled."""
    gl.simulate(*gl.load("config.yaml"))
    monkeypatch.setenv("GAMMALIKE_CACHE", str(raw / "cache"))
    return raw / "cache"


def test_a_full_disk_leaves_nothing_and_two_runs_then_share_the_cache(cache):
    code, errors = finish(start("simulate", "config.yaml", "-o", "first", fsize=10_000))
    assert code == 1 and "File too large: 'first" in errors and "Traceback" not in errors
    assert not [*Path("first").iterdir(), *cache.iterdir()]
    together = [start("simulate", "config.yaml", "-o", folder) for folder in ("first", "second")]
    assert [finish(process)[0] for process in together] == [0, 0]
    np.testing.assert_array_equal(counts_in("first"), counts_in("second"))
    np.testing.assert_array_equal(
        counts_in("first"), gl.simulate(*gl.load("config.yaml"), seed=1).components[0].counts.data
    )
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda one: one.name)
def test_a_run_that_is_stopped_while_it_writes_spoils_nothing(cache, how):
    for folder in (cache, Path("out")):
        process = start("find", "config.yaml", "-o", "out")
        while process.poll() is None and not any(folder.glob(".gammalike-partial-*")):
            time.sleep(0.0002)
        process.send_signal(how)
        assert finish(process)[0] != 0
        assert not list(Path("out").glob("[!.]*" if how == signal.SIGKILL else "*"))
    assert finish(start("find", "config.yaml", "-o", "out"))[0] == 0
    assert gl.read("out/sources.fits").log_likelihood == pytest.approx(
        gl.fit(*gl.load("config.yaml")).log_likelihood, abs=0.1
    )


def test_only_old_scratch_folders_are_cleared(tmp_path):
    old, recent = (tmp_path / f".gammalike-partial-{name}" for name in ("old", "recent"))
    for folder in (old, recent):
        folder.mkdir()
    os.utime(old, (0, 0))
    with staged(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [recent]


DEEP_XML = "<source_library>" + "<source>" * 1_000_000 + "</source>" * 1_000_000 + "</source_library>"
ALIASES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}, z: *a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("config", "command", "message"),
    [
        (CONFIG.replace("binsz: 0.2", "binsz: 0.0001"), ["fit"], "pixels"),
        (CONFIG.replace("binsperdec: 3", "binsperdec: 100000"), ["fit"], "energy bins"),
        (CONFIG.replace("binsz: 0.2, binsperdec: 3", "binsz: 0.001, binsperdec: 500"), ["fit"], "GB of memory"),
        (CONFIG.replace("zmax: 100", f"zmax: 100, filter: '{'(' * 5000}DATA_QUAL{')' * 5000}'"), ["fit"], "filter"),
        (CONFIG + "  catalogs: deep.xml", ["fit"], "deep.xml"),
        (CONFIG + "x: " + "[" * 100_000, ["fit"], "configuration"),
        (ALIASES + "plotting: *a40\ncomponents: [{plotting: *a40}]\n" + CONFIG, ["fit"], "config.yaml"),
        (CONFIG, ["calibrate", "--simulations", str(10**10)], "simulations"),
        (CONFIG, ["lightcurve", "target", "--days", "1e-9"], "bins"),
    ],
    ids=["pixels", "energies", "bins", "filter", "XML", "YAML", "aliases", "simulations", "time bins"],
)
def test_input_past_a_limit_is_refused_within_little_memory_and_time(cache, config, command, message):
    Path("config.yaml").write_text(config)
    Path("deep.xml").write_text(DEEP_XML)
    code, errors = finish(start(command[0], "config.yaml", *command[1:], data=2 * 10**9, cpu=30))
    assert code == 2 and message in errors and len(errors) < 1000
