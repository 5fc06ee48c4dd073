"""Works out what a bisection can try. It is done once, so that a thread or a branch that moves changes nothing."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice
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
    steps = [step for step in case.lineage if step.header.ref in stretch and step.next not in ([], [START])]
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
    return {"starts": [_start(starts[0])], "old": old, "commits": [commit._asdict() for commit in commits]}


def _commit(repository: Repository, name: str) -> str:
    if (found := repository.commit(name.strip())) is None:
        raise BadInput(f"The project's repository has no commit {name[:100]!r}.")
    return found


def of_steps(starts: list[Step]) -> Plan:
    return {"starts": list(map(_start, starts))}


def of_values(case: Case, good: Case, starts: list[Step]) -> Plan:
    found = list(islice(_differing(case.reader, starts, good), _MAX_STARTS))
    if not found:
        raise BadInput(
            "The two threads have no step with the same next nodes and different values, so there is nothing to take."
            " Secrets are never taken."
        )
    return {"starts": found}


def _differing(reader: Reader, starts: list[Step], good: Case) -> Iterator[dict[str, Any]]:
    """Yields each step that the good thread has too, and at which a new difference between them appears."""
    theirs = [step for step in good.lineage if step.next not in ([], [START])]
    routes = ([tuple(sorted(set(step.next))) for step in side] for side in (starts, theirs))
    blocks = SequenceMatcher(None, next(routes), next(routes), autojunk=False).get_matching_blocks()
    pairs = ((starts[block.a + n], theirs[block.b + n]) for block in blocks for n in range(block.size))
    seen: set[str] = set()
    for ours, other in islice(pairs, _MAX_COMPARED):
        changes = changes_at(reader, ours.header.ref, other.header.ref)
        if new := {canonical([list(change.path), change.old, change.new]) for change in changes} - seen:
            seen |= new
            yield {**_start(ours), "like_at": other.id, "paths": [label_of(change.path) for change in changes]}


def changes_at(reader: Reader, ours: Ref, theirs: Ref) -> list[Change]:
    return takeable(*(reader.states.at(reader.header(ref).ref) for ref in (ours, theirs)))
