"""The slower passes, which open a thread's state: its words for search, and its problems for the inbox."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.db import connection, transaction

from agentdebug.core.priority import give_way
from agentdebug.masking import mask, mask_text
from checkpoints.doctor.case import Entry
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.doctor.stalls import next_look
from checkpoints.history.messages import messages_in, text_of
from checkpoints.history.queries.summaries import question_line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.states import State
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Value, form_of, is_message
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.threads import secrets
from checkpoints.threads.examination import cases
from checkpoints.threads.index import groups, words
from checkpoints.threads.index.heads import AT_ONCE
from checkpoints.threads.models import IndexedThread, SourceIndex

MAX_INDEXED_BYTES = 2 * 2**20  # of one state key
_TEXT_BATCH, _EXAMINE_BATCH = 250, 250
_VERSION = ("id", "head_id", "all_checkpoints", "all_writes")
_SAID = ("$message", "id", "name", "content", "tool_calls", "artifact")
_NO_TEXT = ("$bytes", "$masked", "$opaque", "$ndarray")


def index_text(index: SourceIndex, catalogue: Catalogue, reader: Reader, seconds: float) -> bool:
    """Indexes the words of the threads that are due, for about `seconds`. Returns whether any thread was due."""
    due = IndexedThread.objects.filter(index=index, text_due=True).order_by("-updated_at")
    threads = {thread.thread_id: thread for thread in due[: min(_TEXT_BATCH, catalogue.threads_at_once)]}
    steps = reader.steps(reader.rows.headers([Ref(t.thread_id, "", t.head_id) for t in threads.values()]))
    until = time.monotonic() + seconds  # fetching them is not wasted by stopping at once
    found: dict[int, list[str]] = {}
    for thread in threads.values():
        thread.text_due, thread.summary = False, ""
    for step, state in reader.with_states(steps, None, MAX_INDEXED_BYTES):
        give_way()
        thread = threads[step.header.ref.thread_id]
        found[thread.pk] = [*words.words_in(mask_text(thread.thread_id))]
        with secrets.hiding(reader, index.key, thread.thread_id):
            found[thread.pk] += _labels(step)
            if not reader.decoder.met_encryption:
                text, thread.summary = _text_of(step, state)
                found[thread.pk] += words.words_in(text)
        if time.monotonic() > until:
            break
    else:
        found = {thread.pk: found.get(thread.pk, []) for thread in threads.values()}  # some heads may be gone
    with transaction.atomic():
        done = save([thread for thread in threads.values() if thread.pk in found], "text_due", "summary")
        words.store({thread.pk: found[thread.pk] for thread in done})
    return bool(threads)


def _text_of(step: Step, state: State) -> tuple[str, str]:
    """Returns the thread's searchable text, and its line in the list."""
    errors = [task.error_text for task in step.tasks]
    questions = [question.value for question in step.open_questions]
    shown = mask([errors, questions, step.next, {key: _said(part) for key, part in state.channels.items()}])
    return "\n".join(_texts(shown)), shortened(_summary(shown[0], shown[1], State(shown[3])), 160)


def save(threads: Sequence[IndexedThread], *names: str) -> list[IndexedThread]:
    """Stores these fields and returns the saved threads. A thread that moved since it was read stays due."""
    fields: list[Any] = [IndexedThread._meta.get_field(name) for name in (*names, *_VERSION)]
    assigned, same = (
        separator.join(f"{name} = %s" for name in part) for separator, part in ((", ", names), (" AND ", _VERSION))
    )
    saved = []
    with connection.cursor() as cursor:  # building a query for each row would take longer than reading its thread
        for thread in threads:
            values = [field.get_prep_value(getattr(thread, field.name)) for field in fields]
            cursor.execute(f"UPDATE {IndexedThread._meta.db_table} SET {assigned} WHERE {same}", values)
            saved += [thread] * cursor.rowcount
    return saved


def _labels(step: Step) -> Iterator[str]:
    return (words.label(name, value) for name, value in words.labels_in(mask(step.header.metadata)).items())


def _said(value: Value) -> Value:
    """Strips messages of their metadata, which need not be masked only to be left out."""
    if type(value) is list:
        return [{key: item[key] for key in _SAID if key in item} if is_message(item) else item for item in value]
    return value


def _texts(value: Value) -> Iterator[str]:
    stack = [value]
    while stack:
        item = stack.pop()
        if type(item) is list:
            stack += item  # the newest items come first, in case there is too much
        elif type(item) is dict:
            form = form_of(item)
            if form == "$message":
                stack += [item.get(key) for key in _SAID[1:]]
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


def examine(
    index: SourceIndex,
    catalogue: Catalogue,
    reader: Reader,
    ledger: Callable[[list[str]], dict[str, list[Entry]]],
    seconds: float,
) -> bool:
    """Runs the doctor on the threads that are due, for about `seconds`. Returns whether any thread was due.

    Finished threads wait until search works.
    """
    known = IndexedThread.objects.filter(index=index)
    due = known.filter(examine_at__lte=time.time()).order_by("examine_at", "-updated_at")
    if known.filter(text_due=True)[_TEXT_BATCH:].exists():
        due = due.filter(examine_at=AT_ONCE)
    threads = {thread.thread_id: thread for thread in due[: min(_EXAMINE_BATCH, catalogue.threads_at_once)]}
    problems: dict[IndexedThread, Sequence[Finding]] = {}
    recorded = ledger(list(threads)) if threads else {}
    until = 0.0
    for case in cases(catalogue, reader, list(threads)):
        until = until or time.monotonic() + seconds
        give_way()
        thread = threads[case.thread_id]
        case.operations, case.code = recorded[thread.thread_id], report_on(thread)
        with secrets.hiding(reader, index.key, thread.thread_id):
            findings = diagnose(case)
        found = [finding for finding in findings if finding.severity == "problem"]
        thread.undecodable = any(finding.check == "unreadable" for finding in findings)
        problems[thread] = [f.without_text() for f in found] if reader.decoder.met_encryption else found
        thread.examine_at, thread.problems = next_look(case), len(found)
        if time.monotonic() > until:
            break
    else:
        for gone in set(threads.values()) - problems.keys():
            problems[gone], gone.examine_at, gone.problems = [], None, 0
    with transaction.atomic():
        saved = save(list(problems), "examine_at", "problems", "undecodable")
        groups.record(index, {thread: problems[thread] for thread in saved})
    return bool(problems)


def report_on(thread: IndexedThread) -> dict[str, Value] | None:
    """Returns what today's code made of the thread, or None if that report is about an earlier head."""
    report: dict[str, Value] | None = thread.code_report
    return report if report and report["head_id"] == thread.head_id else None
