"""The pages of batches."""

from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_context
from agentdebug.masking import mask
from agentdebug.web.shortcuts import link, whole_number
from checkpoints.doctor.fixes import FIXABLE
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import shapes
from checkpoints.production.common import review_page
from checkpoints.production.models import Batch, BatchState, Member, RepairState
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview
from checkpoints.threads import inbox
from checkpoints.threads.debugger import changes, editor
from checkpoints.threads.registry import store_named

_PAGE = 25


@requires("operator", on=places.source)
def new_batch(request: HttpRequest) -> HttpResponse:
    source, typed, problem = request.GET.get("source", ""), request.POST, None
    numbered = {name: whole_number(request, name) for name in ("group", "repaired_by")}
    threads, origin, total = batches.chosen(
        source, shape=request.GET.get("shape", ""), group=numbered["group"], repaired_by=numbered["repaired_by"]
    )
    group = inbox.find_group(numbered["group"]) if numbered["group"] else None
    if request.method == "POST":
        try:
            action, asked = _asked(request, group.kind if group else "")
            pace: dict[str, Any] = {name: name in typed for name in ("include_uncertain", "pause_after_first")}
            pace |= {name: whole_number(request, name, typed) for name in ("per_minute", "failures_allowed")}
            pace["contexts"] = parse_context(typed.get("contexts", "")) if action == "resume" else None
            made = batches.propose(
                source, threads, origin, action, typed.get("reason", ""), asked, **pace, by=user_of(request)
            )
            return redirect("batch", made.pk)
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    fixable = bool(group and group.kind in FIXABLE - {"stalled", "missing-ancestors"})
    context = {
        "source": source,
        "count": len(threads),
        "total": total,
        "origin": mask(origin),
        "fixable": fixable,
        "what": typed.get("what") or ("migration" if "shape" in request.GET else "fix" if fixable else "resume"),
        "rows": list(zip(typed.getlist("path"), typed.getlist("value"), strict=False)) or [("", "")],
        "typed": typed,
        "problem": problem or store_named(source).capabilities.repair,
    }
    return render(request, "repairs/new_batch.html", context, status=problem.status if problem else 200)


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


def _asked(request: HttpRequest, check: str) -> tuple[str, dict[str, Any]]:
    match request.POST.get("what"):
        case "resume":
            return "resume", {}
        case "fix":
            return "repair", {"fix": check}
        case "set":
            return "repair", {"set": editor.typed_values(request), "as_node": request.POST.get("as_node", "").strip()}
        case "migration":
            return "repair", {"migration": request.POST.get("migration", "").strip()}
    raise BadInput("Choose what to do with each thread.")


@requires("viewer", on=places.record(Batch, "batch_id"))
def batch_page(request: HttpRequest, batch_id: int) -> HttpResponse:
    batch = Batch.find(batch_id)
    records = batch.members.values_list("left_out", "repair__state", "resume__state")
    counts = Counter(batches.state_of(left_out, repair or resume) for left_out, repair, resume in records)

    def context() -> dict[str, Any]:
        batches.bring_up_to_date(batch)
        offset, only = whole_number(request, "offset"), request.GET.get("only", "")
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
