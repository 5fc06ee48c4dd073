"""The list of all proposals, and what shows of them on other pages."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug.access import places, visibility
from agentdebug.access.models import NO_ROLE
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals.models import Proposal
from agentdebug.web.shortcuts import link, target_of
from checkpoints.production import lists as production_lists
from checkpoints.production import notices, upkeep
from checkpoints.production.common import presence
from checkpoints.production.common.forms import ProposalListQuery, ThreadQuery, WaitingCountQuery
from checkpoints.threads.registry import store_named

_PAGE = 50


@requires("viewer", on=places.anywhere)
def intervention_list(request: HttpRequest) -> HttpResponse:
    query = ProposalListQuery(request.GET).checked()
    source, thread_id, offset = query["source"], query["id"], query["offset"]
    found: list[Proposal] = []
    for listed in production_lists.proposals(visibility.records(user_of(request)), source, thread_id):
        newest = list(listed[: offset + _PAGE + 1])
        older_waiting = listed.filter(state="proposed")[: offset + _PAGE + 1] if len(newest) > offset + _PAGE else ()
        found += {*newest, *older_waiting}
    for item in found:
        upkeep.end_if_out_of_date(item)
    found.sort(key=lambda item: (item.state == "proposed", item.created_at), reverse=True)
    more = len(found) > offset + _PAGE and link("repairs", source=source, id=thread_id, offset=offset + _PAGE)
    template = "repairs/list.html" if target_of(request) is None else "repairs/_of_thread.html"
    items = found[offset : offset + _PAGE]
    gone = {
        name: presence.gone(name, [item.thread_id for item in items if item.source == name])
        for name in {item.source for item in items}
    }
    context = {
        "items": items,
        "rows": [(item, item.thread_id in gone[item.source]) for item in items],
        "more": more,
        "whole_sources": visibility.sources(user_of(request)),
    }
    return render(request, template, context)


@requires(NO_ROLE)
def waiting_count(request: HttpRequest) -> HttpResponse:
    count = production_lists.waiting_for(user_of(request))
    return HttpResponse(str(count) if count or WaitingCountQuery(request.GET).checked()["zero"] else "")


@requires("viewer", on=places.thread)
def thread_notices(request: HttpRequest, source: str) -> HttpResponse:
    thread_id = ThreadQuery(request.GET).checked()["id"]
    context = notices.of_thread(store_named(source), thread_id, user_of(request))
    return render(request, "repairs/_notices.html", context)
