"""Loads the generated raw files' configuration with some keys changed."""

from pathlib import Path

from ruamel.yaml import YAML

import gammalike as gl
from tests import raw_files

# Without diffuse emission a load is several times quicker.
BARE = {"galdiff": [], "isodiff": []}


def write_config(**sections):
    config = YAML(typ="safe").load(raw_files.CONFIG)
    for name, own in sections.items():
        config[name] = config.get(name, {}) | own if isinstance(own, dict) else own
    YAML(typ="safe").dump(config, path := Path("changed.yaml"))
    return path


def load(**sections):
    return gl.load(write_config(**sections))
