"""The pages of batches."""

import json
from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.fixes import FIXABLE
from checkpoints.history.subgraphs import node_path
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import proposals, shapes
from checkpoints.production.batches.forms import BatchForm, MembersQuery, NewBatchQuery
from checkpoints.production.common import presence, review_page
from checkpoints.production.models import Batch, BatchState, Member, RepairState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview
from checkpoints.threads import inbox
from checkpoints.threads.debugger import changes, editor
from checkpoints.threads.forms import EditorRowsForm
from checkpoints.threads.registry import store_named

_PAGE = 25
_OPEN = (*batches.WORKING, BatchState.PROPOSED, BatchState.PAUSED)
_TERMS = ("per_minute", "failures_allowed", "include_uncertain", "pause_after_first", "contexts")


@requires("operator", on=places.source)
def new_batch(request: HttpRequest) -> HttpResponse:
    query = NewBatchQuery(request.GET).checked()
    source = query["source"]
    threads, origin, total = proposals.chosen(**query)
    earlier = Batch.find(query["like"]) if query["like"] else None
    check = inbox.find_group(query["group"]).kind if query["group"] else ""
    fixable = check in FIXABLE - {"stalled", "missing-ancestors"}
    initial: dict[str, Any] = {"what": "migration" if query["shape"] else "fix" if fixable else "resume"}
    if earlier:
        initial, check = _as_typed(earlier), earlier.request.get("fix", "")
    form = BatchForm(posted(request), initial=initial)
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
        "fixable": fixable or bool(earlier and check),
        "contexts_withheld": initial.get("withheld"),
        "form": form,
        "what": form["what"].value(),
        "rows": EditorRowsForm(request.POST).rows() or initial.get("rows") or [("", "")],
        "typed": {"as_node": form["as_node"].value() or ""},
        "barred": store_named(source).capabilities.edit,
    }
    return render(request, "repairs/new_batch.html", context, status=form.http_status)


def _as_typed(batch: Batch) -> dict[str, Any]:
    """Returns a batch's terms as the form takes them. A masked context is withheld: the agent would run with it."""
    asked = batches.request_of(batch)
    contexts = {member.thread_id: member.context for member in batches.left_to_do(batch) if member.context is not None}
    withheld = mask(contexts) != contexts
    by_hand = "set" if batch.action == "repair" else "resume"
    return {
        **{name: getattr(batch, name) for name in ("failures_allowed", "include_uncertain", "pause_after_first")},
        **{name: asked.get(name, "") for name in ("as_node", "migration")},
        "what": next((kind for kind in ("fix", "migration") if kind in asked), by_hand),
        "rows": [(path, json.dumps(value, ensure_ascii=False)) for path, value in asked.get("set", {}).items()],
        "contexts": json.dumps(contexts, ensure_ascii=False) if contexts and not withheld else "",
        "withheld": withheld,
        "per_minute": f"{batch.per_minute:g}",
        "reason": mask(batch.reason),
    }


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
        "barred": store_named(source).capabilities.edit,
    }
    return render(
        request, "repairs/shapes.html", {**context, "shapes": found["shapes"][:100], "count": len(found["shapes"])}
    )


@requires("viewer", on=places.record(Batch, "batch_id"))
def batch_page(request: HttpRequest, batch_id: int) -> HttpResponse:
    batch = Batch.find(batch_id)
    if target_of(request) is None and request.method != "POST":
        batches.bring_up_to_date(batch)
    records = list(batch.members.values_list("thread_id", "left_out", "repair__state", "resume__state"))
    states = {id_: batches.state_of(left_out, repair or resume) for id_, left_out, repair, resume in records}
    ready = [thread_id for thread_id, state in states.items() if state == "ready"]
    quarantined = quarantines.among(batch.source, ready) if ready else {}
    counts = Counter(states.values())

    def context() -> dict[str, Any]:
        query, everyone = MembersQuery(request.GET).checked(), list(batches.members_of(batch))
        offset, only = query["offset"], query["only"]
        members = [member for member in everyone if only in ("", _shown_state(member), states[member.thread_id])]
        page, shown = members[offset : offset + _PAGE], Counter(map(_shown_state, everyone))
        gone = presence.gone(batch.source, [member.thread_id for member in page])
        return {
            "counts": [(state, count, link("batch", batch.pk, only=state)) for state, count in sorted(shown.items())],
            "total": counts.total(),
            "ended": counts.total() - sum(counts[state] for state in batches.OPEN[batch.state == BatchState.PREPARING]),
            "only": only,
            "asked": batches.request_of(batch),
            "quarantined": sorted(quarantined),
            "left_to_do": batch.state not in _OPEN and len(batches.left_to_do(batch)),
            "members": [
                {**_row(request, batch, m), "gone": m.thread_id in gone, "quarantine": quarantined.get(m.thread_id)}
                for m in page
            ],
            "more": len(members) > offset + _PAGE and link("batch", batch.pk, only=only, offset=offset + _PAGE),
            **({} if batch.state in batches.WORKING else _of_repairs(everyone)),
        }

    actions = {"cancel": batches.cancel, "continue": batches.go_on}
    progress = "".join(f"-{state}{count}" for state, count in sorted(counts.items())) + f"-{len(quarantined)}"
    return review_page.respond(request, batch, batches.WORKING, batches.approve, context, actions, progress)


def _shown_state(member: Member) -> str:
    state = batches.outcome_of(member)[0]
    return member.record.shown_state if member.record and state == member.record.state else state


def _of_repairs(members: list[Member]) -> dict[str, Any]:
    """Returns what the page says of all of the batch's repairs, since nobody reads every row."""
    made = [member.repair for member in members if member.repair and not member.left_out]
    applied = [repair for repair in made if repair.state == RepairState.APPLIED]
    counted = [*applied, *(repair for repair in made if repair.state == RepairState.PROPOSED)]
    return {
        "applied": len(applied),
        "not_run": len(repairs.not_run_since(applied)),
        "inside": sorted(Counter(" > ".join(node_path(repair.ns)) for repair in counted if repair.ns).items()),
        "skipped": sorted(Counter(node for repair in counted for node in repair.rehearsal.get("skipped", ())).items()),
    }


def _row(request: HttpRequest, batch: Batch, member: Member) -> dict[str, Any]:
    message = mask(batches.outcome_of(member)[1])
    row = {"thread_id": member.thread_id, "state": _shown_state(member), "message": message, "record": member.record}
    if member.left_out or batch.state in batches.WORKING:
        return row
    note_read(user_of(request), batch.source, member.thread_id)
    if member.repair and (shown := preview.preview_of(member.repair)):
        cards = changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        doubts = [*preview.skips(shown.rehearsal), *repairs.doubts_about(member.repair)]
        inside = " > ".join(node_path(member.repair.ns))
        return {**row, "cards": cards, "next": shown.after.next, "doubts": doubts, "inside": inside}
    plan = mask(member.resume.plan) if member.resume else {}
    doubts = [reason["text"] for reason in plan.get("reasons", ()) if reason["verdict"] != "safe"]
    return {
        **row,
        "next": plan.get("will_run"),
        "verdict": plan.get("verdict"),
        "doubts": doubts,
        "context": plan.get("context"),
    }
