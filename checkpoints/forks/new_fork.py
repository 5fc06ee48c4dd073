"""The page with every choice for a new fork."""

from dataclasses import replace
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, require, requires, user_of
from agentdebug.core.errors import BadInput, Conflict, Unavailable
from agentdebug.masking import scrub
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.forks import forms, lifecycle
from checkpoints.forks.drafts import editing
from checkpoints.forks.drafts import lifecycle as drafts
from checkpoints.forks.drafts.views import described
from checkpoints.forks.inputs import fakes
from checkpoints.forks.models import Draft, Fork
from checkpoints.memories.tables import NoStore
from checkpoints.threads import names
from checkpoints.threads.debugger import editor

_NOT_TOOLS = ("embeddings", "token_count")  # these can be faked too


@requires("operator", on=places.thread)
def new_fork_page(request: HttpRequest) -> HttpResponse:
    asked = forms.NewForkQuery(request.GET).checked()
    source, thread_id, at = asked["source"], asked["id"], asked["at"]
    require(user := user_of(request), "operator", "fork a thread", Place(source, thread_id))
    if target_of(request) is not None:
        return editor.respond(request, source, thread_id, at)
    context, production = editor.context(request, source, thread_id, at), lifecycle.production_of(source, thread_id)[0]
    live, status = config.source(production).sandbox.live, 200
    initial = {"follow": asked["follow"], "base": asked["base"], "max_calls": live.max_calls}
    if source == config.SANDBOX_SOURCE:
        context["nodes"] = sorted({*context["nodes"], *Fork.find(thread_id).nodes})
    if draft := asked["draft"] and drafts.as_seen(source, thread_id, asked["draft"], by=user):
        with editing.opened(draft) as opened:
            opened.checked(context["ref"])
            context |= described(opened)
        initial |= _initial(draft)
    form = forms.NewForkForm(posted(request), initial=initial)
    rows = form.fake_rows()
    try:
        if name := forms.FakeSetForm(request.POST).checked()["use_set"]:
            form = form.unsent()
            rows = _with_set(rows, fakes.as_rows(scrub(fakes.named_set(production, name, by=user))))
        elif form.is_valid() and (fork := _create(form, production, context, user)):
            return redirect(link("fork", id=fork.pk))
        if not context["capabilities"].fork and allowed(user, "viewer", Place(production)):
            context["sets"] = list(fakes.sets_of(production, by=user))
    except (BadInput, Conflict, Unavailable, NoStore) as problem:
        context["problem"], status = problem, problem.status
    context |= {"form": form, "fakes": rows or [fakes.Row()], "live": live}
    context["typed"] = {"as_node": form["as_node"].value() or ""}
    context["may_save"] = allowed(user, "operator", Place(production))
    context["memory_url"] = allowed(user, "memory", Place(production)) and link("memories", production)
    return render(request, "forks/new.html", context, status=form.http_status if form.errors else status)


def _initial(draft: Draft) -> dict[str, Any]:
    """Fills the form with the choices that a draft has kept. The context may hold secrets, so it stays in the draft."""
    options = draft.options
    plain = {name: options[name] for name in ("as_node", "follow", "base") if name in options}
    return {
        **plain,
        **scrub(options.get("live", {})),
        "live": "live" in options,
        "memory": "\n".join(options.get("memory", ())),
    }


def _with_set(typed: list[fakes.Row], saved: list[fakes.Row]) -> list[fakes.Row]:
    """Adds a set's rows, apart from those for which the form already has a row with the same tool and arguments."""
    have = {(row.tool.strip(), "".join(row.when.split())) for row in typed}
    new = (row for row in saved if (row.tool, "".join(row.when.split())) not in have)
    return [*(row for row in typed if row.tool or row.result), *new]


def _create(form: forms.NewForkForm, production: str, shown: dict[str, Any], user: User) -> Fork | None:
    """Makes the fork, and then saves its fakes if the form names a set. Returns None if the form got an error."""
    asked, typed, draft = form.experiment(shown["ref"].id), form.cleaned_data, shown.get("draft")
    own_fakes = asked.fakes
    if draft:
        context = draft.options.get("context") if asked.context is None else asked.context
        faked = fakes.joined(draft.fakes, own_fakes)
        asked = replace(asked, changes=drafts.changes_of(draft), fakes=faked, replies=draft.replies, context=context)
    if not typed["new_names"]:
        _refuse_unknown_names(form, shown, asked, list(own_fakes))
    if typed["save_as"]:
        with form.refusals("save_as"):
            fakes.refuse_loss(production, typed["save_as"], own_fakes, replace=typed["replace"], by=user)
    if not form.errors:
        with form.refusals():
            fork = lifecycle.create(shown["source"], shown["ref"].thread_id, asked, by=user)[0]
            if typed["save_as"]:
                fakes.save_set(production, typed["save_as"], own_fakes, by=user)
            if draft:
                drafts.note_run(draft, fork)
            return fork
    return None


def _refuse_unknown_names(
    form: forms.NewForkForm, shown: dict[str, Any], asked: lifecycle.Experiment, tools: list[str]
) -> None:
    with form.refusals("value"):
        editor.refuse_new_keys(shown, asked.values, asked.changes)
    with form.refusals("as_node"):
        if asked.as_node:
            names.refuse_unknown("node", asked.as_node, shown["nodes"])
    with form.refusals("result"):
        for tool in (tool for tool in tools if tool not in _NOT_TOOLS):
            names.refuse_unknown("tool", tool, shown["tools"])
