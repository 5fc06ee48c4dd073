"""Reads what a repair does from its staged bytes. Nothing that the runner says about those bytes is trusted."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import msgpack

from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput
from agentdebug.launcher.projects import Project
from agentdebug.masking import mask
from checkpoints.doctor.errors import did_not_route
from checkpoints.history.diffs import Change, diff
from checkpoints.history.queries.summaries import question_line
from checkpoints.history.reader import Reader
from checkpoints.history.states import Difference, is_state
from checkpoints.history.steps import CALL, Step, Task
from checkpoints.history.storage.decoder import Decoder, read_metadata
from checkpoints.history.storage.rows import Blob, Ref, StoredRows
from checkpoints.history.values import Value, classes_in, form_of, walk
from checkpoints.production.common.redis import objects
from checkpoints.production.models import Repair, Staged
from checkpoints.production.repairs import resets
from checkpoints.sources.layouts import LOG_LAYOUTS, rows_from
from checkpoints.threads import edits
from checkpoints.threads.documents import changes_json

ENDS = "Nothing will be due afterwards: this ends the thread."
_LANGGRAPH_MODULES = ("langgraph.types", "langgraph.checkpoint.serde.types")


def label_of_task(task: Task) -> str:
    return task.name if task.send_index is None else f"{task.name}[{task.send_index}]"


def skips(rehearsal: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each subgraph that the rehearsed repair keeps from running to its end."""
    return [
        f"The subgraph of `{node}` is skipped. What it had not done yet, such as its checks, is never done."
        for node in rehearsal.get("skipped", ())
    ]


@dataclass(frozen=True)
class Preview:
    """A preview compares the checkpoint that a repair adds with the one that it replaces."""

    difference: Difference
    before: Step
    after: Step
    rehearsal: Mapping[str, Any] = field(default_factory=dict)
    decided: Sequence[str] = ()
    displaced: Sequence[Change] = ()  # from each pending result that is dropped, to what the state has instead
    of_the_saver: Sequence[str] = ()  # warnings about what it does to the changed values

    @property
    def touched(self) -> list[Change]:
        """Returns the changes that the policy judges. Dropping a pending result changes its key as an edit does."""
        return [*self.difference.changes, *self.displaced]

    @property
    def absorbed(self) -> list[str]:
        """Returns the ids of the tasks whose results the repair keeps or replaces."""
        return str(self.after.header.metadata.get("agentdebug_absorbs", "")).split(",")

    def _finished(self, *, kept: bool) -> list[Task]:
        known = [task for task in self.before.tasks if task.state == "finished"]
        return [task for task in known if (task.id in self.absorbed) == kept] if self._same_step else []

    @property
    def _same_step(self) -> bool:
        return self.after.header.parent_id == self.before.id

    @property
    def lost_work(self) -> list[str]:
        """Returns the finished tasks whose results the thread would forget. The thread may run them again."""
        return [*self.rehearsal.get("rewound", ()), *(task.name for task in self._finished(kept=False))]

    @property
    def overruled(self) -> list[tuple[str, str]]:
        """Returns the node and the key of each pending result that gives way to the repair's own value."""
        names = {task.id: label_of_task(task) for task in self.before.tasks}
        return [(names.get(task_id, "a node"), key) for task_id, key in self.rehearsal.get("overruled", ())]

    @property
    def stands_in_for(self) -> list[str]:
        return [label_of_task(task) for task in self.before.tasks if task.id in self.rehearsal.get("replaced", ())]

    @property
    def dropped_tasks(self) -> list[str]:
        """Returns the tasks that had not finished, and that would not be due after the repair."""
        unfinished = [label_of_task(task) for task in self.before.tasks if task.planned and task.state != "finished"]
        return [name for name in unfinished if name not in (*map(label_of_task, self.after.tasks), *self.stands_in_for)]

    @property
    def cautions(self) -> list[str]:
        """Returns the warnings that are grave enough for a batch to leave the thread out."""
        found = [ENDS] if self.before.next and not self.after.next else []
        if len(several := self.stands_in_for) > 1:
            found.append(
                f"The repair stands in for {len(several)} tasks, and none of them will run: {', '.join(several)}."
                f" To stand in for one, name it as `{several[0]}`."
            )
        for node in set(self.rehearsal.get("breakpoints", ())) - set(self.before.next):
            found.append(f"The graph pauses before `{node}`. The next run takes that pause as over, and runs it.")
        return found

    @property
    def unmigrated(self) -> list[str]:
        """Returns a warning for each input or pending result that a migration's function is not given."""
        found = []
        for task in self.after.tasks:
            if task.state != "finished" and task.send_index is not None:
                found.append(f"`{label_of_task(task)}` is due by Send, and its input is not migrated.")
            elif any(is_state(write.channel) for write in task.output):
                found.append(f"`{label_of_task(task)}` has finished, and its pending result is not migrated.")
        return found

    @property
    def lost_questions(self) -> list[str]:
        kept = [question.value for question in self.after.open_questions]
        return [question_line(mask(q.value)) for q in self.before.open_questions if q.value not in kept]

    @property
    def warnings(self) -> list[str]:
        if "runs_again" in self.rehearsal:
            return self._reset_warnings
        found = [*skips(self.rehearsal), *self.cautions, *self.of_the_saver]
        if calls := sum(task.name == CALL and task.state == "finished" for task in self.after.tasks):
            found.append(
                f"Finished `@task` calls keep their results, and do not run with the new values. This step has {calls}."
            )
        if any(task.send_index is not None and task.state != "finished" for task in self.after.tasks):
            found.append(
                "A task that is due by Send has its own input. An edit reaches only what that copies exactly, such as"
                " a tool call. To work the input out again, set the state as the node that sent it."
            )
        if any(task.answers and task.state != "finished" for task in self.before.tasks):
            found.append("Answers already given in this step were about the old state, and will be asked for again.")
        for task in (task for task in self.after.tasks if task.state == "finished"):
            if did_not_route(task):
                found.append(f"The router after `{task.name}` raised and would be skipped. Set the state as that node.")
            if keys := [write.channel for write in task.output if write.channel in self.decided]:
                found.append(f"The pending result of `{task.name}` is still added to `{keys[0]}` when the step ends.")
        if (self.after.time or datetime.now(UTC)) > datetime.now(UTC) + timedelta(seconds=1):
            found.append(
                f"The thread was written by a clock that is ahead. Until {self.after.time:%Y-%m-%d %H:%M:%S} UTC, what"
                " the application writes would not become its head."
            )
        return found

    @property
    def _reset_warnings(self) -> list[str]:
        """Returns what a reset of a Temporal workflow would do a second time, and what it would drop."""
        again = Counter(each["tool"] for each in self.rehearsal["runs_again"] if each["state"] == "confirmed")
        children = [each["tool"] for each in self.rehearsal["runs_again"] if each["state"] == resets.STARTED]
        dropped = [change.old for change in self.difference.changes if change.path[:1] == ("signals",)]
        signals = [name for old in dropped for item in (old if type(old) is list else [old or {}]) for name in item]
        return [
            *(
                f"`{name}` has happened already, and would run again. Nothing keeps its effect from being repeated."
                for name in again
            ),
            *(f"`{name}` would be started again, with all that it does." for name in dict.fromkeys(children)),
            *(f"The signal or update `{name}` is dropped. The workflow does not get it again." for name in signals),
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "changes": changes_json(self.difference),
            "next_before": self.before.next,
            "next": self.after.next,
            "lost_work": self.lost_work,
            "stands_in_for": self.stands_in_for,
            "dropped_tasks": self.dropped_tasks,
            "overruled": [{"node": node, "key": key} for node, key in self.overruled],
            "lost_questions": self.lost_questions,
            "warnings": self.warnings,
        }


