"""Finds the graph that a thread belongs to, in the ways that langgraph.json allows."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.pregel import Pregel

from ..sandbox import containment
from ..wire import Frame, Refusal


class Agent:
    """A loaded graph, and what it takes to run it."""

    def __init__(self, job: Frame) -> None:
        self._job = job
        self._resources = contextlib.AsyncExitStack()  # held until the process ends
        self._async_factory = False
        sys.path[:0] = [path for path in job["paths"] if path not in sys.path[: len(job["paths"])]]
        self.name, self.graph = self._choose(job["graphs"], job["thread"])
        self.serde = self._serializer()
        self._async = self._async_factory or _async_only(self.graph)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def config(self, thread_id: str) -> Any:
        configurable = {**self._job["inherited"], **self._job["configurable"], "thread_id": thread_id}
        return {"configurable": configurable, "metadata": {**self._job["inherited"], **self._job.get("metadata", {})}}

    def on(self, saver: Any, **replaced: Any) -> Any:
        return self.graph.copy({"checkpointer": saver, **replaced})

    def invoke(self, graph: Any, value: Any, config: Any, durability: str = "sync", **more: Any) -> None:
        options = {"context": self._job["context"], "durability": durability, **more}
        if self._async:
            self._loop.run_until_complete(graph.ainvoke(value, config, **options))
        else:
            graph.invoke(value, config, **options)

    def named(self, reference: str) -> Any:
        """The object that a reference gives, after calling and entering what needs it."""
        found = attribute(reference)
        if not inspect.isroutine(found):
            return found
        found = found(**self._factory_arguments(found))
        if inspect.isawaitable(found):
            self._async_factory = True
            found = self._loop.run_until_complete(found)
        if isinstance(found, contextlib._AsyncGeneratorContextManager):
            self._async_factory = True
            return self._loop.run_until_complete(self._resources.enter_async_context(found))
        if isinstance(found, contextlib._GeneratorContextManager):
            return self._resources.enter_context(found)
        return found

    def _factory_arguments(self, factory: Any) -> dict[str, Any]:
        runtime = SimpleNamespace(
            access_context="threads.create_run", user=None, store=None, context=self._job["context"]
        )
        runtime.execution_runtime = runtime
        config = self.config(self._job["thread_id"])
        return {
            name: runtime if "Runtime" in str(parameter.annotation) else config
            for name, parameter in inspect.signature(factory).parameters.items()
            if parameter.default is parameter.empty or name in ("config", "runtime")
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def _load(self, name: str, reference: str) -> Any:
        attempts: list[str] = []
        containment.blocked.set(attempts)
        try:
            graph = self.named(reference)
            graph = graph.compile() if hasattr(graph, "compile") else graph
        except Refusal:
            raise
        except (Exception, SystemExit) as error:
            hint = ""
            if isinstance(error, KeyError) and str(error.args[:1]).isupper():
                hint = f" If {error} is an environment variable, give it with --env or the source's env table."
            elif attempts:
                hint = (
                    f" The sandbox stopped it when it tried to {attempts[-1]}."
                    " Point it elsewhere with --env, where {scratch} in a value stands for a folder that it may write,"
                    " or have it skip that where AGENTDEBUG_SANDBOX is set."
                )
            problem = f"The graph {name!r} ({reference}) failed to import: {type(error).__name__}: {error}"
            raise Refusal(problem.rstrip(".") + "." + hint) from error
        finally:
            containment.blocked.set(None)
        if not isinstance(graph, Pregel):
            raise Refusal(f"{reference} is a {type(graph).__name__}, not a graph.")
        return graph

    def _choose(self, references: dict[str, str], thread: Frame) -> tuple[str, Any]:
        if len(references) == 1:
            ((name, reference),) = references.items()
            return name, self._load(name, reference)
        fits: dict[str, tuple[float, Any]] = {}
        failures = []
        # A graph whose name the thread mentions is tried first, and spares importing the rest if it fits.
        for name in sorted(references, key=lambda name: name not in thread["id"]):
            try:
                graph = self._load(name, references[name])
            except Refusal as refusal:
                if name in thread["id"]:
                    raise
                failures.append(refusal)
                continue
            shared = set(thread["nodes"]) & set(graph.nodes)
            if shared == set(thread["nodes"]) and name in thread["id"]:
                return name, graph
            if 2 * len(shared) >= len(thread["nodes"]):  # a deploy may have renamed some
                fits[name] = _likeness(graph, thread), graph
        ranked = sorted(fits, key=lambda name: -fits[name][0])
        if ranked and (len(ranked) == 1 or fits[ranked[0]][0] > fits[ranked[1]][0]):
            return ranked[0], fits[ranked[0]][1]
        if not ranked and failures:
            raise Refusal(f"No graph that could be imported has this thread's nodes. {failures[0]}")
        raise Refusal(f"It is not clear which graph wrote this thread. Choose with --graph: {', '.join(references)}.")

    def _serializer(self) -> Any:
        if reference := self._job.get("serializer"):
            return self.named(reference)
        own = getattr(self.graph.checkpointer, "serde", None)
        if own and (not self._job["encrypted"] or hasattr(own, "cipher")):
            return own
        serde = JsonPlusSerializer(pickle_fallback=self._job["pickled"])
        if not self._job["encrypted"]:
            return serde
        if not self._job["aes_key"]:
            raise Refusal("This thread is encrypted. Set LANGGRAPH_AES_KEY, or name the agent's serializer.")
        from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

        return EncryptedSerializer.from_pycryptodome_aes(serde, key=self._job["aes_key"].encode())


def attribute(reference: str) -> Any:
    """What `file.py:name` or `module:name` names."""
    target, _, name = reference.rpartition(":")
    module = _import(target)
    if not hasattr(module, name):
        raise Refusal(f"{target} has no {name!r}.")
    return getattr(module, name)


def node_bodies(graph: Any) -> Iterator[tuple[str, Any]]:
    """Each node's name and runnable, through all subgraphs."""
    for inner in [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]:
        for name, node in getattr(inner, "nodes", {}).items():
            yield name, node.bound


