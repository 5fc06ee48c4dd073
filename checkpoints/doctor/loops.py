"""Checks for runs that go round without getting anywhere."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise

from checkpoints.doctor import texts
from checkpoints.doctor.case import Case, named
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import calls_of, messages_within, text_of
from checkpoints.history.queries.summaries import call_line, message_line
from checkpoints.history.steps import Step
from checkpoints.history.tracks import Track
from checkpoints.history.transcripts import Arrival, Transcript
from checkpoints.history.values import Value, canonical, without_message_ids

_REPEATS = 3  # after the first time
_MIN_ROUNDS = 5
_LONGEST_ROUND = 8
_IDS = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*|\b\d\d:\d\d:\d\d[\d.]*"  # times
    r"|(?i:time(stamp)?|elapsed|duration|latency|took|_ms|_at)\W{1,4}\d[\d.]*|\b\d[\d.]{0,12} ?ms\b"  # timings
    r"|(?<![\w-])(?=[\w-]*?[A-Za-z])(?=[\w-]*?\d)(?!\d+[a-zA-Z]{1,3}\b)[\w-]{3,}"  # letters and digits, but not `12MB`
    r"|#\d+|\b\d{6,}\b|(?i:(?<=id)|(?<=ref)|(?<=ticket)|(?<=job)|(?<=request)|(?<=attempt))\W{1,4}[\w-]*\d[\w-]*"
)
_COUNTER = re.compile("attempt|retr(y|ies)|tries|iteration|revision|round|loop|calls|hops", re.IGNORECASE)
_HANDOFF = re.compile("transfer|hand_?(off|over)|delegate", re.IGNORECASE)


def loops(case: Case) -> list[Finding]:
    """Returns the loops in the thread's messages. If it has none that still runs, its steps are looked at too."""
    found = [
        finding
        for transcript in case.transcripts
        for turn in transcript.turns
        if len(turn) > _REPEATS and (finding := _in_turn(case, transcript, turn))
    ]
    if case.status in ("pending", "failed") and not any(finding.facts["stuck"] for finding in found):
        inside = {step.header.ref.ns for step in case.subgraphs.live(case.head)}
        cycles = (_in_steps(case, track) for track in case.tracks if not track.ns or track.ns in inside)
        found += filter(None, cycles)
    return found


def _in_turn(case: Case, transcript: Transcript, turn: Sequence[Arrival]) -> Finding | None:
    """Finds the last stretch of a turn in which nothing new is said, and one move is made again and again."""
    made = [arrival for arrival in turn if not arrival.given]
    moves = {arrival: _move(arrival) for arrival in made if arrival.role == "ai"}
    if max(Counter(moves.values()).values(), default=0) <= _REPEATS:
        return None
    seen: set[Hashable] = set()
    stretches: list[list[Arrival]] = [[]]
    for arrival in made:
        said = moves.get(arrival) or (arrival.role, _IDS.sub("", text_of(arrival.message)[:5000]))
        if said in seen:
            stretches[-1].append(arrival)
        elif stretches[-1]:
            stretches.append([])
        seen.add(said)
    for stretch in reversed(stretches):
        # Parallel tasks that say the same thing are not going round.
        rounds = {(moves[a], a.step.id if a.task else id(a)): a for a in stretch if a in moves}
        for move, count in Counter(move for move, _ in rounds).most_common(1):
            repeats = [arrival for arrival, other in moves.items() if other == move]
            if count >= _REPEATS and not _makes_progress(transcript.track, stretch, count):
                mine = not all(arrival.passed_on for arrival in stretch)
                return _finding(case, transcript, made, stretch, repeats) if mine else None
    return None


def _move(reply: Arrival) -> Hashable:
    """Returns what a reply does. The words around a call do not count, since a model varies them."""
    if calls := calls_of(reply.message):
        return tuple(sorted({canonical([call["name"], call["args"]]) for call in calls}))
    return reply.node, text_of(reply.message)


def _makes_progress(track: Track, stretch: Sequence[Arrival], rounds: int) -> bool:
    """Tells whether each round wrote something new to the state, beside its messages."""
    first, last = (track.lineage.index(stretch[at].step) for at in (0, -1))
    written: dict[str, set[str]] = {}
    for step in track.lineage[first:last]:
        for _, write in track.writes(step):
            value = track.reader.decoder.value(write.blob)
            if (
                type(value) is not int
                and not _COUNTER.search(write.channel)
                and not messages_within(write.channel, value)
            ):
                written.setdefault(write.channel, set()).add(_IDS.sub("", canonical(value)[:5000]))
    return any(len(values) >= max(rounds - 1, 3) for values in written.values())


