"""Edits a state, in place or as a node. Neither way lets a reducer or `update_state` decide what a value becomes."""

from collections.abc import Sequence
from typing import Any

from langgraph.types import Command, StateUpdate

from ..common.tracebacks import reason_of
from ..errors import Refusal
from ..protocol.rows import Edit, JsonObject
from . import sends
from .code import reach_of
from .objects import edited
from .saver import RowSaver
from .structure import unvalidated

NULL_TASK = "00000000-0000-0000-0000-000000000000"
REMOVED = object()
_MERGING = ("BinaryOperatorAggregate", "DeltaChannel", "Topic")


class Editor:
    """Works on one checkpoint of one namespace, in a saver that only the runner uses."""

    def __init__(
        self, root: Any, saver: RowSaver, config: Any, ns: str, checkpoint_id: str = "", *, through_tools: bool = False
    ) -> None:
        """Opens the latest checkpoint by default. With `through_tools`, it may be a subagent's that a tool calls."""
        self._saver = saver
        place = {"checkpoint_ns": ns, **({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}
        self._latest = {**config, "configurable": {**config["configurable"], **place}}
        named = _graph_of(root, ns)
        fitting = [named] if named else self._called_graphs(root) if through_tools else []
        if not fitting:
            raise Refusal(
                f"The subgraph under {_path_of(ns)!r} is called from a tool, and its graph was not found, so its state"
                " cannot be edited. Edit the step that calls the tool instead."
            )
        self.graph: Any = fitting[0]
        self.lookalikes: list[Any] = fitting[1:]  # the other graphs that could have written the checkpoint

    def _called_graphs(self, root: Any) -> list[Any]:
        """Finds the graphs that have this checkpoint's nodes and keys, among all that the project's code reaches."""
        saved = self.saved()
        used = {*saved.checkpoint["channel_versions"], *saved.checkpoint["versions_seen"]}
        used -= {"__input__", "__interrupt__"}
        reached = {id(getattr(graph, "builder", graph)): graph for graph in reach_of(root).graphs[::-1]}
        fitting = [graph for graph in reached.values() if used <= {*graph.channels, *graph.nodes}]
        # A supervisor often has the same nodes as its subagents, and one without a name inherits the supervisor's.
        others = [graph for graph in fitting if graph.nodes != root.nodes]
        return [graph for graph in others if graph.name == saved.metadata.get("lc_agent_name")] or others or fitting

    def _own(self, config: Any) -> Any:
        """Adds our saver to a config, so that LangGraph does not look the subgraph up from the root."""
        return {**config, "configurable": {**config["configurable"], "__pregel_checkpointer": self._saver}}

    def saved(self) -> Any:
        return self._saver.get_tuple(self._latest)

    def snapshot(self) -> Any:
        """Returns the stored state, without the output of tasks that have finished since."""
        with unvalidated():
            return self.graph.get_state(self._own(self.saved().config))

    def new_values(self, edits: list[Edit], *, rerouted: bool) -> dict[str, Any]:
        """Returns the new value of each channel that the edits touch. `rerouted` says that a node is routed again."""
        current = self.values()
        values: dict[str, Any] = {}
        for edit in edits:
            channel, *path = edit["path"]
            if edit["kind"] == "removed" and not path:
                if self.is_delta(channel):
                    raise Refusal(
                        f"{channel} is rebuilt from earlier steps, so it cannot be removed. Empty it instead."
                    )
                values[channel] = REMOVED
                continue
            if channel not in self.graph.channels:
                raise Refusal(f"The graph's state has no key {channel!r}.")
            try:
                values[channel] = edited(values.get(channel, current.get(channel)), path, edit)
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise Refusal(f"The new value for {edit['label']} does not fit: {reason_of(error)}") from None
        kept = {name: None if value is REMOVED else value for name, value in values.items()}
        return {**values, **sends.with_edits(current, kept, rerouted=rerouted)}

    def settled_values(self) -> dict[str, Any]:
        """Returns the channels that a new checkpoint must spell out, since they live in the writes of older ones."""
        loose = {channel for task, channel, _ in self.saved().pending_writes if task == NULL_TASK}
        return {name: value for name, value in self.values().items() if name in loose or self.is_delta(name)}

    def with_values(self, checkpoint: Any, values: dict[str, Any]) -> Any:
        for name, value in values.items():
            if self._saver.redis and value is not REMOVED:
                self._saver.redis.must_keep(name, value)
        version = self._saver.get_next_version(max(checkpoint["channel_versions"].values(), default=None))
        stored = {name: _snapshot(value) if self.is_delta(name) else value for name, value in values.items()}
        stored = {
            name: value for name, value in {**checkpoint["channel_values"], **stored}.items() if value is not REMOVED
        }
        return {
            **checkpoint,
            "channel_values": stored,
            "channel_versions": {**checkpoint["channel_versions"], **dict.fromkeys(values, version)},
        }

    def set_in_place(self, values: dict[str, Any]) -> None:
        """Stores the values in the checkpoint itself. It keeps its id, so its tasks and subgraphs keep theirs."""
        saved = self.saved()
        parent = saved.parent_config or {"configurable": {**saved.config["configurable"], "checkpoint_id": None}}
        self._saver.put(
            parent, self.with_values(saved.checkpoint, values), without_counters(saved.metadata, values), {}
        )

    def route_as(self, node: str, written: Any = (), goto: Sequence[str] = ()) -> None:
        """Adds a checkpoint as if `node` had just run, and had `written` these pairs of a key and a value."""
        for unknown in (name for name in (node, *goto) if name not in self.graph.nodes):
            names = ", ".join(name for name in self.graph.nodes if name != "__start__")
            raise Refusal(f"The graph has no node {unknown!r}. Its nodes are: {names}.")
        self._update(Command(update=list(written), goto=list(goto)) if written or goto else None, node)

    def complete_step(self) -> None:
        """Adds the checkpoint that follows from the tasks' stored results, as the run itself would have."""
        self._update(None, "__end__")

    def _update(self, values: Any, node: str) -> None:
        with unvalidated():
            made = self.graph.bulk_update_state(self._own(self._latest), [[StateUpdate(values, node)]])["configurable"]
        # By its id, since it does not sort last where the thread's writer had a clock ahead of ours.
        self._latest = {
            **self._latest,
            "configurable": {**self._latest["configurable"], "checkpoint_id": made["checkpoint_id"]},
        }

    def merges(self, channel: str) -> bool:
        """Tells whether a write adds to the channel's value, instead of replacing it."""
        return any(kind.__name__ in _MERGING for kind in type(self.graph.channels.get(channel)).__mro__)

    def values(self) -> dict[str, Any]:
        shown = self.snapshot().values
        stored = self.saved().checkpoint["channel_values"]
        values = {
            name: value.value if self.is_delta(name) and hasattr(value, "value") else value
            for name, value in stored.items()
        }
        if "__root__" in self.graph.channels:
            return {**values, "__root__": shown}
        return {**values, **shown} if isinstance(shown, dict) and "__end__" not in self.graph.channels else values

    def former_deltas(self) -> list[str]:
        """Returns the keys whose values live in older steps, and that today's graph cannot rebuild."""
        saved = self.saved()
        counted = saved.metadata.get("counters_since_delta_snapshot", {})
        return [name for name in counted if name in saved.checkpoint["channel_versions"] and not self.is_delta(name)]

    def is_delta(self, channel: str) -> bool:
        return any(kind.__name__ == "DeltaChannel" for kind in type(self.graph.channels.get(channel)).__mro__)


def without_counters(metadata: JsonObject, snapshots: dict[str, Any]) -> Any:
    """Drops the update counter of each delta channel that was just written whole."""
    counters = metadata.get("counters_since_delta_snapshot", {})
    rest = {key: value for key, value in metadata.items() if key != "counters_since_delta_snapshot"}
    kept = {name: count for name, count in counters.items() if name not in snapshots}
    return {**rest, "counters_since_delta_snapshot": kept} if kept else rest


def _path_of(ns: str) -> str:
    return "|".join(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())


def _graph_of(root: Any, ns: str) -> Any:
    return next((graph for _, graph in root.get_subgraphs(namespace=_path_of(ns), recurse=True)), None) if ns else root


def _snapshot(value: Any) -> Any:
    from langgraph.checkpoint.serde.types import _DeltaSnapshot  # as old as DeltaChannel itself

    return _DeltaSnapshot(value)
