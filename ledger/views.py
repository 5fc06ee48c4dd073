"""The ledger's pages."""

import json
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
from agentdebug.core.errors import NotFound
from agentdebug.web.shortcuts import link, target_of
from ledger import compensations, forms, operations, owners, reconciliation, settlements
from ledger.models import Compensation, Settlement
from ledger.states import CompensationState, SettlementState

_PAGE = 50


@requires("viewer", on=places.source)
def operation_list(request: HttpRequest, source: str) -> HttpResponse:
    asked, settings = forms.LedgerQuery(request.GET).checked(), config.source(source)
    state, query, offset = asked["state"], asked["q"], asked["offset"]
    found = operations.search(settings, state, query, offset, _PAGE + 1)
    rows = operations.describe_all(source, (found or [])[:_PAGE])
    if state == "unsettled" and not offset:
        held = operations.describe_all(source, operations.open_holds(settings))
        rows += [hold for hold in held if query in ("", hold["id"], hold["tool"], hold["thread_id"])]
        rows.sort(key=lambda row: row["created_at"])
    context = {
        "has_ledger": found is not None,
        "operations": rows,
        "filters": [(name, link("ledger", source, state=name, q=query)) for name in ("", *operations.FILTERS)],
        "more": found and len(found) > _PAGE and link("ledger", source, state=state, q=query, offset=offset + _PAGE),
        "to_approve": [
            proposal
            for model, proposed in ((Settlement, SettlementState.PROPOSED), (Compensation, CompensationState.PROPOSED))
            for proposal in model.objects.filter(source=source, state=proposed, expires_at__gt=timezone.now())
        ],
    }
    return render(request, "ledger/list.html", {**context, "source": source, "state": state, "query": query})


@requires("viewer", on=places.record(Settlement))
def settlement_page(request: HttpRequest, id: str) -> HttpResponse:
    """Leads to the page of the settlement's call, where it is reviewed."""
    settlement = Settlement.find(id)
    return redirect("operation", settlement.source, settlement.operation_id)


@requires("viewer", on=places.record(Compensation))
def compensation_page(request: HttpRequest, id: str) -> HttpResponse:
    compensation = Compensation.find(id)
    return redirect("operation", compensation.source, compensation.operation_id)


@requires("viewer", on=owners.call)
def operation_page(request: HttpRequest, source: str, operation_id: str) -> HttpResponse:
    """Shows an operation or a held call, with the forms that settle it."""
    user, settings = user_of(request), config.source(source)
    mine = {"source": source, "operation_id": operation_id.replace("\0", "")}
    # Our records are read before the ledger, so that whatever they call applied shows in the ledger too.
    its_settlements = Settlement.objects.filter(**mine).order_by("pk")
    for proposed in its_settlements.filter(state=SettlementState.PROPOSED):
        review.expire_if_due(proposed)
    compensation = Compensation.objects.filter(**mine).order_by("pk").last()
    working = its_settlements.filter(state__in=settlements.WORKING).exists() or (
        compensation and compensation.state in compensations.WORKING
    )
    if target_of(request) is not None:
        return HttpResponse(status=204) if working else HttpResponseClientRefresh()
    page_forms, sent = {action: form_class() for action, form_class in forms.BY_ACTION.items()}, None
    if request.method == "POST":
        action = forms.ActionForm(request.POST).checked()["action"]
        sent = page_forms[action] = forms.BY_ACTION[action](request.POST)
        if sent.is_valid():
            with sent.refusals():
                sent.submit(source, operation_id, user)
        if not sent.errors:
            return redirect(request.path)
    kind = "hold" if owners.is_hold(source, operation_id) else "operation"
    context = _hold(settings, operation_id) if kind == "hold" else _operation(settings, operation_id)
    if thread_id := context[kind]["thread_id"]:
        note_read(user, source, thread_id)
    if compensation:
        review.expire_if_due(compensation)
        context |= {"compensation": compensation, "obstacle": review.obstacle(compensation, user)}
    barred = reconciliation.why_read_only(settings) or (not may(request, "operator") and "It takes the operator role.")
    context |= {"source": source, "forms": page_forms, "form": sent, "barred": barred}
    context |= {"latest": its_settlements.last(), "working": working}
    if settlement := its_settlements.filter(state=SettlementState.PROPOSED).last():
        context |= {"settlement": settlement, "settlement_obstacle": review.obstacle(settlement, user)}
    return render(request, f"ledger/{kind}.html", context, status=sent.http_status if sent else 200)


def _operation(source: SourceConfig, operation_id: str) -> dict[str, Any]:
    operation, attempts = operations.find(source, operation_id)
    undone_by = operations.compensation_of(source, operation)
    return {
        "operation": operations.describe(source.name, operation, attempts),
        "final": settlements.why_final(source, operation),
        "undone_by": undone_by and operations.describe(source.name, undone_by),
    }


def _hold(source: SourceConfig, hold_id: str) -> dict[str, Any]:
    hold, candidates = operations.find_hold(source, hold_id), []
    for operation_id in json.loads(hold.candidates)[:20]:
        with suppress(NotFound):  # erased with its thread
            candidates.append(operations.find(source, operation_id)[0])
    shown, *earlier = operations.describe_all(source.name, [hold, *candidates])
    return {"hold": shown, "candidates": earlier, "final": settlements.why_final(source, hold)}
