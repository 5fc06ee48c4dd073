"""The pages of retention."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.production.common import review_page, source_writes
from checkpoints.production.common.forms import OffsetQuery, ThreadQuery
from checkpoints.production.models import Hold, HoldState, Prune, PruneState
from checkpoints.production.retention import holds, parts, plans
from checkpoints.production.retention import lifecycle as prunes
from checkpoints.production.retention.forms import HoldOrEraseForm, PruneForm
from checkpoints.threads.registry import store_named

_PAGE = 50


@requires("viewer", on=places.source)
def retention_page(request: HttpRequest, source: str) -> HttpResponse:
    store, form = store_named(source), PruneForm(posted(request))
    if form.is_valid():
        with form.refusals():
            made, _ = prunes.propose(source, **form.cleaned_data, by=user_of(request))
            return redirect("prune", made.pk)
    latest = list(Prune.latest(source)[:20])
    for prune in latest:
        review.expire_if_due(prune)
    context = {
        "source": source,
        "barred": store.capabilities.delete,
        "policies": Prune.latest(source).exclude(next_at=None),
        "prunes": latest,
        "holds": Hold.latest(source).filter(state=HoldState.ACTIVE, store=source_writes.store_key(store))[:200],
        "form": form,
    }
    return render(request, "repairs/retention.html", context, status=form.http_status)


@requires("operator", on=places.thread)
def keep_or_erase(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, user = ThreadQuery(request.GET).checked()["id"], user_of(request)
    form = HoldOrEraseForm(posted(request))
    if form.is_valid():
        with form.refusals():
            given = form.cleaned_data
            match given["action"]:
                case "erase":
                    made, _ = prunes.propose_erasure(source, thread_id, given["reason"], by=user)
                    return redirect("prune", made.pk)
                case "release":
                    holds.release(Hold.find(given["hold"]), by=user)
                case "hold":
                    holds.place(source, thread_id, given["reason"], by=user)
            return redirect(request.get_full_path())
    context = {
        "source": source,
        "thread_id": thread_id,
        "barred": store_named(source).capabilities.delete,
        "holds": Hold.latest(source).filter(thread_id=thread_id, state=HoldState.ACTIVE),
        "form": form,
    }
    return render(request, "repairs/keep.html", context, status=form.http_status)


@requires("viewer", on=places.record(Prune, "prune_id"))
def prune_page(request: HttpRequest, prune_id: int) -> HttpResponse:
    prune = Prune.find(prune_id)
    planning = prune.state == PruneState.PLANNING
    if target_of(request) == "planned":  # a reload for each percent would make the Stop button hard to press
        if not planning:
            return HttpResponse(status=204)
        return render(request, "repairs/_planned.html", {"percent": parts.percent_done(prune)})

    def context() -> dict[str, Any]:
        review.expire_if_due(prune)
        offset, described = OffsetQuery(request.GET).checked()["offset"], prunes.describe(prune)
        threads = list(prune.threads.order_by("pk")[offset : offset + _PAGE + 1])
        kept = [*prune.plan.get("kept", {}).items(), *described["spared"].items()]
        return {
            "percent": parts.percent_done(prune) if planning else None,
            "deleted": described["deleted"],
            "kept": [(count, plans.REASONS[reason]) for reason, count in kept],
            "threads": [(thread, plans.REASONS.get(thread.outcome)) for thread in threads[:_PAGE]],
            "more": len(threads) > _PAGE and link("prune", prune.pk, offset=offset + _PAGE),
        }

    progress = f"-{prune.threads.exclude(outcome='').count()}" if prune.state == PruneState.DELETING else ""
    return review_page.respond(request, prune, prunes.WORKING, prunes.approve, context, {"stop": prunes.stop}, progress)
