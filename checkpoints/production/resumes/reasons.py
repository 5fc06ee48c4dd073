"""Describes one reason for or against a resume."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["safe", "cannot_tell", "blocked"]


@dataclass(frozen=True)
class Reason:
    verdict: Verdict
    title: str
    text: str
    operation_id: str | None = None
    about: str = ""
