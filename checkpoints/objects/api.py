from typing import Any

from django.http import HttpRequest
from ninja import Router

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from checkpoints.objects import contents

router = Router(tags=["large values"])


@router.get("/sources/{source}/object")
@requires("viewer", on=places.thread)
def get_object(
    request: HttpRequest, source: str, id: str, path: str, at: str = "", verify: bool = False
) -> dict[str, Any]:
    """The size and masked preview of the S3 object that `path` points to. `verify` reads it all, for its SHA-256."""
    found = contents.find(source, id, at, path, by=user_of(request))
    described = contents.promised(found) | contents.describe(found)
    checked = contents.verify(found) if verify and found.pointer.sha256 else {}
    return {**described, "sha256": None, "sha256_matches": None, **checked}


@router.get("/sources/{source}/object/download")
@requires("viewer", on=places.thread)
def download_object(request: HttpRequest, source: str, id: str, path: str, at: str = "") -> Any:
    """Its bytes, which are not masked. It takes the reveal permission, and is audited."""
    return contents.download(contents.find(source, id, at, path, by=user_of(request)))
