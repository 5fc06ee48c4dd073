"""The pages of resumes."""

import json
from dataclasses import asdict
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import require, requires, user_of
from agentdebug.core.errors import NotFound
from agentdebug.masking import mask
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link
from checkpoints.history.storage.rows import Ref
from checkpoints.production.common import interventions, presence, review_page
from checkpoints.production.models import Resume, ResumeState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.resumes import execution
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.resumes.forms import NewResumeQuery, ResumeForm
from checkpoints.production.resumes.preflight import preflight
from checkpoints.production.resumes.refill import refill_from
from checkpoints.threads.debugger.values import as_text
from checkpoints.threads.registry import store_named


@requires("viewer", on=places.thread)
def new_resume(request: HttpRequest) -> HttpResponse:
    query = NewResumeQuery(request.GET).checked()
    source, thread_id, user = query["source"], query["id"], user_of(request)
    if request.method == "POST":
        require(user, "operator", "propose a resume", places.Place(source, thread_id))
    store = store_named(source)
    with store.read() as reader:
        questions, plan = reader.head(thread_id).open_questions, preflight(store, reader, thread_id).as_json()
    form = ResumeForm(posted(request), questions, plan["questions"])
    if form.is_valid():
        with form.refusals():
            given = {name: form.cleaned_data[name] for name in ("answers", "reason", "head", "context")}
            return redirect("resume", resumes.propose(source, thread_id, **given, by=user).pk)
    refill = None
    if query["like"] and not form.is_bound:
        refill = refill_from(_earlier(query["like"], source, thread_id), questions, plan["questions"])
        form.initial = refill.typed
    note_read(user, source, thread_id)
    for question in plan["questions"]:
        question |= {**form.inputs_for(question["id"]), "text": _text(question)}
    context = {
        "source": source,
        "thread_id": thread_id,
        "form": form,
        "refill": refill,
        "plan": plan,
        "capabilities": store.capabilities,
        "back": link("thread", source, id=thread_id),
    }
    return render(request, "repairs/new_resume.html", context, status=form.http_status)


def _earlier(resume_id: int, source: str, thread_id: str) -> Resume:
    """Finds a resume of this thread only, as that is the one which the user is known to be allowed to read."""
    if not (found := Resume.objects.filter(pk=resume_id, source=source, thread_id=thread_id).first()):
        raise NotFound(f"This thread has no resume {resume_id}.")
    return found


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
        doubts = resumes.new_doubts(resume) if resume.state == ResumeState.PROPOSED else []
        blocked = next((doubt for doubt in doubts if doubt.verdict == "blocked"), None)
        steps = [Ref(resume.thread_id, "", step["checkpoint_id"]) for step in resume.steps]
        return {
            "plan": {**plan, "reasons": [*mask(list(map(asdict, doubts))), *plan.get("reasons", ())]},
            "obstacle": blocked and f"{blocked.title}, so this cannot be approved now.",
            "answered": answered,
            "kept": presence.kept(resume.source, steps),
            "source": resume.source,
            "runs_as": execution.identity_of(resume),
        }

    actions, mark = {"cancel": resumes.cancel}, quarantines.to_weigh(resume)
    return review_page.respond(request, resume, resumes.WORKING, resumes.approve, context, actions, quarantine=mark)
