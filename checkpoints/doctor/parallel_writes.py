"""Checks for parallel writes to one entry of a dict, of which the reducer kept only one."""

from collections import Counter
from collections.abc import Iterator

from checkpoints.doctor.case import Case, named
from checkpoints.doctor.findings import Finding
from checkpoints.history.paths import MISSING, format_path
from checkpoints.history.steps import Step
from checkpoints.history.tracks import Track
from checkpoints.history.values import Key, Value, fields_of, is_message, same


def lost_writes(case: Case) -> Iterator[Finding]:
    for track in (transcript.track for transcript in case.transcripts):
        for step, child in track.moves():
            written = [write.channel for task in step.tasks for write in task.output]
            if child.header.source == "loop" and len(set(written)) < len(written):
                for key in (key for key, count in Counter(written).items() if count > 1 and key != "messages"):
                    yield from _lost_entries(case, track, step, child, key)


def _lost_entries(case: Case, track: Track, step: Step, child: Step, key: str) -> Iterator[Finding]:
    entries: dict[Key, list[tuple[str, Value]]] = {}
    for task, write in track.writes(step):
        if task and write.channel == key and not is_message(value := case.reader.decoder.value(write.blob)):
            for entry, part in (fields_of(value) or {}).items():
                entries.setdefault(entry, []).append((task.name, part))
    clashes = {e: found for e, found in entries.items() if not all(_is_same(found[0][1], part) for _, part in found)}
    if not clashes:
        return
    old, new = (fields_of(case.reader.states.at(s.header.ref, [key]).known.get(key)) or {} for s in (step, child))
    for entry, found in clashes.items():
        kept = new.get(entry, MISSING)
        # A task that only wrote the old value back has lost nothing.
        lost = [(node, v) for node, v in found if not _is_same(v, kept) and not _is_same(v, old.get(entry, MISSING))]
        if not lost or not any(_is_same(value, kept) for _, value in found) or _holds_all(kept, lost):
            continue  # the reducer merged them
        now = (fields_of(case.state.channels.get(key)) or {}).get(entry, MISSING) if not track.ns else kept
        path = case.said(format_path((key, entry)))
        nodes = [node for node, _ in found]
        yield Finding(
            "lost-write",
            # Of two numbers, a reducer may mean to keep the larger.
            "problem" if _is_same(now, kept) and type(kept) not in (int, float) else "note",
            child.header.ref,
            f"Parallel writes by {named(nodes)} both set `{path}`. One overwrote the other, whose change was lost.",
            "Set the entry to a value that has both changes. Have the agent change one entry one call at a time.",
            track.name_of(lost[0][0]),
            [f"kept: {case.shown(kept, (key, entry))}", *(f"lost: {case.shown(v, (key, entry))}" for _, v in lost[:3])],
            f"Parallel writes by {named(nodes)} set the same entry of `{key}`.",
            {} if track.ns else {"path": (key, entry), "lost": lost[0][1]},
        )


def _is_same(left: Value, right: Value) -> bool:
    """Compares two entries. A file of deepagents counts by its content, as each write has a time of its own."""
    if type(left) is dict and type(right) is dict and "modified_at" in left.keys() & right.keys():
        return same(left.get("content"), right.get("content"))
    return same(left, right)


def _holds_all(kept: Value, lost: list[tuple[str, Value]]) -> bool:
    """Tells whether a list or a dict has all that the other writes had."""
    if type(kept) is list:
        return all(type(value) is list and all(item in kept for item in value) for _, value in lost)
    return type(kept) is dict and all(type(value) is dict and value.items() <= kept.items() for _, value in lost)


CHECKS = [lost_writes]
