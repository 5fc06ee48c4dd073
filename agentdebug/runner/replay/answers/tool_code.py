"""Runs a tool's own code, under the kernel's lock: if it may have changed, or if it is a subagent."""

import dataclasses
import random
from typing import Any

from ...sandbox import origins, scopes
from ...stand_ins.clock import Clock
from ..attempts import Attempt, Steps
from ..recording import digest
from ..values import plain

CANNOT_RUN = "cannot run"


def tried(attempt: Attempt) -> "Steps[Attempt | None]":
    """Runs the tool until it first reaches out. Returns None if it did, or if it needed a model or the Store."""
    trial = dataclasses.replace(
        Attempt(attempt.answerer, attempt.task, attempt.position, attempt.path, trial=True),
        scope=scopes.stopping_at(scopes.ANYTHING),
        printed=attempt.printed,
    )
    yield trial
    attempt.scope.drew |= trial.scope.drew
    if trial.scope.blocked or trial.stopped or (trial.read_store and not attempt.answerer.job["memory"]):
        trial.take_back()
        return None
    attempt.remembered += trial.remembered
    attempt.undo += trial.undo
    return trial


def steady_result(attempt: Attempt) -> "Steps[str | None]":
    """Returns a digest of the tool's result, to compare two forms of the project, or None if the result varies."""
    found = set()
    for draw in range(2):
        clock, chance = Clock(attempt.scope.clock.start, attempt.scope.clock.end + draw), random.Random(draw)
        scope = scopes.Scope(stops_at=scopes.ANYTHING, skips_sleep=True, clock=clock, chance=chance)
        trial = Attempt(attempt.answerer, attempt.task, attempt.position, attempt.path, scope=scope, trial=True)
        yield trial
        trial.take_back()
        if scope.blocked or trial.stopped:
            return CANNOT_RUN
        found.add(digest(origins.without_roots(repr(plain([trial.result, repr(trial.error)])))))
    return found.pop() if len(found) == 1 else None


def entered(attempt: Attempt) -> "Steps[Attempt | None]":
    """Runs a tool that wraps a subagent, whose tasks are answered like any. Returns None if the tool reached out."""
    inside = yield from within(attempt, scopes.stopping_at(scopes.NETWORK))
    attempt.scope.drew |= inside.scope.drew
    if inside.scope.refusals:
        return None
    attempt.scope.blocked += [action for action in inside.scope.blocked if action not in attempt.scope.blocked]
    return inside


def within(attempt: Attempt, scope: scopes.Scope) -> Steps[Attempt]:
    """Runs the tool as a part of the attempt."""
    run = Attempt(attempt.answerer, scope=scope)
    scope.attempt = attempt
    yield run
    return run


def result_of(run: Attempt) -> Any:
    if run.error:
        raise run.error
    return run.result
