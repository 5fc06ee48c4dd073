"""Lets the adapter of another framework tell the doctor what is wrong with a thread, where its steps cannot."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable


class Remark(NamedTuple):
    """Something that an adapter noticed in a thread. The doctor turns it into a finding."""

    check: str
    at: str  # a checkpoint's id
    message: str  # names are in backticks
    advice: str
    node: str = ""
    evidence: Sequence[str] = ()
    operation_id: str | None = None
    problem_from: float | None = None  # until that time, or for good, it is only a note


@runtime_checkable
class RowsWithRemarks(Protocol):
    """The rows of a framework other than LangGraph, which make their own remarks.

    The checks for LangGraph would misread such rows, and give the wrong advice.
    """

    after_failure: str  # the advice

    def remarks(self, thread_id: str) -> list[Remark]: ...
