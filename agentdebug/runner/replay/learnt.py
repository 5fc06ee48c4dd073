"""Describes what the baseline learns of the source thread. It is plain data, since it may come from another process."""

from typing import Any, Literal, TypedDict

from ..protocol.messages import CallKind
from ..protocol.rows import JsonObject
from .recording import Position

Aspect = Literal["model", "system", "tools", "parameters", "messages"]


class RequestAspects(TypedDict):
    """Holds what a model is asked, in the same shape for every provider."""

    model: str
    system: list[Any]
    tools: list[Any]
    parameters: JsonObject
    messages: list[Any]


class Outcome(TypedDict, total=False):
    """Says how a task ended, with exactly one of these keys."""

    writes: dict[str, list[Any]]  # by channel
    question: list[Any]
    error: str


class Answer(TypedDict, total=False):
    """Holds what a call got in the source: a stored `reply` at a `position`, or else a `value`."""

    reply: int  # counts among the replies that the task at `position` wrote
    position: Position
    value: Any
    inferred: bool  # the thread does not hold the value, but the node gives the recorded result with it


class Lesson(TypedDict):
    """Holds what the baseline learnt of one task."""

    position: Position
    round: int  # how many answers its questions had had
    input: str  # a digest
    calls: list[tuple[CallKind, str, str]]  # the kind, the name and the digest of each call
    unanswered: list[str]  # digests of calls
    store: list[str]  # digests of its calls to the Store
    words: list[str]  # from its code, if it makes something else of a reply
    handling: list[str]  # the words in the code that handles its tools' results
    given: list[tuple[str, Answer]]  # each answer with the digest of its call
    alternatives: list[list[tuple[str, Answer]]]  # other answers that give the recorded result too
    reproduced: bool
    ran: bool  # it ran to its end on nothing but the recording
    outcome: str | None  # a digest
    error: str | None


class Learnt(TypedDict):
    """Holds what the baseline learnt of the whole thread."""

    tasks: list[Lesson]
    code: JsonObject  # the fingerprints of each tool, and of the node at each position
    contexts: dict[str, list[str]]  # what each tool call was given beside its arguments, when it was answered
    harmless: dict[str, list[str]]  # what each node tried outside, where that did not change its result
    answers: dict[str, list[tuple[Position, int]]]  # where the answers to a question lie, by the question's digest
    trials: dict[str, str | None]  # what each tool call's own code gives in the sandbox, where that never varies
    breakpoints: list[tuple[str, str]]
    step_limit: int | None
    updates: dict[str, str]  # what the user saw before they sent an update with a `Command`, by step
    turns: list[tuple[str, int]]  # what the user saw before each later input, and the number of that input
    files: list[str]  # the project's files that were used


def nothing_learnt() -> Learnt:
    return {
        "tasks": [],
        "code": {},
        "contexts": {},
        "harmless": {},
        "answers": {},
        "trials": {},
        "breakpoints": [],
        "step_limit": None,
        "updates": {},
        "turns": [],
        "files": [],
    }
