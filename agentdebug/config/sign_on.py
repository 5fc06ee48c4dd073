from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from agentdebug.config.variables import expand
from agentdebug.core.errors import BadInput

Filled = Annotated[str, Meta(min_length=1)]


class GroupRole(Struct, kw_only=True):
    """Gives a role or a permission to a provider's group, one email address, or a Google Workspace domain."""

    group: str = ""
    email: str = ""
    domain: str = ""
    role: Literal["viewer", "operator", "approver", "admin", "reveal", "memory"]
    source: str = ""  # every source

    def __post_init__(self) -> None:
        if sum(map(bool, (self.group, self.email, self.domain))) != 1:
            raise ValueError("each role needs exactly one of group, email and domain")


class SignOnConfig(Struct, kw_only=True):
    """The table [sign_on]: signing in through an OpenID Connect provider."""

    issuer: Filled
    client_id: Filled
    client_secret: str = ""  # a public client has none
    label: Filled = "single sign-on"
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    groups_claim: Filled = "groups"
    name_claim: Filled = "preferred_username"
    session_hours: Annotated[float, Meta(gt=0, le=24 * 365)] = 12
    passwords: bool = True  # whether local users may still sign in with one
    roles: list[GroupRole] = []

    def __post_init__(self) -> None:
        if "${" not in self.issuer and not _is_protected(self.issuer):
            raise ValueError("issuer must be an https:// address")

    def client(self) -> tuple[str, str, str]:
        """Returns the issuer, the client's id and its secret, with their variables filled in.

        That happens only here, so that only web processes need those variables.
        """
        issuer, client_id, secret = expand([self.issuer, self.client_id, self.client_secret], "[sign_on]")
        if not _is_protected(issuer):
            raise BadInput("The issuer in [sign_on] must be an https:// address.")
        return issuer, client_id, secret


def _is_protected(url: str) -> bool:
    """Returns whether the URL is https, or is http on this machine."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.hostname in ("127.0.0.1", "localhost", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and local))
