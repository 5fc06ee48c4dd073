"""Runs the project's invariants, and a bisection's check, on states."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from ..errors import Refusal
from ..protocol import received
from ..protocol.results import InvariantCheck, JudgeResult, Violation
from .references import attribute, event_loop


def invariants_on(invariants: Sequence[str], before: Any, after: Any) -> list[InvariantCheck]:
    return [
        {
            "name": reference.rpartition(":")[2],
            "before": complaint(attribute(reference), before),
            "after": complaint(attribute(reference), after),
        }
        for reference in invariants
    ]


def violations(references: Sequence[str], lineage: list[str], values_at: Any) -> Iterator[Violation]:
    """Yields, for each invariant, the step where its latest breach began, and whether the breach still lasts."""
    states = [(checkpoint_id, values_at(checkpoint_id)) for checkpoint_id in lineage] if references else []
    for reference in references:
        invariant, name = attribute(reference), reference.rpartition(":")[2]
        breach: Violation | None = None
        for checkpoint_id, values in states:
            objection = complaint(invariant, values)
            if objection is None:
                breach = {**breach, "lasting": False} if breach else None
            elif not (breach and breach["lasting"]):
                breach = {"name": name, "checkpoint_id": checkpoint_id, "message": objection, "lasting": True}
        if breach:
            yield breach


def complaint(invariant: Any, values: Any) -> str | None:
    """Returns what an invariant has against a state, or None."""
    try:
        result = invariant(values)
    except KeyError:  # the key has not been written yet
        return None
    except AssertionError as error:
        return str(error) or "an assertion failed"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "it returned False" if result is False else result if isinstance(result, str) and result else None


def judged(job: received.Judge, values_at: Callable[[str], Any]) -> JudgeResult:
    check = _loaded(job)

    def strictly(values: Any) -> Any:
        try:
            result = check(values)
            return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
        except KeyError as error:  # an invariant may wait for a key, but a final state that lacks it never gets it
            return f"KeyError: {error}"

    return {"objections": [complaint(strictly, values_at(checkpoint_id)) for checkpoint_id in job["checkpoints"]]}


def _loaded(job: received.Judge) -> Any:
    file, _, name = job["check"].rpartition(":")
    try:
        if job["check_text"]:
            module = sys.modules["agentdebug_check"] = ModuleType("agentdebug_check")
            exec(compile(job["check_text"], file, "exec"), vars(module))
            check = getattr(module, name)
        else:
            check = attribute(job["check"])
        inspect.signature(check).bind({})
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"The check {job['check']} is no function of one state. {type(error).__name__}: {error}"
        ) from None
    return check
