"""Answers "why did it do that?" for one thread. The Why tab, the API and the command all call `explain`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import allowed
from agentdebug.config.why import WhyConfig
from agentdebug.masking import mask_text
from agentdebug.sdk.tables import Operation
from checkpoints.causes import phrases, suspects
from checkpoints.causes.departures import Departures, Side
from checkpoints.causes.effects import Conduct, Recorded, tools_with_effects
from checkpoints.causes.suspects import Suspect
from checkpoints.doctor.case import Case, named
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.doctor.hints import may_have_effects
from checkpoints.history.values import mapping
from checkpoints.sources.base.protocols import Source
from checkpoints.sources.stores import Store
from checkpoints.threads import inbox, marks
from checkpoints.threads.documents import label_of
from checkpoints.threads.why.peers import Peers
from ledger import operations

_TOOLS_NAMED = 8


@dataclass
class Explanation:
    """The suspects of one thread, and what they rest on."""

    suspects: list[Suspect]
    compared_with: list[str]
    effects: list[str]  # the tools whose calls were compared
    summary: str
    notes: list[str]  # what could not be looked at, and how to change that

    def as_json(self) -> dict[str, Any]:
        found = [
            {
                "step": suspect.step,
                "checkpoint_id": suspect.at.id,
                "namespace": suspect.at.ns,
                "kind": suspect.kind,
                "message": suspect.message,
                "evidence": suspect.evidence,
                "path": label_of(suspect.path) or None,
                "good_thread": suspect.good_thread,
            }
            for suspect in self.suspects
        ]
        about = {"effects": self.effects, "summary": self.summary, "notes": self.notes}
        return {"compared_with": self.compared_with, "suspects": found, **about}


def criteria_for(source: Source, same: str, good: str, effects: Sequence[str]) -> WhyConfig:
    """Returns the source's settings, with each choice that a person made in the place of the configured one."""
    given = source.config.why if source.config else WhyConfig()
    patterns = [pattern.strip() for entry in effects for pattern in entry.split(",") if pattern.strip()]
    return WhyConfig(
        same=same.strip() or given.same, good=good.strip() or given.good, effects=patterns or given.effects
    )


def explain(
    source: Source, case: Case, own: Sequence[Operation], criteria: WhyConfig, *, by: User, use_index: bool = True
) -> Explanation:
    """Ranks a thread's suspects. `own` are its operations. Call it while the thread's secrets are hidden."""
    thread, findings, good = _conduct(case, own), diagnose(case), []
    notes = list(_gaps(case, findings))
    if isinstance(source, Store):
        good = _good_threads(source, thread, criteria, by, use_index, notes)
        if (mark := marks.latest(source, [case.thread_id]).get(case.thread_id)) and mark.verdict == "good":
            notes.append("Someone marked this thread itself as good.")
    else:
        notes.append("A fork is not compared with good threads. Ask this of the thread that it copies.")
    tools = tools_with_effects([thread, *good], criteria.effects)
    departures = Departures(Side(thread, tools), [Side(other, tools) for other in good]) if good and tools else None
    notes += _about_effects([thread, *good], tools, criteria) if good else []
    found = suspects.ranked(thread, findings, departures, tools)
    compared = [side.thread for side in departures.good] if departures else good
    summary = _summary(found, len(compared), departures)
    return Explanation(found, [t.case.thread_id for t in compared], sorted(map(mask_text, tools)), summary, notes)


def _conduct(case: Case, found: Sequence[Operation]) -> Conduct:
    recorded = [
        Recorded(
            op.tool, json.loads(op.arguments or "{}", object_pairs_hook=mapping), op.status, op.checkpoint_id, op.node
        )
        for op in found
        if not op.compensates
    ]
    return Conduct(case, recorded)


def _good_threads(
    store: Store, thread: Conduct, criteria: WhyConfig, by: User, use_index: bool, notes: list[str]
) -> list[Conduct]:
    """Returns the good threads of the same kind that the user may read. If there are none, `notes` gets the reason."""
    peers = Peers(store, thread, criteria)
    if not peers.can_tell_good:
        notes.append(
            "No other thread is known to be good, so nothing was compared."
            " Mark some as good, or name the metadata that good ones have, such as `reward=1`."
        )
        return []
    if use_index and inbox.standing(store.name).progress:
        notes.append("The index is not complete yet, so some good threads may have been missed.")
    candidates = peers.in_index(by) if use_index else peers.in_source()
    cases = peers.read([id_ for id_ in candidates if allowed(by, "viewer", Place(store.name, id_))])
    ledger = operations.of_threads(store.config, [case.thread_id for case in cases]) if cases else []
    found = peers.likeliest([_conduct(c, [op for op in ledger if op.thread_id == c.thread_id]) for c in cases])
    for other in found:
        note_read(by, store.name, other.case.thread_id)
    if unmatched := peers.unmatched(by if use_index else None):
        notes.append(unmatched + " Nothing was compared." * (not found))
    elif not found:
        kind = f"has the same {phrases.name(thread.case, criteria.same)}" if criteria.same else "is similar to this one"
        notes.append(f"No good thread {kind}, so nothing was compared.")
    return found


def _gaps(case: Case, findings: Sequence[Finding]) -> Iterator[str]:
    yield from (finding.message for finding in findings if finding.is_a_gap)
    if case.lineage[0].header.parent_id is not None:
        yield "The thread's first steps are gone, so a value may have come from there."


def _about_effects(threads: Sequence[Conduct], tools: set[str], criteria: WhyConfig) -> Iterator[str]:
    # A pattern may well be for other threads' tools, but a name that fits none is likely misspelt.
    unused = [each for each in criteria.effects if not any(fnmatchcase(tool, each) for tool in tools)]
    if unused := [mask_text(each)[:80] for each in unused if "*" not in each or not tools]:
        yield f"None of these threads called {named(unused[:_TOOLS_NAMED])}."
    others = [tool for thread in threads for tool in thread.tools if tool not in tools and may_have_effects(tool)]
    likely = named([mask_text(tool) for tool in dict.fromkeys(others)][:_TOOLS_NAMED])
    if not tools:
        yield "These threads have no operation in a ledger, and no tool that they called is named as an effect."
    if likely and not criteria.effects:
        yield f"Calls of {likely} were not compared. If a tool changes something, name it as an effect."


def _summary(found: Sequence[Suspect], count: int, departures: Departures | None) -> str:
    threads = f"{count} good thread{'s' * (count != 1)}"
    if departures is None:
        return "No effects were compared." if found else "There is nothing to go on."
    case = "about the same case" if departures.of_same_case else "of the same kind"
    if departures.wrong or departures.missing:
        return f"Its effects differ from those of {threads} {case}."
    return f"Its effects are like those of {threads} {case}.{'' if found else ' There is nothing else to go on.'}"
