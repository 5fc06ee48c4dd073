"""Finds what may be graphs in a project's source, without running any of it."""

import ast
import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MAKERS = {
    *("StateGraph", "MessageGraph", "entrypoint", "create_agent", "create_react_agent", "create_deep_agent"),
    *("create_supervisor", "create_swarm", "async_create_deep_agent"),
}
_NOT_SEARCHED = re.compile(r"\..*|node_modules|site-packages|__pycache__|tests?|build|dist|migrations")
_SUPPLIED = re.compile(r"config|runtime|app|.*(checkpointer|saver|store|memory)")
READY, FACTORY, BUILDER = range(3)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Found(NamedTuple):
    reference: str
    rank: int  # READY, FACTORY or BUILDER: the lower, the likelier it is what production runs
    words: frozenset[str]  # the names and strings in its file, among which its nodes' names would be


@functools.cache
def graphs_in(folder: str) -> list[Found]:
    """Returns every module-level name, function and method under the folder that seems to make a graph."""
    trees = dict(_parsed(folder))
    makers = set(_MAKERS)
    definitions = [n for tree in trees.values() for n in ast.walk(tree) if isinstance(n, _Function | ast.ClassDef)]
    calls = [(node.name, _called(node)) for node in definitions if not node.name.startswith("__")]
    for _ in range(3):  # what calls a maker is one too
        makers |= {name for name, called in calls if called & makers and name not in ("main", "run", "invoke", "get")}
    found = []
    for file, tree in trees.items():
        if expressions := dict(_expressions(tree.body, makers)):
            parts = (getattr(node, "value", None) or getattr(node, "name", None) for node in ast.walk(tree))
            words = frozenset(part for part in parts if isinstance(part, str))
            found += [Found(f"./{file}:{expression}", rank, words) for expression, rank in expressions.items()]
    return found


def _parsed(folder: str) -> Iterator[tuple[str, ast.Module]]:
    for place, folders, files in os.walk(folder):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [] if is_environment else sorted(name for name in folders if not _NOT_SEARCHED.fullmatch(name))
        for name in sorted(name for name in files if name.endswith(".py") and not name.startswith("test_")):
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                source = Path(place, name).read_bytes()
                if re.search(rb"(?i)graph|agent|compile", source):
                    yield os.path.relpath(os.path.join(place, name), folder), ast.parse(source)


def _called(node: ast.AST) -> set[str]:
    """Returns the names that the code calls. `builder.compile()` counts as making a graph, unlike `re.compile()`."""
    names = set()
    for call in (inner for inner in ast.walk(node) if isinstance(inner, ast.Call)):
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        compiles = isinstance(call.func, ast.Attribute) and name == "compile"
        is_other = compiles and ast.unparse(call.func).startswith(("re.", "regex.", "torch."))
        names.add("StateGraph" if compiles and not is_other else name)
    return names


def _expressions(statements: list[ast.stmt], makers: set[str]) -> Iterator[tuple[str, int]]:
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _called(node.value) & makers:
            text = ast.unparse(node.value)
            unfinished = re.match(r"(StateGraph|create_supervisor|create_swarm)\b", text) and ".compile(" not in text
            is_instance = isinstance(node.value, ast.Call) and re.fullmatch(r"[A-Z]\w+", ast.unparse(node.value.func))
            if not re.search(r"\.a?(invoke|stream)\(|asyncio\.run", text) and (unfinished or not is_instance):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from ((t.id, BUILDER if unfinished else READY) for t in targets if isinstance(t, ast.Name))
        elif isinstance(node, _Function):
            if any("entrypoint" in ast.unparse(decorator) for decorator in node.decorator_list):
                yield node.name, READY
            elif _is_factory(node, makers, 0):
                yield node.name, FACTORY
        elif isinstance(node, ast.ClassDef):
            yield from _methods(node, makers)
        elif isinstance(node, ast.With | ast.Try | ast.If) and "__main__" not in ast.unparse(node).partition("\n")[0]:
            yield from _expressions([*node.body, *getattr(node, "orelse", ())], makers)


def _methods(kind: ast.ClassDef, makers: set[str]) -> Iterator[tuple[str, int]]:
    methods = [node for node in kind.body if isinstance(node, _Function)]
    if any(method.name == "__init__" and _required(method, 1) for method in methods):
        return
    for method in (method for method in methods if _is_factory(method, makers, 1)):
        expression = f"{kind.name}()" if method.name == "__init__" else f"{kind.name}().{method.name}"
        yield expression, BUILDER if method.name.startswith("_") else FACTORY


def _required(function: _Function, skipped: int) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    named = [name for name, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if default is None]
    return [name.arg for name in (*positional[skipped : len(positional) - len(given.defaults)], *named)]


def _is_factory(function: _Function, makers: set[str], skipped: int) -> bool:
    """Tells whether a function makes a graph from what we can supply, and keeps or returns it without running it."""
    inner = [node for statement in function.body for node in ast.walk(statement)]
    called = {name for statement in function.body for name in _called(statement)}
    own = [statement for statement in function.body if not isinstance(statement, _Function)]
    runs = any(_called(statement) & {"invoke", "ainvoke", "stream", "astream", "input"} for statement in own)
    hands_out = any(
        isinstance(node, ast.Return | ast.Yield | ast.Global)
        or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        for node in inner
    )
    supplied = all(map(_SUPPLIED.fullmatch, _required(function, skipped)))
    return bool(called & makers) and supplied and hands_out and (not runs or "StateGraph" in called)
