"""The pages of retention."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.shortcuts import link, whole_number
from checkpoints.production.common import review_page, source_writes
from checkpoints.production.models import Hold, HoldState, Prune, PruneState
from checkpoints.production.retention import lifecycle as retention_lifecycle
from checkpoints.production.retention import plans
from checkpoints.threads.registry import store_named

_PAGE = 50


@requires("viewer", on=places.source)
def retention_page(request: HttpRequest, source: str) -> HttpResponse:
    store, typed, user, problem = store_named(source), request.POST, user_of(request), None
    if request.method == "POST":
        try:
            terms: dict[str, Any] = {
                "keep_last": whole_number(request, "keep_last", typed),
                "every": typed.get("every", ""),
            }
            made, _ = retention_lifecycle.propose(
                source, typed.get("older_than", ""), typed.get("reason", ""), **terms, by=user
            )
            return redirect("prune", made.pk)
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    prunes = list(Prune.latest(source)[:20])
    for prune in prunes:
        review.expire_if_due(prune)
    context = {
        "source": source,
        "barred": store.capabilities.delete,
        "policies": Prune.latest(source).exclude(next_at=None),
        "prunes": prunes,
        "holds": Hold.latest(source).filter(state=HoldState.ACTIVE, store=source_writes.store_key(store))[:200],
        "typed": typed,
        "problem": problem,
    }
    return render(request, "repairs/retention.html", context, status=problem.status if problem else 200)


@requires("operator", on=places.thread)
def keep_or_erase(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, user, problem = request.GET.get("id", ""), user_of(request), None
    if request.method == "POST":
        try:
            reason = request.POST.get("reason", "")
            if "erase" in request.POST:
                return redirect("prune", retention_lifecycle.propose_erasure(source, thread_id, reason, by=user)[0].pk)
            if "release" in request.POST:
                retention_lifecycle.release_hold(Hold.find(request.POST["release"]), by=user)
            else:
                retention_lifecycle.place_hold(source, thread_id, reason, by=user)
            return redirect(request.get_full_path())
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    context = {"source": source, "thread_id": thread_id, "barred": store_named(source).capabilities.delete}
    holds = Hold.latest(source).filter(thread_id=thread_id, state=HoldState.ACTIVE)
    more = {"holds": holds, "typed": request.POST, "problem": problem}
    return render(request, "repairs/keep.html", {**context, **more}, status=problem.status if problem else 200)


@requires("viewer", on=places.record(Prune, "prune_id"))
def prune_page(request: HttpRequest, prune_id: int) -> HttpResponse:
    prune = Prune.find(prune_id)

    def context() -> dict[str, Any]:
        review.expire_if_due(prune)
        offset, described = whole_number(request, "offset"), retention_lifecycle.describe(prune)
        threads = list(prune.threads.order_by("pk")[offset : offset + _PAGE + 1])
        kept = [*prune.plan.get("kept", {}).items(), *described["spared"].items()]
        return {
            "deleted": described["deleted"],
            "kept": [(count, plans.REASONS[reason]) for reason, count in kept],
            "threads": [(thread, plans.REASONS.get(thread.outcome)) for thread in threads[:_PAGE]],
            "more": len(threads) > _PAGE and link("prune", prune.pk, offset=offset + _PAGE),
        }

    progress = f"-{prune.threads.exclude(outcome='').count()}" if prune.state == PruneState.DELETING else ""
    return review_page.respond(
        request,
        prune,
        retention_lifecycle.WORKING,
        retention_lifecycle.approve,
        context,
        {"stop": retention_lifecycle.stop},
        progress,
    )
