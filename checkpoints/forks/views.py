import json
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import allowed, require, requires, user_of
from agentdebug.core.errors import BadInput, Conflict, Unavailable
from agentdebug.masking import mask, scrub
from agentdebug.web.shortcuts import link, target_of, whole_number
from checkpoints.doctor.case import WRITE_BYTES
from checkpoints.forks import findings, forms, visibility
from checkpoints.forks import lifecycle as fork_lifecycle
from checkpoints.forks.exports import archives
from checkpoints.forks.inputs import fakes, fork_store
from checkpoints.forks.models import Fork
from checkpoints.forks.sandbox import compared, copied_job
from checkpoints.forks.states import WAITING, WORKING
from checkpoints.history.messages import messages_in
from checkpoints.history.queries.summaries import line, question_line
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import form_of, is_message
from checkpoints.memories.tables import NoStore
from checkpoints.threads import edits
from checkpoints.threads.debugger import changes, editor, page
from checkpoints.threads.debugger.conversation import bubble
from checkpoints.threads.debugger.timeline import Timeline
from checkpoints.threads.debugger.values import as_text

_PAGE = 50
_FORM_PROBLEMS = (BadInput, Conflict, Unavailable, NoStore)
_FORK = places.record(Fork)
_WRITES_SHOWN = 20


def _asked_for(request: HttpRequest) -> Fork:
    return visibility.fork_for(user_of(request), request.GET.get("id", ""))


@requires("viewer", on=places.anywhere)
def fork_list(request: HttpRequest) -> HttpResponse:
    source, thread_id, offset = (
        request.GET.get("source", ""),
        request.GET.get("id", ""),
        whole_number(request, "offset"),
    )
    forks = list(visibility.forks_for(user_of(request), source, thread_id)[offset : offset + _PAGE + 1])
    more = len(forks) > _PAGE and link("forks", source=source, id=thread_id, offset=offset + _PAGE)
    template = "forks/list.html" if target_of(request) is None else "forks/_of_thread.html"
    return render(request, template, {"forks": forks[:_PAGE], "more": more})


@requires("operator", on=places.thread)
def new_fork(request: HttpRequest) -> HttpResponse:
    source, thread_id, at = (request.GET.get(name, "") for name in ("source", "id", "at"))
    require(user := user_of(request), "operator", "fork a thread", Place(source, thread_id))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    context, status = editor.context(request, source, thread_id, at), 200
    production, rows = fork_lifecycle.production_of(source, thread_id)[0], forms.fake_rows(request)
    try:
        if name := request.POST.get("use_set"):
            saved = scrub(fakes.named_set(production, name, by=user))
            rows = [*(row for row in rows if row.tool), *fakes.as_rows(saved)]
        elif request.method == "POST":
            asked = forms.experiment(request, context["ref"].id)
            if name := request.POST.get("save_as", "").strip():
                fakes.save_set(production, name, asked.fakes, by=user)
            return redirect(link("fork", id=fork_lifecycle.create(source, thread_id, asked, by=user)[0].pk))
        if not context["capabilities"].fork and allowed(user, "viewer", Place(production)):
            context["sets"] = list(fakes.sets_of(production, by=user))
    except _FORM_PROBLEMS as problem:
        context["problem"], status = problem, problem.status
    context |= {"fakes": rows or [fakes.Row()], "live": config.source(production).sandbox.live}
    context["may_save"] = allowed(user, "operator", Place(production))
    context["memory_url"] = allowed(user, "memory", Place(production)) and link("memories", production)
    context["typed"] = request.POST or {"follow": request.GET.get("follow"), "base": request.GET.get("base", "")}
    return render(request, "forks/new.html", context, status=status)


@requires("viewer", on=_FORK)
def fork_page(request: HttpRequest) -> HttpResponse:
    fork, problem = _asked_for(request), None
    if request.GET.get("part") == "progress":
        if fork.state not in WORKING:
            return HttpResponseClientRefresh()
        return render(request, "forks/_progress.html", {"fork": fork, "working": True})
    if request.GET.get("part") == "step":
        note_read(user_of(request), config.SANDBOX_SOURCE, fork.pk)
        return render(request, "forks/_step.html", fork_lifecycle.step_detail(fork, whole_number(request, "number")))
    if request.method == "POST":
        try:
            return _steer(request, fork)
        except _FORM_PROBLEMS as refusal:
            problem = refusal
    name, thread_id = fork.copied_from
    repairable = fork.edits and not fork.ns and not fork.parent_id
    context = {
        "fork": fork,
        "working": fork.state in WORKING,
        "waiting": fork.state in WAITING,
        "asks": [_ask(ask, request.POST.get(f"answer-{ask['key']}")) for ask in fork_lifecycle.asks_of(fork)],
        "edits": [{**edit, "new": as_text(edit["new"])[0]} for edit in edits.described(fork.edits)],
        "fakes": fakes.as_rows(scrub(fork.fakes)),
        "live": mask(fork.live),
        "findings": [
            {**found, "lines": findings.diff_lines(found["diff"])} for found in fork_lifecycle.findings_of(fork)
        ],
        "unused_fakes": fork_lifecycle.unused_fakes(fork),
        "nodes": fork.state in WAITING and copied_job(fork)["thread"]["nodes"],
        "origin": {"id": thread_id, "url": link("thread", name, id=thread_id, ns=fork.ns, at=fork.checkpoint_id)},
        "repair_url": repairable and link("new-repair", source=fork.source, id=fork.thread_id, fork=fork.pk),
        "answer_problem": problem,
        "remembered": fork_store.changes(fork)[-_WRITES_SHOWN:],
    }
    response = page.respond(request, config.SANDBOX_SOURCE, "forks/fork.html", **context)
    response.status_code = problem.status if problem else response.status_code
    return response


