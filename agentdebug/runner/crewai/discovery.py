"""Lists the references that may give a thread's flow or crew. It reads the project's files, and imports none."""

import ast
import functools
import os
from collections.abc import Iterator
from contextlib import suppress

_SKIPPED = {"node_modules", "site-packages", "__pycache__", "venv", "tests", "test"}
_DEFINITIONS = ("crew.jsonc", "crew.json")


def candidates(folder: str, name: str, *, is_flow: bool) -> list[str]:
    """Returns the references of the classes that have the thread's name, or else of every flow or crew."""
    found = [(own, reference) for kind, own, reference in _declared(folder) if kind == ("flow" if is_flow else "crew")]
    return [reference for own, reference in found if own == name] or [reference for _, reference in found]


@functools.cache
def _declared(folder: str) -> list[tuple[str, str, str]]:
    found = [
        ("crew", "", f"crewai.project.crew_loader:load_crew({name!r})[0]")
        for name in _DEFINITIONS
        if os.path.isfile(os.path.join(folder, name))
    ]
    for file in _python_files(folder):
        with suppress(OSError, SyntaxError, ValueError), open(file, "rb") as stream:
            if b"Crew" in (text := stream.read()) or b"Flow" in text:
                place = f"./{os.path.relpath(file, folder)}"
                found += [(kind, name, f"{place}:{code}") for kind, name, code in _in_module(ast.parse(text))]
    return found


def _python_files(root: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [] if is_environment else sorted(n for n in folders if n not in _SKIPPED and n[0] != ".")
        yield from (os.path.join(folder, name) for name in sorted(files) if name.endswith(".py"))


def _in_module(module: ast.Module) -> Iterator[tuple[str, str, str]]:
    """Yields the kind, the name and the expression of each flow and crew."""
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)]
            if any("start" in map(_name, method.decorator_list) for method in methods):
                yield "flow", node.name, node.name
            for method in methods:
                if "crew" in map(_name, method.decorator_list):
                    yield "crew", node.name, f"{node.name}().{method.name}()"
        elif isinstance(node, ast.Assign | ast.AnnAssign) and _is_crew(node.value):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                yield "crew", "", target.id
        elif isinstance(node, ast.FunctionDef) and _makes_a_crew(node):
            yield "crew", "", node.name


def _makes_a_crew(function: ast.FunctionDef) -> bool:
    return len(function.args.args) == len(function.args.defaults) and any(map(_is_crew, ast.walk(function)))


def _is_crew(node: "ast.AST | None") -> bool:
    return isinstance(node, ast.Call) and _name(node) == "Crew"


def _name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
