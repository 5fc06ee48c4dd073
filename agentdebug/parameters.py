"""What the routes of the JSON API share."""

from typing import Annotated

from ninja import Schema
from pydantic import ConfigDict, Field

Limit = Annotated[int, Field(ge=1, le=1000)]
Offset = Annotated[int, Field(ge=0, lt=2**62)]


class Body(Schema):
    """A misspelt key is an error, not an option that was silently left out."""

    model_config = ConfigDict(extra="forbid")


class Approval(Body):
    digest: str


class Rejection(Body):
    note: str = ""
