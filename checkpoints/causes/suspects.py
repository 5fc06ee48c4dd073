"""Ranks what may be at fault in a thread, with the evidence for each suspect."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

from checkpoints.causes import phrases
from checkpoints.causes.departures import Departures, Example, Side, Wrong, arguments_of
from checkpoints.causes.effects import Conduct, was_in_vain
from checkpoints.causes.origins import Traced
from checkpoints.doctor.findings import Finding
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Path, name_in

Kind: TypeAlias = Literal["finding", "wrong_effect", "missing_effect", "untraced_value"]

_OF_A_KIND = 5
_ARGUMENTS_SHOWN = 4
# These say what to mind in a repair, or what was not checked. None explains an outcome.
_NO_CAUSES = (
    "reruns-on-resume", "finished-sibling", "shared-interrupt", "bloat", "unportable-value", "unreadable",
    "code-unchecked", "untraced-value",
)  # fmt: skip


class Suspect(NamedTuple):
    """One thing that may be the cause. Its texts are masked, and have names in backticks."""

    kind: Kind
    at: Ref
    step: int | None
    message: str
    evidence: list[str]
    path: Path = ()  # of the value in question, in the state at that step
    good_thread: str | None = None  # the one that the evidence quotes


def ranked(
    thread: Conduct, findings: Sequence[Finding], departures: Departures | None, tools: Collection[str]
) -> list[Suspect]:
    """Returns the suspects, the likeliest first. `tools` are those that have effects."""
    differing = sorted(departures.wrong, key=lambda found: found.is_slight)[:_OF_A_KIND] if departures else []
    wrong = [_wrong(departures, found) for found in differing if departures]
    missing = [_missing(departures, found) for found in departures.missing[:_OF_A_KIND]] if departures else []
    problems = [_finding(found) for found in findings if found.severity == "problem"]
    notes = [_finding(found) for found in findings if found.severity == "note" and found.check not in _NO_CAUSES]
    untraced = [_untraced(thread, traced) for traced in islice(_made_up(thread, tools), _OF_A_KIND)]
    # In a thread that never ended, whatever stopped it is why an effect is missing.
    middle = [*missing, *problems] if thread.case.status == "done" else [*problems, *missing]
    first = int(bool(differing) and not differing[0].is_slight)
    return [*wrong[:first], *middle, *wrong[first:], *untraced, *notes]


def _finding(found: Finding) -> Suspect:
    return Suspect("finding", found.at, found.step, found.message, found.evidence)


def _wrong(departures: Departures, wrong: Wrong) -> Suspect:
    ours, event = departures.ours, wrong.effect.event
    case = ours.thread.case
    called = f"{phrases.name(case, wrong.effect.tool)} was {'called' if wrong.effect.done else 'asked for'}"
    evidence = [f"this thread: {phrases.call(case, wrong.effect.tool, event.value)}"]
    if wrong.repeats:
        message = f"{called} again with the same arguments, which no good thread did."
    elif wrong.nearest is None:
        used = any(effect.tool == wrong.effect.tool for side in departures.good for effect in side.effects)
        message = f"{called}{' more often than in any good thread' if used else ', which no good thread did'}."
    else:
        names = ", ".join(f"`{phrases.label(case, path)}`" for path in wrong.paths[:_ARGUMENTS_SHOWN] if path)
        how = "with other arguments than in" if departures.of_same_case else "with arguments unlike those of"
        message = f"{called} {how} the good threads{f': {names}' if names else ''}."
        evidence += [_example(wrong.nearest), *_origins(ours, wrong)]
    differing = next((path for path in wrong.paths if path in arguments_of(wrong.effect)), ())
    path = ours.thread.tracer.places.of(event, differing)
    good = (wrong.nearest.side if wrong.nearest else departures.good[0]).thread.case.thread_id
    return Suspect("wrong_effect", event.ref, event.step.header.step, message, evidence, path, good)


def _example(example: Example) -> str:
    case = example.side.thread.case
    return f"{case.said(case.thread_id)}: {phrases.call(case, example.effect.tool, example.effect.event.value)}"


def _origins(ours: Side, wrong: Wrong) -> Iterator[str]:
    """Says for each argument that differs what it is on both sides, and where each side took it from."""
    assert wrong.nearest
    for path in wrong.paths[:_ARGUMENTS_SHOWN]:
        for side, effect, where in ((ours, wrong.effect, "here"), (*wrong.nearest, "there")):
            case = side.thread.case
            if path in arguments_of(effect):
                traced = side.traced(effect, path)
                what = f"{case.shown(traced.value)}, from {phrases.origin_of(case, traced)}"
            else:
                what = "not given"
            yield f"{where}, {phrases.label(case, path) or 'it'} is {what}".replace("`", "")


def _missing(departures: Departures, example: Example) -> Suspect:
    thread, tool, count = departures.ours.thread, example.effect.tool, len(departures.good)
    case, who = thread.case, "The good thread" if count == 1 else f"All {count} good threads"
    failed = [call for call in thread.events.calls if call.tool == tool and was_in_vain(call)]
    evidence = [_example(example)]
    if any(effect.tool == tool for effect in departures.ours.effects):
        message = f"{who} called {phrases.name(case, tool)} more often than this one did."
    else:
        message = f"{who} called {phrases.name(case, tool)}, and this one {'tried in vain' if failed else 'never did'}."
    if failed and failed[-1].exchange:
        result = next(e for e in thread.events.all if e.kind == "result" and e.exchange is failed[-1].exchange)
        evidence.append(f"this thread: {phrases.call(case, tool, failed[-1].value)} gave {case.said(result.value)}")
    step = failed[-1].step if failed else case.head
    good = example.side.thread.case.thread_id
    return Suspect("missing_effect", step.header.ref, step.header.step, message, evidence, (), good)


def _made_up(thread: Conduct, tools: Collection[str]) -> Iterator[Traced]:
    """Yields the first use of each id and amount that has no origin, those in effects first."""
    seen = set()
    for call in sorted(thread.events.calls, key=lambda call: call.tool not in tools):
        if not (call.arrival and call.arrival.given):
            for traced in thread.tracer.arguments(call, only_ids_and_amounts=True):
                if traced.made_up and traced.value not in seen:
                    seen.add(traced.value)
                    yield traced


def _untraced(thread: Conduct, traced: Traced) -> Suspect:
    case, event = thread.case, traced.event
    message = (
        f"The {traced.made_up} {case.shown(traced.value)} that was passed to {phrases.name(case, event.tool)}"
        f" as {phrases.name(case, name_in(traced.inner))} comes from {phrases.origin_of(case, traced)}."
    )
    evidence = [phrases.call(case, event.tool, event.value)]
    evidence += [case.said("".join(traced.resembles.excerpt))] if traced.resembles else []
    path = thread.tracer.places.of(event, traced.inner)
    return Suspect("untraced_value", event.ref, event.step.header.step, message, evidence, path)
