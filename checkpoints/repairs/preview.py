"""What a repair does, read from its staged bytes. Nothing that the runner says about them is trusted."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, cast

from agentdebug.access.masking import mask
from agentdebug.config import aes_key
from agentdebug.errors import BadInput
from checkpoints.history.decoding import Decoder, read_metadata
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Blob, Layout, Ref, StoredRows
from checkpoints.history.states import Difference
from checkpoints.history.steps import Step
from checkpoints.history.summaries import question_line
from checkpoints.history.values import Value, classes_in, form_of, walk
from checkpoints.repairs.models import Repair, Staged
from checkpoints.sources.memory import MemoryRows
from checkpoints.threads.reading import change_json

_LANGGRAPH_MODULES = ("langgraph.types", "langgraph.checkpoint.serde.types")


@dataclass(frozen=True)
class Preview:
    difference: Difference
    before: Step
    after: Step

    @property
    def lost_work(self) -> list[str]:
        """Finished tasks that would run again. Those that a rerouted step took into its state are not lost."""
        finished, kept = (
            Counter(t.name for t in step.tasks if t.state == "finished") for step in (self.before, self.after)
        )
        return [name for name in finished - kept if name in self.after.next]

    @property
    def lost_questions(self) -> list[str]:
        kept = [question.value for question in self.after.open_questions]
        return [question_line(mask(q.value)) for q in self.before.open_questions if q.value not in kept]

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.before.next and not self.after.next:
            found.append("Nothing will be due afterwards: this ends the thread.")
        if any(task.send_index is not None and task.state != "finished" for task in self.after.tasks):
            found.append(
                "A task that is due by Send keeps its own input. To change that, set the state as the node that"
                " sent it."
            )
        if any(task.answers and task.state != "finished" for task in self.before.tasks):
            found.append("Answers already given in this step were about the old state, and will be asked for again.")
        return found

    def as_json(self) -> dict[str, Any]:
        return {
            "changes": [change_json(change) for change in self.difference.changes],
            "next_before": self.before.next,
            "next": self.after.next,
            "lost_work": self.lost_work,
            "lost_questions": self.lost_questions,
            "warnings": self.warnings,
        }


def _reader(repair: Repair, rows: StoredRows) -> Reader:
    decoder = Decoder(aes_key())
    return Reader(MemoryRows(repair.thread_id, cast(Layout, repair.layout), rows, decoder), decoder)


def preview(repair: Repair, base: StoredRows, staged: StoredRows) -> Preview:
    reader = _reader(repair, base + staged)
    old, new = (Ref(repair.thread_id, "", id_) for id_ in (repair.head_id, repair.checkpoint_id))
    return Preview(reader.states.between(old, new), reader.step(old), reader.step(new))


def preview_of(repair: Repair) -> Preview | None:
    staged = Staged.objects.filter(repair=repair).first()
    return preview(repair, StoredRows.unpack(staged.base), StoredRows.unpack(staged.rows)) if staged else None


def check(repair: Repair, base: StoredRows, staged: StoredRows) -> None:
    """The agent's code built these rows, and production will load them."""
    places = [(row.ns, row.id, row.parent_id) for row in staged.checkpoints]
    known_blobs = {(row.ns, row.channel, row.version) for row in base.blobs}
    if (
        places != [("", repair.checkpoint_id, repair.head_id)]
        or any((row.ns, row.checkpoint_id) != ("", repair.checkpoint_id) for row in staged.writes)
        or any(row.ns or (row.ns, row.channel, row.version) in known_blobs for row in staged.blobs)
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
        if name not in typed and module not in _LANGGRAPH_MODULES:
            raise BadInput(f"The staged rows hold a {module}.{name}, which neither the thread nor the edit names.")
    clear = staged.types - {"empty", *(["json"] if repair.layout == "split" else [])}
    if any("+" in kind for kind in base.types) and not all("+" in kind for kind in clear):
        raise BadInput("The thread is encrypted, and the staged rows are not.")


def _values(rows: StoredRows) -> list[Value]:
    decoder = Decoder(aes_key())
    stored: list[Any] = [*rows.checkpoints, *rows.blobs, *rows.writes]
    return [decoder.value(Blob(row.type, row.data)) for row in stored if row.type != "empty"]
