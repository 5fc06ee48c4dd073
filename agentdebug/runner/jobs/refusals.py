"""Turns an exception that ended a job into what the worker is told."""

import traceback

from ..errors import CannotLoad, Refusal
from ..protocol.results import Refused


def refusal_for(error: BaseException) -> Refused:
    """Describes the error. A `Refusal` has the traceback of its cause, since its own would show only the runner."""
    cause = error.__cause__ if isinstance(error, Refusal) else error
    reason = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    trace = "".join(traceback.format_exception(cause)) if cause else ""
    return {"refusal": reason, "traceback": trace, "cannot_load": isinstance(error, CannotLoad)}
