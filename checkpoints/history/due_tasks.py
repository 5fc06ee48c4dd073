"""Works out which tasks a checkpoint schedules, from its trigger channels, so that the graph is not needed."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from msgspec import Struct

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.ids import javascript_task_id, python_task_id
from checkpoints.history.storage.rows import Body, Header
from checkpoints.history.values import fields_of, form_of

START = "__start__"
SENDS = "__pregel_tasks"
PULL, PUSH = "__pregel_pull", "__pregel_push"
UNNAMED = "(unnamed)"
TRIGGER_PREFIXES = ("branch:", "start:", "join:")

Triggers: TypeAlias = dict[str, set[str]]
"""For each node, the channels known to start it."""


class PlannedTask(Struct):
    """A task that a checkpoint schedules, with the ids that LangGraph may have given it."""

    name: str
    send_index: int | None
    ids: list[str]  # the recipe changed between versions; the likeliest is first
    on_input: bool = False
    id_after_upgrade: str | None = None


def steers(body: Body, channel: str) -> bool:
    """Returns whether a channel takes part in scheduling. Before format 3, each node has one of its own name."""
    return (
        channel.startswith(TRIGGER_PREFIXES) or channel in (START, SENDS) or (body.format < 3 and channel in body.seen)
    )


def known_triggers(bodies: Iterable[Body]) -> Triggers:
    """Returns the channels that start each node, as far as these checkpoints show them."""
    triggers: Triggers = {}
    for body in bodies:
        for node, channels in body.seen.items():
            if node not in ("__interrupt__", "__input__"):
                triggers.setdefault(node, set()).update(channels)
        for channel in body.versions:
            if channel.startswith(TRIGGER_PREFIXES):
                triggers.setdefault(_target(channel), set()).add(channel)
    return triggers


def plan(header: Header, body: Body, triggers: Triggers, decoder: Decoder) -> list[PlannedTask]:
    """Returns the tasks that a checkpoint schedules: first its Sends, then the nodes whose triggers have fired."""
    planned = [
        PlannedTask(node, index, _task_ids(header, body, node, PUSH, [[str(index)]]))
        for index, node in enumerate(_send_targets(body, decoder))
    ]
    if not any(START in channels for channels in triggers.values()):
        triggers = {START: {START}, **triggers}
    for node, channels in sorted(triggers.items()):
        fired = sorted(channel for channel in channels if _fires(body, node, channel, decoder))
        if fired:
            joins = [channel for channel in channels if channel.startswith("join:")]
            every = [START] if fired == [START] else sorted([f"branch:to:{node}", *joins])
            tails = [every, fired] if body.format > 2 else [fired, every]
            ids = _task_ids(header, body, node, PULL, tails)
            planned.append(PlannedTask(node, None, ids, fired == [START], ids[-1] if body.format < 3 else None))
    return planned


def join_sources(channel: str) -> set[str]:
    """Returns the nodes that a join waits for, from a channel's name such as `join:a+b:c`."""
    return set(channel.removeprefix("join:").rpartition(":")[0].split("+"))


def _target(channel: str) -> str:
    return channel.removeprefix("branch:to:") if channel.startswith("branch:to:") else channel.rpartition(":")[2]


def _send_targets(body: Body, decoder: Decoder) -> list[str]:
    sends = [decoder.value(blob) for blob in body.sends]
    if SENDS in body.cells:
        stored = decoder.value(body.cells[SENDS])
        sends = stored if type(stored) is list else [stored]
        if len(sends) == 2 and all(type(part) is list for part in sends):
            sends = sends[1]  # an older Topic keeps [seen, values]
    return [str((fields_of(send) or {}).get("node", UNNAMED)) for send in sends]


def _fires(body: Body, node: str, channel: str, decoder: Decoder) -> bool:
    if channel not in body.cells:
        return False
    if not _newer(body.versions.get(channel), body.seen.get(node, {}).get(channel)):
        return False
    if not channel.startswith(TRIGGER_PREFIXES):
        return True
    value = decoder.value(body.cells[channel])
    if type(value) is list and len(value) == 2 and type(value[1]) is bool:  # a deferred node
        value, finished = value
        if not finished:
            return False
    if channel.startswith("join:"):
        arrived = value["$set"] if form_of(value) == "$set" else value
        return type(arrived) is list and set(map(str, arrived)) >= join_sources(channel)
    return True


def _newer(version: Any, seen: Any) -> bool:
    if version is None or seen is None:
        return version is not None
    if isinstance(version, str) != isinstance(seen, str):
        return str(version).partition(".")[0].zfill(32) > str(seen).partition(".")[0].zfill(32)
    return bool(version > seen)


def _task_ids(header: Header, body: Body, node: str, kind: str, tails: list[list[str]]) -> list[str]:
    _, ns, checkpoint_id = header.ref
    step = -1 if header.step is None else header.step
    parts = [f"{ns}|{node}" if ns else node, str(step + 1), node, kind]
    try:
        ids = [python_task_id(checkpoint_id, body.format, parts + tail) for tail in tails]
        if not body.json or all(isinstance(version, str) for version in body.versions.values()):
            return ids
        variants: list[str | list[str]] = [tails[0][0]] if kind == PUSH else [[c] for c in tails[1] + tails[0]]
        return [javascript_task_id(checkpoint_id, [*parts, tail]) for tail in variants] + ids
    except ValueError:  # not a UUID, so no recipe applies
        return [f"{checkpoint_id}/{node}/{'+'.join(tails[0])}"]
