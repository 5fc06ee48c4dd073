"""The page on which a reset or a signal of a Temporal workflow is proposed."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access.reads import note_read
from agentdebug.access.roles import require, user_of
from agentdebug.masking import mask_text
from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.production.common import interventions
from checkpoints.production.models import Repair
from checkpoints.production.repairs import proposals, workflows
from checkpoints.production.repairs.forms import ResetForm, SignalForm
from checkpoints.sources.stores import Store
from checkpoints.threads.debugger.timeline import title_of

_STEPS_OFFERED = 500


def new_repair(request: HttpRequest, store: Store, query: dict[str, Any]) -> HttpResponse:
    thread_id, user, initial = query["id"], user_of(request), {"at": query["at"]}
    if query["like"]:
        earlier = Repair.find(query["like"])
        require(user, "viewer", "read this repair", earlier.place)
        initial = {"at": earlier.rewind_to, "reason": earlier.reason}
    with store.read() as reader:
        case = interventions.case_of(store, reader, thread_id)
        chosen = reader.step(reader.locate(thread_id, initial["at"])) if initial["at"] else case.head
        chosen = workflows.reset_point(reader, chosen)
        steps = _choices(reader, case.head, chosen)
    note_read(user, store.name, thread_id)
    sent = {request.POST.get("action"): request.POST}
    reset = ResetForm(steps, sent.get("reset"), initial={**initial, "at": chosen.id}, auto_id="reset-%s")
    signal = SignalForm(sent.get("signal"), auto_id="signal-%s")
    form = signal if signal.is_bound else reset
    if form.is_valid():
        with form.refusals():
            repair = proposals.propose(store.name, thread_id, {}, **form.request(), by=user)
            return redirect("repair", repair.pk)
    context = {"source": store.name, "thread_id": thread_id, "capabilities": store.capabilities, "form": form}
    context |= {"reset": reset, "signal": signal, "signals": (case.code or {}).get("signals", ())}
    context["head_id"] = form["head"].value() or case.head.id
    return render(request, "repairs/new_workflow.html", context, status=form.http_status)


def _choices(reader: Reader, head: Step, chosen: Step) -> list[tuple[str, str]]:
    """Returns the steps that led to the head, newest first, and the one that was asked for."""
    ref = head.header.ref
    ids = lineage.ancestry(reader.rows.links(ref.thread_id, ""), workflows.reset_point(reader, head).id)
    ids = list(dict.fromkeys([*ids[:_STEPS_OFFERED], chosen.id]))
    steps = {step.id: step for step in reader.steps(reader.rows.headers([ref._replace(id=id_) for id_ in ids]))}
    return [
        (step.id, f"After step {step.header.step}: {mask_text(title_of(step, steps.get(step.header.parent_id or '')))}")
        for step in steps.values()
        if step.header.source != "input"
    ]
