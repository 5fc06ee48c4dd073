from msgspec import Struct


class AlertsConfig(Struct, kw_only=True):
    """Where alerts are sent."""
