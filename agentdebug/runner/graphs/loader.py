"""Loads the graph that a thread belongs to."""

import dataclasses
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from ..common import failures, references
from ..errors import CannotLoad, Refusal, StartOver
from ..protocol import received
from ..protocol.jobs import Graphs
from ..sandbox import scopes
from ..stand_ins import listed_tools
from ..stand_ins.backends import Saver, Store
from ..stand_ins.clock import Clock
from ..stand_ins.listed_tools import catalogue
from .choice import Choice, best_of
from .code import Reach
from .redis_format import RedisFormat
from .structure import allow_unsaved_subgraphs, context_schema, is_async_only, node_bodies, tools_of


class _Loaded(NamedTuple):
    graphs: list[Any]
    was_async: bool


_loaded: dict[str, "_Loaded | CannotLoad"] = {}  # by reference, for the jobs that follow in this process
import_scope = scopes.Scope()
"""The last import's scope, which knows the ids that the project made then."""


class Agent:
    """Holds a loaded graph, and what it takes to run that graph."""

    def __init__(self, job: received.WithGraph, suggested: str = "") -> None:
        """Chooses and loads the job's graph. `suggested` names the graph that the base has for this thread."""
        self._job, self._contained = job, "containment" in job
        self._made: dict[str, _Loaded] = {}
        sys.path[:0] = [path for path in job["paths"] if path not in sys.path[: len(job["paths"])]]
        unlisted = self._list_called_tools()
        try:
            self.name, self.graph = self._choose(job["graphs"], suggested)
        except CannotLoad:
            self._check_listing(unlisted, set())
            raise
        self._check_listing(unlisted, {tool for _, body in node_bodies(self.graph) for tool in tools_of(body)})
        self.serde = self._serializer()
        self.reach: Reach | None = None  # of the whole graph, where a fork needs it
        self.context, self.missing_context = self._context()
        from_async = any(made.was_async for made in self._made.values() if self.graph in made.graphs)
        self._async = from_async or is_async_only(self.graph)

    def config(self, thread_id: str) -> Any:
        configurable = {**self._job["inherited"], **self._job["configurable"], "thread_id": thread_id}
        return {"configurable": configurable, "metadata": {**self._job["inherited"], **self._job.get("metadata", {})}}

    def on(self, saver: Any, **replaced: Any) -> Any:
        """Returns a copy of the graph that uses this saver."""
        return self.graph.copy({"checkpointer": saver, **replaced})

    def invoke(self, graph: Any, value: Any, config: Any, durability: str = "sync", **more: Any) -> None:
        allow_unsaved_subgraphs()
        options = {"context": self.context, "durability": durability, **more}
        if self._async:
            references.event_loop().run_until_complete(graph.ainvoke(value, config, **options))
        else:
            graph.invoke(value, config, **options)

    def named(self, reference: str) -> Any:
        """Returns the object that a reference gives, after calling and entering what needs it."""
        return references.resolved(references.attribute(reference), self._arguments_for)[0]

    def _choose(self, graphs: Graphs, suggested: str) -> tuple[str, Any]:
        declared, thread = graphs["declared"], self._job["thread"]
        if name := graphs["chosen"]:
            return name, best_of(self._load(declared.get(name, name)), thread)
        if suggested in declared or ":" in suggested:
            try:
                return suggested, best_of(self._load(declared.get(suggested, suggested)), thread)
            except CannotLoad as failure:
                if failure.__cause__:  # it is broken, and has not merely moved
                    raise
        if not (thread and self._contained):  # outside the sandbox, nothing is imported on a guess
            if declared:
                raise CannotLoad(f"Choose the graph with {' or '.join(f'--graph {name}' for name in declared)}.")
            raise CannotLoad(
                "The project has no langgraph.json that names its graph. Name the graph's file and variable,"
                " as in --graph ./agent.py:graph for the variable `graph` in agent.py."
            )
        return Choice(thread, self._load).among(
            declared, self._job["folder"], as_it_ran=self._job.get("as_it_ran", False)
        )

    def _load(self, reference: str) -> list[Any]:
        self._for_this_thread = False
        if (made := _loaded.get(reference)) is None:
            try:
                made = self._evaluate(reference)
            except CannotLoad as failure:
                made = failure
            if not self._for_this_thread:
                _loaded[reference] = made
        if isinstance(made, CannotLoad):
            raise made
        self._made[reference] = made
        return made.graphs

    def _evaluate(self, reference: str) -> _Loaded:
        moment = self._job.get("imported_at")
        scope = scopes.Scope(clock=moment and Clock(moment, moment), chance=random.Random(0), fresh=import_scope.fresh)
        try:
            with scopes.entered(scope):
                module = references.module_of(reference)
                with _compiled_graphs() as compiled:
                    found = references.attribute(reference)
                    found, was_async = references.resolved(found, lambda factory: self._arguments_for(factory, module))
                    found = found.compile() if isinstance(found, StateGraph) else getattr(found, "bound", found)
        except (Refusal, StartOver):
            raise
        except BaseException as error:
            self._try_again(error, scope)
            raise failures.explained(reference, error, scope.blocked) from error
        # A class or a lifespan function may keep its graph instead of returning it.
        if graphs := [found] if isinstance(found, Pregel) else compiled:
            return _Loaded(graphs, was_async)
        raise CannotLoad(
            f"{reference} is a {type(found).__name__}, not a graph. Name a graph, or a function that makes one."
        )

    def _arguments_for(self, factory: Any, module: Any = None) -> dict[str, Any]:
        runtime = SimpleNamespace(
            access_context="threads.create_run", user=None, store=None, context=self._job["context"]
        )
        runtime.execution_runtime = runtime
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(factory).parameters.items():
            needed = parameter.default is parameter.empty or name in ("config", "runtime")
            if not needed or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if name.endswith(("checkpointer", "saver", "memory")):
                arguments[name] = Saver()
            elif name.endswith("store"):
                arguments[name] = Store() if self._contained else self._production_store(name)
            elif name == "app":
                arguments[name] = getattr(module, "app", None) or SimpleNamespace(state=SimpleNamespace())
            else:
                is_runtime = name == "runtime" or "Runtime" in str(parameter.annotation)
                arguments[name] = runtime if is_runtime else self.config(self._job["thread_id"])
                self._for_this_thread = True
        return arguments

    def _production_store(self, parameter: str) -> Any:
        if not self._job["store"]:
            raise Refusal(
                f"The graph's factory takes `{parameter}`."
                " Name the Store with `store` in the source's production table."
            )
        return self.named(self._job["store"])

    def _try_again(self, error: BaseException, scope: scopes.Scope) -> None:
        """Asks for a new process, if one that is set up a little differently may get further."""
        if not self._contained:
            return
        failures.ask_for_secrets(self._job, error)
        over_http = type(error).__module__.startswith(("urllib", "requests", "httpx"))
        if isinstance(error, KeyError) and catalogue.listed is not None and catalogue.form is None:
            if isinstance(name := error.args[0], str) and name not in catalogue.called:
                raise StartOver({"called_tools": {**catalogue.called, name: []}})
        elif catalogue.form is not None and listed_tools.GUESSED in scope.blocked:
            raise StartOver({"listing_form": catalogue.form + 1})
        elif "listing_form" not in self._job and catalogue.called and scope.refusals and over_http:
            raise StartOver({"listing_form": 0, "called_tools": catalogue.called})

    def _list_called_tools(self) -> bool:
        """Adds the thread's tools to the catalogue. Returns True if an earlier thread's import listed too few."""
        thread = self._job["thread"]
        called = {name: thread.get("arguments", {}).get(name, []) for name in thread.get("tools", ())}
        new = called.keys() - catalogue.called.keys() - catalogue.built
        catalogue.called = {**called, **self._job.get("called_tools", {}), **catalogue.called}
        if catalogue.form is None and self._job.get("listing_form", listed_tools.FORMS) < listed_tools.FORMS:
            listed_tools.guess_listings(self._job["listing_form"])
        return bool(new) and catalogue.listed is not None

    def _check_listing(self, unlisted: bool, tools: set[str]) -> None:
        """Starts over if the graph may get its tools from a listing that was too short, or was guessed wrongly."""
        if unlisted and not tools.issuperset(self._job["thread"]["tools"]):
            raise StartOver({"called_tools": catalogue.called})
        if catalogue.form is not None and not (catalogue.listed and catalogue.listed <= catalogue.built):
            raise StartOver({"listing_form": catalogue.form + 1})

    def _context(self) -> tuple[Any, list[str]]:
        """Returns the runtime context, and the required fields that nobody gave. Production gets no defaults."""
        given, schema = self._job["context"], getattr(self.graph, "context_schema", None)
        if given is not None or not isinstance(schema, type) or not self._contained:
            return given, []
        fields = context_schema(self.graph)
        required = fields["required"] if fields else []
        if not (dataclasses.is_dataclass(schema) or hasattr(schema, "model_fields")):
            return {}, sorted(required)
        if missing := [name for name in required if name not in self._job["inherited"]]:
            return None, missing
        with suppress(Exception):
            return schema(**{name: self._job["inherited"][name] for name in required}), []
        return None, required

    def _serializer(self) -> Any:
        reference = self._job.get("serializer")
        own = self.named(reference) if reference else getattr(self.graph.checkpointer, "serde", None)
        if self._job["layout"] == "redis":
            return RedisFormat(str(self._job.get("mode")), own)
        if own and (reference or not self._job["encrypted"] or hasattr(own, "cipher")):
            return own
        serde = JsonPlusSerializer(pickle_fallback=self._job["pickled"])
        if not self._job["encrypted"]:
            return serde
        if not self._job["aes_key"]:
            raise Refusal("This thread is encrypted. Set LANGGRAPH_AES_KEY, or name the agent's serializer.")
        from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

        return EncryptedSerializer.from_pycryptodome_aes(serde, key=self._job["aes_key"].encode())


@contextmanager
def _compiled_graphs() -> Iterator[list[Any]]:
    compile_, graphs = StateGraph.compile, []

    def recording(*arguments: Any, **options: Any) -> Any:
        graphs.append(graph := compile_(*arguments, **options))
        return graph

    StateGraph.compile = recording  # type: ignore[method-assign]
    try:
        yield graphs
    finally:
        StateGraph.compile = compile_  # type: ignore[method-assign]
