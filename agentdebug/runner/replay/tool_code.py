"""The two cases in which a tool's own code runs, under the kernel's lock: it has changed, or it is a subagent."""

import dataclasses
from typing import Any

from ..sandbox import scopes
from .attempts import Attempt, Steps


def tried(attempt: Attempt) -> "Steps[Attempt | None]":
    """Runs the tool until it first reaches out. None if it did, or if it needed a model or the Store."""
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


def entered(attempt: Attempt) -> "Steps[Attempt | None]":
    """Runs a tool that wraps a subagent, whose tasks are answered like any. None if the tool itself reached out."""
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