def _steer(request: HttpRequest, fork: Fork) -> HttpResponse:
    if "delete" in request.POST:
        fork_lifecycle.delete(fork, by=user_of(request))
        return redirect("forks")
    if "cancel" in request.POST:
        fork_lifecycle.cancel(fork, by=user_of(request))
    else:
        fork_lifecycle.answer(fork, forms.answers(request), forms.until(request), by=user_of(request))
    return redirect(link("fork", id=fork.pk))


@requires("viewer", on=_FORK)
def comparison_page(request: HttpRequest) -> HttpResponse:
    fork = _asked_for(request)
    name, thread_id = fork.copied_from
    with compared(fork) as comparison:
        found, shared = comparison.divergence(), comparison.fork.keys() & comparison.source.keys()
        first = found["step"] if found else max(shared, default=0)
        numbers = sorted(n for n in comparison.fork.keys() | comparison.source.keys() if n >= first)
        sides = [
            _column(comparison.theirs, comparison.source, numbers, name),
            _column(comparison.ours, comparison.fork, numbers, config.SANDBOX_SOURCE),
        ]
        differences = list(islice(comparison.changes(first), changes.CHANGES_SHOWN)) if found else []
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
    """Each step with the one that it came from, which may lie before the fork's start."""

    def cell(step: Step) -> dict[str, Any]:
        ref = step.header.ref
        parents = reader.steps(reader.rows.headers([ref._replace(id=step.header.parent_id or "")]), WRITE_BYTES)
        row = Timeline(reader, Subgraphs(reader, ref.thread_id), ()).made(step, next(iter(parents), None))
        return {"row": row, "next": step.next, "url": link("thread", source, id=ref.thread_id, at=ref.id)}

    return [cell(steps[number]) if number in steps else None for number in numbers]


@requires("operator", on=_FORK)
def export_page(request: HttpRequest) -> HttpResponse:
    fork, problem = _asked_for(request), None
    if request.method == "POST":
        outcome = request.POST.get("outcome", "")
        rows = list(zip(request.POST.getlist("path"), request.POST.getlist("value"), strict=False))
        try:
            return download(fork, archives.archive(fork, outcome, editor.typed_values(request), by=user_of(request)))
        except _FORM_PROBLEMS as refusal:
            problem = refusal
    elif target_of(request) is not None:
        return editor.respond(request, config.SANDBOX_SOURCE, fork.pk, "")
    else:
        expected = archives.suggested(fork)
        outcome = expected["outcome"]
        rows = [(path, json.dumps(value, ensure_ascii=False)) for path, value in expected["values"].items()]
    context = editor.context(request, config.SANDBOX_SOURCE, fork.pk, "")
    context |= {"fork": fork, "outcome": outcome, "rows": rows or [("", "")], "problem": problem}
    return render(request, "forks/export.html", context, status=problem.status if problem else 200)


def download(fork: Fork, archive: bytes) -> HttpResponse:
    return HttpResponse(
        archive, "application/zip", headers={"Content-Disposition": f'attachment; filename="{fork.pk}.zip"'}
    )


def _ask(ask: dict[str, Any], typed: str | None) -> dict[str, Any]:
    """What the source got in that place is offered, and never assumed."""
    hint: Any = ask.get("hint")
    if is_message(hint):
        calls = [{"name": call["name"], "args": call["args"]} for call in hint.get("tool_calls", ())]
        hint = {"content": hint["content"], "tool_calls": calls} if calls else hint["content"]
    messages = messages_in("", ask["request"]) if ask["kind"] == "model" else None
    return {
        **ask,
        "headline": question_line(ask["request"])
        if ask["kind"] == "interrupt"
        else ""
        if messages or ask["kind"] == "node"
        else line(ask["request"]),
        "request": "" if messages or type(ask["request"]) is str else as_text(ask["request"])[0],
        "messages": [bubble(message, (), None) for message in (messages or [])[-40:]],
        "hint": ""
        if hint is None or form_of(hint)
        else hint
        if type(hint) is str and hint[:1] not in '{["'
        else json.dumps(hint, ensure_ascii=False),
        "typed": typed or "",
    }
