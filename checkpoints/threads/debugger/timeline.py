"""The rows of a timeline. A row is named after the nodes that made its checkpoint."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from agentdebug.masking import mask, mask_text
from agentdebug.sdk.tables import Operation
from agentdebug.web.filters import size, span, visible
from checkpoints.doctor.case import WRITE_BYTES
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import as_message, calls_of, messages_in
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.queries.summaries import clipped, line, message_line, question_line, shortened
from checkpoints.history.reader import Page, Reader
from checkpoints.history.states import is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.rows import NOT_LOADED, Blob, Write
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.usage import usage_of
from checkpoints.history.values import Path, Value
from checkpoints.threads.documents import label_of
from checkpoints.threads.usage.totals import Total, total_of

_WIDTH = 140
_RUN_MARKS = ("agentdebug_fork", "agentdebug_run", "agentdebug_resume", "run_id")
_SUBGRAPHS_SHOWN = 20
_NOTHING_STORED = "No result or error is stored."


@dataclass
class Row:
    step: Step
    title: str
    due: bool = False  # stands for the tasks that run from the step
    summary: str = ""
    tags: list[tuple[str, str]] = field(default_factory=list)  # tone and text
    tone: str = ""
    kinds: set[str] = field(default_factory=set)  # the filters that show it
    seconds: float | None = None
    replies: list[Value] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    subgraphs: list[tuple[str, str]] = field(default_factory=list)  # namespace and label
    abandoned: bool = False
    after_gap: bool = False  # its parent is not stored

    @property
    def number(self) -> str:
        step = self.step.header.step
        return "" if step is None else str(step + self.due)

    @property
    def duration(self) -> str:
        return "" if self.seconds is None else span(self.seconds)

    @cached_property
    def used(self) -> Total:
        """Returns what the step's own replies used. Those inside its subgraphs have rows of their own."""
        return sum((total_of(usage, self.step.time) for usage in map(usage_of, self.replies) if usage), Total())

    def flag(self, tone: str, text: str) -> None:
        self.tags.append((tone, text))
        self.tone = "bad" if "bad" in (tone, self.tone) else self.tone or tone
        if tone == "bad":
            self.kinds.add("errors")


def named(tasks: Iterable[Task]) -> str:
    counts = Counter("input" if task.name == START else task.name for task in tasks)
    names = [name if count == 1 else f"{name} ×{count}" for name, count in counts.items()]
    return visible(mask_text(", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")))


def makers(step: Step, parent: Step | None) -> list[Task]:
    return parent.tasks if parent and step.header.source == "loop" else []


def title_of(step: Step, parent: Step | None) -> str:
    match step.header.source:
        case "input":
            return "input"
        case "update":
            return "repair" if "agentdebug_repair" in step.header.metadata else "edit"
        case "fork":
            return visible(mask_text(str(step.header.metadata.get("agentdebug_title", "replay"))))[:40]
    return named(makers(step, parent)) or "checkpoint"


def one_line(value: Value, path: Path = ()) -> str:
    return line(mask(clipped(value, _WIDTH), path))


