"""The API's routes for long-term memory."""

from typing import Any

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.web.schemas import Limit, Offset
from checkpoints.memories import items, schemas

router = Router(tags=["memory"])


@router.get("/sources/{source}/memory/namespaces", response=list[schemas.MemoryNamespaceReply])
@requires("memory", on=places.source)
def list_namespaces(
    request: HttpRequest, source: str, namespace: str = "", offset: Offset = 0, limit: Limit = 100
) -> list[dict[str, Any]]:
    """Lists the namespaces one level below `namespace`, such as `users.u1`. For a masked name, pass its `ref`."""
    return items.namespaces(source, namespace, offset, limit, by=user_of(request))


@router.get("/sources/{source}/memory/items", response=schemas.MemoryItemListReply)
@requires("memory", on=places.source)
def list_items(
    request: HttpRequest, source: str, namespace: str = "", q: str = "", offset: Offset = 0, limit: Limit = 50
) -> dict[str, Any]:
    """Lists the items in and below `namespace`, newest first. Pass `next` as `offset` to list or search further."""
    return items.items(source, namespace, q, offset, limit, by=user_of(request))


@router.get("/sources/{source}/memory/item", response=schemas.MemoryItemReply)
@requires("memory", on=places.source)
def get_item(request: HttpRequest, source: str, namespace: str, key: str, reveal: bool = False) -> dict[str, Any]:
    """Returns one item with its value, even if the value is too large for a list."""
    return items.item(source, namespace, key, reveal=reveal, by=user_of(request))
