"""The pages of repairs."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.roles import require, requires, user_of
from agentdebug.approvals import review
from agentdebug.approvals.forms import ReviewForm
from agentdebug.masking import mask
from agentdebug.runner.protocol.rows import Edit
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.fixes import Fix
from checkpoints.forks.drafts import editing
from checkpoints.forks.drafts import lifecycle as drafts
from checkpoints.forks.drafts.views import described
from checkpoints.history.diffs import Change, apply
from checkpoints.history.paths import MISSING, lookup, parse_path
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref
from checkpoints.history.subgraphs import node_path
from checkpoints.production.common import interventions, presence, review_page
from checkpoints.production.models import Repair, RepairState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview, proposals, undo, workflow_views, workflows
from checkpoints.production.repairs.forms import NewRepairQuery, RepairForm
from checkpoints.threads import edits
from checkpoints.threads.debugger import changes, editor
from checkpoints.threads.registry import store_named


@requires("operator", on=places.thread)
def new_repair(request: HttpRequest) -> HttpResponse:
    query = NewRepairQuery(request.GET).checked()
    source, thread_id, at, user = query["source"], query["id"], query["at"], user_of(request)
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    if (store := store_named(source)).adapter.capabilities.edit:
        return workflow_views.new_repair(request, store, query)
    form = RepairForm(posted(request))
    drafted = _from_draft(query, user) if query["draft"] else {}
    at = drafted.get("at", at)
    with store.read() as reader:
        case = interventions.case_of(store, reader, thread_id)
        offered = [] if at else proposals.fixes_for(store, case)
        fix = next((fix for fix in offered if query["fix"] in (fix.id, fix.check)), None)
        context = editor.context(request, source, thread_id, fix.at if fix else at)
        context |= _with_fix(form, fix, reader, context["ref"]) if fix else {}
        latest = reader.head(thread_id, context["ref"].ns)
    context |= drafted
    if form.is_valid():
        with form.refusals():
            return redirect("repair", _propose(request, form.cleaned_data, at, context).pk)
    if not form.is_bound and query["fork"]:
        # Only the paths and values carry over. The repair is staged afresh, on production's own rows.
        fork = proposals.fork_of(query["fork"], source, thread_id, user)
        form.initial = {"as_node": fork.as_node}
        context |= {**_rows_of(fork.edits), "fork": fork}
    elif not form.is_bound and drafted:
        form.initial = {"as_node": drafted["draft"].options.get("as_node", "")}
    elif not form.is_bound and query["like"]:
        earlier = Repair.find(query["like"])
        require(user, "viewer", "read this repair", earlier.place)
        form.initial = {"as_node": earlier.as_node, "reason": earlier.reason}
        context |= _rows_of(earlier.edits)
    context |= {
        "form": form,
        "typed": {"as_node": form["as_node"].value() or ""},
        "head_id": form["head"].value() or case.head.id,
        "rewinds": latest.id != context["ref"].id,
        "fixes": [(item, link("new-repair", source=source, id=thread_id, fix=item.id)) for item in offered],
        "no_fix": query["fix"] and not fix,
        "by_hand": link("new-repair", source=source, id=thread_id),
    }
    return render(request, "repairs/new.html", context, status=form.http_status)


def _from_draft(query: dict[str, Any], user: User) -> dict[str, Any]:
    """Returns what the page shows of a draft, and the checkpoint that the repair would change."""
    draft = drafts.as_seen(query["source"], query["id"], query["draft"], by=user)
    with editing.opened(draft) as opened:
        ref, shown = opened.repair_at(query["at"]), described(opened)
    place = {name: query[name] for name in ("source", "id", "draft")}
    return {
        **shown,
        "at": ref.id,
        "draft_fakes": [],
        "draft_replies": [],
        "sandbox_only": bool(draft.fakes or draft.replies),
        "rewind_url": ref.id != draft.checkpoint_id and link("new-repair", **place, at=draft.checkpoint_id),
    }


def _propose(request: HttpRequest, typed: dict[str, Any], at: str, shown: dict[str, Any]) -> Repair:
    source, thread_id, user = shown["source"], shown["ref"].thread_id, user_of(request)
    values = {} if typed["fork"] else editor.typed_values(request)
    fix, draft = shown.get("fix"), shown.get("draft")
    first = drafts.changes_of(draft) if draft else []
    if not typed.pop("new_names"):
        own = {path: value for path, value in values.items() if not (fix and path in fix.editable)}
        editor.refuse_new_keys(shown, own, fix.changes if fix else first)
    repair = proposals.propose(source, thread_id, values, **typed, changes=first, at=at, by=user)
    if draft:
        drafts.discard(source, thread_id, by=user)
    return repair


def _with_fix(form: RepairForm, fix: Fix, reader: Reader, ref: Ref) -> dict[str, Any]:
    """Returns what the page shows of a fix, and fills in a form that has not been sent yet."""
    state, shown = reader.states.at(ref).channels, []
    for change in fix.changes:
        old = None if change.kind == "added" else lookup(state, change.path)
        shown.append(Change(change.kind, change.path, old, change.new))
        state = apply(state, [change])
    context: dict[str, Any] = {"fix": fix, "cards": changes.cards(shown, None, {}, whole=True)}
    if not form.is_bound:
        form.initial = {"as_node": fix.as_node, "reason": mask(fix.title).replace("`", "") + "."}
        parts = [(text, path, lookup(state, path)) for text in fix.editable for path in [parse_path(text)]]
        rows = [(text, "" if value is MISSING else _as_text(mask(value, path))) for text, path, value in parts]
        context["rows"] = rows or [("", "")]
    return context


def _as_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _rows_of(earlier: list[Edit]) -> dict[str, Any]:
    """Turns edits into the form's rows. A row cannot remove a value or insert an item, so such edits are left out."""
    settable = [
        edit for edit in earlier if edit["kind"] == "changed" or (edit["kind"] == "added" and not edit["inserted"])
    ]
    rows = [(edit["path"], _as_text(edit["new"])) for edit in edits.described(settable)]
    return {"rows": rows or [("", "")], "left_out": len(earlier) - len(settable)}


@requires("viewer", on=places.record(Repair, "repair_id"))
def repair_page(request: HttpRequest, repair_id: int) -> HttpResponse:
    repair = Repair.find(repair_id)

    def context() -> dict[str, Any]:
        repairs.bring_up_to_date(repair)
        shown = preview.preview_of(repair)
        cards = shown and changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        return {
            "template": "repairs/workflow.html" if repair.layout == workflows.LAYOUT else "repairs/repair.html",
            "preview": shown,
            "cards": cards,
            "edits": edits.described(repair.edits),
            "rehearsal": mask(repair.rehearsal),
            "subgraph": " > ".join(node_path(repair.ns)),
            "resumable": repair.state == RepairState.APPLIED and repairs.not_run_since([repair]),
            "undoing": repair.undone_by.filter(state__in=(*repairs.WORKING, RepairState.PROPOSED)).first(),
            "kept": presence.kept(repair.source, [Ref(repair.thread_id, repair.ns, repair.parent_id)]),
        }

    def propose_undo(item: Repair, by: User) -> Repair:
        review.require_reason(reason := ReviewForm(request.POST)["note"].value() or "")
        return undo.undo(item, reason, by=by)

    actions, mark = {"undo": propose_undo}, quarantines.to_weigh(repair)
    return review_page.respond(request, repair, repairs.WORKING, repairs.approve, context, actions, quarantine=mark)
