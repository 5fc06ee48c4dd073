"""Finds the secrets in CrewAI's JSON by their names. The reader and a resume mask the same ones."""

import re

_NAMED = [
    # One pattern each, as one that starts with plain text is fast.
    re.compile(name + rb'":\s*"(?:bearer )?((?:[^"\\]|\\.){8,})"')
    for name in (
        *(b"api_key", b"apikey", b"api-key", b"secret", b"secret_key", b"secret_access_key"),
        *(b"session_token", b"auth_token", b"access_token", b"api_token", b"ad_token", b"authorization", b"password"),
    )
]


def secrets_in(data: bytes) -> set[bytes]:
    """Returns each secret as the JSON spells it, with its escapes."""
    lowered = data.lower()
    found = {data[slice(*match.span(1))] for name in _NAMED for match in name.finditer(lowered)}
    return {secret for secret in found if b'"%s":' % secret not in data}  # a stand-in for a key may be a field's name
