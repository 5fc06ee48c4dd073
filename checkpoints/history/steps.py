"""Builds steps from a checkpoint's writes. A step is a checkpoint and the tasks that run from it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypeAlias

from msgspec import Struct

from checkpoints.history.due_tasks import PULL, PUSH, UNNAMED, PlannedTask
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.ids import time_of
from checkpoints.history.storage.rows import NULL_TASK, Header, Write
from checkpoints.history.values import Value, fields_of, form_of

Status: TypeAlias = Literal["failed", "interrupted", "pending", "done", "unreadable"]
STATUSES: tuple[Status, ...] = ("failed", "interrupted", "pending", "done", "unreadable")

ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
SIGNALS = (ERROR, INTERRUPT, RESUME)  # told by their channel: older JavaScript savers give them no index of their own
CALL = "@task"
_PULLED = f"~{PULL}, "
_HANDLER = "node_error_handler"


class Question(Struct):
    """What a task asked with `interrupt()`."""

    id: str | None
    value: Value
    schema: Value = None


class Task(Struct):
    """One run of a node in a step, with its output, its error, or its questions and their answers."""

    id: str
    name: str
    send_index: int | None = None
    planned: bool = True  # False for `@task` calls and error handlers, which appear while a step runs
    output: list[Write] = []
    error: Value = None
    handled: bool = False  # the error went to an error handler
    questions: list[Question] = []
    answers: list[Value] = []
    edited: bool = False  # `update_state` filed its writes here; the node did not run
    id_after_upgrade: str | None = None  # a newer LangGraph gives an old format's task another id

    @property
    def state(self) -> Literal["finished", "failed", "waiting", "due", "replaced"]:
        if self.edited:
            return "replaced"
        if self.output:
            return "finished"
        if self.error is not None:
            return "failed"
        return "waiting" if self.questions else "due"

    @property
    def earlier_answers(self) -> list[Value]:
        """Returns the answers to questions before the last, which is the only one that LangGraph keeps."""
        return self.answers if self.state == "waiting" else self.answers[:-1]

    @property
    def error_text(self) -> str:
        if type(self.error) is dict and "message" in self.error:
            return f"{self.error.get('name', 'Error')}: {self.error['message']}"
        if form_of(self.error) == "$opaque":
            return f"An unreadable error. {self.error['reason']}"
        return "" if self.error is None else str(self.error)


class Step(Struct):
    """A checkpoint and the tasks that run from it. It does not hold the state."""

    header: Header
    tasks: list[Task]
    loose_writes: list[Write] = []  # from `Command(...)`, edits and exit durability: no task made them
    unreadable: Value = None

    @property
    def id(self) -> str:
        return self.header.ref.id

    @property
    def time(self) -> datetime | None:
        return self.header.time or time_of(self.id)

    @property
    def next(self) -> list[str]:
        """Returns the names of the nodes that the checkpoint schedules, whether or not they have run."""
        return [task.name for task in self.tasks if task.planned]

    @property
    def open_questions(self) -> list[Question]:
        return [q for task in self.tasks if task.planned and task.state == "waiting" for q in task.questions]

    def verdict(self) -> tuple[Status, Task | None]:
        """Returns the status of a thread that has this step as its head, and the task that decides that status."""
        planned = [task for task in self.tasks if task.planned]
        rules: tuple[tuple[Status, list[Task]], ...] = (
            ("failed", [task for task in planned if task.state == "failed"]),
            ("interrupted", [task for task in planned if task.state == "waiting"]),
            ("failed", [task for task in planned if task.error is not None]),
            ("pending", [task for task in planned if task.state == "due"] or planned),
        )
        for status, tasks in rules:
            if tasks:
                return status, tasks[0]
        return "unreadable" if self.unreadable else "done", None

    @property
    def status(self) -> Status:
        return self.verdict()[0]


def names_itself(write: Write) -> bool:
    """Returns whether a write says which node made it, so that the checkpoint need not be read."""
    return write.task_path.startswith(_PULLED) or write.task_id == NULL_TASK


def assemble(header: Header, writes: Sequence[Write], planned: Sequence[PlannedTask], decoder: Decoder) -> Step:
    """Builds a step, by filing each write under the task that made it."""
    tasks: dict[str, Task] = {}
    written = {write.task_id for write in writes} if planned else ()
    for item in planned:
        task_id = next((candidate for candidate in item.ids if candidate in written), None)
        task = Task(task_id or item.ids[0], item.name, item.send_index)
        task.id_after_upgrade = item.id_after_upgrade
        if task_id is None and header.tasks is None and (path_match := _by_path(item, writes)):
            task.id = path_match.task_id
            task.name = _node_in(path_match.task_path) if item.on_input else task.name
        tasks[task.id] = task

    loose = []
    for write in writes:
        found = tasks.get(write.task_id)
        if found is None:
            found = _unplanned(write)
            if found is None:
                loose.append(write)
                continue
            tasks[found.id] = found
        _record(found, write, decoder)
    return Step(header, list(tasks.values()), loose)


def _node_in(task_path: str) -> str:
    return task_path.removeprefix(_PULLED).partition(f", {_HANDLER}")[0]


def _made_up(task_id: str) -> bool:
    """Returns whether an id is of no real task.

    Exit durability files a run's delta writes under such ids, on the checkpoint before the run.
    """
    return task_id.startswith(("00000", "ffffffff-"))


def _by_path(item: PlannedTask, writes: Sequence[Write]) -> Write | None:
    """Returns a write of this task, found by its task path, for when none of the computed ids matched."""
    for write in writes:
        path = write.task_path
        if _made_up(write.task_id) or _HANDLER in path:
            continue
        if item.send_index is not None:
            if path.startswith(f"~{PUSH}, {item.send_index:010d}"):
                return write
        elif path == _PULLED + item.name or (item.on_input and path.startswith(_PULLED)):
            return write
    return None


def _unplanned(write: Write) -> Task | None:
    """Returns a new task for a write that belongs to no planned one, or None if no task made the write."""
    path = write.task_path
    if _made_up(write.task_id) or path.startswith(f"~{INTERRUPT}"):
        return None
    if _HANDLER in path:
        return Task(write.task_id, "error handler", planned=False)
    if path.startswith(_PULLED):
        return Task(write.task_id, _node_in(path))
    if write.channel == "__return__" or path.startswith(f"~{PUSH}, ~"):
        return Task(write.task_id, CALL, planned=False)
    if write.channel in (ERROR, INTERRUPT):
        return Task(write.task_id, UNNAMED)
    return None


def _record(task: Task, write: Write, decoder: Decoder) -> None:
    channel = write.channel
    if channel == ERROR:
        task.error = decoder.value(write.blob) or "An error without a message"
    elif channel == INTERRUPT:
        task.questions = [_question(item) for item in _listed(decoder.value(write.blob))]
    elif channel == RESUME:
        task.answers = _listed(decoder.value(write.blob))
    elif channel == "__error_source_node__":
        task.handled = True
    else:
        task.output.append(write)
        if write.task_path.startswith("~__interrupt__"):
            task.edited = True


def _listed(value: Value) -> list[Value]:
    return value if type(value) is list else [value]


def _question(item: Value) -> Question:
    fields = fields_of(item)
    if fields is None or "value" not in fields:
        return Question(None, item)
    return Question(fields.get("id"), fields["value"], fields.get("response_schema"))
