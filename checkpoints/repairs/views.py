"""The list of proposals, and the pages of repairs."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places, reach
from agentdebug.access.masking import mask
from agentdebug.access.models import NO_ROLE
from agentdebug.access.roles import require, requires, user_of
from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal
from agentdebug.pages import link, target_of, whole_number
from checkpoints.doctor.fixes import Fix
from checkpoints.history.diffing import Change, apply
from checkpoints.history.paths import MISSING, lookup, parse_path
from checkpoints.history.reader import Reader
from checkpoints.repairs import interventions, listing, preview, proposing, repairing, reviewing, undoing
from checkpoints.repairs.models import Repair
from checkpoints.threads import editor, edits
from checkpoints.threads.debugger import changes
from checkpoints.threads.registry import store_named

_PAGE = 50


@requires("viewer", on=places.anywhere)
def intervention_list(request: HttpRequest) -> HttpResponse:
    source, thread_id = request.GET.get("source", ""), request.GET.get("id", "")
    offset = whole_number(request, "offset")
    found: list[Proposal] = []
    for listed in listing.proposals(reach.records(user_of(request)), source, thread_id):
        newest = list(listed[: offset + _PAGE + 1])
        older_waiting = listed.filter(state="proposed")[: offset + _PAGE + 1] if len(newest) > offset + _PAGE else ()
        found += {*newest, *older_waiting}
    for item in found:
        review.expire_if_due(item)
    found.sort(key=lambda item: (item.state == "proposed", item.created_at), reverse=True)
    more = len(found) > offset + _PAGE and link("repairs", source=source, id=thread_id, offset=offset + _PAGE)
    template = "repairs/list.html" if target_of(request) is None else "repairs/_of_thread.html"
    context = {"items": found[offset : offset + _PAGE], "more": more, "whole_sources": reach.sources(user_of(request))}
    return render(request, template, context)


@requires(NO_ROLE)
def waiting_count(request: HttpRequest) -> HttpResponse:
    count = listing.waiting_for(user_of(request))
    return HttpResponse(str(count) if count or "zero" in request.GET else "")


@requires("operator", on=places.thread)
def new_repair(request: HttpRequest) -> HttpResponse:
    source, thread_id, at = (request.GET.get(name, "") for name in ("source", "id", "at"))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    problem = None
    if request.method == "POST":
        try:
            return redirect("repair", _propose(request, source, thread_id, at).pk)
        except reviewing.FORM_PROBLEMS as refusal:
            problem = refusal
    store = store_named(source)
    with store.read() as reader:
        case = interventions.case_of(store, reader, thread_id)
        offered = [] if at else proposing.fixes_for(store, case)
        wanted = request.GET.get("fix")
        fix = next((fix for fix in offered if wanted in (fix.id, fix.check)), None)
        context = editor.context(request, source, thread_id, fix.at if fix else at)
        context |= _with_fix(request, fix, reader, context["ref"]) if fix else {}
        latest = reader.head(thread_id, context["ref"].ns)
    context |= {
        "head_id": request.POST.get("head") or case.head.id,
        "rewinds": latest.id != context["ref"].id,
        "fixes": [(item, link("new-repair", source=source, id=thread_id, fix=item.id)) for item in offered],
        "no_fix": wanted and not fix,
        "by_hand": link("new-repair", source=source, id=thread_id),
        "problem": problem,
    }
    if request.method != "POST" and (fork_id := request.GET.get("fork")):
        # Only the paths and values carry over. The repair is staged afresh, on production's own rows.
        fork = proposing.fork_of(fork_id, source, thread_id, user_of(request))
        context |= {**_filled_in(fork.edits, as_node=fork.as_node), "fork": fork}
    elif request.method != "POST" and (earlier_id := request.GET.get("like")):
        earlier = Repair.find(earlier_id)
        require(user_of(request), "viewer", "read this repair", earlier.place)
        context |= _filled_in(earlier.edits, as_node=earlier.as_node, reason=earlier.reason)
    return render(request, "repairs/new.html", context, status=problem.status if problem else 200)


def _propose(request: HttpRequest, source: str, thread_id: str, at: str) -> Repair:
    typed: dict[str, Any] = {name: request.POST.get(name, "").strip() for name in ("as_node", "head", "fix", "fork")}
    lists = {name: request.POST.get(name, "").splitlines() for name in ("remove", "goto")}
    more: dict[str, Any] = {name: [line.strip() for line in lines if line.strip()] for name, lines in lists.items()}
    values = {} if typed["fork"] else editor.typed_values(request)
    return proposing.propose(
        source, thread_id, values, request.POST.get("reason", ""), **typed, **more, at=at, by=user_of(request)
    )


def _with_fix(request: HttpRequest, fix: Fix, reader: Reader, ref: Any) -> dict[str, Any]:
    state, shown = reader.states.at(ref).channels, []
    for change in fix.changes:
        old = None if change.kind == "added" else lookup(state, change.path)
        shown.append(Change(change.kind, change.path, old, change.new))
        state = apply(state, [change])
    context: dict[str, Any] = {"fix": fix, "cards": changes.cards(shown, None, {}, whole=True)}
    if request.method != "POST":
        parts = [(text, path, lookup(state, path)) for text in fix.editable for path in [parse_path(text)]]
        rows = [(text, "" if value is MISSING else _as_text(mask(value, path))) for text, path, value in parts]
        context |= {
            "rows": rows or [("", "")],
            "typed": {"as_node": fix.as_node, "reason": mask(fix.title).replace("`", "") + "."},
        }
    return context


def _as_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _filled_in(earlier: list[edits.Edit], **typed: str) -> dict[str, Any]:
    """A form row sets a value. It cannot remove one, or insert an item before others."""
    settable = [
        edit for edit in earlier if edit["kind"] == "changed" or (edit["kind"] == "added" and not edit["inserted"])
    ]
    rows = [(edit["path"], _as_text(edit["new"])) for edit in edits.described(settable)]
    return {"rows": rows or [("", "")], "typed": typed, "left_out": len(earlier) - len(settable)}


@requires("viewer", on=places.record(Repair, "repair_id"))
def repair_page(request: HttpRequest, repair_id: int) -> HttpResponse:
    repair = Repair.find(repair_id)

    def context() -> dict[str, Any]:
        repairing.bring_up_to_date(repair)
        shown = preview.preview_of(repair)
        cards = shown and changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        return {
            "preview": shown,
            "cards": cards,
            "edits": edits.described(repair.edits),
            "rehearsal": mask(repair.rehearsal),
        }

    actions = {"undo": lambda item, by: undoing.undo(item, "", by=by)}
    return reviewing.respond(request, repair, repairing.WORKING, repairing.approve, context, actions)
