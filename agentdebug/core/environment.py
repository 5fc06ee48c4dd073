"""Reads settings from environment variables. A wrong value raises `BadInput`, which says what is right."""

import os
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import urlsplit

from agentdebug.core.errors import BadInput


def choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise BadInput(f"{variable} must be one of: {', '.join(choices)}.")
    return value


def whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 12):
        raise BadInput(f"{variable} must be a whole number.")
    return int(text)


def networks(variable: str, default: str) -> list[IPv4Network | IPv6Network]:
    try:
        return [ip_network(part, strict=False) for part in os.environ.get(variable, default).replace(",", " ").split()]
    except ValueError:
        raise BadInput(f"{variable} must list addresses or networks, such as 10.0.0.7, 172.16.0.0/12.") from None


def origin(variable: str) -> str:
    """Returns the variable's URL as browsers write an origin: in lower case, without a default port or a path."""
    if not (text := os.environ.get(variable, "").strip().rstrip("/")):
        return ""
    wrong = BadInput(f"{variable} must be an address such as https://agentdebug.example.com.")
    try:
        parts = urlsplit(text.lower())
        port = parts.port
    except ValueError:
        raise wrong from None
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise wrong
    usual = port == {"http": 80, "https": 443}[parts.scheme]
    return f"{parts.scheme}://{parts.netloc.rpartition(':')[0] if usual else parts.netloc}"


def aes_key() -> bytes | None:
    """Returns the key that opens encrypted checkpoints, or None if LANGGRAPH_AES_KEY is not set."""
    key = os.environ.get("LANGGRAPH_AES_KEY", "").encode()
    if key and len(key) not in (16, 24, 32):
        raise BadInput(f"LANGGRAPH_AES_KEY must be 16, 24 or 32 bytes long, and it has {len(key)}.")
    return key or None
