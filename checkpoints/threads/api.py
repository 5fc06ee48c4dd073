"""The API's routes for sources, the inbox and the reading of threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Query, Router, Status
from pydantic import Field

from agentdebug.access import places, visibility
from agentdebug.access.reads import note_read
from agentdebug.access.roles import require, requires, user_of
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_time
from agentdebug.masking import mask
from agentdebug.sdk.tables import Operation
from agentdebug.web.schemas import Limit, Offset
from checkpoints.doctor.case import Case
from checkpoints.history.paths import parse_path
from checkpoints.history.queries.search import search
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref
from checkpoints.sources.base.protocols import Source
from checkpoints.sources.stores import Store
from checkpoints.threads import documents, examination, inbox, marks, schemas, secrets
from checkpoints.threads.debugger import changes, findings, tree
from checkpoints.threads.index import contents, heads, profiles, thread_list
from checkpoints.threads.index.selection import Selection
from checkpoints.threads.registry import source_of, store_named
from checkpoints.threads.usage import totals

router = Router(tags=["threads"])


@contextmanager
def opened(request: HttpRequest, source: str, thread_id: str, reveal: bool = False, **what: str) -> Iterator[Reader]:
    """Opens a thread for an audited read. `what` tells the audit log which part a reveal showed."""
    require(user_of(request), "viewer", "read this thread", places.Place(source, thread_id))
    store = source_of(source, thread_id)
    key = store.identity if isinstance(store, Store) else ""
    with (
        store.read() as reader,
        secrets.found_by(source, thread_id, partial(secrets.of_thread, reader, key, thread_id)),
    ):
        reader.head(thread_id)
        note_read(user_of(request), source, thread_id, reveal=reveal, **what)
        yield reader


def case_of(source: Source, reader: Reader, thread_id: str) -> tuple[Case, list[Operation]]:
    """Returns a thread's case, with what the index knows of today's code, and the thread's operations."""
    recorded, entries = examination.ledger_of(source, thread_id)
    case = Case(reader, thread_id, mask, entries)
    if isinstance(source, Store) and (row := heads.row_for(source, case.head, case.extent.checkpoints)):
        case.code = contents.report_on(row)
    return case, recorded


def _ref(reader: Reader, thread_id: str, at: str) -> Ref:
    return reader.locate(thread_id, at) if at else reader.head(thread_id).header.ref


@router.get("/sources", response=list[schemas.SourceReply])
@requires("viewer", on=places.anywhere)
def list_sources(request: HttpRequest) -> list[schemas.SourceReply]:
    """Lists the sources that you may see. Each says whether it is down, and how far its index has got."""
    user = user_of(request)
    return [schemas.SourceReply.of(inbox.standing(name, user)) for name in visibility.sources(user, in_part=True)]


@router.get("/inbox", response=schemas.InboxReply, exclude_unset=True)
@requires("viewer", on=places.anywhere)
def list_groups(request: HttpRequest, muted: bool = False, trend: str = "hours") -> dict[str, Any]:
    """Returns the totals and the groups of problems and of notes. `trend` is hours or days."""
    sources = inbox.standings(user_of(request))
    groups, notes = (inbox.groups(sources, kind, muted=muted, trend=trend) for kind in ("problem", "note"))
    return {"totals": inbox.totals(sources), "groups": groups, "notes": notes}


@router.post("/inbox/{int:group_id}/mute", response=schemas.InboxMuteReply)
@requires("operator", on=places.anywhere)
def mute_group(request: HttpRequest, group_id: int, body: schemas.InboxMute) -> dict[str, Any]:
    """Mutes or unmutes a group. A muted group comes back when it grows."""
    inbox.mute(group_id, body.muted, by=user_of(request))
    return {"id": group_id, "muted": body.muted}


