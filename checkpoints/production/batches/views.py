"""The pages of batches."""

from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link
from checkpoints.doctor.fixes import FIXABLE
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import proposals, shapes
from checkpoints.production.batches.forms import BatchForm, MembersQuery, NewBatchQuery
from checkpoints.production.common import review_page
from checkpoints.production.models import Batch, BatchState, Member, RepairState
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview
from checkpoints.threads import inbox
from checkpoints.threads.debugger import changes, editor
from checkpoints.threads.forms import EditorRowsForm
from checkpoints.threads.registry import store_named

_PAGE = 25
_TERMS = ("per_minute", "failures_allowed", "include_uncertain", "pause_after_first", "contexts")


@requires("operator", on=places.source)
def new_batch(request: HttpRequest) -> HttpResponse:
    query = NewBatchQuery(request.GET).checked()
    source = query["source"]
    threads, origin, total = proposals.chosen(**query)
    check = inbox.find_group(query["group"]).kind if query["group"] else ""
    fixable = check in FIXABLE - {"stalled", "missing-ancestors"}
    form = BatchForm(
        posted(request), initial={"what": "migration" if query["shape"] else "fix" if fixable else "resume"}
    )
    if form.is_valid():
        with form.refusals():
            given = form.cleaned_data
            action, asked = _asked(request, given, check)
            terms = {name: given[name] for name in _TERMS}
            made = proposals.propose(
                source, threads, origin, action, given["reason"], asked, **terms, by=user_of(request)
            )
            return redirect("batch", made.pk)
    context = {
        "source": source,
        "count": len(threads),
        "total": total,
        "origin": mask(origin),
        "fixable": fixable,
        "form": form,
        "what": form["what"].value(),
        "rows": EditorRowsForm(request.POST).rows() or [("", "")],
        "typed": {"as_node": form["as_node"].value() or ""},
        "barred": store_named(source).capabilities.repair,
    }
    return render(request, "repairs/new_batch.html", context, status=form.http_status)


def _asked(request: HttpRequest, given: dict[str, Any], check: str) -> tuple[str, dict[str, Any]]:
    """Returns the batch's action, and what each of its repairs is proposed with."""
    match given["what"]:
        case "fix":
            return "repair", {"fix": check}
        case "set":
            return "repair", {"set": editor.typed_values(request), "as_node": given["as_node"]}
        case "migration":
            return "repair", {"migration": given["migration"]}
    return "resume", {}


@requires("viewer", on=places.source)
def shape_list(request: HttpRequest, source: str) -> HttpResponse:
    found = shapes.of_source(source).as_json()
    commonest = {shape["graph"]: shape for shape in reversed(found["shapes"])}
    for shape in found["shapes"]:  # each is shown by how it differs from the commonest of its graph
        usual = commonest[shape["graph"]]["keys"]
        shape["rows"] = [(key, kind, usual.get(key) != kind) for key, kind in shape["keys"].items()]
        shape["lacks"] = [key for key in usual if key not in shape["keys"]]
    context = {
        **found,
        "source": source,
        "standing": inbox.standing(source),
        "barred": store_named(source).capabilities.repair,
    }
    return render(
        request, "repairs/shapes.html", {**context, "shapes": found["shapes"][:100], "count": len(found["shapes"])}
    )


@requires("viewer", on=places.record(Batch, "batch_id"))
def batch_page(request: HttpRequest, batch_id: int) -> HttpResponse:
    batch = Batch.find(batch_id)
    records = batch.members.values_list("left_out", "repair__state", "resume__state")
    counts = Counter(batches.state_of(left_out, repair or resume) for left_out, repair, resume in records)

    def context() -> dict[str, Any]:
        batches.bring_up_to_date(batch)
        query = MembersQuery(request.GET).checked()
        offset, only = query["offset"], query["only"]
        members = [member for member in batches.members_of(batch) if only in ("", batches.outcome_of(member)[0])]
        return {
            "counts": [(state, count, link("batch", batch.pk, only=state)) for state, count in sorted(counts.items())],
            "total": counts.total(),
            "ended": counts.total() - sum(counts[state] for state in batches.OPEN[batch.state == BatchState.PREPARING]),
            "only": only,
            "applied": counts[RepairState.APPLIED],
            "asked": batches.request_of(batch),
            "members": [_row(request, batch, member) for member in members[offset : offset + _PAGE]],
            "more": len(members) > offset + _PAGE and link("batch", batch.pk, only=only, offset=offset + _PAGE),
        }

    actions = {"cancel": batches.cancel, "continue": batches.go_on}
    progress = "".join(f"-{state}{count}" for state, count in sorted(counts.items()))
    return review_page.respond(request, batch, batches.WORKING, batches.approve, context, actions, progress)


def _row(request: HttpRequest, batch: Batch, member: Member) -> dict[str, Any]:
    state, message = batches.outcome_of(member)
    row = {"thread_id": member.thread_id, "state": state, "message": mask(message), "record": member.record}
    if member.left_out or batch.state in batches.WORKING:
        return row
    note_read(user_of(request), batch.source, member.thread_id)
    if member.repair and (shown := preview.preview_of(member.repair)):
        cards = changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        return {**row, "cards": cards, "next": shown.after.next, "doubts": repairs.doubts_about(member.repair)}
    plan = mask(member.resume.plan) if member.resume else {}
    doubts = [reason["text"] for reason in plan.get("reasons", ()) if reason["verdict"] != "safe"]
    return {
        **row,
        "next": plan.get("will_run"),
        "verdict": plan.get("verdict"),
        "doubts": doubts,
        "context": plan.get("context"),
    }
