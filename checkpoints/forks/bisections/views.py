"""The pages that start a bisection and show its trials."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HTMX_STOP_POLLING

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.forks import lifecycle as forks
from checkpoints.forks import visibility
from checkpoints.forks.bisections import lifecycle as bisections
from checkpoints.forks.bisections.forms import BisectionActionForm, BisectionForm, NewBisectionQuery
from checkpoints.forks.exports import archives
from checkpoints.forks.models import Bisection, Fork, Method
from checkpoints.forks.states import ReplayState
from checkpoints.forks.views import download
from checkpoints.threads import edits
from checkpoints.threads.registry import store_named


@requires("operator", on=places.thread)
def new_bisection(request: HttpRequest) -> HttpResponse:
    asked = NewBisectionQuery(request.GET).checked()
    store = store_named(asked["source"])
    with store.read() as reader:
        reader.head(asked["id"])
    invariants = store.config.invariants
    initial = {"like": asked["like"], "method": Method.LIKE, "check": invariants[0] if len(invariants) == 1 else ""}
    form = BisectionForm(posted(request), initial=initial)
    if form.is_valid():
        with form.refusals():
            return redirect(
                "bisection", bisections.create(store.name, asked["id"], form.question(), by=user_of(request))[0].pk
            )
    context = {
        "form": form,
        "source": store.name,
        "thread_id": asked["id"],
        "invariants": invariants,
        "has_live": bool(store.config.sandbox.live.url),
        "problem": store.capabilities.fork,
    }
    return render(request, "forks/new_bisection.html", context, status=form.http_status)


@requires("viewer", on=places.record(Bisection, "bisection_id"))
def bisection_page(request: HttpRequest, bisection_id: int) -> HttpResponse:
    bisection, user = Bisection.find(bisection_id), user_of(request)
    if request.method == "POST":
        if BisectionActionForm(request.POST).checked()["action"] == "export":
            fork = visibility.fork_for(user, bisection.cure_id)
            return download(fork, archives.archive(fork, **archives.suggested(fork), by=user))
        forks.cancel(bisection, by=user)
        return redirect(request.path)
    cure = Fork.objects.filter(pk=bisection.cure_id).first()
    can_repair = cure and not cure.commit and not store_named(bisection.source).capabilities.edit
    context = {
        "bisection": bisection,
        "about": bisections.describe(bisection),
        "working": bisection.state == ReplayState.RUNNING,
        "cure": cure,
        "edits": edits.described(cure.edits) if cure else [],
        "repair_url": can_repair and link("new-repair", source=bisection.source, id=bisection.thread_id),
    }
    if target_of(request) is None:
        return render(request, "forks/bisection.html", context)
    return render(request, "forks/_bisection.html", context, status=200 if context["working"] else HTMX_STOP_POLLING)
