"""The `Finding` that every check yields, and the title of each kind."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from checkpoints.history.storage.rows import Ref

Severity: TypeAlias = Literal["problem", "note"]

TITLES = {
    "failed": "Failed",
    "router-raised": "Router raised",
    "class-loaded-as-dict": "Class not loaded",
    "missing-tool-result": "Missing result",
    "misplaced-tool-result": "Misplaced result",
    "orphan-tool-result": "Orphan result",
    "unparseable-tool-call": "Unparseable call",
    "swallowed-interrupt": "Swallowed question",
    "cut-off-reply": "Reply cut off",
    "filtered-reply": "Reply filtered",
    "refused-reply": "Model refused",
    "malformed-reply": "Malformed reply",
    "cut-off-call": "Call cut short",
    "empty-reply": "Empty reply",
    "step-limit": "Out of steps",
    "error-as-reply": "Error as reply",
    "call-as-text": "Call as text",
    "lost-summary": "History lost",
    "resent-history": "History sent again",
    "user-changed": "User changed",
    "rejected-call-ran": "Rejected call ran",
    "ignored-answer": "Answer ignored",
    "lost-write": "Write lost",
    "tool-error": "Tool error",
    "repeated-call": "Called twice",
    "untraced-value": "Value from nowhere",
    "stale-result": "Old result",
    "earlier-error": "Earlier error",
    "marked-wrong": "Marked wrong",
    "unknown-operation": "Outcome unknown",
    "held-call": "Call held",
    "unrecorded-effect": "Effect not in the state",
    "repeated-effect": "Possible duplicate",
    "no-ending": "End not on record",
    "write-conflict": "Write conflict",
    "step-not-saved": "Step not saved",
    "stalled": "Stalled",
    "abandoned-question": "Abandoned question",
    "dead-join": "Dead join",
    "edit-ended-thread": "Ended by an edit",
    "edit-lost-result": "Result lost",
    "stale-answer": "Stale answer",
    "shared-interrupt": "Calls share a question",
    "reruns-on-resume": "Reruns on resume",
    "finished-sibling": "Unsaved result",
    "loop": "Looping",
    "doubled-list": "Doubled list",
    "repeated-prompt": "Repeated prompt",
    "bloat": "Large state",
    "unportable-value": "NUL or NaN",
    "unreadable": "Unreadable",
    "concurrent-runs": "Concurrent runs",
    "clock-skew": "Clock skew",
    "missing-ancestors": "Missing history",
    "subgraph-restarted": "Subgraph restarted",
    "missing-node": "Missing node",
    "code-misfit": "Code does not fit",
    "missing-key": "Missing key",
    "missing-class": "Missing class",
    "schema": "Invalid state",
    "invariant": "Broken invariant",
    "code-unchecked": "Code not checked",
}


class Finding(Struct):
    """A problem or a note about a thread. `check` is its kind, and one of the keys of `TITLES`."""

    check: str
    severity: Severity
    at: Ref  # the step where it began
    message: str  # names are in backticks
    advice: str
    node: str = ""
    evidence: list[str] = []
    group: str = ""  # the message without what is particular to this thread, where that differs
    facts: dict[str, Any] = {}  # what a fix needs to know; never shown
    step: int | None = None  # the number of the step `at`, which `diagnose` fills in
    time: float | None = None  # of that step, in seconds since 1970

    @property
    def title(self) -> str:
        return TITLES[self.check]

    @property
    def is_a_gap(self) -> bool:
        """Tells whether the finding says that a part of the thread was not examined."""
        return self.check in ("unreadable", "code-unchecked")

    def without_text(self) -> "Finding":
        """Returns a copy that quotes nothing of the thread, to be stored for one that is encrypted."""
        message = "The thread is encrypted. Open it for the details."
        return Finding(self.check, self.severity, self.at, message, "", self.node, step=self.step, time=self.time)

    def as_json(self) -> dict[str, object]:
        where = {"thread_id": self.at.thread_id, "namespace": self.at.ns, "checkpoint_id": self.at.id}
        what = {"check": self.check, "severity": self.severity, "message": self.message, "node": self.node}
        return {**where, "step": self.step, **what, "evidence": self.evidence, "advice": self.advice}
