"""What a repair does, read from its staged bytes. Nothing that the runner says about them is trusted."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from agentdebug.access.masking import mask
from agentdebug.config import aes_key
from agentdebug.errors import BadInput
from agentdebug.projects import Project
from checkpoints.doctor.errors import did_not_route
from checkpoints.history.decoding import Decoder, read_metadata
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Blob, Layout, Ref, StoredRows
from checkpoints.history.states import Difference
from checkpoints.history.steps import Step, Task
from checkpoints.history.summaries import question_line
from checkpoints.history.values import Value, classes_in, form_of, walk
from checkpoints.repairs.models import Repair, Staged
from checkpoints.sources.memory import MemoryRows
from checkpoints.threads.reading import change_json

ENDS = "Nothing will be due afterwards: this ends the thread."
_LANGGRAPH_MODULES = ("langgraph.types", "langgraph.checkpoint.serde.types")


@dataclass(frozen=True)
class Preview:
    difference: Difference
    before: Step
    after: Step
    rewound: Sequence[str] = ()
    stands_in_for: str = ""
    decided: Sequence[str] = ()

    def _finished(self, *, kept: bool) -> list[Task]:
        absorbed = str(self.after.header.metadata.get("agentdebug_absorbs", "")).split(",")
        known = [task for task in self.before.tasks if task.state == "finished"]
        return [task for task in known if (task.id in absorbed) == kept] if self._same_step else []

    @property
    def _same_step(self) -> bool:
        return self.after.header.parent_id == self.before.id

    @property
    def lost_work(self) -> list[str]:
        """Tasks that have finished, and whose results the thread would forget. It may run them again."""
        return [*self.rewound, *(task.name for task in self._finished(kept=False))]

    @property
    def overruled(self) -> list[tuple[str, str]]:
        """Pending results that give way to the repair's own values: each node, and the key."""
        left = {(task.name, write.channel) for task in self.after.tasks for write in task.output}
        written = [(task.name, write.channel) for task in self._finished(kept=True) for write in task.output]
        return [pair for pair in dict.fromkeys(written) if pair[1] in self.decided and pair not in left]

    @property
    def dropped_tasks(self) -> list[str]:
        """Those that had not finished, and would no longer be due."""
        unfinished = [task.name for task in self.before.tasks if task.planned and task.state != "finished"]
        return [name for name in dict.fromkeys(unfinished) if name not in (*self.after.next, self.stands_in_for)]

    @property
    def lost_questions(self) -> list[str]:
        kept = [question.value for question in self.after.open_questions]
        return [question_line(mask(q.value)) for q in self.before.open_questions if q.value not in kept]

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.before.next and not self.after.next:
            found.append(ENDS)
        if any(task.send_index is not None and task.state != "finished" for task in self.after.tasks):
            found.append(
                "A task that is due by Send keeps its own input. To change that, set the state as the node that"
                " sent it."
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

    def as_json(self) -> dict[str, Any]:
        return {
            "changes": [change_json(change) for change in self.difference.changes],
            "next_before": self.before.next,
            "next": self.after.next,
            "lost_work": self.lost_work,
            "dropped_tasks": self.dropped_tasks,
            "overruled": [{"node": node, "key": key} for node, key in self.overruled],
            "lost_questions": self.lost_questions,
            "warnings": self.warnings,
        }


def reader_of(repair: Repair, rows: StoredRows) -> Reader:
    decoder = Decoder(aes_key())
    return Reader(MemoryRows(repair.thread_id, cast(Layout, repair.layout), rows, decoder), decoder)


def preview(repair: Repair, base: StoredRows, staged: StoredRows) -> Preview:
    reader = reader_of(repair, base + staged)
    old, new = (Ref(repair.thread_id, repair.ns, id_) for id_ in (repair.replaced_id, repair.checkpoint_id))
    decided = [*repair.decided, *(edit["path"][0] for edit in repair.edits)]
    asked = repair.rehearsal.get("rewound", ()), repair.as_node, decided
    return Preview(reader.states.between(old, new), reader.step(old), reader.step(new), *asked)


def preview_of(repair: Repair) -> Preview | None:
    staged = Staged.objects.filter(repair=repair).first()
    return preview(repair, StoredRows.unpack(staged.base), StoredRows.unpack(staged.rows)) if staged else None


def check(repair: Repair, base: StoredRows, staged: StoredRows, project: Project | None = None) -> None:
    """The agent's code built these rows, and production will load them."""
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
    if unreadable := next((item for item in walk(new) if form_of(item) == "$opaque"), None):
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


def _defines(project: Project, module: str) -> bool:
    stem = f".{module}".replace(".", os.sep)
    return any(file.endswith((f"{stem}.py", f"{stem}{os.sep}__init__.py")) for file in project.files())


def _values(rows: StoredRows) -> list[Value]:
    decoder = Decoder(aes_key())
    stored: list[Any] = [*rows.checkpoints, *rows.blobs, *rows.writes]
    return [decoder.value(Blob(row.type, row.data)) for row in stored if row.type != "empty"]
