"""Downloads, from a server on this machine."""

import hashlib
import io
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from astropy.io import fits

import gammalike as gl
from gammalike.lat import downloads
from gammalike.lat.resources import COARSE_MODEL, Resource, registry, resource


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A mirror's folder with stand-ins for the public files, and the paths that were asked of it."""
    folder, asked = tmp_path / "mirror", []
    fits.PrimaryHDU(np.ones((2, 2))).writeto(cube := io.BytesIO())
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        entry = tarfile.TarInfo("diffuse/gll_iem_v07.fits")
        entry.size = len(cube.getvalue())
        tar.addfile(entry, io.BytesIO(cube.getvalue()))
    listed = {}
    for name in registry():
        content = archive.getvalue() if name.endswith(".tar.gz") else name.encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        listed[name] = Resource("", len(content), hashlib.sha256(content).hexdigest())

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setattr(downloads, "registry", lambda: listed)
        monkeypatch.setenv("GAMMALIKE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GAMMALIKE_DATA", str(tmp_path / "data"))
        yield folder, asked
        server.shutdown()


@pytest.mark.parametrize(
    "name",
    ["caldb/bcf/psf/psf_P8R3_CLEAN_V3_PSF.fits", "catalogs/Extended_12years/Templates/G279.0+1.1.fits", COARSE_MODEL],
)
def test_the_command_in_the_error_fetches_the_missing_file(served, name):
    with pytest.raises(gl.InputError, match="gammalike fetch") as missing:
        resource(name)
    gl.fetch(str(missing.value).split()[-1])
    assert resource(name).is_file()


def test_examples_come_with_their_configurations_and_only_damaged_files_again(served):
    folder, asked = gl.fetch("examples"), served[1]
    assert (folder / "nova/config.yaml").is_file() and fits.getval(folder / COARSE_MODEL, "CRPIX2") == 66
    assert not (folder / "diffuse/gll_iem_v07.fits").exists()
    asked.clear()
    (folder / "nova/photons.fits").write_text("damaged")
    (folder / "nova/config.yaml").write_text("edited")
    gl.fetch("examples")
    assert asked == ["/nova/photons.fits"] and (folder / "nova/config.yaml").read_text() == "edited"


def test_a_wrong_or_missing_download_leaves_nothing(served, tmp_path):
    (served[0] / "nova/photons.fits").write_text("<html>Sign in</html>")
    with pytest.raises(OSError, match="checksum"):
        gl.fetch("nova/photons.fits")
    (served[0] / "nova/photons.fits").unlink()
    with pytest.raises(OSError, match="404"):
        gl.fetch("nova/photons.fits")
    assert not list((tmp_path / "data/nova").iterdir())
    with pytest.raises(gl.InputError, match="Did you mean 'catalogs'"):
        gl.fetch("catalogues")


def test_the_real_files_have_the_registry_s_checksums(real_data):
    present = [name for name in registry() if (real_data / name).is_file() and registry()[name].size < 2e7]
    assert len(present) > 50
    assert all(
        hashlib.sha256((real_data / name).read_bytes()).hexdigest() == registry()[name].sha256 for name in present
    )


def test_the_command_fetches_a_group_and_names_an_unknown_one(served, tmp_path):
    command = [sys.executable, "-m", "gammalike", "fetch"]
    refused = subprocess.run([*command, "catalogues"], capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "catalogs" in refused.stderr and not served[1]
    # Another process holds the true checksums, which the stand-ins fail.
    damaged = subprocess.run([*command, "3FHL"], capture_output=True, text=True, check=False)
    assert damaged.returncode == 1 and "Traceback" not in damaged.stderr and served[1]
    assert not any(path.is_file() for path in (tmp_path / "data").rglob("*"))
