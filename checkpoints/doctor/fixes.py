"""Fills in the repairs that findings call for. It works on unmasked values, so that a repair keeps their secrets."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.diffs import Change
from checkpoints.history.due_tasks import START, UNNAMED
from checkpoints.history.messages import calls_of, messages_in, text_of
from checkpoints.history.paths import format_path
from checkpoints.history.states import is_state
from checkpoints.history.transcripts import Arrival
from checkpoints.history.values import Path, Value, canonical, children, form_of, is_message

_NO_RESULT = "No result: the call did not complete, and it is not known whether it had any effect."
_NOT_JSON = "The call was not made, because its arguments were not valid JSON."
_KEYS_OFFERED = 4


class Fix(Struct):
    """A suggested repair, which an operator can adjust and then propose."""

    title: str  # names are in backticks
    changes: list[Change] = []
    editable: list[str] = []  # paths that the operator may want to word themselves
    needs: str = ""  # what only the operator can supply, by setting a value
    as_node: str = ""
    at: str = ""  # the checkpoint to go back to
    check: str = ""

    @property
    def id(self) -> str:
        what = [self.title, self.as_node, self.at, [change.path for change in self.changes]]
        return f"{self.check}-{hashlib.sha256(json.dumps(what).encode()).hexdigest()[:6]}"


Results = Mapping[str, tuple[str, Value]]
"""Confirmed operations by id: the tool, and what it returned."""


def fixes(case: Case, findings: Sequence[Finding], results: Results) -> list[Fix]:
    """Returns the fixes for these findings, each fix once. Some findings have none, and some have several."""
    found: dict[str, Fix] = {}
    for finding in findings:
        if finding.check == "unrecorded-effect":
            made: Iterable[Fix] = _receipts(case, finding, results)
        else:
            made = _MAKERS[finding.check](case, finding) if finding.check in _MAKERS else ()
        for fix in made:
            fix.check = finding.check
            found.setdefault(fix.id, fix)
    return list(found.values())


def has_fix(case: Case, finding: Finding) -> bool:
    return finding.check == "unrecorded-effect" or bool(fixes(case, [finding], {}))


def _tool_result(case: Case, key: str, call: Value, text: str, *, failed: bool) -> Value:
    """Returns a tool message that answers a call, spelt like the other messages of its list."""
    named = {"content": text, "tool_call_id": call.get("id"), "name": call.get("name")}
    if is_message(first := case.state.channels[key][0]):
        return {"$message": "tool", **named, **({"status": "error"} if failed else {})}
    return {"role" if "role" in first else "type": "tool", **named}


def _missing_result(case: Case, finding: Finding) -> Iterator[Fix]:
    key, call, at = (finding.facts[name] for name in ("key", "call", "at"))
    if call.get("id") and not finding.facts.get("answered"):
        text = _NO_RESULT if finding.check == "missing-tool-result" else _NOT_JSON
        change = Change("added", (key, at), new=_tool_result(case, key, call, text, failed=True))
        title = f"Insert an error result for `{call.get('name')}` directly after its call"
        yield Fix(title, [change], [format_path((key, at, "content"))])


def _misplaced_result(case: Case, finding: Finding) -> Iterator[Fix]:
    key, call, at = (finding.facts[name] for name in ("key", "call", "at"))
    now = next(
        n for n, message in enumerate(case.conversations[key]) if str(message.get("tool_call_id")) == str(call["id"])
    )
    moved = [Change("removed", (key, now)), Change("added", (key, at - (now < at)), new=case.state.channels[key][now])]
    yield Fix(f"Move the result of `{call['name']}` to just after its call", moved)


def _without(key: str, positions: Iterable[int]) -> list[Change]:
    return [Change("removed", (key, position)) for position in sorted(positions, reverse=True)]


def _orphan(case: Case, finding: Finding) -> Iterator[Fix]:
    key, at = finding.facts["key"], finding.facts["at"]
    yield Fix(f"Remove the orphan result `{format_path((key, at))}`", _without(key, [at]))


def _doubled(case: Case, finding: Finding) -> Iterator[Fix]:
    key, count = finding.facts["key"], finding.facts["count"]
    yield Fix(
        f"Remove the {count} old items of `{key}`, which the write was meant to replace", _without(key, range(count))
    )
    items = [canonical(item) for item in case.state.channels[key]]
    firsts = {item: n for n, item in reversed(list(enumerate(items)))}
    if (repeats := [n for n, item in enumerate(items) if firsts[item] != n]) and len(repeats) != count:
        yield Fix(f"Remove every item of `{key}` that repeats an earlier one", _without(key, repeats))


def _prompts(case: Case, finding: Finding) -> Iterator[Fix]:
    key, text = finding.facts["key"], finding.facts["text"]
    equal = [n for n, m in enumerate(case.conversations[key]) if m["$message"] == "system" and text_of(m) == text]
    yield Fix(f"Keep the first system message, and remove its {len(equal) - 1} copies", _without(key, equal[1:]))


def _bloat(case: Case, finding: Finding) -> Iterator[Fix]:
    key = finding.facts["key"]
    value = case.state.channels[key]
    if key not in case.conversations and type(value) in (str, list, dict) and not form_of(value):
        yield Fix(f"Empty `{key}`", [Change("changed", (key,), new=type(value)())])


def _answering(case: Case, key: str, texts: Callable[[Value], str], *, failed: bool) -> list[Change]:
    """Returns the changes that append a result for each call of the last message."""
    end = len(case.conversations[key])
    return [
        Change("added", (key, end + n), new=_tool_result(case, key, call, texts(call), failed=failed))
        for n, call in enumerate(calls_of(case.conversations[key][-1]))
    ]


def _loop(case: Case, finding: Finding) -> Iterator[Fix]:
    key, tool = finding.facts.get("key", ""), finding.facts["tool"]
    stop = f"Stop calling {tool} with these arguments: the result will not change. Tell the user what went wrong."
    if not (finding.facts["stuck"] and tool and key in case.conversations):
        return
    if changes := _answering(case, key, lambda call: stop if call["name"] == tool else "Not run.", failed=True):
        editable = [format_path((*change.path, "content")) for change in changes]
        title = f"Answer the open call to `{tool}` by telling the model to stop"
        yield Fix(title, changes, editable, as_node=case.deciding.name if case.deciding else "")
    elif (last := case.conversations[key][-1])["$message"] == "tool":
        path = (key, len(case.conversations[key]) - 1, "content")
        title = f"Add to the last result of `{tool}` that the model should stop"
        yield Fix(title, [Change("changed", path, new=f"{stop}\n\n{text_of(last)}")], [format_path(path)])


def _position(case: Case, arrival: Arrival) -> int | None:
    """Returns where a message stands in the head's state, or None if it is not in a conversation there."""
    messages = case.conversations.get(arrival.key, ()) if arrival.held else ()
    return next((n for n in reversed(range(len(messages))) if messages[n] == arrival.message), None)


