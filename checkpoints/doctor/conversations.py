"""Checks that a conversation is still the one that its user had: not lost, not doubled, and not someone else's."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from checkpoints.doctor import texts
from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import calls_of, messages_within, text_of
from checkpoints.history.steps import Step
from checkpoints.history.values import Value, canonical, fields_of

# How LangChain's middleware, deepagents and LangMem introduce a summary.
_INTRODUCTION = re.compile(
    r"\A[^\n]{0,40}summary of (the )?(earlier |previous )?conversation[^:\n]{0,30}:|\A(Conversation )?summary:"
    r"|\AYou are in the middle of a conversation that has been summarized.*?<summary>",
    re.IGNORECASE | re.DOTALL,
)
_USER_KEY = re.compile(r"(langgraph_auth_|auth_|end_?)?(user|customer|tenant|owner)(_?(id|name|email))?", re.IGNORECASE)
_NOBODY = ("", "anonymous", "guest", "unknown", "default", "system", "none")
_LOST = "The agent went on without its history."
_RESTORE = "The messages are still in the step before, so put them back. Let a failed summary keep the history."


def lost_summaries(case: Case) -> Iterator[Finding]:
    """Finds an error or a placeholder that was stored in place of a conversation's summary."""
    for transcript in case.transcripts:
        track = transcript.track
        for arrival in transcript.arrivals:
            if (arrival.from_user and arrival.task) or arrival.given or arrival.passed_on or arrival.role == "tool":
                continue
            text = text_of(arrival.message)
            found = _INTRODUCTION.match(text) if "ummar" in text[:100] else None
            marked = (fields_of(arrival.message.get("additional_kwargs")) or {}).get("lc_source") == "summarization"
            body = text[found.end() if found else 0 :].removesuffix("</summary>").strip()
            by_summariser = "ummar" in arrival.node and arrival.role != "ai"
            if (found or marked or by_summariser) and (not body or texts.is_no_summary(body)):
                yield Finding(
                    "lost-summary",
                    "problem",
                    arrival.step.header.ref,
                    f"The conversation was replaced by an error or a placeholder, and not by a summary. {_LOST}",
                    _RESTORE,
                    track.name_of(arrival.node),
                    [case.said(body or "The summary is empty.")],
                    facts={"summary": arrival},
                )
    keys = [key for key in case.state.channels if "summar" in key.lower() or key == "context"]
    for step, child in case.moves() if keys and case.conversations else ():
        for task, write in case.root.writes(step):
            text = _summary_in(write.channel, case.reader.decoder.value(write.blob)) if write.channel in keys else ""
            if task and texts.is_no_summary(text):
                stands = _summary_in(write.channel, case.state.channels[write.channel]) == text
                yield Finding(
                    "lost-summary",
                    "problem" if stands else "note",
                    child.header.ref,
                    f"An error or a placeholder was stored as the summary in `{write.channel}`. {_LOST}",
                    _RESTORE,
                    task.name,
                    [case.shown(text, (write.channel,))],
                )


def _summary_in(key: str, value: Value) -> str:
    """Returns the summary in a state key. LangMem keeps it at `context.running_summary.summary`."""
    for part in ("running_summary", "summary"):
        value, key = (fields[part], part) if part in (fields := fields_of(value) or {}) else (value, key)
    return value if type(value) is str and "summar" in key.lower() else ""


def resent_history(case: Case) -> Iterator[Finding]:
    """Finds messages that the caller sent again under new ids, so that the conversation has them twice."""
    for key, messages in case.conversations.items():
        replies = [text for message in messages if message["$message"] == "ai" and (text := text_of(message))]
        if len(set(replies)) == len(replies):
            continue
        sent = _sent_replies(case, key)
        copies = _copies(messages, Counter(text for text, _ in sent))
        if copies:
            twice = {text_of(messages[position]) for position in copies}
            at = next((step.header.ref for text, step in sent if text in twice), case.where_said(messages[copies[0]]))
            yield Finding(
                "resent-history",
                "problem",
                at,
                f"The input repeated messages that the thread already had, under new ids. `{key}` now holds"
                f" {len(copies)} duplicates, which the model reads twice.",
                "Send only the new message, or keep the ids of the old ones.",
                evidence=[f"twice: {case.said(text_of(messages[position]))}" for position in copies[:2]],
                facts={"key": key, "copies": copies},
            )


def _sent_replies(case: Case, key: str) -> list[tuple[str, Step]]:
    """Returns the text of each reply that came as input, with the step that took it in. A first input is left out."""
    return [
        (text_of(message), child)
        for step, child in case.moves()
        if step.header.source == "input" and step.header.parent_id
        for task, write in case.root.writes(step)
        if task and task.name == START and write.channel == key
        for message in messages_within(key, case.reader.decoder.value(write.blob))
        if message["$message"] == "ai"
    ]


def _copies(messages: Sequence[Value], sent: Counter[str]) -> list[int]:
    """Returns the positions of the replies that were sent again, and of the copied messages that lead up to them."""
    said: list[Hashable] = [
        (m["$message"], text_of(m), canonical([call["name"] for call in calls_of(m)])) for m in messages
    ]
    first: dict[Hashable, int] = {}
    copies: set[int] = set()
    for position, message in enumerate(messages):
        original = first.setdefault(said[position], position)
        if original == position or message["$message"] != "ai" or not (text := text_of(message)):
            continue
        # Without the input's writes, a copy is known by having lost what the provider put on the original.
        stripped = texts.is_from_model(messages[original]) and not texts.is_from_model(message)
        if sent[text] or (stripped and original and said[position - 1] == said[original - 1]):
            sent[text] -= bool(sent[text])
            back = 0
            while back <= original and position - back > original and said[position - back] == said[original - back]:
                copies.add(position - back)
                back += 1
    return sorted(copies)


def changed_users(case: Case) -> Iterator[Finding]:
    """Finds a run whose user is not that of the run before. Whoever answers a question may well be someone else."""
    users: dict[str, Value] = {}
    parent: Step | None = None
    for step in case.lineage:
        begins = parent is None or step.header.source == "input" or _is_a_whole_run(parent, step)
        for key, user in _users(case, step) if begins else ():
            if str(before := users.setdefault(key, user)) != str(user):
                old, new = (case.shown(value, (key,)) for value in (before, user))
                yield Finding(
                    "user-changed",
                    "problem",
                    step.header.ref,
                    f"The thread's `{key}` changed from {old} to {new}, so another user got the first one's history.",
                    "Make the thread's id depend on the user, and check what the second user was told.",
                    group=f"The thread's `{key}` changed.",
                )
                return
        parent = step


def _is_a_whole_run(parent: Step, step: Step) -> bool:
    """Tells whether a step is all that was stored of a new run, as with `durability="exit"`."""
    return step.header.source == "loop" and (step.header.step or 0) > (parent.header.step or 0) + 1 and not parent.next


def _users(case: Case, step: Step) -> Iterator[tuple[str, Value]]:
    """Yields who a run is for, from its metadata and from its input."""
    found = [(key, value) for key, value in step.header.metadata.items() if _USER_KEY.fullmatch(key)]
    for task in step.tasks if step.header.source == "input" else ():
        written = (write for write in task.output if write.channel.lower().endswith("id"))
        found += [(w.channel, case.reader.decoder.value(w.blob)) for w in written if _USER_KEY.fullmatch(w.channel)]
    return ((key, user) for key, user in found if type(user) in (str, int) and str(user).lower() not in _NOBODY)


CHECKS = [changed_users, lost_summaries, resent_history]
