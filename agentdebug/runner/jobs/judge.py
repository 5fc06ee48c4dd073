"""Runs a bisection's check on stored states."""

import inspect
import sys
from types import ModuleType
from typing import Any

from ..common.references import attribute, event_loop
from ..errors import Refusal
from ..protocol import received
from ..protocol.results import JudgeResult
from .examine import States, complaint


def judge(job: received.Judge) -> JudgeResult:
    states, check = States(job), _loaded(job)

    def strictly(values: Any) -> Any:
        try:
            result = check(values)
            return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
        except KeyError as error:  # an invariant may wait for a key, but a final state that lacks it never gets it
            return f"KeyError: {error}"

    return {"objections": [complaint(strictly, states.at(checkpoint_id)) for checkpoint_id in job["checkpoints"]]}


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
