import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import may, requires, user_of
from agentdebug.approvals import review
from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput, Conflict, Denied, NotFound, Unavailable
from agentdebug.core.parsing import json_or_text
from agentdebug.web.shortcuts import link, target_of, whole_number
from ledger import compensations, operations, owners, reconciliation
from ledger import settlements as ledger_settlements
from ledger.models import Compensation, Settlement

_PAGE = 50


@requires("viewer", on=places.source)
def operation_list(request: HttpRequest, source: str) -> HttpResponse:
    state, query = request.GET.get("state", ""), request.GET.get("q", "").strip()
    offset, settings = whole_number(request, "offset"), config.source(source)
    found = operations.search(settings, state, query, offset, _PAGE + 1)
    rows = [operations.describe(source, operation) for operation in (found or [])[:_PAGE]]
    if state == "unsettled" and not offset:
        held = [operations.describe_hold(source, hold) for hold in operations.open_holds(settings)]
        rows += [hold for hold in held if query in ("", hold["id"], hold["tool"], hold["thread_id"])]
        rows.sort(key=lambda row: row["created_at"])
    context = {
        "has_ledger": found is not None,
        "operations": rows,
        "filters": [(name, link("ledger", source, state=name, q=query)) for name in ("", *operations.FILTERS)],
        "more": found and len(found) > _PAGE and link("ledger", source, state=state, q=query, offset=offset + _PAGE),
        "to_approve": [
            proposal
            for model in (Settlement, Compensation)
            for proposal in model.objects.filter(source=source, state="proposed", expires_at__gt=timezone.now())
        ],
    }
    return render(request, "ledger/list.html", {**context, "source": source, "state": state, "query": query})


@requires("viewer", on=places.record(Settlement))
def settlement_page(request: HttpRequest, id: str) -> HttpResponse:
    """It is reviewed beside its call."""
    settlement = Settlement.find(id)
    return redirect("operation", settlement.source, settlement.operation_id)


@requires("viewer", on=places.record(Compensation))
def compensation_page(request: HttpRequest, id: str) -> HttpResponse:
    compensation = Compensation.find(id)
    return redirect("operation", compensation.source, compensation.operation_id)


@requires("viewer", on=owners.call)
def operation_page(request: HttpRequest, source: str, operation_id: str) -> HttpResponse:
    """Or that of a held call."""
    mine = {"source": source, "operation_id": operation_id.replace("\0", "")}
    # Read first: what is applied by now then shows in the ledger too.
    settlements = Settlement.objects.filter(**mine).order_by("pk")
    for proposed in settlements.filter(state="proposed"):
        review.expire_if_due(proposed)
    compensation = Compensation.objects.filter(**mine).order_by("pk").last()
    working = settlements.filter(state__in=ledger_settlements.WORKING).exists() or (
        compensation and compensation.state in compensations.WORKING
    )
    if target_of(request) is not None:
        return HttpResponse(status=204) if working else HttpResponseClientRefresh()
    settings, problem = config.source(source), None
    is_hold = owners.is_hold(source, operation_id)
    if request.method == "POST":
        try:
            act: Callable[[HttpRequest, str, str], Any] = _decide if is_hold else _act_on_operation
            (_review if "verdict" in request.POST else act)(request, source, operation_id)
            return redirect(request.path)
        except (BadInput, Conflict, Denied, Unavailable) as refusal:
            problem = refusal
    context = _hold(settings, operation_id) if is_hold else _operation(settings, operation_id)
    if thread_id := context["hold" if is_hold else "operation"]["thread_id"]:
        note_read(user_of(request), source, thread_id)
    if compensation:
        review.expire_if_due(compensation)
        context |= {"compensation": compensation, "obstacle": review.obstacle(compensation, user_of(request))}
    barred = reconciliation.why_read_only(settings) or (not may(request, "operator") and "It takes the operator role.")
    context |= {"source": source, "typed": request.POST, "problem": problem, "barred": barred}
    context |= {"latest": settlements.last(), "working": working}
    if settlement := settlements.filter(state="proposed").last():
        context |= {"settlement": settlement, "settlement_obstacle": review.obstacle(settlement, user_of(request))}
    return render(
        request, f"ledger/{'hold' if is_hold else 'operation'}.html", context, status=problem.status if problem else 200
    )


def _operation(source: SourceConfig, operation_id: str) -> dict[str, Any]:
    operation, attempts = operations.find(source, operation_id)
    undone_by = operations.compensation_of(source, operation)
    return {
        "operation": operations.describe(source.name, operation, attempts),
        "final": ledger_settlements.why_final(source, operation),
        "undone_by": undone_by and operations.describe(source.name, undone_by),
    }


def _hold(source: SourceConfig, hold_id: str) -> dict[str, Any]:
    hold, candidates = operations.find_hold(source, hold_id), []
    for operation_id in json.loads(hold.candidates)[:20]:
        with suppress(NotFound):  # erased with its thread
            candidates.append(operations.describe(source.name, operations.find(source, operation_id)[0]))
    shown = operations.describe_hold(source.name, hold)
    return {"hold": shown, "candidates": candidates, "final": ledger_settlements.why_final(source, hold)}


def _review(request: HttpRequest, *_: str) -> None:
    settlement = Settlement.find(request.POST.get("settlement", ""))
    if request.POST["verdict"] == "approve":
        ledger_settlements.approve(settlement, request.POST.get("digest", ""), by=user_of(request))
    else:
        review.reject(settlement, "", user_of(request))


def _decide(request: HttpRequest, source: str, hold_id: str) -> None:
    decision, _, operation_id = request.POST.get("decision", "").partition(" ")
    ledger_settlements.decide(
        source, hold_id, decision, operation_id, request.POST.get("evidence", ""), by=user_of(request)
    )


def _act_on_operation(request: HttpRequest, source: str, operation_id: str) -> None:
    typed, user = request.POST, user_of(request)
    if "lookup" in typed:
        ledger_settlements.look_up(source, operation_id, by=user)
    elif "compensate" in typed:
        compensations.propose(source, operation_id, typed.get("reason", ""), by=user)
    elif "approve" in typed:
        compensations.approve(Compensation.find(typed["approve"]), typed.get("digest", ""), by=user)
    elif "reject" in typed:
        review.reject(Compensation.find(typed["reject"]), "", user)
    else:
        outcome = typed.get("outcome", "")
        text = typed.get("result", "").strip() if outcome == "confirmed" else ""
        result = json_or_text(text, "The result") if text else ledger_settlements.NO_RESULT
        ledger_settlements.settle(source, operation_id, outcome, result, typed.get("evidence", ""), by=user)
