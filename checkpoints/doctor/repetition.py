"""Checks for doubled lists and for state that only grows."""

from collections import Counter
from collections.abc import Iterator
from heapq import nlargest

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import text_of
from checkpoints.history.steps import Step
from checkpoints.history.values import Value, canonical, same

_REPEATED_PROMPTS = 3
_LARGE_STATE = 500_000
_LARGE_VALUE = 5_000
_LISTS_OPENED = 6


def doubled_lists(case: Case) -> Iterator[Finding]:
    """Finds lists that were doubled, because a write held the whole list and the reducer appended it."""
    for key, items in case.state.known.items():
        if type(items) is list and _has_twins(items):
            suspects = (
                (step, child, node, written)
                for step, child in case.moves()
                for node, written in _list_writes(case, step, key)
                if child.header.source == "update" or (len(written) > 1 and same(written[0], items[0]))
            )
            # Repeated doubling makes the longest writes; an edit is suspect at any length.
            likeliest = nlargest(_LISTS_OPENED, suspects, key=lambda s: (s[1].header.source == "update", len(s[3])))
            found = (_doubling(case, key, *suspect) for suspect in likeliest)
            yield from sorted(filter(None, found), key=lambda finding: (finding.severity != "problem", finding.at))[:1]


def _has_twins(items: list[Value]) -> bool:
    keys = [item["id"] if type(item) is dict and type(item.get("id")) is str else canonical(item) for item in items]
    return len(set(keys)) < len(keys)


def _list_writes(case: Case, step: Step, key: str) -> Iterator[tuple[str, list[Value]]]:
    for task, write in case.root.writes(step):
        if write.channel == key and type(value := case.reader.decoder.value(write.blob)) is list:
            yield task.name if task else "", value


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
    # A node may well write the same items on each turn.
    certain = len(written) > len(old) or (edit and len(old) > 1)
    return Finding(
        "doubled-list",
        "problem" if certain and (edit or _may_be_read(case, key, child)) else "note",
        child.header.ref,
        f"{who} sent the whole of `{key}`, and its reducer appended that instead of replacing the list:"
        f" it went from {len(old)} to {len(new)} items, with duplicates.",
        "Repair the list to what it should be. In code, return only new items, or use Overwrite.",
        "" if edit else node,
        [f"twice: {case.shown(item, (key,))}" for item in twice[:5]],
        facts={"key": key, "count": len(old)},
    )


def _may_be_read(case: Case, key: str, doubled: Step) -> bool:
    """Tells whether anything may use a list after the step that doubled it. The rows show no reads, only writes."""
    if case.status != "done" or key == "messages":
        return True
    later = case.lineage[case.lineage.index(doubled) :]
    if key not in case.conversations:
        return any(step.tasks for step in later)
    # A model that reads a conversation adds its reply to it. A turn that replaces the list begins anew.
    for step in later:
        for _, write in case.root.writes(step):
            if write.channel == key:
                return type(case.reader.decoder.value(write.blob)) is list
    return False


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
                    case.where_said(second),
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
    copied = case.reader.rows.layout != "split" and case.extent.checkpoints >= 10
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


CHECKS = [doubled_lists, repeated_prompts, bloat]
