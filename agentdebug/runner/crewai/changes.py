"""Tells whether the code behind a tool or a method differs from the base's. It compares the files, and runs neither."""

import ast
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

from ..protocol.jobs import BaseCode
from ..sandbox import origins

Definitions = dict[str, list[ast.AST]]
"""The statements of a file that define each name. A member of a class is listed as `Class.member` too."""


class Changes:
    def __init__(self, root: str, base: BaseCode, began: float) -> None:
        self._root, self._base = root, base
        self._unversioned = {file for file, changed_at in base["unversioned"].items() if changed_at > began}
        self.unknown: set[str] = set()  # files that may have changed, and whose older form nobody has

    def behind(self, code: Any) -> list[str]:
        """Returns the changed places that a function or a class can reach by name, such as "tools.py: refund"."""
        code = inspect.unwrap(code)
        file = origins.project_name(getattr(inspect.getmodule(code), "__file__", None) or "<>")
        if not (file and (self._base["changed"] or self._unversioned)):
            return []
        found: set[str] = set()
        for own, name, nodes in self._reached(file, getattr(code, "__qualname__", "").partition(".<locals>")[0]):
            texts = [n.value for node in nodes for n in ast.walk(node) if isinstance(n, ast.Constant)]
            data = (f for f in self._base["changed"] if not f.endswith(".py"))
            found.update(f for f in data if any(isinstance(t, str) and t.endswith(os.path.basename(f)) for t in texts))
            if own in self._unversioned:
                self.unknown.add(own)
            elif own in self._base["changed"]:
                old = _definitions(os.path.join(self._base.get("root", ""), own)).get(name, [])
                if list(map(ast.dump, old)) != list(map(ast.dump, nodes)):
                    found.add(f"{own}: {name}")
        return sorted(found)

    def _reached(self, file: str, name: str) -> Iterator[tuple[str, str, list[ast.AST]]]:
        files = {own: _definitions(os.path.join(self._root, own)) for own in {file, *origins.imported_files()}}
        due, seen = [(file, name)], set()
        while due:
            own, name = place = due.pop()
            if place in seen or name not in files[own]:
                continue
            seen.add(place)
            yield own, name, files[own][name]
            for node in (inner for statement in files[own][name] for inner in ast.walk(statement)):
                if isinstance(node, ast.Name):
                    due.append((own, node.id))
                elif isinstance(node, ast.alias):
                    due += [(other, node.name) for other in files if other != own]
                elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                    if node.value.id == "self":
                        due.append((own, f"{name.partition('.')[0]}.{node.attr}"))
                    elif any(isinstance(part, ast.alias) for part in files[own].get(node.value.id, ())):
                        due += [(other, node.attr) for other in files if other != own]


@functools.cache
def _definitions(path: str) -> Definitions:
    try:
        with open(path, "rb") as file:
            module = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return {}
    found: Definitions = {}
    for statement in module.body:
        for name, node in _defined(statement):
            found.setdefault(name, []).append(node)
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                for inner, part in _defined(member):
                    found.setdefault(f"{name}.{inner}", []).append(part)
    return found


def _defined(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield statement.name, statement
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        yield from (((alias.asname or alias.name).partition(".")[0], alias) for alias in statement.names)
    elif isinstance(statement, ast.If | ast.Try | ast.With):
        inner = [*statement.body, *getattr(statement, "orelse", ())]
        yield from (pair for part in inner for pair in _defined(part))
    else:
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
        targets = [node.id for node in names if isinstance(node.ctx, ast.Store)] if is_assignment else []
        # `PRICES["a"] = 1` and `PRICES.update(…)` change what the first name stands for.
        first = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)][:1]
        yield from ((name, statement) for name in targets or first)
