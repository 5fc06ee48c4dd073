"""The pages that list, make, steer, compare and export forks."""

import json
from itertools import islice
from operator import itemgetter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import allowed, require, requires, user_of
from agentdebug.core.errors import BadInput, Conflict, Unavailable
from agentdebug.masking import mask, scrub
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.case import WRITE_BYTES
from checkpoints.forks import findings, forms, lifecycle, visibility
from checkpoints.forks.exports import archives
from checkpoints.forks.inputs import fakes, fork_store
from checkpoints.forks.models import Fork, Trial
from checkpoints.forks.sandbox import compared, copied_job
from checkpoints.forks.states import WAITING, WORKING, ForkState
from checkpoints.history.messages import messages_in
from checkpoints.history.queries.summaries import question_line
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import form_of, is_message
from checkpoints.memories.tables import NoStore
from checkpoints.threads import edits
from checkpoints.threads.debugger import changes, editor, page
from checkpoints.threads.debugger.conversation import bubble
from checkpoints.threads.debugger.timeline import Timeline
from checkpoints.threads.debugger.values import as_text

_PAGE = 50
_FORK = places.record(Fork)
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
    template = "forks/list.html" if target_of(request) is None else "forks/_of_thread.html"
    bisections = [] if offset else visibility.bisections_for(user_of(request), source, thread_id)[:_BISECTIONS_SHOWN]
    return render(request, template, {"forks": forks[:_PAGE], "more": more, "bisections": bisections})


@requires("operator", on=places.thread)
def new_fork(request: HttpRequest) -> HttpResponse:
    asked = forms.NewForkQuery(request.GET).checked()
    source, thread_id, at = asked["source"], asked["id"], asked["at"]
    require(user := user_of(request), "operator", "fork a thread", Place(source, thread_id))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    context, production = editor.context(request, source, thread_id, at), lifecycle.production_of(source, thread_id)[0]
    live, status = config.source(production).sandbox.live, 200
    initial = {"follow": asked["follow"], "base": asked["base"], "max_calls": live.max_calls}
    form = forms.NewForkForm(posted(request), initial=initial)
    rows = form.fake_rows()
    try:
        if name := forms.FakeSetForm(request.POST).checked()["use_set"]:
            form = form.unsent()
            saved = scrub(fakes.named_set(production, name, by=user))
            rows = [*(row for row in rows if row.tool), *fakes.as_rows(saved)]
        elif form.is_valid() and (fork := _create(form, production, context["ref"], source, user)):
            return redirect(link("fork", id=fork.pk))
        if not context["capabilities"].fork and allowed(user, "viewer", Place(production)):
            context["sets"] = list(fakes.sets_of(production, by=user))
    except (BadInput, Conflict, Unavailable, NoStore) as problem:
        context["problem"], status = problem, problem.status
    context |= {"form": form, "fakes": rows or [fakes.Row()], "live": live}
    context["may_save"] = allowed(user, "operator", Place(production))
    context["memory_url"] = allowed(user, "memory", Place(production)) and link("memories", production)
    return render(request, "forks/new.html", context, status=form.http_status if form.errors else status)


def _create(form: forms.NewForkForm, production: str, start: Ref, source: str, user: User) -> Fork | None:
    """Saves the fakes if the form names a set, and makes the fork. Returns None if the form got an error instead."""
    experiment = form.experiment(start.id)
    if name := form.cleaned_data["save_as"]:
        with form.refusals("save_as"):
            fakes.save_set(production, name, experiment.fakes, by=user)
    if not form.errors:
        with form.refusals():
            return lifecycle.create(source, start.thread_id, experiment, by=user)[0]
    return None


