"""The API's routes for values in S3."""

from typing import Any

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from checkpoints.objects import contents
from checkpoints.objects.schemas import ObjectReply

router = Router(tags=["large values"])


@router.get("/sources/{source}/object", response=ObjectReply)
@requires("viewer", on=places.thread)
def get_object(
    request: HttpRequest, source: str, id: str, path: str, at: str = "", verify: bool = False
) -> dict[str, Any]:
    """Previews the S3 object that `path` points to. `verify` reads the whole object to check its SHA-256."""
    found = contents.find(source, id, at, path, by=user_of(request))
    described = contents.promised(found) | contents.describe(found)
    checked = contents.verify(found) if verify and found.pointer.sha256 else {}
    return {**described, "sha256": None, "sha256_matches": None, **checked}


@router.get("/sources/{source}/object/download")
@requires("viewer", on=places.thread)
def download_object(request: HttpRequest, source: str, id: str, path: str, at: str = "") -> Any:
    """Downloads the object unmasked. The download needs the reveal permission, and is audited."""
    return contents.download(contents.find(source, id, at, path, by=user_of(request)))
