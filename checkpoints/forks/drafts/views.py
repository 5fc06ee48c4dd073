"""Shows a draft under the debugger, and the dialog that adds to it. Without htmx, each is a page of its own."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRedirect, retarget

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import BadInput, Conflict, NotFound, Problem
from agentdebug.masking import mask, scrub
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.drafts import editing, forms, lifecycle
from checkpoints.forks.drafts.dialogs import DIALOGS
from checkpoints.forks.inputs import fakes
from checkpoints.forks.models import Draft, Fork
from checkpoints.history.diffs import Change
from checkpoints.history.paths import parse_path
from checkpoints.history.queries.summaries import message_line
from checkpoints.history.subgraphs import node_path
from checkpoints.threads.debugger import changes
from checkpoints.threads.documents import label_of
from checkpoints.threads.registry import source_of


@requires("operator", on=places.thread)
def edit_page(request: HttpRequest) -> HttpResponse:
    asked = forms.EditQuery(request.GET).checked()
    source, thread_id, path = asked["source"], asked["id"], parse_path(asked["path"])
    with editing.opened(lifecycle.of_thread(source, thread_id, by=user_of(request))) as opened:
        ref = opened.locate(asked["at"])
        dialog = DIALOGS[asked["what"] or "value"](opened, ref, path, as_json=asked["json"])
        back = link("thread", source, id=thread_id, ns=ref.ns, at=ref.id)
        form = forms.EditForm(posted(request), initial=dialog.choices)
        if form.is_valid():
            with form.refusals():
                dialog.submit(form.cleaned_data)
                opened.save()
                is_page = target_of(request) is None
                return redirect(back) if is_page else retarget(_tray(request, source, thread_id), "#draft")
    typed = form["box"].value() or []
    context = {
        "dialog": dialog,
        "form": form,
        "boxes": [(box, typed[n] if n < len(typed) else box.text) for n, box in enumerate(dialog.boxes)],
        "choices": [form[name] for name in dialog.choices],
        "as_json": all(box.kind != "json" for box in dialog.boxes) and link("edit", **{**asked, "json": 1}),
        "back": back,
    }
    return _part(request, "drafts/_dialog.html", context, form.http_status)


@requires("operator", on=places.thread)
def draft_page(request: HttpRequest) -> HttpResponse:
    asked = forms.DraftQuery(request.GET).checked()
    source, thread_id = asked["source"], asked["id"]
    if request.method != "POST":
        return _tray(request, source, thread_id)
    try:
        fork = _act(request, source, thread_id, forms.DraftForm(request.POST).checked())
    except Problem as problem:
        return _tray(request, source, thread_id, problem)
    url = link("fork", id=fork.pk) if fork else link("thread", source, id=thread_id)
    if target_of(request) is None:
        return redirect(url)
    return HttpResponseClientRedirect(url) if fork else _tray(request, source, thread_id)


def _act(request: HttpRequest, source: str, thread_id: str, pressed: dict[str, Any]) -> Fork | None:
    """Does what the pressed button says. Returns the fork, if it made one."""
    user, (action, _, number) = user_of(request), pressed["action"].partition(" ")
    if action == "discard":
        lifecycle.discard(source, thread_id, by=user)
        return None
    draft = lifecycle.as_seen(source, thread_id, pressed["revision"], by=user)
    with editing.opened(draft) as opened:
        if action != "run":
            _change(opened, action, int(number or 0))
            opened.save()
            return None
        start = opened.checked(opened.locate(pressed["at"] or draft.checkpoint_id))
    fork = forks.create(source, thread_id, lifecycle.experiment_of(draft, start.id, follow=pressed["follow"]), by=user)[
        0
    ]
    lifecycle.note_run(draft, fork)
    return fork


def _change(opened: editing.Editing, action: str, number: int) -> None:
    draft = opened.draft
    match action:
        case "undo" if number < len(draft.edits):
            opened.undo(number)
        case "also" | "also-all":
            opened.take_offers(slice(number, number + 1) if action == "also" else slice(None))
        case "no-fake":
            draft.fakes = fakes.without_case(draft.fakes, number)
        case "no-reply":
            del draft.replies[number : number + 1]
        case "no-options":
            draft.options = {}
        case _:
            raise BadInput("The draft has no such row.")


def _tray(request: HttpRequest, source: str, thread_id: str, problem: Problem | None = None) -> HttpResponse:
    place = {"source": source, "id": thread_id}
    context: dict[str, Any] = {
        "url": link("draft", **place),
        "problem": problem,
        "back": link("thread", source, id=thread_id),
    }
    try:
        draft = lifecycle.of_thread(source, thread_id, by=user_of(request))
        if draft.pk:
            with editing.opened(draft) as opened:
                context |= {**described(opened), **_ways_on(opened, place)}
    except (NotFound, Conflict) as fault:  # its step or its key is gone, and it can still be discarded
        context |= {"problem": fault, "unusable": True}
    return _part(request, "drafts/_tray.html", context, problem.status if problem else 200)


def described(opened: editing.Editing) -> dict[str, Any]:
    """Returns the rows of a draft, for any page that shows it."""
    draft = opened.draft
    return {
        "draft": draft,
        "draft_step": opened.reader.header(opened.start).step,
        "draft_inside": " › ".join(node_path(draft.ns)),
        "draft_edits": [_row(change) for change in opened.changes],
        "draft_fakes": fakes.as_rows(scrub(draft.fakes)),
        "draft_replies": reply_lines(draft.replies),
    }


def reply_lines(replies: list[dict[str, Any]]) -> list[tuple[int, str]]:
    """Returns the step and the gist of each written reply."""
    return [(reply["replaces"]["step"], message_line(mask({"$message": "ai", **reply["answer"]}))) for reply in replies]


def _row(change: Change) -> dict[str, Any]:
    return {"label": label_of(change.path), "lines": changes.lines(change, None)}


def _ways_on(opened: editing.Editing, place: dict[str, str]) -> dict[str, Any]:
    draft: Draft = opened.draft
    capabilities, starts = source_of(*draft.copied_from).capabilities, opened.starts()
    no_repair = capabilities.edit or ("" if draft.edits else "Fakes and written replies are only for the sandbox.")
    return {
        "offers": [_row(change) for change in opened.offers()],
        "starts": starts,
        "options": [name.replace("_", " ") for name in draft.options if name != "follow"],
        "no_fork": capabilities.fork,
        "no_repair": no_repair,
        "more_url": link("new-fork", **place, at=starts[0][0].ref.id, draft=draft.revision),
        "repair_url": link("new-repair", **place, draft=draft.revision),
    }


def _part(request: HttpRequest, template: str, context: dict[str, Any], status: int) -> HttpResponse:
    is_page = target_of(request) is None
    return render(
        request,
        "drafts/page.html" if is_page else template,
        {**context, "part": template, "is_page": is_page},
        status=status,
    )
