import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from astropy.io import fits

import gammalike as gl

ROOT = Path(__file__).parent.parent


def test_every_public_name_exists_and_none_is_a_submodule():
    assert all(getattr(gl, name) for name in gl.__all__)
    assert not {module.name for module in pkgutil.iter_modules(gl.__path__)} & set(gl.__all__)


def test_an_analysis_prints_nothing_and_loads_no_plotting():
    script = "import sys, gammalike as gl; gl.fit(*gl.demo_field()[:2]); sys.exit('matplotlib' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_file_from_a_newer_format_is_refused(tmp_path):
    gl.Model([gl.Background()]).write(tmp_path / "model.fits")
    fits.setval(tmp_path / "model.fits", "GL_FMT", value=99)
    with pytest.raises(gl.InputError, match="newer gammalike"):
        gl.read(tmp_path / "model.fits")


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_manual_run(page, products, monkeypatch, request):
    monkeypatch.chdir(request.getfixturevalue("sky_files") if page.name == "allsky.md" else products)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, namespace)
    assert namespace["gl"] is gl


def test_the_manual_lists_every_public_name_and_its_links_lead_somewhere():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/python.md").read_text(encoding="utf-8")))
    assert set(gl.__all__) - listed == {"__version__"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (
                page.name,
                anchor,
            )


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    gl.SkyMap([[0.0] * 500] * 500, gl.WcsGrid.around((0, 0), 500, 0.01)).write(tmp_path / "map.fits.gz")
    monkeypatch.setattr("gammalike.storage.MOST_UNPACKED", 2_100_000)
    assert gl.read(tmp_path / "map.fits.gz").data.shape == (500, 500)
    monkeypatch.setattr("gammalike.storage.MOST_UNPACKED", 1_000_000)
    with pytest.raises(gl.InputError, match=r"map\.fits\.gz: it unpacks to over 1,000,000 bytes"):
        gl.read(tmp_path / "map.fits.gz")
