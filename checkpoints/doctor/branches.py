"""Checks the shape of a thread's history, for branches that nobody meant, clocks that disagree, and holes."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case, named
from checkpoints.doctor.findings import Finding
from checkpoints.history import lineage
from checkpoints.history.messages import messages_in, text_of
from checkpoints.history.steps import Step


def concurrent_runs(case: Case) -> Iterator[Finding]:
    """Finds branches that two runs made by writing at once, and that the head does not descend from."""
    if case.extent.skewed:
        return
    on_the_way = {step.id for step in case.lineage}
    for parent_id, children in case.root.children.items():
        runs = [child for child in children if child.header.source in ("input", "loop")]
        if len(runs) < 2:
            continue
        tips = {run.id: case.steps[lineage.descent(case.root.links, run.id)[-1]] for run in runs}
        first, second = sorted(runs, key=lambda run: run.id)[:2]
        # A replay, or an edited turn, starts the same way as the run before it, after that has ended.
        if first.header.source == second.header.source and tips[first.id].id < second.id and parent_id:
            continue
        for hidden in (tips[run.id] for run in runs if run.id not in on_the_way):
            lost = _lost_turns(case, hidden)
            yield Finding(
                "concurrent-runs",
                "problem" if lost or lost is None else "note",
                case.steps.get(parent_id, second).header.ref,
                "Two runs wrote to this thread at once, and the head descends from only one of them."
                + (" A turn of the user's was lost with the other." if lost else ""),
                "Repair the thread with what the hidden branch holds, and allow one run per thread at a time.",
                evidence=[f"the hidden branch ends at {hidden.id}", *(f"lost: {text}" for text in lost or ())],
                facts={"tip": hidden.id},
            )


def _lost_turns(case: Case, tip: Step) -> list[str] | None:
    """Returns the user's turns that only a hidden branch has, or None if the state has no conversation."""
    if not case.conversations:
        return None
    kept = {text_of(message) for messages in case.conversations.values() for message in messages}
    state = case.reader.states.at(tip.header.ref, case.conversations)
    theirs = [message for key, value in state.channels.items() for message in messages_in(key, value) or ()]
    return [case.said(text_of(m)) for m in theirs if m["$message"] == "human" and text_of(m) not in kept]


def clock_skew(case: Case) -> Iterator[Finding]:
    """Finds checkpoints whose ids are smaller than their parent's, so that LangGraph may take the wrong head."""
    if not case.extent.skewed:
        return
    tip = case.steps[lineage.descent(case.root.links, case.head.id)[-1]]
    behind = [step for step in case.steps.values() if (step.header.parent_id or "") > step.id] or [case.head]
    hidden = tip is not case.head
    yield Finding(
        "clock-skew",
        "problem" if hidden else "note",
        behind[-1].header.ref,
        "The writers' clocks disagreed: later checkpoints have smaller ids than their ancestor."
        + (" LangGraph takes that ancestor for the head, so a resume would repeat finished steps." if hidden else ""),
        "Fix the hosts' clocks. Do not resume until the real tip has been written again as the head.",
        evidence=[f"LangGraph's head: {case.head.id}", f"the real tip: {tip.id}"] if hidden else [],
        facts={"tip": tip.id},
    )


def missing_ancestors(case: Case) -> Iterator[Finding]:
    """Finds that earlier checkpoints are gone. That is a problem if a DeltaChannel is rebuilt from them."""
    oldest = case.lineage[0]
    if incomplete := [key for key, caveat in case.state.caveats.items() if caveat == "incomplete"]:
        yield Finding(
            "missing-ancestors",
            "problem",
            oldest.header.ref,
            f"{named(incomplete)} is rebuilt from the writes of earlier checkpoints, and those are missing."
            " The agent sees an incomplete value, without any error.",
            "Repair the value from a backup, and keep retention from pruning threads that use a DeltaChannel.",
            evidence=[f"{key} = {case.shown(case.state.channels[key], (key,))}" for key in incomplete],
            facts={"keys": incomplete},
        )
    elif oldest.header.parent_id:
        message = "Earlier checkpoints are missing, probably pruned. The state itself is whole."
        yield Finding("missing-ancestors", "note", oldest.header.ref, message, "Nothing, unless you need them.")


def expired_writes(case: Case) -> Iterator[Finding]:
    """Finds the latest step whose writes have expired, as they can in Redis."""
    if lost := [step for step in case.lineage if step.header.writes_lost]:
        at_head = lost[-1] is case.head
        yield Finding(
            "missing-ancestors",
            "problem" if at_head else "note",
            lost[-1].header.ref,
            "Results, errors or questions of this step have expired."
            + (" A task that looks due may have run already." if at_head else " The state itself is whole."),
            "Check what its tasks did before the thread goes on." if at_head else "Nothing, unless you need them.",
        )


def restarted_subgraphs(case: Case) -> Iterator[Finding]:
    """Finds subgraphs that a replay started from their beginning, so that their nodes ran again."""
    for step, child in case.moves():
        earlier = {task.name: task for task in step.tasks}
        for task in child.tasks if child.header.source == "fork" else ():
            old = case.subgraphs.of(step, earlier[task.name]) if task.name in earlier else []
            new = [ns for ns in case.subgraphs.of(child, task) if ns not in old]
            if not old or not new:
                continue
            before, after = (_nodes_run(case, ns) for ns in (old[0], new[0]))
            if again := [node for node in after if node in before]:
                yield Finding(
                    "subgraph-restarted",
                    "note" if earlier[task.name].state == "finished" else "problem",
                    child.header.ref,
                    f"A replay restarted the subgraph `{task.name}` from its beginning, so {named(again)} ran again.",
                    "Check for repeated side effects. The first run of the subgraph is abandoned.",
                    task.name,
                    [f"abandoned: {old[0]}", f"current: {new[0]}"],
                )


def _nodes_run(case: Case, ns: str) -> list[str]:
    steps = reversed(case.reader.page(case.thread_id, ns).steps)
    return [task.name for step in steps for task in step.tasks if task.output and task.name != "__start__"]


CHECKS = [concurrent_runs, clock_skew, missing_ancestors, expired_writes, restarted_subgraphs]
