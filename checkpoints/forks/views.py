"""The pages that list, steer, compare and export forks."""

import json
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import Problem
from agentdebug.masking import mask, scrub
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.forks import family, findings, forms, lifecycle, pairs, visibility
from checkpoints.forks.drafts import lifecycle as drafts
from checkpoints.forks.drafts.views import reply_lines
from checkpoints.forks.exports import archives
from checkpoints.forks.inputs import fakes, fork_store
from checkpoints.forks.models import Fork, Trial
from checkpoints.forks.sandbox import compared, copied_job
from checkpoints.forks.states import HAS_RUN, WAITING, WORKING, ForkState
from checkpoints.history.messages import messages_in
from checkpoints.history.queries.summaries import question_line
from checkpoints.history.values import form_of, is_message
from checkpoints.threads import edits
from checkpoints.threads.debugger import changes, editor, page
from checkpoints.threads.debugger.conversation import bubble
from checkpoints.threads.debugger.values import as_text

_PAGE = 50
_FORK = places.record(Fork)
_DEBUGGER_PARTS = ("detail", "timeline")
_WRITES_SHOWN = 20
_BISECTIONS_SHOWN = 5


def _asked_for(request: HttpRequest) -> Fork:
    return visibility.fork_for(user_of(request), forms.ForkQuery(request.GET).checked()["id"])


@requires("viewer", on=places.anywhere)
def fork_list(request: HttpRequest) -> HttpResponse:
    asked = forms.ForkListQuery(request.GET).checked()
    source, thread_id, offset = asked["source"], asked["id"], asked["offset"]
    forks = list(visibility.forks_for(user_of(request), source, thread_id)[offset : offset + _PAGE + 1])
    more = len(forks) > _PAGE and link("forks", source=source, id=thread_id, offset=offset + _PAGE)
    context = {"forks": forks[:_PAGE], "family": thread_id and family.tree(user_of(request), source, thread_id)}
    bisections = [] if offset else visibility.bisections_for(user_of(request), source, thread_id)[:_BISECTIONS_SHOWN]
    return render(request, "forks/list.html", {**context, "more": more, "bisections": bisections})


@requires("viewer", on=_FORK)
def fork_page(request: HttpRequest) -> HttpResponse:
    asked = forms.ForkQuery(request.GET).checked()
    fork = visibility.fork_for(user_of(request), asked["id"])
    if asked["part"] == "progress":
        if fork.state not in WORKING:
            return HttpResponseClientRefresh()
        if asked["seen"] == _progress_mark(fork):
            return HttpResponse(status=204)
        return render(request, "forks/_progress.html", _progress(fork, user_of(request)))
    if asked["part"] == "step":
        note_read(user_of(request), config.SANDBOX_SOURCE, fork.pk)
        return render(request, "forks/_step.html", lifecycle.step_detail(fork, asked["number"]))
    if request.method != "POST" and (asked["part"] or target_of(request) in _DEBUGGER_PARTS):
        return page.respond(request, config.SANDBOX_SOURCE)
    asks = lifecycle.asks_of(fork)
    nodes = (fork.nodes or copied_job(fork)["thread"]["nodes"]) if fork.state in WAITING else []
    form = forms.SteerForm(asks, nodes, posted(request))
    if form.is_valid():
        with form.refusals():
            return _steer(fork, form, user_of(request))
    name, thread_id = fork.copied_from
    repairable = fork.edits and not fork.ns and not fork.parent_id and fork.layout != "temporal"
    context = {
        **_progress(fork, user_of(request)),
        "form": form,
        "trial": Trial.objects.filter(fork=fork).first(),
        "waiting": fork.state in WAITING,
        "asks": [{**_ask(ask), "field": form.field_for(ask)} for ask in asks],
        "edits": [{**edit, "new": as_text(edit["new"])[0]} for edit in edits.described(fork.edits)],
        "fakes": fakes.as_rows(scrub(fork.fakes)),
        "live": mask(fork.live),
        "findings": [{**found, "lines": findings.diff_lines(found["diff"])} for found in lifecycle.findings_of(fork)],
        "unused_fakes": lifecycle.unused_fakes(fork),
        "replies": reply_lines(fork.replies),
        "unused_replies": [r["step"] for r in lifecycle.replies_of(fork) if not r["used"] and fork.state in HAS_RUN],
        "family": family.tree(user_of(request), fork.source, fork.thread_id),
        "replaces_draft": drafts.has_unrun_changes(name, thread_id, user_of(request)),
        "origin": {"id": thread_id, "url": link("thread", name, id=thread_id, ns=fork.ns, at=fork.checkpoint_id)},
        "repair_url": repairable and link("new-repair", source=fork.source, id=fork.thread_id, fork=fork.pk),
        "remembered": fork_store.changes(fork)[-_WRITES_SHOWN:],
    }
    response = page.respond(request, config.SANDBOX_SOURCE, "forks/fork.html", **context)
    response.status_code = form.http_status if form.errors else response.status_code
    return response


def _progress_mark(fork: Fork) -> str:
    return f"{fork.state}-{len(fork.steps)}-{fork.batch_set.count()}"


