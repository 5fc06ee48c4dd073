"""Describes the graph and the path that a thread took through it. The browser lays it out."""

from collections import Counter
from typing import Any

from agentdebug.masking import mask_text
from checkpoints.history.due_tasks import START
from checkpoints.history.steps import Step

_MAX_NODES = 60
_END = "__end__"


def drawing(steps: dict[str, Step], head: Step, report: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns the nodes and edges: those of today's code if it was checked, and those that these steps took."""
    taken: Counter[tuple[str, str]] = Counter()
    for step in steps.values():
        parent = steps.get(step.header.parent_id or "")
        if parent and step.header.source == "loop":
            taken.update(sorted(_transitions(parent, step)))
    declared = [(source, target) for source, target in (report or {}).get("edges", ())]
    edges = dict.fromkeys([*declared, *taken])
    nodes = dict.fromkeys([*(node for edge in edges for node in edge), *head.next])
    if not nodes or len(nodes) > _MAX_NODES:
        return None
    visited = {node for edge in taken for node in edge}
    states = {task.name: task.state for task in head.tasks if task.state != "finished"}
    return {
        "from_code": bool(declared),
        "nodes": [{"id": mask_text(node), "visited": node in visited, "state": states.get(node, "")} for node in nodes],
        "edges": [{"from": mask_text(a), "to": mask_text(b), "taken": taken[a, b]} for a, b in edges],
    }


def _transitions(parent: Step, step: Step) -> set[tuple[str, str]]:
    """Returns the edges from one step to the next. The writes of parallel tasks say which task led where."""
    targets = set(step.next) - {START} or {_END}
    if len(parent.tasks) == 1:
        return {(name, target) for name in parent.next for target in targets}
    found = set()
    for task in parent.tasks:
        routed = {w.channel.rpartition(":")[2] for w in task.output if w.channel.startswith(("branch:", "join:"))}
        if task.planned:
            found |= {(task.name, target) for target in routed or targets}
    return found
