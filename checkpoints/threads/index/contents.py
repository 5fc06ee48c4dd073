"""The slower passes, which open a thread's state: its words for search, and its problems for the inbox."""

import json
import time
from collections.abc import Iterator, Sequence

from django.db import transaction

from agentdebug.access.masking import mask, mask_text
from checkpoints.doctor.case import Case, OpenOperation
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.doctor.stalls import next_look
from checkpoints.history.messages import messages_in, text_of
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Ref
from checkpoints.history.states import State
from checkpoints.history.steps import Step
from checkpoints.history.summaries import question_line, shortened
from checkpoints.history.values import Value, form_of
from checkpoints.threads.index import groups, words
from checkpoints.threads.models import IndexedThread, SourceIndex

MAX_INDEXED_BYTES = 2 * 2**20  # of one state key
_TEXT_BATCH, _EXAMINE_BATCH = 200, 100
_NO_TEXT = ("$bytes", "$masked", "$opaque", "$ndarray")


def index_text(index: SourceIndex, reader: Reader, until: float) -> bool:
    """Whether there was any to do."""
    due = IndexedThread.objects.filter(index=index, text_due=True).order_by("-updated_at")
    threads = {thread.thread_id: thread for thread in due[:_TEXT_BATCH]}
    steps = reader.steps(reader.rows.headers([Ref(t.thread_id, "", t.head_id) for t in threads.values()]))
    found: dict[int, list[str]] = {}
    for step, state in reader.with_states(steps, None, MAX_INDEXED_BYTES):
        thread = threads[step.header.ref.thread_id]
        found[thread.pk] = [*words.words_in(mask_text(thread.thread_id)), *_labels(step)]
        thread.summary = ""
        if not reader.decoder.met_encryption:
            errors = [task.error_text for task in step.tasks]
            questions = [question.value for question in step.open_questions]
            shown = mask([errors, questions, step.next, state.channels])
            found[thread.pk] += words.words_in("\n".join(_texts(shown)))
            thread.summary = shortened(_summary(shown[0], shown[1], State(shown[3])), 160)
        if time.monotonic() > until:
            break
    else:
        found = {thread.pk: found.get(thread.pk, []) for thread in threads.values()}  # some heads may be gone
    with transaction.atomic():
        done = [t for t in threads.values() if t.pk in found and unchanged(t, text_due=False, summary=t.summary)]
        words.store({thread.pk: found[thread.pk] for thread in done})
    return bool(threads)


def unchanged(thread: IndexedThread, **changes: object) -> bool:
    """Updates the row unless its thread has moved since it was read, in which case it stays due."""
    same = {"head_id": thread.head_id, "all_checkpoints": thread.all_checkpoints, "all_writes": thread.all_writes}
    return bool(IndexedThread.objects.filter(pk=thread.pk, **same).update(**changes))


def _labels(step: Step) -> Iterator[str]:
    for name, value in mask(step.header.metadata).items():
        if type(value) is str:
            yield words.label(name, value)
        elif value is None or type(value) in (int, float, bool):
            yield words.label(name, json.dumps(value))


def _texts(value: Value) -> Iterator[str]:
    stack = [value]
    while stack:
        item = stack.pop()
        if type(item) is list:
            stack += item  # the newest items come first, in case there is too much
        elif type(item) is dict:
            form = form_of(item)
            if form == "$message":
                stack += [item.get(key) for key in ("id", "name", "content", "tool_calls", "artifact")]
            elif form not in _NO_TEXT:
                stack += item.values()
        elif type(item) in (str, int, float):
            yield str(item)


def _summary(errors: list[str], questions: list[Value], state: State) -> str:
    if error := next(filter(None, errors), None):
        return error
    if questions:
        return question_line(questions[0])
    for message in reversed(messages_in("messages", state.channels.get("messages")) or []):
        if message["$message"] == "human":
            return f"“{text_of(message)}”"
    return ""


def examine(index: SourceIndex, reader: Reader, unknown: dict[str, list[OpenOperation]], until: float) -> bool:
    """Whether there was any to do."""
    due = IndexedThread.objects.filter(index=index, examine_at__lte=time.time()).order_by("examine_at", "-updated_at")
    problems: dict[IndexedThread, Sequence[Finding]] = {}
    for thread in due[:_EXAMINE_BATCH]:
        problems[thread], thread.examine_at = [], None
        if extent := reader.rows.extent(thread.thread_id, ""):
            fresh = Reader(reader.rows, reader.decoder)  # a reader remembers what it rebuilt
            case = Case(fresh, thread.thread_id, mask, unknown.get(thread.thread_id, ()), report_on(thread), extent)
            found = [finding for finding in diagnose(case) if finding.severity == "problem"]
            problems[thread] = [f.without_text() for f in found] if reader.decoder.met_encryption else found
            thread.examine_at = next_look(case)
        if time.monotonic() > until:
            break
    with transaction.atomic():
        current = {
            t: found for t, found in problems.items() if unchanged(t, examine_at=t.examine_at, problems=len(found))
        }
        groups.record(index, current)
    return bool(problems)


def report_on(thread: IndexedThread) -> dict[str, Value] | None:
    """What today's code made of the thread, unless that was about an earlier head."""
    report: dict[str, Value] | None = thread.code_report
    return report if report and report["head_id"] == thread.head_id else None
