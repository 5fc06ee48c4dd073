from msgspec import Struct


class SignOnConfig(Struct, kw_only=True):
    """Sign-on through an OpenID Connect provider."""
