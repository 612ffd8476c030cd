"""Finds `modeling/` and `training/` in a checkout, where they lie beside this package.

A wheel has them inside it. Symlinks would do the same, but Git on Windows makes none by default.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parent
SIBLINGS = ("modeling", "training")


def find_sibling_packages() -> None:
    if not all((PACKAGE / name).is_dir() for name in SIBLINGS):
        sys.meta_path.insert(0, _SiblingFinder())  # ahead of another checkout's editable install


class _SiblingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent, _, child = name.partition(".")
        if parent == __package__ and child in SIBLINGS:
            return PathFinder.find_spec(name, [str(PACKAGE.parent)])
        return None
