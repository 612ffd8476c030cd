"""Plugins for mypy and import-linter, which both take a module's name from its path.

They read a copy in `build/linted/`, with `modeling/` and `training/` inside the package as a wheel
has them. A message about a file there is about the original.
"""

import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import grimp
from importlinter.contracts import acyclic_siblings, layers
from mypy.plugin import Plugin

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "linted" / "atom_hf"


def copy_package():
    shutil.rmtree(COPY, ignore_errors=True)
    skipped = shutil.ignore_patterns("atom-mini", "__pycache__", "*.tsv")
    shutil.copytree(ROOT / "atom_hf", COPY, ignore=skipped)
    for name in ("modeling", "training"):
        shutil.copytree(ROOT / name, COPY / name, ignore=skipped)


def plugin(version):
    copy_package()  # where `mypy_path` points
    return Plugin


def whole_graph():
    copy_package()
    with patch.object(sys, "path", [str(COPY.parent), *sys.path]):
        return grimp.build_graph("atom_hf", cache_dir=None)


class Layers(layers.LayersContract):
    def check(self, graph, verbose):
        return super().check(whole_graph(), verbose)


class AcyclicSiblings(acyclic_siblings.AcyclicSiblingsContract):
    def check(self, graph, verbose):
        return super().check(whole_graph(), verbose)