def _bad_reply(case: Case, finding: Finding) -> Iterator[Fix]:
    reply: Arrival = finding.facts["reply"]
    if (position := _position(case, reply)) is None:
        return
    before = case.lineage[: case.lineage.index(reply.step)]
    routers = {task.name for step in before[-2:-1] for task in step.tasks if task.planned and task.output}
    if finding.facts["ends_thread"] and reply.node and len(routers) == 1:
        title = f"Remove the reply, so that a resume runs `{reply.node}` again"
        yield Fix(title, _without(reply.key, [position]), as_node=routers.pop())
    elif finding.check in ("error-as-reply", "step-limit") or not text_of(reply.message).strip():
        yield Fix(f"Remove the reply `{format_path((reply.key, position))}`", _without(reply.key, [position]))


def _lost_summary(case: Case, finding: Finding) -> Iterator[Fix]:
    summary: Arrival | None = finding.facts.get("summary")
    if summary is None or not summary.task or (position := _position(case, summary)) is None:
        return
    key, before = summary.key, summary.step.header.ref._replace(id=summary.step.header.parent_id or "")
    items = case.reader.states.at(before, [key]).known.get(key) or []
    kept = {message["id"] for message in case.conversations[key]}
    if lost := [item for item, m in zip(items, messages_in(key, items) or (), strict=False) if m["id"] not in kept]:
        restored = [Change("added", (key, position + n), new=item) for n, item in enumerate(lost)]
        yield Fix(f"Put back the {len(lost)} messages that were lost", [*_without(key, [position]), *restored])


