"""The routes that every kind of proposal has."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places, visibility
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal
from agentdebug.web.schemas import Approval, Limit, Offset, Rejection


class Description(NamedTuple):
    """`build` describes a proposal, and `schema` checks what it built."""

    schema: Any
    build: Callable[[Any], Any]


def add_review_routes(
    router: Router,
    plural: str,
    model: type[Proposal],
    *,
    approve: Callable[..., None],
    bring_up_to_date: Callable[[Any], None],
    in_lists: Description,
    in_full: Description,
    end_if_out_of_date: Callable[[Proposal], None] = review.expire_if_due,
) -> Callable[..., Any]:
    """Adds the routes that list, get, approve and reject one kind of proposal. Returns the one that gets it."""
    name, here = str(model._meta.model_name), places.record(model)

    def named(verb: str, description: str, what: str = name) -> dict[str, Any]:
        return {
            "operation_id": f"{verb}_{what}",
            "url_name": f"{verb}_{plural}",
            "summary": f"{verb.capitalize()} {what}",
            "description": description,
        }

    def described(request: HttpRequest, found: Proposal) -> Any:
        if found.thread_id:
            note_read(user_of(request), found.source, found.thread_id)
        return in_full.build(found)

    listing = named("list", f"Returns the {plural} that you may see, newest first.", plural)
    getting = named("get", f"Returns the {name} in full.")
    approving = named(
        "approve",
        f"Approves the {name} that has this `digest`. The answer is 403 for its proposer, and 409 if it is out of date"
        " or has another digest.",
    )
    rejecting = named("reject", f"Rejects the {name}. An operator may reject only their own.")

    @router.get(f"/{plural}", response=list[in_lists.schema], **listing)  # type: ignore[name-defined]
    @requires("viewer", on=places.anywhere)
    def list_all(
        request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
    ) -> list[Any]:
        visible = model.latest(source, thread_id).filter(visibility.records(user_of(request)))
        page = list(visible[offset : offset + limit])
        for item in page:
            end_if_out_of_date(item)  # the periodic task may not have reached it yet
        return [in_lists.build(item) for item in page]

    @router.get(f"/{plural}/{{id}}", response=in_full.schema, **getting)
    @requires("viewer", on=here)
    def get_one(request: HttpRequest, id: str) -> Any:
        bring_up_to_date(found := model.find(id))
        return described(request, found)

    @router.post(f"/{plural}/{{id}}/approve", response=in_full.schema, **approving)
    @requires("approver", on=here)
    def approve_one(request: HttpRequest, id: str, body: Approval) -> Any:
        approve(found := model.find(id), body.digest, by=user_of(request))
        return described(request, found)

    @router.post(f"/{plural}/{{id}}/reject", response=in_full.schema, **rejecting)
    @requires("operator", on=here)
    def reject_one(request: HttpRequest, id: str, body: Rejection) -> Any:
        review.reject(found := model.find(id), body.note, user_of(request))
        bring_up_to_date(found)
        return described(request, found)

    return get_one
