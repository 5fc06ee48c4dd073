"""Checks for loops, doubled lists and state that only grows."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import calls_of, text_of
from checkpoints.history.queries.summaries import call_line
from checkpoints.history.steps import Step
from checkpoints.history.values import Value, canonical, same

_LOOP_CALLS = 4
_REPEATED_PROMPTS = 3
_LARGE_STATE = 500_000
_LARGE_VALUE = 5_000
_LISTS_OPENED = 6


def tool_loop(case: Case) -> Finding | None:
    """Finds a tool call that was made again and again with the same result, since the user last spoke."""
    for key, messages in case.conversations.items():
        turn = list(takewhile(lambda message: message["$message"] != "human", reversed(messages)))[::-1]
        calls: dict[str, list[Value]] = {}
        for call in (call for message in turn for call in calls_of(message)):
            calls.setdefault(canonical([call["name"], call["args"]]), []).append(call)
        results = {str(message.get("tool_call_id")): text_of(message) for message in turn}
        for repeated in calls.values():
            answers = Counter(results[str(call["id"])] for call in repeated if str(call["id"]) in results)
            if len(repeated) < _LOOP_CALLS or max(answers.values(), default=0) < _LOOP_CALLS - 1:
                continue
            answer, times = answers.most_common(1)[0]
            name = repeated[0]["name"]
            stuck = case.status in ("pending", "failed") and any(c in repeated for m in turn[-2:] for c in calls_of(m))
            return Finding(
                "loop",
                "problem" if stuck else "note",
                case.where_written(repeated[0]["id"]),
                f"The model called `{name}` {len(repeated)} times with equal arguments, and got the same result"
                f" {times} times."
                + (" The loop has not ended; if the run has, it hit the recursion limit." if stuck else ""),
                "Add a tool message that tells the model to stop. A plain resume loops again.",
                case.deciding.name if case.deciding else "",
                [case.shown(repeated[0], render=call_line), case.said(answer)],
                facts={"key": key, "tool": name},
            )
    return None


def loops(case: Case) -> Iterator[Finding]:
    if finding := tool_loop(case):
        yield finding


def doubled_lists(case: Case) -> Iterator[Finding]:
    """Finds lists that were doubled, because a write held the whole list and the reducer appended it."""
    for key, items in case.state.known.items():
        if type(items) is list and _has_twins(items):
            suspects = [
                (step, child, node, written)
                for step, child in case.moves()
                for node, written in _list_writes(case, step, key)
                if len(written) > 1 or child.header.source == "update"
            ]
            # Repeated doubling makes the longest writes; an edit is suspect at any length.
            suspects.sort(key=lambda suspect: (suspect[1].header.source == "update", len(suspect[3])), reverse=True)
            found = (_doubling(case, key, *suspect) for suspect in suspects[:_LISTS_OPENED])
            yield from sorted(filter(None, found), key=lambda finding: (finding.severity != "problem", finding.at))[:1]


def _has_twins(items: list[Value]) -> bool:
    keys = [item["id"] if type(item) is dict and type(item.get("id")) is str else canonical(item) for item in items]
    return len(set(keys)) < len(keys)


def _list_writes(case: Case, step: Step, key: str) -> Iterator[tuple[str, list[Value]]]:
    writes = [(task.name, write) for task in step.tasks for write in task.output]
    for node, write in [*writes, *(("", write) for write in step.loose_writes)]:
        if write.channel == key and type(value := case.reader.decoder.value(write.blob)) is list:
            yield node, value


def _doubling(case: Case, key: str, step: Step, child: Step, node: str, written: list[Value]) -> Finding | None:
    old, new = (case.reader.states.at(s.header.ref, [key]).channels.get(key) for s in (step, child))
    if not old or type(old) is not list or type(new) is not list or len(new) < len(old) + len(written):
        return None
    edit = child.header.source == "update"
    twice = [item for item in old if any(same(item, other) for other in written)]
    doubled = bool(twice) and len(written) >= len(old) if edit else same(written[: len(old)], old)
    if not doubled or not same(case.state.channels[key][: len(new)], new):
        return None
    who = "An edit" if edit else "The input" if node == "__start__" else f"`{node}`"
    return Finding(
        "doubled-list",
        # A node may well write the same items on each turn.
        "problem" if len(written) > len(old) or (edit and len(old) > 1) else "note",
        child.header.ref,
        f"{who} sent the whole of `{key}`, and its reducer appended that instead of replacing the list:"
        f" it went from {len(old)} to {len(new)} items, with duplicates.",
        "Repair the list to what it should be. In code, return only new items, or use Overwrite.",
        "" if edit else node,
        [f"twice: {case.shown(item, (key,))}" for item in twice[:5]],
        facts={"key": key, "count": len(old)},
    )


def repeated_prompts(case: Case) -> Iterator[Finding]:
    """Finds a system message that a conversation holds several times."""
    for key, messages in case.conversations.items():
        prompts = [message for message in messages if message["$message"] == "system"]
        for text, count in Counter(map(text_of, prompts)).most_common(1):
            if count >= _REPEATED_PROMPTS:
                second = [prompt for prompt in prompts if text_of(prompt) == text][1]
                yield Finding(
                    "repeated-prompt",
                    "note",
                    case.where_written(second["id"]),
                    f"`{key}` holds {count} equal system messages: each turn adds the prompt again, so the state"
                    " grows.",
                    "Add the prompt when the model is called, not to the state.",
                    evidence=[case.said(text)],
                    facts={"key": key, "text": text},
                )


def bloat(case: Case) -> Iterator[Finding]:
    """Finds a large state, or a large value that every checkpoint saves again."""
    sizes = case.state.sizes
    total = sum(sizes.values())
    # Only a whole checkpoint stores unchanged values again.
    copied = case.reader.rows.layout == "whole" and case.extent.checkpoints >= 10
    heavy = [key for key, size in sizes.items() if size >= _LARGE_VALUE and key not in case.conversations]
    if total < _LARGE_STATE and not (copied and heavy):
        return
    key = max(sizes if total >= _LARGE_STATE else heavy, key=lambda name: sizes[name])
    first = next(step for step in case.lineage if step.header.source != "input" or step is case.head)
    earlier = sum(case.reader.stored_states.at(first.header.ref, max_bytes=0).sizes.values())
    yield Finding(
        "bloat",
        "note",
        case.head.header.ref,
        f"`{key}` takes {sizes[key] / 1000:,.0f} kB of a state of {total / 1000:,.0f} kB, which was"
        f" {earlier / 1000:,.0f} kB at step {first.header.step}."
        + (" Every checkpoint saves it again." if copied else ""),
        "Keep large values outside the state and store a reference, or trim them when they have been used.",
        evidence=[f"{name}: {size:,} bytes" for name, size in sorted(sizes.items(), key=lambda item: -item[1])[:5]],
        facts={"key": key},
    )


CHECKS = [loops, doubled_lists, repeated_prompts, bloat]