@requires("viewer", on=_FORK)
def fork_page(request: HttpRequest) -> HttpResponse:
    asked = forms.ForkQuery(request.GET).checked()
    fork = visibility.fork_for(user_of(request), asked["id"])
    if asked["part"] == "progress":
        if fork.state not in WORKING:
            return HttpResponseClientRefresh()
        return render(request, "forks/_progress.html", {"fork": fork, "working": True})
    if asked["part"] == "step":
        note_read(user_of(request), config.SANDBOX_SOURCE, fork.pk)
        return render(request, "forks/_step.html", lifecycle.step_detail(fork, asked["number"]))
    asks = lifecycle.asks_of(fork)
    form = forms.SteerForm(asks, posted(request))
    if form.is_valid():
        with form.refusals():
            return _steer(fork, form, user_of(request))
    name, thread_id = fork.copied_from
    repairable = fork.edits and not fork.ns and not fork.parent_id
    context = {
        "fork": fork,
        "form": form,
        "trial": Trial.objects.filter(fork=fork).first(),
        "working": fork.state in WORKING,
        "waiting": fork.state in WAITING,
        "asks": [{**_ask(ask), "field": form.field_for(ask)} for ask in asks],
        "edits": [{**edit, "new": as_text(edit["new"])[0]} for edit in edits.described(fork.edits)],
        "fakes": fakes.as_rows(scrub(fork.fakes)),
        "live": mask(fork.live),
        "findings": [{**found, "lines": findings.diff_lines(found["diff"])} for found in lifecycle.findings_of(fork)],
        "unused_fakes": lifecycle.unused_fakes(fork),
        "nodes": fork.state in WAITING and copied_job(fork)["thread"]["nodes"],
        "origin": {"id": thread_id, "url": link("thread", name, id=thread_id, ns=fork.ns, at=fork.checkpoint_id)},
        "repair_url": repairable and link("new-repair", source=fork.source, id=fork.thread_id, fork=fork.pk),
        "remembered": fork_store.changes(fork)[-_WRITES_SHOWN:],
    }
    response = page.respond(request, config.SANDBOX_SOURCE, "forks/fork.html", **context)
    response.status_code = form.http_status if form.errors else response.status_code
    return response


def _steer(fork: Fork, form: forms.SteerForm, user: User) -> HttpResponse:
    match form.cleaned_data["action"]:
        case "delete":
            lifecycle.delete(fork, by=user)
            return redirect("forks")
        case "cancel":
            lifecycle.cancel(fork, by=user)
        case "continue" | "step" | "to_node":
            lifecycle.answer(fork, form.answers(), form.until(), by=user)
    return redirect(link("fork", id=fork.pk))


@requires("viewer", on=_FORK)
def comparison_page(request: HttpRequest) -> HttpResponse:
    fork = _asked_for(request)
    name, thread_id = fork.copied_from
    with compared(fork) as comparison:
        in_state, shared = comparison.divergence(), comparison.fork.keys() & comparison.source.keys()
        # The fork's own record knows of errors and questions too, which the states do not show.
        found = min(filter(None, [in_state, fork.divergence]), key=itemgetter("step"), default=None)
        first = found["step"] if found else max(shared, default=0)
        numbers = sorted(n for n in comparison.fork.keys() | comparison.source.keys() if n >= first)
        sides = [
            _column(comparison.theirs, comparison.source, numbers, name),
            _column(comparison.ours, comparison.fork, numbers, config.SANDBOX_SOURCE),
        ]
        shows = found and found is in_state
        differences = list(islice(comparison.changes(first), changes.CHANGES_SHOWN)) if shows else []
    for opened in ((name, thread_id), (config.SANDBOX_SOURCE, fork.pk)):
        note_read(user_of(request), *opened)
    context = {
        "fork": fork,
        "thread_id": thread_id,
        "divergence": found,
        "cards": changes.cards(differences, None, {}),
        "pairs": list(zip(numbers, zip(*sides, strict=True), strict=True)),
        "ends": link("fork", id=fork.pk, tab="changes", other=thread_id, other_source=name),
    }
    return render(request, "forks/compare.html", context)


def _column(reader: Reader, steps: dict[int, Step], numbers: list[int], source: str) -> list[dict[str, Any] | None]:
    """Returns one side of the comparison: a cell for each step number, or None where this side lacks the step."""

    def cell(step: Step) -> dict[str, Any]:
        ref = step.header.ref
        parents = reader.steps(reader.rows.headers([ref._replace(id=step.header.parent_id or "")]), WRITE_BYTES)
        row = Timeline(reader, Subgraphs(reader, ref.thread_id), ()).made(step, next(iter(parents), None))
        return {"row": row, "next": step.next, "url": link("thread", source, id=ref.thread_id, at=ref.id)}

    return [cell(steps[number]) if number in steps else None for number in numbers]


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
    return render(request, "forks/export.html", {**context, "fork": fork, "form": form}, status=form.http_status)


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
