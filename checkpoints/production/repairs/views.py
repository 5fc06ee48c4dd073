"""The pages of repairs."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.roles import require, requires, user_of
from agentdebug.masking import mask
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.fixes import Fix
from checkpoints.history.diffs import Change, apply
from checkpoints.history.paths import MISSING, lookup, parse_path
from checkpoints.history.reader import Reader
from checkpoints.production.common import interventions, review_page
from checkpoints.production.models import Repair
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview, proposals, undo
from checkpoints.threads import edits
from checkpoints.threads.debugger import changes, editor
from checkpoints.threads.registry import store_named


@requires("operator", on=places.thread)
def new_repair(request: HttpRequest) -> HttpResponse:
    source, thread_id, at = (request.GET.get(name, "") for name in ("source", "id", "at"))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    problem = None
    if request.method == "POST":
        try:
            return redirect("repair", _propose(request, source, thread_id, at).pk)
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    store = store_named(source)
    with store.read() as reader:
        case = interventions.case_of(store, reader, thread_id)
        offered = [] if at else proposals.fixes_for(store, case)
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
        fork = proposals.fork_of(fork_id, source, thread_id, user_of(request))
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
    return proposals.propose(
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
        repairs.bring_up_to_date(repair)
        shown = preview.preview_of(repair)
        cards = shown and changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        return {
            "preview": shown,
            "cards": cards,
            "edits": edits.described(repair.edits),
            "rehearsal": mask(repair.rehearsal),
        }

    actions = {"undo": lambda item, by: undo.undo(item, "", by=by)}
    return review_page.respond(request, repair, repairs.WORKING, repairs.approve, context, actions)