def _resent(case: Case, finding: Finding) -> Iterator[Fix]:
    key, copies = finding.facts["key"], finding.facts["copies"]
    yield Fix(f"Remove the {len(copies)} messages of `{key}` that were sent again", _without(key, copies))


def _lost_write(case: Case, finding: Finding) -> Iterator[Fix]:
    if finding.severity == "problem" and (path := finding.facts.get("path")):
        title = f"Set `{format_path(path)}` to the value that was lost, and add the other change to it"
        yield Fix(title, [Change("changed", path, new=finding.facts["lost"])], [format_path(path)])


def _unset_keys(case: Case) -> list[str]:
    keys = [key for key in (case.code or {}).get("keys", ()) if is_state(key) and not key.startswith("__")]
    return [key for key in keys if case.state.channels.get(key) is None][:_KEYS_OFFERED]


def _setting(case: Case, key: str, value: Value) -> Change:
    return Change("changed" if key in case.state.channels else "added", (key,), new=value)


def _receipts(case: Case, finding: Finding, results: Results) -> Iterator[Fix]:
    """Yields the fixes that write a confirmed operation's result into the state."""
    if finding.evidence[0] not in results:
        return
    tool, result = results[finding.evidence[0]]
    node = (
        finding.node if any(task.name == finding.node and task.state != "finished" for task in case.head.tasks) else ""
    )
    for key, messages in case.conversations.items():
        if [call["name"] for call in calls_of(messages[-1])] == [tool]:
            text = result if type(result) is str else json.dumps(result, ensure_ascii=False)
            changes = _answering(case, key, lambda _, text=text: text, failed=False)  # type: ignore[misc]
            yield Fix(f"Answer the open call to `{tool}` with its confirmed result", changes, as_node=node)
            return
    for key in _unset_keys(case):
        title = f"Write the confirmed result of `{tool}` to `{key}`"
        yield Fix(title, [_setting(case, key, result)], [format_path((key,))], as_node=node)
    if node and not _unset_keys(case):
        yield _standing_in(node)


def _standing_in(node: str, editable: Sequence[str] = ()) -> Fix:
    """Returns the fix in which the operator supplies what a node would have returned."""
    needs = f"Set what `{node}` would have returned, from the provider's own records."
    return Fix(f"Record what `{node}` did, and go on after it", [], list(editable), needs, node)


def _stalled(case: Case, finding: Finding) -> Iterator[Fix]:
    if (
        finding.node in case.head.next
        and finding.node not in (START, UNNAMED)
        and not finding.facts.get("at_breakpoint")
    ):
        yield _standing_in(finding.node, [format_path((key,)) for key in _unset_keys(case)[:1]])


def _router(case: Case, finding: Finding) -> Iterator[Fix]:
    yield Fix(f"Run the router after `{finding.node}` again", as_node=finding.node)


def _conflict(case: Case, finding: Finding) -> Iterator[Fix]:
    for node, value in finding.facts["written"]:
        key = finding.facts["key"]
        yield Fix(f"Let the `{key}` of `{node}` win", [_setting(case, key, value)], [format_path((key,))], as_node=node)


def _renamed(case: Case, finding: Finding) -> Iterator[Fix]:
    ran = [task.name for step in case.lineage[-2:-1] for task in step.tasks if task.planned and task.output]
    for node in dict.fromkeys(ran) if finding.node in case.head.next else ():
        if node in (case.code or {}).get("nodes", ()):
            yield Fix(f"Route again from `{node}`, by today's graph", as_node=node)


def _join(case: Case, finding: Finding) -> Iterator[Fix]:
    for node in finding.facts["missing"]:
        yield Fix(f"Let the join go on as if `{node}` had run", as_node=node)


def _redone_edit(case: Case, finding: Finding) -> Iterator[Fix]:
    before = case.steps[finding.facts["before"]]
    if all(step.header.source == "update" for step in case.lineage[case.lineage.index(before) + 1 :]):
        changes = case.reader.states.between(before.header.ref, case.head.header.ref).changes
        node = next((task.name for task in before.tasks if task.planned and task.edited), "")
        stood_in = node if finding.check == "edit-lost-result" else ""
        title = f"Make the edit again on step {before.header.step}, keeping its work and what was due"
        yield Fix(title, changes, as_node=stood_in, at=before.id)


