import json
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.access import reach
from agentdebug.access.masking import mask
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.errors import BadInput, Conflict, Denied, Unavailable
from agentdebug.pages import link, target_of, whole_number
from agentdebug.typed import json_or_text
from checkpoints.forks.models import Fork
from checkpoints.history.values import fields_of
from checkpoints.repairs import interventions, preview, repairing, resuming
from checkpoints.repairs.models import Intervention, Repair, Resume
from checkpoints.repairs.preflight import preflight
from checkpoints.threads import editor, edits
from checkpoints.threads.debugger import changes
from checkpoints.threads.debugger.values import as_text
from checkpoints.threads.reading import note_read
from checkpoints.threads.registry import store_named

_PAGE = 50
_FORM_PROBLEMS = (BadInput, Conflict, Unavailable)


@requires("viewer")
def intervention_list(request: HttpRequest) -> HttpResponse:
    source, thread_id, offset = (
        request.GET.get("source", ""),
        request.GET.get("id", ""),
        whole_number(request, "offset"),
    )
    found: list[Intervention] = [
        *Repair.latest(source, thread_id)[: offset + _PAGE + 1],
        *Resume.latest(source, thread_id)[: offset + _PAGE + 1],
    ]
    for item in found:
        review.expire_if_due(item)
    found.sort(key=lambda item: (item.state == "proposed", item.created_at), reverse=True)
    more = len(found) > offset + _PAGE and link("repairs", source=source, id=thread_id, offset=offset + _PAGE)
    template = "repairs/list.html" if target_of(request) is None else "repairs/_of_thread.html"
    return render(request, template, {"items": found[offset : offset + _PAGE], "more": more})


@requires("none")
def waiting_count(request: HttpRequest) -> HttpResponse:
    mine = reach.records(user_of(request))
    count = sum(
        model.objects.filter(mine, state="proposed", expires_at__gt=timezone.now()).count()
        for model in (Repair, Resume)
    )
    return HttpResponse(str(count) if count or "zero" in request.GET else "")


@requires("operator")
def new_repair(request: HttpRequest) -> HttpResponse:
    source, thread_id = request.GET.get("source", ""), request.GET.get("id", "")
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, "")
    context, status = editor.context(request, source, thread_id, ""), 200
    if request.method == "POST":
        try:
            values, reason = editor.typed_values(request), request.POST.get("reason", "")
            options = {name: request.POST.get(name, "").strip() for name in ("as_node", "head")}
            return redirect(
                "repair", repairing.propose(source, thread_id, values, reason, **options, by=user_of(request)).pk
            )
        except _FORM_PROBLEMS as problem:
            context["problem"], status = problem, problem.status
    elif fork_id := request.GET.get("fork"):
        # Only the paths and values carry over. The repair is staged afresh, on production's own rows.
        fork = Fork.find(fork_id)
        context |= {**_filled_in(fork.edits, as_node=fork.as_node), "fork": fork}
    elif earlier_id := request.GET.get("like"):
        earlier = Repair.find(earlier_id)
        context |= _filled_in(earlier.edits, as_node=earlier.as_node, reason=earlier.reason)
    return render(request, "repairs/new.html", context, status=status)


def _filled_in(earlier: list[edits.Edit], **typed: str) -> dict[str, Any]:
    """A form row sets a value. It cannot remove one, or insert an item before others."""
    settable = [
        edit for edit in earlier if edit["kind"] == "changed" or (edit["kind"] == "added" and not edit["inserted"])
    ]
    rows = [(edit["path"], json.dumps(edit["new"], indent=2, ensure_ascii=False)) for edit in edits.described(settable)]
    return {"rows": rows or [("", "")], "typed": typed, "left_out": len(earlier) - len(settable)}


