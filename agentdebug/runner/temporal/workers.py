"""Finds a workflow's class, and the settings of the worker that runs it in production.

The worker's script is run until it builds its `Worker`. So a replay has that worker's converter and plugins.
"""

import ast
import inspect
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import AsyncMock, patch

from temporalio import worker
from temporalio.client import Client

from ..common import failures, references
from ..errors import CannotLoad
from ..protocol import received
from ..sandbox import origins, scopes
from .histories import History

_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", "venv", "tests"}
_LIBRARY_PATHS = list(sys.path)
_SCRIPTS_TRIED = 8
_SECONDS_BETWEEN_WORKERS = 3  # a script whose worker lacks the workflow may build another, or wait for ever
_REPLAYED_OPTIONS = ("workflow_runner", "unsandboxed_workflow_runner", "workflow_failure_exception_types")
_HOW = "Name the worker's function or the workflow's class, as in --graph ./worker.py:main."


@dataclass
class Workflow:
    """A workflow's class, with what the SDK's `Replayer` needs to run it as its worker does."""

    reference: str
    kind: type
    options: dict[str, Any] = field(default_factory=dict)
    task_queue: str = ""
    activities: list[str] = field(default_factory=list)
    # A project may have several folders with a worker.py, so each workflow keeps the imports that it was found with.
    paths: list[str] = field(default_factory=lambda: list(sys.path))
    modules: dict[str, ModuleType] = field(default_factory=lambda: _own_modules())

    @property
    def signals(self) -> dict[str | None, int]:
        """Returns how many arguments each signal takes, by its name. None stands for a handler of any signal."""
        handlers = definition_of(self.kind).signals
        return {name: len(inspect.signature(found.fn).parameters) - 1 for name, found in handlers.items()}


class _Built(SystemExit):
    """Ends the worker's script. Neither `except Exception` nor an event loop stops an exit."""


_found: dict[tuple[str, str, str], Workflow] = {}  # for the jobs that follow in this process


def definition_of(kind: Any) -> Any:
    return getattr(kind, "__temporal_workflow_definition", None)


def workflow_for(job: received.WithGraph, history: History) -> Workflow:
    """Returns today's code for the history's workflow. Raises `CannotLoad` if the project has none."""
    key = chosen, name, queue = job["graphs"]["chosen"], history.start.workflow_type.name, history.start.task_queue.name
    if key not in _found:
        found = _load(job, chosen, name) if chosen else _search(job, name, queue)
        if found is None:
            raise CannotLoad(f"{chosen} does not run the workflow {name!r}. {_HOW}")
        _found[key] = found
    _switch_imports(_found[key].paths, _found[key].modules)
    return _found[key]


def _own_modules() -> dict[str, ModuleType]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    # By their top packages, since a folder without __init__.py has no file.
    tops = {name.partition(".")[0] for name, file in files.items() if file and origins.project_name(file)}
    return {name: sys.modules[name] for name in files if name.partition(".")[0] in tops - {"__main__"}}


def _switch_imports(paths: list[str], modules: dict[str, ModuleType]) -> None:
    for name in _own_modules():
        del sys.modules[name]
    sys.modules.update(modules)
    sys.path[:] = paths


def _search(job: received.WithGraph, name: str, queue: str) -> Workflow:
    texts = dict(sorted(_sources(job["folder"])))
    classes = [
        (file, found)
        for file, text in texts.items()
        if name in text and ".defn" in text
        for found in _classes_for(name, text)
    ]
    names = {found for _, found in classes}
    scripts = [file for file, text in texts.items() if "Worker(" in text and "temporalio" in text]
    near = {os.path.dirname(file) for file, text in texts.items() if queue in text}

    def likeliness(file: str) -> tuple[bool, ...]:
        return any(each in texts[file] for each in names), queue in texts[file], os.path.dirname(file) in near

    scripts.sort(key=likeliness, reverse=True)
    workers, problems = [], []
    for file in scripts[:_SCRIPTS_TRIED]:
        try:
            found = _load(job, f"{file}:__main__", name)
        except CannotLoad as problem:
            problems += [problem] * any(each in texts[file] for each in names)
            continue
        if found and found.task_queue == queue:
            return found
        workers += [found] if found else []
    if len({(found.kind.__module__, found.kind.__name__) for found in workers}) == 1:
        return workers[0]
    if problems:  # without its worker's converter or plugins, the class alone could seem not to fit its history
        raise CannotLoad(f"{problems[0]} To do without the worker's settings, name the workflow's class with --graph.")
    if len(classes) > 1:
        raise CannotLoad(f"The project has {len(classes)} workflows named {name!r}. {_HOW}")
    if classes and (found := _load(job, ":".join(classes[0]), name)):
        return found
    raise CannotLoad(f"The project has no workflow named {name!r}. Check --project. {_HOW}")