def _progress(fork: Fork, user: User) -> dict[str, Any]:
    """Returns what the fork has run so far, beside its source if that can still be read."""
    poll = link("fork", id=fork.pk, part="progress", seen=_progress_mark(fork))
    context = {"fork": fork, "working": fork.state in WORKING, "poll": poll}
    note_read(user, config.SANDBOX_SOURCE, fork.pk)
    try:
        with compared(fork) as comparison:
            note_read(user, *fork.copied_from)
            return {**context, "table": pairs.table(fork, comparison, around_the_fork=True), "has_source": True}
    except Problem:
        return {**context, "table": pairs.alone(fork)}


def _steer(fork: Fork, form: forms.SteerForm, user: User) -> HttpResponse:
    match form.cleaned_data["action"]:
        case "delete":
            lifecycle.delete(fork, by=user)
            return redirect("forks")
        case "again":
            draft = drafts.reopen(fork, by=user)
            source, thread_id = draft.copied_from
            return redirect(link("thread", source, id=thread_id, ns=draft.ns, at=draft.checkpoint_id, tab="state"))
        case "cancel":
            lifecycle.cancel(fork, by=user)
        case "continue" | "step" | "to_node":
            lifecycle.answer(fork, form.answers(), form.until(), by=user)
    return redirect(link("fork", id=fork.pk))


@requires("viewer", on=_FORK)
def comparison_page(request: HttpRequest) -> HttpResponse:
    fork = _asked_for(request)
    name, thread_id = fork.copied_from
    if fork.parent_id and not Fork.objects.filter(pk=fork.parent_id).exists():
        return redirect(_side_by_side(fork, None))
    for opened in ((name, thread_id), (config.SANDBOX_SOURCE, fork.pk)):
        note_read(user_of(request), *opened)
    with compared(fork) as comparison:
        table = pairs.table(fork, comparison)
        first = table.divergence["step"] if table.divergence and table.shows_in_state else None
        differences = [] if first is None else list(islice(comparison.changes(first), changes.CHANGES_SHOWN))
    context = {
        "fork": fork,
        "thread_id": thread_id,
        "table": table,
        "cards": changes.cards(differences, None, {}),
        "ends": link("fork", id=fork.pk, tab="changes", other=thread_id, other_source=name),
    }
    return render(request, "forks/compare.html", context)


@requires("viewer", on=places.anywhere)
def pair_page(request: HttpRequest) -> HttpResponse:
    picked = forms.PairQuery(request.GET).checked()["pick"]
    found = sorted((visibility.fork_for(user_of(request), pk) for pk in picked if pk), key=lambda fork: fork.created_at)
    fork, other = found[-1], found[0] if len(found) > 1 else None
    is_its_source = fork.parent_id == (other.pk if other else "")
    return redirect(link("compare-fork", id=fork.pk) if is_its_source else _side_by_side(fork, other))


def _side_by_side(fork: Fork, other: Fork | None) -> str:
    """Returns the page that shows a fork beside another one, or else beside its production thread."""
    source, thread_id = (config.SANDBOX_SOURCE, other.pk) if other else (fork.source, fork.thread_id)
    return link("side-by-side", source, id=thread_id, other=fork.pk, other_source=config.SANDBOX_SOURCE)


@requires("operator", on=_FORK)
def export_page(request: HttpRequest) -> HttpResponse:
    fork = _asked_for(request)
    if request.method != "POST" and target_of(request) is not None:
        return editor.respond(request, config.SANDBOX_SOURCE, fork.pk, "")
    form = forms.ExportForm(posted(request), is_paused=fork.state == ForkState.PAUSED)
    if form.is_valid():
        with form.refusals():
            outcome, values = form.cleaned_data["outcome"], form.cleaned_data["value"]
            return download(fork, archives.archive(fork, outcome, values, by=user_of(request)))
    context = editor.context(request, config.SANDBOX_SOURCE, fork.pk, "")
    if not form.is_bound:
        expected = archives.suggested(fork)
        form.initial["outcome"] = expected["outcome"]
        rows = [(path, json.dumps(value, ensure_ascii=False)) for path, value in expected["values"].items()]
        context["rows"] = rows or [("", "")]
    context |= {"fork": fork, "form": form, "test_name": archives.name_of(fork)}
    return render(request, "forks/export.html", context, status=form.http_status)


def download(fork: Fork, archive: bytes) -> HttpResponse:
    return HttpResponse(
        archive, "application/zip", headers={"Content-Disposition": f'attachment; filename="{fork.pk}.zip"'}
    )


def _ask(ask: dict[str, Any]) -> dict[str, Any]:
    """Prepares one of a fork's `asks` for its page."""
    messages = messages_in("", ask["request"]) if ask["kind"] == "model" else None
    return {
        **ask,
        "headline": question_line(ask["request"]) if ask["kind"] == "interrupt" else "",
        "request": "" if messages or type(ask["request"]) is str else as_text(ask["request"])[0],
        "messages": [bubble(message, (), None) for message in (messages or [])[-40:]],
        "hint": _as_typed(ask.get("hint")),
    }


def _as_typed(hint: Any) -> str:
    """Returns what the source got in that place, as a person would type it. The page offers it and never assumes it."""
    if is_message(hint):
        calls = [{"name": call["name"], "args": call["args"]} for call in hint.get("tool_calls", ())]
        hint = {"content": hint["content"], "tool_calls": calls} if calls else hint["content"]
    if hint is None or form_of(hint):
        return ""
    return hint if type(hint) is str and hint[:1] not in '{["' else json.dumps(hint, ensure_ascii=False)
