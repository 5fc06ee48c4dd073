from msgspec import Struct


class PolicyConfig(Struct, kw_only=True):
    """What may be done to production, and how many must approve it."""
