import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.access.roles import requires, user_of
from agentdebug.config import SANDBOX_SOURCE
from agentdebug.errors import BadInput, Conflict, Unavailable
from agentdebug.pages import link, target_of, whole_number
from agentdebug.typed import json_or_text
from checkpoints.forks import forking
from checkpoints.forks.models import WAITING, WORKING, Fork
from checkpoints.history.messages import messages_in
from checkpoints.history.summaries import line, question_line
from checkpoints.history.values import Value, form_of, is_message
from checkpoints.threads import editor, edits
from checkpoints.threads.debugger import page
from checkpoints.threads.debugger.conversation import bubble
from checkpoints.threads.debugger.values import as_text

_PAGE = 50


@requires("viewer")
def fork_list(request: HttpRequest) -> HttpResponse:
    source, thread_id, offset = (
        request.GET.get("source", ""),
        request.GET.get("id", ""),
        whole_number(request, "offset"),
    )
    forks = list(Fork.latest(source, thread_id)[offset : offset + _PAGE + 1])
    more = len(forks) > _PAGE and link("forks", source=source, id=thread_id, offset=offset + _PAGE)
    template = "forks/list.html" if target_of(request) is None else "forks/_of_thread.html"
    return render(request, template, {"forks": forks[:_PAGE], "more": more})


@requires("operator")
def new_fork(request: HttpRequest) -> HttpResponse:
    source, thread_id, at = (request.GET.get(name, "") for name in ("source", "id", "at"))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    context, status = editor.context(request, source, thread_id, at), 200
    tools, results = request.POST.getlist("tool"), request.POST.getlist("result")
    if request.method == "POST":
        try:
            fork, _ = forking.create(
                source,
                thread_id,
                at=context["ref"].id,
                values=editor.typed_values(request),
                as_node=request.POST.get("as_node", "").strip(),
                fakes=_typed_fakes(tools, results),
                follow="follow" in request.POST,
                by=user_of(request),
            )
            return redirect(link("fork", id=fork.pk))
        except (BadInput, Conflict, Unavailable) as problem:
            context["problem"], status = problem, problem.status
    context["fakes"] = list(zip(tools, results, strict=False)) or [("", "")]
    return render(request, "forks/new.html", context, status=status)


def _typed_fakes(tools: list[str], results: list[str]) -> dict[str, Value]:
    fakes = {}
    for tool, result in zip(map(str.strip, tools), results, strict=False):
        if result.strip() and not tool:
            raise BadInput("Name the tool that gives this result.")
        if tool:
            fakes[tool] = json_or_text(result, f"The result of {tool}")
    return fakes


@requires("viewer")
def fork_page(request: HttpRequest) -> HttpResponse:
    fork = Fork.find(request.GET.get("id", ""))
    if request.GET.get("part") == "progress":
        if fork.state not in WORKING:
            return HttpResponseClientRefresh()
        return render(request, "forks/_progress.html", {"fork": fork, "working": True})
    problem = None
    if request.method == "POST":
        typed = {
            name.removeprefix("answer-"): text for name, text in request.POST.items() if name.startswith("answer-")
        }
        try:
            answers = {key: json_or_text(str(text), "The answer") for key, text in typed.items() if str(text).strip()}
            forking.answer(fork, answers, by=user_of(request))
            return redirect(link("fork", id=fork.pk))
        except (BadInput, Conflict) as refusal:
            problem = refusal
    origin = (SANDBOX_SOURCE, fork.parent_id) if fork.parent_id else (fork.source, fork.thread_id)
    context = {
        "fork": fork,
        "working": fork.state in WORKING,
        "waiting": fork.state in WAITING,
        "asks": [_ask(ask, request.POST.get(f"answer-{ask['key']}")) for ask in fork.asks],
        "edits": [{**edit, "new": as_text(edit["new"])[0]} for edit in edits.described(fork.edits)],
        "fakes": [(tool, as_text(result)[0]) for tool, result in fork.fakes.items()],
        "origin": {"id": origin[1], "url": link("thread", origin[0], id=origin[1], ns=fork.ns, at=fork.checkpoint_id)},
        "compare": link("fork", id=fork.pk, tab="changes", other=origin[1], other_source=origin[0]),
        "repair_url": fork.edits
        and not fork.ns
        and not fork.parent_id
        and link("new-repair", source=fork.source, id=fork.thread_id, fork=fork.pk),
        "answer_problem": problem,
    }
    response = page.respond(request, SANDBOX_SOURCE, "forks/fork.html", **context)
    response.status_code = problem.status if problem else response.status_code
    return response


def _ask(ask: dict[str, Any], typed: str | None) -> dict[str, Any]:
    """What the source got in that place is offered, and never assumed."""
    hint = ask["hint"]
    if is_message(hint):
        calls = [{"name": call["name"], "args": call["args"]} for call in hint.get("tool_calls", ())]
        hint = {"content": hint["content"], "tool_calls": calls} if calls else hint["content"]
    messages = messages_in("", ask["request"]) if ask["kind"] == "model" else None
    return {
        **ask,
        "headline": question_line(ask["request"])
        if ask["kind"] == "interrupt"
        else ""
        if messages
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
