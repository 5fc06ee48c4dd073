from typing import Annotated

from msgspec import Meta, Struct

Approvals = Annotated[int, Meta(ge=1, le=10)]


class PathRule(Struct):
    """A repair that touches one of these paths needs this many approvals."""

    paths: list[str]
    approvals: Approvals


class PolicyConfig(Struct, kw_only=True):
    """The table [policy]: what may be changed in production, and how many people must approve it."""

    approvals: Approvals = 1
    expire_minutes: Annotated[int, Meta(gt=0, le=43_200)] = 60
    allow_paths: list[str] | None = None  # None: all
    forbid_paths: list[str] = []
    rules: list[PathRule] = []