def reader_of(repair: Repair, rows: StoredRows, rebuilt: bytes = b"") -> Reader:
    decoder = Decoder(aes_key())
    reader = Reader(rows_from(repair.thread_id, repair.layout, rows, decoder), decoder)
    stored = msgpack.decode(rebuilt, type=list[tuple[Ref, str, str, bytes]]) if rebuilt else []
    values = {(ref, channel): Blob(kind, data) for ref, channel, kind, data in stored}
    reader.states.reducers = lambda ref, channel: values.get((ref, channel))
    return reader


def rebuilt_for(repair: Repair, reader: Reader) -> bytes:
    """Packs the real values of the DeltaChannels that the review shows, so that the review never needs the code."""
    found = []
    for ref in {Ref(repair.thread_id, repair.ns, repair.replaced_id), Ref(repair.thread_id, "", repair.head_id)}:
        state = reader.states.at(ref, max_bytes=0)
        edits.must_be_known(state, state.channels)
        for channel in state.caveats:
            if reader.states.reducers and (blob := reader.states.reducers(ref, channel)):
                blob = (
                    reader.decoder.encrypted(blob)
                    if repair.encrypted_with and aes_key() and "+" not in blob.type
                    else blob
                )
                found.append((ref, channel, blob.type, blob.data))
    return msgpack.encode(sorted(found)) if found else b""


def preview(repair: Repair, base: StoredRows, staged: StoredRows, rebuilt: bytes) -> Preview:
    reader = reader_of(repair, base + staged, rebuilt)
    old, new = (Ref(repair.thread_id, repair.ns, id_) for id_ in (repair.replaced_id, repair.checkpoint_id))
    difference = reader.states.between(old, new)
    decided = [*repair.decided, *(str(change.path[0]) for change in difference.changes if change.path)]
    # In a log, what is still open moves on to the new step.
    before = (reader_of(repair, base) if repair.layout in LOG_LAYOUTS else reader).step(old)
    shown = Preview(difference, before, reader.step(new), repair.rehearsal, decided)
    of_the_saver = objects.warnings_for(reader, new, difference.changes)
    return replace(shown, displaced=list(_displaced(reader, shown)), of_the_saver=of_the_saver)


