"""Downloads, from a server on this machine."""

import hashlib
import io
import os
import socket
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
from gammalike.lat import downloads, transfer
from gammalike.lat.resources import COARSE_MODEL, Resource, registry, resource

LARGE = "nova/photons.fits"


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
        content = bytes(range(256)) * 2000 if name == LARGE else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        listed[name] = Resource("", len(content), hashlib.sha256(content).hexdigest())

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            """A file beside the one that is asked for says how many bytes get through before the connection breaks."""
            file = folder / self.path[1:]
            if not file.with_suffix(".limit").exists():
                return super().do_GET()
            first = int(self.headers.get("Range", "bytes=0-")[6:-1])
            rest = file.read_bytes()[first:]
            self.send_response(206 if first else 200)
            self.send_header("Content-Length", len(rest))
            self.end_headers()
            self.wfile.write(rest[: int(file.with_suffix(".limit").read_text())])

        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setattr(downloads, "registry", lambda: listed)
        monkeypatch.setattr(transfer, "PAUSES", (0, 0))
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


def test_a_download_goes_on_where_it_broke_and_has_the_usual_permissions(served):
    (served[0] / LARGE).with_suffix(".limit").write_text(str(2**17))
    umask = os.umask(0o022)
    try:
        path = gl.fetch(LARGE) / LARGE
    finally:
        os.umask(umask)
    assert path.read_bytes() == (served[0] / LARGE).read_bytes() and served[1] == [f"/{LARGE}"] * 4
    assert path.stat().st_mode & 0o777 == 0o644


def test_the_other_files_arrive_when_one_never_does_and_a_wrong_start_is_dropped(served, tmp_path):
    (limit := (served[0] / LARGE).with_suffix(".limit")).write_text("0")
    with pytest.raises(OSError, match=rf"1 of \d+ files could not.*\n{LARGE}.*the connection broke"):
        gl.fetch("nova")
    assert (tmp_path / "data/nova/spacecraft.fits").is_file()
    limit.write_text("10000000")
    (tmp_path / f"data/{LARGE}.part").write_text("from another file")
    assert (gl.fetch("nova") / LARGE).read_bytes() == (served[0] / LARGE).read_bytes()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("GAMMALIKE_MIRROR", "mirror", "its address, or that of the proxy, is not valid"),
        ("GAMMALIKE_MIRROR", "http://127.0.0.1:{}", "cannot be reached.*refused"),
        ("http_proxy", "http://127.0.0.1:{}", "the proxy.*refused"),
        ("http_proxy", "http://127.0.0.1:port", "proxy.* is not valid"),
    ],
)
def test_a_bad_address_is_named_once(served, monkeypatch, variable, value, cause):
    monkeypatch.setenv("no_proxy", "" if variable == "http_proxy" else "127.0.0.1")
    monkeypatch.delenv("NO_PROXY", raising=False)
    # A port that is ours, and on which nothing listens.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, value.format(closed.getsockname()[1]))
        with pytest.raises(OSError, match=cause) as failure:
            gl.fetch("nova")
    assert len(str(failure.value).splitlines()) == 2 and "checksum" not in str(failure.value)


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
