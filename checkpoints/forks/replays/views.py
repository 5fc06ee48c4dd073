"""The pages that start a replay and show its verdicts."""

import os

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HTMX_STOP_POLLING

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, requires, user_of
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.forks import findings, forms, visibility
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.models import Replay
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.forks.replays.verdicts import VERDICTS
from checkpoints.forks.states import ReplayState

_PAGE, _CAUSES = 100, 10


@requires("viewer", on=places.anywhere)
def replay_list(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    runnable = [name for name, source in config.sources().items() if source.project]
    sources = [name for name in runnable if allowed(user, "operator", Place(name))]
    form = forms.NewReplayForm(sources, posted(request))
    if form.is_valid():
        asked = form.cleaned_data
        with form.refusals():
            replay = replays.of_listed(
                asked["source"], asked["status"], asked["limit"], by=user, base=asked["base"], live=asked["live"]
            )
            return redirect("replay", replay.pk)
    context = {
        "form": form,
        "replays": [(replay, replays.describe(replay)) for replay in visibility.replays_for(user)[:20]],
        "sources": sources,
        "has_code": bool(runnable),
        "has_live": any(config.source(name).sandbox.live.url for name in runnable),
    }
    return render(request, "forks/replays.html", context, status=form.http_status)


@requires("viewer", on=places.record(Replay, "replay_id"))
def replay_page(request: HttpRequest, replay_id: int) -> HttpResponse:
    replay = Replay.find(replay_id)
    if request.method == "POST":
        forms.CancelForm(request.POST).checked()
        forks.cancel(replay, by=user_of(request))
        return redirect(request.path)
    asked = forms.ReplayQuery(request.GET).checked()
    verdict, cause, offset = asked["verdict"], asked["cause"], asked["offset"]
    about, results = replays.describe(replay), replays.results(replay)
    rows = [row for row in results if verdict in ("", row["verdict"]) and cause in ("", row["cause"])]
    diffs = {row["cause"]: row["diff"] for row in reversed(results) if row["diff"]}
    rows.sort(key=lambda row: VERDICTS.index(row["verdict"]))
    context = {
        "replay": replay,
        "about": about,
        "done": sum(about["verdicts"].values()),
        "working": replay.state == ReplayState.RUNNING,
        "verdict": verdict,
        "bases": replays.bases(replay)[:_CAUSES],
        "base_ref": "" if os.path.isabs(replay.base) else replay.base,
        "causes": [
            {**group, "lines": findings.diff_lines(diffs.get(group["cause"], ""))}
            for group in replays.causes(replay)[:_CAUSES]
        ],
        "rows": rows[offset : offset + _PAGE],
        "more": len(rows) > offset + _PAGE
        and link("replay", replay.pk, verdict=verdict, cause=cause, offset=offset + _PAGE),
    }
    if target_of(request) is None:
        return render(request, "forks/replay.html", context)
    return render(request, "forks/_replay.html", context, status=200 if context["working"] else HTMX_STOP_POLLING)
