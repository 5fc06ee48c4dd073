"""The inbox, the thread list and the debugger's page."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any, cast

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from agentdebug import config
from agentdebug.access import places, visibility
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, requires, user_of
from agentdebug.core.errors import Problem
from agentdebug.web.filters import ago, badge, number, visible
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.findings import TITLES
from checkpoints.history.steps import STATUSES, Status
from checkpoints.threads import inbox, marks
from checkpoints.threads.debugger import page
from checkpoints.threads.debugger.view import View
from checkpoints.threads.forms import InboxQuery, MarkForm, MuteForm, StepQuery, ThreadListQuery
from checkpoints.threads.index import filter_values
from checkpoints.threads.index import thread_list as index_thread_list
from checkpoints.threads.index.selection import Selection
from checkpoints.threads.index.thread_list import MAX_COUNTED, Counts, ListedThread
from checkpoints.threads.registry import store_named
from checkpoints.threads.usage.totals import Total

_MAX_COLUMNS = 5
_TOOLS_SHOWN = 3
_TILES = (  # a title, the key of its total, and the page and the filters that list what it counts
    ("Failed", "failed", "threads", {"status": "failed"}),
    ("Stalled", "stalled", "threads", {"check": "stalled", "until": "15m"}),
    ("Waiting for an answer", "interrupted", "threads", {"status": "interrupted"}),
    ("Unknown or held calls", "unknown", "ledger", {"state": "unsettled"}),
)


@requires("viewer", on=places.anywhere)
def inbox_page(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    sources = inbox.standings(user)
    query = InboxQuery(request.GET).checked()
    muted, trend = query["muted"], query["trend"] or "hours"
    groups, notes = (inbox.groups(sources, kind, muted=muted, trend=trend) for kind in ("problem", "note"))
    for group in (*groups, *notes):
        highest = max(group["trend"]) or 1
        heights = [max(1, round(22 * count / highest)) for count in group["trend"]]
        group["bars"] = "".join(f"M{2 + 5 * n} 22v-{height}" for n, height in enumerate(heights))
        group["url"] = link("threads", group["source"], group=group["id"])
    context = {"sources": sources, "totals": inbox.totals(sources), "groups": groups, "muted": muted, "trend": trend}
    context |= {"notes": notes, "tiles": list(_tiles(sources))}
    context["grants"] = [] if user.has_role("viewer") else [g for g in visibility.grants(user) if not g.whole_source]
    context["unfinished"] = any(source.progress or source.index.error for source in sources)
    return render(request, "threads/_inbox.html" if target_of(request) else "threads/inbox.html", context)


def _tiles(sources: list[inbox.IndexStatus]) -> Iterator[dict[str, Any]]:
    """Yields each tile with its share of every source, as a list shows only one source."""
    totals = {source.name: inbox.totals([source]) for source in sources}
    for title, key, page_name, filters in _TILES:
        shares = [
            {"source": name, "count": total.get(key, 0), "url": link(page_name, name, **filters)}
            for name, total in totals.items()
        ]
        yield {"title": title, "count": sum(total.get(key, 0) for total in totals.values()), "shares": shares}


@requires("operator", on=places.anywhere)
@require_POST
def mute_group(request: HttpRequest, group_id: int) -> HttpResponse:
    inbox.mute(group_id, MuteForm(request.POST).checked()["action"] == "mute", by=user_of(request))
    return redirect("inbox")


@requires("viewer", on=places.anywhere)
def thread_list(request: HttpRequest, source: str) -> HttpResponse:
    user = user_of(request)
    standing = inbox.standing(source, user)
    form = ThreadListQuery(request.GET)
    form.full_clean()
    given, typed_id = form.cleaned_data, form["q"].data or ""  # an id may begin or end with a space
    if given["open"] and allowed(user, "viewer", Place(source, typed_id)) and _exists(source, typed_id):
        return redirect(link("thread", source, id=typed_id))
    # A refused filter is left out here, so that the links to each status still work.
    selection = Selection(**{field.name: given[field.name] for field in fields(Selection) if field.name in given})
    context: dict[str, Any] = {"source": source, "standing": standing, "selection": selection, "form": form}
    chosen = given.get("show", [])
    columns = [name for name in dict.fromkeys(chosen or config.source(source).show_metadata) if name][:_MAX_COLUMNS]
    query = {**asdict(selection), "show": chosen}
    counts = None
    if form.is_valid():
        with form.refusals():
            threads, following = index_thread_list.page(standing.index, selection, given["after"], 50, standing.within)
            context["rows"] = [_row(thread, link("thread", source), columns) for thread in threads]
            context["more"] = following and link("threads", source, **query, after=following)
            if following or given["after"] or selection.status:
                counts = index_thread_list.counts(standing.index, selection, standing.within)
            else:  # these are all the matches, and a search that finds few may have read a lot
                counts = Counts(Counter(cast(Status, thread.status) for thread in threads), [])
    context["statuses"] = [
        (status or "", _count_of(status, counts), link("threads", source, **{**query, "status": status}))
        for status in (None, *STATUSES)
        if status != "unreadable" or status == selection.status or (counts and counts.threads.get(status))
    ]
    context["capped_at"] = MAX_COUNTED if counts and counts.capped else None
    context["filtered"] = any(value for name, value in query.items() if name not in ("sort", "show"))
    context["columns"] = columns
    context |= {f"may_{right}": allowed(user, right, Place(source)) for right in ("operator", "memory")}
    if selection.group and standing.within is None:
        group = inbox.find_group(selection.group)
        context["group"] = group.index_id == standing.index.pk and inbox.describe(group, source)
    partial = target_of(request) is not None
    if not partial:
        context |= _offered(standing, selection, columns)
    status = form.refused_with if form.errors and not partial else 200
    return render(request, "threads/_list.html" if partial else "threads/list.html", context, status=status)


def _count_of(status: Status | None, counts: Counts | None) -> str:
    """Returns the figure beside a status, or beside "All". A plus says that there are more."""
    if counts is None:
        return ""
    meant = [status] if status else STATUSES
    return number(sum(counts.threads.get(each, 0) for each in meant)) + "+" * any(s in counts.capped for s in meant)


def _exists(source: str, thread_id: str) -> bool:
    try:
        with store_named(source).read() as reader:
            return bool(thread_id and reader.rows.window(thread_id, "", None, 1))
    except Problem:
        return False


def _offered(standing: inbox.IndexStatus, selection: Selection, columns: list[str]) -> dict[str, Any]:
    """Returns the values that the filters offer. They come from all threads, so a user with grants alone gets none."""
    whole = standing.within is None
    values = filter_values.offered(standing.index) if whole else {}
    checks = dict(inbox.checks_found(standing.index) if whole else TITLES.items())
    names = {entry.partition("=")[0] for entry in values.get("metadata", ())}
    return {
        "offered": values.items(),
        "checks": (checks | {name: TITLES[name] for name in TITLES.keys() & {selection.check}}).items(),
        "metadata_names": sorted({*names, *columns}),
    }


def _row(thread: ListedThread, base: str, columns: list[str]) -> dict[str, Any]:
    details = thread.details
    shown = {name: visible(getattr(thread, name)) for name in ("thread_id", "graph", "summary")}
    tools, used = details.get("tools", []), details.get("usage")
    found = [(TITLES.get(item["check"], item["check"]), item["severity"]) for item in details.get("findings", ())]
    return {
        **shown,
        "url": View(base, thread.thread_id).url(),
        # The details are a moment older than the node, so a thread that has just ended may still have `nodes`.
        "node": visible(thread.node and ", ".join(details.get("nodes") or [thread.node])),
        "badge": badge(thread.status),
        "good": details.get("mark") == "good",
        "problems": [title for title, severity in found if severity == "problem" and title.lower() != thread.status],
        "notes": [title for title, severity in found if severity == "note"],
        "request": visible(details.get("request") or ""),
        "tools": visible(
            ", ".join(tools[:_TOOLS_SHOWN]) + f" +{len(tools) - _TOOLS_SHOWN}" * (len(tools) > _TOOLS_SHOWN)
        ),
        "all_tools": visible(", ".join(tools)),
        "used": used and Total.from_json(used),
        "metadata": [(name, visible(details.get("metadata", {}).get(name, ""))) for name in columns],
        "checkpoints": f"{thread.checkpoint_count:,}",
        "updated": ago(thread.updated_at),
    }


@requires("operator", on=places.thread)
@require_POST
def mark_thread(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, given = StepQuery(request.GET).checked()["id"], MarkForm(request.POST).checked()
    marks.add(source, thread_id, given["action"], given["comment"], by=user_of(request))
    return redirect(link("thread", source, id=thread_id))


@requires("viewer", on=places.thread)
def thread_page(request: HttpRequest, source: str) -> HttpResponse:
    return page.respond(request, source)
