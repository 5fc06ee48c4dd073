"""The exchange with an OpenID Connect provider: the code flow, with PKCE."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingStateError
from authlib.integrations.django_client import OAuth
from django.http import HttpRequest
from joserfc.errors import JoseError

from agentdebug.config.sign_on import SignOnConfig
from agentdebug.core import http
from agentdebug.core.errors import Denied, Unavailable

_ANSWER_SECONDS = 10
_CLOCK_SKEW_SECONDS = 60
logger = logging.getLogger(__name__)

Claims = dict[str, Any]


def _client(sign_on: SignOnConfig) -> Any:
    """Builds a new client for each sign-in. Sign-ins are rare, and so a changed key or endpoint holds at once."""
    issuer, client_id, secret = sign_on.client()
    options = {
        "scope": " ".join(dict.fromkeys(["openid", *sign_on.scopes])),
        "code_challenge_method": "S256",
        "default_timeout": _ANSWER_SECONDS,
        "verify": http.authorities(),
    }
    discovery = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    client: Any = OAuth().register(
        "oidc", client_id=client_id, client_secret=secret or None, server_metadata_url=discovery, client_kwargs=options
    )
    metadata = client.load_server_metadata()
    if str(metadata.get("issuer")).rstrip("/") != issuer.rstrip("/"):
        raise Denied("The provider calls itself by another name than the issuer in [sign_on].")
    methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
    if secret and "client_secret_basic" not in methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MismatchingStateError:
        raise Denied("This sign-in was started in another browser, or too long ago. Start it again.") from None
    except (AuthlibBaseError, JoseError) as error:
        reason = ": ".join(str(part) for part in (error.error, error.description) if part)[:200]
        raise Denied(f"The provider's answer was not accepted ({reason}).") from None
    except (requests.RequestException, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        logger.warning("The sign-on provider gave no usable answer: %s: %s", type(error).__name__, error)
        raise Unavailable("The sign-on provider gave no usable answer. The server's log has the cause.") from None


def begin(sign_on: SignOnConfig, request: HttpRequest, callback: str, destination: str) -> str:
    """Returns the address of the provider's sign-in page. The session remembers the attempt."""
    with _explained():
        client = _client(sign_on)
        attempt = client.create_authorization_url(callback)
        client.save_authorize_data(request, redirect_uri=callback, destination=destination, **attempt)
        return str(attempt["url"])


def finish(sign_on: SignOnConfig, request: HttpRequest) -> tuple[Claims, str]:
    """Returns what the provider vouches for, and the page to which the person wanted to go."""
    with _explained():
        client = _client(sign_on)
        attempt = client.framework.get_state_data(request.session, request.GET.get("state"))
        if attempt is None:  # checked first, so that a link cannot put its own error text on our page
            raise MismatchingStateError
        expected = {
            "iss": {"essential": True, "values": [client.server_metadata["issuer"]]},
            "aud": {"essential": True, "values": [client.client_id]},
        }
        token = client.authorize_access_token(request, claims_options=expected, leeway=_CLOCK_SKEW_SECONDS)
        claims = dict(token["userinfo"]) if "id_token" in token else {}
        if type(claims.get("sub")) is not str or not claims["sub"]:
            raise Denied("The provider sent no ID token that says who you are.")
        by_group = any(entry.group for entry in sign_on.roles)
        lacking = (by_group and claim(claims, sign_on.groups_claim) is None) or (
            "email" not in claims and any(entry.email for entry in sign_on.roles)
        )
        if lacking and client.server_metadata.get("userinfo_endpoint"):
            more = dict(client.userinfo(token=token))
            claims = {**more, **claims} if more.get("sub") == claims["sub"] else claims
        return claims, attempt["destination"]


def claim(claims: Claims, name: str) -> Any:
    """Returns a claim. A name with dots is a claim of its own, such as a URL, or else a path into one."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return claim(claims[outer], inner) if type(claims.get(outer)) is dict else None
