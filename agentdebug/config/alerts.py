from typing import Literal, get_args

from msgspec import Struct

Event = Literal["new_group", "unknown_operation", "awaiting_review"]


class AlertsConfig(Struct, kw_only=True):
    """The table [alerts]: where alerts are sent, and for which events."""

    url: str = ""
    secret: str = ""
    events: tuple[Event, ...] = get_args(Event)

    def __post_init__(self) -> None:
        if bool(self.url) != bool(self.secret):
            raise ValueError("give both url and secret, as every alert is signed")
        if self.url and not self.url.lower().startswith(("http://", "https://", "${")):
            raise ValueError("url must begin with https:// or http://")
