"""Hooks into importing: to change a library once it has loaded, and to load the project from its base."""

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import origins


class _Finder:
    """Finds what the other finders do, and then redirects the module or adds hooks to it."""

    def __init__(self) -> None:
        self.hooks: list[tuple[re.Pattern[str], Callable[[ModuleType], None]]] = []
        self.moved: tuple[str, str] | None = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        hooks = [hook for pattern, hook in self.hooks if pattern.fullmatch(name)]
        if not hooks and not self.moved:
            return None
        others: list[Any] = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin and self.moved:
            spec = _from_base(spec, *self.moved)
        if spec and hooks and spec.has_location:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for hook in hooks:
                    hook(module)

            spec.loader.exec_module = exec_module
        return spec


_finder = _Finder()


def _installed() -> _Finder:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder


def after_import(pattern: str, hook: Callable[[ModuleType], None]) -> None:
    """Calls `hook` with each module whose name matches, now if it is loaded and otherwise when it is."""
    _installed().hooks.append((compiled := re.compile(pattern), hook))
    for name, module in list(sys.modules.items()):
        if module and compiled.fullmatch(name):
            hook(module)


def redirect(checkout: str, base: str) -> None:
    """Loads from the base what would come from the checkout, as the modules of an editable install do."""
    _installed().moved = checkout, base
    sys.path[:] = [_in_base(entry, checkout, base) or entry for entry in sys.path]


def _in_base(path: str, checkout: str, base: str) -> str:
    real = os.path.realpath(path)
    if os.path.commonpath([real, checkout]) != checkout or not origins.project_name(os.path.join(real, "_")):
        return ""
    return os.path.normpath(os.path.join(base, os.path.relpath(real, checkout)))


def _from_base(spec: Any, checkout: str, base: str) -> Any:
    if not spec.origin.endswith(".py") or not (file := _in_base(spec.origin, checkout, base)):
        return spec
    if not os.path.isfile(file):
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
    return importlib.util.spec_from_file_location(spec.name, file)
