"""Turns `file.py:expression` or `module:expression` into the object that it stands for."""

import ast
import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import CannotLoad

_resources = contextlib.AsyncExitStack()  # held until the process ends


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of this process, to which the project's async resources are bound."""
    return asyncio.new_event_loop()


def module_of(reference: str) -> ModuleType:
    return _import(reference.partition(":")[0])


def attribute(reference: str) -> Any:
    """Evaluates the reference's expression in its module."""
    target, _, expression = reference.partition(":")
    names = vars(module_of(reference))
    if expression.isidentifier():
        if not hasattr(module_of(reference), expression):
            raise CannotLoad(f"{target} has no {expression!r}. Check the name after the colon.")
        return getattr(module_of(reference), expression)
    return eval(compile(expression.strip(), "<the graph's expression>", "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


def resolved(found: Any, arguments_for: Callable[[Any], dict[str, Any]]) -> tuple[Any, bool]:
    """Calls, awaits and enters what needs it. Also says whether any of that was async."""
    was_async = False
    for _ in range(8):
        if hasattr(found, "nodes") or hasattr(found, "batch"):  # a graph or a Store
            break
        if inspect.isroutine(found) or isinstance(found, functools.partial) or hasattr(found, "cache_info"):
            found = found(**arguments_for(found))
        elif inspect.isawaitable(found):
            found, was_async = event_loop().run_until_complete(found), True
        elif inspect.isasyncgen(found):
            _resources.push_async_callback(found.aclose)
            found = anext(found)
        elif inspect.isgenerator(found):
            _resources.callback(found.close)
            found = next(found)
        elif hasattr(found, "__aenter__"):
            found = _resources.enter_async_context(found)
        elif hasattr(found, "__enter__"):
            found = _resources.enter_context(found)
        else:
            break
    return found, was_async


def _import(target: str) -> ModuleType:
    if "/" not in target and not target.endswith(".py"):
        return importlib.import_module(target)
    file = Path(os.path.abspath(target))
    if not file.is_file():
        raise CannotLoad(f"There is no file {target} in the project. Give its path from the project's folder.")
    # Under its ordinary name if it has one, since stored classes are looked up by that.
    root = file.parent
    while (root / "__init__.py").exists() and str(root) not in sys.path:
        root = root.parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    # A folder without __init__.py can be a package too, which relative imports need.
    if root == file.parent and "from ." in file.read_text(errors="replace"):
        root = next((above for above in file.parents[1:] if str(above) in sys.path), root)
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    with contextlib.suppress(ValueError):  # the module that runs as __main__ has no spec
        ordinary = importlib.util.find_spec(name)
        if ordinary and ordinary.origin == str(file):
            return importlib.import_module(name)
    if (name := f"{name}_{abs(hash(file)):x}") not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
