from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access.roles import requires, user_of
from agentdebug.errors import BadInput, Conflict, Unavailable
from agentdebug.pages import link, target_of, whole_number
from agentdebug.typed import json_or_text
from ledger import operations, settling
from ledger.models import Settlement

_PAGE = 50


@requires("viewer")
def operation_list(request: HttpRequest, source: str) -> HttpResponse:
    state, query, offset = (
        request.GET.get("state", ""),
        request.GET.get("q", "").strip(),
        whole_number(request, "offset"),
    )
    found = operations.search(config.source(source), state, query, offset, _PAGE + 1)
    context = {
        "has_ledger": found is not None,
        "operations": [operations.describe(operation) for operation in (found or [])[:_PAGE]],
        "filters": [(name, link("ledger", source, state=name, q=query)) for name in ("", *operations.FILTERS)],
        "more": found and len(found) > _PAGE and link("ledger", source, state=state, q=query, offset=offset + _PAGE),
    }
    return render(request, "ledger/list.html", {**context, "source": source, "state": state, "query": query})


@requires("viewer")
def operation_page(request: HttpRequest, source: str, operation_id: str) -> HttpResponse:
    settlements = Settlement.objects.filter(source=source, operation_id=operation_id.replace("\0", "")).order_by("pk")
    if target_of(request) is not None:
        return HttpResponse(status=204) if settlements.filter(state="queued") else HttpResponseClientRefresh()
    context: dict[str, Any] = {"source": source, "typed": request.POST}
    status = 200
    if request.method == "POST":
        try:
            outcome, evidence = request.POST.get("outcome", ""), request.POST.get("evidence", "")
            result = json_or_text(request.POST.get("result", ""), "The result") if outcome == "confirmed" else None
            settling.settle(source, operation_id, outcome, result, evidence, by=user_of(request))
            return redirect(request.path)
        except (BadInput, Conflict, Unavailable) as problem:
            context["problem"], status = problem, problem.status
    # Read first: if it is applied by now, the operation below already shows it.
    context["settlement"] = settlements.last()
    operation, attempts = operations.find(config.source(source), operation_id)
    context |= {
        "operation": operations.describe(operation),
        "attempts": operations.describe_attempts(attempts),
        "writable": config.source(source).allow_writes,
    }
    return render(request, "ledger/operation.html", context, status=status)
