from typing import Literal

from msgspec import Struct


class MaskingConfig(Struct):
    """The table [masking]: what is masked besides the secrets that agentdebug knows by itself."""

    keys: list[str] = []  # names, or names under others as in customer.name
    patterns: list[str] = []
    personal: list[Literal["email", "phone", "iban"]] = []
