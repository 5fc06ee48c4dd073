"""Explains why a project did not load, and tells where another try could work."""

import os
import re
import sys
import traceback
from typing import Any

from ..errors import CannotLoad, StartOver
from ..protocol.results import Retry
from ..sandbox import origins
from .tracebacks import reason_of

_SECRET_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]*_(?:KEY|TOKEN|SECRET|PASSWORD)\b")


def _from_pydantic(error: BaseException) -> Any:
    """Returns the error if it is pydantic's `ValidationError`. Not every project has pydantic to import."""
    return error if type(error).__module__.startswith("pydantic") and hasattr(error, "title") else None


def missing_variables(error: BaseException) -> list[str]:
    """Returns the environment variables whose absence seems to have caused the error."""
    names = _SECRET_VARIABLE.findall(str(error))
    if isinstance(error, KeyError) and str(error.args[:1]).isupper():
        names.append(str(error.args[0]))
    if (invalid := _from_pydantic(error)) and re.search("Settings|Config|Env", invalid.title):
        names += [str(problem["loc"][0]).upper() for problem in invalid.errors() if problem["type"] == "missing"]
    return [name for name in dict.fromkeys(names) if name not in os.environ]


def missing_secrets(error: BaseException) -> list[str]:
    """Returns the missing variables that are secrets. Production must have those, so they may get placeholders."""
    return [name for name in missing_variables(error) if _SECRET_VARIABLE.fullmatch(name)]


def ask_for_secrets(job: Retry, error: BaseException) -> None:
    """Starts the job over with placeholders, if the error came of a secret that the project cannot do without."""
    if missing := missing_secrets(error):
        raise StartOver({"placeholders": [*job.get("placeholders", ()), *missing]})


def own_frame(error: BaseException) -> str:
    """Returns the innermost place in the project's own code, such as "agent.py, line 7: client.connect()"."""
    if isinstance(error, SyntaxError) and (name := origins.project_name(error.filename or "<>")):
        return f"{name}, line {error.lineno}: {(error.text or '').strip()[:200]}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if name := origins.project_name(frame.filename):
            return f"{name}, line {frame.lineno}: {(frame.line or '')[:200]}"
    return ""


def explained(reference: str, error: BaseException, blocked: list[str]) -> CannotLoad:
    """Says what was raised and where in the user's code, and what to do about it."""
    place = f" At {frame}" if (frame := own_frame(error)) else ""
    said = reason_of(error) if _from_pydantic(error) else str(error)[:500]  # which would quote values
    problem = f"{reference} failed to import: {type(error).__name__}: {said}".rstrip(".: ")
    failure = CannotLoad(f"{problem}.{place}{'.' * bool(place)} {_advice(error, blocked)}")
    failure.__cause__ = error
    return failure


def _advice(error: BaseException, blocked: list[str]) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Install the module for {sys.executable}, or name the agent's own interpreter with --python."
    if variables := missing_variables(error):
        names = ", ".join(variables)
        return f"If {names} is an environment variable, give it in .env, with --env or in the source's env table."
    if blocked and not isinstance(error, SyntaxError | NameError):
        return (
            f"The sandbox stopped it when it tried to {blocked[-1]}. Point it elsewhere with --env,"
            " where {scratch} in a value stands for a folder that the project may write."
            " Or have the project skip that when AGENTDEBUG_SANDBOX is set."
        )
    return "Fix that error, or give the settings that the project needs with --env."