def _displaced(reader: Reader, shown: Preview) -> Iterator[Change]:
    overruled = set(map(tuple, shown.rehearsal.get("overruled", ())))
    for task in shown.before.tasks if shown.after.header.parent_id == shown.before.id else ():
        for write in (w for w in task.output if task.id not in shown.absorbed or (task.id, w.channel) in overruled):
            if is_state(key := write.channel):
                now = reader.states.at(shown.after.header.ref, [key]).channels.get(key)
                yield from diff(reader.decoder.value(write.blob), now, (key,))


def preview_of(repair: Repair) -> Preview | None:
    if staged := Staged.objects.filter(repair=repair).first():
        return preview(repair, StoredRows.unpack(staged.base), StoredRows.unpack(staged.rows), bytes(staged.rebuilt))
    return None


def check(repair: Repair, base: StoredRows, staged: StoredRows, project: Project | None = None) -> None:
    """Raises `BadInput` if the staged rows are not safe for production to load. The agent's code built them."""
    if repair.layout in LOG_LAYOUTS:
        _check_log(repair, base, staged)
    else:
        _check_checkpoint(repair, base, staged, project)


def _check_checkpoint(repair: Repair, base: StoredRows, staged: StoredRows, project: Project | None) -> None:
    places = [(row.ns, row.id, row.parent_id) for row in staged.checkpoints]
    known_blobs = {(row.ns, row.channel, row.version) for row in base.blobs}
    if (
        places != [(repair.ns, repair.checkpoint_id, repair.parent_id)]
        or any((row.ns, row.checkpoint_id) != (repair.ns, repair.checkpoint_id) for row in staged.writes)
        or any(row.ns != repair.ns or (row.ns, row.channel, row.version) in known_blobs for row in staged.blobs)
    ):
        raise BadInput("Staging gave other rows than one new checkpoint on the head.")
    metadata = read_metadata(staged.checkpoints[0].metadata)
    if metadata.get("agentdebug_repair") != repair.pk or "agentdebug_fork" in metadata:
        raise BadInput("The staged checkpoint does not carry this repair's name.")
    old, new = _values(base), _values(staged)
    # What the Redis saver has lost is shown as lost, and nothing of it is hidden.
    if unreadable := next(
        (item for item in walk(new) if form_of(item) == "$opaque" and item["$opaque"] != "lost"), None
    ):
        raise BadInput(
            f"A repair writes only what a reviewer can see, and part of this one cannot be read. {unreadable['reason']}"
        )
    typed = {
        item[form]
        for item in walk([e["new"] for e in repair.edits])
        if (form := form_of(item)) in ("$object", "$enum") and form
    }
    for module, name in classes_in(new) - classes_in(old):
        migrated_to = repair.migration and project and _defines(project, module)
        if name not in typed and module not in _LANGGRAPH_MODULES and not migrated_to:
            raise BadInput(f"The staged rows hold a {module}.{name}, which neither the thread nor the edit names.")
    clear = staged.types - {"empty", *(["json"] if repair.layout == "split" else [])}
    if any("+" in kind for kind in base.types) and not all("+" in kind for kind in clear):
        raise BadInput("The thread is encrypted, and the staged rows are not.")


def _check_log(repair: Repair, base: StoredRows, staged: StoredRows) -> None:
    before, after = (reader_of(repair, rows).rows for rows in (base, base + staged))
    expected = {**before.links(repair.thread_id, ""), repair.checkpoint_id: repair.parent_id}
    overwritten = {row.id for row in staged.checkpoints} & {row.id for row in base.checkpoints}
    if overwritten or after.links(repair.thread_id, "") != expected:
        raise BadInput("Staging gave other rows than one new checkpoint on the head.")
    (header,) = after.headers([Ref(repair.thread_id, "", repair.checkpoint_id)])
    if header.metadata.get("agentdebug_repair") != repair.pk:
        raise BadInput("The staged checkpoint does not carry this repair's name.")


def _defines(project: Project, module: str) -> bool:
    stem = f".{module}".replace(".", os.sep)
    return any(file.endswith((f"{stem}.py", f"{stem}{os.sep}__init__.py")) for file in project.files())


def _values(rows: StoredRows) -> list[Value]:
    decoder = Decoder(aes_key())
    stored: list[Any] = [*rows.checkpoints, *rows.blobs, *rows.writes]
    return [decoder.value(Blob(row.type, row.data)) for row in stored if row.type != "empty"]
