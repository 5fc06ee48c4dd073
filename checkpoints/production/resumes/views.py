"""The pages of resumes."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import require, requires, user_of
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict
from agentdebug.core.parsing import parse_context
from agentdebug.masking import mask
from agentdebug.web.shortcuts import link
from checkpoints.history.paths import MISSING
from checkpoints.production.common import interventions, review_page
from checkpoints.production.models import Resume
from checkpoints.production.resumes import answer_forms, execution
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.resumes.preflight import preflight
from checkpoints.threads.debugger.values import as_text
from checkpoints.threads.registry import store_named


@requires("viewer", on=places.thread)
def new_resume(request: HttpRequest) -> HttpResponse:
    source, thread_id, typed, user = (
        request.GET.get("source", ""),
        request.GET.get("id", ""),
        request.POST,
        user_of(request),
    )
    if request.method == "POST":
        require(user, "operator", "propose a resume", places.Place(source, thread_id))
    store, problem = store_named(source), None
    with store.read() as reader:
        forms = {question.id: answer_forms.form_for(question) for question in reader.head(thread_id).open_questions}
        plan = preflight(store, reader, thread_id).as_json()
    asked = review.digest_of(plan["questions"])
    if request.method == "POST":
        try:
            given = {str(id_): answer_forms.answer_from(form, typed) for id_, form in forms.items()}
            answers = {id_: answer for id_, answer in given.items() if answer is not MISSING}
            if typed.get("asked", asked) != asked:  # a node's next question has the same id, at the same head
                raise Conflict("The thread now asks something else than this form showed. Look at it again.")
            made = resumes.propose(
                source,
                thread_id,
                answers,
                typed.get("reason", ""),
                head=typed.get("head", ""),
                context=parse_context(typed.get("context", "")),
                by=user,
            )
            return redirect("resume", made.pk)
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    note_read(user, source, thread_id)
    answered = typed if typed.get("asked", asked) == asked else QueryDict()
    context: dict[str, Any] = {
        "source": source,
        "thread_id": thread_id,
        "typed": typed,
        "plan": plan,
        "problem": problem,
    }
    context |= {"asked": asked, "capabilities": store.capabilities}
    for question in plan["questions"]:
        form = forms[question["id"]]
        question |= {
            "typed": answered.get(form.name, ""),
            "parts": answer_forms.shown(form, answered),
            "text": _text(question),
        }
    context["back"] = link("thread", source, id=thread_id)
    return render(request, "repairs/new_resume.html", context, status=problem.status if problem else 200)


def _text(question: dict[str, Any]) -> str:
    return "" if type(question["value"]) is str else as_text(question["value"])[0]


@requires("viewer", on=places.record(Resume, "resume_id"))
def resume_page(request: HttpRequest, resume_id: int) -> HttpResponse:
    resume = Resume.find(resume_id)

    def context() -> dict[str, Any]:
        interventions.bring_up_to_date(resume)
        plan, answers = mask(resume.plan), mask(resume.answers)
        answered = [
            {**question, "text": _text(question), "answer": json.dumps(answers[question["id"]], ensure_ascii=False)}
            for question in plan.get("questions", ())
            if question["id"] in answers
        ]
        return {"plan": plan, "answered": answered, "source": resume.source, "runs_as": execution.identity_of(resume)}

    return review_page.respond(request, resume, resumes.WORKING, resumes.approve, context, {"cancel": resumes.cancel})
