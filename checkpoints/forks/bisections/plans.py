"""Works out what a bisection can try. It is done once, so that a thread or a branch that moves changes nothing."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice, pairwise
from typing import Any

from agentdebug.core.errors import BadInput
from agentdebug.launcher.projects import Project
from agentdebug.launcher.repositories import Repository
from checkpoints.doctor.case import Case
from checkpoints.forks.bisections.differences import takeable
from checkpoints.forks.inputs.stretches import stretches_of
from checkpoints.history.diffs import Change
from checkpoints.history.due_tasks import START
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import canonical
from checkpoints.threads.documents import label_of

Plan = dict[str, Any]

MAX_COMMITS = 5_000
_MAX_STARTS = 12  # at which values are taken
_MAX_COMPARED = 200  # steps


def starts_of(case: Case, at: str) -> list[Step]:
    """Returns the steps that a fork can run on from, to the thread's end. A fork cannot repeat an edit or a repair."""
    stretch = {header.ref for header in stretches_of(case.reader, case.thread_id).each[-1]}
    steps = [step for step in case.lineage if step.header.ref in stretch and step.next]
    if at:
        refs = [step.header.ref for step in steps]
        if (ref := case.reader.locate(case.thread_id, at)) not in refs:
            raise BadInput(f"No fork runs from {at[:60]!r} to the thread's end. Choose a step that has a next node.")
        steps = steps[refs.index(ref) :]
    if not steps:
        raise BadInput("This thread has no step that a fork could run again.")
    return steps


def _start(step: Step) -> dict[str, Any]:
    return {"at": step.id, "step": step.header.step}


def of_commits(project: Project, span: str, starts: list[Step]) -> Plan:
    first, dots, last = span.strip().partition("..")
    if not (dots and first) or last.startswith("."):
        raise BadInput("Write the commits as OLD..NEW, such as v1.4..main.")
    if not (project.root / ".git").exists():
        raise BadInput(f"The project {project.folder} is not in a git repository, so it has no commits to try.")
    repository = Repository(project.root)
    old, new = (_commit(repository, name) for name in (first, last or "HEAD"))
    if old == new:
        raise BadInput(f"{first} and {last or 'HEAD'} are the same commit, so none lies between them.")
    commits = repository.between(old, new, MAX_COMMITS + 1)
    if len(commits) > MAX_COMMITS:
        raise BadInput(f"{span} has more than {MAX_COMMITS:,} commits. Name a later OLD.")
    if not any(old in commit.parents for commit in commits):
        raise BadInput(f"{first} does not come before {last or 'HEAD'}. Write the commits as OLD..NEW.")
    start = {**_start(starts[0]), "is_first": starts[0].header.parent_id is None}
    return {"starts": [start], "old": old, "commits": [commit._asdict() for commit in commits]}


def _commit(repository: Repository, name: str) -> str:
    if (found := repository.commit(name.strip())) is None:
        raise BadInput(f"The project's repository has no commit {name[:100]!r}.")
    return found


def of_steps(starts: list[Step]) -> Plan:
    return {"starts": list(map(_start, starts))}


def of_values(case: Case, good: Case, starts: list[Step]) -> Plan:
    found = list(islice(_differing(case, starts, good), _MAX_STARTS))
    if not found:
        raise BadInput(
            "The two threads have no step with the same next nodes and different values, so there is nothing to take."
            " Secrets are never taken."
        )
    return {"starts": found}


def _differing(case: Case, starts: list[Step], good: Case) -> Iterator[dict[str, Any]]:
    """Yields each step that the good thread has too, and at which a new difference between them appears."""
    seen: set[str] = set()
    for ours, other, as_node in islice(_paired(case, starts[0], good), _MAX_COMPARED):
        changes = changes_at(case.reader, ours.header.ref, other.header.ref)
        if new := {canonical([list(change.path), change.old, change.new]) for change in changes} - seen:
            seen |= new
            routing = {"as_node": as_node, "routes": [ours.next, other.next]} if as_node else {}
            yield {**_start(ours), **routing, "like_at": other.id, "paths": [label_of(c.path) for c in changes]}


def _paired(case: Case, first: Step, good: Case) -> Iterator[tuple[Step, Step, str]]:
    """Yields the steps that have the same next nodes, and those at which one node sent the threads different ways.

    These come with that node, whose edges a fork must run again for a value to have its effect.
    """
    before = max(0, [step.id for step in case.lineage].index(first.id) - 1)
    ours, theirs = ([step for step in side if step.next] for side in (case.lineage[before:], good.lineage))
    after = {step.header.ref: child for side in (case, good) for step, child in pairwise(side.lineage)}
    routes = ([tuple(sorted(set(step.next))) for step in side] for side in (ours, theirs))
    for block in SequenceMatcher(None, next(routes), next(routes), autojunk=False).get_matching_blocks():
        for step, other in zip(ours[block.a :], theirs[block.b : block.b + block.size], strict=False):
            if step.next != [START] and step.id != first.header.parent_id:
                yield step, other, ""
            made = [it for each in (step, other) if (it := after.get(each.header.ref)) and it.header.source == "loop"]
            if len(made) == 2 and len(set(step.next)) == 1 and set(made[0].next) != set(made[1].next):
                yield made[0], made[1], step.next[0]


def changes_at(reader: Reader, ours: Ref, theirs: Ref) -> list[Change]:
    return takeable(*(reader.states.at(reader.header(ref).ref) for ref in (ours, theirs)))