def _skew(case: Case, finding: Finding) -> Iterator[Fix]:
    if finding.severity == "problem":
        yield Fix("Write the real tip again, as the head", at=finding.facts["tip"])


def _lost_turns(case: Case, finding: Finding) -> Iterator[Fix]:
    theirs = case.reader.states.at(case.steps[finding.facts["tip"]].header.ref, case.conversations).channels
    for key, ours in case.conversations.items():
        kept = {message["id"] or canonical(message) for message in ours}
        pairs = zip(theirs.get(key) or (), messages_in(key, theirs.get(key)) or (), strict=False)
        if lost := [item for item, message in pairs if (message["id"] or canonical(message)) not in kept]:
            changes = [Change("added", (key, len(ours) + n), new=item) for n, item in enumerate(lost)]
            yield Fix(f"Append the {len(lost)} messages that only the hidden branch has", changes)


def _from_backup(case: Case, finding: Finding) -> Iterator[Fix]:
    for key in finding.facts.get("keys", ()):
        needs = f"Set `{key}` to its whole value, from a backup."
        yield Fix(f"Write `{key}` whole", [], [format_path((key,))], needs)


def _parts(value: Value, path: Path) -> Iterator[tuple[Path, Value]]:
    yield path, value
    for key, part in children(value) or ():
        yield from _parts(part, (*path, key))


def _moved_class(case: Case, finding: Finding) -> Iterator[Fix]:
    module, name = finding.facts["class"]

    def renamed(value: Value) -> Value:
        """Drops the class's module from the value. The class of that name in today's graph is then meant."""
        if type(value) is not dict:
            return [renamed(item) for item in value] if type(value) is list else value
        return {key: renamed(part) for key, part in value.items() if not (key == "module" and is_it(value))}

    def is_it(value: Value) -> bool:
        return form_of(value) in ("$object", "$enum") and (value.get("module"), value[form_of(value)]) == (module, name)

    changes: list[Change] = []
    for path, value in (part for key, whole in case.state.channels.items() for part in _parts(whole, (key,))):
        if is_it(value) and not any(path[: len(change.path)] == change.path for change in changes):
            changes.append(Change("changed", path, new=renamed(value)))
    if changes:
        yield Fix(f"Store each `{name}` as today's class of that name", changes)


def _unportable(case: Case, finding: Finding) -> Iterator[Fix]:
    changes = [
        Change("changed", path, new=value.replace("\0", "") if type(value) is str else None)
        for key, whole in case.state.channels.items()
        for path, value in _parts(whole, (key,))
        if form_of(value) == "$float" or (type(value) is str and "\0" in value)
    ]
    if changes:
        title = "Drop NUL characters, and set NaN and infinity to null"
        yield Fix(title, changes, [format_path(change.path) for change in changes[:5]])


_MAKERS: dict[str, Callable[[Case, Finding], Iterator[Fix]]] = {
    "missing-tool-result": _missing_result,
    "unparseable-tool-call": _missing_result,
    "misplaced-tool-result": _misplaced_result,
    "orphan-tool-result": _orphan,
    "doubled-list": _doubled,
    "repeated-prompt": _prompts,
    "bloat": _bloat,
    "loop": _loop,
    **dict.fromkeys(("cut-off-reply", "filtered-reply", "refused-reply", "malformed-reply"), _bad_reply),
    **dict.fromkeys(("empty-reply", "step-limit", "error-as-reply", "call-as-text"), _bad_reply),
    "lost-summary": _lost_summary,
    "resent-history": _resent,
    "lost-write": _lost_write,
    "stalled": _stalled,
    "router-raised": _router,
    "write-conflict": _conflict,
    "missing-node": _renamed,
    "dead-join": _join,
    "edit-ended-thread": _redone_edit,
    "edit-lost-result": _redone_edit,
    "clock-skew": _skew,
    "concurrent-runs": _lost_turns,
    "missing-ancestors": _from_backup,
    "class-loaded-as-dict": _moved_class,
    "missing-class": _moved_class,
    "unportable-value": _unportable,
}
FIXABLE = {*_MAKERS, "unrecorded-effect"}