class Timeline:
    def __init__(self, reader: Reader, subgraphs: Subgraphs, operations: Sequence[Operation]) -> None:
        self._states, self._decoder, self._subgraphs = reader.states, reader.decoder, subgraphs
        self._operations: dict[str | None, list[Operation]] = {}
        for operation in operations:
            self._operations.setdefault(operation.checkpoint_id, []).append(operation)

    def rows(self, page: Page, continued: set[str] | None = None) -> list[Row]:
        """Returns the rows, oldest first. `continued` names the steps that a later page is known to complete."""
        steps = {**page.parents, **{step.id: step for step in page.steps}}
        completed = {s.header.parent_id for s in page.steps if s.header.source == "loop"} | (continued or set())
        rows: list[Row] = []
        previous = None
        for step in reversed(page.steps):
            parent = steps.get(step.header.parent_id or "")
            tags: list[tuple[str, str]] = (
                [("", f"from step {parent.header.step}")] if parent and previous and parent is not previous else []
            )
            previous = step
            gap = parent is None and step.header.parent_id is not None
            if gap and rows and rows[-1].due:  # what completed it is probably among the missing
                rows[-1].tags = [tag for tag in rows[-1].tags if tag != ("info", "not saved")]
            # The checkpoint that only holds the input adds nothing to the one that applies it.
            if (
                not (step.header.source == "input" and step.next == [START] and step.id in completed)
                or tags
                or gap
                or step.header.edited
            ):
                rows.append(self.made(step, parent))
                rows[-1].tags[:0], rows[-1].after_gap = tags, gap
            if step.tasks and step.id not in completed and any(task.state != "replaced" for task in step.tasks):
                rows.append(self.due(step))
        return rows

    def made(self, step: Step, parent: Step | None) -> Row:
        """Returns the row for a checkpoint, which describes the tasks that made it."""
        tasks = makers(step, parent)
        row = Row(step, title_of(step, parent), nodes=[task.name for task in tasks])
        if step.header.source in ("update", "fork"):
            row.kinds.add("edits")
            row.tone = "sand"
            edited = (
                [w for task in parent.tasks if task.edited for w in task.output] + parent.loose_writes if parent else []
            )
            self._describe(row, edited if step.header.source == "update" else [])
            people = [step.header.metadata.get(f"agentdebug_{role}") for role in ("proposer", "approver")]
            if all(people):
                row.summary = mask_text("Proposed by {}, approved by {}".format(*people))
            elif summary := step.header.metadata.get("agentdebug_summary"):
                row.summary = mask(clipped(str(summary), _WIDTH))
        elif parent and tasks:
            self._describe(row, [write for task in tasks for write in task.output])
            self._annotate(row, parent)
            began, ended = parent.time, step.time
            # The time between two runs, as before a fork's first step, is not a step's own.
            one_run = all(step.header.metadata.get(key) == parent.header.metadata.get(key) for key in _RUN_MARKS)
            # Nor is the time that a person took to answer, or to start a failed step again.
            waited = any(task.questions or task.answers or (task.error and not task.handled) for task in tasks)
            if began and ended and ended >= began and one_run and not waited and row.nodes != [START]:
                row.seconds = (ended - began).total_seconds()
        if step.header.edited:
            self._mark_edited(row)
        if parent and parent.header.writes_lost and step.header.source == "loop":
            _mark_lost(row)
        if step.unreadable:
            row.flag("warn", "unreadable")
            row.summary = step.unreadable["reason"]
        return _finished(row)

    def _mark_edited(self, row: Row) -> None:
        """Shows a fork's edits in the place of what the step's tasks wrote, which its state no longer holds."""
        paths = row.step.header.edited[:4]
        state = self._states.at(row.step.header.ref, {str(path[0]) for path in paths}).channels
        values = ((path, lookup(state, path)) for path in paths)
        row.summary = " · ".join(
            f"{label_of(path)} was removed" if value is MISSING else f"{label_of(path)} = {one_line(value, path)}"
            for path, value in values
        )
        row.flag("sand", "edited")
        row.kinds.add("edits")

    def due(self, step: Step) -> Row:
        """Returns the row for the tasks that run from a checkpoint and have not made the next one."""
        status, deciding = step.verdict()
        row = Row(step, named(step.tasks), due=True, nodes=[task.name for task in step.tasks])
        self._describe(row, [write for task in step.tasks for write in task.output])
        if status == "failed" and deciding:
            row.flag("bad", "failed")
            row.summary = mask(clipped(deciding.error_text, _WIDTH))
        elif status == "interrupted" and deciding:
            row.flag("warn", "asked")
            row.summary = question_line(mask(clipped(deciding.questions[0].value, _WIDTH)))
        else:
            row.flag("info", "due" if any(task.state == "due" for task in step.tasks) else "not saved")
            row.summary = row.summary or _NOTHING_STORED
        self._annotate(row, step)
        if step.header.writes_lost:
            _mark_lost(row)
        return _finished(row)

    def _annotate(self, row: Row, origin: Step) -> None:
        for task in origin.tasks:
            for ns in self._subgraphs.of(origin, task)[: _SUBGRAPHS_SHOWN - len(row.subgraphs)]:
                row.subgraphs.append((ns, f"{named([task])} · {self._subgraphs.sizes[ns]} checkpoints"))
        if not row.due:
            if erred := next((task for task in origin.tasks if task.error is not None), None):
                row.flag("warn", "error handled" if erred.handled else "raised earlier" if erred.output else "raised")
                row.summary = row.summary or mask(clipped(erred.error_text, _WIDTH))
                row.kinds.add("errors")
            if asked := next((task for task in origin.tasks if task.questions), None):
                row.flag("warn", "answered")
                question = question_line(mask(clipped(asked.questions[0].value, _WIDTH)))
                row.summary = shortened(question, 70) + (f" → {one_line(asked.answers[-1])}" if asked.answers else "")
        states = Counter(operation.status for operation in self._operations.get(origin.id, ()))
        for state, count in states.items():
            row.kinds.add("tools")
            if state == "confirmed":
                row.tags.append(("good", f"{count} confirmed"))
            else:
                row.flag(
                    "bad" if state == "unknown" else "warn", f"{count} {'refused' if state == 'failed' else state}"
                )

    def _describe(self, row: Row, writes: Sequence[Write]) -> None:
        said: list[str] = []
        set_: list[tuple[str, Value]] = []
        for write in [write for write in writes if is_state(write.channel) or write.channel == "__return__"][:50]:
            channel = write.channel
            if write.blob.type == NOT_LOADED or write.blob.size > WRITE_BYTES:
                set_.append((channel, write.blob))
                continue
            # Of a whole list that was written again, the news is at its end.
            items = self._decoder.items(write.blob) if write.blob.size > 2_000 else None
            value = [self._decoder.value(item) for item in items[-6:]] if items and len(items) > 12 else None
            if not (value and as_message(value[0], loosely=False)):
                value = self._decoder.value(write.blob)
            if messages := messages_in(channel, value):
                said += self._said(row, messages)
            else:
                set_.append((channel, value))
        row.summary = " · ".join(said[:4] or [_assignment(*pair) for pair in set_[:4]])

    def _said(self, row: Row, messages: list[Value]) -> list[str]:
        role = messages[-1]["$message"]
        news: list[Value] = []
        for message in reversed(messages):
            if message["$message"] != role or (news and role != "tool"):
                break
            news.insert(0, message)
        row.kinds.add({"ai": "model", "tool": "tools"}.get(role, ""))
        # A node may write its reply together with the results of the reply's calls.
        replies = [message for message in messages if message["$message"] == "ai"]
        row.replies += (
            replies[-1:]
            if role != "human" and START not in row.nodes and (role == "ai" or messages[0] in replies)
            else []
        )
        if any(message.get("status") == "error" for message in news) and "errors" not in row.kinds:
            row.flag("warn", "tool error")
            row.kinds.add("errors")
        if any(any(calls_of(message)) for message in news):
            row.kinds.add("tools")
        keys = ("$message", "content", "tool_calls")
        return [message_line(mask(clipped({k: m[k] for k in keys if k in m}, _WIDTH))) for m in news[:4]]


def _assignment(channel: str, value: Value | Blob) -> str:
    if isinstance(value, Blob):  # too large to open for a summary
        return f"{mask_text(channel)}: {size(value.size)}"
    text = one_line(value, (channel,))
    return text if channel.startswith("__") else f"{mask_text(channel)} = {text}"


def _mark_lost(row: Row) -> None:
    row.flag("warn", "results have expired")
    if row.summary in ("", _NOTHING_STORED):
        row.summary = "What its tasks wrote, raised or asked is no longer stored."


def _finished(row: Row) -> Row:
    row.summary = visible(shortened(row.summary, _WIDTH))
    return row
