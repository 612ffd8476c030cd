"""Registers Atom with the Auto classes once transformers is imported, by a post-import hook."""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_with_transformers() -> None:
    """Now if transformers is loaded, and otherwise before any import of it returns."""
    hook = _PostImportHook()
    sys.meta_path.insert(0, hook)
    hook.watch(lambda: None)


class _PostImportHook(MetaPathFinder):
    """Watches our own modules too: the Atom classes cannot be imported from inside one of them."""

    def __init__(self) -> None:
        self._thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers" and not name.startswith("atom_hf."):
            return None
        finders = [one for one in sys.meta_path if one is not self and hasattr(one, "find_spec")]
        spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        if spec and spec.loader:
            spec.loader = _WatchedLoader(spec, self)  # type: ignore[assignment]
        return spec

    def watch(self, run_import: Callable[[], None]) -> None:
        if getattr(self._thread, "is_importing", False):
            return run_import()
        # Torch and transformers make half a million objects as they load, and the collector would
        # go through them again and again.
        self._thread.is_importing, was_collecting = True, gc.isenabled()
        gc.disable()
        try:
            run_import()
            if sys.modules.get("transformers") and self in sys.meta_path:
                import_module("atom_hf.auto_classes")
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        finally:
            self._thread.is_importing = False
            if was_collecting:
                gc.enable()


class _WatchedLoader:
    def __init__(self, spec: ModuleSpec, hook: _PostImportHook) -> None:
        self._loader: Any = spec.loader
        self._spec, self._hook = spec, hook

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._hook.watch(lambda: self._loader.exec_module(module))