def _sources(top: str) -> Iterator[tuple[str, str]]:
    """Yields the path and the text of each Python file, but for tests."""
    for folder, folders, files in os.walk(top):
        skipped = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [] if skipped else [name for name in folders if name not in _NOT_SEARCHED and name[0] != "."]
        for path in (Path(folder, name) for name in files if name.endswith(".py") and not name.startswith("test_")):
            if path.is_file():
                yield f"./{path.relative_to(top)}", path.read_text(errors="replace")


def _classes_for(name: str, text: str) -> Iterator[str]:
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        body = []
        yield name  # importing it will say what is wrong
    for node in (node for node in body if isinstance(node, ast.ClassDef)):
        for decorator in (text for text in map(ast.unparse, node.decorator_list) if "defn" in text):
            if f"name={name!r}" in decorator or (node.name == name and "name='" not in decorator):
                yield node.name


def _load(job: received.WithGraph, reference: str, name: str) -> "Workflow | None":
    """Follows a reference to a class or to a worker's function. `__main__` stands for its file as a script."""
    file, _, expression = reference.partition(":")
    built: list[Workflow] = []
    scope = scopes.Scope()
    beside = [os.path.dirname(os.path.abspath(file))] if file.endswith(".py") else []  # as with `python FILE`
    _switch_imports([*job["paths"], *beside, *_LIBRARY_PATHS], {})
    try:
        with scopes.entered(scope), _watched(reference, name, built):
            is_script = expression == "__main__"
            found = _as_script(references.module_of(reference)) if is_script else references.attribute(reference)
            if definition_of(found):
                return Workflow(reference, found) if definition_of(found).name in (name, None) else None
            references.resolved(found, lambda _: {})
    except CannotLoad:
        raise
    except BaseException as error:
        if not (built or isinstance(error, _Built)):
            failures.ask_for_secrets(job, error)
            raise failures.explained(file, error, scope.blocked) from error
    return next(iter(built), None)


def _as_script(module: Any) -> Any:
    """Runs the module's `if __name__ == "__main__"` part. Without one, it returns the module's `main`, if any."""
    tree = ast.parse(Path(module.__file__).read_bytes())
    guards = [node for node in tree.body if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)]
    with patch.object(sys, "argv", [module.__file__]):
        for guard in guards:
            exec(compile(ast.Module(guard.body, []), module.__file__, "exec"), vars(module))
    return None if guards else getattr(module, "main", None)


@contextmanager
def _watched(reference: str, name: str, built: list[Workflow]) -> Iterator[None]:
    """Keeps a client from connecting and a worker from starting, and notes the worker that has this workflow."""
    connect = Client.connect

    async def lazily(*arguments: Any, **options: Any) -> Client:
        return await connect(*arguments, **{**options, "lazy": True})

    def build(_: Any, client: Client, **options: Any) -> None:
        kinds = {definition_of(kind).name: kind for kind in options.get("workflows", ())}
        if kind := kinds.get(name, kinds.get(None)):
            activities = (
                getattr(each, "__temporal_activity_definition", None) for each in options.get("activities", ())
            )
            names = [found.name for found in activities if found and found.name]
            built.append(Workflow(reference, kind, _replayed(client, options), options.get("task_queue", ""), names))
            raise _Built
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_WORKERS)

    def give_up(*_: Any) -> None:
        raise _Built

    stand_ins = {
        "__aenter__": AsyncMock(),
        "__aexit__": AsyncMock(return_value=False),
        "run": AsyncMock(side_effect=_Built),
    }
    with patch.object(Client, "connect", lazily), patch.multiple(worker.Worker, __init__=build, **stand_ins):
        handler = signal.signal(signal.SIGALRM, give_up)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)


def _replayed(client: Client, options: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a worker's settings that decide what its workflows do."""
    given: Any = client.config()
    return {
        **{name: options[name] for name in _REPLAYED_OPTIONS if name in options},
        **{name: given[name] for name in ("namespace", "data_converter", "header_codec_behavior")},
        **{
            name: [*(each for each in given.get(name, ()) if isinstance(each, kind)), *options.get(name, ())]
            for name, kind in (("interceptors", worker.Interceptor), ("plugins", worker.Plugin))
        },
    }
