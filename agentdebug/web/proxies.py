"""Reads a proxy's headers to learn the client's address, and whether the client used TLS."""

from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse


class ProxyMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        meta = request.META
        meta["REMOTE_ADDR"] = client_of(meta.get("REMOTE_ADDR", ""), meta.get("HTTP_X_FORWARDED_FOR", ""))
        if settings.SECURE_SSL_REDIRECT:
            # Only a stated `http` is redirected. Otherwise a probe, or a proxy that states nothing, would loop.
            stated = meta.get("HTTP_X_FORWARDED_PROTO", "").partition(",")[0].strip().lower()
            meta["wsgi.url_scheme"] = "http" if stated == "http" else "https"
        if request.path == "/healthz":  # a probe names the container's own address as its host
            meta["HTTP_HOST"] = "localhost"
        try:
            request.get_host()
        except DisallowedHost:
            return HttpResponse("This is not the host that AGENTDEBUG_URL names.\n", "text/plain", status=400)
        return self._get_response(request)


def client_of(peer: str, forwarded: str) -> str:
    """Returns the client's address, given the connection's peer and the header `X-Forwarded-For`.

    Each proxy appends the address that it heard from. So the list is read from its end, up to the first address that is
    not a trusted proxy.
    """
    client = _address(peer)
    for hop in map(_address, reversed(forwarded.split(","))):
        if hop is None or (client and not any(client in network for network in settings.TRUSTED_PROXIES)):
            break
        client = hop
    return str(client or "")


def _address(text: str) -> IPv4Address | IPv6Address | None:
    """Returns the IP address in the text, or None if there is none. A port, which some proxies add, is dropped."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