def tools_of(body: Any) -> dict[str, Any]:
    return dict(getattr(body, "tools_by_name", {}))


def _likeness(graph: Any, thread: Frame) -> float:
    tools = {tool for _, body in node_bodies(graph) for tool in tools_of(body)}
    offered = {*graph.nodes, *graph.channels, *tools}
    used = {*thread["nodes"], *thread["channels"], *thread["tools"]}
    return len(offered & used) + len(offered & used) / len(offered | used)


def _async_only(graph: Any) -> bool:
    """Whether some part cannot run synchronously. Trying it would turn that into a tool's error message."""
    for _, body in node_bodies(graph):
        for part in (body, *tools_of(body).values()):
            if getattr(part, "func", True) is None or (hasattr(part, "afunc") and not hasattr(part, "func")):
                return True
    middleware = getattr(sys.modules.get("langchain.agents.middleware.types"), "AgentMiddleware", None)
    return middleware is not None and any(
        f"a{hook}" in vars(kind) and hook not in vars(kind)
        for kind in middleware.__subclasses__()
        for hook in ("wrap_model_call", "wrap_tool_call")
    )


def _import(target: str) -> ModuleType:
    if "/" not in target and not target.endswith(".py"):
        return importlib.import_module(target)
    file = Path(os.path.abspath(target))
    if not file.is_file():
        raise Refusal(f"There is no file {target} in the project.")
    # Under its ordinary name if it has one, since stored classes are looked up by that.
    root = file.parent
    while (root / "__init__.py").exists() and str(root) not in sys.path:
        root = root.parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    ordinary = importlib.util.find_spec(name)
    if ordinary and ordinary.origin == str(file):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"{name}_{abs(hash(file)):x}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
