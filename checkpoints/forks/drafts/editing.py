"""Adds what a person edits to their draft. A draft has one step to start from, which moves so that all of it fits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.core import encryption
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.masking import mask, under_secret
from checkpoints.forks.drafts import change_lists, elsewhere, lifecycle
from checkpoints.forks.drafts.masked_text import restored
from checkpoints.forks.inputs import fakes
from checkpoints.forks.lifecycle import Experiment
from checkpoints.forks.models import Draft
from checkpoints.history.diffs import Change, apply
from checkpoints.history.messages import as_message, calls_of, messages_in, text_of
from checkpoints.history.paths import MISSING, format_path, lookup, parse_path
from checkpoints.history.queries.blame import blame
from checkpoints.history.reader import Reader
from checkpoints.history.states import State
from checkpoints.history.storage.rows import Header, Ref
from checkpoints.history.values import Path, Value, fields_of
from checkpoints.sources.temporal import logs as temporal_logs
from checkpoints.threads import edits, names
from checkpoints.threads.documents import label_of
from checkpoints.threads.registry import source_of

MAX_OFFERS = 20


@contextmanager
def opened(draft: Draft) -> Iterator["Editing"]:
    with source_of(*draft.copied_from).read() as reader:
        note_read(draft.user, *draft.copied_from)
        yield Editing(draft, reader)


def with_replies(asked: Experiment, source: str, thread_id: str, replies: Mapping[str, Value], by: User) -> Experiment:
    """Adds written replies, each under the path of the message that it replaces in the thread's latest state.

    Unless a start is asked for, the fork starts before the first of them.
    """
    with opened(draft := lifecycle.empty(source, thread_id, by)) as editing:
        for path, reply in replies.items():
            said = editing.reply_at(editing.locate(""), parse_path(path))[0]
            editing.answer(said, {"content": reply} if type(reply) is str else reply)
    return replace(asked, at=asked.at or draft.checkpoint_id, replies=draft.replies)


class Editing:
    """A draft, with its thread open for reading. Its methods change the draft in memory, and `save` stores it."""

    def __init__(self, draft: Draft, reader: Reader) -> None:
        self.draft, self.reader = draft, reader
        self._state_at: Callable[[Ref], State] = cache(lambda ref: reader.states.at(reader.header(ref).ref))

    @property
    def start(self) -> Ref:
        return lifecycle.start_of(self.draft)

    @property
    def state(self) -> State:
        state, changes = self._state_at(self.start), lifecycle.changes_of(self.draft)
        if not change_lists.fit(changes, state.channels, state.channels):
            raise Conflict("The values that your draft edits can no longer be read at its step. Discard the draft.")
        return state

    @property
    def changes(self) -> list[Change]:
        """Returns the draft's changes, each with the value that it replaces."""
        return list(change_lists.with_old_values(self.state.channels, lifecycle.changes_of(self.draft)))

    @property
    def edited(self) -> Value:
        return apply(self.state.channels, lifecycle.changes_of(self.draft))

    def locate(self, at: str) -> Ref:
        thread_id = self.start.thread_id
        return self.reader.locate(thread_id, at) if at else self.reader.head(thread_id).header.ref

    def save(self) -> None:
        if self.reader.decoder.met_encryption:
            self.draft.encrypted_with = encryption.key_id()
        lifecycle.store(self.draft)

    def fits_at(self, ref: Ref) -> bool:
        if not self.draft.edits or ref == self.start:
            return True
        return ref.ns == self.draft.ns and change_lists.fit(
            lifecycle.changes_of(self.draft), self.state.channels, self._state_at(ref).channels
        )

    def _move(self, ref: Ref, will_do: Callable[[Ref], bool], what: str) -> None:
        """Moves the start to the earlier of itself and `ref`, or else to the later, if the new part `will_do` there."""
        draft = self.draft
        starts = [ref]
        if draft.edits or draft.fakes or draft.replies:
            starts = sorted({ref, self.start}, key=lambda each: each.id)
        if draft.fakes or draft.replies:  # from a later step, their calls would not be made
            starts = [each for each in starts if each.id <= draft.checkpoint_id]
        found = next((each for each in starts if will_do(each) and self.fits_at(each)), None)
        if found is None:
            raise Conflict(
                f"A draft starts from one step, and yours starts from step {self.reader.header(self.start).step}."
                f" {what} Run the draft and edit its fork, or discard the draft."
            )
        draft.ns, draft.checkpoint_id = found.ns, found.id

    def _shown_at(self, ref: Ref, path: Path) -> Value:
        if (value := lookup(self._state_at(ref).channels, path)) is MISSING:
            raise NotFound(f"The state has no {label_of(path)} at this step.")
        return value

    def reach(self, ref: Ref, path: Path) -> Path:
        """Makes the draft ready to edit a value that is shown at `ref`. Returns the value's path in the draft."""
        self._shown_at(ref, path)
        seen = self._state_at(ref).channels
        self._move(
            ref,
            lambda each: each.ns == ref.ns and change_lists.is_alike(path, seen, self._state_at(each).channels),
            f"`{label_of(path)}` is not the same there.",
        )
        if (now := change_lists.moved(path, self.state.channels, lifecycle.changes_of(self.draft))) is None:
            raise Conflict(f"Your draft removes `{label_of(path)}`. Undo that first.")
        return now

    def set(self, path: Path, new: Value, *, new_names: bool) -> None:
        made = self._edit(values={format_path(path): restored(lookup(self.edited, path), new, path)})
        if not new_names:
            names.refuse_new_keys(self.edited, made)
        self._add(made)

    def remove(self, path: Path) -> None:
        self._add(self._edit(values={}, remove=[format_path(path)]))

    def _edit(self, **typed: Any) -> list[Change]:
        earlier = lifecycle.changes_of(self.draft)
        return edits.as_changes(edits.edits_for(self.state, first=earlier, **typed))[len(earlier) :]

    def _add(self, changes: list[Change]) -> None:
        lifecycle.set_changes(self.draft, change_lists.tidied(self.state, lifecycle.changes_of(self.draft) + changes))

    def undo(self, number: int) -> None:
        rest = change_lists.without(self.state.channels, lifecycle.changes_of(self.draft), number)
        lifecycle.set_changes(self.draft, change_lists.tidied(self.state, rest))

    def offers(self) -> list[Change]:
        found = elsewhere.offers(self.edited, self.changes)
        return list(islice((offer for offer in found if not self.why_fixed(offer.path)), MAX_OFFERS))

    def why_fixed(self, path: Path) -> str | None:
        """Returns why a value follows from others and cannot be edited, or None if it can."""
        return temporal_logs.why_fixed(str(path[0])) if self.reader.rows.layout == "temporal" else None

    def take_offers(self, numbers: slice) -> None:
        self._add(self.offers()[numbers])

    def _message(self, ref: Ref, path: Path) -> Value:
        if under_secret(path) or not (message := as_message(self._shown_at(ref, path), loosely=False)):
            raise BadInput(f"{label_of(path)} is no message.")
        return message

    def _arrival(self, ref: Ref, path: Path) -> Header:
        """Returns the step that added a message."""
        return blame(self.reader, ref, path)[
            -1 if type(lookup(self._shown_at(ref, path), ("id",))) is str else 0
        ].header

    def _run_again(self, made: Header, what: str) -> None:
        """Moves the start to where the task that made a step runs again."""
        parents = self.reader.steps(self.reader.rows.headers([made.ref._replace(id=made.parent_id or "")]))
        if made.source != "loop" or not (parents and parents[0].next):
            raise Conflict(f"No stored step made {what}, so it cannot be made again. Edit the message instead.")
        before = parents[0].header.ref
        self._move(before, lambda each: each.id <= before.id, f"Its edits do not fit the step that made {what}.")

    def call_at(self, ref: Ref, path: Path) -> tuple[Value, Value | None]:
        """Makes the draft ready to fake a call. Returns the call as the draft has it, and its recorded result."""
        calls = calls_of(self._message(ref, path[:-2])) if path[-2:-1] == ("tool_calls",) else ()
        if (call := lookup(list(calls), path[-1:])) is MISSING:
            raise BadInput(f"{label_of(path)} is no tool call.")
        result = None
        for holder in dict.fromkeys((ref, self.reader.head(ref.thread_id, ref.ns).header.ref)):
            if found := self._result_in(holder, path[:-2], call):
                result = self._message(holder, found)
                self._run_again(self._arrival(holder, found), "this call's result")
                break
        else:
            self._move(ref, lambda each: each.id <= ref.id, "Its edits do not fit the step of this call.")
        drafted = (item for message in self._messages(self.edited, path) for item in calls_of(message))
        return next((item for item in drafted if item["id"] == call["id"] and item["id"]), call), result

    def _messages(self, state: Value, path: Path) -> list[Value]:
        return messages_in(str(path[0]), lookup(state, path[:1])) or []

    def _result_in(self, ref: Ref, asker: Path, call: Value) -> Path | None:
        messages = self._messages(self._state_at(ref).channels, asker)
        # Some providers give the same ids in each reply, so a result counts only after its call.
        asked = [n for n, message in enumerate(messages) if call in calls_of(message)]
        first = int(asker[-1]) if asker[-1] in asked else min(asked, default=len(messages))
        later = (n for n in range(first, len(messages)) if messages[n].get("tool_call_id", MISSING) == call["id"])
        return next(((asker[0], n) for n in later), None)

    def has_other_calls(self, ref: Ref, path: Path, tool: str) -> bool:
        state = self._state_at(self.reader.head(ref.thread_id, ref.ns).header.ref).channels
        return sum(call["name"] == tool for message in self._messages(state, path) for call in calls_of(message)) > 1

    def fake(self, call: Value, gives: Value, *, only_these_arguments: bool) -> None:
        when = (fields_of(call["args"]) or {}) if only_these_arguments else {}
        self.draft.fakes = fakes.with_case(self.draft.fakes, str(call["name"]), {str(k): when[k] for k in when}, gives)

    def reply_at(self, ref: Ref, path: Path) -> tuple[dict[str, Any], Value]:
        """Makes the draft ready to replace a model's reply. Returns what names the reply, and its text and calls."""
        if (message := self._message(ref, path))["$message"] != "ai":
            raise BadInput(f"{label_of(path)} is no reply of a model.")
        made = self._arrival(ref, path)
        self._run_again(made, "this reply")
        said = {"step": made.step, "text": text_of(message), "calls": [call["id"] for call in calls_of(message)]}
        calls = [{"name": call["name"], "args": call["args"]} for call in calls_of(message)]
        written = next((reply["answer"] for reply in self.draft.replies if reply["replaces"] == said), None)
        return said, {"role": "assistant", **(written or {"content": said["text"], "tool_calls": calls})}

    def answer(self, said: dict[str, Any], reply: Value) -> None:
        edits.must_be_well_formed(reply, "The reply")
        if type(reply) is not dict or type(reply.get("content", "")) is not str:
            raise BadInput('Write the reply as {"content": "text", "tool_calls": []}.')
        answer = {"content": reply.get("content", ""), "tool_calls": reply.get("tool_calls", [])}
        fakes.check_calls(answer["tool_calls"])
        others = [each for each in self.draft.replies if each["replaces"] != said]
        self.draft.replies = [*others, {"replaces": said, "answer": answer}]

    def starts(self) -> list[tuple[Header, str]]:
        """Returns the steps that a fork could start from, each with the reason. The best one comes first."""
        step = self.reader.step(self.start)
        found = [(step.header, "" if step.next else "where nothing is left to run")]
        paths = [change.path for change in self.changes[:5] if change.kind != "added"]
        written = [revision.header for path in paths for revision in blame(self.reader, self.start, path, 1)]
        first = max(written, key=lambda header: header.step or 0, default=step.header)
        if first.ref != self.start and self.fits_at(first.ref):
            found.insert(bool(step.next), (first, "where the value was written"))
        return found

    def repair_at(self, at: str) -> Ref:
        """Returns the step that a repair would change: the one named, or else the latest if the edits fit there."""
        if not self.draft.edits:
            raise BadInput("The draft edits no value. Fakes and written replies are only for the sandbox.")
        latest = self.reader.head(self.start.thread_id, self.draft.ns).header.ref
        return self.checked(self.locate(at)) if at else latest if self.fits_at(latest) else self.start

    def checked(self, ref: Ref) -> Ref:
        if not self.fits_at(ref):
            raise Conflict(f"The draft's edits do not fit step {self.reader.header(ref).step}.")
        return ref

    def shown(self, path: Path) -> Value:
        return mask(lookup(self.edited, path), path)