@router.get("/sources/{source}/threads", response=schemas.ThreadListReply)
@requires("viewer", on=places.anywhere)
def list_threads(
    request: HttpRequest,
    source: str,
    status: str = "",
    graph: str = "",
    node: str = "",
    metadata: Query[list[str]] = [],  # noqa: B006
    since: str = "",
    until: str = "",
    q: str = "",
    group: Offset = 0,
    sort: str = "newest",
    ran: str = "",
    tool: str = "",
    argument: Query[list[str]] = [],  # noqa: B006
    check: str = "",
    mark: str = "",
    after: str = "",
    limit: Limit = 50,
    counts: bool = False,
) -> dict[str, Any]:
    """Lists threads from the index. Pass `next` as `after` for the following page.

    Write `metadata` and `argument` as name=value. `node` is where a thread stands, and `ran` is a node that it ran.
    A date alone as `until` includes that day. With `counts`, the reply also counts the matches by status.
    """
    standing = inbox.standing(source, user_of(request))
    selection = Selection(status, graph, node, metadata, since, until, q, group, sort, ran, tool, argument, check, mark)
    threads, following = thread_list.page(standing.index, selection, after, limit, standing.within)
    return {
        "threads": [documents.thread_json(t) | t.details | {"summary": t.summary or None} for t in threads],
        "next": following or None,
        "counts": thread_list.counts(standing.index, selection, standing.within)._asdict() if counts else None,
        "source": schemas.SourceReply.of(standing),
    }


