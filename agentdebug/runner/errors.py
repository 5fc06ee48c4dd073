"""Defines the exceptions that end a job without its result."""

from .protocol.results import Retry


class Refusal(Exception):
    """The job cannot be done. The text is for the operator."""


class CannotLoad(Refusal):
    """The project does not load, or has no graph for the thread."""


class StartOver(BaseException):
    """The job needs a new process with these changes, because importing a project twice in one is not safe."""

    def __init__(self, changes: Retry) -> None:
        self.changes = changes
