"""Works out what tells a thread from others, and all that it can be found by. Everything in a profile is masked."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from agentdebug.masking import mask, mask_text
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.history.due_tasks import START, UNNAMED
from checkpoints.history.messages import calls_of, leaves_of, text_of
from checkpoints.history.queries.summaries import clipped, line, question_line, shortened
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Header
from checkpoints.history.values import Value, form_of, is_message
from checkpoints.threads import marks
from checkpoints.threads.index import words
from checkpoints.threads.index.heads import NAME_LENGTH
from checkpoints.threads.index.words import Facet
from checkpoints.threads.models import Mark, MarkVerdict
from checkpoints.threads.usage import totals
from checkpoints.threads.usage.totals import Spent, Total

_MAX_CHARACTERS = 2 * 2**20  # of a thread's messages, newest first
_MAX_ARGUMENTS = 4000
_SHOWN = 30  # of a thread's nodes, of its tools, and of its metadata
_GREETING = re.compile(r"\s*\S{0,8}(\s+\S{1,9})?\s*")  # too short to be the request, as "Hi there!" is
_SAID = ("$message", "id", "name", "content", "tool_calls", "artifact")
_NO_TEXT = ("$bytes", "$masked", "$opaque", "$ndarray")
_BOOKKEEPING = ("source", "step", "parents", "writes", "thread_id", "counters_since_delta_snapshot")
_OWN_PREFIXES = ("checkpoint_", "agentdebug_", "langgraph_", "ls_", "lc_", "__")


@dataclass
class Profile:
    """What the list shows of one thread, and what the filters match."""

    head: Header
    findings: list[Finding]
    spent: list[Spent]
    labels: dict[str, str]  # all of the head's plain metadata
    metadata: dict[str, str]  # the application's part of it
    facets: dict[Facet, None]
    texts: list[str]  # the first is the thread's id
    nodes: list[str]  # at which it stands, each as in `policy > decide`
    summary: str = ""  # the error or the question at which it stands
    request: str = ""
    tools: list[str] = field(default_factory=list)
    mark: str | None = None

    def take_mark(self, mark: Mark | None) -> None:
        if mark:
            self.mark = mark.verdict
            self.facets["mark", mark.verdict] = None
        if mark and mark.verdict == MarkVerdict.WRONG:
            self.findings = [*self.findings, marks.as_finding(mark, self.head)]
            self.facets["check", "marked-wrong"] = None

    def words(self) -> Iterator[str]:
        """Yields the words to index. Those that filters need come first, in case there are too many."""
        yield from (words.label(name, value) for name, value in self.labels.items())
        yield from map(words.facet_label, self.facets)
        yield from words.words_of_id(self.texts[0])
        yield from words.words_in("\n".join(self.texts))

    def as_json(self) -> dict[str, Any]:
        found = dict.fromkeys((finding.check, finding.severity) for finding in self.findings)
        return {
            "nodes": self.nodes[:_SHOWN],
            "request": self.request or None,
            "tools": self.tools[:_SHOWN],
            "findings": [{"check": check, "severity": severity} for check, severity in found],
            "usage": sum((item.total for item in self.spent), Total()).as_json() if self.spent else None,
            "metadata": {name: shortened(value, 100) for name, value in list(self.metadata.items())[:_SHOWN]},
            "mark": self.mark,
        }


def own_metadata(header: Header) -> dict[str, Value]:
    """Returns what the application put into a checkpoint's metadata, without LangGraph's entries and ours."""
    return {
        name: value
        for name, value in header.metadata.items()
        if name not in _BOOKKEEPING and (not name.startswith(_OWN_PREFIXES) or name == "langgraph_auth_user_id")
    }


def profile_of(case: Case, *, to_store: bool) -> Profile:
    """Examines a thread. Call it while the thread's secrets are hidden.

    With `to_store`, the profile of an encrypted thread holds nothing of its state.
    """
    findings, spent = diagnose(case), list(totals.spent_in(case))
    labels, own = words.labels_in(mask(case.head.header.metadata)), own_metadata(case.head.header)
    metadata = {name: value for name, value in labels.items() if name in own}
    nodes = [mask_text(path)[:NAME_LENGTH] for path in dict.fromkeys(_standing_at(case, case.head))]
    at = (("at", part) for path in nodes for part in _stretches(path))
    facets = dict.fromkeys([*(("check", finding.check) for finding in findings), *_nodes(case), *at])
    profile = Profile(case.head.header, findings, spent, labels, metadata, facets, [mask_text(case.thread_id)], nodes)
    if to_store and case.reader.decoder.met_encryption:
        profile.findings = [finding.without_text() for finding in findings]
    else:
        _add_contents(profile, case)
    return profile


def _nodes(case: Case) -> Iterator[Facet]:
    """Yields each node that has run or is due, at any depth."""
    names: dict[str, None] = {}
    for track in case.tracks:
        own = dict.fromkeys(task.name for step in track.steps.values() for task in step.tasks)
        names |= {name: None for node in own if node not in (START, UNNAMED) for name in (node, track.name_of(node))}
    yield from (("node", mask_text(name)[:NAME_LENGTH]) for name in names)


def _standing_at(case: Case, step: Step) -> Iterator[str]:
    """Yields the path of each node that has failed, waits or is due at a step, down to the innermost subgraph."""
    if (deciding := step.verdict()[1]) is None:
        return
    others = [task for task in step.tasks if task.planned and task.state != "finished" and task is not deciding]
    for task in (deciding, *others):
        inside = {ns for ns in case.subgraphs.of(step, task) if len(ns) > len(step.header.ref.ns)}
        inner = [path for track in case.tracks if track.ns in inside for path in _standing_at(case, track.head)]
        yield from [f"{task.name} > {path}" for path in inner] or [task.name]


def _stretches(path: str) -> Iterator[str]:
    """Yields each way to name a part of a path. `a > b` gives `a`, `a > b` and `b`."""
    nodes = path.split(" > ")
    return (" > ".join(nodes[start:end]) for start, end in combinations(range(len(nodes) + 1), 2))


def _add_contents(profile: Profile, case: Case) -> None:
    head, messages = case.head, _masked_messages(case)
    errors, questions = [task.error_text for task in head.tasks], [question.value for question in head.open_questions]
    rest = {key: value for key, value in case.small_state.channels.items() if key not in case.conversations}
    errors, questions, *_ = shown = mask([errors, questions, head.next, rest])
    profile.texts += _texts([messages, shown])
    profile.summary = shortened(next(filter(None, errors), question_line(questions[0]) if questions else ""), 160)
    profile.request = shortened(_request(case), 160)
    calls = [call for message in messages for call in calls_of(message) if type(call) is dict]
    profile.tools = list(dict.fromkeys(str(call.get("name"))[:NAME_LENGTH] for call in calls))
    profile.facets |= dict.fromkeys(("tool", tool) for tool in profile.tools)
    arguments = list(dict.fromkeys(_arguments(reversed(calls))))[:_MAX_ARGUMENTS]
    for tool, name, value in arguments:
        profile.facets |= dict.fromkeys(
            [("argument", name), ("argument", name, value), ("argument", name, value, tool)]
        )


def _masked_messages(case: Case) -> list[Value]:
    """Returns every message of the thread and of its subagents, without what need not be masked only to be left out."""
    by_key: dict[str, list[Value]] = {}
    room = _MAX_CHARACTERS
    for transcript in case.transcripts:
        for arrival in reversed(transcript.arrivals):
            if not arrival.passed_on:
                message = {key: arrival.message[key] for key in _SAID if key in arrival.message}
                if (size := len(text_of(message))) > room:
                    message["content"] = clipped(text_of(message), room) if room else ""
                room = max(0, room - size)
                by_key.setdefault(arrival.key, []).append(message)
    masked = (part for part in mask(by_key).values() if type(part) is list)
    return [message for part in masked for message in reversed(part) if is_message(message)]


def _arguments(calls: Iterable[Value]) -> Iterator[tuple[str, str, str]]:
    for call in calls:
        for name, value in leaves_of(call.get("args")):
            if type(value) is not dict and words.can_be_asked_for(name, text := words.as_typed(value)):
                yield str(call.get("name"))[:NAME_LENGTH], name, text


def _request(case: Case) -> str:
    """Returns what the user first asked for. A graph without messages has its first input instead."""
    said: list[str] = []
    for arrival in case.transcripts[0].arrivals:
        # An entrypoint of the functional API writes the user's messages itself.
        if arrival.from_user or (arrival.role == "human" and arrival.key.startswith("__")):
            text = mask(clipped(text_of(arrival.message), 160), (arrival.key,))
            said += [text] if type(text) is str else []
            if len(said) > 1 or not _GREETING.fullmatch("".join(said)):
                break
    if said:
        return " … ".join(said)
    first = case.lineage[0]
    given = {key: value for task in first.tasks if task.name == START for key, value in case.outputs(task).items()}
    return ", ".join(f"{key} = {line(value)}" for key, value in mask(clipped(given, 160)).items())


def _texts(values: Sequence[Value]) -> Iterator[str]:
    stack: list[Value] = list(values)
    while stack:
        item = stack.pop()
        if type(item) is list:
            stack += item  # the newest items come first, in case there is too much
        elif type(item) is dict:
            form = form_of(item)
            if form == "$message":
                stack += [item.get(key) for key in _SAID[1:]]
            elif form not in _NO_TEXT:
                stack += item.values()
        elif type(item) in (str, int, float):
            yield str(item)
