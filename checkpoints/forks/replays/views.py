import os

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HTMX_STOP_POLLING

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, requires, user_of
from agentdebug.core.errors import BadInput, Conflict
from agentdebug.web.shortcuts import link, target_of, whole_number
from checkpoints.forks import findings, visibility
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.inputs import bases
from checkpoints.forks.models import Replay
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.forks.replays.verdicts import VERDICTS
from checkpoints.forks.states import ReplayState
from checkpoints.history.steps import STATUSES

_PAGE, _CAUSES = 100, 10


@requires("viewer", on=places.anywhere)
def replay_list(request: HttpRequest) -> HttpResponse:
    problem = None
    if request.method == "POST":
        source, status, limit = (request.POST.get(name, "").strip() for name in ("source", "status", "limit"))
        try:
            count = int(limit) if limit.isdecimal() and len(limit) < 9 else 0
            base, live = bases.ref(request.POST.get("base", "")), "live" in request.POST
            return redirect(
                "replay", replays.of_listed(source, status, count, by=user_of(request), base=base, live=live).pk
            )
        except (BadInput, Conflict) as refusal:
            problem = refusal
    runnable = [name for name, source in config.sources().items() if source.project]
    context = {
        "replays": [(replay, replays.describe(replay)) for replay in visibility.replays_for(user_of(request))[:20]],
        "sources": [name for name in runnable if allowed(user_of(request), "operator", Place(name))],
        "has_code": bool(runnable),
        "has_live": any(config.source(name).sandbox.live.url for name in runnable),
        "statuses": STATUSES[:4],
        "typed": request.POST,
        "problem": problem,
    }
    return render(request, "forks/replays.html", context, status=problem.status if problem else 200)


@requires("viewer", on=places.record(Replay, "replay_id"))
def replay_page(request: HttpRequest, replay_id: int) -> HttpResponse:
    replay = Replay.find(replay_id)
    if request.method == "POST":
        forks.cancel(replay, by=user_of(request))
        return redirect(request.path)
    verdict, offset, about = request.GET.get("verdict", ""), whole_number(request, "offset"), replays.describe(replay)
    cause, results = request.GET.get("cause", ""), replays.results(replay)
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