@router.get("/sources/{source}/thread", response=schemas.ThreadReply)
@requires("viewer", on=places.thread)
def get_thread(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    """Reads a thread from its source, with the doctor's findings and the questions that are open."""
    with opened(request, source, id) as reader:
        case, _ = case_of(store := source_of(source, id), reader, id)
        return {
            "thread_id": id,
            "status": case.status,
            "head_checkpoint_id": case.head.id,
            "checkpoint_count": case.extent.checkpoints,
            "next": case.head.next,
            "questions": [{"id": question.id, "value": mask(question.value)} for question in case.head.open_questions],
            "namespaces": sorted(case.subgraphs.sizes),
            "findings": [finding.as_json() for finding in findings.examined(store, case).findings],
            "metadata": mask(profiles.own_metadata(case.head.header)),
        }


@router.get("/sources/{source}/marks", response=list[schemas.MarkReply])
@requires("viewer", on=places.thread)
def list_marks(request: HttpRequest, source: str, id: str, limit: Limit = 50) -> list[dict[str, Any]]:
    """Lists a thread's marks, newest first. The first is the one that counts."""
    with opened(request, source, id):
        return [marks.describe(mark) for mark in marks.of_threads(store_named(source), [id])[:limit]]


@router.post("/sources/{source}/marks", response={201: schemas.MarkReply})
@requires("operator", on=places.thread)
def add_mark(request: HttpRequest, source: str, id: str, body: schemas.MarkRequest) -> Status[dict[str, Any]]:
    """Marks a thread as good or wrong. A wrong one reaches the inbox. The verdict `none` takes a mark back."""
    return Status(201, marks.describe(marks.add(source, id, body.verdict, body.comment, by=user_of(request))))


@router.get("/sources/{source}/usage", response=list[schemas.UsageRowReply])
@requires("viewer", on=places.source)
def get_usage(
    request: HttpRequest, source: str, by: str = "thread", since: str = "", limit: Limit = 100
) -> list[dict[str, Any]]:
    """Adds up the indexed threads' tokens and cost by thread, model, node, graph or day. `since` counts whole days."""
    index = inbox.standing(source, user_of(request)).index
    return totals.as_json(totals.of_source(index, by, parse_time(since, "since"), limit))


@router.get("/sources/{source}/thread/usage", response=list[schemas.UsageRowReply])
@requires("viewer", on=places.thread)
def get_thread_usage(request: HttpRequest, source: str, id: str, by: str = "thread") -> list[dict[str, Any]]:
    """Adds up one thread's tokens and cost by thread, model, node, graph, day or step."""
    if by not in totals.GROUPINGS:
        raise BadInput(f"The grouping must be one of: {', '.join(totals.GROUPINGS)}.")
    with opened(request, source, id) as reader:
        return totals.as_json(totals.grouped(totals.spent_in(Case(reader, id, mask)), by))


@router.get("/sources/{source}/history", response=schemas.ThreadHistoryReply, exclude_unset=True)
@requires("viewer", on=places.thread)
def get_history(
    request: HttpRequest,
    source: str,
    id: str,
    ns: str = "",
    start: str = "",
    limit: Limit = 50,
    values: bool = False,
    reveal: bool = False,
) -> dict[str, Any]:
    """Lists steps, newest first. Pass `next` as `start` for more. `reveal` needs the reveal permission."""
    with opened(request, source, id, reveal) as reader:
        first = reader.locate(id, start, ns).id if start.lstrip("-").isdecimal() else start or None
        headers = reader.ordered(id, ns, first, limit + 1, skewed=reader.extent(id, ns).skewed)
        steps = list(documents.history(reader, headers[:limit], values=values, reveal=reveal))
    return {"steps": steps, "next": headers[limit].ref.id if len(headers) > limit else None}


@router.get("/sources/{source}/state", response=schemas.ThreadStateReply, exclude_unset=True)
@requires("viewer", on=places.thread)
def get_state(
    request: HttpRequest,
    source: str,
    id: str,
    at: str = "",
    path: str = "",
    reveal: bool = False,
    offset: Offset = 0,
    limit: Offset = 0,
) -> dict[str, Any]:
    """Returns the state at the checkpoint `at`, or at the head. With `path`, it returns only that part.

    With `limit`, a list or a text comes in parts of so many items or characters. Pass `next` as `offset`, and
    `checkpoint_id` as `at`, for the following part.
    """
    if offset and not limit:
        raise BadInput("An offset needs a limit.")
    with opened(request, source, id, reveal, path=path, at=at) as reader:
        ref, keys = _ref(reader, id, at), parse_path(path) if path else ()
        state = reader.states.at(ref, [str(keys[0])], 0) if keys else reader.states.at(ref)
        value = tree.value_at(reader, ref, keys) if keys else state.values
    if limit:
        shown = documents.part_of(value, keys, offset, limit, reveal=reveal)
    else:
        shown = {"value": value if reveal else mask(value, keys)}
    return {"checkpoint_id": ref.id, **shown, "caveats": state.caveats}


@router.get("/sources/{source}/diff", response=list[schemas.ThreadChangeReply], exclude_unset=True)
@requires("viewer", on=places.thread)
def get_diff(
    request: HttpRequest, source: str, id: str, old: str = "", new: str = "", other: str = "", reveal: bool = False
) -> list[dict[str, Any]]:
    """Compares two checkpoints, by default the head and its parent. With `other`, `old` lies in that thread."""
    with opened(request, source, id, reveal) as reader:
        ref = _ref(reader, id, new)
        if other:
            with opened(request, source, other, reveal) as second:
                difference = changes.across_threads(second.states.at(_ref(second, other, old)), reader.states.at(ref))
        else:
            parent = reader.header(ref).parent_id
            difference = reader.states.between(_ref(reader, id, old) if old else ref._replace(id=parent or ""), ref)
    return documents.changes_json(difference, reveal=reveal)


@router.get("/sources/{source}/blame", response=list[schemas.ThreadRevisionReply], exclude_unset=True)
@requires("viewer", on=places.thread)
def get_blame(
    request: HttpRequest, source: str, id: str, path: str, at: str = "", limit: Limit = 50
) -> list[dict[str, Any]]:
    """Lists the steps that changed the value at `path`, newest first."""
    keys = parse_path(path)
    with opened(request, source, id) as reader:
        return documents.revisions(reader, _ref(reader, id, at), keys, limit)


@router.get("/sources/{source}/search", response=schemas.ThreadSearchReply)
@requires("viewer", on=places.thread)
def search_history(
    request: HttpRequest, source: str, id: str, q: Annotated[str, Field(min_length=1)], limit: Limit = 50
) -> dict[str, Any]:
    """Lists the steps of one thread that wrote the text `q`, newest first."""
    with opened(request, source, id) as reader:
        hits, more = search(reader, id, q, mask, limit)
    found = [
        {"namespace": hit.step.header.ref.ns, "checkpoint_id": hit.step.id, "excerpt": hit.excerpt} for hit in hits
    ]
    return {"hits": found, "more": more}
