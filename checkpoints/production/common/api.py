"""The routes that every kind of proposal has."""

from typing import Any

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places, visibility
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Approval, Body, Limit, Offset, Rejection


class Thread(Body):
    source: str
    thread_id: str


def add_review_routes(to: Router, plural: str, model: Any, use_cases: Any, bring_up_to_date: Any, brief: Any) -> None:
    """All proposals are listed, read, approved and rejected alike."""
    name, here = plural.removesuffix("es" if plural.endswith("ches") else "s"), places.record(model)

    def named(verb: str, what: str = name) -> dict[str, Any]:
        return {
            "operation_id": f"{verb}_{what}",
            "url_name": f"{verb}_{plural}",
            "summary": f"{verb.capitalize()} {what}",
        }

    def described(request: HttpRequest, found: Any) -> Any:
        if found.thread_id:
            note_read(user_of(request), found.source, found.thread_id)
        return use_cases.describe(found)

    @to.get(f"/{plural}", **named("list", plural))
    @requires("viewer", on=places.anywhere)
    def listed(
        request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
    ) -> list[dict[str, Any]]:
        found = model.latest(source, thread_id).filter(visibility.records(user_of(request)))
        page = list(found[offset : offset + limit])
        for item in page:
            review.expire_if_due(item)  # the periodic task may not have reached it yet
        return [brief(item) for item in page]

    @to.get(f"/{plural}/{{id}}", **named("get"))
    @requires("viewer", on=here)
    def get(request: HttpRequest, id: str) -> Any:
        bring_up_to_date(found := model.find(id))
        return described(request, found)

    @to.post(f"/{plural}/{{id}}/approve", **named("approve"))
    @requires("approver", on=here)
    def approve(request: HttpRequest, id: str, body: Approval) -> Any:
        """403 for the proposer or a lesser role; 409 if it is stale, or the digest is not its own."""
        use_cases.approve(found := model.find(id), body.digest, by=user_of(request))
        return described(request, found)

    @to.post(f"/{plural}/{{id}}/reject", **named("reject"))
    @requires("operator", on=here)
    def reject(request: HttpRequest, id: str, body: Rejection) -> Any:
        review.reject(found := model.find(id), body.note, user_of(request))
        bring_up_to_date(found)
        return described(request, found)