def _finding(
    case: Case, transcript: Transcript, made: Sequence[Arrival], stretch: Sequence[Arrival], repeats: Sequence[Arrival]
) -> Finding:
    track, replies = transcript.track, [arrival for arrival in stretch if arrival.role == "ai"]
    after = made[made.index(stretch[-1]) + 1 :]
    gave_up = any(arrival.role == "ai" and texts.is_step_limit(arrival.message) for arrival in after[:3])
    to_the_end = not any(arrival.role == "ai" for arrival in after)
    here = transcript.is_last(made) and (not track.ns or bool(track.head.next))
    stuck = to_the_end and here and case.status in ("pending", "failed", "interrupted")
    dropped = to_the_end and not transcript.is_last(made) and _was_cut_short(track, stretch[-1].step)
    calls = calls_of(repeats[0].message)
    tools = list(dict.fromkeys(str(call["name"]) for reply in replies for call in calls_of(reply.message)))
    agents = list(dict.fromkeys(reply.node for reply in replies))
    first = next(arrival for arrival in repeats if arrival in stretch)
    evidence = [case.shown(calls[0], render=call_line) if calls else case.shown(first.message, render=message_line)]
    if len(agents) > 1 and len(tools) > 1 and all(map(_HANDOFF.search, tools)):
        # Neither agent's first handoff was wrong in itself, so the loop begins with the earlier of them.
        first = next(reply for reply in made if any(call["name"] in tools for call in calls_of(reply.message)))
        message = (
            f"{named(sorted(agents))} are in a loop."
            f" They handed the work back and forth with {named(sorted(tools))}, {len(repeats)} times."
        )
    elif calls:
        results = [text_of(e.results[0].message) for e in transcript.exchanges if e.asked in repeats and e.results]
        same = "the same result" if len(set(results[1:])) <= 1 else "the same result, apart from ids and times,"
        message = (
            f"The model is in a loop. It called `{calls[0]['name']}` {len(repeats)} times with equal arguments,"
            f" and got {same} {len(results)} times."
        )
        evidence += map(case.said, results[-1:])
    else:
        steps = track.lineage[track.lineage.index(first.step) : track.lineage.index(stretch[-1].step)]
        nodes = sorted({node for step in steps for node in step.next})
        who = f"`{first.node}`" if first.node else "The model"
        message = f"{named(nodes) or 'The steps'} went round in a loop. {who} gave the same reply {len(repeats)} times."
    if stuck:
        outcome = _outcome(case)
    elif gave_up or dropped:
        outcome = " It went on until the run hit its step limit." if gave_up else " That run ended with no answer."
    else:
        outcome = " The run got out of it."
    return Finding(
        "loop",
        "problem" if stuck or gave_up or dropped else "note",
        first.step.header.ref,
        message + outcome,
        "Tell the model to stop, in a tool's result or a message, and give the graph a way out."
        + (" A plain resume loops again." if stuck else ""),
        track.name_of(first.node),
        evidence,
        message.replace(", apart from ids and times,", ""),
        {"stuck": stuck, "key": first.key, "tool": calls[0]["name"] if calls and first.held else None},
    )


def _was_cut_short(track: Track, since: Step) -> bool:
    """Tells whether the run that a step belongs to still had work due when the next input came."""
    later = track.lineage[track.lineage.index(since) :]
    end = next((step for step, child in pairwise(later) if child.header.source == "input"), None)
    return end is not None and end.status in ("pending", "failed")


def _outcome(case: Case) -> str:
    """Says how a run that is still in its loop stands. LangGraph stores nothing when a run hits the recursion limit."""
    if case.status == "failed" and case.deciding:
        return f" It went on until `{case.deciding.name}` raised {case.said(case.deciding.error_text)}."
    if case.status == "interrupted":
        return " The run now waits for an answer to the same question again."
    return " No error is stored, so the run is still going, was stopped, or hit the recursion limit."


def rounds_at_head(track: Track) -> tuple[int, list[Step]]:
    """Returns how often the latest run went through the same few nodes in a row, and the steps of those rounds."""
    run: list[Step] = []
    for step in reversed(track.lineage):
        if step.header.source != "loop":
            break
        run.append(step)
    for period in range(1, _LONGEST_ROUND + 1):
        length = next((n for n in range(period, len(run)) if run[n].next != run[n - period].next), len(run))
        if length // period >= _MIN_ROUNDS:
            return length // period, run[: length // period * period][::-1]
    return 0, []


def _in_steps(case: Case, track: Track) -> Finding | None:
    """Finds nodes that go round and write the same values each time."""
    rounds, steps = rounds_at_head(track)
    if not rounds:
        return None
    period, last = len(steps) // rounds, len(steps) - 1  # the head's own tasks have not finished
    first = last - 1
    while first >= period and _written(track, steps[first]) == _written(track, steps[first - period]):
        first -= 1
    if last - 1 - first < _REPEATS * period:
        return None
    message = (
        f"{named(sorted({node for step in steps for node in step.next}))} went round in a loop, {rounds} times,"
        " and wrote nothing new."
    )
    return Finding(
        "loop",
        "problem",
        steps[first + 2].header.ref,
        message + _outcome(case),
        "Look at the condition that should end the loop. A plain resume loops again.",
        track.name_of(steps[first + 1].next[0]),
        group=message,
        facts={"stuck": True, "tool": None},
    )


def _written(track: Track, step: Step) -> list[Value]:
    """Returns what a step wrote, without message ids and without the counters of its rounds."""
    values = [(write.channel, track.reader.decoder.value(write.blob)) for _, write in track.writes(step)]
    return [
        [
            key,
            [_IDS.sub("", message_line(m)) if m["$message"] == "tool" else message_line(m) for m in said]
            or without_message_ids(value),
        ]
        for key, value in values
        if not (type(value) is int and _COUNTER.search(key))
        for said in [messages_within(key, value, 0)]
    ]


CHECKS = [loops]
