"""What an adapter knows to be wrong with a thread that is not LangGraph's, and that its steps cannot say."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable


class Remark(NamedTuple):
    check: str
    at: str  # a checkpoint's id
    message: str  # names are in backticks
    advice: str
    node: str = ""
    evidence: Sequence[str] = ()
    operation_id: str | None = None
    problem_from: float | None = None  # until that time, or for good, it is only a note


@runtime_checkable
class Remarking(Protocol):
    """Rows of another framework. The checks for LangGraph would misread them, and give the wrong advice."""

    after_failure: str  # the advice

    def remarks(self, thread_id: str) -> list[Remark]: ...
