from typing import Any

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.web.schemas import Limit, Offset
from checkpoints.memories import items

router = Router(tags=["memory"])


@router.get("/sources/{source}/memory/namespaces")
@requires("memory", on=places.source)
def list_namespaces(
    request: HttpRequest, source: str, namespace: str = "", offset: Offset = 0, limit: Limit = 100
) -> list[dict[str, Any]]:
    """Those one level below `namespace`, whose labels are joined by dots. Where a name is masked, pass its `ref`."""
    return items.namespaces(source, namespace, offset, limit, by=user_of(request))


@router.get("/sources/{source}/memory/items")
@requires("memory", on=places.source)
def list_items(
    request: HttpRequest, source: str, namespace: str = "", q: str = "", offset: Offset = 0, limit: Limit = 50
) -> dict[str, Any]:
    """In and below `namespace`, newest first. Pass `next` as `offset`: a search goes on in parts."""
    return items.items(source, namespace, q, offset, limit, by=user_of(request))


@router.get("/sources/{source}/memory/item")
@requires("memory", on=places.source)
def get_item(request: HttpRequest, source: str, namespace: str, key: str, reveal: bool = False) -> dict[str, Any]:
    """With its value, even one that is too large for a list."""
    return items.item(source, namespace, key, reveal=reveal, by=user_of(request))