@requires("viewer")
def repair_page(request: HttpRequest, repair_id: int) -> HttpResponse:
    repair = Repair.find(repair_id)

    def context() -> dict[str, Any]:
        repairing.bring_up_to_date(repair)
        shown = preview.preview_of(repair)
        cards = shown and changes.cards(shown.difference.changes, None, shown.difference.lengths, whole=True)
        return {"preview": shown, "cards": cards, "edits": edits.described(repair.edits)}

    return _review(request, repair, repairing.WORKING, repairing.approve, context)


@requires("viewer")
def new_resume(request: HttpRequest) -> HttpResponse:
    source, thread_id = request.GET.get("source", ""), request.GET.get("id", "")
    context: dict[str, Any] = {"source": source, "thread_id": thread_id, "typed": request.POST}
    status = 200
    if request.method == "POST":
        typed = {
            name.removeprefix("answer-"): str(text) for name, text in request.POST.items() if name.startswith("answer-")
        }
        try:
            answers = {key: json_or_text(text, "The answer") for key, text in typed.items() if text.strip()}
            reason, head = request.POST.get("reason", ""), request.POST.get("head", "")
            return redirect(
                "resume", resuming.propose(source, thread_id, answers, reason, head=head, by=user_of(request)).pk
            )
        except _FORM_PROBLEMS as problem:
            context["problem"], status = problem, problem.status
    store = store_named(source)
    with store.read() as reader:
        plan = preflight(store, reader, thread_id).as_json()
    note_read(user_of(request), source, thread_id)
    for question in plan["questions"]:
        question |= {"typed": request.POST.get(f"answer-{question['id']}", ""), **_question(question["value"])}
    context |= {"plan": plan, "capabilities": store.capabilities, "back": link("thread", source, id=thread_id)}
    return render(request, "repairs/new_resume.html", context, status=status)


def _question(value: Any) -> dict[str, Any]:
    fields = fields_of(value) or {}
    offered: list[Any] = next(
        (fields[key] for key in ("answers", "options", "choices") if type(fields.get(key)) is list), []
    )
    choices = [(choice, json.dumps(choice, ensure_ascii=False)) for choice in offered[:8] if type(choice) is str]
    return {"text": "" if type(value) is str else as_text(value)[0], "choices": choices}


@requires("viewer")
def resume_page(request: HttpRequest, resume_id: int) -> HttpResponse:
    resume = Resume.find(resume_id)

    def context() -> dict[str, Any]:
        interventions.bring_up_to_date(resume)
        answered = [
            {
                **question,
                **_question(question["value"]),
                "answer": json.dumps(mask(resume.answers[question["id"]]), ensure_ascii=False),
            }
            for question in resume.plan["questions"]
            if question["id"] in resume.answers
        ]
        return {"plan": resume.plan, "answered": answered, "source": resume.source}

    return _review(request, resume, resuming.WORKING, resuming.approve, context)


def _review(
    request: HttpRequest,
    item: Intervention,
    working: tuple[str, ...],
    approve: Callable[..., None],
    context: Callable[[], dict[str, Any]],
) -> HttpResponse:
    if target_of(request) is not None:
        return HttpResponse(status=204) if item.state == request.GET.get("seen") else HttpResponseClientRefresh()
    user, problem = user_of(request), None
    if request.method == "POST":
        try:
            if "approve" in request.POST:
                approve(item, request.POST.get("digest", ""), by=user)
            else:
                review.reject(item, request.POST.get("note", ""), user)
            return redirect(request.path)
        except (*_FORM_PROBLEMS, Denied) as refusal:
            problem = refusal
    shown = context()
    note_read(user, item.source, item.thread_id)
    shown |= {
        "item": item,
        "problem": problem,
        "working": item.state in working,
        "obstacle": review.obstacle(item, user),
        "may_reject": user.has_role("operator" if user.pk == item.created_by_id else "approver"),
        "thread_url": link("thread", item.source, id=item.thread_id),
    }
    return render(request, f"repairs/{item.kind}.html", shown, status=problem.status if problem else 200)
