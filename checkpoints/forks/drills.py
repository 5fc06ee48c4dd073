"""Kills an agent around each of its effects, resumes it, and counts what the outside world would have seen."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.launcher.client import blank_job, run_job
from agentdebug.launcher.projects import load_project
from agentdebug.runner.protocol.jobs import DrillJob
from agentdebug.runner.protocol.messages import DrillMessage, LiveReply, ModelRequest
from agentdebug.runner.protocol.results import DrillResult
from checkpoints.forks.inputs import live
from checkpoints.history.storage.rows import StoredRows
from checkpoints.history.values import Value
from checkpoints.threads import runner_input

POINTS = ("before the effect", "after the remote success", "after the record")


class _Killed(Exception):
    pass


@dataclass(frozen=True)
class Drill:
    source: SourceConfig
    input: Value
    effects: Sequence[str]
    fakes: Mapping[str, Value]
    answer: Value
    durability: str
    replies: dict[str, LiveReply] = field(default_factory=dict)  # a model is paid once for each request

    def clean_run(self) -> list[str]:
        """Runs the agent with no crash, and returns its effects in the order in which they happen."""
        world = _World(self)
        result = world.live_through()
        if result["outcome"] != "finished":
            raise BadInput(f"The agent does not finish even without a crash. {result['error']}")
        if unused := set(self.effects) - {*world.happened, *result["tools"]}:
            raise BadInput(f"No tool named {min(unused)!r} was called. Name a tool or a ledger operation.")
        if not world.happened:
            raise BadInput("The run made no effect. Name the tools that have one with --effect.")
        return world.happened

    def crash(self, expected: list[str], number: int, point: str) -> dict[str, Any]:
        world = _World(self, (number, point))
        result = world.live_through()
        made, wanted = Counter(world.happened), Counter(expected)
        twice, missing = sorted((made - wanted).elements()), sorted((wanted - made).elements())
        ending = "held" if result["outcome"] == "held" else "lost" if missing or result["outcome"] == "failed" else "ok"
        place = {"effect": expected[number - 1], "number": number, "point": point}
        outcome = "duplicate" if twice else ending if world.killed else "not_reached"
        return {**place, "outcome": outcome, "duplicated": twice, "missing": missing, "detail": result["error"]}


class _World:
    """Holds what outlives the agent's process: its checkpoints, its ledger, and the provider's book."""

    def __init__(self, drill: Drill, kill_at: tuple[int, str] | None = None) -> None:
        self._drill, self._kill_at = drill, kill_at
        self._batches: list[StoredRows] = []
        self._reached: Counter[str] = Counter()
        self._keys: set[str | None] = set()
        self._idempotent: list[str] = []
        self.happened: list[str] = []
        self.killed = False

    def live_through(self) -> DrillResult:
        with tempfile.TemporaryDirectory(prefix="agentdebug-", ignore_cleanup_errors=True) as folder:
            try:
                return self._life(Path(folder))
            except _Killed:
                self.killed = True
                return self._life(Path(folder))

    def _life(self, folder: Path) -> DrillResult:
        drill, project = self._drill, load_project(self._drill.source)
        graphs = project.graphs_for(drill.source.graph, *(project.graphs if len(project.graphs) == 1 else ()))
        job: DrillJob = {
            **blank_job("drill", graphs),
            "mode": "drill",
            "rows": runner_input.to_send(StoredRows.merged(self._batches)),
            "input": drill.input,
            "effects": drill.effects,
            "fakes": drill.fakes,
            "answer": drill.answer,
            "durability": drill.durability,
        }
        return run_job(job, drill.source, project, None, self._on_message, folder=folder)

    def _on_message(self, message: DrillMessage) -> LiveReply | bool | None:
        match message["type"]:
            case "rows":
                self._batches.append(msgspec.convert(message["rows"], StoredRows))
            case "operations":
                self._idempotent = message["idempotent"]
            case "effect":
                self._pass(POINTS[0])
                if not (message["name"] in self._idempotent and message["key"] in self._keys):
                    self.happened.append(message["name"])
                self._keys.add(message["key"])
                self._pass(POINTS[1])
            case "recorded":
                self._pass(POINTS[2])
            case "lookup":
                return message["key"] in self._keys
            case "live":
                return self._model(message)
        return None

    def _pass(self, point: str) -> None:
        self._reached[point] += 1
        if (self._reached[point], point) == self._kill_at:
            raise _Killed

    def _model(self, request: ModelRequest) -> LiveReply:
        drill, key = self._drill, repr(request)
        if not drill.source.sandbox.live.url:
            raise BadInput(
                "The agent calls a model. Give its address with --model-url, and any key in AGENTDEBUG_MODEL_KEY."
            )
        if key not in drill.replies:
            drill.replies[key] = live.send(drill.source, request, {}, lambda budget: len(drill.replies) < budget)
        reply = drill.replies[key]
        if "refusal" in reply:
            raise BadInput(reply["refusal"])
        return reply


def crashes(expected: Sequence[str]) -> Iterator[tuple[int, str]]:
    return ((number, point) for number in range(1, len(expected) + 1) for point in POINTS)
