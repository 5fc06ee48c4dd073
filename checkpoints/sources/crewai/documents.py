"""Builds a checkpoint in CrewAI's own format from a run's events, so that CrewAI can restore it too."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from agentdebug.runner.protocol.crewai_progress import Progress
from agentdebug.runner.protocol.crewai_rows import Event, task_name


def document(older: bytes, events: Sequence[Event], parent_id: str | None, branch: str) -> bytes:
    """Returns a checkpoint that holds these events. Its flow, crew and agents are those of an `older` one."""
    found, progress = json.loads(older), Progress(events)
    entities = found["entities"]
    return json.dumps(
        {
            "crewai_version": found["crewai_version"],
            "parent_id": parent_id,
            "branch": branch,
            "entities": _with_flow(entities, progress) if progress.flow else _with_crew(entities, progress),
            "event_record": {"nodes": {event["event_id"]: {"event": event, "edges": {}} for event in events}},
            "trigger": events[-1]["type"],
        }
    ).encode()


def _with_flow(entities: list[dict[str, Any]], progress: Progress) -> list[dict[str, Any]]:
    """Puts the flow first, since CrewAI restores the first that it finds."""
    flows = [entity for entity in entities if entity.get("entity_type") == "flow" and not entity.get("executor_type")]
    own = [flow for flow in flows if (flow.get("checkpoint_state") or {}).get("id") == progress.state.get("id")]
    flow = max(own or flows, key=lambda flow: len(flow.get("checkpoint_method_outputs") or ()))
    counts = Counter(name for name, _ in progress.returned)
    restorable = {
        "checkpoint_state": progress.state,
        "checkpoint_completed_methods": list(counts),
        "checkpoint_method_counts": counts,
        "checkpoint_method_outputs": [{"method": name, "output": result} for name, result in progress.returned],
    }
    return [flow | restorable, *(entity for entity in entities if entity.get("entity_type") != "flow")]


def _with_crew(entities: list[dict[str, Any]], progress: Progress) -> list[dict[str, Any]]:
    crew = next(entity for entity in entities if entity.get("entity_type") == "crew")
    left, ids = list(progress.outputs), {task["id"] for task in crew["tasks"]}
    for task in crew["tasks"]:
        name = task_name(task.get("name") or task.get("description"))
        output = next((o for o in left if o.name == name and o.may_be_of(task["id"], ids)), None)
        left = [other for other in left if other is not output]
        about = {key: task.get(key) for key in ("name", "description", "expected_output")}
        written = about | {"agent": (task.get("agent") or {}).get("role", "")}
        task["output"] = output and written | (output.stored or {"raw": output.raw})
    for agent in [*crew["agents"], *(task.get("agent") for task in crew["tasks"]), crew.get("manager_agent")]:
        if agent:
            agent["agent_executor"] = None  # it is part-way through the older checkpoint's task
    crew["checkpoint_inputs"] = progress.state.get("inputs")
    return [crew, *(entity for entity in entities if entity is not crew and not entity.get("executor_type"))]
