"""Builds the tabs that show the selected step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.masking import mask
from agentdebug.sdk.tables import Operation
from agentdebug.web.filters import size, visible
from checkpoints.doctor.case import WRITE_BYTES, Case
from checkpoints.history.diffs import Change
from checkpoints.history.paths import MISSING, parse_path
from checkpoints.history.queries.blame import blame
from checkpoints.history.reader import Reader
from checkpoints.history.states import Difference, is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import NOT_LOADED, Ref, Write
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.threads import documents
from checkpoints.threads.debugger import causes, changes, conversation, tree
from checkpoints.threads.debugger.timeline import Row, makers, named, title_of
from checkpoints.threads.debugger.values import as_text
from checkpoints.threads.debugger.view import TABS, VALUE_TABS, View
from checkpoints.threads.registry import source_of
from ledger import operations

EAGER_BYTES = 2 * 2**20
_TASKS_SHOWN = 50
_REVISIONS_SHOWN = 50
_OPERATIONS_SHOWN = 100


@dataclass
class Detail:
    """Builds the context of one tab. Each name in `TABS` has a method here, such as `_changes`."""

    reader: Reader
    source: str
    user: User
    view: View
    row: Row
    parent: Step | None
    subgraphs: Subgraphs
    operations: Sequence[Operation]
    case: Callable[[], Case]

    @cached_property
    def ref(self) -> Ref:
        return self.row.step.header.ref

    @cached_property
    def max_bytes(self) -> int:
        return MAX_VALUE_BYTES if self.view.whole else EAGER_BYTES

    def frame(self) -> dict[str, Any]:
        tab = self.view.tab or ("tasks" if self.row.due else "changes")
        tabs = [
            (name, self.view.url(tab=name, path="", offset="", whole="")) for name in TABS if name not in VALUE_TABS
        ]
        tabs += [(tab, self.view.url())] * (tab in VALUE_TABS)
        return {"row": self.row, "tab": tab, "tabs": tabs, "panel": f"threads/tabs/_{tab}.html"}

    def context(self) -> dict[str, Any]:
        frame = self.frame()
        return {**frame, "load_whole": self.view.url(whole=1), **getattr(self, f"_{frame['tab']}")()}

    def _changes(self) -> dict[str, Any]:
        form = {"compared": self.view.against or self.view.other}
        form["with_parent"] = self.view.url(against="", other="", other_source="", offset="")
        if self.row.due and not form["compared"]:
            return {"tasks_url": self.view.url(tab="tasks"), "before_url": self.view.url(due="", tab="changes")}
        try:
            difference, against = self._difference()
        except (BadInput, NotFound) as problem:
            return {**form, "problem": problem}
        shown = difference.changes[self.view.offset : self.view.offset + changes.CHANGES_SHOWN]
        rest = len(difference.changes) - self.view.offset - len(shown)
        return {
            "cards": changes.cards(shown, self.view.only("ns", "at", "start", "filter", "q"), difference.lengths),
            "against": against,
            **form,
            "unchanged": [documents.label_of((key,)) for key in difference.unchanged],
            "caveats": difference.caveats.items(),
            "withheld": [(key, size(count)) for key, count in difference.withheld.items()],
            "more": rest > 0 and {"count": rest, "url": self.view.url(offset=self.view.offset + len(shown))},
        }

    def _difference(self) -> tuple[Difference, str]:
        view, states = self.view, self.reader.states
        if view.other:
            name = view.other_source or self.source
            with source_of(name, view.other).read() as other:
                ref = other.locate(view.other, view.against) if view.against else other.head(view.other).header.ref
                old = other.states.at(ref)
            note_read(self.user, name, view.other)
            return changes.across_threads(old, states.at(self.ref)), f"thread {visible(view.other)}"
        if view.against:
            header = self.reader.header(self._named_step(view.against.strip()))
            return states.between(header.ref, self.ref, self.max_bytes), f"step {header.step}"
        if self.parent:
            return states.between(self.parent.header.ref, self.ref, self.max_bytes), "the step before"
        missing = "nothing, as the step before is gone" if self.row.step.header.parent_id else "an empty state"
        return states.between(None, self.ref, self.max_bytes), missing

    def _named_step(self, text: str) -> Ref:
        """Finds a checkpoint by its id or by its step's number, which may be that of an abandoned step."""
        if not text.removeprefix("-").isdecimal() or len(text) > 9:
            return self.reader.locate(self.ref.thread_id, text)
        with suppress(NotFound):
            return self.reader.locate(self.ref.thread_id, text, self.ref.ns)
        start = None
        while headers := self.reader.rows.window(*self.ref[:2], start, 1000)[start is not None :]:
            for header in headers:
                if header.step == int(text):
                    return header.ref
            start = headers[-1].ref.id
        raise NotFound(f"This thread has no step {text}.")

    def _conversation(self) -> dict[str, Any]:
        state = self.reader.states.at(self.ref, max_bytes=4 * self.max_bytes)
        return {
            "conversations": conversation.conversations(
                state, self.view.but(tab="conversation"), self.operations, self.view.offset
            ),
            "withheld": [(key, size(count)) for key, count in state.sizes.items() if count > 4 * self.max_bytes],
            "unreadable": state.unreadable,
        }

    def _state(self) -> dict[str, Any]:
        if not self.view.path:
            return {"branch": tree.roots(self.reader, self.ref, self.view)}
        path = parse_path(self.view.path)
        found = tree.branch(self.reader, self.ref, path, self.view, 0)
        return {
            "branch": found,
            "caveat": self.reader.states.at(self.ref, [str(path[0])], 0).caveats.get(str(path[0])),
            "path": self.view.path,
            "whole_state": self.view.url(path=""),
            "history": self.view.url(tab="history"),
            "origin": self.view.url(tab="origin"),
            "edit": self.view.edit(self.view.path),
        }

    def _why(self) -> dict[str, Any]:
        return causes.why(source_of(self.source, self.view.id), self.case(), self.operations, self.view, self.user)

    def _origin(self) -> dict[str, Any]:
        if not self.view.path:
            raise BadInput("The origin tab shows one value. Name it in the address, as in &path=refund.cents.")
        return {**causes.origin(self.case(), self.ref, self.view), "edit": self.view.edit(self.view.path)}

    def _history(self) -> dict[str, Any]:
        if not self.view.path:
            raise BadInput("The history tab shows one value. Name it in the address, as in &path=refund.cents.")
        path = parse_path(self.view.path)
        revisions = blame(self.reader, self.ref, path, _REVISIONS_SHOWN + 1)
        caveat = self.reader.states.at(self.ref, [str(path[0])], 0).caveats.get(str(path[0]))
        found = []
        for revision in revisions[:_REVISIONS_SHOWN]:
            kind: Any = "added" if revision.old is MISSING else "removed" if revision.new is MISSING else "changed"
            who = named(Task("", node) for node in revision.nodes) or title_of(Step(revision.header, []), None)
            lines = changes.lines(Change(kind, path, revision.old, revision.new), None)
            found.append(
                {"step": revision.header.step, "who": who, "url": self.view.to(revision.header.ref), "lines": lines}
            )
        last = revisions[-1].header.ref if len(revisions) > _REVISIONS_SHOWN else None
        return {
            "path": self.view.path,
            "caveat": caveat,
            "revisions": found,
            "origin": self.view.url(tab="origin"),
            "earlier": last and self.view.to(last, tab="history", path=self.view.path),
        }

    def _tasks(self) -> dict[str, Any]:
        step = self.row.step
        sections = [("Run from this checkpoint", step, step.tasks)]
        if self.parent and not self.row.due:
            sections.insert(0, ("Made this checkpoint", self.parent, makers(step, self.parent)))
        window = slice(self.view.offset, self.view.offset + _TASKS_SHOWN)
        more = max(len(tasks) for _, _, tasks in sections) > window.stop
        return {
            "sections": [
                (title, [self._task(origin, task) for task in tasks[window]])
                for title, origin, tasks in sections
                if tasks
            ],
            "loose": self._writes(step.loose_writes),
            "more": more and self.view.url(offset=window.stop),
        }

    def _task(self, step: Step, task: Task) -> dict[str, Any]:
        return {
            "name": named([task]),
            "id": task.id,
            "state": task.state,
            "send_index": task.send_index,
            "error": as_text(task.error_text)[0].removeprefix('"').removesuffix('"'),
            "handled": task.handled,
            "questions": [{"id": question.id, "text": as_text(question.value)[0]} for question in task.questions],
            "earlier_answers": [as_text(answer)[0] for answer in task.earlier_answers],
            "answers": [as_text(answer)[0] for answer in task.answers[len(task.earlier_answers) :]],
            "writes": self._writes(
                [write for write in task.output if is_state(write.channel) or write.channel == "__return__"]
            ),
            "routes": [
                write.channel.rpartition(":")[2] for write in task.output if write.channel.startswith("branch:")
            ],
            "subgraphs": [self.view.only().url(ns=ns) for ns in self.subgraphs.of(step, task)[:20]],
        }

    def _writes(self, writes: Sequence[Write]) -> list[tuple[str, str]]:
        def text(write: Write) -> str:
            if write.blob.type == NOT_LOADED or write.blob.size > WRITE_BYTES:
                return size(write.blob.size)
            return as_text(self.reader.decoder.value(write.blob), (write.channel,))[0]

        return [(documents.label_of((write.channel,)), text(write)) for write in writes[:30]]

    def _operations(self) -> dict[str, Any]:
        here = self.ref.id if self.row.due else self.row.step.header.parent_id
        listed = self.operations
        if len(listed) > _OPERATIONS_SHOWN:  # a workflow can have thousands
            listed = sorted(listed, key=lambda op: (op.checkpoint_id != here, op.settled))
        end = self.view.offset + _OPERATIONS_SHOWN
        return {
            "operations": [
                {**operations.describe(self.source, op), "here": op.checkpoint_id == here}
                for op in listed[self.view.offset : end]
            ],
            "more": len(listed) > end and {"count": len(listed) - end, "url": self.view.url(offset=end)},
        }

    def _raw(self) -> dict[str, Any]:
        header = self.row.step.header
        (body,) = self.reader.rows.bodies([self.ref])
        place = {"thread_id": self.ref.thread_id, "checkpoint_ns": self.ref.ns, "checkpoint_id": self.ref.id}
        writes = self.reader.rows.writes([self.ref], 0).get(self.ref, [])[:200]
        stored = {
            "parent_checkpoint_id": header.parent_id,
            "format": body.format,
            "ts": body.created_at,
            "metadata": header.metadata,
            "channel_versions": [[*pair] for pair in body.versions.items()],
            "writes": [f"{w.task_id} {w.idx} {w.channel} ({w.blob.size:,} bytes)" for w in writes],
        }
        return {"raw": {**place, **mask(stored)}}
